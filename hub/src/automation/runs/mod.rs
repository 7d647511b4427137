//! What triggers and campaigns share. Each is an automation: a job file, an owner and caps. Its work for one cause, or
//! for one repository, is a run. A run is written down before it makes a job, whose id follows from it, so a hub that
//! is killed makes none twice.

mod caps;
mod operations;
mod outcome;
mod rows;
mod runner;
mod start;

pub(super) use caps::{DEFAULT_CI_ROUNDS, DEFAULT_ROUNDS, NoRoom};
pub(crate) use operations::Change;
pub(super) use rows::{stop_all_of, trigger_on};
pub(crate) use runner::Runner;

use super::triggers::{On, TriggerRun};
use crate::access::ownership::Ownership;
use crate::access::people::People;
use crate::access::secrets::Secrets;
use crate::access::{Access, Resource};
use crate::fleet::{Dispatcher, JobStore};
use crate::jobs::{Messages, Submitter};
use crate::publishing::Publisher;
use crate::repos::{Assignment, Repositories};
use crate::storage::Db;
use crate::storage::events::EventLog;
use jiff::Timestamp;
use muster_common::agent::usage::Money;
use muster_common::base::ids::{BranchName, CommitId, JobId, Name, RepositoryId};
use muster_common::base::keyed_lock::KeyedLock;
use muster_common::config::settings::Settings;
use muster_common::fleet::role::Role;
use muster_common::job::cause::Cause;
use muster_common::job::companion::Companion;
use muster_common::job::spec::JobSpec;
use muster_common::json::{AutomationState, RunState};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use tokio::sync::watch;

pub(crate) struct Automations {
    pub db: Db,
    pub events: EventLog,
    pub access: Arc<Access>,
    pub people: People,
    pub secrets: Arc<Secrets>,
    pub repositories: Arc<Repositories>,
    pub store: JobStore,
    pub fleet: Dispatcher,
    pub publisher: Arc<Publisher>,
    pub submitter: Arc<Submitter>,
    pub messages: Arc<Messages>,
    pub settings: Arc<Settings>,
    /// It changes whenever a person has changed an automation.
    pub changed: watch::Sender<()>,
    /// It is locked while a job is held against the caps and stored, so that none follows a pause or a removal.
    pub starting: KeyedLock<Name>,
}

pub(super) struct Automation {
    /// Unlike its name, this is never used again.
    pub id: String,
    pub name: Name,
    pub owner: Name,
    pub state: AutomationState,
    pub reason: Option<String>,
    pub budget: Money,
    pub created_at: Timestamp,
    /// Failures before this no longer count.
    pub resumed_at: Timestamp,
    pub plan: Plan,
    pub progress: Progress,
}

/// This and the other types here that are serialised are stored formats: add fields, with defaults.
#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub kind: Kind,
    /// One for each variant, with no source.
    pub specs: Vec<JobSpec>,
    /// For each of those, the values of its variables.
    pub sealed_env: Vec<Option<String>>,
    pub omit: Vec<String>,
    pub companions: Vec<Companion>,
    pub queue: bool,
    /// That of whoever added it, which is less than its owner's if that was an API token.
    pub role: Role,
    pub at_once: u32,
    pub rounds: u32,
    pub ci_rounds: u32,
    #[serde(default)]
    pub team: Option<Name>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Kind {
    Trigger { repository: RepositoryId, on: On },
    Campaign { first: u32, pace: u32, max_failures: u32 },
}

#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The latest change to an issue that has been read, by the forge's clock.
    pub cursor: Option<Timestamp>,
    /// Whether the branch's CI had failed when it last came to an end.
    pub is_red: bool,
    pub last_error: Option<String>,
}

#[derive(Clone)]
pub(super) struct Run {
    /// That of its first job.
    pub id: JobId,
    pub position: i64,
    pub repository: RepositoryId,
    pub state: RunState,
    /// Whether the hub has anything left to do for it.
    pub is_open: bool,
    /// The latest of the jobs that it stands for.
    pub job: Option<JobId>,
    /// When its first job came to an outcome, and whether that was a failure.
    pub decided: Option<(Timestamp, bool)>,
    pub record: RunRecord,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RunRecord {
    pub cause: Cause,
    /// It is dropped once the job has it.
    pub assignment: Option<Assignment>,
    pub start: Start,
    /// All the jobs that it began with.
    pub variants: Vec<JobId>,
    /// Why it waits, or has no job.
    pub reason: Option<String>,
    /// Of its pull request.
    pub url: Option<String>,
    /// Its cause is gone, so nothing more is started for it.
    pub is_stopped: bool,
    pub started_at: Option<Timestamp>,
    pub opened_at: Option<Timestamp>,
    pub settled_at: Option<Timestamp>,
    pub on_forge: Option<TriggerRun>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Start {
    Target,
    /// It is the target of the pull request too.
    Branch(BranchName),
    /// The head of a stranger's pull request, and that one's target.
    Stranger(CommitId, BranchName),
}

impl Automation {
    pub(super) fn repository(&self) -> Option<&RepositoryId> {
        match &self.plan.kind {
            Kind::Trigger { repository, .. } => Some(repository),
            Kind::Campaign { .. } => None,
        }
    }

    pub(super) fn is_trigger(&self) -> bool {
        self.repository().is_some()
    }

    pub(super) fn noun(&self) -> &'static str {
        if self.is_trigger() { "trigger" } else { "campaign" }
    }

    /// `key` tells its cause from every other.
    pub(super) fn new_run(&self, key: &str, repository: RepositoryId, cause: Cause) -> Run {
        let record = RunRecord {
            cause,
            assignment: None,
            start: Start::Target,
            variants: Vec::new(),
            reason: None,
            url: None,
            is_stopped: false,
            started_at: None,
            opened_at: None,
            settled_at: None,
            on_forge: None,
        };
        let (id, position) = (
            JobId::for_request(&self.owner, &format!("{} {key}", self.id)),
            crate::clock::now().as_microsecond(),
        );
        Run {
            id,
            position,
            repository,
            state: RunState::Waiting,
            is_open: true,
            job: None,
            decided: None,
            record,
        }
    }
}

impl<'a> From<&'a Automation> for Resource<'a> {
    fn from(automation: &'a Automation) -> Self {
        let (owner, repository) = (automation.owner.clone(), automation.repository().cloned());
        Self::Automation(
            &automation.name,
            Ownership {
                owner,
                repository,
                since: automation.created_at.as_millisecond(),
                team: automation.plan.team.clone(),
            },
        )
    }
}

impl Run {
    /// For one that ends without a job of its own.
    pub(super) fn settle(&mut self, state: RunState, reason: impl ToString) {
        let (record, now) = (&mut self.record, crate::clock::now());
        (record.reason, record.assignment, record.settled_at) = (Some(reason.to_string()), None, Some(now));
        (self.state, self.decided) = (state, (state == RunState::Failed).then_some((now, true)));
    }
}
