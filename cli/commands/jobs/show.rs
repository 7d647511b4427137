//! `muster show`

use crate::Context;
use crate::commands::JobArg;
use crate::ui::output;
use crate::views::{publication, summary};
use anyhow::Result;
use bytesize::ByteSize;
use muster_common::base::text::plain_lines;
use muster_common::fleet::node::cpus;
use muster_common::fleet::posture::{Isolation, Posture};
use muster_common::job::Job;
use muster_common::job::publish::Approval;
use muster_common::job::step::{Place, Step};
use std::time::Duration;

/// Show one job
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster show 7f3k
  muster show 7f3k --json | jq -r .result_commit")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let job = client.job(&self.job.name.id_to_read(&client).await?).await?;
        if context.json {
            return output::json(&job.to_json()).map(|()| 0);
        }
        let (spec, source) = (&job.spec, job.spec.source.as_ref());
        let list = |items: Vec<String>| Some(items.join(", "));
        let unconfined = if spec.isolation == Isolation::Host { " (unconfined)" } else { "" };
        let uncommitted = |has_snapshot| if has_snapshot { " (with uncommitted changes)" } else { "" };
        let duration = |ms| humantime::format_duration(Duration::from_millis(ms)).to_string();
        let fields = [
            ("id", Some(job.id.to_string())),
            ("state", Some(job.state.to_string())),
            ("reason", job.reason.clone()),
            ("exit code", job.exit_code.map(|code| code.to_string())),
            ("held", job.secret_found().cloned()),
            ("checkpoint", job.checkpoint.as_ref().map(|checkpoint| output::moment(checkpoint.taken_at))),
            ("paused until", job.paused_until().map(|until| format!("{until:.0}"))),
            ("question", job.question().map(|question| question.sentence())),
            (
                "choices",
                job.question().map(|question| {
                    Vec::from_iter(
                        question
                            .choices
                            .iter()
                            .zip(1..)
                            .map(|(choice, number)| format!("{number}. {choice}")),
                    )
                    .join("  ")
                }),
            ),
            (
                "answer with",
                job.question()
                    .and(job.progress.parked_until)
                    .map(|until| format!("muster answer {} TEXT, by {until:.0}", job.id)),
            ),
            ("checks", summary::checks(&job)),
            ("review", summary::review(&job)),
            ("attached", list(spec.attachments.iter().map(|file| file.name.clone()).collect())),
            ("tests", job.tests().filter(|_| job.checks().next().is_none()).map(|tests| tests.to_string())),
            (
                "artifacts",
                Some(job.files().count())
                    .filter(|files| *files > 0)
                    .map(|files| format!("{files}; muster artifacts {}", job.id)),
            ),
            ("tokens", summary::tokens_in_and_out(&job)),
            ("cost", summary::cost(&job)),
            ("repository", job.repository_name.clone()),
            ("team", job.team.clone().map(String::from)),
            (
                "issue",
                spec.issue.as_ref().map(|issue| issue.url.clone().unwrap_or(format!("#{}", issue.number))),
            ),
            ("cause", job.cause.as_ref().map(ToString::to_string)),
            ("submitter", Some(job.submitter.to_string())),
            ("retry of", job.retry_of.as_ref().map(ToString::to_string)),
            (
                if spec.continues { "continues" } else { "after" },
                spec.after.as_ref().map(ToString::to_string),
            ),
            ("variants", spec.group.as_ref().map(|_| format!("muster compare {}", job.id))),
            ("attempt", (job.attempt > 0).then(|| job.attempt.to_string())),
            ("node", job.node.as_ref().map(ToString::to_string)),
            ("posture", job.posture.map(Posture::explained)),
            ("isolation", Some(format!("{}{unconfined}", spec.isolation))),
            ("image", spec.image.clone()),
            (
                "services",
                list(
                    spec.services
                        .iter()
                        .map(|service| format!("{} ({})", service.name, service.what()))
                        .collect(),
                ),
            ),
            (
                "with",
                list(
                    source
                        .iter()
                        .flat_map(|source| &source.companions)
                        .map(|other| format!("../{} at {}", other.name, other.commit.short()))
                        .collect(),
                ),
            ),
            ("workdir", summary::main_step(&job).and_then(|step| step.workdir.clone())),
            ("tools", list(spec.tools.clone())),
            ("labels", list(spec.labels.iter().map(|(key, value)| format!("{key}={value}")).collect())),
            ("variables", list(spec.env.keys().cloned().collect())),
            ("allow", Some(output::list_or(&spec.allow, ""))),
            ("secrets", Some(output::list_or(&spec.secrets, ""))),
            ("cpus", spec.millicpus.map(|millicpus| cpus(millicpus).to_string())),
            ("memory", spec.memory_bytes.map(|bytes| ByteSize(bytes).to_string())),
            ("timeout", spec.timeout_ms.map(duration)),
            ("stall", spec.stall_ms.map(duration)),
            ("max fixes", spec.fix.map(|fix| fix.to_string())),
            ("max cost", spec.max_cost.map(|cost| cost.to_string())),
            ("max tokens", spec.max_tokens.map(|tokens| tokens.to_string())),
            ("priority", (spec.priority != 0).then(|| spec.priority.to_string())),
            (
                "base",
                job.base()
                    .zip(source)
                    .map(|(base, source)| format!("{base}{}", uncommitted(source.snapshot.is_some()))),
            ),
            ("result", job.work.commit.as_ref().map(|commit| format!("{commit} on {}", job.branch()))),
            ("side branches", list(job.side_branches().map(|(branch, _)| branch).collect())),
            ("submitted", Some(output::moment(job.submitted_at))),
            ("started", job.started_at.map(output::moment)),
            ("finished", job.finished_at.map(output::moment)),
        ];
        let warnings = job.warnings().into_iter().map(|warning| ("warning", Some(warning.message)));
        let mut fields = Vec::from(fields);
        fields.splice(3..3, warnings);
        output::fields(fields.into_iter().chain(publishing(&job)))?;
        output::line("")?;
        let steps = spec.steps.iter().enumerate().map(|(index, step)| step_row(&job, index, step));
        output::listing("STEP RUNS OUTCOME WHAT", steps.collect(), "the job has no step")?;
        for (_, task) in spec.tasks() {
            paragraph(&format!("Prompt for {}:", task.name), &task.prompt)?;
        }
        job.brief.iter().try_for_each(|brief| paragraph("Muster's brief:", brief))?;
        for (message, state) in job.messages_with_states() {
            let kind = if message.answers.is_some() { "Answer" } else { "Message" };
            paragraph(
                &format!(
                    "{kind} from {}, {}:",
                    message.by,
                    muster_common::base::text::one_line(&message.outcome(state))
                ),
                &message.text,
            )?;
        }
        if let Some(review) = job.review() {
            let findings = review.findings.iter().map(|finding| format!("\n- {finding}"));
            paragraph("The review:", &(review.summary.clone() + &String::from_iter(findings)))?;
        }
        job.progress.summary.iter().try_for_each(|said| paragraph("The agent's last words:", said))?;
        Ok(0)
    }
}

fn publishing(job: &Job) -> impl Iterator<Item = (&'static str, Option<String>)> {
    let publication = job.publication.as_ref();
    let request = publication.map(|publication| &publication.request).or(job.spec.publish.as_ref());
    let asked = request.map(|request| {
        let state =
            publication.map_or("once it has ended".to_owned(), |publication| publication.state.to_string());
        format!("{} for {}: {state}", request.mode, output::or_dash(request.base.as_ref()))
    });
    let approved = publication.and_then(|publication| {
        let Approval { by, at, commit } = publication.approval.as_ref()?;
        Some(format!("{} by {by} at {at:.0}, though {}", commit.short(), publication.holds.join("; ")))
    });
    let merges = job.spec.revision.iter().flat_map(|revision| &revision.merges);
    let merged: Vec<_> =
        merges.map(|merge| format!("{} at {}", merge.branch, merge.commit.short())).collect();
    let lines = publication::lines(job).into_iter().map(|(label, text)| (label, Some(text)));
    [("merged", Some(merged.join(", "))), ("publish", asked), ("approved", approved)].into_iter().chain(lines)
}

fn step_row(job: &Job, index: usize, step: &Step) -> Vec<String> {
    let run = match job.checks().find(|check| check.index == index) {
        Some(check) => check.run,
        None => job.progress.runs.iter().rfind(|run| run.step == index),
    };
    let outcome = run.map(|run| match (run.exit_code, run.finished_at) {
        (Some(code), Some(end)) => format!("exit {code} in {}", output::span(run.started_at, end)),
        (_, None) if !job.state.has_ended() => "running".to_owned(),
        _ => "stopped".to_owned(),
    });
    let place = run.map(|run| run.place).or(job.place_of(step));
    let endpoint = step.agent.iter().flat_map(|task| &task.endpoint).map(|url| format!(" at {url}"));
    vec![
        step.kind.to_string(),
        place.map_or("no node yet", Place::label).to_owned(),
        output::or_dash(outcome),
        match step.agent {
            Some(_) => summary::step_name(step) + &endpoint.collect::<String>(),
            None => output::command_line(&step.command),
        },
    ]
}

fn paragraph(title: &str, text: &str) -> Result<()> {
    output::line("")?;
    output::line(title)?;
    plain_lines(&text.trim().replace('\t', "    "))
        .lines()
        .try_for_each(|line| output::line(format!("  {line}").trim_end()))
}
