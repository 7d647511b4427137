//! `muster audit`

use crate::Context;
use crate::ui::output;
use anyhow::Result;
use jiff::Timestamp;
use muster_common::base::text;
use muster_common::base::wire::{self};
use muster_common::config::settings::values;
use muster_common::fleet::audit::Outcome;
use muster_common::{Error, json};
use muster_proto::v1::{AuditEntry, ListAuditRequest};
use std::io::IsTerminal;

const ON_A_SCREEN: u32 = 50;
const PAGE: u32 = 1000;

/// Show who changed what, newest first (admins only)
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster audit
  muster audit --action secret --since 7days
  muster audit --outcome denied --json")]
pub(crate) struct Args {
    /// Only what this person or node did
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Only this action, as in job.cancel, or this kind, as in job
    #[arg(long)]
    action: Option<String>,
    /// Only this id or name, or any start of it
    #[arg(long)]
    target: Option<String>,
    /// ok, denied, refused, failed or unknown
    #[arg(long, value_parser = |text: &str| wire::word::<Outcome>(text, "outcome"))]
    outcome: Option<Outcome>,
    /// A time ago, as in 12h, a day in UTC, or a time in RFC 3339
    #[arg(long, value_name = "WHEN", value_parser = since)]
    since: Option<Timestamp>,
    /// Only entries older than the one with this id
    #[arg(long, value_name = "ID")]
    before: Option<u64>,
    /// At most this many [default: 50 in a table on a terminal, else all]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<u32>,
}

fn since(when: &str) -> Result<Timestamp, Error> {
    let ago = || Timestamp::now().checked_sub(values::duration(when).ok()?).ok();
    (when.parse().ok()).or_else(|| format!("{when}T00:00:00Z").parse().ok()).or_else(ago).ok_or_else(|| {
        Error::invalid(format!(
            "{} is not a time; write 12h, 2030-01-31 or 2030-01-31T08:00:00Z",
            text::quoted(when)
        ))
    })
}

fn row(entry: AuditEntry) -> Vec<String> {
    let through = entry.api_token.map_or(entry.through.clone(), |token| format!("{} {token}", entry.through));
    vec![
        entry.id.to_string(),
        output::or_dash(json::time(entry.at).map(|at| format!("{at:.0}"))),
        entry.actor,
        through,
        entry.action,
        output::or_dash(Some(entry.target).filter(|target| !target.is_empty())),
        entry.outcome,
        text::shorten(&entry.detail, 80),
    ]
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let on_a_screen = !context.json && std::io::stdout().is_terminal();
        let mut left = self.limit.unwrap_or(if on_a_screen { ON_A_SCREEN } else { u32::MAX });
        let mut request = ListAuditRequest {
            before: self.before,
            limit: None,
            actor: self.actor,
            action: self.action,
            target: self.target,
            outcome: self.outcome.map(|outcome| outcome.to_string()),
            since_at: self.since.map(Timestamp::as_millisecond),
        };
        let mut hub = context.hub().await?.audit();
        let (mut array, mut rows) = (output::JsonArray::default(), Vec::new());
        while left > 0 {
            request.limit = Some(left.min(PAGE));
            let page = hub.list(request.clone()).await?.into_inner();
            left = if page.next.is_some() { left.saturating_sub(PAGE) } else { 0 };
            request.before = page.next;
            for entry in page.entries {
                if context.json {
                    array.push(&json::AuditEntry::value(&entry))?
                } else {
                    rows.push(row(entry))
                }
            }
        }
        if context.json {
            return array.finish().map(|()| 0);
        }
        output::listing("ID TIME WHO THROUGH ACTION TARGET OUTCOME DETAIL", rows, "no entry matches")?;
        if let Some(next) = request.before {
            output::say(&format!("there are older entries; --before {next} shows them"));
        }
        Ok(0)
    }
}
