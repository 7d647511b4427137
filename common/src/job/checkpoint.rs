//! What a job had done at one moment, and what another attempt needs to go on from there.
//!
//! These are stored formats: add fields, with defaults.

use crate::Error;
use crate::base::ids::{CommitId, JobId, Name};
use crate::base::wire::{self};
use crate::fleet::posture::Posture;
use crate::job::receipt::{ShellUse, StepRun};
use crate::job::report::Work;
use jiff::Timestamp;
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::time::Duration;

/// A checkpoint as people see it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// 0 if it is that of the job which this one retries.
    pub attempt: u32,
    pub taken_at: Timestamp,
    pub work: Work,
}

/// How far a job has come through its agent and command steps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Those before this index have succeeded.
    pub step: usize,
    /// Whether that step has begun.
    pub is_under_way: bool,
    /// How many fixes have been made.
    pub round: u32,
    /// How many of the job's messages the conversation holds.
    #[serde(default)]
    pub delivered: u32,
}

/// What a node says of a tree that it has collected.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResumePoint {
    pub position: Position,
    /// By the runs that another attempt would not repeat, in all attempts.
    pub time_spent: Duration,
    /// The step whose conversation goes with it.
    pub conversation_of: Option<usize>,
    pub account: Provenance,
}

/// What has had a hand in the tree during one attempt.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provenance {
    pub steps: Vec<StepRun>,
    pub shells: Vec<ShellUse>,
    /// As `host:port`. `None` for an unconfined attempt, whose traffic nobody saw.
    pub reached: Option<BTreeSet<String>>,
}

/// An attempt whose work a later one went on from. The account is its node's, and the rest is the hub's own record.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EarlierAttempt {
    pub job: JobId,
    pub attempt: u32,
    pub node: Name,
    pub posture: Posture,
    /// That of its checkpoint.
    pub commit: Option<CommitId>,
    #[serde(flatten)]
    pub account: Provenance,
}

/// What the hub tells an attempt that goes on from a checkpoint.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resumption {
    /// `None` if the tree was still at the job's base.
    pub commit: Option<CommitId>,
    pub position: Position,
    pub time_spent: Duration,
    pub conversation_of: Option<usize>,
    /// Oldest first.
    pub earlier: Vec<EarlierAttempt>,
}

impl From<Checkpoint> for proto::Checkpoint {
    fn from(Checkpoint { attempt, taken_at, work }: Checkpoint) -> Self {
        let (commit, side_branches, held) = work.into_wire();
        Self { attempt, taken_at: taken_at.as_millisecond(), commit, side_branches, held }
    }
}

impl TryFrom<proto::Checkpoint> for Checkpoint {
    type Error = Error;
    fn try_from(checkpoint: proto::Checkpoint) -> Result<Self, Error> {
        let proto::Checkpoint { attempt, taken_at, commit, side_branches, held } = checkpoint;
        let work = Work::from_wire(commit, side_branches, held)?;
        Ok(Self { attempt, taken_at: wire::timestamp(taken_at)?, work })
    }
}
