//! What an attempt can do next, and what comes of it.

use crate::agent::conversation::Thread;
use crate::attempt::record::Park;
use crate::supervisor::{AgentState, RunPosition};
use jiff::Timestamp;
use muster_common::agent::usage::Usage;
use muster_common::base::ids::CommitId;
use muster_common::base::text::shorten;
use muster_common::job::message::Question;
use muster_common::job::report::{Ending, Exit};
use muster_common::job::review::Review;
use std::time::Duration;

/// How much of the failed checks' output an agent is given, all together.
const MAX_FEEDBACK: usize = 24_000;

/// The results of the actions so far.
#[derive(Default)]
pub(in crate::attempt) struct History {
    pub runs: Vec<RunResult>,
    /// One for each round of checks.
    pub commits_to_check: Vec<CommitId>,
    /// By the first run in each new tree at the base commit: whether a cache there takes the place of setup.
    pub skipped_setups: std::collections::BTreeMap<usize, bool>,
    /// How many parks are over.
    pub parks: u32,
    /// Why the latest action could not be done.
    pub obstacle: Option<Exit>,
}

pub(in crate::attempt) enum Action {
    Run(Box<RunPlan>),
    /// Find the commit for the round of checks that begins with this run.
    Collect {
        run: usize,
        worked_until: Option<Timestamp>,
    },
    /// Find out whether setup can be skipped in the tree whose first run this is.
    LookForCache {
        run: usize,
    },
    Park(Park),
    End(Box<End>),
}

#[derive(Default)]
pub(in crate::attempt) struct RunPlan {
    pub run: usize,
    pub mark: RunPosition,
    pub is_first_in_tree: bool,
    /// The commit to put the tree at first. A new tree is otherwise at the source's base.
    pub move_to: Option<CommitId>,
    pub turn: Option<AgentTurn>,
    /// By the runs before.
    pub time_spent: Duration,
    /// Whether the tree's caches are fit for other jobs once this run has succeeded.
    pub saves_caches: bool,
    /// Whether the services of its tree start afresh before it.
    pub starts_services: bool,
}

/// What one run of an agent is asked.
pub(in crate::attempt) struct AgentTurn {
    pub(super) prompt: String,
    pub(super) failed_checks: Vec<FailedCheck>,
    pub resume: Resume,
    /// By the attempt's earlier runs.
    pub spent: Usage,
    /// How many of the job's messages it is not to be given.
    pub delivered: u32,
    /// The question that its last run ended with.
    pub asked: Option<Asked>,
}

#[derive(Clone)]
pub(in crate::attempt) struct Asked {
    pub question: Question,
    /// How many messages had been delivered by then.
    pub after: u32,
}

#[derive(Clone)]
pub(super) struct FailedCheck {
    /// Its name, and how it failed.
    pub(super) heading: String,
    pub(super) log_offset: u64,
}

#[derive(Clone)]
pub(in crate::attempt) enum Resume {
    Nothing,
    /// The conversation in the checkpoint, or else that of the job which this one continues.
    Inherited,
    Own(Thread),
}

pub(in crate::attempt) struct RunResult {
    pub has_started: bool,
    pub mark: RunPosition,
    pub exit: Exit,
    pub ended_at: Timestamp,
    pub agent: AgentState,
    pub usage: Usage,
    /// What counts towards the timeout.
    pub time_spent: Duration,
    /// When the rate limit that its agent met is over.
    pub limited_until: Option<Timestamp>,
    /// Whether a model answered its agent.
    pub was_answered: bool,
    /// Whether it was denied something that only setup's own rights allow.
    pub wanted_more_than_downloads: bool,
    pub review: Option<Review>,
}

#[derive(Default)]
pub(in crate::attempt) struct End {
    pub failure: Option<Failure>,
    /// When the last run in the job's own tree ended. `None` if that tree has no work.
    pub worked_until: Option<Timestamp>,
    /// What the last round of checks judged, unless an agent has run since.
    pub checked_commit: Option<CommitId>,
}

pub(in crate::attempt) struct Failure {
    pub exit: Exit,
    /// The run whose output may show the cause.
    pub run: Option<RunPosition>,
    /// It goes before the reason.
    opening: String,
    agent_error: Option<String>,
}

impl AgentTurn {
    /// `output` gives the last bytes, up to a length, that the run at an offset of the log printed.
    pub(in crate::attempt) fn prompt_with(&self, output: impl Fn(u64, usize) -> String) -> String {
        let mut prompt = self.prompt.clone();
        for FailedCheck { heading, log_offset } in &self.failed_checks {
            let output = output(*log_offset, MAX_FEEDBACK / self.failed_checks.len()).replace('\0', "");
            prompt += &format!("\n{heading}. The end of its output:\n\n{}\n", output.trim_end());
        }
        prompt
    }
}

impl Failure {
    pub(super) fn plain(exit: Exit) -> Self {
        Self { exit, run: None, opening: String::new(), agent_error: None }
    }

    pub(super) fn of_run(ran: &RunResult, opening: &str) -> Self {
        if ran.exit.ending != Ending::Exited || !ran.has_started {
            return Self::plain(ran.exit.clone());
        }
        let agent_error = ran.agent.last_error.as_ref().map(|error| shorten(error, 600));
        let exit = match ran.exit.code {
            0 => Exit { code: 1, ..Exit::because(Ending::Exited, "it reported an error") },
            _ => ran.exit.clone(),
        };
        Self { exit, run: Some(ran.mark.clone()), opening: opening.to_owned(), agent_error }
    }

    pub(super) fn over_budget(why: &str) -> Self {
        Self::plain(Exit::because(Ending::OverBudget, format!("stopped at a limit: {why}")))
    }

    pub(in crate::attempt) fn into_exit(self, cause: Option<String>) -> Exit {
        let Self { mut exit, opening, agent_error, .. } = self;
        cause.iter().for_each(|cause| exit.add_reason(cause));
        exit.reason = exit.reason.map(|reason| format!("{opening}{reason}"));
        agent_error.iter().for_each(|error| exit.add_reason(error));
        exit
    }
}
