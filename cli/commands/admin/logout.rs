//! `muster logout`

use crate::Context;
use crate::client::{self};
use crate::ui::output;
use anyhow::{Context as _, Result};
use muster_proto::v1::LogOutRequest;
use serde_json::json;

/// End this machine's login, on the hub and here. Your other logins, API tokens and jobs stay
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster logout")]
pub(crate) struct Args {
    /// Only delete the login here, for a hub that is gone. A copy of it would still work
    #[arg(long)]
    local: bool,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client =
            if self.local { client::Client::of_login(&context.home)? } else { context.hub().await? };
        if !self.local
            && let Err(error) = client.access().log_out(LogOutRequest {}).await.map_err(anyhow::Error::from)
            && !client::is_revoked(&error)
        {
            output::say("you are still logged in; if the hub is gone for good, run `muster logout --local`");
            return Err(error);
        }
        let file = context.home.login_file();
        std::fs::remove_file(&file).with_context(|| format!("cannot delete {}", file.display()))?;
        let name = &client.login.name;
        output::either(
            context.json,
            &json!({"name": name, "logged_out": true}),
            &format!("logged out {name}"),
        )
    }
}
