//! `muster events`

use crate::Context;
use crate::ui::output;
use anyhow::Result;
use muster_common::base::backoff::Backoff;
use muster_common::base::wire;
use muster_common::json;
use muster_common::json::events::{self, Topic};
use muster_proto::v1::{Event, ReadEventsRequest};
use std::io::IsTerminal;
use tonic::{Code, Status};

const ON_A_SCREEN: u64 = 100;

/// Show what has happened to jobs, nodes and containers, oldest first
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster events --follow
  muster events --follow --json --last 0           One object on each line, from now on
  muster events --topic jobs.status --after 1200   Go on where an earlier run ended")]
pub(crate) struct Args {
    /// Wait for more, also across a restart of the hub
    #[arg(short, long)]
    follow: bool,
    /// Start after the event with this id
    #[arg(long, value_name = "ID")]
    after: Option<u64>,
    /// Start this many events, of any topic, before the present [default: 100 on a terminal, else all]
    #[arg(short = 'n', long, value_name = "N", conflicts_with = "after")]
    last: Option<u64>,
    /// Only this topic: jobs.status, nodes.status, containers.status, publications.status, pull_requests.status,
    /// triggers.status, campaigns.status or teams.status
    #[arg(long, value_parser = |text: &str| wire::word::<Topic>(text, "topic"))]
    topic: Vec<Topic>,
}

fn line(event: &Event) -> String {
    let at = json::time(event.at).map(|at| format!("{at:.0}"));
    let what = event.status.as_ref().map(events::sentence);
    format!("{:<6} {}  {}", event.id, output::or_dash(at), output::or_dash(what))
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let is_cut = self.after.is_none() && !context.json && std::io::stdout().is_terminal();
        let mut request = ReadEventsRequest {
            after: self.after,
            last: self.last.or(is_cut.then_some(ON_A_SCREEN)),
            topics: wire::strings(&self.topic),
            follow: self.follow,
        };
        let mut hub = context.hub().await?.events();
        let (mut array, mut backoff) = (output::JsonArray::default(), Backoff::default());
        let (mut has_begun, mut is_empty) = (false, true);
        loop {
            let read = async {
                let mut pages = hub.read(request.clone()).await?.into_inner();
                while let Some(page) = pages.message().await? {
                    for event in &page.events {
                        match (context.json, self.follow) {
                            (true, true) => output::json_line(&events::Event::value(event)),
                            (true, false) => array.push(&events::Event::value(event)),
                            (false, _) => output::line(&line(event)),
                        }?;
                    }
                    (request.after, request.last) = (Some(page.cursor), None);
                    (has_begun, is_empty, backoff) =
                        (true, is_empty && page.events.is_empty(), Backoff::default());
                }
                anyhow::Ok(())
            };
            let Err(error) = read.await else { break };
            let is_passing =
                |status: &Status| !matches!(status.code(), Code::OutOfRange | Code::Unauthenticated);
            if !self.follow || !has_begun || !error.downcast_ref().is_some_and(is_passing) {
                return Err(error);
            } else if backoff.is_fresh() {
                output::say("the hub does not answer; trying again");
            }
            backoff.pause().await;
        }
        if context.json {
            array.finish()?;
        } else if is_empty {
            output::say("there are no such events; --follow waits for them");
        }
        Ok(0)
    }
}
