//! Dialling a hub over TLS, trusting nothing but the authority that was pinned from a token.

mod dial;

pub use dial::Refusal;

use crate::base::keys;
use crate::client::credentials::Credentials;
use anyhow::{Context, Result, anyhow};
use hyper_util::rt::TokioIo;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use serde::{Deserialize, Serialize};
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;
use tokio_rustls::TlsConnector;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

/// The name in every hub's certificate. The pinned authority tells hubs apart, so addresses may change freely.
pub const HUB_TLS_NAME: &str = "hub.muster.invalid";

/// Both ends ping, so a frozen connection is noticed within the sum of these two.
pub const PING_INTERVAL: Duration = Duration::from_secs(4);
pub const PING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hub {
    pub addresses: Vec<String>,
    pub authority_sha256: String,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot reach the hub at {failures}")]
pub struct Unreachable {
    failures: String,
    /// Whether a hub is running there, and has turned the caller away.
    pub has_answered: bool,
}

/// A channel that dials when first used, and again whenever its connection has broken.
pub fn authenticated(credentials: &Credentials) -> Result<Channel> {
    let certificate = CertificateDer::from_pem_slice(credentials.certificate_pem.as_bytes());
    let key = PrivateKeyDer::from_pem_slice(credentials.key_pem.as_bytes());
    let damaged = "the stored key or certificate is damaged; enrol again with a new token";
    channel(&credentials.hub, Some((certificate.context(damaged)?, key.context(damaged)?)))
}

pub fn anonymous(hub: &Hub) -> Result<Channel> {
    channel(hub, None)
}

fn channel(
    hub: &Hub,
    identity: Option<(CertificateDer<'static>, PrivateKeyDer<'static>)>,
) -> Result<Channel> {
    let provider = keys::crypto_provider();
    let verifier = PinnedAuthority { sha256: hub.authority_sha256.clone(), provider: provider.clone() };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity {
        Some((certificate, key)) => builder.with_client_auth_cert(vec![certificate], key)?,
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    let (tls, hub) = (TlsConnector::from(Arc::new(config)), hub.clone());
    let connector = tower::service_fn(move |_| {
        let dialled = dial::any(tls.clone(), hub.clone());
        async { dialled.await.map(TokioIo::new) }
    });
    // The scheme says `http` because the connector has done the TLS already.
    Ok(Endpoint::from_shared(format!("http://{HUB_TLS_NAME}"))?
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        // Fewer and larger frames carry a long log with less work.
        .max_frame_size(crate::job::log::MAX_FRAME as u32)
        .connect_with_connector_lazy(connector))
}

/// Whether the same call may work later. This is the one place that decides what is retried.
pub fn is_transient(status: &Status) -> bool {
    // Only a status that the transport made has a source. One that the hub sent has none.
    status.source().is_some()
        || matches!(
            status.code(),
            Code::Unavailable | Code::Cancelled | Code::Unknown | Code::ResourceExhausted
        )
}

/// The cause of a failed call, in words for a person.
pub fn explain(status: &Status) -> anyhow::Error {
    let causes = || std::iter::successors(status.source(), |cause| (*cause).source());
    if let Some(unreachable) = causes().find_map(|cause| cause.downcast_ref::<Unreachable>()) {
        return unreachable.clone().into();
    }
    match causes().last() {
        Some(cause) => anyhow!("the connection to the hub broke: {cause}"),
        None => anyhow!("{}", status.message()),
    }
}

#[derive(Debug)]
struct PinnedAuthority {
    sha256: String,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for PinnedAuthority {
    /// The hub sends its authority's certificate along. If that is the pinned one, the usual checks run against it.
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let pinned = chain.iter().find(|certificate| keys::sha256_hex(certificate) == self.sha256);
        let mut roots = RootCertStore::empty();
        roots.add(pinned.ok_or(CertificateError::UnknownIssuer)?.clone())?;
        WebPkiServerVerifier::builder_with_provider(roots.into(), self.provider.clone())
            .build()
            .map_err(|error| rustls::Error::General(error.to_string()))?
            .verify_server_cert(leaf, &[], name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
