//! `muster login`

use crate::Context;
use crate::ui::output;
use crate::ui::token::TokenArgs;
use anyhow::Result;
use muster_common::base::files;
use muster_common::client::credentials::{Credentials, EnrolAs};
use serde_json::json;

/// Log in to a hub with a token from one of its admins
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster login TOKEN
  muster login - < token.txt")]
pub(crate) struct Args {
    #[command(flatten)]
    token: TokenArgs,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let token = self.token.read()?;
        // Before the token is spent.
        files::create_private_folder(context.home.path())?;
        let login = Credentials::enrol(&token, EnrolAs::Person).await?;
        if let Some(kept) = login.log_in(&context.home)? {
            output::say(&format!("the login to your other hub is now in {}", kept.display()));
        }
        let json = json!({"name": login.name, "role": login.role});
        output::either(context.json, &json, &format!("logged in as {} ({})", login.name, login.role))
    }
}
