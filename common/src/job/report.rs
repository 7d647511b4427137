//! How an attempt ended, as its node tells the hub.

use crate::base::ids::{AttemptId, CommitId};
use crate::base::text;
use crate::base::wire::{self};
use crate::job::Warning;
use crate::{Error, require};
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};

pub const MAX_SIDE_BRANCHES: usize = 100;

crate::string_enum! {
    pub enum Ending {
        /// The job's own exit code stands.
        Exited,
        Cancelled,
        TimedOut,
/// It reached a limit on cost or tokens.
OverBudget,
        /// Muster could not start the job, or could not bring back its work.
        NotRun,
        /// The job started, and how it ended is not known.
        Lost,
        /// The job never started, because its node turned out unfit. It goes back in the queue.
        Declined,
        /// It was stopped so that it can go on from its work on another node.
        Moved,
    }
}

impl Ending {
    /// Whether another attempt could go on from its tree.
    pub fn is_cut_short(self) -> bool {
        matches!(self, Self::Moved | Self::Lost | Self::NotRun)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub ending: Ending,
    /// Counts only for [`Ending::Exited`].
    pub code: i32,
    pub reason: Option<String>,
}

impl Exit {
    pub fn add_reason(&mut self, more: &str) {
        self.reason =
            Some(self.reason.take().map_or_else(|| more.to_owned(), |reason| format!("{reason}; {more}")));
    }

    pub fn is_success(&self) -> bool {
        self.ending == Ending::Exited && self.code == 0
    }

    pub fn because(ending: Ending, reason: impl Into<String>) -> Self {
        Self { ending, code: 0, reason: Some(reason.into()) }
    }
}

/// The commits that hold what a job did.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    /// `None` if the job's branch is still at its base.
    pub commit: Option<CommitId>,
    pub side_branches: Vec<SideBranch>,
    /// Why it must not be published, if it must not.
    #[serde(rename = "held")]
    pub secret_found: Option<String>,
    /// What collecting it found. A final report carries them to the hub, and a checkpoint does not.
    #[serde(default)]
    pub warnings: Vec<Warning>,
    /// Of the change from the job's base to `commit`, as the hub has measured it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<super::summary::DiffSize>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SideBranch {
    pub name: String,
    pub commit: CommitId,
}

impl Work {
    pub fn tips(&self) -> Vec<git2::Oid> {
        self.commit
            .iter()
            .chain(self.side_branches.iter().map(|side| &side.commit))
            .map(CommitId::oid)
            .collect()
    }

    pub fn is_empty(&self) -> bool {
        self.commit.is_none() && self.side_branches.is_empty()
    }

    pub fn from_wire(
        commit: Option<String>,
        side_branches: Vec<proto::SideBranch>,
        secret_found: Option<String>,
    ) -> Result<Self, Error> {
        let side_branch = |proto::SideBranch { name, commit }| {
            require!(SideBranch::safe_name(&name) == name, "{} is not a branch name", text::quoted(&name));
            Ok(SideBranch { name, commit: commit.try_into()? })
        };
        Ok(Self {
            warnings: Vec::new(),
            size: None,
            secret_found: secret_found.map(|why| text::shorten(&why, 2000)),
            commit: wire::parse_optional(commit)?,
            side_branches: side_branches.into_iter().map(side_branch).collect::<Result<_, Error>>()?,
        })
    }

    pub fn into_wire(self) -> (Option<String>, Vec<proto::SideBranch>, Option<String>) {
        let side_branch = |SideBranch { name, commit }| proto::SideBranch { name, commit: commit.into() };
        (
            self.commit.map(String::from),
            self.side_branches.into_iter().map(side_branch).collect(),
            self.secret_found,
        )
    }
}

impl SideBranch {
    /// A job chose the name, and it becomes part of a ref in the user's repository.
    pub fn safe_name(name: &str) -> String {
        let safe = |character: char| {
            if character.is_ascii_alphanumeric() || character == '_' { character } else { '-' }
        };
        name.chars().map(safe).take(100).collect()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Report {
    pub attempt: AttemptId,
    pub exit: Exit,
    pub work: Work,
}

impl From<Report> for proto::Report {
    fn from(Report { attempt, exit, mut work }: Report) -> Self {
        let warnings = Warning::into_wire(std::mem::take(&mut work.warnings));
        let (result_commit, side_branches, held) = work.into_wire();
        Self {
            attempt: Some((&attempt).into()),
            ending: exit.ending.to_string(),
            exit_code: exit.code,
            reason: exit.reason,
            result_commit,
            side_branches,
            held,
            warnings,
            ..Self::default()
        }
    }
}

impl TryFrom<proto::Report> for Report {
    type Error = Error;
    fn try_from(report: proto::Report) -> Result<Self, Error> {
        require!(report.side_branches.len() <= MAX_SIDE_BRANCHES, "the result has too many side branches");
        require!((0..=255).contains(&report.exit_code), "{} is not an exit code", report.exit_code);
        Ok(Self {
            attempt: wire::required(report.attempt, "attempt")?.try_into()?,
            exit: Exit {
                ending: wire::word(&report.ending, "ending")?,
                code: report.exit_code,
                reason: report.reason.map(|reason| text::shorten(&reason, 2000)),
            },
            work: Work {
                warnings: Warning::from_wire(report.warnings),
                ..Work::from_wire(report.result_commit, report.side_branches, report.held)?
            },
        })
    }
}
