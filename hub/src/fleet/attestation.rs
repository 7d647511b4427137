//! Decides what an attestation shows. A node's word for its posture counts for nothing without the probes.

use muster_common::base::ids::Name;
use muster_common::base::text::shorten;
use muster_common::fleet::attestation::{EVIDENCE_FORMAT, Evidence, MIN_LANDLOCK_ABI, Outcome, Probe};
use muster_common::fleet::posture::{AllowHost, Capabilities, Capability, Posture};
use muster_proto::v1::Attestation;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

const MAX_EVIDENCE: usize = 64 * 1024;

const SANDBOX_PROBES: [(Probe, &str); 6] = [
    (Probe::Read, "read a file outside its own"),
    (Probe::Write, "write a file outside its own"),
    (Probe::HostFiles, "see the node's files"),
    (Probe::Connect, "connect to a listener on the host"),
    (Probe::Route, "find a route to the network"),
    (Probe::Privileges, "hold or gain privileges"),
];

const OPTIONAL_PROBES: [(Probe, Capability); 5] = [
    (Probe::Truncate, Capability::LandlockTruncate),
    (Probe::UnixSocket, Capability::LandlockUnixSockets),
    (Probe::ExceedCpu, Capability::CpuLimit),
    (Probe::ExceedMemory, Capability::MemoryLimit),
    (Probe::ExceedProcesses, Capability::ProcessLimit),
];

/// What an accepted attestation showed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Attested {
    pub posture: Posture,
    pub capabilities: Capabilities,
    pub allow_host: AllowHost,
    pub no_sandbox: Option<String>,
    /// The agents' programs that a job finds in that posture, and those on the host.
    pub programs: BTreeSet<String>,
    pub host_programs: BTreeSet<String>,
    pub evidence_json: String,
}

/// `nonce` is the challenge that is open on the stream, if any. The error is the reason for quarantine.
pub(crate) fn verify(
    attestation: &Attestation,
    node: &Name,
    public_key: &[u8],
    nonce: Option<&str>,
    demanded: Option<Posture>,
) -> Result<Attested, String> {
    let refused = |why: &str| format!("its attestation was refused: {}", shorten(why, 300));
    if attestation.evidence_json.len() > MAX_EVIDENCE {
        return Err(refused("it is too large"));
    }
    let evidence = Evidence::open(attestation, public_key).map_err(|error| refused(&error.to_string()))?;
    if evidence.format != EVIDENCE_FORMAT {
        return Err(refused("it is in a format that this hub does not know; upgrade the hub"));
    }
    if Some(evidence.nonce.as_str()) != nonce {
        return Err(refused("it does not answer the hub's current challenge, so it may be a replay"));
    }
    if evidence.node != *node {
        return Err(refused("it is about another node"));
    }
    check_platform(&evidence).map_err(refused)?;
    if let Some(failure) = &evidence.failure {
        return Err(shorten(failure, 1000));
    }
    if let Some(demanded) = demanded.filter(|demanded| *demanded != evidence.posture) {
        let why = evidence.no_sandbox.map(|why| format!(": {}", shorten(&why, 1000))).unwrap_or_default();
        return Err(format!(
            "its token demands the posture {demanded}, and it has {}{why}",
            evidence.posture
        ));
    }
    Ok(Attested {
        capabilities: capabilities(&evidence)?,
        posture: evidence.posture,
        allow_host: evidence.allow_host,
        no_sandbox: evidence.no_sandbox.map(|why| shorten(&why, 1000)),
        programs: evidence.programs,
        host_programs: evidence.host_programs,
        evidence_json: attestation.evidence_json.clone(),
    })
}

fn check_platform(evidence: &Evidence) -> Result<(), &'static str> {
    let claims_container = evidence.posture == Posture::LinuxDockerLandlock || evidence.engine.is_some();
    match (evidence.os.as_str(), evidence.posture) {
        ("macos", _) if claims_container => Err("macOS runs no job in a container"),
        ("macos", Posture::MacosHost) => Ok(()),
        ("linux", posture) if posture != Posture::MacosHost => Ok(()),
        _ => Err("its posture does not exist on its operating system"),
    }
}

fn capabilities(evidence: &Evidence) -> Result<Capabilities, String> {
    let denied = |probe| evidence.probes.get(&probe) == Some(&Outcome::Denied);
    if evidence.probes.get(&Probe::OwnFiles) != Some(&Outcome::Allowed) {
        return Err("the canary could not write in its own folder, so no job could".to_owned());
    }
    let mut capabilities = Capabilities::new();
    if !evidence.allow_host.entries().is_empty() {
        capabilities.insert(Capability::Host);
    }
    if !evidence.posture.is_confined() {
        return Ok(capabilities);
    }
    let escapes: Vec<_> =
        SANDBOX_PROBES.iter().filter(|(probe, _)| !denied(*probe)).map(|(_, what)| *what).collect();
    if !escapes.is_empty() {
        return Err(format!("the sandbox does not hold: the canary could {}", escapes.join(", and ")));
    }
    // An older node has no such path, and does not try it.
    if evidence.probes.get(&Probe::OtherHost) == Some(&Outcome::Allowed) {
        return Err("the sandbox does not hold: the canary could reach a host that no rule allows".to_owned());
    }
    if evidence.landlock_abi.is_none_or(|abi| abi < MIN_LANDLOCK_ABI) || evidence.policy_digest.is_none() {
        return Err(format!("it shows no Landlock policy of ABI {MIN_LANDLOCK_ABI} or later"));
    }
    capabilities.extend([Capability::Sandbox, Capability::NetworkIsolation]);
    capabilities.extend(OPTIONAL_PROBES.iter().filter(|(probe, _)| denied(*probe)).map(|(_, shown)| *shown));
    capabilities.extend(evidence.limited_by.map(|_| Capability::MemoryLimit));
    if evidence.posture == Posture::LinuxDockerLandlock {
        if evidence.engine.is_none() || evidence.image_digest.is_none() {
            return Err("it claims a container and names no engine or no image".to_owned());
        }
        capabilities.insert(Capability::Container);
    }
    Ok(capabilities)
}

#[cfg(test)]
mod tests {
    use super::*;
    use muster_common::base::keys::PrivateKey;

    fn judge(change: impl FnOnce(&mut Evidence)) -> Result<Attested, String> {
        let denials = SANDBOX_PROBES.map(|(probe, _)| (probe, Outcome::Denied));
        let mut evidence = Evidence {
            limited_by: None,
            programs: Default::default(),
            host_programs: Default::default(),
            format: EVIDENCE_FORMAT,
            node: Name::from_hint("one"),
            nonce: "nonce".into(),
            posture: Posture::LinuxDockerLandlock,
            probes: denials.into_iter().chain([(Probe::OwnFiles, Outcome::Allowed)]).collect(),
            failure: None,
            no_sandbox: None,
            allow_host: AllowHost::default(),
            version: "1".into(),
            os: "linux".into(),
            arch: "x86_64".into(),
            kernel: "6".into(),
            landlock_abi: Some(2),
            engine: Some("Docker Engine".into()),
            image: Some("tools".into()),
            image_digest: Some("sha256:00".into()),
            policy_digest: Some("sha256:11".into()),
        };
        change(&mut evidence);
        let key = PrivateKey::generate().unwrap();
        verify(&evidence.sign(&key).unwrap(), &Name::from_hint("one"), key.public_key(), Some("nonce"), None)
    }

    #[test]
    fn capabilities_follow_from_the_probes_alone() {
        use Capability::{Container, MemoryLimit, NetworkIsolation, Sandbox};
        assert_eq!(judge(|_| {}).unwrap().capabilities, [Sandbox, Container, NetworkIsolation].into());
        let limited = judge(|evidence| evidence.probes.extend([(Probe::ExceedMemory, Outcome::Denied)]));
        assert_eq!(limited.unwrap().capabilities, [Sandbox, Container, NetworkIsolation, MemoryLimit].into());
        assert_eq!(judge(|evidence| evidence.posture = Posture::LinuxHost).unwrap().capabilities, [].into());
    }

    #[test]
    fn a_sandbox_is_refused_if_any_probe_got_through_or_was_not_tried() {
        for (probe, what) in SANDBOX_PROBES {
            assert!(
                judge(|evidence| evidence.probes.extend([(probe, Outcome::Allowed)]))
                    .unwrap_err()
                    .contains(what)
            );
            assert!(
                judge(|evidence| evidence.probes.retain(|tried, _| *tried != probe))
                    .unwrap_err()
                    .contains(what)
            );
        }
        assert!(judge(|evidence| evidence.probes.extend([(Probe::OwnFiles, Outcome::Denied)])).is_err());
        assert!(judge(|evidence| evidence.landlock_abi = Some(1)).is_err());
        assert!(judge(|evidence| evidence.image_digest = None).is_err());
        assert!(judge(|evidence| evidence.node = Name::from_hint("other")).is_err());
    }

    #[test]
    fn macos_may_attest_only_a_plain_host() {
        let on_macos = |posture, engine: Option<&str>| {
            judge(|evidence| {
                (evidence.os, evidence.posture, evidence.engine) =
                    ("macos".into(), posture, engine.map(Into::into))
            })
        };
        assert_eq!(on_macos(Posture::MacosHost, None).unwrap().capabilities, [].into());
        assert!(
            on_macos(Posture::LinuxDockerLandlock, None)
                .unwrap_err()
                .contains("macOS runs no job in a container")
        );
        assert!(
            on_macos(Posture::MacosHost, Some("Docker"))
                .unwrap_err()
                .contains("macOS runs no job in a container")
        );
        assert!(on_macos(Posture::LinuxLandlock, None).is_err());
    }
}
