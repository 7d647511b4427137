//! Settles what a job gets, from what it asks for, its repository's defaults and the ceiling.

mod agents;
mod limits;
pub(crate) mod service;

pub(crate) use limits::DefaultLimits;

use crate::Hub;
use crate::access::people::Principal;
use crate::access::policy::SecretRow;
use crate::fleet::scheduler::{AgentNeeds, SecretNeeds};
use muster_common::base::ids::{Name, SecretName};
use muster_common::base::wire;
use muster_common::fleet::posture::Isolation;
use muster_common::fleet::role::Role;
use muster_common::job::grant::{Grant, GrantedSecret};
use muster_common::job::spec::{JobSpec, StepKind};
use muster_common::network::{Rule, Selector};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::collections::BTreeSet;
use tonic::Status;

pub(crate) struct EgressPolicy {
    pub groups: BTreeMap<Name, Vec<Rule>>,
    pub ceiling: Option<Vec<Selector>>,
}

/// What every job of a repository gets. This is a stored format: add fields, with defaults.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Defaults {
    #[serde(default)]
    pub allow_build: bool,
    pub allow: Vec<Selector>,
    pub setup_allow: Vec<Selector>,
    pub secrets: Vec<SecretName>,
    pub setup_secrets: Vec<SecretName>,
    pub publishing: crate::publishing::Rules,
}

impl EgressPolicy {
    pub(crate) fn expand(&self, selector: &Selector) -> Result<Vec<Rule>, String> {
        match selector {
            Selector::Rule(rule) => Ok(vec![rule.clone()]),
            Selector::Group(name) => self
                .groups
                .get(name)
                .cloned()
                .ok_or_else(|| format!("there is no host group @{name}; `muster policy show` lists them")),
        }
    }

    fn ceiling_rules(&self) -> Option<Vec<Rule>> {
        Some(self.ceiling.as_ref()?.iter().flat_map(|part| self.expand(part)).flatten().collect())
    }

    /// The selector's rules, if all are within the ceiling. With no ceiling, only an admin can open the way to a
    /// private address, such as a node's own loopback.
    pub(crate) fn pick(&self, selector: &Selector, by_admin: bool) -> Result<Vec<Rule>, String> {
        let rules = self.expand(selector)?;
        let by_admin = by_admin || matches!(selector, Selector::Group(_));
        let ceiling = self.ceiling_rules();
        for rule in &rules {
            match &ceiling {
                Some(ceiling) if !ceiling.iter().any(|upper| upper.covers(rule)) => {
                    return Err(format!(
                        "the rule `{rule}` is outside the ceiling; `muster policy show` shows that, and an admin can raise it"
                    ));
                }
                None if rule.names_private_address() && !by_admin => {
                    return Err(format!(
                        "the rule `{rule}` names a private address; an admin must put it in a host group or the ceiling"
                    ));
                }
                _ => {}
            }
        }
        Ok(rules)
    }

    pub(crate) fn pick_all(&self, selectors: &[Selector], by_admin: bool) -> Result<Vec<Rule>, Status> {
        let picked: Result<Vec<_>, _> =
            selectors.iter().map(|selector| self.pick(selector, by_admin)).collect();
        Ok(picked.map_err(Status::failed_precondition)?.concat())
    }
}

struct Granting<'a> {
    hub: &'a Hub,
    submitter: &'a Principal,
    is_unconfined: bool,
    policy: EgressPolicy,
    grant: Grant,
    needs: SecretNeeds,
    /// The keys of those of the job's agents that talk to their makers.
    agent_keys: BTreeSet<String>,
}

/// What the job itself asks for, it gets or is refused. A default that it cannot have is left out, with a warning.
pub(crate) async fn grant(
    hub: &Hub,
    submitter: &Principal,
    spec: &JobSpec,
    defaults: Defaults,
) -> Result<(Grant, SecretNeeds, AgentNeeds), Status> {
    let has_agent = spec.has(StepKind::Agent);
    let holds = spec.hold_ms.is_some();
    if holds && submitter.role != Role::Admin {
        return Err(Status::permission_denied("only an admin's job may hold a connection to ask about it"));
    }
    if !has_agent
        && !holds
        && spec.allow.is_empty()
        && spec.secrets.is_empty()
        && defaults == Defaults::default()
    {
        return Ok(Default::default());
    }
    let (policy, is_unconfined) = (hub.store.egress_policy().await?, spec.isolation == Isolation::Host);
    let grant = Grant {
        rules: policy.pick_all(&spec.allow, submitter.role == Role::Admin)?,
        ceiling: policy.ceiling_rules().filter(|_| holds),
        ..Grant::default()
    };
    let agents = spec
        .tasks()
        .filter(|(_, task)| task.endpoint.is_none())
        .flat_map(|(_, task)| hub.settings.agents.get(&task.name));
    let agent_keys = agents.flat_map(|agent| agent.keys).map(|key| key.name).collect();
    let mut granting =
        Granting { hub, submitter, is_unconfined, policy, grant, needs: SecretNeeds::default(), agent_keys };
    let mut phases = vec![(false, defaults.allow, defaults.secrets)];
    if spec.steps.iter().any(|step| step.kind == StepKind::Setup) {
        phases.push((true, defaults.setup_allow, defaults.setup_secrets));
    }
    for (setup_only, selectors, _) in phases.iter().filter(|_| !is_unconfined) {
        for selector in selectors {
            match granting.policy.pick(selector, true) {
                Ok(rules) => granting.rules(*setup_only).extend(rules),
                Err(why) => granting.warn(&why),
            }
        }
    }
    for name in &spec.secrets {
        granting.add_secret(name, false).await?.map_err(Status::failed_precondition)?;
    }
    for (setup_only, _, names) in &phases {
        for name in names.iter().filter(|name| !spec.env.contains_key(name.as_str())) {
            if let Err(why) = granting.add_secret(name, *setup_only).await? {
                granting.warn(&why);
            }
        }
    }
    for setup_only in [false, true] {
        granting.rules(setup_only).sort();
        granting.rules(setup_only).dedup();
    }
    let agent_needs = granting.add_agents(spec).await?;
    Ok((granting.grant, granting.needs, agent_needs))
}

/// The flags replace the list of users, so the command repeats those who are on it.
fn not_for(person: &Name, SecretRow { name, users, .. }: &SecretRow) -> String {
    format!(
        "{person} may not use the secret {name}; an admin can allow it: muster secret set {name} --user {}",
        wire::strings(users.iter().chain([person])).join(" --user ")
    )
}

impl Granting<'_> {
    fn rules(&mut self, setup_only: bool) -> &mut Vec<Rule> {
        if setup_only { &mut self.grant.setup_rules } else { &mut self.grant.rules }
    }

    fn granted(&self, name: &SecretName) -> Option<&GrantedSecret> {
        self.grant.secrets.iter().find(|granted| granted.name == *name)
    }

    fn warn(&mut self, why: &str) {
        self.grant.warnings.push(format!("warning: one of the repository's defaults is left out: {why}"));
    }

    /// The inner error says why the job cannot have it.
    async fn add_secret(
        &mut self,
        name: &SecretName,
        setup_only: bool,
    ) -> Result<Result<(), String>, Status> {
        if self.granted(name).is_some() {
            return Ok(Ok(()));
        }
        let (person, maker_hosts) =
            (&self.submitter.name, self.hub.settings.agents.maker_hosts(name.as_str()));
        let granted = |on_node| GrantedSecret {
            name: name.clone(),
            on_node,
            setup_only,
            agent_only: false,
            maker_hosts: maker_hosts.clone(),
        };
        // Without a sandbox, an agent's key goes to that agent's own step and to no other.
        let needs_proxy = !maker_hosts.is_empty() && !self.agent_keys.contains(name.as_str());
        if needs_proxy && self.is_unconfined {
            return Ok(Err(format!(
                "the secret {name} is an agent's key, and only a sandbox can keep it from a command or an endpoint; leave out --isolation host, or store the value under another name"
            )));
        }
        let row = self.hub.store.secret(name).await?;
        let users = match &row {
            Some(row) => self.hub.secrets.users_for(row, self.submitter).await?,
            None => Default::default(),
        };
        let Some(row) = row.as_ref().filter(|_| users.contains(person)) else {
            let kept = self.hub.fleet.apply(|fleet, _| fleet.node_secrets()).await?;
            if kept.iter().any(|(_, secret)| secret.owner == *person && secret.name == *name) {
                self.needs.on_node.insert(name.clone());
                self.needs.need_proxy |= needs_proxy;
                self.grant.secrets.push(granted(true));
                return Ok(Ok(()));
            }
            return Ok(Err(match row {
                Some(row) => not_for(person, &row),
                None if self.hub.settings.agents.is_subscription_key(name.as_str()) => {
                    format!(
                        "no node keeps {name} for {person}; run this on one: muster secret set {name} --on-node"
                    )
                }
                None => format!("there is no secret {name}; an admin can store it: muster secret set {name}"),
            }));
        };
        if self.is_unconfined && !row.hosts.is_empty() {
            return Ok(Err(format!(
                "the secret {name} is bound to a host, and only a sandbox can keep it from a job; leave out --isolation host"
            )));
        }
        // Its hosts come with it, unless a rule of the job's says more exactly what to allow there.
        let mut hosts = Vec::new();
        for host in if row.hosts.is_empty() && needs_proxy { &maker_hosts } else { &row.hosts } {
            let rules = self.grant.rules.iter().chain(self.grant.setup_rules.iter().filter(|_| setup_only));
            if !rules.into_iter().any(|rule| rule.reaches_all_of(host) || host.reaches_all_of(rule)) {
                match self.policy.pick(&Selector::Rule(host.clone()), true) {
                    Ok(rules) => hosts.extend(rules),
                    Err(why) => {
                        return Ok(Err(format!(
                            "the secret {name} is for a host that the job cannot reach: {why}"
                        )));
                    }
                }
            }
        }
        self.rules(setup_only).extend(hosts);
        self.needs.need_proxy |= needs_proxy || !row.hosts.is_empty();
        self.needs.trust_only(users);
        self.grant.secrets.push(granted(false));
        Ok(Ok(()))
    }
}
