//! From options to the jobs that they ask for.

use super::{Options, milliseconds};
use crate::base::ids;
use crate::base::text::quoted;
use crate::base::wire::Invalid;
use crate::fleet::posture::Isolation;
use crate::job::publish::Publish;
use crate::job::spec::{AgentTask, JobSpec, Step, StepKind};

pub const MAX_VARIANTS: u32 = 32;

impl Options {
    /// One for each agent and variant, without `source` and `after`, which take a hub to settle.
    pub fn specs(&self) -> Result<Vec<JobSpec>, Invalid> {
        self.check_work()?;
        self.check_conflicts()?;
        self.check_publishing()?;
        let agents: Vec<_> = match &self.agent[..] {
            [] => vec![None],
            names => names.iter().map(Some).collect(),
        };
        let count = agents.len().saturating_mul(self.variants.unwrap_or(1) as usize);
        if !(1..=MAX_VARIANTS as usize).contains(&count) {
            let fault = format!("this asks for {count} jobs, and one task has 1 to {MAX_VARIANTS} variants");
            return Err(self.mistake(&["variants", "agent"], &fault));
        }
        let group = (count > 1).then(|| ids::random_id().parse()).transpose()?;
        // The agents take turns, so that one that is refused is refused early.
        let specs = agents.into_iter().cycle().take(count).map(|agent| {
            let spec = JobSpec { group: group.clone(), ..self.spec_with(self.work(agent)) };
            spec.check().map(|()| spec)
        });
        specs.collect()
    }

    pub(super) fn spec_with(&self, work: Vec<Step>) -> JobSpec {
        JobSpec {
            steps: [self.setup.clone(), work, self.checks.clone()].concat(),
            isolation: self.isolation.unwrap_or_default(),
            image: self.image.clone(),
            node: self.node.clone(),
            labels: self.labels.clone(),
            millicpus: self.cpus,
            memory_bytes: self.memory,
            timeout_ms: self.timeout.map(milliseconds),
            priority: self.priority.unwrap_or(0),
            retries: self.retries.unwrap_or(0),
            env: self.env.clone(),
            allow: self.allow.clone(),
            secrets: self.secrets.clone(),
            caches: self.caches.clone(),
            fix: self.fix,
            max_cost: self.max_cost,
            max_tokens: self.max_tokens,
            stall_ms: self.stall.map(milliseconds),
            no_defaults: self.no_defaults,
            publish: self.publish.map(|mode| Publish {
                mode,
                base: self.base.clone(),
                allow_unpushed: self.allow_unpushed,
            }),
            ..JobSpec::default()
        }
    }

    fn work(&self, agent: Option<&String>) -> Vec<Step> {
        if !self.command.is_empty() {
            return vec![Step::command(StepKind::Command, self.command.clone())];
        }
        let mut steps = self.steps.clone();
        if steps.is_empty() {
            let blank = AgentTask { name: String::new(), prompt: String::new(), model: None, endpoint: None };
            steps.push(Step::agent(blank));
        }
        for task in steps.iter_mut().filter_map(|step| step.agent.as_mut()) {
            task.name = agent.unwrap_or(&task.name).clone();
            task.prompt = self.prompt.as_ref().unwrap_or(&task.prompt).clone();
            task.model = task.model.take().or_else(|| self.model.as_ref()?.of(&task.name));
            task.endpoint = task.endpoint.take().or_else(|| self.endpoint.clone());
        }
        steps
    }

    fn agent_steps(&self) -> usize {
        self.steps.iter().filter(|step| step.kind == StepKind::Agent).count()
    }

    /// Whether it is clear what to run.
    fn check_work(&self) -> Result<(), Invalid> {
        let (has_agent, has_command) = (!self.agent.is_empty(), !self.command.is_empty());
        let refuse = |keys: &[&str], fault: &str| Err(self.mistake(keys, fault));
        if !self.steps.is_empty() {
            let beside =
                ["command", "prompt", "agent"].into_iter().find(|key| self.written_at.contains_key(*key));
            return match (beside, self.agent_steps()) {
                (Some(key), _) => refuse(&[key], "the file has [[steps]], so this belongs in one of them"),
                (_, 0) if has_agent || self.prompt.is_some() => {
                    refuse(&["steps"], "there is no agent step for --agent or a prompt to change")
                }
                (_, 2..) if self.prompt.is_some() => refuse(
                    &["steps"],
                    "there are several agent steps, so a prompt must be changed in the file",
                ),
                _ => Ok(()),
            };
        }
        match (has_agent, &self.prompt, has_command) {
            (true, Some(_), false) | (false, None, true) => Ok(()),
            (true, None, true) if self.written_at.is_empty() => {
                refuse(&[], "an agent's prompt takes no `--` before it: muster run --agent NAME 'PROMPT'")
            }
            (true, _, true) | (false, Some(_), true) => refuse(
                &["command"],
                "give a command, or an agent and a prompt; to run both, use a check or a job file's [[steps]]",
            ),
            (true, None, false) => refuse(
                &["agent"],
                "the agent has no prompt; give one, as in: muster run --agent NAME 'Fix the flaky test'",
            ),
            (false, Some(_), false) if self.written_at.contains_key("prompt") => {
                refuse(&["prompt"], "no agent is named for it; add `agent`, or give --agent NAME")
            }
            (false, Some(prompt), false) => refuse(
                &[],
                &format!(
                    "{} is a prompt without --agent NAME; if it is a command, put `--` before it",
                    quoted(prompt)
                ),
            ),
            (false, None, false) => refuse(
                &[],
                "there is nothing to run; give `-- COMMAND`, `--agent NAME PROMPT`, or a job file that has one of them",
            ),
        }
    }

    fn check_conflicts(&self) -> Result<(), Invalid> {
        let for_agents = [
            ("model", self.model.is_some()),
            ("endpoint", self.endpoint.is_some()),
            ("fix", self.fix.is_some_and(|fix| fix > 0)),
            ("max_cost", self.max_cost.is_some()),
            ("max_tokens", self.max_tokens.is_some()),
        ];
        if let Some(key) =
            first_given(&for_agents).filter(|_| self.agent.is_empty() && self.agent_steps() == 0)
        {
            return Err(
                self.mistake(&[key], &format!("{} is for an agent, and the job has none", self.spelt(key)))
            );
        }
        let for_sandboxes = [
            ("image", self.image.is_some()),
            ("cpus", self.cpus.is_some()),
            ("memory", self.memory.is_some()),
            ("allow", !self.allow.is_empty()),
        ];
        if let Some(key) = first_given(&for_sandboxes).filter(|_| self.isolation == Some(Isolation::Host)) {
            let lacks = if key == "allow" { "with all of the node's network" } else { "without a container" };
            let fault = format!(
                "{} host runs {lacks}, so {} could not be enforced; leave one of them out",
                self.spelt("isolation"),
                self.spelt(key)
            );
            return Err(self.mistake(&[key, "isolation"], &fault));
        }
        let sources = [
            ("no_repo", self.no_repo),
            ("after", self.after.is_some()),
            ("ref", self.r#ref.is_some()),
            ("dirty", self.dirty),
            ("repo", self.repo.is_some() && (self.no_repo || self.after.is_some())),
            ("omit", !self.omit.is_empty() && (self.no_repo || self.after.is_some())),
        ];
        let mut given = sources.iter().filter(|(_, is_given)| *is_given).map(|(key, _)| *key);
        if let (Some(one), Some(other)) = (given.next(), given.next()) {
            let fault = format!("{} cannot be used with {}", self.spelt(one), self.spelt(other));
            return Err(self.mistake(&[one, other], &fault));
        }
        match self.secrets.iter().find(|name| self.env.contains_key(name.as_str())) {
            Some(name) => Err(self.mistake(
                &["secrets", "env"],
                &format!("{name} is given with both {} and {}", self.spelt("env"), self.spelt("secrets")),
            )),
            None => Ok(()),
        }
    }

    fn check_publishing(&self) -> Result<(), Invalid> {
        let (publish, allow_unpushed) = (self.spelt("publish"), self.spelt("allow_unpushed"));
        let (key, fault) =
            match first_given(&[("base", self.base.is_some()), ("allow_unpushed", self.allow_unpushed)]) {
                Some(key) if self.publish.is_none() => {
                    (key, format!("{} is for a job with {publish}", self.spelt(key)))
                }
                _ if self.publish.is_none() => return Ok(()),
                _ if self.no_repo => {
                    ("no_repo", format!("{} leaves nothing for {publish}", self.spelt("no_repo")))
                }
                _ if self.dirty && !self.allow_unpushed => (
                    "dirty",
                    format!(
                        "{publish} would publish your uncommitted changes too; {allow_unpushed} allows that"
                    ),
                ),
                _ => return Ok(()),
            };
        Err(self.mistake(&[key, "publish"], &fault))
    }

    /// As the person gave it: a key or a flag.
    fn spelt(&self, key: &str) -> String {
        match key {
            _ if self.written_at.contains_key(key) => format!("`{key}`"),
            "secrets" => "--secret".to_owned(),
            _ => format!("--{}", key.replace('_', "-")),
        }
    }

    /// Points at the first of these keys that came from a file, if any did.
    fn mistake(&self, keys: &[&str], fault: &str) -> Invalid {
        let place = keys.iter().find_map(|key| Some(format!("{}: {key}: ", self.written_at.get(*key)?)));
        Invalid(format!("{}{fault}", place.unwrap_or_default()))
    }
}

fn first_given(keys: &[(&'static str, bool)]) -> Option<&'static str> {
    keys.iter().find(|(_, is_given)| *is_given).map(|(key, _)| *key)
}
