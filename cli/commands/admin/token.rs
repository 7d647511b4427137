//! `muster token`

use crate::Context;
use crate::ui::output;
use anyhow::Result;
use jiff::Timestamp;
use muster_common::base::ids::Name;
use muster_common::base::wire;
use muster_common::config::settings::values;
use muster_common::fleet::posture::Posture;
use muster_common::fleet::role::Role;
use muster_common::json;
use muster_proto::v1::{CreateTokenRequest, ListTokensRequest, RevokeTokenRequest, Token};
use serde_json::json;
use std::io::IsTerminal;
use std::time::Duration;

/// Invite nodes and people (admins only)
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print a new token. It holds the hub's addresses and the fingerprint of its authority
    #[command(after_help = "Examples:
  muster token create --role node                       For `muster node join TOKEN`
  muster token create --role node --uses 50 --ttl 1day --posture linux_docker_landlock
  muster token create --role submitter --name ci        For `muster login TOKEN`")]
    Create {
        /// node, viewer, submitter or admin
        #[arg(long, value_parser = |text: &str| wire::word::<Role>(text, "role"))]
        role: Role,
        /// The name that its holder gets [default: a node chooses; a person gets their user name and a suffix]
        #[arg(long)]
        name: Option<Name>,
        /// How long it can be used
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = values::duration)]
        ttl: Duration,
        /// How often it can be used
        #[arg(long, value_name = "N", default_value_t = 1)]
        uses: u32,
        /// Quarantine a node that joins with it whenever it attests any other posture: linux_docker_landlock
        /// (container), linux_landlock (host sandbox), linux_host or macos_host (unconfined)
        #[arg(long, value_parser = |text: &str| wire::word::<Posture>(text, "posture"))]
        posture: Option<Posture>,
        /// Let its holder read the jobs of every repository, and not only of those that list them
        #[arg(long)]
        all_repositories: bool,
        /// The team that a person joins with it, or that a node works for alone
        #[arg(long, value_name = "NAME")]
        team: Option<Name>,
    },
    /// List the tokens that can still be used
    #[command(after_help = "Examples:
  muster token list")]
    List,
    /// Withdraw a token. Whoever has used it stays enrolled
    #[command(after_help = "Examples:
  muster token revoke 4mq2")]
    Revoke {
        /// Its id from `muster token list`, or any unique start of it
        id: String,
    },
}

fn row(token: Token) -> Vec<String> {
    let left = wire::timestamp(token.expires_at)
        .ok()
        .map(|end| format!("in {}", output::span(Timestamp::now(), end)));
    vec![
        token.id,
        token.role,
        output::or_dash(token.name),
        output::or_dash(token.posture),
        token.uses_left.to_string(),
        output::or_dash(left),
        token.created_by,
    ]
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let mut access = context.hub().await?.access();
        match self {
            Self::Create { role, name, ttl, uses, posture, all_repositories, team } => {
                let request = CreateTokenRequest {
                    role: role.to_string(),
                    name: name.map(String::from),
                    ttl_ms: ttl.as_millis() as u64,
                    uses,
                    posture: posture.map(|posture| posture.to_string()),
                    all_repositories,
                    team: team.map(String::from),
                };
                let created = access.create_token(request).await?.into_inner();
                let json = json::NewToken::value(&created);
                output::either(context.json, &json, &created.text)?;
                if std::io::stdout().is_terminal() && !context.json {
                    advise(role, &created.text.parse()?);
                }
                Ok(0)
            }
            Self::List => {
                let tokens = access.list_tokens(ListTokensRequest {}).await?.into_inner().tokens;
                if context.json {
                    output::json(&tokens.iter().map(json::Token::value).collect())?;
                } else {
                    let rows = tokens.into_iter().map(row).collect();
                    output::listing(
                        "ID ROLE NAME POSTURE USES EXPIRES BY",
                        rows,
                        "no token can be used; `muster token create` makes one",
                    )?;
                }
                Ok(0)
            }
            Self::Revoke { id } => {
                access.revoke_token(RevokeTokenRequest { id: id.clone() }).await?;
                output::either(
                    context.json,
                    &json!({"id": id, "revoked": true}),
                    &format!("revoked token {id}"),
                )
            }
        }
    }
}

fn advise(role: Role, token: &muster_common::fleet::token::Token) {
    let command = if role == Role::Node { "node join" } else { "login" };
    output::say(&format!("use it with: muster {command} TOKEN"));
    if token.is_only_local() {
        output::say(
            "only this machine can reach the hub; for others, run `muster up --listen 0.0.0.0:7411` and make a new token",
        );
    }
}
