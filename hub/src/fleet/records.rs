//! What the hub stores about a job and about a node. These are stored formats: add fields, with defaults.

use super::checkpoints::Checkpoints;
use super::leases::Leases;
use super::spending::Spending;
use crate::fleet::attestation::Attested;
use crate::fleet::scheduler::{AgentNeeds, Needs, SecretNeeds};
use crate::storage::blobs::Key;
use muster_common::Error;
use muster_common::agent::Agent;
use muster_common::agent::events::Format;
use muster_common::base::ids::RepositoryId;
use muster_common::base::is_default;
use muster_common::fleet::feature::{Feature, Features};

use jiff::Timestamp;
use muster_common::base::ids::{AttemptId, JobId, Name, PackId, SecretName};
use muster_common::fleet::node::Resources;
use muster_common::job::grant::{Grant, NodeSecret};
use muster_common::job::progress::Run;
use muster_common::job::spec::{Labels, SourceManifest, StepKind};
use muster_common::job::{Job, JobState};
use muster_common::network::Rule;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use strum::IntoEnumIterator;

/// Where a job's latest attempt is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AssignmentState {
    /// No node has it, or may report on it any more.
    Nobody,
    /// It was sent to a node, which may or may not have it.
    Assigned,
    Accepted,
    /// Its node's final report is on record.
    #[serde(rename = "settled")]
    Reported,
}

/// It is written whole at each change, so the parts that a job does not use are left out.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct JobRecord {
    pub job: Job,
    /// Its place in the order of submission.
    pub sequence: i64,
    pub submitter_is_admin: bool,
    /// It covers the latest result too, once there is one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub manifest: Option<SourceManifest>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub grant: Grant,
    #[serde(default, skip_serializing_if = "is_default")]
    pub secret_needs: SecretNeeds,
    #[serde(default, skip_serializing_if = "is_default")]
    pub agent_needs: AgentNeeds,
    /// By `muster egress allow`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub added_rules: Vec<Rule>,
    /// Of the questions that were answered with no.
    #[serde(default, skip_serializing_if = "is_default")]
    pub declined_rules: Vec<Rule>,
    #[serde(rename = "custody")]
    pub assignment: AssignmentState,
    /// Whether it was unfinished in a backup from which the hub was restored.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_restored: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries_used: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cancelled_by: Option<Name>,
    /// Of its result, which comes last, and of its side branches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub result_packs: Vec<PackId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub spending: Spending,
    /// Whether it has yet to inherit from the job that it follows. This stays set if it ends before then.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_waiting: bool,
    /// The blobs of the conversation that it continues, and of the one that its latest attempt left.
    #[serde(default, skip_serializing_if = "is_default")]
    pub continued: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub conversation: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub checkpoints: Checkpoints,
    #[serde(default, skip_serializing_if = "is_default")]
    pub leases: Leases,
    /// Whether commits from a forge were merged into what it starts from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_merges: bool,
    /// Whether its node has paused it for the machine's owner.
    #[serde(rename = "is_yielding", default, skip_serializing_if = "is_default")]
    pub is_paused_for_owner: bool,
    /// The values of `job.spec.env`, which has only the names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sealed_env: Option<String>,
    /// Of the request that made it, to tell a repeat from another request with the same key.
    #[serde(default)]
    pub request_sha256: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub default_limits: DefaultLimits,
    /// The id of the request that submitted it, by which the logs of hub and node can be searched.
    #[serde(default)]
    pub request_id: Option<String>,
    /// The blob of each of `job.artifacts`, by its digest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub artifact_blobs: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub team_needs: TeamNeeds,
}

/// How far a job has got. Until the job ends, no column beside its record changes unless this does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stage {
    state: JobState,
    attempt: u32,
    started_at: Option<Timestamp>,
    is_active: bool,
}

/// What was settled for a team's job when it was submitted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TeamNeeds {
    /// Who may see the team's work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub readers: Option<BTreeSet<Name>>,
    /// Those of its secrets that are the team's. If one is removed, the hub's of that name must not take its place.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub secrets: BTreeSet<SecretName>,
}

/// Which of a job's limits the hub has set. A job that retries or continues it gets those of its own day.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct DefaultLimits {
    pub spending: bool,
    pub timeout: bool,
}

impl JobRecord {
    pub(crate) fn attempt(&self) -> AttemptId {
        AttemptId { job: self.job.id.clone(), number: self.job.attempt }
    }

    /// The node that may be running the job.
    pub(crate) fn assigned_node(&self) -> Option<&Name> {
        self.job
            .node
            .as_ref()
            .filter(|_| matches!(self.assignment, AssignmentState::Assigned | AssignmentState::Accepted))
    }

    /// Whether this is its latest attempt, and that node's to report on.
    pub(super) fn is_assigned_to(&self, node: &Name, attempt: &AttemptId) -> bool {
        self.assigned_node() == Some(node) && self.job.attempt == attempt.number
    }

    /// Whether it can still change. A lost job can, for as long as its node may come back with it.
    pub(crate) fn is_active(&self) -> bool {
        self.job.state == JobState::Queued || self.assigned_node().is_some()
    }

    pub(crate) fn stage(&self) -> Stage {
        let Job { state, attempt, started_at, .. } = self.job;
        Stage { state, attempt, started_at, is_active: self.is_active() }
    }

    /// The packs that hold what it inherited and what it made.
    pub(crate) fn packs(&self) -> Vec<PackId> {
        self.job
            .inherited
            .iter()
            .map(|inherited| &inherited.pack)
            .chain(&self.result_packs)
            .cloned()
            .collect()
    }

    /// The blobs that the job's result is read from, or that it starts from, each with its kind.
    pub(crate) fn blobs(&self) -> Vec<(Key, &'static str)> {
        let job = &self.job;
        let snapshot = job.spec.source.iter().flat_map(|source| &source.snapshot);
        let results = self.result_packs.iter().chain(job.inherited.iter().map(|inherited| &inherited.pack));
        let results = results.chain(&self.checkpoints.pack);
        let conversations =
            self.conversation.iter().chain(&self.continued).chain(&self.checkpoints.conversation);
        (results.map(|pack| (Key::pack(pack), "results")))
            .chain(snapshot.map(|snapshot| (Key::pack(&snapshot.pack), "snapshots")))
            .chain(conversations.map(|key| (Key(key.clone()), "conversations")))
            .chain(job.spec.attachments.iter().map(|file| (Key(file.blob.clone()), "attachments")))
            .chain(self.artifact_blobs.values().map(|key| (Key(key.clone()), "artifacts")))
            .collect()
    }

    /// The job's own repository, or the one of its companions that has that id.
    pub(crate) fn source_of(&self, id: Option<&str>) -> Result<(&RepositoryId, &SourceManifest), Error> {
        let source = self.job.spec.source.iter();
        let companions =
            source.clone().flat_map(|source| &source.companions).map(|companion| &companion.repository);
        let mut all = source
            .map(|source| &source.repository)
            .zip(&self.manifest)
            .chain(companions.zip(&self.grant.companions));
        all.find(|(repository, _)| id.is_none_or(|id| repository.as_str() == id))
            .ok_or_else(|| Error::refused("the job has no such repository"))
    }

    pub(crate) fn awaited(&self) -> Option<&JobId> {
        self.job.spec.after.as_ref().filter(|_| self.is_waiting)
    }

    pub(super) fn needs(&self) -> Needs {
        let Job { spec, submitter, .. } = &self.job;
        let needs =
            Needs::of(spec, submitter, self.submitter_is_admin, &self.secret_needs, &self.agent_needs);
        Needs {
            features: self.features(),
            team: self.job.team.clone(),
            readers: self.team_needs.readers.clone(),
            ..needs
        }
    }

    /// What a node must know to run the job as it was asked for.
    fn features(&self) -> Features {
        let spec = &self.job.spec;
        let uses = |feature: &Feature| match feature {
            Feature::BoundAgentKeys => self.grant.secrets.iter().any(|secret| !secret.maker_hosts.is_empty()),
            Feature::DefaultLimits => self.default_limits.spending,
            Feature::Services => !spec.services.is_empty(),
            Feature::Artifacts => !spec.artifacts.is_empty(),
            Feature::Workdir => spec.steps.iter().any(|step| step.workdir.is_some()),
            Feature::Companions => !self.grant.companions.is_empty(),
            Feature::DevContainers => spec.devcontainer().is_some(),
            Feature::AgentClientProtocol => {
                self.grant.agents.iter().any(|agent| agent.definition.events == Format::Acp)
            }
            Feature::Context => !spec.attachments.is_empty() || !self.grant.context.is_empty(),
            Feature::Questions => spec.answer_timeout_ms.is_some(),
            Feature::Review => spec.has(StepKind::Review),
            Feature::ConfinedShells | Feature::Removal | Feature::Forwarding => false,
        };
        Feature::iter().filter(uses).collect()
    }

    pub(super) fn is_agents(&self, run: &Run) -> bool {
        self.job.spec.steps.get(run.step).is_some_and(|step| step.agent.is_some())
    }

    /// That of its last agent step.
    pub(crate) fn last_author(&self) -> Option<&Agent> {
        let (step, _) = self.job.spec.tasks().next_back()?;
        self.grant.agents.iter().find(|agent| agent.step == step).map(|agent| &agent.definition)
    }

    /// The index of an agent's run that has not been seen to end.
    pub(super) fn working_agent(&self) -> Option<usize> {
        self.job.progress.runs.iter().rposition(|run| run.finished_at.is_none() && self.is_agents(run))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    /// These two are stored with the node's key, so that they cannot disagree with it.
    #[serde(skip)]
    pub revoked: bool,
    #[serde(skip)]
    pub team: Option<Name>,
    pub draining: bool,
    pub version: Option<String>,
    pub labels: Labels,
    pub offered: Resources,
    pub secrets: BTreeSet<NodeSecret>,
    /// At most one of these two is set: the outcome of its latest attestation.
    pub attested: Option<Attested>,
    pub quarantine: Option<String>,
    pub attested_at: Option<Timestamp>,
    /// Its `allow_host` while it is quarantined, since that holds again afterwards.
    #[serde(default)]
    pub last_allow_host: Vec<String>,
    /// They are kept as words, so that those of a newer node count once the hub has been upgraded.
    #[serde(default)]
    pub features: Vec<String>,
}
