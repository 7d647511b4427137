//! `muster inbox`, `muster dismiss` and `muster reject`

use crate::Context;
use crate::checkout::jobs::JobName;
use crate::commands::JobArg;
use crate::ui::output;
use anyhow::Result;
use muster_common::base::text::shorten;
use muster_common::json;
use muster_proto::v1::{InboxEntry, InboxRequest, ListInboxRequest};

/// List what needs a person, the most urgent first, each with the command that deals with it
///
/// That is questions, approvals, failures, warnings, results and pull requests to review, jobs that no node can take,
/// paused triggers and, for admins, nodes in trouble.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster inbox
  muster inbox --json | jq -r '.[] | select(.kind == \"question\") | .next'")]
pub(crate) struct List {
    /// Also what you may see of teams that you are not in
    #[arg(long)]
    all: bool,
}

fn print(entry: &InboxEntry) -> Result<()> {
    let place = entry.repository_name.as_ref().map(|name| format!("  {name}")).unwrap_or_default();
    // The id says what it is, unless that is a job's.
    let title = if entry.job.as_ref() == Some(&entry.id) {
        format!("  {}", shorten(&entry.title, 70))
    } else {
        String::new()
    };
    output::line(&format!("{}  {}{place}{title}", entry.id, entry.kind.replace('_', " ")))?;
    [&entry.message].into_iter().chain(&entry.url).try_for_each(|text| output::line(&format!("  {text}")))?;
    output::line(&format!("  next: {}", entry.next))
}

impl List {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let listed =
            context.hub().await?.inbox().list(ListInboxRequest { all: self.all }).await?.into_inner();
        if context.json {
            output::json(&listed.entries.iter().map(json::InboxEntry::value).collect())?;
        } else {
            listed.entries.iter().try_for_each(|entry| print(entry).and_then(|()| output::line("")))?;
            output::say(match listed.entries[..] {
                [] => "nothing needs you",
                _ => "`muster dismiss ID` takes an entry out, and `muster reject ID` turns a result down",
            });
        }
        if listed.has_more {
            output::say(&format!(
                "there are more than these {}, which come as you deal with them",
                listed.entries.len()
            ));
        }
        Ok(0)
    }
}

/// Take entries out of the inbox, for your team too. Nothing else changes
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster dismiss 7f3k 9xq2
  muster dismiss node:laptop")]
pub(crate) struct Dismiss {
    /// Ids from `muster inbox`. For a job, any unique start of its id will do, or `last`
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

impl Dismiss {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let (client, mut ids, mut done) = (context.hub().await?, Vec::new(), Vec::new());
        // All are looked up first, so that a mistyped one leaves the others as they were.
        for typed in self.ids {
            let is_a_job = !typed.contains(':') || typed.contains("://");
            ids.push(if is_a_job {
                client.job(&JobName::from(typed).id(&client).await?).await?.id.into()
            } else {
                typed
            });
        }
        for id in ids {
            let dismissed = client.inbox().dismiss(InboxRequest { id }).await?.into_inner();
            if !context.json {
                output::say(&format!("dismissed {}", dismissed.id));
            }
            done.push(json::Settled::value(&dismissed));
        }
        if context.json { output::json(&done.into()).map(|()| 0) } else { Ok(0) }
    }
}

/// Turn a task's result down: it is not published, and its pull request is closed
///
/// This covers the job's follow-ups and its other variants. The results stay, and can still be pulled.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster reject 7f3k")]
pub(crate) struct Reject {
    #[command(flatten)]
    job: JobArg,
}

impl Reject {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let rejected =
            client.inbox().reject(InboxRequest { id: self.job.name.id(&client).await? }).await?.into_inner();
        let line = rejected
            .closed
            .iter()
            .fold(format!("rejected job {}", rejected.id), |line, url| format!("{line}, and closed {url}"));
        output::either(context.json, &json::Settled::value(&rejected), &line)
    }
}
