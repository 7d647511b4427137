//! Receipts: an in-toto statement about one attempt, in a DSSE envelope that its node and the hub have both signed.
//!
//! This is a stored format, which other people's programs read: add fields, with defaults.

mod envelope;
mod gate;

pub use envelope::{Authority, Envelope, signed_bytes};
pub use gate::Gate;

use crate::Error;
use crate::base::ids::{CommitId, JobId, Name, RepositoryId, SecretName};
use crate::fleet::attestation::{Evidence, Probes};
use crate::fleet::posture::Posture;
use crate::job::artifact::Artifact;
use crate::job::checkpoint::EarlierAttempt;
use crate::job::companion::Companion;
use crate::job::report::{Ending, SideBranch};
use crate::job::step::{Place, StepKind};
use crate::network::{Contact, Rule};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const STATEMENT_TYPE: &str = "https://in-toto.io/Statement/v1";
const PREDICATE_TYPE: &str = "urn:muster:receipt:v1";

/// An envelope's bytes as `muster receipt` prints them, whose digest a pull request names.
pub fn printed(json: &str) -> Result<String, Error> {
    Ok(format!("{:#}\n", crate::base::wire::json::<serde_json::Value>(json, "receipt")?))
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Statement {
    #[serde(rename = "_type")]
    kind: String,
    subject: Vec<Subject>,
    predicate_type: String,
    pub predicate: Receipt,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Subject {
    name: String,
    digest: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub job: JobId,
    pub attempt: u32,
    pub submitter: Name,
    pub node: Name,
    pub node_key_sha256: String,
    pub spec_sha256: String,
    pub repository: Option<RepositoryId>,
    /// The job whose id names the branch.
    pub branch_of: JobId,
    pub base_commit: Option<CommitId>,
    pub result_commit: Option<CommitId>,
    pub side_branches: Vec<SideBranch>,
    /// Why the result must not be published, if it must not.
    #[serde(rename = "held")]
    pub secret_found: Option<String>,
    pub ending: Ending,
    /// Only if the job exited by itself.
    pub exit_code: Option<i32>,
    pub posture: Posture,
    /// The node's attestation that was in force.
    pub evidence: Evidence,
    pub image_digest: Option<String>,
    /// Set if the node built the image.
    pub image_build: Option<ImageBuild>,
    pub policy_digest: Option<String>,
    pub started_at: Timestamp,
    /// What the probes showed in this job's own sandbox, just before its first step.
    #[serde(default, deserialize_with = "crate::fleet::attestation::known_optional_probes")]
    pub enforcement: Option<Probes>,
    /// Each start of a step, in order.
    pub steps: Vec<StepRun>,
    /// Each time that somebody had unconfined access to the tree through `muster shell`.
    pub shells: Vec<ShellUse>,
    /// The attempts whose work this one went on from, oldest first. The other fields are of this attempt alone.
    #[serde(default)]
    pub earlier_attempts: Vec<EarlierAttempt>,
    /// `None` for an unconfined job, whose traffic nobody saw.
    pub egress: Option<Egress>,
    pub secrets: Vec<SecretName>,
    #[serde(default)]
    pub services: Vec<ServiceRun>,
    #[serde(default)]
    pub artifacts: Vec<Artifact>,
    /// The other repositories that it could read.
    #[serde(default)]
    pub companions: Vec<Companion>,
    /// Whether a tree got what the same setup left on the same commit in an earlier job, in place of its own.
    #[serde(default)]
    pub skipped_setup: bool,
    /// Those that reached the agent, in order.
    #[serde(default)]
    pub messages: Vec<crate::job::message::Quote>,
    /// The reviewer's latest.
    #[serde(default)]
    pub review: Option<crate::job::review::Review>,
    pub log: LogDigest,
    pub finished_at: Timestamp,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ImageBuild {
    pub dockerfile: String,
    /// What the Dockerfile and its context were read from.
    pub commit: CommitId,
    /// No build is: its commands run as root, with the engine's network, and `egress` does not cover them.
    pub confined: bool,
}

impl ImageBuild {
    pub const CAVEAT: &str = "as root and with the engine's network, outside the job's confinement";
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepRun {
    /// An index into the spec's steps.
    pub step: usize,
    pub kind: StepKind,
    /// Empty for an agent step, whose prompt the spec's digest covers.
    pub command: Vec<String>,
    pub agent: Option<String>,
    pub ran_in: Place,
    /// Set for a run in the checks' own tree: the commit that they judge.
    pub checked_commit: Option<CommitId>,
    /// Only if it exited by itself.
    pub exit_code: Option<i32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShellUse {
    pub by: Name,
    pub opened_at: Timestamp,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub confined: bool,
    /// Set if it was a connection to this port of the job's, through `muster forward`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceRun {
    pub name: String,
    pub command: Vec<String>,
    pub image: Option<String>,
    pub image_digest: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Egress {
    /// With those that were added while the job ran.
    pub rules: Vec<Rule>,
    pub setup_rules: Vec<Rule>,
    /// What its agents and checks could download from.
    #[serde(default)]
    pub download_rules: Vec<Rule>,
    /// What its agent steps could reach besides.
    pub agent_rules: Vec<Rule>,
    pub reached: Vec<Contact>,
    pub denied: Vec<Contact>,
}

#[derive(Serialize, Deserialize)]
pub struct LogDigest {
    /// These two are of the log as it is stored, in frames.
    pub bytes: u64,
    pub sha256: String,
    pub stdout_sha256: String,
    pub stderr_sha256: String,
}

impl Receipt {
    /// The commit that the job's branch ended at.
    pub fn final_commit(&self) -> Option<&CommitId> {
        self.result_commit.as_ref().or(self.base_commit.as_ref())
    }

    fn subjects(&self) -> Vec<Subject> {
        let subject = |name, algorithm: &str, digest: &str| Subject {
            name,
            digest: [(algorithm.to_owned(), digest.to_owned())].into(),
        };
        let commit =
            self.final_commit().map(|commit| subject(self.branch_of.branch(), "gitCommit", commit.as_str()));
        commit.into_iter().chain([subject("log".to_owned(), "sha256", &self.log.sha256)]).collect()
    }
}

impl Statement {
    pub fn about(receipt: Receipt) -> Self {
        Self {
            kind: STATEMENT_TYPE.to_owned(),
            subject: receipt.subjects(),
            predicate_type: PREDICATE_TYPE.to_owned(),
            predicate: receipt,
        }
    }

    pub fn parse(payload: &[u8]) -> anyhow::Result<Self> {
        let statement: Self = serde_json::from_slice(payload)?;
        anyhow::ensure!(
            statement.kind == STATEMENT_TYPE && statement.predicate_type == PREDICATE_TYPE,
            "it is not a Muster receipt"
        );
        anyhow::ensure!(
            statement.subject == statement.predicate.subjects(),
            "its subject is not the job's result"
        );
        Ok(statement)
    }
}
