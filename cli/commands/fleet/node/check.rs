//! `muster node check`

use crate::Context;
use crate::client::{Client, connect_as, is_revoked, own_credentials};
use crate::ui::failure;
use crate::ui::output::{self, Spinner};
use anyhow::{Result, bail};
use muster_common::base::home::{Daemon, Home};
use muster_common::base::wire;
use muster_common::client::credentials::Credentials;
use muster_common::config::settings::values;
use muster_common::fleet::node::{NodeState, protection};
use muster_common::job::{Job, JobState, self_check};
use muster_proto::v1::{CheckSelfRequest, Node, NodeRequest};
use serde_json::json;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(100);
const EXIT_TOOL_IS_MISSING: u8 = 1;
const EXIT_NO_SHELL: i32 = 127;

/// Have the hub run a job on this machine's node, which looks for programs as any job there would
///
/// It needs no login, and runs even if the node is full or drained. Exits with 1 if a program is missing.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster node check
  muster node check gh codex")]
pub(crate) struct Args {
    #[arg(value_name = "PROGRAM", value_parser = self_check::tool)]
    tools: Vec<String>,
    /// How long to wait for the node to connect and attest
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = values::duration)]
    wait: Duration,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let credentials = own_credentials(&context.home)?;
        context.resume().await?;
        let (client, node) = self.await_verdict(&context.home, &credentials).await?;
        let name = &node.name;
        if node.state == NodeState::Quarantined.to_string() {
            bail!("node {name} is quarantined, and takes no work until this is mended: {}", node.reason());
        }
        let checked =
            client.fleet().check_self(CheckSelfRequest { tools: self.tools.clone() }).await?.into_inner();
        let job: Job = wire::required(checked.job, "job")?.try_into()?;
        let paths: BTreeMap<_, _> =
            self.tools.iter().map(|tool| (tool, self_check::path_of(tool, &checked.output))).collect();
        let missing: Vec<_> =
            paths.iter().filter_map(|(tool, path)| path.is_none().then_some(tool)).collect();
        match job.exit_code {
            _ if job.state == JobState::Succeeded => {}
            Some(1) if !missing.is_empty() => {}
            Some(EXIT_NO_SHELL) => {
                bail!("job {} found no `sh`, which the check needs; put one in the image", job.id)
            }
            _ => bail!(
                "job {} is {}: {}",
                job.id,
                job.state,
                job.reason.as_deref().unwrap_or("its log says why")
            ),
        }

        if context.json {
            output::json(
                &json!({"node": muster_common::json::Node::value(&node), "job": job.id, "programs": paths}),
            )?;
        } else {
            output::line(&format!("node {name} is {}: {}", node.state, protection(&node)))?;
            node.reason.iter().try_for_each(|reason| output::line(&format!("because: {reason}")))?;
            let found = paths
                .iter()
                .map(|(tool, path)| format!(", found {}", path.map_or(format!("no {tool}"), str::to_owned)));
            output::line(&format!("job {} ran there{}", job.id, found.collect::<String>()))?;
        }
        if let Some(version) = &node.hub_version {
            output::say(&format!("warning: this node runs Muster {}, and its hub {version}", node.version()));
        }
        if missing.is_empty() {
            return Ok(0);
        }
        output::say(&format!(
            "jobs on {name} lack {}; `muster doctor` shows what they see",
            wire::strings(missing).join(", ")
        ));
        Ok(EXIT_TOOL_IS_MISSING)
    }

    /// Returns once the node has attested, for better or worse.
    async fn await_verdict(&self, home: &Home, credentials: &Credentials) -> Result<(Client, Node)> {
        let (began, name) = (Instant::now(), &credentials.name);
        let _spinner = Spinner::new("waiting for the node to attest");
        loop {
            let why = match look(credentials).await {
                Err(error) if is_revoked(&error) => return Err(error),
                Err(error) => failure::describe(&error),
                Ok(_) if home.running(Daemon::Node).is_none() => {
                    "its daemon is not running; start its service, or `muster node serve`".to_owned()
                }
                Ok((_, node)) if node.state == NodeState::Offline.to_string() => {
                    format!(
                        "{}; its log may say why",
                        node.reason.as_deref().unwrap_or("it is not connected")
                    )
                }
                Ok(attested) => return Ok(attested),
            };
            if began.elapsed() >= self.wait {
                bail!("node {name} is not ready: {why}");
            }
            tokio::time::sleep(POLL + began.elapsed() / 20).await;
        }
    }
}

async fn look(credentials: &Credentials) -> Result<(Client, Node)> {
    let client = connect_as(credentials).await?;
    let node = client.fleet().get_node(NodeRequest { name: credentials.name.to_string() }).await?;
    Ok((client, node.into_inner()))
}
