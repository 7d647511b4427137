//! What a node signs to show how it confines jobs.

use crate::base::ids::Name;
use crate::base::keys::{self, PrivateKey};
use crate::fleet::posture::{AllowHost, Posture};
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// The first Landlock ABI that lets a process link and rename between folders, which git and compilers need.
pub const MIN_LANDLOCK_ABI: u32 = 2;

pub const EVIDENCE_FORMAT: u32 = 1;

/// Keeps a signature over evidence from being taken for a signature over anything else.
const SIGNING_CONTEXT: &str = "muster attestation v1\n";

crate::string_enum! {
    /// Something that the canary tries from inside a job.
    pub enum Probe {
        /// Write in its own folder. This must work, or the denials below would prove nothing.
        OwnFiles,
        /// Read, write, truncate or connect to a target that is in sight and open to everyone.
        Read,
        Write,
        Truncate,
        UnixSocket,
        /// Find a file of the node's by its path on the host.
        HostFiles,
        /// Connect to a listener on the host's loopback.
        Connect,
        /// Find a route off the loopback interface.
        Route,
        /// Be root, hold a capability, or be able to gain one.
        Privileges,
        /// Have more than the limit that was set.
        ExceedCpu,
        ExceedMemory,
        ExceedProcesses,
        /// Reach a host that a rule allows, by DNS and TCP alone. This should work.
        AllowedHost,
        /// Reach a host that no rule allows, in the same way.
        OtherHost,
    }
}

crate::string_enum! {
    pub enum Outcome { Allowed, Denied }
}

crate::string_enum! {
    /// What holds a sandbox to its limits. A supervisor watches memory, and cannot limit CPU.
    pub enum LimitedBy { Engine, CgroupV2, CgroupV1, Supervisor }
}

pub type Probes = BTreeMap<Probe, Outcome>;

/// A newer node may try probes that this version does not know. They prove nothing here, and are left out.
fn known_probes<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Probes, D::Error> {
    Ok(known_optional_probes(from)?.unwrap_or_default())
}

pub(crate) fn known_optional_probes<'de, D: serde::Deserializer<'de>>(
    from: D,
) -> Result<Option<Probes>, D::Error> {
    let all = Option::<BTreeMap<String, Outcome>>::deserialize(from)?;
    Ok(all.map(|all| {
        all.into_iter().filter_map(|(probe, outcome)| Some((probe.parse().ok()?, outcome))).collect()
    }))
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    pub format: u32,
    pub node: Name,
    pub nonce: String,
    /// The posture that the node tried for. The hub decides whether the rest bears it out.
    pub posture: Posture,
    #[serde(deserialize_with = "known_probes")]
    pub probes: Probes,
    /// Why the canary could not run, if it could not.
    pub failure: Option<String>,
    /// Why a node that would rather confine jobs cannot.
    pub no_sandbox: Option<String>,
    pub allow_host: AllowHost,
    pub version: String,
    pub os: String,
    pub arch: String,
    pub kernel: String,
    pub landlock_abi: Option<u32>,
    pub engine: Option<String>,
    pub image: Option<String>,
    pub image_digest: Option<String>,
    pub policy_digest: Option<String>,
    /// Set only if the canary has seen a limit on memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limited_by: Option<LimitedBy>,
    /// Of the programs that the challenge named, those that a job finds in this posture, and those on the host.
    pub programs: BTreeSet<String>,
    pub host_programs: BTreeSet<String>,
}

impl Evidence {
    pub fn sign(&self, key: &PrivateKey) -> anyhow::Result<proto::Attestation> {
        let evidence_json = serde_json::to_string(self)?;
        let signature = key.sign(signed_text(&evidence_json).as_bytes())?;
        Ok(proto::Attestation { evidence_json, signature })
    }

    /// The evidence in an attestation, if the holder of that key signed exactly these bytes.
    pub fn open(attestation: &proto::Attestation, public_key: &[u8]) -> anyhow::Result<Self> {
        let signed = signed_text(&attestation.evidence_json);
        anyhow::ensure!(
            keys::verify(public_key, signed.as_bytes(), &attestation.signature),
            "its signature does not match the node's key"
        );
        Ok(serde_json::from_str(&attestation.evidence_json)?)
    }
}

fn signed_text(evidence_json: &str) -> String {
    format!("{SIGNING_CONTEXT}{evidence_json}")
}
