//! What is known of a job's steps: where they run, and what its checks found.

use super::{Job, JobState};
use crate::fleet::posture::Isolation;
use crate::job::progress::Run;
use crate::job::step::{Place, Step, StepKind};
use jiff::Timestamp;

/// A check step, and its run in the latest round if it has had one.
#[derive(Clone, Copy)]
pub struct Check<'a> {
    pub index: usize,
    pub step: &'a Step,
    pub run: Option<&'a Run>,
}

impl Check<'_> {
    /// `None` unless it ran to its end.
    pub fn passed(&self) -> Option<bool> {
        self.run?.exit_code.map(|code| code == 0)
    }
}

impl Job {
    /// For one plain command, the log's first note says all that a heading would.
    pub fn needs_headings(&self) -> bool {
        !matches!(&self.spec.steps[..], [step] if step.kind == StepKind::Command && !step.on_host)
    }

    /// `None` while that depends on which node takes the job.
    pub fn place_of(&self, step: &Step) -> Option<Place> {
        let is_unconfined = step.on_host || self.spec.isolation == Isolation::Host;
        if is_unconfined { Some(Place::Unconfined) } else { self.posture.map(Place::of) }
    }

    /// How many fixes have been asked for.
    pub fn round(&self) -> u32 {
        self.progress.runs.last().map_or(0, |run| run.round)
    }

    /// A verdict from before the latest fix is about another commit, and does not count.
    pub fn checks(&self) -> impl Iterator<Item = Check<'_>> {
        let steps = self.spec.steps.iter().enumerate().filter(|(_, step)| step.kind == StepKind::Check);
        steps.map(|(index, step)| {
            let run = self.progress.runs.iter().rfind(|run| run.step == index && run.round == self.round());
            Check { index, step, run }
        })
    }

    pub fn paused_until(&self) -> Option<Timestamp> {
        self.progress
            .parked_until
            .filter(|_| self.state == JobState::Paused && self.progress.question.is_none())
    }
}
