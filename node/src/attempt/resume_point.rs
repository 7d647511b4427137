//! What another attempt must know to go on from this one's tree, read from the journals.

use crate::attempt::folder::AttemptFolder;
use crate::supervisor::Journal;
use anyhow::Result;
use muster_common::job::checkpoint::{Position, Provenance, ResumePoint};
use muster_common::job::step::StepKind;
use muster_common::network::Verdict;
use std::time::Duration;

fn has_succeeded(Journal { end, agent, .. }: &Journal) -> bool {
    end.as_ref().is_some_and(|(exit, _)| exit.is_success())
        && agent.succeeded != Some(false)
        && agent.interruption.is_none()
}

impl AttemptFolder {
    /// The runs of agent and command steps. Once there is one, the tree holds the job's work.
    pub(super) fn work_runs(&self) -> impl DoubleEndedIterator<Item = (StepKind, Journal)> {
        (0..self.spool.started_runs()).filter_map(|run| {
            let journal = self.spool.journal(run).ok()??;
            let kind = self.record.spec.steps.get(journal.mark.step)?.kind;
            matches!(kind, StepKind::Agent | StepKind::Command).then_some((kind, journal))
        })
    }

    pub(super) fn position(&self) -> Position {
        let Some((_, journal)) = self.work_runs().next_back() else {
            return self.record.resumption.as_ref().map(|from| from.position).unwrap_or_default();
        };
        let (mark, is_done) = (&journal.mark, has_succeeded(&journal));
        let delivered = self.progress().delivered;
        match mark.round {
            0 => Position {
                step: mark.step + usize::from(is_done),
                is_under_way: !is_done,
                round: 0,
                delivered,
            },
            // The checks run again, and ask again for a fix that was cut short.
            round => Position {
                step: self.record.spec.steps.len(),
                is_under_way: false,
                round: round - u32::from(!is_done),
                delivered,
            },
        }
    }

    /// Only after the tree has been collected, so that the account leaves out nothing that had a hand in it.
    pub(super) fn resume_point(
        &self,
        position: Position,
        conversation_of: Option<usize>,
    ) -> Result<ResumePoint> {
        let lasting =
            self.work_runs().filter(|(kind, journal)| *kind == StepKind::Agent || has_succeeded(journal));
        let times = lasting.map(|(_, Journal { started_at, end, pauses, .. })| {
            let until = end.map_or_else(jiff::Timestamp::now, |(_, at)| at);
            pauses.time_outside(started_at, until)
        });
        let earlier = self.record.resumption.as_ref().map(|from| from.time_spent).unwrap_or_default();
        let reached = match self.record.posture.is_confined() {
            true => {
                Some(self.state_files.contacts()?.into_iter().filter(|to| to.verdict == Verdict::Allowed))
            }
            false => None,
        };
        let account = Provenance {
            steps: self.step_runs(),
            shells: self.sessions.shells()?,
            reached: reached.map(|contacts| contacts.map(|to| format!("{}:{}", to.host, to.port)).collect()),
        };
        Ok(ResumePoint {
            position,
            time_spent: times.fold(earlier, Duration::saturating_add),
            conversation_of,
            account,
        })
    }
}
