//! Keys, signatures and digests. Every key is ECDSA on P-256.

use anyhow::{Context, Result, anyhow, ensure};
use rcgen::SigningKey;
use ring::rand::{SecureRandom, SystemRandom};
use ring::{digest, signature};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use std::path::{Path, PathBuf};

pub struct PrivateKey(rcgen::KeyPair);

impl PrivateKey {
    pub fn generate() -> Result<Self> {
        Ok(Self(rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?))
    }

    pub fn from_pem(pem: &str) -> Result<Self> {
        Ok(Self(rcgen::KeyPair::from_pem(pem).context("the private key is damaged")?))
    }

    pub fn to_pem(&self) -> String {
        self.0.serialize_pem()
    }

    /// A PKCS #10 request in DER, which proves possession of this key.
    pub fn signing_request(&self) -> Result<Vec<u8>> {
        Ok(rcgen::CertificateParams::default().serialize_request(&self.0)?.der().to_vec())
    }

    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>> {
        Ok(self.0.sign(message)?)
    }

    pub fn public_key(&self) -> &[u8] {
        self.0.public_key_raw()
    }
}

/// `public_key` is an uncompressed point, as a certificate holds it.
pub fn verify(public_key: &[u8], message: &[u8], signature: &[u8]) -> bool {
    signature::UnparsedPublicKey::new(&signature::ECDSA_P256_SHA256_ASN1, public_key)
        .verify(message, signature)
        .is_ok()
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(digest::digest(&digest::SHA256, bytes).as_ref());
    hash
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(sha256(bytes))
}

pub fn hmac_sha256(key: &[u8], message: &[u8]) -> Vec<u8> {
    ring::hmac::sign(&ring::hmac::Key::new(ring::hmac::HMAC_SHA256, key), message).as_ref().to_vec()
}

pub fn random_secret<const N: usize>() -> Result<[u8; N]> {
    let mut secret = [0; N];
    SystemRandom::new().fill(&mut secret).map_err(|_| anyhow!("the system gave no random bytes"))?;
    Ok(secret)
}

pub fn read_certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = read.with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", file.display());
    Ok(certificates)
}

/// The certificates in the files that the setting `extra_ca` names.
pub fn read_extra_ca(files: &[PathBuf]) -> Result<Vec<CertificateDer<'static>>> {
    let each = files.iter().map(|file| read_certificates(file).context("extra_ca"));
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

/// For calling servers that these authorities vouch for.
pub fn client_config(
    trusted: impl IntoIterator<Item = CertificateDer<'static>>,
) -> Result<rustls::ClientConfig> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(trusted);
    let builder = rustls::ClientConfig::builder_with_provider(crypto_provider());
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth())
}

pub fn certificate_pem(der: &[u8]) -> String {
    use base64::Engine;
    let mut pem = String::with_capacity(2 * der.len()) + "-----BEGIN CERTIFICATE-----\n";
    for line in der.chunks(48) {
        base64::engine::general_purpose::STANDARD.encode_string(line, &mut pem);
        pem.push('\n');
    }
    pem + "-----END CERTIFICATE-----\n"
}

/// The one provider behind every TLS connection.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it builds wherever there is a C compiler"
)]
pub fn crypto_provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    use rustls::crypto::ring::{default_provider, kx_group};
    // A client makes a key for the first group alone. P-384 would cost each side a millisecond of every handshake.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    rustls::crypto::CryptoProvider { kx_groups, ..default_provider() }.into()
}
