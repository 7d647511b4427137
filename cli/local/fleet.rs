//! Starts the hub and the node of this home in the background.

use crate::Context;
use crate::client::Client;
use crate::local::daemons::{self, Started};
use crate::ui::output;
use crate::ui::output::Spinner;
use anyhow::{Context as _, Result, bail, ensure};
use clap::Parser;
use muster_common::base::home::{Daemon, Home};
use muster_common::config::settings::{ExecutorChoice, Settings, values};
use muster_common::fleet::node::{NodeState, protection};
use muster_common::fleet::role::Role;
use muster_common::fleet::token::Token;
use muster_hub::Listening;
use muster_node::Identity;
use muster_proto::v1::{CreateTokenRequest, Node, NodeRequest};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

/// A free port that other machines cannot reach.
const PRIVATE_ADDRESS: &str = "127.0.0.1:0";

/// The flags that `up` and `node serve` share.
#[derive(clap::Args, Default, PartialEq)]
pub(crate) struct NodeFlags {
    /// auto, docker or host. auto takes Docker if an engine answers and an image is configured [default: auto]
    #[arg(long, value_parser = values::executor)]
    executor: Option<ExecutorChoice>,
    /// The image for jobs that name none
    #[arg(long, value_name = "REF", value_parser = values::image)]
    image: Option<String>,
    /// How many jobs run at once [default: one for each CPU]
    #[arg(long, value_name = "N", value_parser = values::slots)]
    slots: Option<u32>,
}

impl NodeFlags {
    pub(crate) fn over(&self, settings: &Settings) -> Settings {
        Settings {
            executor: self.executor.unwrap_or(settings.executor),
            image: self.image.clone().or(settings.image.clone()),
            slots: self.slots.or(settings.slots),
            ..settings.clone()
        }
    }
}

/// The flags of a `muster node serve`.
#[derive(Parser, Default)]
#[command(no_binary_name = true)]
struct ServeFlags {
    #[command(flatten)]
    node: NodeFlags,
    #[arg(long)]
    label: Vec<String>,
    #[arg(long)]
    allow_host: Vec<String>,
    #[arg(long)]
    json: bool,
}

impl ServeFlags {
    /// From the process itself, so it does not matter who started it.
    fn of_running_node(home: &Home) -> Result<Self> {
        let Some(pid) = home.running(Daemon::Node).map(Pid::from_u32) else { return Ok(Self::default()) };
        let (mut system, only_command) =
            (System::new(), ProcessRefreshKind::nothing().with_cmd(UpdateKind::Always));
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, only_command);
        let words = system.process(pid).into_iter().flat_map(|process| process.cmd());
        Self::try_parse_from(words.skip_while(|word| *word != "serve").skip(1)).ok().context(
            "the running node has flags that this Muster does not know; stop it with `muster down` first",
        )
    }

    fn with(self, given: &NodeFlags) -> Self {
        let node = NodeFlags {
            executor: given.executor.or(self.node.executor),
            image: given.image.clone().or(self.node.image),
            slots: given.slots.or(self.node.slots),
        };
        Self { node, ..self }
    }

    /// Settings are not made into flags: the node reads those itself, and a flag would outlive a change to them.
    fn words(&self, settings: &Settings, user: &str) -> Vec<String> {
        let NodeFlags { executor, image, slots } = &self.node;
        let mut words = Vec::from_iter(executor.map(|executor| format!("--executor={executor}")));
        words.extend(image.iter().map(|image| format!("--image={image}")));
        words.extend(slots.map(|slots| format!("--slots={slots}")));
        words.extend(self.label.iter().map(|label| format!("--label={label}")));
        // The user alone is this command's own default, which gives way to the setting.
        if self.allow_host.iter().all(|person| person == user) {
            words.extend(settings.allow_host.is_none().then(|| format!("--allow-host={user}")));
        } else {
            words.extend(self.allow_host.iter().map(|person| format!("--allow-host={person}")));
        }
        words
    }
}

/// The login's hub. If there is no login, it does what `muster up` does first.
pub(crate) async fn unless_configured(context: &Context, image: Option<String>) -> Result<Client> {
    let home = &context.home;
    // Another command may be half way through that, with a hub but no node yet.
    let _turn = if Listening::of(home).is_some() || !home.login_file().exists() {
        Some(daemons::take_turn(home)?)
    } else {
        None
    };
    let is_own = |client: Client| {
        Listening::of(home).is_some_and(|own| own.local.authority_sha256 == client.login.hub.authority_sha256)
    };
    if home.login_file().exists()
        && !(unfinished_mark(home).exists() && Client::connect(home).is_ok_and(is_own))
    {
        return Client::connect(home);
    }
    // Ctrl-C may come between the hub and the node. The next command then does the rest.
    std::fs::write(unfinished_mark(home), "")?;
    output::say(
        "no hub is configured, so this starts a hub and a node here, as `muster up` does; `muster down` stops them",
    );
    let image = image.filter(|image| muster_common::job::spec::dockerfile_in(image).is_none());
    let node =
        NodeFlags { image: image.filter(|_| context.settings.image.is_none()), ..NodeFlags::default() };
    UpFlags { node, ..UpFlags::default() }.start(context).await
}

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
    pub(crate) async fn start(&self, context: &Context) -> Result<Client> {
        let home = &context.home;
        let flags = ServeFlags::of_running_node(home)?.with(&self.node);
        let settings = flags.node.over(&context.settings);
        let keeps_node = self.node == NodeFlags::default()
            && self.listen.is_none()
            && self.console.is_none()
            && home.running(Daemon::Node).is_some();
        let choice = muster_node::choose_executor(&settings).await?;
        if let Some(Identity { credentials, .. }) = Identity::load(home)? {
            ensure!(
                Listening::of(home)
                    .is_some_and(|own| own.local.authority_sha256 == credentials.hub.authority_sha256),
                "{} holds a node of another hub; start that with `muster node serve`, or set another MUSTER_HOME",
                home.path().display()
            );
        }
        let client = self.start_hub(context).await?;
        let identity = enrol_node(home, &client).await?;
        let name = identity.credentials.name.as_str();

        let mut node = get_node(&client, name).await?;
        if !keeps_node || node.state == NodeState::Offline.to_string() {
            output::say(&choice.why);
            node =
                start_node(home, &client, name, &flags.words(&settings, client.login.name.as_str())).await?;
        }
        if node.state == NodeState::Quarantined.to_string() {
            bail!("node {name} is quarantined, and takes no work until this is mended: {}", node.reason());
        }
        let address = client.login.hub.addresses.join(", ");
        output::say(&format!(
            "the hub is at {address}, and node {name} is {}: {}",
            node.state,
            protection(&node)
        ));
        let takes_no_work =
            [NodeState::Draining, NodeState::InUse].iter().any(|state| node.state == state.to_string());
        if let Some(why) = node.reason.as_ref().filter(|_| takes_no_work) {
            output::say(&format!("warning: it takes no new work: {why}"));
        }
        let _ = std::fs::remove_file(unfinished_mark(home));
        Ok(client)
    }

    async fn start_hub(&self, context: &Context) -> Result<Client> {
        let home = &context.home;
        let earlier = Listening::of(home);
        if let (Some(earlier), Ok(client)) = (&earlier, Client::connect(home))
            && home.running(Daemon::Hub) == Some(earlier.pid)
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
        let other_login = Client::connect(home).ok().map(|client| client.login.hub);
        daemons::stop(home, Daemon::Hub).await?;
        let mut hub = Started::spawn(home, Daemon::Hub, &flags)?;
        while Listening::of(home).is_none_or(|listening| listening.pid != hub.pid()) {
            hub.pause().await?;
        }
        let client = Client::connect(home)?;
        if other_login.is_some_and(|other| other.authority_sha256 != client.login.hub.authority_sha256) {
            output::say(&format!(
                "the login to your other hub was moved aside; it is beside {}",
                home.login_file().display()
            ));
        }
        Ok(client)
    }
}

fn unfinished_mark(home: &Home) -> std::path::PathBuf {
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
