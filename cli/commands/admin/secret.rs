//! `muster secret`

use crate::Context;
use crate::client::words_if_any;
use crate::ui::terminal::read_hidden;
use crate::ui::{failure, output};
use anyhow::{Context as _, Result, bail, ensure};
use muster_common::base::files::StateFile;
use muster_common::base::home::Home;
use muster_common::base::ids::{Name, SecretName};
use muster_common::base::wire::{self};
use muster_common::client::credentials::Credentials;
use muster_common::job::grant;
use muster_common::job::grant::{NodeSecret, Secret, subscription_refusal};
use muster_common::network::Rule;
use muster_common::{Error, json, require};
use muster_node::{Identity, NodeSecrets};
use muster_proto::v1::{self as proto, ListSecretsRequest, RemoveSecretRequest, SetSecretRequest};
use serde_json::json;

/// A shorter value is likely to occur in ordinary text.
const SHORTEST_DISTINCT_VALUE: usize = 8;

/// Keep keys for jobs. No command shows a value again
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Set(Set),
    /// List the secrets' names, and whom they are for
    #[command(after_help = "Examples:
  muster secret list")]
    List,
    /// Remove a secret. Jobs that are running keep it (admins only, unless --on-node)
    #[command(after_help = "Examples:
  muster secret rm API_KEY
  muster secret rm API_KEY --on-node")]
    Rm {
        name: SecretName,
        /// Remove it from this machine's node
        #[arg(long)]
        on_node: bool,
        /// Whose it is [default: as for `secret set`]
        #[arg(long, value_name = "PERSON", requires = "on_node")]
        user: Option<Name>,
        /// Remove it from this team [default: as for `secret set`]
        #[arg(long, value_name = "NAME", conflicts_with = "on_node")]
        team: Option<Name>,
    },
}

/// Store a secret, for `muster run --secret NAME` (admins only, unless --on-node)
///
/// The value comes on standard input, less one line break at its end. Without --host or --user, a secret that exists
/// keeps the hosts or users that it had.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster secret set API_KEY --host api.example.com --user ci < key.txt
  muster secret set DATABASE_PASSWORD
  muster secret set API_KEY --host api.example.com --on-node")]
pub(crate) struct Set {
    /// Also the name of the variable that a job finds it in
    name: SecretName,
    /// Give jobs a placeholder, and put the value in their request headers for this host alone
    #[arg(long, value_name = "HOST[:PORT]", value_parser = Rule::parse_host)]
    host: Vec<Rule>,
    /// Who may use it, beside the admins. With --on-node, its one owner [default: you, else the node's owner]
    #[arg(long, value_name = "PERSON")]
    user: Vec<Name>,
    /// Keep it for this team's jobs [default: the hub's own or, for the admin of one team, that team's]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["user", "on_node"])]
    team: Option<Name>,
    /// Keep the value as it is, with any spaces, quotes or `NAME=` around it. One last line break is dropped
    #[arg(long)]
    raw: bool,
    /// Keep it on this machine's node, for its owner's jobs. The hub learns only its name
    #[arg(long)]
    on_node: bool,
}

fn users(secret: &proto::Secret) -> String {
    if let Some(team) = &secret.team {
        return format!("the team {team}");
    }
    let admins = secret.node.is_none().then(|| "admins".to_owned());
    admins.into_iter().chain(secret.users.clone()).collect::<Vec<_>>().join(", ")
}

fn row(secret: &proto::Secret) -> Vec<String> {
    let hosts = match (&secret.node, secret.hosts.is_empty()) {
        (Some(_), _) => "(known to its node)".to_owned(),
        (None, true) => "(none named)".to_owned(),
        (None, false) => secret.hosts.join(", "),
    };
    let updated = secret.updated_at.and_then(|at| wire::timestamp(at).ok()).map(output::moment);
    let place = secret.node.as_ref().map_or_else(|| "hub".to_owned(), |node| format!("node {node}"));
    vec![secret.name.clone(), place, hosts, users(secret), output::or_dash(updated)]
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        match self {
            Self::Set(set) => set.run(context).await,
            Self::List => {
                let mut policy = context.hub().await?.policy();
                let secrets = policy.list_secrets(ListSecretsRequest {}).await?.into_inner().secrets;
                if context.json {
                    return output::json(&secrets.iter().map(json::Secret::value).collect()).map(|()| 0);
                }
                let hint = "no secrets yet; `muster secret set NAME` stores one";
                output::listing("NAME ON HOSTS USERS UPDATED", secrets.iter().map(row).collect(), hint)?;
                Ok(0)
            }
            Self::Rm { name, on_node, user, team } => {
                if on_node {
                    OnNode::open(&context.home, name.clone(), user)?.remove().await?;
                } else {
                    let request =
                        RemoveSecretRequest { name: name.to_string(), team: team.map(String::from) };
                    context.hub().await?.policy().remove_secret(request).await?;
                }
                output::either(
                    context.json,
                    &json!({"name": name, "removed": true}),
                    &format!("removed {name}"),
                )
            }
        }
    }
}

impl Set {
    async fn run(self, context: Context) -> Result<u8> {
        let Self { name, host, user, on_node, raw, team } = self;
        let is_for_agents = context.settings.agents.all().any(|agent| agent.key(name.as_str()).is_some());
        let read = |name: &SecretName| {
            let value = read_value(name, raw)?;
            anyhow::Ok(if is_for_agents {
                grant::check_agent_key(name, &value).map(|()| value)?
            } else {
                value
            })
        };
        let (gave_hosts, gave_users) = (!host.is_empty(), !user.is_empty());
        let stored = if on_node {
            require!(user.len() <= 1, "a secret on a node has one owner; give --user once");
            OnNode::open(&context.home, name, user.into_iter().next())?.set(host, read).await?
        } else {
            let mut policy = context.hub_or_first().await?.policy();
            if policy
                .list_secrets(ListSecretsRequest {})
                .await?
                .get_ref()
                .node_only
                .contains(&name.to_string())
            {
                return Err(subscription_refusal(&name).into());
            }
            let value = Secret::new(name.clone(), read(&name)?, &wire::strings(&host))?.value;
            let (hosts, users) = (words_if_any(&host), words_if_any(&user));
            policy
                .set_secret(SetSecretRequest {
                    name: name.into(),
                    value,
                    hosts,
                    users,
                    team: team.map(String::from),
                })
                .await?
                .into_inner()
        };
        for (what, was_given, list) in
            [("hosts", gave_hosts, &stored.hosts), ("users", gave_users || on_node, &stored.users)]
        {
            if !was_given && !list.is_empty() {
                output::say(&format!(
                    "it keeps the {what} that it had ({}); to drop them, remove the secret first",
                    list.join(", ")
                ));
            }
        }
        let place = stored.node.as_ref().map(|node| format!(" on node {node}")).unwrap_or_default();
        let makers = context.settings.agents.maker_hosts(&stored.name);
        let reach = match stored.hosts.is_empty() {
            true if !makers.is_empty() => format!(
                "jobs get a placeholder, and the value goes only to {}",
                wire::strings(makers).join(", ")
            ),
            true => "jobs get it as a variable".to_owned(),
            false => {
                format!("jobs get a placeholder, and the value goes only to {}", stored.hosts.join(", "))
            }
        };
        let line = format!("stored {}{place} for {}; {reach}", stored.name, users(&stored));
        output::either(context.json, &json::Secret::value(&stored), &line)
    }
}

/// One secret of this machine's node.
struct OnNode {
    identity: Identity,
    store: NodeSecrets,
    which: NodeSecret,
}

impl OnNode {
    fn open(home: &Home, name: SecretName, owner: Option<Name>) -> Result<Self> {
        let identity = Identity::load(home)?.with_context(|| {
            format!("{} holds no node; run this on the node's machine, as its user", home.path().display())
        })?;
        // A name at another hub may be somebody else's at this one.
        let login = Credentials::load(&home.login_file())?
            .filter(|login| login.hub.authority_sha256 == identity.credentials.hub.authority_sha256);
        let owner = owner.or(login.map(|login| login.name)).or(identity.owner.clone()).ok_or_else(|| {
            Error::invalid("nobody is logged in here, and the node has no owner; name one with --user")
        })?;
        Ok(Self { identity, store: NodeSecrets::open(home)?, which: NodeSecret { owner, name } })
    }

    async fn set(
        self,
        mut hosts: Vec<Rule>,
        read: impl Fn(&SecretName) -> Result<String>,
    ) -> Result<proto::Secret> {
        if hosts.is_empty() {
            hosts = self.store.get(&self.which)?.map(|old| old.hosts).unwrap_or_default();
        }
        let (name, hosts) = (&self.which.name, wire::strings(hosts));
        let value = read(name)?;
        require!(
            !value.is_empty() || !self.store.list().contains(&self.which),
            "the new value is empty, so {name} is left as it was"
        );
        self.store.set(&self.which, &Secret::new(name.clone(), value, &hosts)?)?;
        let stored = proto::Secret {
            name: name.to_string(),
            hosts,
            users: vec![self.which.owner.to_string()],
            node: Some(self.identity.credentials.name.to_string()),
            updated_at: None,
            team: None,
        };
        self.announce().await;
        Ok(stored)
    }

    async fn remove(self) -> Result<()> {
        let NodeSecret { owner, name } = &self.which;
        if let Some(other) = self.store.list().iter().find(|kept| kept.name == *name)
            && !self.store.list().contains(&self.which)
        {
            bail!("this node keeps {name} for {0}, not for {owner}; add --user {0}", other.owner);
        }
        ensure!(
            self.store.remove(&self.which)?,
            "this node keeps no secret {name}; see `muster secret list`"
        );
        self.announce().await;
        Ok(())
    }

    async fn announce(mut self) {
        let announced = async {
            // The certificate on disk may have expired.
            self.identity.credentials.renew().await?;
            self.store.announce(&self.identity).await
        };
        if let Err(error) = announced.await {
            let why = failure::describe(&error);
            output::say(&format!(
                "the hub will learn of this when the node next connects; it was not told now: {}",
                why.lines().next().unwrap_or_default()
            ));
        }
    }
}

fn read_value(name: &SecretName, raw: bool) -> Result<String> {
    let value = read_hidden(&format!("Value of {name}: "))?;
    let value = if raw { value } else { grant::clean_value(name.as_str(), &value)? };
    if value.is_empty() {
        output::say("warning: the value is empty; it comes on standard input");
    } else if value.chars().count() < SHORTEST_DISTINCT_VALUE {
        output::say(&format!(
            "warning: the value has fewer than {SHORTEST_DISTINCT_VALUE} characters, so ordinary text that \
             happens to match it will be masked in logs, and will hold results back"
        ));
    }
    Ok(value)
}
