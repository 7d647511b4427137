//! Reads the `database` setting. No message repeats it, since it may hold a password.

use anyhow::{Context, Result, anyhow, bail, ensure};
use muster_common::base::keys;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, SignatureScheme};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How soon a connection that has gone dead without a word is given up.
const SILENCE: Duration = Duration::from_secs(10);

pub(super) fn read(url: &str, extra_ca: &[PathBuf]) -> Result<(Config, MakeRustlsConnect)> {
    let (address, query) = url.split_once('?').unwrap_or((url, ""));
    let (mut mode, mut authority, mut certificate, mut key, mut others) =
        (None, None, None, None, Vec::new());
    let path = |file| {
        percent_encoding::percent_decode_str(file).decode_utf8().map(|file| Some(PathBuf::from(&*file)))
    };
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.split_once('=') {
            Some(("sslmode", value)) => mode = Some(value),
            Some(("sslrootcert", file)) => authority = path(file)?,
            Some(("sslcert", file)) => certificate = path(file)?,
            Some(("sslkey", file)) => key = path(file)?,
            _ => others.push(pair),
        }
    }
    let mut config: Config = format!("{address}?{}", others.join("&")).parse().map_err(|error| {
        let cause = std::error::Error::source(&error).map(ToString::to_string).unwrap_or_default();
        anyhow!("write it as postgres://USER:PASSWORD@HOST:PORT/NAME, with any of @ : / ? % in the password percent-encoded ({cause})")
    })?;
    ensure!(!config.get_hosts().is_empty(), "it names no host");
    let is_local = config.get_hosts().iter().all(|host| match host {
        Host::Tcp(name) => muster_common::network::is_loopback(name),
        Host::Unix(_) => true,
    });
    config.ssl_mode(match mode {
        None if is_local && authority.is_none() && certificate.is_none() => SslMode::Disable,
        Some("disable") => SslMode::Disable,
        None | Some("require" | "verify-ca" | "verify-full") => SslMode::Require,
        Some(_) => bail!("sslmode must be verify-full or disable: the hub either checks whom it talks to, or says that it does not"),
    });
    if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
        config.password(password);
    }
    config.connect_timeout(CONNECT_TIMEOUT).tcp_user_timeout(SILENCE).keepalives_idle(SILENCE);
    // A replica may lag, and takes no writes.
    config.target_session_attrs(TargetSessionAttrs::ReadWrite);

    let authority = authority.filter(|file| file != "system");
    let trusted = match &authority {
        Some(file) => keys::read_certificates(file)?,
        None if config.get_ssl_mode() == SslMode::Disable => Vec::new(),
        None => [keys::read_extra_ca(extra_ca)?, rustls_native_certs::load_native_certs().certs].concat(),
    };
    let mut tls = keys::client_config(trusted.clone())?;
    if authority.is_some() {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(trusted.clone());
        let usual =
            WebPkiServerVerifier::builder_with_provider(roots.into(), keys::crypto_provider()).build()?;
        tls.dangerous().set_certificate_verifier(Arc::new(PinnedOrSigned { pinned: trusted, usual }));
    }
    if let Some(certificate) = certificate {
        let key = PrivateKeyDer::from_pem_file(key.as_ref().unwrap_or(&certificate))
            .context("sslcert needs its key; name a PEM file with sslkey")?;
        let identity = rustls::sign::CertifiedKey::new(
            keys::read_certificates(&certificate)?,
            keys::crypto_provider().key_provider.load_private_key(key)?,
        );
        tls.client_auth_cert_resolver = Arc::new(rustls::sign::SingleCertAndKey::from(identity));
    }
    Ok((config, MakeRustlsConnect::new(tls)))
}

/// As for psql, `sslrootcert` may be the server's own self-signed certificate.
#[derive(Debug)]
struct PinnedOrSigned {
    pinned: Vec<CertificateDer<'static>>,
    usual: Arc<WebPkiServerVerifier>,
}

impl ServerCertVerifier for PinnedOrSigned {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.pinned.iter().any(|pinned| pinned == leaf) {
            true => Ok(ServerCertVerified::assertion()),
            false => self.usual.verify_server_cert(leaf, chain, name, ocsp, now),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_is_reached_without_tls_unless_the_url_says_so() {
        for (url, mode) in [
            ("postgres://u@127.0.0.1/m", SslMode::Disable),
            ("postgres://u@%2Frun%2Fpostgresql/m", SslMode::Disable),
            ("postgres://u@localhost,db.example.com/m", SslMode::Require),
            ("postgresql://u@db.example.com/m?connect_timeout=9", SslMode::Require),
            ("postgres://u@localhost/m?sslmode=require", SslMode::Require),
            ("postgres://u@db.example.com/m?sslmode=disable", SslMode::Disable),
        ] {
            assert_eq!(read(url, &[]).unwrap().0.get_ssl_mode(), mode, "{url}");
        }
    }

    #[test]
    fn a_mistake_is_named_without_the_password() {
        for (rest, expected) in [
            ("h/m?sslmode=prefer", "verify-full or disable"),
            ("h:port/m", "write it as"),
            ("h/m?sslmod=x", "sslmod"),
            ("h/m?sslrootcert=/absent", "cannot read /absent"),
            ("/m", "no host"),
        ] {
            let fault = format!("{:#}", read(&format!("postgres://u:hunter2@{rest}"), &[]).err().unwrap());
            assert!(fault.contains(expected) && !fault.contains("hunter2"), "{fault}");
        }
    }
}
