//! What Muster asks of a forge's CI.

use super::{Project, Route};
use muster_common::Error;
use muster_common::base::ids::{BranchName, CommitId};

/// The name of Muster's own commit status.
pub(crate) const RECEIPT_STATUS: &str = "muster/receipt";

#[async_trait::async_trait]
pub(crate) trait Ci {
    async fn tip(&self, project: &Project, branch: &BranchName) -> Result<CommitId, Error>;

    /// A forge takes statuses only from those who can write, and from its own CI.
    async fn statuses(&self, route: &Route, of: CiOf<'_>, commit: &CommitId) -> Result<Statuses, Error>;

    /// The end of it. `None` unless the forge's own CI has one.
    async fn log(&self, route: &Route, failed: &FailedStatus) -> Result<Option<String>, Error>;

    async fn set_status(&self, route: &Route, status: &ReceiptStatus<'_>) -> Result<(), Error>;
}

/// What a commit was tested as.
#[derive(Clone, Copy)]
pub(crate) enum CiOf<'a> {
    Pull(u64),
    Branch(&'a BranchName),
}

/// Of the latest run of each name, but for Muster's own.
#[derive(Default)]
pub(crate) struct Statuses {
    pub failed: Vec<FailedStatus>,
    pub passed: usize,
    pub is_running: bool,
}

pub(super) enum Outcome {
    Running,
    Passed,
    Failed,
}

impl Statuses {
    pub(super) fn add(&mut self, outcome: Outcome, status: FailedStatus) {
        match outcome {
            _ if status.name == RECEIPT_STATUS => {}
            Outcome::Running => self.is_running = true,
            Outcome::Passed => self.passed += 1,
            Outcome::Failed => self.failed.push(status),
        }
    }
}

pub(crate) struct FailedStatus {
    pub name: String,
    pub description: Option<String>,
    pub url: Option<String>,
    /// What the forge's client needs to find the log.
    pub(super) job: Option<String>,
}

pub(crate) struct ReceiptStatus<'a> {
    pub commit: &'a CommitId,
    pub branch: &'a str,
    pub holds: bool,
    /// GitHub takes 140 characters.
    pub description: &'a str,
    pub url: &'a str,
}

impl ReceiptStatus<'_> {
    /// As all three forges take it. They differ in their word for a failure.
    pub(super) fn to_json(&self, failure: &str) -> serde_json::Value {
        let state = if self.holds { "success" } else { failure };
        serde_json::json!({"context": RECEIPT_STATUS, "state": state, "description": self.description, "target_url": self.url})
    }
}
