//! Jobs side by side, for `compare` and the end of a run with variants.

use crate::Context;
use crate::client::Client;
use crate::ui::output;
use crate::views::summary;
use anyhow::Result;
use muster_common::base::text::shorten;
use muster_common::job::Job;
use muster_common::job::summary::DiffSize;
use muster_proto::v1::{DiffFormat, ReadDiffRequest};
use serde_json::{Value, json};

pub(crate) async fn print(context: &Context, client: &Client, jobs: &[Job]) -> Result<()> {
    let mut sized = Vec::new();
    for job in jobs {
        sized.push((job, diff_size(client, job).await?));
    }
    if context.json {
        output::json(&sized.into_iter().map(to_json).collect())?;
    } else {
        let review = if jobs.iter().any(|job| job.spec.reviewer().is_some()) { " REVIEW" } else { "" };
        let heading = format!("ID AGENT STATE CHECKS CHANGE TOOK TOKENS COST{review}")
            .split(' ')
            .map(str::to_owned)
            .collect();
        let with_review =
            |(job, size): (&Job, _)| row((job, size)).into_iter().chain(summary::review(job)).collect();
        output::table([heading].into_iter().chain(sized.into_iter().map(with_review)))?;
    }
    jobs.iter().flat_map(Job::result_warnings).for_each(|warning| output::say(&warning));
    if !context.json && jobs.iter().any(|job| job.work.commit.is_some()) {
        output::say("`muster diff ID` shows a change, and `muster pull ID` gets its branch");
    }
    Ok(())
}

/// `None` if the job has no result yet, or one that this person may not read.
async fn diff_size(client: &Client, job: &Job) -> Result<Option<DiffSize>> {
    if job.finished_source().is_err() {
        return Ok(None);
    } else if job.work.commit.is_none() {
        return Ok(job.changed_nothing().then(DiffSize::default));
    }
    let request =
        ReadDiffRequest { id: job.id.to_string(), format: DiffFormat::Files.into(), unpublished: false };
    let mut chunks = match client.jobs().read_diff(request).await {
        Err(status) if status.code() == tonic::Code::PermissionDenied => return Ok(None),
        chunks => chunks?.into_inner(),
    };
    let mut size = DiffSize::default();
    while let Some(chunk) = chunks.message().await? {
        for file in chunk.files {
            size.add_file(file.additions, file.deletions);
        }
    }
    Ok(Some(size))
}

fn to_json((job, size): (&Job, Option<DiffSize>)) -> Value {
    let seconds =
        job.started_at.zip(job.finished_at).map(|(start, end)| end.duration_since(start).as_secs_f64());
    let mut fields = job.to_json();
    fields["diff"] = json!(size);
    fields["seconds"] = json!(seconds);
    fields
}

fn row((job, size): (&Job, Option<DiffSize>)) -> Vec<String> {
    vec![
        job.id.to_string(),
        shorten(&summary::worker(job), 40),
        summary::state(job),
        output::or_dash(summary::checks(job)),
        output::or_dash(size),
        output::or_dash(summary::took(job)),
        output::or_dash(summary::tokens(job)),
        output::or_dash(summary::cost(job)),
    ]
}
