//! How a command takes a token.

use anyhow::Result;
use muster_common::config::settings::values;
use muster_common::fleet::token::Token;

/// The arguments that `login` and `node join` share.
#[derive(clap::Args)]
pub(crate) struct TokenArgs {
    /// From `muster token create`, or - to read it from standard input
    pub(crate) token: String,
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
