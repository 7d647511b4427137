//! `muster login`

use crate::Context;
use crate::ui::output;
use anyhow::Result;
use muster_common::base::files;
use muster_common::config::settings::values;
use muster_common::fleet::credentials::{Credentials, EnrolAs};
use muster_common::fleet::token::Token;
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

/// The arguments that `login` and `node join` share.
#[derive(clap::Args)]
pub(crate) struct TokenArgs {
    /// From `muster token create`, or - to read it from standard input
    token: String,
    /// Reach the hub here, and not at the addresses in the token
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub(crate) hub: Vec<String>,
}

impl TokenArgs {
    pub(crate) fn read(self) -> Result<Token> {
        let text = if self.token == "-" {
            muster_common::base::user_text::read("the token", std::io::stdin())?
        } else {
            self.token
        };
        let token: Token = text.parse()?;
        Ok(if self.hub.is_empty() { token } else { Token { addresses: self.hub, ..token } })
    }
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
