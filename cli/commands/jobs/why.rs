//! `muster why`

use crate::Context;
use crate::commands::JobArg;
use crate::ui::output;
use anyhow::Result;
use muster_common::base::wire;
use muster_proto::v1::JobRequest;

/// Say, node by node, what keeps a job waiting
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster why 7f3k")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let mut why = client
            .jobs()
            .explain(JobRequest { id: self.job.name.id_to_read(&client).await? })
            .await?
            .into_inner();
        if context.json {
            output::json(&muster_common::json::Explanation::value(&why))?;
        } else {
            let job = wire::required(why.job, "job")?;
            why.nodes.sort_by_key(|node| !node.could_ever);
            output::line(&format!("job {}: {}", job.id, why.summary))?;
            output::table(
                why.nodes.into_iter().map(|node| vec![format!("  {}", node.node), node.reasons.join("; ")]),
            )?;
        }
        Ok(0)
    }
}
