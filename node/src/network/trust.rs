//! Whom a job and its proxy trust: the node's roots, and for the job alone an authority that is made for it.

use anyhow::Result;
use muster_common::base::ids::JobId;
use muster_common::base::keys;
use muster_common::network::Host;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use time::{Duration, OffsetDateTime};

/// Longer than any job.
const LIFETIME: Duration = Duration::days(390);

pub(crate) struct Roots {
    extra: Vec<CertificateDer<'static>>,
    pem: OnceLock<String>,
}

impl Roots {
    pub(crate) fn new(extra_files: &[PathBuf]) -> Result<Self> {
        Ok(Self { extra: keys::read_extra_ca(extra_files)?, pem: OnceLock::new() })
    }

    pub(super) fn pem(&self) -> &str {
        self.pem.get_or_init(|| {
            let system = rustls_native_certs::load_native_certs().certs;
            self.extra.iter().chain(&system).map(|certificate| keys::certificate_pem(certificate)).collect()
        })
    }
}

/// The certificates of a bundle as a Java key store. Java checks a store's digest only if it is given a password.
pub(super) fn java_store(bundle: &Path) -> Result<Vec<u8>> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let certificates = keys::read_certificates(bundle)?;
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (number, certificate) in certificates.iter().enumerate() {
        let (kind, length) = (TRUSTED_CERTIFICATE.to_be_bytes(), (certificate.len() as u32).to_be_bytes());
        store.extend(
            [&kind[..], &text(&format!("muster-{number}")), &[0; 8], &text("X.509"), &length, certificate]
                .concat(),
        );
    }
    // This is the password of every JDK's own store, which some programs give by habit.
    let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let digest = ring::digest::digest(
        &ring::digest::SHA1_FOR_LEGACY_USE_ONLY,
        &[&password[..], b"Mighty Aphrodite", &store].concat(),
    );
    Ok([&store, digest.as_ref()].concat())
}

/// TLS towards the world, from a job's bundle less its first certificate, which is the job's own authority.
pub(super) fn client_config(bundle: &Path) -> Result<rustls::ClientConfig> {
    keys::client_config(keys::read_certificates(bundle)?.into_iter().skip(1))
}

/// Its key is only ever in memory.
#[derive(Serialize, Deserialize)]
pub(super) struct Authority {
    pub certificate_pem: String,
    key_pem: String,
}

impl Authority {
    pub(super) fn generate(job: &JobId) -> Result<Self> {
        let (key, mut params) =
            (KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?, CertificateParams::default());
        describe(&mut params, &format!("Muster job {job}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self { certificate_pem: params.self_signed(&key)?.pem(), key_pem: key.serialize_pem() })
    }

    /// TLS towards the job, as that host.
    pub(super) fn server_config(&self, host: &Host) -> Result<rustls::ServerConfig> {
        let issuer = Issuer::from_ca_cert_pem(&self.certificate_pem, KeyPair::from_pem(&self.key_pem)?)?;
        let (key, mut params) =
            (KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?, CertificateParams::new([host.bare()])?);
        describe(&mut params, "Muster egress proxy");
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python insists on it from 3.13.
        params.use_authority_key_identifier_extension = true;
        let chain = vec![params.signed_by(&key, &issuer)?.der().clone()];
        let mut config = rustls::ServerConfig::builder_with_provider(keys::crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(config)
    }
}

fn describe(params: &mut CertificateParams, common_name: &str) {
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = OffsetDateTime::now_utc() - Duration::days(1);
    params.not_after = OffsetDateTime::now_utc() + LIFETIME;
}
