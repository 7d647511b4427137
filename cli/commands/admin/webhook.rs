//! `muster webhook`

use crate::Context;
use crate::ui::output;
use anyhow::{Context as _, Result};
use jiff::Timestamp;
use muster_common::base::ids::Name;
use muster_common::base::wire;
use muster_common::json;
use muster_common::json::events::{Topic, WebhookFormat};
use muster_proto::v1::{AddWebhookRequest, Digest, ListWebhooksRequest, Webhook, WebhookRequest};

/// Have the hub post events to a chat or a program
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Add a webhook, and print the secret that its messages are signed with. It cannot be shown again
    #[command(after_help = "Examples:
  muster webhook add ci https://example.com/hooks/muster --topic jobs.status
  muster webhook add chat - --format slack --state failed --state quarantined < url.txt
  muster webhook add morning - --format slack --personal --digest '0 8 * * MON-FRI' < url.txt")]
    Add {
        name: Name,
        /// Or - to read it from standard input, which keeps it out of the shell's history
        url: String,
        /// json, or slack for an incoming webhook of Slack's
        #[arg(long, default_value = "json", value_parser = |text: &str| wire::word::<WebhookFormat>(text, "format"))]
        format: WebhookFormat,
        /// Only this topic: one of those that `muster events --help` lists
        #[arg(long, value_parser = |text: &str| wire::word::<Topic>(text, "topic"))]
        topic: Vec<Topic>,
        /// Only events with this state [default for slack with no --topic: succeeded, failed, timed_out, lost,
        /// quarantined, offline, and also questions and paused triggers]
        #[arg(long)]
        state: Vec<String>,
        /// Only for your own jobs, triggers and campaigns. Any other webhook is for admins to add
        #[arg(long)]
        personal: bool,
        /// For slack: send all that has gathered as one message, at the times of this cron expression
        #[arg(long, value_name = "CRON")]
        digest: Option<String>,
        /// That of the digest, as in Europe/Berlin [default: this machine's]
        #[arg(long, value_name = "ZONE", requires = "digest")]
        time_zone: Option<String>,
        /// Only the events of this team
        #[arg(long, value_name = "NAME")]
        team: Option<Name>,
    },
    /// List the webhooks, and how their deliveries fare
    #[command(after_help = "Examples:
  muster webhook list")]
    List,
    /// Send a test message, and say whether the receiver took it
    #[command(after_help = "Examples:
  muster webhook test chat")]
    Test { name: String },
    /// Remove a webhook. What it has not been sent yet is dropped
    #[command(after_help = "Examples:
  muster webhook rm chat")]
    Rm { name: String },
}

fn row(webhook: Webhook) -> Vec<String> {
    let retry_at = webhook.retry_at.and_then(json::time);
    let retry = retry_at.map(|at| format!("; next try in {}", output::span(Timestamp::now(), at)));
    vec![
        webhook.name,
        webhook.origin,
        webhook.format,
        output::list_or(&[webhook.topics, webhook.states].concat(), "all"),
        webhook.delivered.to_string(),
        webhook.dropped.to_string(),
        webhook.last_error.into_iter().chain(retry).collect(),
    ]
}

fn given_or_read(url: String) -> Result<String> {
    if url != "-" {
        return Ok(url);
    }
    Ok(crate::ui::terminal::read_hidden("URL: ")
        .context("cannot read the URL from standard input")?
        .trim()
        .to_owned())
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let mut hub = context.hub().await?.webhooks();
        let (webhook, line) = match self {
            Self::Add { name, url, format, topic, state, personal, digest, time_zone, team } => {
                let zone = || time_zone.map_or_else(crate::commands::own_time_zone, Ok);
                let request = AddWebhookRequest {
                    personal,
                    digest: digest
                        .map(|cron| zone().map(|time_zone| Digest { cron, time_zone }))
                        .transpose()?,
                    name: name.to_string(),
                    url: given_or_read(url)?,
                    format: format.to_string(),
                    topics: wire::strings(topic),
                    states: state,
                    team: team.map(String::from),
                };
                let added = hub.add(request).await?.into_inner();
                let mut json = json::Webhook::value(&wire::required(added.webhook, "webhook")?);
                json["secret"] = added.secret.as_str().into();
                output::either(context.json, &json, &added.secret)?;
                if !context.json {
                    output::say(&format!(
                        "{name} signs with this secret; `muster webhook test {name}` tries it"
                    ));
                }
                return Ok(0);
            }
            Self::List => {
                let webhooks = hub.list(ListWebhooksRequest {}).await?.into_inner().webhooks;
                if context.json {
                    return output::json(&webhooks.iter().map(json::Webhook::value).collect()).map(|()| 0);
                }
                let (rows, hint) = (
                    webhooks.into_iter().map(row).collect(),
                    "there is no webhook; `muster webhook add` makes one",
                );
                return output::listing("NAME TO FORMAT EVENTS DELIVERED DROPPED ERROR", rows, hint)
                    .map(|()| 0);
            }
            Self::Test { name } => (
                hub.test(WebhookRequest { name: name.clone() }).await?,
                format!("{name} took the test message"),
            ),
            Self::Rm { name } => {
                (hub.remove(WebhookRequest { name: name.clone() }).await?, format!("removed webhook {name}"))
            }
        };
        output::either(context.json, &json::Webhook::value(webhook.get_ref()), &line)
    }
}
