//! Commands for what the hub starts by itself.

pub(crate) mod campaign;
pub(crate) mod trigger;

use crate::submit::input;
use crate::ui::output;
use anyhow::Result;
use muster_common::agent::usage::Money;
use muster_common::base::text::{one_line, shorten};
use muster_common::config::job_file::Options;
use muster_common::config::settings::values;
use muster_proto::v1 as proto;
use std::path::Path;

#[derive(clap::Args)]
#[command(next_help_heading = "Caps")]
struct Caps {
    /// At most this many jobs at once [default: 3 for a trigger, 5 for a campaign]
    #[arg(long, value_name = "N")]
    at_once: Option<u32>,
    /// At most this many follow-ups for a pull request [default: 5]
    #[arg(long, value_name = "N")]
    rounds: Option<u32>,
    /// At most this many of those for a failed check alone [default: 2]
    #[arg(long, value_name = "N")]
    ci_rounds: Option<u32>,
    #[command(flatten)]
    budget: Budget,
}

#[derive(clap::Args)]
pub(crate) struct Budget {
    /// What its jobs may cost: a trigger's in any 24 hours, a campaign's in all [at first: 50 and 100]
    #[arg(long, value_name = "DOLLARS", value_parser = values::cost)]
    budget: Option<Money>,
}

impl From<Caps> for proto::Caps {
    fn from(Caps { at_once, rounds, ci_rounds, budget }: Caps) -> Self {
        Self { at_once, rounds, ci_rounds, budget: budget.budget.map(|money| money.0) }
    }
}

fn about(name: &impl ToString, budget: Option<Budget>) -> proto::AutomationRequest {
    proto::AutomationRequest {
        name: name.to_string(),
        budget: budget.and_then(|given| given.budget).map(|money| money.0),
    }
}

/// It is read here too, so that a mistake is found before a hub is asked.
fn job_file(path: &Path) -> Result<(proto::JobFile, Options)> {
    let name = if path == input::STANDARD_INPUT { "<stdin>".to_owned() } else { path.display().to_string() };
    let content = input::bytes_of(path, "the job file")?;
    let options = Options::read(&name, &content)?;
    Ok((proto::JobFile { name, content }, options))
}

fn spent_of(spent: u64, caps: Option<proto::Caps>) -> String {
    format!("{} of {}", Money(spent), Money(caps.unwrap_or_default().budget()))
}

/// For a table's last column.
fn note(text: Option<&String>) -> String {
    output::or_dash(text.map(|text| shorten(&one_line(&text.replace('\n', " ")), 200)))
}
