//! `muster api-token`

use crate::Context;
use crate::ui::output;
use anyhow::Result;
use jiff::Timestamp;
use muster_common::base::ids::Name;
use muster_common::base::wire;
use muster_common::config::settings::values;
use muster_common::fleet::role::Role;
use muster_common::json;
use muster_proto::v1::{ApiToken, CreateApiTokenRequest, ListApiTokensRequest, RevokeApiTokenRequest};
use std::io::IsTerminal;
use std::time::Duration;

/// Let a program use the JSON API and the metrics as you
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print a new bearer token. It cannot be shown again
    #[command(after_help = "Examples:
  muster api-token create prometheus
  muster api-token create ci --role submitter --ttl 30days")]
    Create {
        /// What it is for
        name: Name,
        /// viewer, submitter or admin, and no more than your own
        #[arg(long, default_value = "viewer", value_parser = |text: &str| wire::word::<Role>(text, "role"))]
        role: Role,
        /// How long it works
        #[arg(long, value_name = "DURATION", default_value = "90days", value_parser = values::duration)]
        ttl: Duration,
    },
    /// List your tokens. An admin sees everybody's
    #[command(after_help = "Examples:
  muster api-token list")]
    List,
    /// End a token at once. An admin can end anybody's
    #[command(after_help = "Examples:
  muster api-token revoke 4mq2")]
    Revoke {
        /// Its id from `muster api-token list`, or any unique start of it
        id: String,
    },
}

fn row(token: ApiToken) -> Vec<String> {
    let left = json::time(token.expires_at).map(|end| format!("in {}", output::span(Timestamp::now(), end)));
    vec![token.id, token.name, token.owner, token.role, output::or_dash(left)]
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let mut hub = context.hub().await?.api_tokens();
        match self {
            Self::Create { name, role, ttl } => {
                let ttl_ms = u64::try_from(ttl.as_millis()).unwrap_or(u64::MAX);
                let request = CreateApiTokenRequest { name: name.into(), role: role.to_string(), ttl_ms };
                let created = hub.create(request).await?.into_inner();
                let mut json = json::ApiToken::value(&wire::required(created.token, "token")?);
                json["token"] = created.text.as_str().into();
                output::either(context.json, &json, &created.text)?;
                if std::io::stdout().is_terminal() && !context.json {
                    output::say(
                        "send it as `Authorization: Bearer TOKEN` to /api/v1 at the console's address",
                    );
                }
                Ok(0)
            }
            Self::List => {
                let tokens = hub.list(ListApiTokensRequest {}).await?.into_inner().tokens;
                if context.json {
                    return output::json(&tokens.iter().map(json::ApiToken::value).collect()).map(|()| 0);
                }
                let hint = "there is no API token; `muster api-token create NAME` makes one";
                output::listing("ID NAME OWNER ROLE EXPIRES", tokens.into_iter().map(row).collect(), hint)
                    .map(|()| 0)
            }
            Self::Revoke { id } => {
                let token = hub.revoke(RevokeApiTokenRequest { id }).await?.into_inner();
                let line = format!("revoked API token {} ({})", token.id, token.name);
                output::either(context.json, &json::ApiToken::value(&token), &line)
            }
        }
    }
}
