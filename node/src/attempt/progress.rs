//! What an attempt's journals say of its runs so far.

use crate::agent::budget;
use crate::attempt::folder::AttemptFolder;
use crate::supervisor::Journal;
use muster_common::agent::events::Format;
use muster_common::agent::usage::Usage;
use muster_common::job::progress::{Progress, Run};
use muster_common::job::report::Ending;
use muster_common::job::step::Place;
use muster_common::job::{Warning, WarningKind};
use muster_common::network::Verdict;

impl AttemptFolder {
    pub(super) fn progress(&self) -> Progress {
        let mut finished = self.finished_runs.lock();
        while self.spool.has_started(finished.runs.len() + 1) && self.add_next_run(&mut finished) {}
        let mut progress = finished.clone();
        self.add_next_run(&mut progress);
        progress.warnings.extend(self.denied_hosts());
        progress
    }

    /// Returns whether there is one.
    fn add_next_run(&self, progress: &mut Progress) -> bool {
        let Ok(Some(journal)) = self.spool.journal(progress.runs.len()) else { return false };
        let exit = journal.end.as_ref().map(|(exit, _)| exit).filter(|exit| exit.ending == Ending::Exited);
        progress.runs.push(Run {
            step: journal.mark.step,
            round: journal.mark.round,
            place: Place::of(self.place_of(&journal.mark).posture),
            checked_commit: journal.mark.checked_commit.clone(),
            started_at: journal.started_at,
            finished_at: journal.end.as_ref().map(|(_, at)| *at),
            exit_code: exit.map(|exit| exit.code),
            usage: self.usage_of(progress.runs.len(), &journal),
        });
        progress.summary = journal.agent.last_message.or(progress.summary.take());
        progress.warnings.extend(journal.agent.warnings);
        true
    }

    /// Those that the job has not reached since.
    fn denied_hosts(&self) -> Option<Warning> {
        let contacts = self.state_files.contacts().ok()?;
        let was_reached = |host: &String, port| {
            contacts
                .iter()
                .any(|other| other.verdict == Verdict::Allowed && (&other.host, other.port) == (host, port))
        };
        let denied = contacts.iter().filter(|to| {
            to.verdict == Verdict::Denied && (to.method.is_some() || !was_reached(&to.host, to.port))
        });
        let hosts: std::collections::BTreeSet<_> =
            denied.map(|to| format!("{}:{}", to.host, to.port)).collect();
        let (named, more) = (
            hosts.iter().take(5).cloned().collect::<Vec<_>>().join(", "),
            if hosts.len() > 5 { " and more" } else { "" },
        );
        let message =
            format!("it was denied {named}{more}; `muster egress {}` says why", self.record.attempt.job);
        (!hosts.is_empty()).then(|| Warning::new(WarningKind::HostDenied, message))
    }

    /// The proxy's count if it has one, and else the agent's own word.
    pub(super) fn usage_of(&self, run: usize, Journal { mark, agent, end, .. }: &Journal) -> Usage {
        let task = self.record.spec.steps.get(mark.step).and_then(|step| step.agent.as_ref());
        let (Some(task), Ok(granted)) = (task, self.record.granted(mark.step)) else {
            return Usage::default();
        };
        let is_confined = self.place_of(mark).posture.is_confined();
        let metered_usage = granted
            .is_counted_at_proxy(is_confined, task.endpoint.as_deref())
            .then(|| self.state_files.metered_usage(run));
        let usage = match metered_usage {
            Some(metered_usage) if metered_usage.usage.tokens().is_some() => metered_usage.usage,
            _ if agent.usage.tokens().is_some() => agent.usage.clone(),
            Some(metered_usage)
                if !metered_usage.was_answered && granted.definition.events != Format::Text =>
            {
                Usage::default()
            }
            _ if end.is_some() => Usage::unknown(),
            _ => Usage::default(),
        };
        budget::named(usage, task.model.as_deref())
    }
}
