//! The hub's own certificate authority.

use crate::storage::Db;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Value, sql};
use crate::storage::master_key::MasterKey;
use anyhow::{Context, Result};
use muster_common::base::ids::{Name, random_id};
use muster_common::base::keys;
use muster_common::base::sealing::SealingKey;
use muster_common::client::address_book;
use muster_common::client::connect::HUB_TLS_NAME;
use muster_common::config::settings::Settings;
use muster_common::fleet::role::Role;
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SigningKey,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::server::WebPkiClientVerifier;
use time::{Duration, OffsetDateTime};

pub(crate) const KEY_PURPOSE: &str = "authority key";
/// Lets a machine whose clock is behind accept a new certificate.
const BACKDATING: Duration = Duration::days(2);
const AUTHORITY_LIFETIME: Duration = Duration::days(30 * 365);
const CERTIFICATE_LIFETIME: Duration = Duration::days(10 * 365);

pub(crate) struct Authority {
    certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
    pub node_lifetime: std::time::Duration,
}

pub(crate) struct Issued {
    pub pem: String,
    pub key_sha256: String,
}

impl Authority {
    /// With the master key. `None` before the first start.
    pub(crate) async fn load(
        db: &Db,
        master_key: &MasterKey,
        settings: &Settings,
    ) -> Result<Option<(Self, SealingKey)>> {
        let Some((certificate_pem, sealed_key)) = stored(db).await? else { return Ok(None) };
        let (master_key, key) = master_key.open(KEY_PURPOSE, &sealed_key)?;
        let certificate = CertificateDer::from_pem_slice(certificate_pem.as_bytes())?;
        let issuer = Issuer::from_ca_cert_der(&certificate, KeyPair::try_from(key)?)?;
        Ok(Some((
            Self { issuer, certificate, node_lifetime: settings.node_certificate_lifetime },
            master_key,
        )))
    }

    /// Makes it on the first start.
    pub(crate) async fn open(
        db: &Db,
        master_key: &MasterKey,
        settings: &Settings,
    ) -> Result<(Self, SealingKey)> {
        if stored(db).await?.is_none() {
            // Receipts are checked as P-256, whatever the library's default is.
            let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
            let mut params = parameters(&format!("Muster authority {}", random_id()), AUTHORITY_LIFETIME);
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages.push(KeyUsagePurpose::KeyCertSign);
            let sealed = master_key.for_a_new_database()?.seal(KEY_PURPOSE, key.serialized_der())?;
            save(db, &params.self_signed(&key)?.pem(), sealed).await?;
        }
        Self::load(db, master_key, settings).await?.context("the authority has gone from the database")
    }

    pub(crate) fn pem(&self) -> String {
        keys::certificate_pem(&self.certificate)
    }

    /// Returns the public key and the signature. `message` must be in a form that no certificate has.
    pub(crate) fn sign(&self, message: &[u8]) -> Result<(&[u8], Vec<u8>)> {
        Ok((self.issuer.key().public_key_raw(), self.issuer.key().sign(message)?))
    }

    pub(crate) fn fingerprint(&self) -> [u8; 32] {
        keys::sha256(&self.certificate)
    }

    pub(crate) fn sha256(&self) -> String {
        hex::encode(self.fingerprint())
    }

    /// A client certificate for the request's key. Whatever else the request asks for is ignored.
    pub(crate) fn issue(&self, signing_request: &[u8], name: &Name, role: Role) -> Result<Issued> {
        let key = requested_key(signing_request)?;
        let (kind, lifetime) = match role {
            Role::Node => ("node", self.node_lifetime.try_into()?),
            _ => ("person", CERTIFICATE_LIFETIME),
        };
        let mut params = parameters(name.as_str(), lifetime);
        params.distinguished_name.push(DnType::OrganizationalUnitName, kind);
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        Ok(Issued {
            pem: params.signed_by(&key, &self.issuer)?.pem(),
            key_sha256: keys::sha256_hex(key.der_bytes()),
        })
    }

    /// TLS with a fresh server key. A client may come without a certificate, in order to enrol. The
    /// certificate names the hubs' addresses, so that every caller learns of the other hubs with no call of its own.
    pub(crate) fn server_config(&self, hub_addresses: &[String]) -> Result<rustls::ServerConfig> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let mut params = parameters("Muster hub", CERTIFICATE_LIFETIME);
        params.subject_alt_names.push(rcgen::SanType::DnsName(HUB_TLS_NAME.try_into()?));
        let uris = hub_addresses
            .iter()
            .filter_map(|address| format!("{}{address}", address_book::SCHEME).try_into().ok());
        params.subject_alt_names.extend(uris.map(rcgen::SanType::URI));
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone(), self.certificate.clone()];

        let mut roots = rustls::RootCertStore::empty();
        roots.add(self.certificate.clone())?;
        let provider = keys::crypto_provider();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let mut config = rustls::ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(clients.allow_unauthenticated().build()?)
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(config)
    }
}

/// The key whose holder signed the request.
pub(crate) fn requested_key(signing_request: &[u8]) -> Result<rcgen::PublicKey> {
    let key = CertificateSigningRequestParams::from_der(&signing_request.into())?.public_key;
    anyhow::ensure!(key.algorithm() == &rcgen::PKCS_ECDSA_P256_SHA256, "the key is not ECDSA on P-256");
    Ok(key)
}

fn parameters(common_name: &str, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = OffsetDateTime::now_utc() - BACKDATING;
    params.not_after = OffsetDateTime::now_utc() + lifetime;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params
}

/// The certificate and the sealed key.
pub(crate) async fn stored(db: &Db) -> StoreResult<Option<(String, Vec<u8>)>> {
    db.one(sql("SELECT certificate_pem, sealed_key FROM authority"), |row| Ok((row.get(0)?, row.get(1)?)))
        .await
}

async fn save(db: &Db, certificate_pem: &str, sealed_key: Vec<u8>) -> StoreResult<()> {
    let insert = sql("INSERT INTO authority (certificate_pem, sealed_key) VALUES ($1, $2)");
    db.write(vec![insert.text(certificate_pem).value(Value::Bytes(Some(sealed_key)))]).await
}
