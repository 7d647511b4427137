//! Settles what a job gets, from what it asks for, its repository's defaults and the ceiling.

mod agents;
mod context;
mod limits;

use super::team::Belonging;
use crate::access::people::Principal;
use crate::access::policy::EgressPolicy;
use crate::access::secret_rows::SecretRow;
use crate::fleet::scheduler::{AgentNeeds, SecretNeeds};
use crate::jobs::Submitter;
use crate::repos::Defaults;
use muster_common::base::ids::{Name, SecretName};
use muster_common::base::wire;
use muster_common::fleet::posture::Isolation;
use muster_common::fleet::role::Role;
use muster_common::job::grant::{Grant, GrantedSecret};
use muster_common::job::spec::{JobSpec, StepKind};
use muster_common::network::{Rule, Selector};
use muster_common::{Error, Wording, wording};
use std::collections::BTreeSet;

struct Granting<'a> {
    submitter: &'a Submitter,
    caller: &'a Principal,
    belonging: &'a Belonging,
    /// The names that have been found among the team's own secrets.
    team_secrets: BTreeSet<SecretName>,
    is_unconfined: bool,
    policy: EgressPolicy,
    grant: Grant,
    needs: SecretNeeds,
    /// The keys of those of the job's agents that talk to their makers.
    agent_keys: BTreeSet<String>,
}

/// What the job itself asks for, it gets or is refused. A default that it cannot have is left out, with a warning.
/// The names at the end are those that mean a secret of the job's team.
pub(crate) async fn grant(
    submitter: &Submitter,
    caller: &Principal,
    spec: &JobSpec,
    belonging: &Belonging,
    defaults: Defaults,
) -> Result<(Grant, SecretNeeds, AgentNeeds, BTreeSet<SecretName>), Error> {
    let has_agent = spec.has(StepKind::Agent);
    let asks = spec.ask_timeout_ms.is_some();
    if asks && caller.role != Role::Admin {
        return Err(Error::denied("only an admin's job may hold a connection to ask about it"));
    }
    if !has_agent
        && !asks
        && spec.allow.is_empty()
        && spec.secrets.is_empty()
        && defaults == Defaults::default()
    {
        return Ok(Default::default());
    }
    let (policy, is_unconfined) = (submitter.policy.current().await?, spec.isolation == Isolation::Host);
    let grant = Grant {
        rules: policy.pick_all(&spec.allow, caller.role == Role::Admin)?,
        ceiling: policy.ceiling_rules().filter(|_| asks),
        ..Grant::default()
    };
    let agents = spec
        .agents()
        .filter(|(_, task)| task.endpoint.is_none())
        .flat_map(|(_, task)| submitter.settings.agents.get(&task.name));
    let agent_keys = agents.flat_map(|agent| agent.keys).map(|key| key.name).collect();
    let mut granting = Granting {
        submitter,
        caller,
        belonging,
        team_secrets: BTreeSet::new(),
        is_unconfined,
        policy,
        grant,
        needs: SecretNeeds::default(),
        agent_keys,
    };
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
        granting
            .add_secret(name, false, false)
            .await?
            .map_err(|why| Error::refused(why).in_field("secrets"))?;
    }
    for (setup_only, _, names) in &phases {
        for name in names.iter().filter(|name| !spec.env.contains_key(name.as_str())) {
            if let Err(why) = granting.add_secret(name, *setup_only, belonging.owns_repository).await? {
                granting.warn(why.with_flags());
            }
        }
    }
    for setup_only in [false, true] {
        granting.rules(setup_only).sort();
        granting.rules(setup_only).dedup();
    }
    let agent_needs = granting.add_agents(spec).await?;
    if has_agent {
        granting.add_context(spec).await?;
    }
    Ok((granting.grant, granting.needs, agent_needs, granting.team_secrets))
}

/// The flags replace the list of users, so the command repeats those who are on it.
fn not_for(person: &Name, SecretRow { name, users, team, .. }: &SecretRow) -> Wording {
    if let Some(team) = team {
        return wording!(
            "{person} may not use the secret {name}, which is for the submitters of the team {team}"
        );
    }
    let users = wire::strings(users.iter().chain([person])).join(" --user ");
    let step = format!("{person} may not use the secret {name}; an admin can allow it");
    Wording::command(&step, "secret set", format!("{name} --user {users}"))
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

    /// The team's own, or else the hub's. What a team's admin has chosen never gets the value of a secret of the hub,
    /// since the job may be that of somebody who has more secrets than they do.
    async fn find_secret(
        &mut self,
        name: &SecretName,
        is_teams_choice: bool,
    ) -> Result<Option<SecretRow>, Error> {
        let (secrets, team) = (&self.submitter.secrets, self.belonging.team.as_ref());
        let row = secrets.secret_for(team, name).await?;
        self.team_secrets.extend(row.iter().filter(|row| row.team.is_some()).map(|row| row.name.clone()));
        Ok(row.filter(|row| !is_teams_choice || row.team.is_some() || !row.hosts.is_empty()))
    }

    /// The inner error says why the job cannot have it.
    async fn add_secret(
        &mut self,
        name: &SecretName,
        setup_only: bool,
        is_teams_choice: bool,
    ) -> Result<Result<(), Wording>, Error> {
        if self.granted(name).is_some() {
            return Ok(Ok(()));
        }
        let (person, maker_hosts) =
            (&self.caller.name, self.submitter.settings.agents.maker_hosts(name.as_str()));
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
            return Ok(Err(wording!(
                [isolation],
                "the secret {name} is an agent's key, and only a sandbox can keep it from a command or an endpoint; leave out {isolation} host, or store the value under another name"
            )));
        }
        let row = self.find_secret(name, is_teams_choice).await?;
        let users = match &row {
            Some(row) => self.submitter.secrets.users_for(row, self.caller).await?,
            None => Default::default(),
        };
        let Some(row) = row.as_ref().filter(|_| users.contains(person)) else {
            let kept = self.submitter.fleet.apply(|fleet, _| fleet.node_secrets()).await?;
            if kept.iter().any(|(_, secret)| secret.owner == *person && secret.name == *name) {
                self.needs.on_node.insert(name.clone());
                self.needs.need_proxy |= needs_proxy;
                self.grant.secrets.push(granted(true));
                return Ok(Ok(()));
            }
            return Ok(Err(match row {
                Some(row) => not_for(person, &row),
                None if self.submitter.settings.agents.is_subscription_key(name.as_str()) => {
                    Wording::command(
                        &format!("no node keeps {name} for {person}; run this on one"),
                        "secret set",
                        format!("{name} --on-node"),
                    )
                }
                None if let Some(team) = &self.belonging.team => Wording::command(
                    &format!("the team {team} has no secret {name}; its admins can store it"),
                    "secret set",
                    format!("{name} --team {team}"),
                ),
                None => {
                    wording!("there is no secret {name}; an admin can store it: muster secret set {name}")
                }
            }));
        };
        if self.is_unconfined && !row.hosts.is_empty() {
            return Ok(Err(wording!(
                [isolation],
                "the secret {name} is bound to a host, and only a sandbox can keep it from a job; leave out {isolation} host"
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
                        return Ok(Err(wording!(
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
