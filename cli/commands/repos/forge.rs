//! `muster forge`

use super::{add_forge, bare, github_app, kind_by_name, send_forge};
use crate::Context;
use crate::ui::output;
use crate::ui::terminal::read_hidden;
use anyhow::Result;
use muster_common::Error;
use muster_common::base::ids::Name;
use muster_common::base::wire::{self};
use muster_common::job::publish::ForgeKind;
use muster_proto::v1::{AddForgeRequest, Forge, ListForgesRequest, RemoveForgeRequest};
use serde_json::{Value, json};

/// Give the hub a token for GitHub, GitLab, Gitea or Forgejo, to publish with (admins only)
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Check a token with its forge, and store it in place of any earlier one. No command shows it again
    ///
    /// The token comes on standard input. GitHub's needs the scope `repo`, GitLab's `api`, and Gitea's and Forgejo's
    /// `write:repository`, `write:issue` and `read:user`. The hub uses it only for repositories that an admin has added.
    #[command(after_help = "Examples:
  muster forge add github.com < token.txt
  muster forge add github.com --app --owner example
  muster forge add github.com --app-id 1234 < private-key.pem
  muster forge add https://git.example.com --kind gitea")]
    Add {
        /// Where its web pages are
        url: String,
        /// github, gitlab, gitea or forgejo [default: what it was, or what the host's name says]
        #[arg(long, value_parser = |text: &str| wire::word::<ForgeKind>(text, "kind of forge"))]
        kind: Option<ForgeKind>,
        /// Make a GitHub App in your browser, and use it in place of a token
        #[arg(long, conflicts_with_all = ["kind", "app_id"])]
        app: bool,
        /// The organisation that is to own the App [default: your account]
        #[arg(long, value_name = "NAME", requires = "app")]
        owner: Option<Name>,
        /// Use this GitHub App, whose private key comes on standard input
        #[arg(long, value_name = "N", conflicts_with = "kind")]
        app_id: Option<u64>,
    },
    /// List the forges, and whose tokens the hub has
    #[command(after_help = "Examples:
  muster forge list")]
    List,
    /// Remove a forge's token. Branches and pull requests stay
    #[command(after_help = "Examples:
  muster forge rm https://git.example.com")]
    Rm { url: String },
}

fn to_json(forge: &Forge) -> Value {
    json!({
        "url": forge.url,
        "kind": forge.kind,
        "account": forge.account,
        "app_id": forge.app_id,
        "added_by": forge.added_by,
        "added_at": wire::timestamp(forge.added_at).ok(),
    })
}

fn row(forge: Forge) -> Vec<String> {
    let added = output::or_dash(wire::timestamp(forge.added_at).ok().map(output::moment));
    vec![forge.url, forge.kind, forge.account, format!("{added} by {}", forge.added_by)]
}

fn guess_kind(url: &str, known: &[Forge]) -> Result<String, Error> {
    let as_before = known.iter().find(|forge| bare(&forge.url) == bare(url)).map(|forge| forge.kind.clone());
    let by_name = || kind_by_name(url).map(|kind| kind.to_string());
    let unknown = || Error::invalid("say which forge this is, with --kind github, gitlab, gitea or forgejo");
    as_before.or_else(by_name).ok_or_else(unknown)
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client =
            if let Self::Add { .. } = self { context.hub_or_first().await? } else { context.hub().await? };
        let mut hub = client.publishing();
        // For `add` too, so that nobody types a token only to learn that they are no admin.
        let forges = hub.list_forges(ListForgesRequest {}).await?.into_inner().forges;
        match self {
            Self::Add { url, app: true, owner, .. } => {
                let (forge, page) = github_app::make(&client, url, owner).await?;
                let text = format!(
                    "the hub publishes as {}; install it on your repositories at {page}",
                    forge.account
                );
                output::either(context.json, &to_json(&forge), &text)
            }
            Self::Add { url, app_id: app_id @ Some(_), .. } => {
                let is_piped = !std::io::IsTerminal::is_terminal(&std::io::stdin());
                muster_common::require!(
                    is_piped,
                    "give the App's private key on standard input, as in `< private-key.pem`"
                );
                let (kind, token) = (ForgeKind::Github.to_string(), read_hidden("")?);
                let forge =
                    send_forge(&client, AddForgeRequest { url, kind, token, app_id, app_code: None }).await?;
                let text = format!(
                    "the hub publishes as {}; install it on your repositories, if it is not yet",
                    forge.account
                );
                output::either(context.json, &to_json(&forge), &text)
            }
            Self::Add { url, kind, .. } => {
                let kind = kind.map_or_else(|| guess_kind(&url, &forges), |kind| Ok(kind.to_string()))?;
                let forge = add_forge(&client, url, kind, &read_hidden("Token: ")?).await?;
                let text = format!(
                    "the hub publishes to {} as {}, for the repositories from `muster repo add`",
                    forge.url, forge.account
                );
                output::either(context.json, &to_json(&forge), &text)
            }
            Self::List if context.json => output::json(&forges.iter().map(to_json).collect()).map(|()| 0),
            Self::List => {
                let hint = "no forges yet; `muster forge add URL` adds one";
                output::listing("URL KIND ACCOUNT ADDED", forges.into_iter().map(row).collect(), hint)
                    .map(|()| 0)
            }
            Self::Rm { url } => {
                hub.remove_forge(RemoveForgeRequest { url: url.clone() }).await?;
                output::either(context.json, &json!({"url": url, "removed": true}), &format!("removed {url}"))
            }
        }
    }
}
