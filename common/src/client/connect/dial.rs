//! Finds, among a hub's addresses, one that answers. Of several hubs only the leader does.

use super::{HUB_TLS_NAME, Hub, Unreachable};
use crate::client::{address_book, https_proxy};
use anyhow::{Result, anyhow};
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, CertificateError};
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

const DIAL_TIMEOUT: Duration = Duration::from_secs(8);
/// How long an address has to itself before the next one is tried beside it.
const HEAD_START: Duration = Duration::from_millis(200);
/// While a hub stands by, one will soon lead. This is how long that is waited for, and about how often it is looked for.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(20);
const TAKEOVER_POLL: Duration = Duration::from_millis(400);

/// Why a hub turns a caller away. It says so in a TLS alert, which anybody on the way could forge, so it only ever
/// leads to another try.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("it stands by for another hub")]
    StandsBy,
    #[error("it cannot reach its database; running jobs go on, and it comes back by itself")]
    NoDatabase,
}

impl Refusal {
    fn description(self) -> AlertDescription {
        match self {
            Self::StandsBy => AlertDescription::AccessDenied,
            Self::NoDatabase => AlertDescription::InternalError,
        }
    }

    /// A record of the type alert, in TLS 1.2's framing, with two bytes: fatal, and why.
    pub fn as_alert(self) -> [u8; 7] {
        [21, 3, 3, 0, 2, 2, self.description().into()]
    }
}

pub(super) async fn any(tls: TlsConnector, hub: Hub) -> Result<TlsStream<TcpStream>, Unreachable> {
    let addresses = address_book::joined(&hub.addresses, &address_book::of(&hub.authority_sha256));
    // A machine with a proxy may still have its hub beside it, so both ways are tried.
    let proxied = addresses
        .iter()
        .filter_map(|address| Some((address.clone(), Some(https_proxy::for_address(address)?))));
    let ways: Vec<_> = proxied.chain(addresses.iter().map(|address| (address.clone(), None))).collect();
    let (mut dials, mut untried, began) =
        (JoinSet::new(), VecDeque::from_iter(0..ways.len()), Instant::now());
    let start = |dials: &mut JoinSet<_>, place: usize, delay: Duration| {
        let (tls, (address, proxy)) = (tls.clone(), ways[place].clone());
        dials.spawn(async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            let dialled = tokio::time::timeout(DIAL_TIMEOUT, dial(tls, &address, proxy.as_deref())).await;
            (place, dialled.unwrap_or_else(|_| Err(anyhow!("no answer within {} s", DIAL_TIMEOUT.as_secs()))))
        });
    };
    let mut failures = BTreeMap::new();
    loop {
        untried.pop_front().into_iter().for_each(|place| start(&mut dials, place, Duration::ZERO));
        let patience = if untried.is_empty() { Duration::MAX } else { HEAD_START };
        let Ok(ended) = tokio::time::timeout(patience, dials.join_next()).await else { continue };
        let Some(Ok((place, dialled))) = ended else { break };
        let error = match dialled {
            Ok(stream) => {
                if let Some([certificate, ..]) = stream.get_ref().1.peer_certificates() {
                    address_book::learn_from(certificate, &hub.authority_sha256);
                }
                return Ok(stream);
            }
            Err(error) => error,
        };
        let is_takeover_due =
            error.downcast_ref() == Some(&Refusal::StandsBy) && began.elapsed() < TAKEOVER_TIMEOUT;
        failures.insert(place, error);
        if is_takeover_due {
            // Any of them may be the one that takes over.
            for place in std::mem::take(&mut failures).into_keys() {
                start(&mut dials, place, TAKEOVER_POLL.mul_f64(0.5 + fastrand::f64()));
            }
        }
    }
    let has_answered = failures.values().any(anyhow::Error::is::<Refusal>);
    let described = failures.into_iter().map(|(place, error)| {
        let (address, proxy) = &ways[place];
        format!("{address}{} ({error:#})", if proxy.is_some() { " through HTTPS_PROXY" } else { "" })
    });
    Err(Unreachable { failures: described.collect::<Vec<_>>().join(", "), has_answered })
}

async fn dial(tls: TlsConnector, address: &str, proxy: Option<&str>) -> Result<TlsStream<TcpStream>> {
    let stream = match proxy {
        Some(proxy) => https_proxy::tunnel(proxy, address).await?,
        None => TcpStream::connect(address).await?,
    };
    stream.set_nodelay(true)?;
    tls.connect(ServerName::try_from(HUB_TLS_NAME)?, stream).await.map_err(|error| {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
                anyhow!("a different hub answers there than the one in the token")
            }
            Some(rustls::Error::InvalidCertificate(fault)) => anyhow!("{fault}; check this machine's clock"),
            Some(rustls::Error::AlertReceived(alert)) => {
                let refusal = [Refusal::StandsBy, Refusal::NoDatabase]
                    .into_iter()
                    .find(|refusal| refusal.description() == *alert);
                refusal.map_or_else(|| error.into(), Into::into)
            }
            _ => error.into(),
        }
    })
}
