//! Starts the hub and the node of this home in the background.

use super::daemons::{self, Started};
use super::launch::Launch;
use super::node_flags::{NodeFlags, ServeFlags};
use crate::Context;
use crate::client::{Client, is_own_hub};
use crate::ui::output::Spinner;
use crate::ui::{failure, output};
use anyhow::{Result, bail, ensure};
use muster_common::base::home::{Daemon, Home};
use muster_common::config::settings::values;
use muster_common::fleet::node::{NodeState, protection};
use muster_common::fleet::role::Role;
use muster_common::fleet::token::Token;
use muster_hub::Listening;
use muster_node::Identity;
use muster_proto::v1::{CreateTokenRequest, Node, NodeRequest};

/// A free port that other machines cannot reach.
const PRIVATE_ADDRESS: &str = "127.0.0.1:0";

#[derive(clap::Args, Default)]
pub(crate) struct UpFlags {
    #[command(flatten)]
    node: NodeFlags,
    /// The hub's address [default: as last time, or a free port on 127.0.0.1]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    listen: Option<String>,
    /// The web console's address. Port 0 takes a free port, and keeps it [default: as last time, or 127.0.0.1:0]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    console: Option<String>,
}

impl UpFlags {
    pub(super) fn with_image(image: Option<String>) -> Self {
        Self { node: NodeFlags::with_image(image), ..Self::default() }
    }

    pub(crate) async fn start(&self, context: &Context) -> Result<Client> {
        let home = &context.home;
        let flags = ServeFlags::kept(home)?.with(&self.node);
        let settings = flags.node.over(&context.settings)?;
        let choice = muster_node::choose_executor(&settings).await?;
        ensure!(
            Identity::load(home)?.is_none_or(|node| is_own_hub(home, &node.credentials)),
            "{} holds a node of another hub; start that with `muster node serve`, or set another MUSTER_HOME",
            home.path().display()
        );
        let [hub_is_stale, node_is_stale] =
            [Daemon::Hub, Daemon::Node].map(|daemon| has_old_settings(home, daemon));
        let keeps_node = self.node == NodeFlags::default()
            && self.listen.is_none()
            && self.console.is_none()
            && !node_is_stale
            && home.running(Daemon::Node).is_some();
        let client = self.start_hub(context, hub_is_stale).await?;
        let identity = enrol_node(home, &client).await?;
        let name = identity.credentials.name.as_str();

        let mut node = get_node(&client, name).await?;
        if !keeps_node || node.state == NodeState::Offline.to_string() || lacks_an_agent(context, &node) {
            output::say(&choice.why);
            node =
                start_node(home, &client, name, &flags.words(&settings, client.login.name.as_str())).await?;
        }
        for flag in flags.hiding(&context.settings, &self.node) {
            output::say(&format!(
                "warning: the node keeps {flag} from before, which overrides its setting; `muster down` and `muster up` drop that"
            ));
        }
        report(&client, &node)?;
        let _ = std::fs::remove_file(unfinished_mark(home));
        Ok(client)
    }

    async fn start_hub(&self, context: &Context, is_stale: bool) -> Result<Client> {
        let home = &context.home;
        let earlier = Listening::of(home);
        if let (Some(earlier), Ok(client)) = (&earlier, Client::of_login(home))
            && !is_stale
            && earlier.is_ready(home)
            && self.listen.as_ref().is_none_or(|listen| *listen == earlier.requested)
            && self
                .console
                .as_ref()
                .is_none_or(|console| earlier.console.as_ref().is_some_and(|site| site.requested == *console))
            && (client.login.role, &client.login.hub) == (Role::Admin, &earlier.local)
            && client.status().await.is_ok()
        {
            return Ok(client);
        }
        let default = (earlier.is_none() && context.settings.listen.is_none()).then_some(PRIVATE_ADDRESS);
        let mut flags =
            Vec::from_iter(self.listen.as_deref().or(default).map(|address| format!("--listen={address}")));
        flags.extend(self.console.iter().map(|address| format!("--console={address}")));
        let other_login = Client::of_login(home).ok().map(|client| client.login.hub);
        let client = restart_hub(home, &flags).await?;
        if other_login.is_some_and(|other| other.authority_sha256 != client.login.hub.authority_sha256) {
            output::say(&format!(
                "the login to your other hub was moved aside; it is beside {}",
                home.login_file().display()
            ));
        }
        Ok(client)
    }
}

/// Starts the hub, and the node if `muster up` last ran that too. It enrols none, so a node that has left stays away.
pub(super) async fn start_as_before(context: &Context) -> Result<()> {
    let home = &context.home;
    // The hub keeps its addresses by itself, unless a setting names others. A flag may have overridden that setting.
    let earlier = Listening::of(home).map(|hub| format!("--listen={}", hub.requested));
    let is_unchanged =
        Launch::of(home, Daemon::Hub).is_some_and(|last| last.change(&Launch::now(home, &[])).is_none());
    let client = restart_hub(home, earlier.filter(|_| is_unchanged).as_slice()).await?;
    let start = async {
        let node = Identity::load(home)?.filter(|node| is_own_hub(home, &node.credentials));
        let is_wanted = Launch::of(home, Daemon::Node).is_some() && home.running(Daemon::Node).is_none();
        let Some(node) = node.filter(|_| is_wanted) else { return Ok(()) };
        if get_node(&client, node.credentials.name.as_str()).await?.state == NodeState::Revoked.to_string() {
            return Ok(());
        }
        let flags = ServeFlags::of_last_launch(home)?.words(&context.settings, client.login.name.as_str());
        let name = enrol_node(home, &client).await?.credentials.name;
        report(&client, &start_node(home, &client, name.as_str(), &flags).await?)
    };
    // Most commands need only the hub.
    if let Err(error) = start.await {
        output::say(&format!("warning: {}", failure::describe(&error)));
    }
    Ok(())
}

/// Whether a running daemon is to be restarted for its settings. It says why, or why not.
fn has_old_settings(home: &Home, daemon: Daemon) -> bool {
    if home.running(daemon).is_none() {
        return false;
    }
    let Some(launch) = Launch::of(home, daemon) else {
        let changed_at = |path: std::path::PathBuf| path.metadata().and_then(|file| file.modified()).ok();
        // A daemon empties its lock as it starts.
        if changed_at(home.settings_file()) > changed_at(home.folder(daemon).join("lock")) {
            output::say(&format!(
                "warning: muster.toml has changed, and `muster up` did not start the {daemon}; restart that yourself"
            ));
        }
        return false;
    };
    let now = Launch::now(home, &[]);
    launch
        .change(&now)
        .or((launch.program != now.program).then_some("the program"))
        .inspect(|what| output::say(&format!("restarting the {daemon}, because {what} has changed")))
        .is_some()
}

/// Whether an agent has been installed since the node last looked.
fn lacks_an_agent(Context { home, settings, .. }: &Context, node: &Node) -> bool {
    let mut unknown = settings.agents.all().filter(|agent| !node.host_agents.contains(&agent.name));
    let new = unknown.find(|agent| muster_node::find_agent(&agent.program).is_some());
    new.filter(|_| Launch::of(home, Daemon::Node).is_some())
        .inspect(|agent| output::say(&format!("restarting the node, so that it finds {}", agent.name)))
        .is_some()
}

fn report(client: &Client, node: &Node) -> Result<()> {
    let name = &node.name;
    if node.state == NodeState::Quarantined.to_string() {
        bail!("node {name} is quarantined, and takes no work until this is mended: {}", node.reason());
    }
    let address = client.login.hub.addresses.join(", ");
    output::say(&format!("the hub is at {address}, and node {name} is {}: {}", node.state, protection(node)));
    let takes_no_work =
        [NodeState::Draining, NodeState::InUse].iter().any(|state| node.state == state.to_string());
    if let Some(why) = node.reason.as_ref().filter(|_| takes_no_work) {
        output::say(&format!("warning: it takes no new work: {why}"));
    }
    Ok(())
}

async fn restart_hub(home: &Home, flags: &[String]) -> Result<Client> {
    daemons::stop(home, Daemon::Hub).await?;
    let mut hub = Started::spawn(home, Daemon::Hub, flags)?;
    while Listening::of(home).is_none_or(|listening| listening.pid != Some(hub.pid())) {
        hub.pause().await?;
    }
    Client::of_login(home)
}

pub(super) fn unfinished_mark(home: &Home) -> std::path::PathBuf {
    home.path().join("starting")
}

async fn get_node(client: &Client, name: &str) -> Result<Node> {
    Ok(client.fleet().get_node(NodeRequest { name: name.to_owned() }).await?.into_inner())
}

/// The home's node, enrolled now if it has to be, and pointed at the hub's present address.
async fn enrol_node(home: &Home, client: &Client) -> Result<Identity> {
    let hub = &client.login.hub;
    if let Some(mut identity) = Identity::load(home)?
        && get_node(client, identity.credentials.name.as_str()).await?.state != NodeState::Revoked.to_string()
    {
        if identity.credentials.hub != *hub {
            identity.credentials.hub = hub.clone();
            identity.store(home)?;
        }
        return Ok(identity);
    }
    let request =
        CreateTokenRequest { role: Role::Node.to_string(), ttl_ms: 60_000, uses: 1, ..Default::default() };
    let token: Token = client.access().create_token(request).await?.into_inner().text.parse()?;
    Identity::join(
        home,
        &Token { addresses: hub.addresses.clone(), ..token },
        None,
        Some(client.login.name.clone()),
    )
    .await
}

/// Returns once the new daemon has attested, for better or worse.
async fn start_node(home: &Home, client: &Client, name: &str, flags: &[String]) -> Result<Node> {
    daemons::stop(home, Daemon::Node).await?;
    let last_attested = get_node(client, name).await?.attested_at;
    let (mut daemon, spinner) =
        (Started::spawn(home, Daemon::Node, flags)?, Spinner::new("starting the node"));
    loop {
        daemon.pause().await?.inspect(|what| spinner.set(what));
        let node = get_node(client, name).await?;
        if node.attested_at != last_attested {
            return Ok(node);
        }
    }
}
