//! How far an attempt has come through its steps, as its node tells the hub.

use crate::agent::events::Format;
use crate::agent::usage::Usage;
use crate::base::ids::CommitId;
use crate::base::text::shorten;
use crate::base::wire::{self};
use crate::job::Warning;
use crate::job::artifact::TestCounts;
use crate::job::message::Question;
use crate::job::review::Review;
use crate::job::step::Place;
use crate::{Error, require};
use jiff::Timestamp;
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};

/// More than the most steps, fixes and parks can come to.
const MAX_RUNS: usize = 2000;
const MAX_SUMMARY: usize = 16_000;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub runs: Vec<Run>,
    /// The last thing that an agent said.
    pub summary: Option<String>,
    /// How often a provider's rate limit or a question has parked the attempt.
    pub parks: u32,
    /// Set while it is parked.
    pub parked_until: Option<Timestamp>,
    /// What its steps have shown.
    #[serde(default)]
    pub warnings: Vec<Warning>,
    /// Set while a question parks it.
    #[serde(default)]
    pub question: Option<Question>,
    /// How many of the job's messages have reached its agent.
    #[serde(default)]
    pub delivered: u32,
    /// The latest.
    #[serde(default)]
    pub review: Option<Review>,
}

/// One start of a step. An agent runs again after a rate limit and for each fix, and so do setup steps and checks
/// for each round of checks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// An index into the spec's steps. A node chose it, so it may be out of range.
    pub step: usize,
    /// How many fixes had been asked for.
    pub round: u32,
    pub place: Place,
    /// Set for a run in the checks' own tree, of a setup step too: the commit that they judge.
    pub checked_commit: Option<CommitId>,
    pub started_at: Timestamp,
    pub finished_at: Option<Timestamp>,
    /// Only if it exited by itself.
    pub exit_code: Option<i32>,
    pub usage: Usage,
    /// From the JUnit reports that it wrote, among the job's artifacts.
    #[serde(default)]
    pub tests: Option<TestCounts>,
}

/// The content of a log frame that says that a run begins.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heading {
    /// As in `check: cargo test`. It holds the submitter's text.
    pub title: String,
    pub place: Place,
    /// How to read standard output until the next heading, if it is an agent's.
    pub events: Option<Format>,
}

impl Progress {
    pub fn usage(&self) -> Usage {
        self.runs.iter().map(|run| &run.usage).sum()
    }
}

impl From<Progress> for proto::Progress {
    fn from(
        Progress { runs, summary, parks, parked_until, warnings, question, delivered, review }: Progress,
    ) -> Self {
        let run = |run: Run| proto::Run {
            step: run.step as u32,
            round: run.round,
            place: run.place.to_string(),
            checked_commit: run.checked_commit.map(String::from),
            started_at: run.started_at.as_millisecond(),
            finished_at: run.finished_at.map(Timestamp::as_millisecond),
            exit_code: run.exit_code,
            usage: Some((&run.usage).into()),
            tests: run.tests.map(Into::into),
        };
        let parked_until = parked_until.map(Timestamp::as_millisecond);
        let warnings = Warning::into_wire(warnings);
        let (question, review) = (question.map(Into::into), review.map(Into::into));
        Self {
            runs: runs.into_iter().map(run).collect(),
            summary,
            parks,
            parked_until,
            warnings,
            question,
            delivered,
            review,
        }
    }
}

impl TryFrom<proto::Progress> for Progress {
    type Error = Error;

    fn try_from(
        proto::Progress { runs, summary, parks, parked_until, warnings, question, delivered, review }: proto::Progress,
    ) -> Result<Self, Error> {
        require!(runs.len() <= MAX_RUNS, "the attempt has run too many steps");
        let run = |run: proto::Run| {
            Ok(Run {
                step: run.step as usize,
                round: run.round,
                place: wire::word(&run.place, "place")?,
                checked_commit: wire::parse_optional(run.checked_commit)?,
                started_at: wire::timestamp(run.started_at)?,
                finished_at: run.finished_at.map(wire::timestamp).transpose()?,
                exit_code: run.exit_code,
                usage: run.usage.unwrap_or_default().into(),
                tests: run.tests.map(Into::into),
            })
        };
        Ok(Self {
            runs: runs.into_iter().map(run).collect::<Result<_, Error>>()?,
            summary: summary.map(|summary| shorten(&summary, MAX_SUMMARY)),
            parks,
            warnings: Warning::from_wire(warnings),
            question: question.map(Into::into),
            delivered,
            review: review.map(Review::try_from).transpose()?,
            parked_until: parked_until.map(wire::timestamp).transpose()?,
        })
    }
}
