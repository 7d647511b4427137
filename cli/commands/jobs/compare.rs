//! `muster compare`

use crate::Context;
use crate::checkout::jobs::JobName;
use crate::client::Client;
use crate::views::comparison;
use anyhow::Result;
use muster_common::base::ids::Name;
use muster_common::job::Job;
use muster_proto::v1::ListJobsRequest;

/// Show jobs side by side: their checks, the size of their changes, their time and their cost
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster compare 7f3k
  muster compare 7f3k 9xq2 --json")]
pub(crate) struct Args {
    /// The jobs' ids, unique starts of them, or `last`. One variant alone stands for all variants of its task
    #[arg(required = true, value_name = "ID")]
    ids: Vec<JobName>,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let (client, mut jobs) = (context.hub().await?, Vec::<Job>::new());
        for name in &self.ids {
            let job = client.job(&name.id_to_read(&client).await?).await?;
            if jobs.iter().all(|other| other.id != job.id) {
                jobs.push(job);
            }
        }
        if let ([_], [job]) = (&self.ids[..], &jobs[..])
            && let Some(group) = &job.spec.group
        {
            jobs = members(&client, group).await?;
        }
        comparison::print(&context, &client, &jobs).await.map(|()| 0)
    }
}

/// Oldest first.
async fn members(client: &Client, group: &Name) -> Result<Vec<Job>> {
    let request = ListJobsRequest { group: Some(group.to_string()), ..Default::default() };
    let (mut listed, mut jobs) = (client.jobs().list(request).await?.into_inner(), Vec::new());
    while let Some(job) = listed.message().await? {
        jobs.push(job.try_into()?);
    }
    jobs.reverse();
    Ok(jobs)
}
