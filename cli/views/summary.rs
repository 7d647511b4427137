//! What the command line says of a job that has ended.

pub(crate) use muster_common::job::summary::*;

/// For a table's cell.
pub(crate) fn state(job: &Job) -> String {
    let beside = [
        job.question().map(|_| "asks".to_owned()),
        job.secret_found().map(|_| "holds a secret".to_owned()),
        job.awaits_approval().then(|| "awaits approval".to_owned()),
        (publication::has_failed(job) && job.secret_found().is_none()).then(|| "not published".to_owned()),
        warnings(job),
    ];
    let beside = Vec::from_iter(beside.into_iter().flatten()).join(", ");
    if beside.is_empty() { job.state.to_string() } else { format!("{} ({beside})", job.state) }
}

use crate::ui::output;
use crate::views::publication;
use muster_common::base::text::count;
use muster_common::job::message::Delivery;
use muster_common::job::{Job, JobState};

/// How a job ended, and what to do next.
pub(crate) fn closing(job: &Job) -> String {
    let id = &job.id;
    let mut text = match (job.state, job.started_at.zip(job.finished_at)) {
        (JobState::Succeeded, Some((start, end))) => {
            let reason = job.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            format!("job {id} succeeded in {}{reason}", output::span(start, end))
        }
        _ => format!("job {id} {}", job.ending()),
    };
    if job.changed_nothing() && job.spec.source.is_some() {
        text += ", and changed nothing";
    }
    let has_commit = job.latest_commit().is_some();
    let lines = [
        ("checks:", checks(job)),
        ("review:", review(job)),
        ("tokens:", tokens_in_and_out(job)),
        ("cost:", cost(job)),
        ("see its change:", has_commit.then(|| format!("muster diff {id}"))),
        ("get its branch:", (has_commit || job.new_tip().is_some()).then(|| format!("muster pull {id}"))),
        (
            "go on with it:",
            (job.state == JobState::Lost && job.checkpoint.is_some()).then(|| format!("muster retry {id}")),
        ),
        ("ask for more:", has_run_an_agent(job).then(|| format!("muster continue {id} PROMPT"))),
    ];
    for (label, value) in lines {
        text.extend(value.map(|value| format!("\n  {label:<16} {value}")));
    }
    for warning in job
        .warnings()
        .iter()
        .filter(|warning| warning.kind != muster_common::job::WarningKind::ChangedNothing)
    {
        text += &format!("\n  {:<16} {}", "warning:", muster_common::base::text::one_line(&warning.message));
    }
    for (message, state) in job.messages_with_states().filter(|(_, state)| *state != Delivery::Delivered) {
        let outcome = if state == Delivery::Queued {
            "too late, so it becomes a follow-up".to_owned()
        } else {
            message.outcome(state)
        };
        text += &format!("\n  {:<16} {}", "a message:", muster_common::base::text::one_line(&outcome));
    }
    text += &publication::indented(job);
    if let sides @ 1.. = job.work.side_branches.len() {
        let too = if job.work.commit.is_some() { " too" } else { "" };
        text += &format!(
            "\n  it left work in {}{too}, which `muster pull {id}` fetches",
            count(sides, "other place")
        );
    }
    if let Some(warning) = job.secret_warning() {
        text += &format!("\n  {warning}");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use jiff::Timestamp;
    use muster_common::base::ids::JobId;
    use muster_common::job::report::Work;
    use muster_common::job::spec::JobSpec;

    #[test]
    fn a_summary_tells_of_a_held_result_and_of_what_a_success_left_out() {
        let now = Timestamp::now();
        let id = JobId::for_request(&"dev".parse().unwrap(), "key");
        let job = Job {
            messages: Vec::new(),
            brief: None,
            cause: None,
            repository_name: None,
            team: None,
            artifacts: Vec::new(),
            branch_of: id.clone(),
            id,
            inherited: None,
            progress: Default::default(),
            usage: Default::default(),
            cost: None,
            checkpoint: None,
            submitter: "dev".parse().unwrap(),
            spec: std::sync::Arc::new(JobSpec::default()),
            spec_sha256: String::new(),
            retry_of: None,
            state: JobState::Succeeded,
            reason: Some("`big` was left out".to_owned()),
            exit_code: Some(0),
            attempt: 1,
            node: None,
            posture: None,
            work: Work {
                commit: Some("a".repeat(40).parse().unwrap()),
                side_branches: Vec::new(),
                secret_found: Some("it holds KEY".to_owned()),
                ..Work::default()
            },
            submitted_at: now,
            started_at: Some(now),
            finished_at: Some(now),
            publication: None,
        };
        for said in [closing(&job), job.result_warnings().join("\n")] {
            assert!(said.contains(": `big` was left out\n"), "{said}");
            assert!(said.ends_with("is held back from publishing: it holds KEY"), "{said}");
        }
        let empty = Job { work: Work::default(), ..job };
        assert!(empty.why_no_commit().ends_with("which succeeded: `big` was left out"));
        assert!(!empty.changed_nothing() && empty.result_warnings().is_empty());
    }
}
