//! Decides what may pass. A name is looked up only once it is allowed, so DNS is not a way out either.

use super::Proxy;
use crate::supervisor::is_own_address;
use hyper::StatusCode;
use muster_common::base::ids::SecretName;
use muster_common::network::{Destination, Host, LEADS_TO, NO_RULE, Rule, is_public};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::time::Duration;
use tokio::net::TcpStream;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);
/// A longer rule would be cut short in the log.
const MAX_MEND: usize = 280;

/// Why something did not get through.
#[derive(Debug)]
pub(super) struct Refusal {
    /// 403 if it was denied, and 502 if it was allowed and failed.
    pub status: StatusCode,
    pub reason: String,
    /// The rule that would let it through, if one would.
    pub mend: Option<String>,
}

impl Refusal {
    pub(super) fn denied(reason: impl Into<String>) -> Self {
        Self { status: StatusCode::FORBIDDEN, reason: reason.into(), mend: None }
    }

    pub(super) fn failed(reason: impl std::fmt::Display) -> Self {
        Self { status: StatusCode::BAD_GATEWAY, reason: format!("{reason:#}"), mend: None }
    }
}

/// A destination that is allowed, with the addresses that were checked. No others are dialled.
pub(super) struct Route {
    pub destination: Destination,
    /// Empty only if the operator's proxy is to look the name up.
    pub addresses: Vec<IpAddr>,
    /// Set if it is a server inside the sandbox, to which no rule applies: the connection that found it, until that is used.
    pub inside: Option<Mutex<Option<TcpStream>>>,
}

/// The hosts of a job's setup, for a step that may only download from them.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Downloads {
    pub run: usize,
    /// Of each, only what reads is allowed.
    pub rules: Vec<Rule>,
    /// As setup itself has them. A rule for `*` is not among those above.
    pub setup_rules: Vec<Rule>,
    /// These go only into requests that read.
    pub secrets: Vec<SecretName>,
}

impl Downloads {
    pub(super) fn setup_reaches(&self, destination: &Destination) -> bool {
        self.setup_rules.iter().any(|rule| rule.reaches(destination))
    }
}

impl Route {
    /// The name, and each private address behind it. The rules for all of them hold.
    fn identities(&self) -> impl Iterator<Item = Destination> {
        let private = self.addresses.iter().filter(|address| !is_elsewhere(**address));
        let behind =
            private.map(|address| Destination { host: Host::Address(*address), port: self.destination.port });
        self.inside.is_none().then(|| self.destination.clone()).into_iter().chain(behind)
    }
}

/// The rules as they stand at one moment.
pub(super) struct Gate<'a> {
    rules: Vec<Rule>,
    ceiling: Option<&'a [Rule]>,
}

impl Proxy {
    pub(super) fn gate(&self) -> Gate<'_> {
        let mut rules = [self.config.rules.clone(), self.config.state_files.added_rules()].concat();
        rules.extend(
            self.config.downloads.iter().flat_map(|downloads| &downloads.rules).filter_map(Rule::read_only),
        );
        Gate { rules, ceiling: self.config.ceiling.as_deref() }
    }

    /// The gate for a `git fetch`, which reads with a POST.
    pub(super) fn gate_for_git_fetch(&self) -> Gate<'_> {
        let mut gate = self.gate();
        gate.rules.extend(self.config.downloads.iter().flat_map(|downloads| downloads.rules.clone()));
        gate
    }

    /// As much of [`Self::route`] as takes no lookup and no question.
    pub(super) fn admit(&self, destination: &Destination) -> Result<(), Refusal> {
        let gate = self.gate();
        gate.admit(destination)?;
        match destination.host {
            Host::Address(address) => gate.vet(destination, vec![address]).map(drop),
            Host::Name(_) => Ok(()),
        }
    }

    /// A program may send its own job's traffic to the proxy. A rule for the node's loopback has the first claim to it.
    pub(super) async fn route_inside(&self, destination: &Destination) -> Option<Route> {
        let is_named = self.gate().rules.iter().any(|rule| names(rule, destination));
        let is_for_the_world = is_named || self.secrets_for(destination).next().is_some();
        let stream = if is_for_the_world { None } else { self.connect_inside(destination).await }?;
        Some(Route {
            destination: destination.clone(),
            addresses: Vec::new(),
            inside: Some(Mutex::new(Some(stream))),
        })
    }

    pub(super) async fn connect_inside(&self, Destination { host, port }: &Destination) -> Option<TcpStream> {
        let sandbox = self.config.state_files.spool();
        match host {
            Host::Name(name) if self.is_own_name(name) => sandbox.connect_to_localhost(*port).await.ok(),
            Host::Address(address) if is_own_address(*address) => {
                sandbox.connect_inside((*address, *port).into()).await.ok()
            }
            _ => None,
        }
    }

    pub(super) async fn route(&self, destination: &Destination) -> Result<Route, Refusal> {
        self.ask(destination, None).await;
        self.gate().admit(destination)?;
        let found = match &destination.host {
            Host::Address(address) => vec![*address],
            Host::Name(name) => match look_up(name).await {
                Ok(found) => found,
                // Behind such a proxy, outside names often do not resolve.
                Err(_) if self.config.upstream_proxy.is_some() => Vec::new(),
                Err(why) => return Err(Refusal::failed(format!("the node cannot resolve it: {why}"))),
            },
        };
        self.ask_about_addresses(destination, &found).await;
        self.gate().vet(destination, found)
    }
}

/// A public address of the node's own leads to services that are as private as those on its loopback.
fn is_elsewhere(address: IpAddr) -> bool {
    // A connected UDP socket has the source address that the kernel would use, and sends nothing.
    let any: IpAddr = if address.is_ipv4() {
        std::net::Ipv4Addr::UNSPECIFIED.into()
    } else {
        std::net::Ipv6Addr::UNSPECIFIED.into()
    };
    let source = std::net::UdpSocket::bind((any, 0))
        .and_then(|socket| socket.connect((address, 9)).and_then(|()| socket.local_addr()));
    is_public(address) && source.ok().is_none_or(|source| source.ip() != address)
}

/// `*` stands for public addresses, and an address of the node's own must be named.
fn names(rule: &Rule, destination: &Destination) -> bool {
    let elsewhere = Destination { host: Host::Name("example.com".to_owned()), port: destination.port };
    rule.reaches(destination) && !rule.reaches(&elsewhere)
}

async fn look_up(name: &str) -> Result<Vec<IpAddr>, String> {
    let found = tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((name, 0)))
        .await
        .map_err(|_| "no answer")?;
    Ok(found.map_err(|error| error.to_string())?.map(|found| found.ip().to_canonical()).collect())
}

impl Gate<'_> {
    /// Passes if one of the job's rules holds, and one of the node's.
    fn require(
        &self,
        holds: impl Fn(&Rule) -> bool,
        denial: impl FnOnce() -> (String, String),
    ) -> Result<(), Refusal> {
        if self.ceiling.is_some_and(|ceiling| !ceiling.iter().any(&holds)) {
            return Err(Refusal::denied(
                "it is outside this node's `egress_ceiling`, which only the node's operator can raise",
            ));
        }
        if self.rules.iter().any(holds) {
            return Ok(());
        }
        let (reason, mend) = denial();
        Err(Refusal { mend: Some(mend), ..Refusal::denied(reason) })
    }

    fn admit(&self, destination: &Destination) -> Result<(), Refusal> {
        self.require(
            |rule| rule.reaches(destination),
            || (NO_RULE.to_owned(), Rule::only(destination).to_string()),
        )
    }

    /// Keeps the addresses that are public, or that a rule names.
    fn vet(&self, destination: &Destination, found: Vec<IpAddr>) -> Result<Route, Refusal> {
        let (mut addresses, mut refusal) = (Vec::new(), None);
        for address in found {
            let behind = Destination { host: Host::Address(address), port: destination.port };
            let denial = || {
                (
                    format!(
                        "{LEADS_TO}{address}, which is {}",
                        if is_public(address) { "the node's own address" } else { "not a public address" }
                    ),
                    Rule::only(&behind).to_string(),
                )
            };
            match self.require(|rule| names(rule, &behind), denial) {
                Err(denied) if !is_elsewhere(address) => refusal = refusal.or(Some(denied)),
                _ => addresses.push(address),
            }
        }
        refusal
            .filter(|_| addresses.is_empty())
            .map_or(Ok(Route { destination: destination.clone(), addresses, inside: None }), Err)
    }

    pub(super) fn permit(&self, route: &Route, method: &str, path: &str) -> Result<(), Refusal> {
        route.identities().try_for_each(|identity| {
            let denial = || {
                let host = Rule::only(&identity);
                let narrowest = [format!("{method} {host}{path}"), format!("{method} {host}")]
                    .into_iter()
                    .filter(|text| text.len() <= MAX_MEND)
                    .find_map(|text| {
                        text.parse::<Rule>().ok().filter(|rule| rule.permits(&identity, method, path))
                    });
                ("no rule allows that method and path".to_owned(), narrowest.unwrap_or(host).to_string())
            };
            self.require(|rule| rule.permits(&identity, method, path), denial)
        })
    }

    /// Whether any request at all may go there, so that none has to be read.
    pub(super) fn is_wide_open(&self, route: &Route) -> bool {
        route.identities().all(|identity| {
            self.require(|rule| rule.reaches(&identity) && !rule.looks_at_requests(), Default::default)
                .is_ok()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(texts: &[&str]) -> Vec<Rule> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }

    fn vet(gate: &Gate<'_>, found: &[&str]) -> Result<Route, Refusal> {
        let destination = Destination { host: Host::parse("api.example.com").unwrap(), port: 443 };
        gate.admit(&destination)?;
        gate.vet(&destination, found.iter().map(|address| address.parse().unwrap()).collect())
    }

    #[test]
    fn a_name_leads_only_to_addresses_that_are_public_or_named() {
        let anywhere = Gate { rules: rules(&["*:*", "10.0.0.7:22"]), ceiling: None };
        for closed in ["127.0.0.1", "169.254.169.254", "10.0.0.7", "fd00::1"] {
            assert!(vet(&anywhere, &[closed]).is_err_and(|refusal| refusal.reason.contains(closed)));
            assert_eq!(
                vet(&anywhere, &[closed, "1.1.1.1"]).unwrap().addresses,
                ["1.1.1.1".parse::<IpAddr>().unwrap()]
            );
        }
        assert!(
            vet(&Gate { rules: rules(&["*.example.com", "10.0.0.7"]), ceiling: None }, &["10.0.0.7"]).is_ok()
        );
    }

    #[test]
    fn a_name_does_not_widen_the_rule_for_the_address_behind_it() {
        let gate = Gate { rules: rules(&["*", "GET 10.0.0.7/open/*"]), ceiling: None };
        let route = vet(&gate, &["10.0.0.7"]).unwrap();
        assert!(!gate.is_wide_open(&route) && gate.permit(&route, "GET", "/open/a").is_ok());
        assert_eq!(gate.permit(&route, "PUT", "/open/a").unwrap_err().mend.unwrap(), "PUT 10.0.0.7/open/a");
    }

    #[test]
    fn a_denial_offers_the_narrowest_rule_that_would_do() {
        let gate = Gate { rules: rules(&["GET api.example.com/open/*"]), ceiling: None };
        let route = vet(&gate, &["1.1.1.1"]).unwrap();
        let mend = |method, path: &str| gate.permit(&route, method, path).unwrap_err().mend.unwrap();
        assert_eq!(mend("GET", "/a"), "GET api.example.com/a");
        for path in ["/", "/open/../a", &"/a".repeat(200)] {
            assert_eq!(mend("GET", path), "GET api.example.com");
        }
        assert_eq!(mend("PROPFIND", "/a"), "api.example.com");
    }

    #[test]
    fn a_nodes_ceiling_narrows_and_never_widens() {
        let ceiling = rules(&["GET *.example.com"]);
        let gate = Gate { rules: rules(&["*"]), ceiling: Some(&ceiling) };
        let route = vet(&gate, &["1.1.1.1"]).unwrap();
        assert!(!gate.is_wide_open(&route) && gate.permit(&route, "GET", "/").is_ok());
        assert!(gate.permit(&route, "POST", "/").is_err_and(|refusal| refusal.mend.is_none()));
        assert!(vet(&Gate { rules: Vec::new(), ceiling: Some(&ceiling) }, &["1.1.1.1"]).is_err());
    }
}
