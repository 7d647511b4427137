//! Where each agent is installed, and what it still needs before the caller can give it a job.

use crate::client::Client;
use crate::ui::output;
use anyhow::{Result, ensure};
use muster_common::base::ids::Name;
use muster_common::fleet::node::{NodeState, has};
use muster_common::fleet::posture::{AllowHost, Capability};
use muster_common::fleet::role::Role;
use muster_common::job::step::Place;
use muster_common::network::Rule;
use muster_proto::v1::{Agent, AgentKey, ListSecretsRequest, Node, Secret};
use serde::Serialize;

const NODES_IN_A_CELL: usize = 3;

#[derive(Serialize)]
pub(crate) struct Readiness {
    pub name: String,
    program: String,
    pub ready: bool,
    nodes: Vec<Installation>,
    /// The secret that the caller's jobs would get.
    key: Option<String>,
    /// Each is a sentence with its next step.
    pub needs: Vec<String>,
    /// Whether no sandbox has it, so that its jobs must ask for `--isolation host`.
    pub only_unconfined: bool,
    /// The secret that it lacks, if storing one would mend that and replace none.
    #[serde(skip)]
    pub key_to_store: Option<String>,
    #[serde(skip)]
    pub subscription: Option<String>,
}

#[derive(Serialize)]
struct Installation {
    name: String,
    state: String,
    runs_in: Place,
}

/// What the hub says, and to whom.
struct Facts {
    person: Name,
    is_admin: bool,
    nodes: Vec<Node>,
    secrets: Vec<Secret>,
}

/// Those that are ready come first, and then those that are installed.
pub(crate) async fn survey(client: &Client) -> Result<Vec<Readiness>> {
    let status = client.status().await?;
    ensure!(
        !status.agents.is_empty(),
        "the hub is too old to list its agents; upgrade it, or see `muster nodes`"
    );
    let facts = Facts {
        person: client.login.name.clone(),
        is_admin: status.caller_role == Role::Admin.to_string(),
        nodes: client.all_nodes().await?,
        secrets: client.policy().list_secrets(ListSecretsRequest {}).await?.into_inner().secrets,
    };
    let mut agents: Vec<_> = status.agents.iter().map(|agent| facts.judge(agent)).collect();
    agents.sort_by_key(|agent| {
        (!agent.ready, !agent.is_installed(), agent.only_unconfined, agent.name.clone())
    });
    Ok(agents)
}

impl Facts {
    /// The most confined way in which the caller can run it on that node.
    fn place(&self, agent: &Agent, node: &Node) -> Option<Place> {
        // A program with a path may be in the job's own tree, where no node can look beforehand.
        let is_the_jobs = agent.program.starts_with("/job/")
            || (agent.program.contains('/') && !agent.program.starts_with('/'));
        let is_in = |found: &[String]| is_the_jobs || found.contains(&agent.name);
        if has(node, Capability::Sandbox) && is_in(&node.agents) {
            return Some(if has(node, Capability::Container) {
                Place::Container
            } else {
                Place::HostSandbox
            });
        }
        let may = AllowHost::try_from(node.allow_host.clone())
            .is_ok_and(|list| list.allows(&self.person, self.is_admin));
        (may && agent.runs_unconfined && is_in(&node.host_agents)).then_some(Place::Unconfined)
    }

    /// Why that secret cannot be the agent's key, if it cannot.
    fn fault(&self, key: &AgentKey, secret: &Secret, nodes: &[Installation]) -> Option<String> {
        let (name, is_listed) = (&key.name, secret.users.iter().any(|user| user == self.person.as_str()));
        if let Some(node) = &secret.node {
            let has_agent = nodes.iter().any(|it| it.name == *node && it.runs_in != Place::Unconfined);
            return (!has_agent).then(|| format!("{name} is on {node}, whose sandbox lacks the agent"));
        }
        let rules =
            |hosts: &[String]| Vec::from_iter(hosts.iter().filter_map(|host| Rule::parse_host(host).ok()));
        let meets =
            |own: &Rule| rules(&key.hosts).iter().any(|it| it.reaches_all_of(own) || own.reaches_all_of(it));
        if key.subscription {
            Some(format!("{name} counts only on a node"))
        } else if !self.is_admin && !is_listed && secret.team.is_none() {
            Some(format!("{name} is not for you; an admin can store it again with --user {}", self.person))
        } else if secret.hosts.is_empty() || key.hosts.is_empty() || rules(&secret.hosts).iter().any(meets) {
            None
        } else {
            Some(format!(
                "{name} is stored for {}, and not for {}",
                secret.hosts.join(", "),
                key.hosts.join(", ")
            ))
        }
    }

    fn judge(&self, agent: &Agent) -> Readiness {
        let installation = |node: &Node| {
            Some(Installation {
                name: node.name.clone(),
                state: node.state.clone(),
                runs_in: self.place(agent, node)?,
            })
        };
        let nodes: Vec<_> = self.nodes.iter().filter_map(installation).collect();
        let only_unconfined = !nodes.is_empty() && nodes.iter().all(|node| node.runs_in == Place::Unconfined);
        let mut needs = Vec::new();
        if nodes.is_empty() {
            needs.push(format!(
                "install `{}` on a node, and run `muster up` or restart the node",
                agent.program
            ));
        } else if !nodes.iter().any(|node| {
            node.state == NodeState::Ready.to_string()
                && (only_unconfined || node.runs_in != Place::Unconfined)
        }) {
            needs.push("no node that has it is ready; `muster nodes` says why".to_owned());
        }

        // What other people keep on a node is nothing to the caller.
        let is_in_sight = |secret: &&Secret| secret.node.is_none() || secret.users == [self.person.as_str()];
        let stored = agent.keys.iter().flat_map(|key| {
            let named = self.secrets.iter().filter(is_in_sight).filter(|secret| secret.name == key.name);
            named.map(|secret| (&key.name, self.fault(key, secret, &nodes)))
        });
        let stored: Vec<_> = stored.collect();
        let key = stored.iter().find(|(_, fault)| fault.is_none()).map(|(name, _)| name.to_string());
        let first = |subscription| {
            agent.keys.iter().find(|key| key.subscription == subscription).map(|key| key.name.clone())
        };
        // An unconfined agent uses the login of its node's user.
        let lacks_key = key.is_none() && !agent.keys.is_empty() && !only_unconfined;
        let key_to_store = first(false).filter(|_| lacks_key && stored.is_empty());
        if lacks_key {
            let who = if self.is_admin { "" } else { "have an admin " };
            let store =
                key_to_store.iter().map(|name| format!("{who}store a key with `muster secret set {name}`"));
            let on_node =
                first(true).map(|name| format!("store a login with `muster secret set {name} --on-node`"));
            let faults = stored.iter().filter_map(|(_, fault)| fault.clone());
            needs.extend(store.chain(faults).chain(on_node).next());
        }
        let (name, program) = (agent.name.clone(), agent.program.clone());
        Readiness {
            name,
            program,
            ready: needs.is_empty(),
            nodes,
            key,
            needs,
            only_unconfined,
            key_to_store,
            subscription: first(true),
        }
    }
}

impl Readiness {
    pub(crate) fn is_installed(&self) -> bool {
        !self.nodes.is_empty()
    }

    /// The start of the command that gives it a task.
    pub(crate) fn command(&self) -> String {
        let isolation = if self.only_unconfined { " --isolation host" } else { "" };
        format!("muster run --agent {}{isolation}", self.name)
    }

    pub(crate) fn row(&self) -> Vec<String> {
        let place = |Installation { name, state, runs_in }: &Installation| {
            let state =
                if *state == NodeState::Ready.to_string() { String::new() } else { format!(", {state}") };
            format!("{name} ({}{state})", runs_in.to_string().replace('_', " "))
        };
        let mut places: Vec<_> = self.nodes.iter().take(NODES_IN_A_CELL).map(place).collect();
        places.extend(
            (self.nodes.len() > places.len())
                .then(|| format!("and {} more", self.nodes.len() - places.len())),
        );
        let needs = match &self.needs[..] {
            [] if self.only_unconfined => {
                "nothing, but it runs only unconfined, with --isolation host".to_owned()
            }
            [] => "nothing".to_owned(),
            needs => needs.join("; "),
        };
        vec![self.name.clone(), output::list_or(&places, "-"), output::or_dash(self.key.as_ref()), needs]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Vec<String> {
        text.split_whitespace().map(str::to_owned).collect()
    }

    #[test]
    fn an_agent_is_ready_once_a_node_has_it_and_the_caller_has_a_key_that_fits() {
        let key = |name: &str, subscription| AgentKey {
            name: name.into(),
            subscription,
            hosts: words("api.example.com"),
        };
        let keys = vec![key("KEY", false), key("LOGIN", true)];
        let agent = Agent { name: "a".into(), program: "a-cli".into(), keys, runs_unconfined: true };
        let node = |state: &str, capabilities, allow_host| Node {
            name: "n".into(),
            state: state.into(),
            capabilities: words(capabilities),
            allow_host: words(allow_host),
            agents: words("a"),
            host_agents: words("a"),
            ..Node::default()
        };
        let secret = |name: &str, users, hosts, node: Option<&str>| {
            let node = node.map(str::to_owned);
            Some(Secret {
                team: None,
                name: name.into(),
                users: words(users),
                hosts: words(hosts),
                node,
                updated_at: None,
            })
        };
        let (sandbox, mine) = (|| node("ready", "sandbox", ""), || secret("KEY", "me", "", None));
        for (node, secret, expected) in [
            (sandbox(), mine(), "a|n (host sandbox)|KEY|nothing"),
            (
                node("ready", "sandbox container", ""),
                secret("LOGIN", "me", "", Some("n")),
                "n (container)|LOGIN|nothing",
            ),
            (sandbox(), None, "|-|have an admin store a key with `muster secret set KEY`"),
            (sandbox(), secret("LOGIN", "other", "", Some("n")), "|-|have an admin store a key"),
            (sandbox(), secret("LOGIN", "me", "", Some("m")), "|-|LOGIN is on m, whose sandbox lacks"),
            (sandbox(), secret("KEY", "other", "", None), "|-|KEY is not for you"),
            (
                sandbox(),
                secret("KEY", "me", "else.example.com", None),
                "|-|KEY is stored for else.example.com",
            ),
            (
                node("offline", "sandbox", ""),
                mine(),
                "n (host sandbox, offline)|KEY|no node that has it is ready",
            ),
            (node("ready", "", "me"), None, "n (unconfined)|-|nothing, but it runs only unconfined"),
            (node("ready", "", "@admins"), mine(), "a|-|KEY|install `a-cli`"),
        ] {
            let (person, secrets) = (Name::from_hint("me"), Vec::from_iter(secret));
            let judged = Facts { person, is_admin: false, nodes: vec![node], secrets }.judge(&agent);
            let row = judged.row().join("|");
            assert!(row.contains(expected) && judged.ready == expected.contains("|nothing"), "{row}");
        }
    }
}
