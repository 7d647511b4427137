//! A job in a few words. What a job cannot have, such as a command's tokens, is `None`; what is not known says so.

use super::{Job, JobState};
use crate::agent::usage::Tokens;
use crate::base::text::{count, one_line, shorten, span};
use crate::job::spec::{Step, StepKind};
use jiff::Timestamp;

/// How many warnings it has, to stand beside its state.
pub fn warnings(job: &Job) -> Option<String> {
    Some(job.warnings().len()).filter(|found| *found > 0).map(|found| count(found, "warning"))
}

/// What it is doing, in words that follow "job ID".
pub fn status(job: &Job) -> String {
    let run = job.progress.runs.last().and_then(|run| Some((job.spec.steps.get(run.step)?, run.place)));
    match (job.state, job.paused_until(), run) {
        (state, ..) if state.has_ended() => job.ending(),
        _ if let Some(question) = job.question() => {
            format!("asks: {}; `muster answer {} TEXT` answers", one_line(&question.sentence()), job.id)
        }
        (_, Some(until), _) => {
            format!("is paused by a rate limit until {until:.0}, and then goes on by itself")
        }
        (JobState::Running, _, Some((step, place))) => {
            format!("is running [{}] {}: {}", place.label(), step.kind, one_line(&step.name()))
        }
        (state, ..) => format!("is {state}"),
    }
}

/// A step's agent with its model, or its command.
pub fn step_name(step: &Step) -> String {
    let model = step.agent.as_ref().and_then(|task| task.model.as_ref());
    one_line(&model.map_or_else(|| step.name(), |model| format!("{}/{model}", step.name())))
}

/// Its first agent step, or else its first command.
pub fn main_step(job: &Job) -> Option<&Step> {
    let first = |kind| job.spec.steps.iter().find(|step| step.kind == kind);
    first(StepKind::Agent).or(first(StepKind::Command))
}

/// Its issue's title, or the first line of its prompt or command.
pub fn title(job: &Job) -> String {
    let step = main_step(job).or(job.spec.steps.first());
    let text =
        step.map(|step| step.agent.as_ref().map_or_else(|| step.name(), |task| shorten(&task.prompt, 400)));
    let text = job.spec.issue.as_ref().and_then(|issue| issue.title.clone()).or(text).unwrap_or_default();
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let first = one_line(&shorten(&lines.next().unwrap_or_default().replace('\t', " "), 160));
    if lines.next().is_some() && !first.ends_with('…') { first + " …" } else { first }
}

pub fn worker(job: &Job) -> String {
    main_step(job).map(step_name).unwrap_or_default()
}

pub fn took(job: &Job) -> Option<String> {
    job.started_at.map(|start| span(start, job.finished_at.unwrap_or_else(Timestamp::now)))
}

pub fn checks(job: &Job) -> Option<String> {
    let verdicts: Vec<_> = job.checks().map(|check| check.passed()).collect();
    let passed = verdicts.iter().filter(|verdict| **verdict == Some(true)).count();
    let text = match verdicts.len() {
        0 => return None,
        _ if verdicts.iter().all(Option::is_none) => "no verdict".to_owned(),
        all => format!("{passed} of {all} passed"),
    };
    let text = job.tests().iter().fold(text, |text, tests| format!("{text} (tests: {tests})"));
    Some(match job.round() {
        0 => text,
        1 => format!("{text} after 1 fix"),
        fixes => format!("{text} after {fixes} fixes"),
    })
}

/// The reviewer's verdict.
pub fn review(job: &Job) -> Option<String> {
    let (_, reviewer) = job.spec.reviewer()?;
    let verdict = job.review().map_or("no verdict".to_owned(), |review| review.outcome());
    Some(format!("{}: {verdict}", one_line(&reviewer.name)))
}

pub fn has_run_an_agent(job: &Job) -> bool {
    job.progress.runs.iter().any(|run| job.spec.steps.get(run.step).is_some_and(|step| step.agent.is_some()))
}

fn spent(job: &Job, amount: Option<String>) -> Option<String> {
    match amount {
        Some(amount) if job.usage.is_partial() => Some(format!("at least {amount}")),
        None if has_run_an_agent(job) => Some("unknown".to_owned()),
        amount => amount,
    }
}

pub fn tokens(job: &Job) -> Option<String> {
    spent(job, job.usage.tokens().map(|tokens| rounded(tokens.total())))
}

pub fn tokens_in_and_out(job: &Job) -> Option<String> {
    let words = |tokens: Tokens| {
        let cached = (tokens.cached_input > 0).then(|| format!(" ({} cached)", rounded(tokens.cached_input)));
        format!(
            "{} in{}, {} out",
            rounded(tokens.all_input()),
            cached.unwrap_or_default(),
            rounded(tokens.output)
        )
    };
    spent(job, job.usage.tokens().map(words))
}

pub fn cost(job: &Job) -> Option<String> {
    spent(job, job.cost.filter(|_| job.usage.tokens().is_some()).map(|cost| cost.to_string()))
}

pub fn rounded(tokens: u64) -> String {
    match tokens {
        0..10_000 => tokens.to_string(),
        10_000..999_950 => format!("{:.1}k", tokens as f64 / 1e3),
        _ => format!("{:.2}M", tokens as f64 / 1e6),
    }
}

/// How much a job has changed.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize, schemars::JsonSchema,
)]
pub struct DiffSize {
    pub files: usize,
    pub additions: u64,
    pub deletions: u64,
}

impl DiffSize {
    pub fn add_file(&mut self, additions: u64, deletions: u64) {
        self.files += 1;
        self.additions = self.additions.saturating_add(additions);
        self.deletions = self.deletions.saturating_add(deletions);
    }
}

impl std::fmt::Display for DiffSize {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} +{} -{}", count(self.files, "file"), self.additions, self.deletions)
    }
}
