//! What the node keeps on disk about an attempt. This is a stored format: add fields, with defaults.

use crate::agent::budget::Limits;
use crate::base::confine::User;
use crate::base::resources;
use crate::sandbox::executor::ResolvedImage;
use crate::sandbox::spares::Kind;
use anyhow::Context;
use jiff::Timestamp;
use muster_common::Error;
use muster_common::agent::usage::Money;
use muster_common::base::files::StateFile;
use muster_common::base::ids::{AttemptId, CommitId, JobId, Name, SandboxId};
use muster_common::base::sealing::SealingKey;
use muster_common::base::wire::{self};
use muster_common::config::settings::Settings;
use muster_common::fleet::attestation::{Evidence, Probes};
use muster_common::fleet::posture::Posture;
use muster_common::job::checkpoint::Resumption;
use muster_common::job::grant::{Grant, GrantedAgent};
use muster_common::job::receipt::ImageBuild;
use muster_common::job::spec::{JobSpec, SourceManifest, StepKind};
use muster_common::network::{Destination, Rule};
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub(super) const PREPARED: &str = "prepared.json";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    pub attempt: AttemptId,
    pub spec: JobSpec,
    pub manifest: Option<SourceManifest>,
    /// The result of an earlier job, from which this one's work starts.
    pub inherited: Option<CommitId>,
    /// Why its result is held back, whatever it does.
    #[serde(rename = "held")]
    pub secret_found: Option<String>,
    pub branch_of: JobId,
    pub grant: Grant,
    pub limits: Limits,
    pub max_log_size: Option<u64>,
    pub submitter: Name,
    pub submitter_is_admin: bool,
    /// These three are the handle by which a later daemon finds the sandbox again.
    pub posture: Posture,
    pub sandbox: SandboxId,
    pub user: User,
    /// Made anew for each round of checks.
    pub check_sandbox: SandboxId,
    /// Set if the hub may start another attempt once it has not heard of this one for so long.
    #[serde(default)]
    pub lease: Option<Duration>,
    #[serde(default)]
    pub resumption: Option<Resumption>,
    /// In the file, this holds the values of `spec.env`.
    #[serde(default)]
    sealed_env: Option<String>,
    #[serde(default)]
    pub free_disk_at_start: Option<u64>,
    /// Of the request that submitted the job, for the daemon's log.
    #[serde(default)]
    pub request_id: Option<String>,
    /// Whether its agents and checks may download from setup's hosts, and setup runs again on its result. An attempt that
    /// began without this must keep its order of runs.
    #[serde(default)]
    pub sets_up_results: bool,
    #[serde(default)]
    pub brief: Option<String>,
}

impl StateFile for Record {
    const FORMAT: u32 = 1;
}

const VARIABLES: &str = "variables of a job";

impl Record {
    pub(super) fn granted(&self, step: usize) -> anyhow::Result<&GrantedAgent> {
        let mut agents = self.grant.agents.iter();
        agents.find(|agent| agent.step == step).context("the hub did not say how to run its agent")
    }

    pub(super) fn sandbox_kind(&self, settings: &Settings) -> Kind {
        let (Self { spec, posture, .. }, offered) = (self, resources::offered(settings));
        let limits = resources::Limits {
            millicpus: spec.millicpus.unwrap_or(offered.millicpus),
            memory_bytes: spec.memory_bytes.unwrap_or(offered.memory_bytes / 4 * 3),
            processes: settings.max_processes,
        };
        let repository = spec.source.as_ref().map(|source| source.repository.clone());
        Kind { posture: *posture, image: spec.image.clone(), limits, repository }
    }

    /// As it is written to the disk.
    pub(super) fn sealed(&self, key: &SealingKey) -> anyhow::Result<Self> {
        let mut record = self.clone();
        if let env = std::mem::take(&mut record.spec.env)
            && !env.is_empty()
        {
            record.sealed_env = Some(hex::encode(key.seal(VARIABLES, &serde_json::to_vec(&env)?)?));
        }
        Ok(record)
    }

    pub(super) fn open(file: &std::path::Path, key: &SealingKey) -> anyhow::Result<Option<Self>> {
        let Some(mut record) = Self::load(file)? else { return Ok(None) };
        if let Some(sealed) = record.sealed_env.take() {
            let plain = key
                .unseal(VARIABLES, &hex::decode(sealed)?)
                .context("the job's variables cannot be decrypted")?;
            record.spec.env = serde_json::from_slice(&plain)?;
        }
        Ok(Some(record))
    }

    /// The rules of which an agent and a check get the part that reads. A rule for `*` would let them send the code to any
    /// host in a URL, so of that one they get only the hosts that have been reached.
    pub(super) fn download_rules(&self, reached: &[Destination]) -> Vec<Rule> {
        self.grant.setup_rules.iter().flat_map(|rule| rule.without_any_host(reached)).collect()
    }

    /// Whether its setup has something that no step may have in a tree with an agent's work.
    pub(super) fn setup_needs_the_base(&self) -> bool {
        self.grant.secrets.iter().any(|secret| secret.setup_only)
            || self
                .spec
                .steps
                .iter()
                .any(|step| step.kind == StepKind::Setup && step.on_host && self.posture.is_confined())
    }

    /// Whether all that its setup does shows in the files of its sandbox, and nobody is there to see it run.
    pub(super) fn may_skip_setup(&self) -> bool {
        let spec = &self.spec;
        let setups = Vec::from_iter(spec.steps.iter().filter(|step| step.kind == StepKind::Setup));
        let is_confined = self.posture.is_confined() && setups.iter().all(|step| !step.on_host);
        let is_plain = spec
            .source
            .as_ref()
            .is_some_and(|source| source.snapshot.is_none() && source.companions.is_empty());
        let has_all = !setups.is_empty() && !spec.caches.is_empty();
        has_all && is_confined && is_plain && spec.services.is_empty() && spec.ask_timeout_ms.is_none()
    }

    pub(super) fn is_for_setup(&self, secret: &muster_common::base::ids::SecretName) -> bool {
        // An agent's key is a placeholder wherever else it goes.
        !self
            .grant
            .secrets
            .iter()
            .any(|granted| granted.name == *secret && (granted.agent_only || !granted.maker_hosts.is_empty()))
    }

    /// How many of the job's messages the checkpoint's conversation holds.
    pub(super) fn delivered_before(&self) -> u32 {
        let is_own =
            |from: &&Resumption| from.earlier.last().is_some_and(|earlier| earlier.job == self.attempt.job);
        let is_kept = |from: &&Resumption| from.conversation_of.is_some() || !from.position.is_under_way;
        self.resumption.as_ref().filter(is_own).filter(is_kept).map_or(0, |from| from.position.delivered)
    }

    /// The commit that the job's work starts from.
    pub(super) fn base(&self) -> Option<&CommitId> {
        self.inherited.as_ref().or(self.spec.source.as_ref().map(|source| source.base()))
    }

    /// That of the checkpoint which this attempt goes on from.
    pub(super) fn resumed_commit(&self) -> Option<&CommitId> {
        self.resumption.as_ref()?.commit.as_ref()
    }

    /// The commit that the tree is moved to after its setup.
    pub(super) fn starting_point(&self) -> Option<&CommitId> {
        self.resumed_commit().or(self.inherited.as_ref())
    }

    pub(super) fn new(
        attempt: AttemptId,
        assignment: proto::Assignment,
        user: impl Fn(Posture) -> User,
    ) -> Result<Self, Error> {
        let posture = wire::word(&assignment.posture, "posture")?;
        let spec: JobSpec = wire::required(assignment.spec, "spec")?.try_into()?;
        let manifest = assignment.manifest.map(TryInto::try_into).transpose()?;
        muster_common::require!(
            spec.source.is_some() == manifest.is_some(),
            "its source and its manifest disagree"
        );
        let cost = match assignment.max_cost {
            Some(limit) => {
                Some((Money(limit), wire::json(&wire::required(assignment.prices, "prices")?, "prices")?))
            }
            None => None,
        };
        Ok(Self {
            limits: Limits {
                cost,
                tokens: assignment.max_tokens,
                unpriced_tokens: assignment.max_unpriced_tokens,
                are_defaults: assignment.limits_are_defaults,
            },
            sealed_env: None,
            free_disk_at_start: None,
            request_id: assignment.request_id,
            sets_up_results: true,
            brief: assignment.brief,
            max_log_size: assignment.max_log_size,
            inherited: wire::parse_optional(assignment.inherited.map(|inherited| inherited.commit))?,
            secret_found: assignment.held,
            lease: assignment.lease_ms.map(Duration::from_millis),
            resumption: assignment.resumption.map(|json| wire::json(&json, "resumption")).transpose()?,
            branch_of: assignment.branch_of.try_into()?,
            check_sandbox: SandboxId::random(),
            attempt,
            spec,
            manifest,
            grant: wire::required(assignment.grant, "grant")?.try_into()?,
            submitter: assignment.submitter.try_into()?,
            submitter_is_admin: assignment.submitter_is_admin,
            posture,
            sandbox: SandboxId::random(),
            user: user(posture),
        })
    }
}

/// What was known when the job started.
#[derive(Serialize, Deserialize)]
pub(super) struct RunEnvironment {
    /// The node's attestation that was in force.
    pub evidence: Evidence,
    pub image_digest: Option<String>,
    /// Set if the node built the image.
    pub image_build: Option<ImageBuild>,
    pub policy_digest: Option<String>,
    pub started_at: Timestamp,
}

/// Written before the first step starts. Every step runs on this same platform, and is held to this same evidence.
#[derive(Serialize, Deserialize)]
pub(super) struct Prepared {
    pub platform: ResolvedImage,
    pub setting: RunEnvironment,
    pub enforcement: Option<Probes>,
}

impl StateFile for Prepared {
    const FORMAT: u32 = 1;
}

/// The latest time that the attempt was parked. This is a stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct Park {
    pub number: u32,
    pub until: Timestamp,
    /// The run that ends it.
    pub next_run: usize,
    /// `None` for a rate limit.
    #[serde(default)]
    pub question: Option<muster_common::job::message::Question>,
}

impl StateFile for Park {
    const FORMAT: u32 = 1;
}
