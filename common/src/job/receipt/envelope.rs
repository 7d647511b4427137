//! The DSSE envelope, and checking it with nothing but the hub's certificate.

use super::{Receipt, Statement};
use crate::Error;
use crate::base::keys;
use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use serde::{Deserialize, Serialize};
use x509_parser::certificate::X509Certificate;
use x509_parser::pem::parse_x509_pem;

const PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";
/// Others may add theirs, but each costs a pass over the payload.
const MAX_SIGNATURES: usize = 32;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[derive(schemars::JsonSchema)]
#[schemars(rename = "Receipt")]
pub struct Envelope {
    payload_type: String,
    payload: String,
    signatures: Vec<Signature>,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
struct Signature {
    /// SHA-256 of the public key's point. Only a hint.
    #[serde(default)]
    keyid: String,
    sig: String,
    /// The node's certificate. The hub's is left out, so that nobody is tempted to trust it from here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cert: Option<String>,
}

/// DSSE's pre-authentication encoding: what both parties sign.
pub fn signed_bytes(payload: &[u8]) -> Vec<u8> {
    [format!("DSSEv1 {} {PAYLOAD_TYPE} {} ", PAYLOAD_TYPE.len(), payload.len()).as_bytes(), payload].concat()
}

fn decode(text: &str) -> Option<Vec<u8>> {
    STANDARD.decode(text).or_else(|_| URL_SAFE.decode(text)).ok()
}

fn public_key<'a>(certificate: &'a X509Certificate<'_>) -> &'a [u8] {
    &certificate.public_key().subject_public_key.data
}

impl Envelope {
    pub fn new(payload: &[u8]) -> Self {
        Self {
            payload_type: PAYLOAD_TYPE.to_owned(),
            payload: STANDARD.encode(payload),
            signatures: Vec::new(),
        }
    }

    pub fn add_signature(&mut self, public_key: &[u8], signature: &[u8], certificate_pem: Option<String>) {
        self.signatures.push(Signature {
            keyid: keys::sha256_hex(public_key),
            sig: STANDARD.encode(signature),
            cert: certificate_pem,
        });
    }
}

/// The public key of a hub that somebody trusts.
pub struct Authority(Vec<u8>);

impl Authority {
    pub fn from_pem(pem: &[u8]) -> Result<Self, Error> {
        let key =
            parse_x509_pem(pem).ok().and_then(|(_, pem)| Some(public_key(&pem.parse_x509().ok()?).to_vec()));
        key.map(Self).ok_or_else(|| {
            Error::invalid("the CA file holds no PEM certificate").hint("`muster hub ca` prints one")
        })
    }

    /// The receipt in an envelope's JSON, if this hub and the node that it names have both signed it.
    ///
    /// No clock is consulted. The hub countersigns only for a node whose certificate is valid at that moment,
    /// so its signature vouches for that for ever.
    pub fn verify(&self, json: &[u8]) -> Result<Receipt> {
        let envelope: Envelope = serde_json::from_slice(json).context("it is not a DSSE envelope")?;
        ensure!(envelope.payload_type == PAYLOAD_TYPE, "it is not an in-toto statement");
        ensure!(envelope.signatures.len() <= MAX_SIGNATURES, "it has more than {MAX_SIGNATURES} signatures");
        let payload = decode(&envelope.payload).context("its payload is not base64")?;
        let message = signed_bytes(&payload);
        let is_by = |key: &[u8], signature: &Signature| {
            decode(&signature.sig).is_some_and(|bytes| keys::verify(key, &message, &bytes))
        };
        ensure!(
            envelope.signatures.iter().any(|signature| is_by(&self.0, signature)),
            "it lacks this hub's signature: it was altered, or it comes from another hub"
        );

        let receipt = Statement::parse(&payload)?.predicate;
        let is_the_nodes = |signature: &Signature| {
            let (_, pem) = parse_x509_pem(signature.cert.as_ref()?.as_bytes()).ok()?;
            let certificate = pem.parse_x509().ok()?;
            let (subject, key) = (certificate.subject(), public_key(&certificate));
            let holds = keys::verify(
                &self.0,
                certificate.tbs_certificate.as_ref(),
                &certificate.signature_value.data,
            ) && subject.iter_organizational_unit().next()?.as_str() == Ok("node")
                && subject.iter_common_name().next()?.as_str() == Ok(receipt.node.as_str())
                && keys::sha256_hex(key) == receipt.node_key_sha256
                && is_by(key, signature);
            holds.then_some(())
        };
        envelope
            .signatures
            .iter()
            .find_map(is_the_nodes)
            .with_context(|| format!("it lacks a valid signature from node {}", receipt.node))?;
        Ok(receipt)
    }
}
