//! `muster usage`

use crate::Context;
use crate::ui::output;
use anyhow::Result;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use muster_common::Error;
use muster_common::agent::usage::{Dimension, Money, Tokens, Usage};
use muster_common::base::text::quoted;
use muster_common::base::wire::{self};
use muster_common::config::settings::values;
use muster_proto::v1::{GetUsageRequest, UsageReport, UsageSum};

/// Sum the tokens that agents have used, and what they cost
///
/// Days are in UTC. A `+` follows a figure that leaves out something which was not counted or has no price.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster usage
  muster usage --by person,agent --since 7d
  muster usage --by repository --since 2026-12-01 --json")]
pub(crate) struct Args {
    /// What gets a row of its own: day, person, agent, repository or team
    #[arg(
        long,
        value_name = "WHAT",
        value_delimiter = ',',
        default_value = "day,person,agent,repository",
        value_parser = |text: &str| wire::word::<Dimension>(text, "way to sum usage")
    )]
    by: Vec<Dimension>,
    /// The first day: a date, or how long ago it was
    #[arg(long, value_name = "DAY", default_value = "30d", value_parser = day)]
    since: Date,
}

fn day(text: &str) -> Result<Date, Error> {
    let ago = || Timestamp::now().checked_sub(values::duration(text).ok()?).ok();
    let day = text.parse().ok().or_else(|| Some(ago()?.to_zoned(TimeZone::UTC).date()));
    day.ok_or_else(|| {
        Error::invalid(format!("{} is not a day; write 2026-12-01, or 7d for a week ago", quoted(text)))
    })
}

impl Args {
    pub(crate) async fn run(mut self, context: Context) -> Result<u8> {
        self.by.sort();
        self.by.dedup();
        let request = GetUsageRequest { by: wire::strings(&self.by), since: Some(self.since.to_string()) };
        let report = context.hub().await?.jobs().get_usage(request.clone()).await?.into_inner();
        if context.json {
            return output::json(&muster_common::json::Usage::value(&request, &report)).map(|()| 0);
        }
        let names = |sum| self.by.iter().map(|by| label(&report, sum, *by)).collect::<Vec<_>>();
        let mut rows: Vec<_> = report.sums.iter().map(|sum| [names(sum), figures(sum)].concat()).collect();
        if let Some(total) = report.total.as_ref().filter(|_| rows.len() > 1) {
            let mut names = vec!["total".to_owned()];
            names.resize(self.by.len(), String::new());
            rows.push([names, figures(total)].concat());
        }
        let heading = format!("{} JOBS INPUT OUTPUT COST", wire::strings(&self.by).join(" ").to_uppercase());
        output::listing(&heading, rows, &format!("no agent has run since {}", self.since))?;
        if let Some(budget) = report.daily_budget {
            output::say(&format!(
                "{} of today's budget of {} is spent",
                Money(report.spent_today),
                Money(budget)
            ));
        }
        Ok(0)
    }
}

/// A repository goes by its URL, or else by its name.
fn label(report: &UsageReport, sum: &UsageSum, dimension: Dimension) -> String {
    let name = dimension.of(sum);
    let id = name.filter(|_| dimension == Dimension::Repository);
    let url = id.and_then(|id| report.origins.get(id)?.strip_prefix("url:"));
    output::or_dash(url.or(id.and_then(|id| report.names.get(id)).or(name).map(String::as_str)))
}

fn counted(sum: &UsageSum) -> Usage {
    sum.usage.clone().unwrap_or_default().into()
}

fn figures(sum: &UsageSum) -> Vec<String> {
    let figure = |value: Option<String>, is_partial: bool| {
        value.map_or_else(|| "unknown".to_owned(), |value| value + if is_partial { "+" } else { "" })
    };
    let usage = counted(sum);
    let tokens =
        |of: fn(Tokens) -> u64| figure(usage.tokens().map(|all| of(all).to_string()), usage.is_partial());
    vec![
        sum.jobs.to_string(),
        tokens(|all| all.all_input()),
        tokens(|all| all.output),
        figure(sum.cost.map(|cost| Money(cost).to_string()), sum.cost_is_partial),
    ]
}
