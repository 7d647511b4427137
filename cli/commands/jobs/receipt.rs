//! `muster receipt`

use crate::Context;
use crate::commands::JobArg;
use crate::ui::output;
use anyhow::Result;
use muster_proto::v1::JobRequest;

/// Print the signed record of how a job ran: an in-toto statement in a DSSE envelope
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster receipt 7f3k > receipt.json
  muster receipt 7f3k | muster verify -")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let receipt = client
            .jobs()
            .get_receipt(JobRequest { id: self.job.name.id_to_read(&client).await? })
            .await?
            .into_inner();
        output::json(&serde_json::from_str(&receipt.json)?).map(|()| 0)
    }
}
