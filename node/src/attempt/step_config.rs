//! What one run is given: its command, environment, secrets, network and limits.

use super::agent::{AgentTurn, Resume};
use super::run::Attempt;
use super::steps::RunPlan;
use crate::agent::budget::Budget;
use crate::agent::conversation::StateFolder;
use crate::base::mask::Patterns;
use crate::network::proxy::{Asking, Metering};
use crate::network::{self, ProxyLaunch};
use crate::sandbox::executor::SandboxDir;
use crate::supervisor::{Start, Timeout, Watch};
use anyhow::{Context, Result, ensure};
use muster_common::agent::Ask;
use muster_common::agent::events::Format;
use muster_common::job::grant::{GrantedAgent, GrantedSecret, Secret};
use muster_common::job::step::{AgentTask, StepKind};
use std::time::Duration;

/// For an agent that prints events. One that prints only its answer may be silent until the end.
const DEFAULT_STALL: Duration = Duration::from_secs(30 * 60);

impl Attempt {
    /// Fills in the step's environment, secrets and limits. Returns the proxy's configuration, which only confined steps use.
    pub(super) async fn configure_step(
        &self,
        plan: &RunPlan,
        place: &SandboxDir,
        start: &mut Start,
    ) -> Result<ProxyLaunch<'_>> {
        let (record, step) = (&self.record, &self.record.spec.steps[plan.mark.step]);
        let (is_setup, is_confined) = (step.kind == StepKind::Setup, place.posture.is_confined());
        let agent = step.agent.as_ref().map(|_| self.granted(plan.mark.step)).transpose()?;
        let mut secrets = self.secrets()?.to_vec();
        for granted in record.grant.secrets.iter().filter(|_| is_confined) {
            let of_agent =
                agent.filter(|agent| agent.key.as_ref() == Some(&granted.name)).map(|agent| &agent.key_hosts);
            let hosts = of_agent.filter(|_| granted.maker_hosts.is_empty()).unwrap_or(&granted.maker_hosts);
            let unbound =
                secrets.iter_mut().filter(|secret| secret.name == granted.name && secret.hosts.is_empty());
            unbound.for_each(|secret| secret.hosts.clone_from(hosts));
        }
        start.masks = Patterns::for_log(&secrets);
        let values = secrets.iter().map(|secret| secret.value.clone()).collect();
        // An agent sends whatever key it finds to whatever server it is given.
        let has_endpoint = step.agent.as_ref().is_some_and(|task| task.endpoint.is_some());
        let keys = agent
            .iter()
            .filter(|_| has_endpoint)
            .flat_map(|agent| &agent.definition.keys)
            .map(|key| key.name.clone());
        start.unset = keys.collect();
        // It is how people give claude the login for a gateway.
        start.unset.extend(has_endpoint.then(|| "ANTHROPIC_CUSTOM_HEADERS".to_owned()));
        let chosen = agent.and_then(|agent| agent.key.as_ref());
        let withheld: Vec<_> = start
            .unset
            .iter()
            .filter(|name| chosen.is_none_or(|key| key.as_str() != *name))
            .cloned()
            .collect();
        let is_for_step = |granted: &GrantedSecret| {
            let is_its_key =
                is_confined && agent.is_some_and(|agent| agent.key.as_ref() == Some(&granted.name));
            let is_for_an_agent_alone = !is_confined && !granted.maker_hosts.is_empty();
            let is_stray = withheld.iter().any(|name| name == granted.name.as_str())
                || (is_for_an_agent_alone && chosen != Some(&granted.name));
            is_its_key || (!granted.agent_only && !is_stray && (is_setup || !granted.setup_only))
        };
        // Only a proxy can stand between a step and a secret that is bound to a host.
        secrets.retain(|secret| {
            record.grant.secrets.iter().any(|granted| granted.name == secret.name && is_for_step(granted))
                && (is_confined || secret.hosts.is_empty())
        });

        let timeout = record.spec.timeout_ms.map(Duration::from_millis);
        start.timeout = timeout.map(|total| Timeout { left: total.saturating_sub(plan.time_spent), total });
        start.stall = record.spec.stall_ms.map(Duration::from_millis);
        start.pauses_unwatched = self.node.settings.when == muster_common::config::settings::When::Idle;
        if is_confined {
            network::direct_to_proxy(&mut start.env, place);
        } else if record.posture.is_confined() {
            start.env.extend(place.host_env());
        }
        start.env.insert("MUSTER_JOB_ID".to_owned(), record.attempt.job.to_string());
        start.env.insert("MUSTER_ATTEMPT".to_owned(), record.attempt.number.to_string());
        start.env.extend(record.spec.env.clone());
        for secret @ Secret { name, value, hosts } in &secrets {
            start.env.insert(
                name.to_string(),
                if hosts.is_empty() { value.clone() } else { network::placeholder(secret) },
            );
        }

        let extra = record
            .grant
            .setup_rules
            .iter()
            .filter(|_| is_setup)
            .chain(agent.iter().flat_map(|agent| &agent.rules));
        let rules = record.grant.rules.iter().chain(extra).cloned().collect();
        let asking = record.spec.hold_ms.map(|hold| Asking {
            hold: Duration::from_millis(hold),
            ceiling: record.grant.ceiling.clone(),
            is_setup,
        });
        let mut proxy_launch = ProxyLaunch {
            job: &record.attempt.job,
            rules,
            secrets,
            values,
            state_files: &self.state_files,
            metering: None,
            asking,
        };
        if let (Some(granted), Some(task), Some(conversing)) = (agent, &step.agent, &plan.conversing) {
            let key = granted
                .key
                .as_ref()
                .filter(|key| proxy_launch.secrets.iter().any(|secret| secret.name == **key));
            let turn = Turn { granted, task, conversing, key: key.map(|key| key.as_str()) };
            let at_proxy = self.configure_agent(turn, place, start).await?;
            proxy_launch.metering =
                at_proxy.map(|budget| Metering { run: plan.run, hosts: granted.rules.clone(), budget });
        }
        Ok(proxy_launch)
    }

    /// Returns the budget if it is the proxy that counts.
    async fn configure_agent(
        &self,
        turn: Turn<'_>,
        place: &SandboxDir,
        start: &mut Start,
    ) -> Result<Option<Budget>> {
        let Turn { granted, task, conversing, key } = turn;
        let (agent, is_confined) = (&granted.definition, place.posture.is_confined());
        let (model, endpoint) = (task.model.as_deref(), task.endpoint.as_deref());
        let folder = StateFolder::of(agent, place, &self.record.spec.env, endpoint.is_some());
        if let Some(folder) = &folder {
            folder.create(place).await?;
        }
        let thread = match &conversing.resume {
            Resume::Nothing => None,
            Resume::Own(thread) => Some(thread.clone()),
            Resume::Inherited => {
                Some(folder.as_ref().context("its agent has no state folder")?.unpack(place).await?)
            }
        };
        let invocation = agent.invocation(&Ask {
            prompt: &conversing.prompt,
            model,
            endpoint,
            session: thread.as_ref().map(|thread| thread.session.as_str()),
            is_confined,
            state_folder: folder.as_ref().and_then(|folder| folder.in_sandbox.as_deref()),
            key,
        })?;
        (start.command, start.stdin) = (invocation.command, invocation.stdin);
        start.env.extend(invocation.env);
        start.stall = start.stall.or((agent.events != Format::Text).then_some(DEFAULT_STALL));

        let budget = Budget {
            limits: self.record.limits.clone(),
            spent: conversing.spent.clone(),
            model: task.model.clone(),
        };
        ensure!(
            !budget.is_limited()
                || budget.limits.are_defaults
                || granted.is_counted_live(is_confined, endpoint),
            "the tokens of {} cannot be counted here, so its limit cannot be held",
            agent.name
        );
        let at_proxy = granted.is_counted_at_proxy(is_confined, endpoint).then(|| budget.clone());
        let conversation_tokens = thread.map(|thread| thread.tokens).unwrap_or_default();
        start.agent = Some(Watch {
            format: agent.events,
            budget,
            counts_alone: at_proxy.is_none(),
            conversation_tokens,
        });
        Ok(at_proxy)
    }
}

struct Turn<'a> {
    granted: &'a GrantedAgent,
    task: &'a AgentTask,
    conversing: &'a AgentTurn,
    /// The variable that holds its key.
    key: Option<&'a str>,
}
