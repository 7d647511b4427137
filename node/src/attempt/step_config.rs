//! What one run is given: its command, environment, secrets, network and limits. Nothing here touches the disk.

use super::record::Record;
use super::sequence::RunPlan;
use crate::agent::budget::Budget;
use crate::agent::conversation::Thread;
use crate::base::mask::Patterns;
use crate::base::sandbox_dir::SandboxDir;
use crate::network::proxy::{Asking, Downloads, Metering};
use crate::network::{self, ProxyLaunch};
use crate::supervisor::{RunPosition, Said, Start, Steering, Timeout, Watch};
use anyhow::{Result, ensure};
use muster_common::agent::Ask;
use muster_common::agent::definition::{BRIEF_FILE, Briefing, TOOL_FILE};
use muster_common::agent::events::Format;
use muster_common::job::grant::{GrantedAgent, GrantedSecret, Secret};
use muster_common::job::spec::JobSpec;
use muster_common::job::step::{AgentTask, Step, StepKind};
use muster_common::network::Destination;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// For an agent that prints events. One that prints only its answer may be silent until the end.
const DEFAULT_STALL: Duration = Duration::from_secs(30 * 60);

pub(super) struct StepInputs<'a> {
    pub record: &'a Record,
    pub plan: &'a RunPlan,
    pub place: &'a SandboxDir,
    /// All that the attempt has. The step gets only some of them.
    pub secrets: &'a [Secret],
    pub conversation: Option<Conversation>,
    /// The hosts that the attempt has reached so far.
    pub reached: &'a [Destination],
}

#[derive(Default)]
pub(super) struct Conversation {
    pub prompt: String,
    /// The one to go on with.
    pub thread: Option<Thread>,
    /// As the agent sees it.
    pub state_folder: Option<PathBuf>,
    pub briefing: Briefing,
    /// How many of the job's messages it has had, and those that are in the prompt.
    pub delivered: u32,
    pub in_prompt: Vec<Said>,
    pub is_unanswered: bool,
}

impl StepInputs<'_> {
    fn step(&self) -> &Step {
        &self.record.spec.steps[self.plan.mark.step]
    }

    fn is_confined(&self) -> bool {
        self.place.posture.is_confined()
    }

    /// Whether it is a setup step in a tree that holds nobody's work.
    fn has_setups_rights(&self) -> bool {
        self.step().kind == StepKind::Setup && !self.plan.mark.is_on_result
    }

    fn may_download(&self) -> bool {
        let is_of_kind =
            matches!(self.step().kind, StepKind::Agent | StepKind::Check) || self.plan.mark.is_on_result;
        is_of_kind
            && self.is_confined()
            && self.record.sets_up_results
            && !self.record.grant.setup_rules.is_empty()
    }

    /// A secret of setup's that is bound to a host stays with the proxy, which uses it only to read.
    fn is_for_downloads(&self, secret: &Secret) -> bool {
        let is_of_setup = |granted: &GrantedSecret| {
            granted.name == secret.name && granted.setup_only && granted.maker_hosts.is_empty()
        };
        self.may_download() && !secret.hosts.is_empty() && self.record.grant.secrets.iter().any(is_of_setup)
    }

    /// Fills in the step's environment, secrets and limits. Returns the proxy's configuration, which only confined steps use.
    pub(super) fn configure(&self, start: &mut Start) -> Result<ProxyLaunch> {
        let Record { spec, grant, attempt, .. } = self.record;
        let is_setup = self.has_setups_rights();
        let agent =
            self.step().agent.as_ref().map(|_| self.record.granted(self.plan.mark.step)).transpose()?;

        let mut secrets = self.bound_secrets(agent);
        start.masks = Patterns::for_log(&secrets);
        let values = secrets.iter().map(|secret| secret.value.clone()).collect();
        start.unset = self.stray_keys(agent);
        secrets.retain(|secret| {
            let mut granted = grant.secrets.iter().filter(|granted| granted.name == secret.name);
            // Only a proxy can stand between a step and a secret that is bound to a host.
            (self.is_for_downloads(secret)
                || granted.any(|granted| self.may_have(granted, agent, &start.unset)))
                && (self.is_confined() || secret.hosts.is_empty())
        });
        self.set_variables(start, &secrets);

        let timeout = spec.timeout_ms.map(Duration::from_millis);
        start.timeout =
            timeout.map(|total| Timeout { left: total.saturating_sub(self.plan.time_spent), total });
        start.stall = spec.stall_ms.map(Duration::from_millis);

        let mut rules = grant.rules.clone();
        if is_setup {
            rules.extend_from_slice(&grant.setup_rules);
        }
        rules.extend(agent.iter().flat_map(|agent| agent.rules.clone()));
        rules.extend(grant.server_rules().filter(|_| self.step().kind == StepKind::Agent));
        let asking = spec.ask_timeout_ms.map(|timeout| Asking {
            timeout: Duration::from_millis(timeout),
            ceiling: grant.ceiling.clone(),
            is_setup,
        });
        let mut metering = None;
        if let (Some(granted), Some(task), Some(conversation)) =
            (agent, &self.step().agent, &self.conversation)
        {
            let key = granted.key.as_ref().filter(|key| secrets.iter().any(|secret| secret.name == **key));
            metering =
                self.configure_agent(granted, task, conversation, key.map(|key| key.as_str()), start)?;
        }
        let downloads = self.may_download().then(|| Downloads {
            run: self.plan.run,
            rules: self.record.download_rules(self.reached),
            setup_rules: grant.setup_rules.clone(),
            secrets: secrets
                .iter()
                .filter(|secret| self.is_for_downloads(secret))
                .map(|secret| secret.name.clone())
                .collect(),
        });
        let services = spec.services.iter().map(|service| service.name.clone()).collect();
        let launch = ProxyLaunch {
            job: attempt.job.clone(),
            rules,
            secrets,
            values,
            metering,
            asking,
            downloads,
            services,
        };
        if self.is_confined() && launch.has_network() {
            network::make_java_trust(&mut start.env, self.place);
        }
        start.tree.extend(self.step().workdir.as_ref().filter(|folder| *folder != "."));
        start.env.insert("PWD".to_owned(), start.tree.display().to_string());
        Ok(launch)
    }

    /// In a sandbox, an agent's key is bound to its maker's hosts, or to those of the agent that uses it.
    fn bound_secrets(&self, agent: Option<&GrantedAgent>) -> Vec<Secret> {
        let mut secrets = self.secrets.to_vec();
        if !self.is_confined() {
            return secrets;
        }
        for granted in &self.record.grant.secrets {
            let hosts = match agent {
                Some(agent)
                    if agent.key.as_ref() == Some(&granted.name) && granted.maker_hosts.is_empty() =>
                {
                    &agent.key_hosts
                }
                _ => &granted.maker_hosts,
            };
            let unbound =
                secrets.iter_mut().filter(|secret| secret.name == granted.name && secret.hosts.is_empty());
            unbound.for_each(|secret| secret.hosts.clone_from(hosts));
        }
        secrets
    }

    /// An agent sends whatever key it finds to whatever server it is given.
    fn stray_keys(&self, agent: Option<&GrantedAgent>) -> Vec<String> {
        if self.step().agent.as_ref().is_none_or(|task| task.endpoint.is_none()) {
            return Vec::new();
        }
        let keys = agent.iter().flat_map(|agent| &agent.definition.keys).map(|key| key.name.clone());
        // It is how people give claude the login for a gateway.
        keys.chain(["ANTHROPIC_CUSTOM_HEADERS".to_owned()]).collect()
    }

    fn may_have(&self, granted: &GrantedSecret, agent: Option<&GrantedAgent>, stray_keys: &[String]) -> bool {
        let is_its_key = agent.is_some_and(|agent| agent.key.as_ref() == Some(&granted.name));
        let mut servers = self.record.context_of(self.step()).filter_map(|item| item.remote());
        if (is_its_key || servers.any(|(_, secret)| secret == Some(&granted.name))) && self.is_confined() {
            return true;
        }
        let is_for_an_agent_alone = !self.is_confined() && !granted.maker_hosts.is_empty();
        let is_stray = is_for_an_agent_alone || stray_keys.iter().any(|name| name == granted.name.as_str());
        !granted.agent_only && (is_its_key || !is_stray) && (self.has_setups_rights() || !granted.setup_only)
    }

    fn set_variables(&self, Start { env, .. }: &mut Start, secrets: &[Secret]) {
        let record = self.record;
        if self.is_confined() {
            network::direct_to_proxy(env, self.place);
        } else if record.posture.is_confined() {
            env.extend(self.place.host_env());
        }
        env.insert("MUSTER_JOB_ID".to_owned(), record.attempt.job.to_string());
        env.insert("MUSTER_ATTEMPT".to_owned(), record.attempt.number.to_string());
        env.extend(record.spec.env.clone());
        for secret in secrets {
            let value =
                if secret.hosts.is_empty() { secret.value.clone() } else { network::placeholder(secret) };
            env.insert(secret.name.to_string(), value);
        }
    }

    /// `key` is the variable that has the agent's key. Returns what the proxy needs, if it is the proxy that counts tokens.
    fn configure_agent(
        &self,
        granted: &GrantedAgent,
        task: &AgentTask,
        conversation: &Conversation,
        key: Option<&str>,
        start: &mut Start,
    ) -> Result<Option<Metering>> {
        let (agent, is_confined) = (&granted.definition, self.is_confined());
        let (model, endpoint) = (task.model.as_deref(), task.endpoint.as_deref());
        let folder = Path::new(&conversation.briefing.folder);
        let paths = [("MUSTER_BRIEF", BRIEF_FILE), ("MUSTER_TOOL", TOOL_FILE)];
        start
            .env
            .extend(paths.map(|(name, file)| (name.to_owned(), folder.join(file).display().to_string())));
        let briefing = Briefing { env: start.env.clone(), ..conversation.briefing.clone() };
        let ask = Ask {
            context: None,
            prompt: &conversation.prompt,
            model,
            endpoint,
            session: conversation.thread.as_ref().map(|thread| thread.session.as_str()),
            is_confined,
            state_folder: conversation.state_folder.as_deref(),
            key,
        };
        let (invocation, opening) = agent.briefed(&ask, &briefing)?;
        (start.command, start.stdin) = (invocation.command, invocation.stdin);
        start.env.extend(invocation.env);
        // The job may have set a PATH of its own.
        start
            .env
            .get_mut("PATH")
            .filter(|_| is_confined)
            .into_iter()
            .for_each(crate::sandbox::agents::add_to_path);
        start.stall = start.stall.or((agent.events != Format::Text).then_some(DEFAULT_STALL));

        let spent = self.plan.turn.as_ref().map(|turn| turn.spent.clone()).unwrap_or_default();
        let budget = Budget { limits: self.record.limits.clone(), spent, model: task.model.clone() };
        ensure!(
            !budget.is_limited()
                || budget.limits.are_defaults
                || granted.is_counted_live(is_confined, endpoint),
            "the tokens of {} cannot be counted here, so its limit cannot be enforced",
            agent.name
        );
        let metering = granted.is_counted_at_proxy(is_confined, endpoint).then(|| Metering {
            run: self.plan.run,
            hosts: granted.rules.clone(),
            budget: budget.clone(),
        });
        let conversation_tokens =
            conversation.thread.as_ref().map(|thread| thread.tokens).unwrap_or_default();
        start.agent = Some(Watch {
            format: agent.events,
            budget,
            counts_alone: metering.is_none(),
            steering: Steering {
                opening,
                questions: (self.step().kind == StepKind::Agent)
                    .then(|| folder.join(crate::agent::tools::QUESTIONS)),
                delivered: conversation.delivered,
                in_prompt: conversation.in_prompt.clone(),
            },
            conversation_tokens,
        });
        Ok(metering)
    }
}

pub(super) fn title(spec: &JobSpec, mark: &RunPosition) -> String {
    let step = &spec.steps[mark.step];
    match step.kind {
        StepKind::Setup if mark.is_on_result => {
            format!("setup for the checks, on the result: {}", step.name())
        }
        StepKind::Setup if mark.checked_commit.is_some() => {
            format!("setup for the checks: {}", step.name())
        }
        StepKind::Agent if mark.round > 0 => {
            format!("fix {} of {}: {}", mark.round, spec.fix.unwrap_or(0), step.name())
        }
        kind => format!("{kind}: {}", step.name()),
    }
}
