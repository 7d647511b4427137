//! Settles what each agent step gets: its definition, its key and its model servers.

use super::Granting;
use crate::access::secret_rows::SecretRow;
use crate::fleet::scheduler::{AgentNeeds, Program, SecretNeeds};
use muster_common::agent::{Agent, Ask, Endpoint, Key};
use muster_common::base::ids::{Name, SecretName};
use muster_common::base::wire::{self};
use muster_common::fleet::posture::Isolation;
use muster_common::fleet::role::Role;
use muster_common::job::grant::{GrantedAgent, GrantedSecret};
use muster_common::job::spec::{AgentTask, JobSpec};
use muster_common::network::{Rule, Selector};
use muster_common::{Error, Wording, wording};
use std::collections::BTreeSet;

/// One agent step, with what there is for each of its agent's keys.
struct Task<'a> {
    step: usize,
    asked: &'a AgentTask,
    on_host: bool,
    agent: Agent,
    endpoint: Option<Endpoint>,
    /// The preferred one first.
    keys: Vec<Stored>,
}

struct Stored {
    key: Key,
    name: SecretName,
    /// Whether the job names it with `--secret`.
    is_named: bool,
    /// The hub's secret of that name, and who may use it.
    on_hub: Option<(SecretRow, BTreeSet<Name>)>,
    is_on_node: bool,
}

/// The key that a confined step gets.
struct Chosen {
    name: SecretName,
    hosts: Vec<Rule>,
    /// `None` for a key on a node.
    users: Option<BTreeSet<Name>>,
    /// Whether an admin stored it for these hosts.
    is_bound: bool,
}

struct AgentGrant {
    granted: GrantedAgent,
    key: Option<Chosen>,
    warnings: Vec<String>,
}

fn overlap(some: &[Rule], others: &[Rule]) -> bool {
    some.iter().any(|one| others.iter().any(|other| one.reaches_all_of(other) || other.reaches_all_of(one)))
}

impl Task<'_> {
    /// The server that takes the place of the agent's own hosts when it has this key.
    fn endpoint_with(&self, key: Option<&Key>) -> Option<Endpoint> {
        let usual =
            self.agent.default_endpoint.as_ref().filter(|_| key.is_some_and(|key| !key.is_subscription));
        self.endpoint.clone().or_else(|| usual?.parse().ok())
    }

    fn granted(&self, key: Option<SecretName>) -> GrantedAgent {
        let definition = self.agent.clone();
        GrantedAgent { step: self.step, definition, key, key_hosts: Vec::new(), rules: Vec::new() }
    }

    /// Nodes cannot look into a job's own image or tree beforehand.
    fn program(&self) -> Option<Program> {
        let Agent { name, program, .. } = &self.agent;
        let is_the_jobs =
            program.starts_with("/job/") || (program.contains('/') && !program.starts_with('/'));
        (!is_the_jobs).then(|| Program { agent: name.clone(), name: program.clone(), on_host: self.on_host })
    }

    fn missing_key(&self, passed_over: &[Wording]) -> Error {
        let first_line = wording!("{} has no key that this job can use", self.agent.name);
        let mut refusal =
            Error::refused(passed_over.iter().take(4).fold(first_line, |text, why| text.join("\n  ", why)));
        let first =
            |is_subscription| self.agent.keys.iter().find(|key| key.is_subscription == is_subscription);
        if let Some(key) = first(false) {
            refusal = refusal.hint_below(format!("An admin can store one: muster secret set {}", key.name));
        }
        if let Some(key) = first(true) {
            let step = "To use a subscription, run this on a node";
            refusal =
                refusal.hint_below(Wording::command(step, "secret set", format!("{} --on-node", key.name)));
        }
        refusal
    }
}

impl Granting<'_> {
    pub(super) async fn add_agents(&mut self, spec: &JobSpec) -> Result<AgentNeeds, Error> {
        let mut tasks = Vec::new();
        for (step, asked) in spec.agents() {
            tasks.push(self.task(spec, step, asked).await?);
        }
        let plan_all = |is_confined: bool| -> Result<Vec<AgentGrant>, Error> {
            tasks.iter().map(|task| self.plan(spec, task, is_confined && !task.on_host)).collect()
        };
        let needs_sandbox = self.needs.need_proxy
            || !spec.allow.is_empty()
            || spec.needs_container()
            || spec.millicpus.or(spec.memory_bytes).is_some();
        let mut needs =
            AgentNeeds { programs: tasks.iter().filter_map(Task::program).collect(), ..Default::default() };
        let plans = match spec.isolation {
            Isolation::Any if !needs_sandbox => match (plan_all(true), plan_all(false)) {
                (Ok(plans), unconfined) => {
                    needs.isolation = unconfined.is_err().then_some(Isolation::Sandbox);
                    Ok(plans)
                }
                (Err(why), Ok(plans)) => {
                    needs.isolation = Some(Isolation::Host);
                    self.grant.warnings.push(format!("warning: the job cannot run in a sandbox: {why}"));
                    Ok(plans)
                }
                (Err(why), Err(_)) => Err(why),
            },
            isolation => plan_all(isolation != Isolation::Host),
        };
        for AgentGrant { granted, key, warnings } in
            plans.map_err(|refusal| refusal.with_kind(muster_common::Kind::Refused))?
        {
            key.into_iter().for_each(|key| self.add_key(key, &mut needs.keys));
            self.grant.warnings.extend(warnings);
            self.grant.agents.push(granted);
        }
        Ok(needs)
    }

    async fn task<'a>(
        &mut self,
        spec: &JobSpec,
        step: usize,
        asked: &'a AgentTask,
    ) -> Result<Task<'a>, Error> {
        let (submitter, person) = (self.submitter, &self.caller.name);
        let agent = submitter.settings.agents.get(&asked.name)?;
        let on_nodes = submitter.fleet.apply(|fleet, _| fleet.node_secrets()).await?;
        let mut keys = Vec::new();
        for key in agent.keys.iter().filter(|key| !spec.env.contains_key(&key.name)) {
            let name: SecretName = key.name.parse()?;
            let on_hub = match self.find_secret(&name, false).await? {
                Some(row) => {
                    Some(submitter.secrets.users_for(&row, self.caller).await.map(|users| (row, users))?)
                }
                None => None,
            };
            let is_on_node = on_nodes.iter().any(|(node, secret)| {
                (&secret.owner, &secret.name) == (person, &name)
                    && spec.node.as_ref().is_none_or(|named| named == node)
            });
            keys.push(Stored {
                key: key.clone(),
                is_named: spec.secrets.contains(&name),
                name,
                on_hub,
                is_on_node,
            });
        }
        keys.sort_by_key(|stored| !stored.is_named);
        let endpoint = wire::parse_optional(asked.endpoint.clone())?;
        Ok(Task { step, asked, on_host: spec.steps[step].on_host, agent, endpoint, keys })
    }

    fn plan(&self, spec: &JobSpec, task: &Task<'_>, is_confined: bool) -> Result<AgentGrant, Error> {
        let AgentTask { prompt, model, endpoint, .. } = task.asked;
        let ask = Ask {
            prompt,
            model: model.as_deref(),
            endpoint: endpoint.as_deref(),
            is_confined,
            ..Ask::default()
        };
        task.agent.invocation(&ask)?;
        let plan = if is_confined { self.plan_confined(task)? } else { self.plan_unconfined(task) };
        super::limits::check(
            &self.submitter.settings,
            self.belonging.has_budget,
            spec,
            task.asked,
            &plan.granted,
            is_confined,
        )?;
        Ok(plan)
    }

    /// It uses the login of the node's user, unless the job has one of its keys as a plain variable anyway.
    fn plan_unconfined(&self, task: &Task<'_>) -> AgentGrant {
        let is_variable = |stored: &&Stored| {
            let is_unbound = stored.on_hub.as_ref().is_none_or(|(row, _)| row.hosts.is_empty());
            (task.endpoint.is_none()
                || (stored.is_named
                    && self.submitter.settings.agents.maker_hosts(stored.name.as_str()).is_empty()))
                && self
                    .granted(&stored.name)
                    .is_some_and(|secret| !secret.setup_only && (secret.on_node || is_unbound))
        };
        let key = task.keys.iter().find(is_variable).map(|stored| stored.name.clone());
        AgentGrant { granted: task.granted(key), key: None, warnings: Vec::new() }
    }

    fn plan_confined(&self, task: &Task<'_>) -> Result<AgentGrant, Error> {
        let (mut key, mut passed_over, name) = (None, Vec::new(), &task.agent.name);
        for stored in &task.keys {
            match self.choose(task, stored) {
                Ok(chosen) => {
                    key = Some(chosen);
                    break;
                }
                Err(why) => passed_over.extend(why),
            }
        }
        if key.is_none() && task.endpoint.is_none() && !task.agent.keys.is_empty() {
            return Err(task.missing_key(&passed_over));
        }
        let mut granted = task.granted(key.as_ref().map(|key| key.name.clone()));
        let definition = key.as_ref().and_then(|key| task.agent.key(key.name.as_str()));
        granted.key_hosts = key.iter().flat_map(|key| key.hosts.clone()).collect();
        granted.rules = task
            .agent
            .egress(definition.map(|key| key.name.as_str()), task.endpoint_with(definition).as_ref());
        granted.rules.extend(granted.key_hosts.clone());
        granted.rules.sort();
        granted.rules.dedup();
        for rule in &granted.rules {
            // Only an endpoint is the submitter's word; all other hosts are the operator's.
            let by_admin = task.endpoint.is_none()
                || self.caller.role == Role::Admin
                || key.as_ref().is_some_and(|key| key.is_bound)
                || self.policy.groups.values().flatten().any(|member| member.covers(rule));
            let picked = self.policy.pick(&Selector::Rule(rule.clone()), by_admin);
            picked
                .map_err(|why| Error::refused(format!("{name} could not reach its model server: {why}")))?;
        }
        let keyless = passed_over.iter().filter(|_| key.is_none());
        let warnings =
            keyless.map(|why| format!("warning: {name} runs without a key: {}", why.with_flags())).collect();
        Ok(AgentGrant { granted, key, warnings })
    }

    /// The error says why a key that exists is passed over.
    fn choose(&self, task: &Task<'_>, stored: &Stored) -> Result<Chosen, Option<Wording>> {
        let (name, person) = (&stored.name, &self.caller.name);
        let hosts = match task.endpoint_with(Some(&stored.key)) {
            Some(endpoint) => vec![endpoint.rule().clone()],
            None => task.agent.hosts_of(&stored.key).to_vec(),
        };
        let listed = wire::strings(&hosts).join(", ");
        let unbound = |users: Option<&BTreeSet<Name>>| {
            if hosts.is_empty() {
                let agent = &task.agent.name;
                return Err(wording!(
                    "{name} has nowhere to go; set hosts under [agents.{agent}] in the hub's muster.toml"
                ));
            }
            // A mistyped or untrusted endpoint must not be handed a provider's key.
            // The hub does not know the hosts of a key on a node. The node sends it to no other.
            let is_up_to_the_node = users.is_none() && stored.is_named;
            if task.endpoint.is_some()
                && !is_up_to_the_node
                && !overlap(&self.submitter.settings.agents.maker_hosts(name.as_str()), &hosts)
            {
                let place = if users.is_none() {
                    format!(" --on-node, and add --secret {name}")
                } else {
                    String::new()
                };
                return Err(Wording::new(
                    format!("{name} is not for {listed}; to send it there, store it for that host"),
                    format!(
                        "{name} is not for {listed}; to send it there, store it with: muster secret set {name} --host {listed}{place}"
                    ),
                ));
            }
            Ok(Chosen { name: name.clone(), hosts: hosts.clone(), users: users.cloned(), is_bound: false })
        };
        let from_hub = stored.on_hub.as_ref().map(|(row, users)| {
            if self.submitter.settings.agents.is_subscription_key(name.as_str()) {
                Err(wording!("{name} is a subscription's login, which counts only on a node"))
            } else if !users.contains(person) {
                Err(super::not_for(person, row))
            } else if row.hosts.is_empty() {
                unbound(Some(users))
            } else if hosts.is_empty() || overlap(&row.hosts, &hosts) {
                let hosts = if hosts.is_empty() { &row.hosts } else { &hosts }.clone();
                Ok(Chosen { name: name.clone(), hosts, users: Some(users.clone()), is_bound: true })
            } else {
                Err(wording!(
                    "{name} is stored for {}, and not for {listed}",
                    wire::strings(&row.hosts).join(", ")
                ))
            }
        });
        // A job has one secret of a name, so one that it was granted already settles where that comes from.
        let granted_on_node = self.granted(name).map(|secret| secret.on_node);
        let from_hub = from_hub.filter(|_| granted_on_node != Some(true));
        let from_node = (stored.is_on_node && granted_on_node != Some(false)).then(|| unbound(None));
        match (from_hub, from_node) {
            (Some(Ok(chosen)), _) | (_, Some(Ok(chosen))) => Ok(chosen),
            (from_hub, from_node) => Err(from_hub.or(from_node).and_then(Result::err)),
        }
    }

    fn add_key(&mut self, Chosen { name, users, .. }: Chosen, needs: &mut SecretNeeds) {
        if self.granted(&name).is_some() {
            return;
        }
        let on_node = users.is_none();
        match users {
            Some(users) => needs.trust_only(users),
            None => drop(needs.on_node.insert(name.clone())),
        }
        let maker_hosts = self.submitter.settings.agents.maker_hosts(name.as_str());
        self.grant.secrets.push(GrantedSecret {
            name,
            on_node,
            setup_only: false,
            agent_only: true,
            maker_hosts,
        });
    }
}
