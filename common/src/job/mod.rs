//! A job as people and their programs see it.

pub mod artifact;
pub mod brief;
pub mod cache;
pub mod cause;
pub mod checkpoint;
pub mod companion;
pub mod grant;

pub mod log;
pub mod message;
pub mod need;
pub mod progress;
pub mod publish;
pub mod receipt;
pub mod report;
pub mod review;
pub mod self_check;
pub mod service;
pub mod spec;
pub mod step;
pub(crate) mod steps;
pub mod summary;
pub mod tools;
mod unknown_words;
mod warnings;

pub use crate::base::warning::{MAX_WARNINGS, Warning, WarningKind};
pub use steps::Check;

use crate::Error;
use crate::agent::usage::{Money, Usage};
use crate::base::ids::{CommitId, JobId, Name};
use crate::base::{is_default, wire};
use crate::fleet::posture::Posture;
use crate::job::checkpoint::Checkpoint;
use crate::job::progress::Progress;
use crate::job::publish::Publication;
use crate::job::report::Work;
use crate::job::spec::{JobSpec, Snapshot, Source};
use jiff::Timestamp;
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

pub const EXIT_USAGE: u8 = 2;
pub const EXIT_OVER_BUDGET: u8 = 123;
pub const EXIT_TIMED_OUT: u8 = 124;
pub const EXIT_MUSTER_FAILED: u8 = 125;
pub const EXIT_CANCELLED: u8 = 130;

crate::string_enum! {
    pub enum JobState { Queued, Running, Paused, Succeeded, Failed, Cancelled, TimedOut, Lost }
}

impl JobState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Queued | Self::Running | Self::Paused)
    }
}

/// A hub holds each job that waits, so the large parts that only come later are boxed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub submitter: Name,
    /// It is shared, since the hub copies a job at each change.
    pub spec: Arc<JobSpec>,
    pub spec_sha256: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub retry_of: Option<JobId>,
    pub state: JobState,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    /// What `muster run` exits with. Set once the job has ended.
    pub exit_code: Option<i32>,
    /// The number of the latest attempt, or 0 before the first.
    pub attempt: u32,
    pub node: Option<Name>,
    pub posture: Option<Posture>,
    /// The result of the job that `spec.after` names, once it is known, unless that is the source's own base.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inherited: Option<Snapshot>,
    /// Itself, or the first of the jobs that it continues.
    pub branch_of: JobId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub work: Work,
    /// The latest, unless the job ran to its end and its work came back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub checkpoint: Option<Box<Checkpoint>>,
    /// With the logs of its services.
    #[serde(default, skip_serializing_if = "is_default")]
    pub artifacts: Vec<artifact::Artifact>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub messages: Vec<message::Message>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub brief: Option<String>,
    /// `None` if a person submitted it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cause: Option<cause::Cause>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub repository_name: Option<String>,
    /// It is settled when the job is submitted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub team: Option<Name>,
    /// Of the latest attempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub progress: Progress,
    /// These two are of all attempts.
    #[serde(default, skip_serializing_if = "is_default")]
    pub usage: Usage,
    #[serde(default, skip_serializing_if = "is_default")]
    pub cost: Option<Money>,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    /// The hub keeps it apart, since it changes after the job has ended.
    #[serde(skip)]
    pub publication: Option<Box<Publication>>,
}

impl Job {
    pub fn is_publishing(&self) -> bool {
        self.publication.as_ref().is_some_and(|publication| publication.state.is_under_way())
    }

    pub fn awaits_approval(&self) -> bool {
        let state = self.publication.as_ref().map(|publication| publication.state);
        state == Some(publish::PublicationState::AwaitingApproval)
    }

    /// The hub runs jobs for itself, to check a node or to warm a cache. The latter have setup steps and the lowest priority.
    pub fn is_the_hubs_own(&self) -> bool {
        let warms = self.spec.priority == i32::MIN
            && self.spec.steps.iter().all(|step| step.kind == step::StepKind::Setup);
        warms
            || self
                .node
                .as_ref()
                .is_some_and(|node| self.submitter == Name::from_hint(&format!("node.{node}")))
    }

    pub fn branch(&self) -> String {
        self.branch_of.branch()
    }

    /// The commit that its work starts from.
    pub fn base(&self) -> Option<&CommitId> {
        let inherited = self.inherited.as_ref().map(|inherited| &inherited.commit);
        inherited.or(self.spec.source.as_ref().map(Source::base))
    }

    pub fn source(&self) -> Result<&Source, Error> {
        self.spec.source.as_ref().ok_or_else(|| {
            let ran = |how| format!("job {} ran {how}, so it has no result", self.id);
            Error::refused(crate::Wording::new(ran("without a repository"), ran("with --no-repo")))
        })
    }

    /// Every branch that `muster pull` makes.
    pub fn branches(&self) -> Vec<(String, &CommitId)> {
        let main = self.new_tip().into_iter().map(|commit| (self.branch(), commit));
        main.chain(self.side_branches()).chain(self.checkpoint_branches()).collect()
    }

    /// The commit that its branch is at, unless that is the source's own base.
    pub fn tip(&self) -> Option<&CommitId> {
        self.work.commit.as_ref().or(self.inherited.as_ref().map(|inherited| &inherited.commit))
    }

    /// The tip, if this job has moved it: by its own work, or by a merge that the hub made for it.
    pub fn new_tip(&self) -> Option<&CommitId> {
        let has_merged = self.spec.revision.as_ref().is_some_and(|revision| !revision.merges.is_empty());
        self.tip().filter(|_| has_merged || self.work.commit.is_some())
    }

    /// The source of a job whose work has come back, or why there is no work to look at.
    pub fn finished_source(&self) -> Result<&Source, Error> {
        let (Self { id, state, .. }, source) = (self, self.source()?);
        match state.has_ended() {
            true => Ok(source),
            false => Err(Error::refused(format!("job {id} is still {state}"))
                .hint(format!("`muster wait {id}` waits for it"))),
        }
    }

    /// The checkpoint, if it holds work and the job has no result.
    pub fn unfinished_work(&self) -> Option<&Checkpoint> {
        let checkpoint = self.checkpoint.as_deref()?;
        (self.work.commit.is_none() && !checkpoint.work.is_empty()).then_some(checkpoint)
    }

    /// Its result, or else its checkpoint's commit.
    pub fn latest_commit(&self) -> Option<&CommitId> {
        self.work.commit.as_ref().or_else(|| self.checkpoint.as_ref()?.work.commit.as_ref())
    }

    /// Why its result or its checkpoint must not be published.
    pub fn secret_found(&self) -> Option<&String> {
        self.work.secret_found.as_ref().or_else(|| self.unfinished_work()?.work.secret_found.as_ref())
    }

    /// The branches that `muster pull` makes of [`Self::unfinished_work`]. The job's own branch stays free for the
    /// result, which a lost job may yet bring.
    fn checkpoint_branches(&self) -> Vec<(String, &CommitId)> {
        let Some(Checkpoint { work, .. }) = self.unfinished_work() else { return Vec::new() };
        let branch = format!("{}-checkpoint", self.id.branch());
        let sides = work.side_branches.iter().map(|side| (format!("{branch}-{}", side.name), &side.commit));
        work.commit.iter().map(|commit| (branch.clone(), commit)).chain(sides).collect()
    }

    /// How a finished job ended, in words that follow "job ID".
    pub fn ending(&self) -> String {
        match (self.state, &self.reason) {
            (JobState::Cancelled, Some(reason)) => format!("was {reason}"),
            (JobState::TimedOut, Some(reason)) => reason.clone(),
            (JobState::Lost, Some(reason)) => format!("is lost: {reason}"),
            (state, Some(reason)) => format!("{state}: {reason}"),
            (state, None) => state.to_string(),
        }
    }

    /// Whether the job is known to have done nothing to its tree, as opposed to nothing having come back.
    pub fn changed_nothing(&self) -> bool {
        self.state == JobState::Succeeded
            && self.reason.is_none()
            && self.work.is_empty()
            && self.new_tip().is_none()
            && !self.work.warnings.iter().any(|warning| warning.kind == WarningKind::WorkLeftBehind)
    }

    /// What to say of a finished job whose branch has no commit: why, and where its work may be.
    pub fn why_no_commit(&self) -> String {
        let id = &self.id;
        let mut text = match self.state {
            _ if self.changed_nothing() => format!("job {id} changed nothing"),
            JobState::Succeeded if self.reason.is_none() => format!("job {id} left its own branch unchanged"),
            _ => format!("no change came back on the branch of job {id}, which {}", self.ending()),
        };
        if let (JobState::Lost, Some(node)) = (self.state, &self.node) {
            text += &format!(
                "\nWhat it did may still be on node {node}, in MUSTER_HOME/node/kept or MUSTER_HOME/node/sandboxes."
            );
        }
        let sides: Vec<_> =
            self.side_branches().chain(self.checkpoint_branches()).map(|(branch, _)| branch).collect();
        if !sides.is_empty() {
            text += &format!("\nIt left work on {}, which `muster pull {id}` fetches.", sides.join(", "));
        }
        text
    }

    /// What whoever takes the job's result must know about it.
    pub fn result_warnings(&self) -> Vec<String> {
        let is_partial = self.state == JobState::Succeeded && self.work.commit.is_some();
        let partial = self
            .reason
            .iter()
            .filter(|_| is_partial)
            .map(|_| format!("warning: job {} {}", self.id, self.ending()));
        let is_news = |warning: &Warning| {
            warning.kind != WarningKind::ChangedNothing
                && !(is_partial
                    && self.reason.as_ref().is_some_and(|reason| reason.contains(&warning.message)))
        };
        let others = self
            .warnings()
            .into_iter()
            .filter(is_news)
            .map(|warning| format!("warning: {}", crate::base::text::one_line(&warning.message)));
        partial.chain(self.secret_warning()).chain(others).collect()
    }

    pub fn secret_warning(&self) -> Option<String> {
        let why = self.secret_found()?;
        Some(format!("warning: the result of job {} is held back from publishing: {why}", self.id))
    }

    /// The branches that `muster pull` makes for the job's side branches.
    pub fn side_branches(&self) -> impl Iterator<Item = (String, &CommitId)> {
        self.work
            .side_branches
            .iter()
            .map(|side| (format!("{}-{}", self.id.branch(), side.name), &side.commit))
    }
}

impl From<Job> for proto::Job {
    fn from(job: Job) -> Self {
        let warnings = Warning::into_wire(job.warnings());
        let mut spec = Arc::unwrap_or_clone(job.spec);
        // Teammates can read a job, and people do put keys in --env.
        spec.env.values_mut().for_each(String::clear);
        spec.services.iter_mut().flat_map(|service| service.env.values_mut()).for_each(String::clear);
        let change_size = job.work.size.map(|summary::DiffSize { files, additions, deletions }| {
            proto::ChangeSize { files: files as u64, additions, deletions }
        });
        let (result_commit, side_branches, held) = job.work.into_wire();
        Self {
            change_size,
            warnings,
            id: job.id.into(),
            state: job.state.to_string(),
            reason: job.reason,
            exit_code: job.exit_code,
            attempt: job.attempt,
            node: job.node.map(String::from),
            posture: job.posture.map(|posture| posture.to_string()),
            result_commit,
            side_branches,
            held,
            spec_sha256: job.spec_sha256,
            submitter: job.submitter.into(),
            submitted_at: job.submitted_at.as_millisecond(),
            started_at: job.started_at.map(Timestamp::as_millisecond),
            finished_at: job.finished_at.map(Timestamp::as_millisecond),
            spec: Some(spec.into()),
            retry_of: job.retry_of.map(String::from),
            inherited: job.inherited.map(Into::into),
            branch_of: job.branch_of.into(),
            progress: Some(job.progress.into()),
            usage: Some((&job.usage).into()),
            cost: job.cost.map(|cost| cost.0),
            checkpoint: job.checkpoint.map(|checkpoint| (*checkpoint).into()),
            artifacts: job.artifacts.into_iter().map(Into::into).collect(),
            publication: job.publication.map(|publication| (*publication).into()),
            messages: job.messages.into_iter().map(Into::into).collect(),
            cause: job.cause.map(Into::into),
            repository_name: job.repository_name,
            team: job.team.map(String::from),
            brief: job.brief,
        }
    }
}

impl TryFrom<proto::Job> for Job {
    type Error = Error;
    fn try_from(mut job: proto::Job) -> Result<Self, Error> {
        unknown_words::replace(&mut job);
        Ok(Self {
            id: job.id.try_into()?,
            submitter: job.submitter.try_into()?,
            spec: Arc::new(wire::required(job.spec, "spec")?.try_into()?),
            retry_of: wire::parse_optional(job.retry_of)?,
            inherited: job.inherited.map(Snapshot::try_from).transpose()?,
            branch_of: job.branch_of.try_into()?,
            progress: job.progress.unwrap_or_default().try_into()?,
            usage: job.usage.unwrap_or_default().into(),
            cost: job.cost.map(Money),
            checkpoint: job.checkpoint.map(Checkpoint::try_from).transpose()?.map(Box::new),
            // One of a kind that this version does not know is left out.
            artifacts: job.artifacts.into_iter().filter_map(|artifact| artifact.try_into().ok()).collect(),
            publication: job.publication.map(Publication::try_from).transpose()?.map(Box::new),
            messages: wire::convert_all(job.messages)?,
            cause: job.cause.and_then(|cause| cause.try_into().ok()),
            repository_name: job.repository_name,
            team: wire::parse_optional(job.team)?,
            brief: job.brief,
            state: wire::word(&job.state, "job state")?,
            reason: job.reason,
            exit_code: job.exit_code,
            attempt: job.attempt,
            node: wire::parse_optional(job.node)?,
            posture: job.posture.map(|posture| wire::word(&posture, "posture")).transpose()?,
            work: Work {
                // These include the warnings of its steps, which `Job::warnings` does not repeat.
                warnings: Warning::from_wire(job.warnings),
                size: job.change_size.map(|proto::ChangeSize { files, additions, deletions }| {
                    summary::DiffSize { files: files as usize, additions, deletions }
                }),
                ..Work::from_wire(job.result_commit, job.side_branches, job.held)?
            },
            spec_sha256: job.spec_sha256,
            submitted_at: wire::timestamp(job.submitted_at)?,
            started_at: job.started_at.map(wire::timestamp).transpose()?,
            finished_at: job.finished_at.map(wire::timestamp).transpose()?,
        })
    }
}
