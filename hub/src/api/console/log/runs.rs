//! Tells which run of a step each heading in a log begins, and so how that step ended.

use crate::api::console::view::badges;
use maud::{Markup, html};
use muster_common::base::text::{one_line, span};
use muster_common::job::progress::{Heading, Run};
use muster_common::job::spec::{Step, StepKind};
use muster_common::job::{Job, JobState};

/// A log has one heading for each run, in their order.
pub(in crate::api) struct Runs<'a> {
    job: &'a Job,
    /// The index of the next heading's run. It is unknown in an earlier attempt, whose runs are not kept.
    pub next: Option<usize>,
}

impl<'a> Runs<'a> {
    pub(in crate::api) fn new(job: &'a Job, attempt: u32, next: Option<usize>) -> Self {
        Self { job, next: next.filter(|_| attempt == job.attempt) }
    }

    /// The run whose heading was read last.
    pub(in crate::api) fn current(&self) -> Option<&'a Run> {
        self.job.progress.runs.get(self.next?.checked_sub(1)?)
    }

    /// A node that restarts may write a heading twice, so one that does not fit takes no run.
    pub(in crate::api) fn of(&mut self, heading: &Heading) -> Option<&'a Run> {
        let (next, steps) = (self.next.as_mut()?, &self.job.spec.steps);
        let run = self.job.progress.runs.get(*next).filter(|run| fits(&heading.title, run.step, steps))?;
        *next += 1;
        Some(run)
    }
}

/// A title in which a secret was masked names no step, and is then known by its kind alone.
fn fits(title: &str, index: usize, steps: &[Step]) -> bool {
    let names = |step: &Step| title.strip_suffix(&step.name()).is_some_and(|start| start.ends_with(": "));
    steps.get(index).is_some_and(|step| {
        let is_fix = step.kind == StepKind::Agent && title.starts_with("fix ");
        (is_fix || title.starts_with(&step.kind.to_string())) && (names(step) || !steps.iter().any(names))
    })
}

pub(in crate::api) fn has_failed(run: &Run) -> bool {
    run.exit_code.is_some_and(|code| code != 0)
}

/// A run's state, in a job's terms, and in words.
pub(in crate::api) fn outcome(job: &Job, run: Option<&Run>) -> (JobState, String) {
    let Some(run) = run else {
        return if job.state.has_ended() {
            (JobState::Cancelled, "not run".into())
        } else {
            (JobState::Queued, "waiting".into())
        };
    };
    match (run.exit_code, run.finished_at) {
        (Some(0), Some(end)) => (JobState::Succeeded, span(run.started_at, end)),
        (Some(code), Some(end)) => (JobState::Failed, format!("exit {code}, {}", span(run.started_at, end))),
        (_, None) if !job.state.has_ended() => (job.state, job.state.to_string()),
        _ => (JobState::Cancelled, "stopped".into()),
    }
}

/// What stands at the start of a step. The place comes first, where no title can stand in for it.
pub(in crate::api) fn label(job: &Job, heading: &Heading, run: Option<&Run>) -> Markup {
    html! {
        (badges::place(heading.place))
        code { (one_line(&heading.title)) }
        @if run.is_some_and(|run| run.finished_at.is_some()) {
            @let (state, words) = outcome(job, run);
            span.ending { (badges::mark(state)) (words) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use muster_common::job::spec::AgentTask;

    #[test]
    fn a_heading_fits_only_its_own_step() {
        let agent = AgentTask { name: "claude".into(), prompt: "Go".into(), model: None, endpoint: None };
        let check = |line: &str| Step::shell(StepKind::Check, line.to_owned());
        let steps = [Step::agent(agent), check("test"), check("make test"), check("login hunter2")];
        for (title, expected) in [
            ("agent: claude", &[0][..]),
            ("fix 1 of 2: claude", &[0]),
            ("check: test", &[1]),
            ("check: make test", &[2]),
            ("check: login ***", &[1, 2, 3]),
            ("review: claude", &[]),
        ] {
            assert_eq!(
                Vec::from_iter((0..5).filter(|index| fits(title, *index, &steps))),
                expected,
                "{title}"
            );
        }
    }
}
