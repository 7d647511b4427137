//! `muster node leave`

use crate::Context;
use crate::client::{connect_as, is_revoked, own_credentials};
use crate::local::daemons;
use crate::ui::{failure, output};
use anyhow::{Context as _, Result, ensure};
use muster_common::base::home::{Daemon, Home};
use muster_common::client::credentials::Credentials;
use muster_proto::v1::LeaveRequest;
use serde_json::json;
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(250);
/// A revoked daemon stops its jobs, which have `grace` to end, and then exits by itself.
const EXIT_TIMEOUT: Duration = Duration::from_secs(15);

/// Take this machine's node out of its fleet, once its jobs have ended. It needs no login
///
/// The node's key, secrets, mirrors and caches are deleted. Work that it could not deliver is kept.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster node leave
  sudo -Hu muster muster node leave   For a node that bootstrap.sh installed")]
pub(crate) struct Args {
    /// Stop its jobs, which are then lost, and leave even if the hub cannot be reached
    #[arg(long)]
    force: bool,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let home = &context.home;
        let credentials = own_credentials(home)?;
        let name = &credentials.name;
        let told = async {
            context.resume().await?;
            self.tell_hub(home, &credentials).await
        };
        let hub_knows = match told.await {
            Ok(()) => true,
            Err(error) if is_revoked(&error) => true,
            Err(error) if self.force => {
                output::say(&format!(
                    "warning: the hub was not told, so have an admin run `muster node revoke {name}`: {}",
                    failure::describe(&error)
                ));
                false
            }
            Err(error) => return Err(error).context("the node has not left, as it would with --force"),
        };
        let (told, patience) = (Instant::now(), EXIT_TIMEOUT + context.settings.grace);
        let has_work = || home.running(Daemon::Node).is_some() && muster_node::undelivered_attempts(home) > 0;
        while hub_knows && has_work() && told.elapsed() < patience {
            tokio::time::sleep(POLL).await;
        }
        daemons::stop(home, Daemon::Node).await?;
        let kept = muster_node::forget_fleet(home).await?;
        for folder in &kept {
            output::say(&format!("{} still holds jobs whose work no hub has", folder.display()));
        }
        output::either(
            context.json,
            &json!({"name": name, "kept": kept}),
            &format!("{name} has left the fleet"),
        )
    }

    async fn tell_hub(&self, home: &Home, credentials: &Credentials) -> Result<()> {
        let (mut announced, mut has_said_why) = (Vec::new(), false);
        loop {
            let client = connect_as(credentials).await?;
            let answer = client.fleet().leave(LeaveRequest { force: self.force }).await?.into_inner();
            if answer.has_left {
                return Ok(());
            }
            let jobs = answer.jobs.join(", ");
            ensure!(
                home.running(Daemon::Node).is_some(),
                "its daemon is not running, and has yet to deliver {jobs}; start it with `muster node serve`"
            );
            if announced != answer.jobs {
                output::say(&format!(
                    "the node is drained, and waits for {jobs} to end; if you interrupt this, it stays drained"
                ));
                announced = answer.jobs;
            }
            if answer.is_in_use && !std::mem::replace(&mut has_said_why, true) {
                output::say(
                    "its jobs are paused while this machine is in use; those that can move do so now",
                );
            }
            tokio::time::sleep(4 * POLL).await;
        }
    }
}
