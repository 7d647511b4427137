//! `muster egress`

use crate::Context;
use crate::client::Client;
use crate::commands::JobArg;
use crate::ui::output;
use anyhow::Result;
use muster_common::base::wire;
use muster_common::job::JobState;
use muster_common::network::{Contact, Selector};
use muster_proto::v1::{AllowEgressRequest, JobRequest};
use serde_json::json;

/// See what a job reaches on the network, or let it reach more
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    List(List),
    Allow(Allow),
}

/// Show a job's rules, and what it has reached and been denied
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster egress list 7f3k
  muster egress list 7f3k --json | jq -r '.[] | select(.verdict == \"denied\") | .host'")]
pub(crate) struct List {
    #[command(flatten)]
    job: JobArg,
}

/// Add rules to a job that is queued or running, within the ceiling
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster egress allow 7f3k api.example.com
  muster egress allow 7f3k 'GET example.com/docs/*' @packages")]
pub(crate) struct Allow {
    #[command(flatten)]
    job: JobArg,
    /// As for `muster run --allow`
    #[arg(required = true, value_name = "RULE|@GROUP")]
    rules: Vec<Selector>,
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        match self {
            Self::List(list) => list.run(&context, &client).await,
            Self::Allow(allow) => allow.run(&context, &client).await,
        }
    }
}

fn row(Contact { verdict, host, port, method, path, reason, count }: Contact) -> Vec<String> {
    let method = method.map(|method| format!("{method} ")).unwrap_or_default();
    let target = format!("{method}{host}:{port}{}", path.unwrap_or_default());
    vec![verdict.to_string(), target, count.to_string(), output::or_dash(reason)]
}

impl List {
    async fn run(self, context: &Context, client: &Client) -> Result<u8> {
        let egress = client
            .jobs()
            .get_egress(JobRequest { id: self.job.name.id_to_read(client).await? })
            .await?
            .into_inner();
        let contacts: Vec<Contact> = wire::convert_all(egress.contacts)?;
        if context.json {
            return output::json(&serde_json::to_value(contacts)?).map(|()| 0);
        }
        output::fields([
            ("rules", Some(output::list_or(&egress.rules, "none"))),
            ("agent rules", Some(output::list_or(&egress.agent_rules, ""))),
            ("setup rules", Some(output::list_or(&egress.setup_rules, ""))),
        ])?;
        if !contacts.is_empty() {
            output::line("")?;
        }
        let rows = contacts.into_iter().map(row).collect();
        output::listing("VERDICT TARGET COUNT REASON", rows, "the job has not tried to reach anything")?;
        Ok(0)
    }
}

impl Allow {
    async fn run(self, context: &Context, client: &Client) -> Result<u8> {
        let (id, allow) = (self.job.name.id(client).await?, wire::strings(self.rules));
        let request = AllowEgressRequest { id: id.clone(), allow: allow.clone(), decline: Vec::new() };
        let egress = client.jobs().allow_egress(request).await?.into_inner();
        let job = client.job(&id).await?;
        let when = match (egress.in_effect, job.state) {
            (true, _) => "in effect now",
            (false, JobState::Queued) => "not in effect yet: it will be when the job starts",
            (false, state) if state.has_ended() => "not in effect: the job ended first",
            (false, _) => "not in effect yet: it will be when the job's node hears of it",
        };
        output::either(
            context.json,
            &json!({"id": job.id, "rules": egress.rules, "in_effect": egress.in_effect}),
            &format!("allowed {} for job {}; {when}", output::list_or(&allow, ""), job.id),
        )
    }
}
