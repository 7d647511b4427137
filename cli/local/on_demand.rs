//! Connects a command to its hub, and first starts that if it is the one that `muster up` runs here.

use super::daemons;
use super::fleet::{self, UpFlags};
use super::launch::Launch;
use crate::Context;
use crate::client::{Client, is_own_hub};
use crate::ui::output;
use anyhow::{Result, bail};
use muster_common::base::home::{Daemon, Home};
use muster_common::config::settings::Settings;
use muster_hub::Listening;
use muster_node::Identity;
use std::os::unix::fs::MetadataExt;

impl Context {
    /// The hub that this home is logged in to.
    pub(crate) async fn hub(&self) -> Result<Client> {
        self.resume().await?;
        Client::of_login(&self.home)
    }

    /// For a command that sets something up. In a home that has never had a hub or a node, it makes them.
    pub(crate) async fn hub_or_first(&self) -> Result<Client> {
        let is_blank = Listening::of(&self.home).is_none() && !Identity::path(&self.home).exists();
        if is_blank || fleet::unfinished_mark(&self.home).exists() {
            self.hub_for_jobs(None).await
        } else {
            self.hub().await
        }
    }

    /// If there is no login, it does what `muster up` does first, with that image for the node.
    pub(crate) async fn hub_for_jobs(&self, image: Option<String>) -> Result<Client> {
        let home = &self.home;
        // Another command may be half way through that, with a hub but no node yet.
        // The login is looked at first, since a hub writes it last.
        let turn = if !home.login_file().exists() || Listening::of(home).is_some() {
            Some(daemons::take_turn(home)?)
        } else {
            None
        };
        if home.login_file().exists() && !(fleet::unfinished_mark(home).exists() && uses_own_hub(home)) {
            drop(turn);
            return self.hub().await;
        }
        // Ctrl-C may come between the hub and the node. The next command then does the rest.
        std::fs::write(fleet::unfinished_mark(home), "")?;
        output::say(
            "no hub is configured, so this starts a hub and a node here, as `muster up` does; `muster down` stops them",
        );
        let image = image.filter(|image| muster_common::job::spec::dockerfile_in(image).is_none());
        UpFlags::with_image(image.filter(|_| self.settings.image.is_none())).start(self).await
    }

    /// Starts what `muster up` last ran here, if the hub is not running and the login is to that hub.
    pub(crate) async fn resume(&self) -> Result<()> {
        let home = &self.home;
        let listens = Listening::of(home).is_none_or(|hub| hub.is_ready(home));
        // Under sudo the daemons would leave files that their owner cannot open.
        let is_mine =
            || home.path().metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw());
        if listens || Launch::of(home, Daemon::Hub).is_none() || !uses_own_hub(home) || !is_mine() {
            return Ok(());
        }
        let _turn = daemons::take_turn(home)?;
        // Another command may have started or erased it meanwhile.
        if home.running(Daemon::Hub).is_some() || !uses_own_hub(home) {
            return Ok(());
        }
        // Some commands go on past a mistake in the settings, which the hub would not.
        Settings::load(home)?;
        let now = Launch::now(home, &[]);
        let lost = |daemon| Launch::of(home, daemon).filter(|_| home.running(daemon).is_none())?.lost(&now);
        if let Some(names) = lost(Daemon::Hub).or_else(|| lost(Daemon::Node)) {
            bail!(
                "the hub is not running, and was last started with {names}, which this command lacks; \
                 set that again, or run `muster up` to do without it"
            );
        }
        output::say("the hub is not running, so this starts it as it last ran; `muster down` stops it");
        fleet::start_as_before(self).await
    }
}

fn uses_own_hub(home: &Home) -> bool {
    Client::of_login(home).is_ok_and(|client| is_own_hub(home, &client.login))
}
