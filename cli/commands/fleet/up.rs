//! `muster up`.

use crate::Context;
use crate::checkout::misplaced;
use crate::local::daemons;
use crate::local::fleet::UpFlags;
use crate::ui::output;
use crate::views::status;
use anyhow::Result;

/// Start a hub and one node in the background, and log in
///
/// Returns when the node is ready. If they are running already, a changed muster.toml restarts them, and a flag the one
/// that it is for. Running jobs carry on, and the node keeps the flags that are not given again.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster up
  muster up --image debian:12 --slots 4   Run jobs in containers, if Docker Engine answers
  muster up --label gpu=yes               Take the jobs that ask for this label
  muster up --listen 0.0.0.0:7411         Let other machines join")]
pub(crate) struct Args {
    #[command(flatten)]
    flags: UpFlags,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        misplaced::warn(&context, &std::env::current_dir().unwrap_or_default());
        let _turn = daemons::take_turn(&context.home)?;
        let client = self.flags.start(&context).await?;
        if context.json {
            output::json(&status::to_json(&client, &client.status().await?))?;
        }
        Ok(0)
    }
}
