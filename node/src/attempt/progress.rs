//! What an attempt's journals say of its runs so far.

use crate::agent::budget;
use crate::attempt::folder::AttemptFolder;
use crate::supervisor::Journal;
use muster_common::agent::events::Format;
use muster_common::agent::usage::Usage;
use muster_common::base::text::quoted;
use muster_common::job::progress::{Progress, Run};
use muster_common::job::report::Ending;
use muster_common::job::spec::StepKind;
use muster_common::job::step::Place;
use muster_common::job::{Warning, WarningKind};
use muster_common::network::Verdict;

impl AttemptFolder {
    pub(super) fn progress(&self) -> Progress {
        let mut finished = self.finished_runs.lock();
        while self.spool.has_started(finished.runs.len() + 1) && self.add_next_run(&mut finished) {}
        let mut progress = finished.clone();
        self.add_next_run(&mut progress);
        progress.delivered = progress.delivered.max(self.record.delivered_before());
        let artifacts = self.artifact_index();
        progress
            .runs
            .iter_mut()
            .enumerate()
            .for_each(|(number, run)| run.tests = artifacts.tests.get(&number).copied());
        let others = [self.denied_hosts(), self.setup_without_rights(&progress), artifacts.warning()];
        progress.warnings.extend(others.into_iter().flatten().chain(self.dead_services()));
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
            tests: None,
        });
        progress.delivered = progress.delivered.max(journal.agent.delivered);
        if journal.mark.is_unanswered {
            let message = "a question of its agent got no answer, so the agent used its own judgement";
            progress.warnings.push(Warning::new(WarningKind::QuestionUnanswered, message));
        }
        if self.step_of(&journal.mark).is_some_and(|step| step.kind == StepKind::Review) {
            progress.review = self.review_in(&journal).or(progress.review.take());
            return true;
        }
        progress.summary = journal.agent.last_message.or(progress.summary.take());
        progress.warnings.extend(journal.agent.warnings);
        true
    }

    /// For a round whose checks ran although setup had failed on the result.
    fn setup_without_rights(&self, Progress { runs, .. }: &Progress) -> Option<Warning> {
        let is_of =
            |run: &Run, kind| self.record.spec.steps.get(run.step).is_some_and(|step| step.kind == kind);
        let round = runs
            .iter()
            .rfind(|run| !is_of(run, StepKind::Review))
            .filter(|last| is_of(last, StepKind::Check))?
            .round;
        let of_round = (0..runs.len())
            .filter(|number| runs[*number].round == round && is_of(&runs[*number], StepKind::Setup));
        let last = of_round.rev().find(
            |number| matches!(self.spool.journal(*number), Ok(Some(journal)) if journal.mark.is_on_result),
        )?;
        let name = quoted(&self.record.spec.steps[runs[last].step].name());
        let message = format!(
            "the setup step {name} failed on the result, where it has no secrets and may only download, so the checks ran with what the base installs"
        );
        (runs[last].exit_code != Some(0))
            .then(|| Warning::new(WarningKind::SetupFailed, self.masked(&message)))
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
