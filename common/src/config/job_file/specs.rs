//! From options to the jobs that they ask for.

use super::{Options, milliseconds};
use crate::base::ids;
use crate::base::text::quoted;
use crate::base::wording::flag;
use crate::fleet::posture::Isolation;
use crate::job::publish::{Publish, PullOptions};
use crate::job::spec::{AgentTask, JobSpec, Step, StepKind};
use crate::{Error, Wording, wording};

pub const MAX_VARIANTS: u32 = 32;
/// For a job whose task comes from a forge.
pub const DEFAULT_PROMPT: &str = "Do what the following asks for, in this repository.";

impl Options {
    /// One for each agent and variant, without `source` and `after`, which take a hub to settle.
    pub fn specs(&self) -> Result<Vec<JobSpec>, Error> {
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
            return Err(self.mistake(&["variants", "agent"], fault));
        }
        let group = (count > 1).then(|| ids::random_id().parse()).transpose()?;
        // The agents take turns, so that one that is refused is refused early.
        let specs = agents.into_iter().cycle().take(count).map(|agent| {
            let spec = JobSpec {
                group: group.clone(),
                group_size: (count > 1).then_some(count as u32),
                ..self.spec_with(self.work(agent))
            };
            spec.check().map(|()| spec)
        });
        specs.collect()
    }

    /// It names every field of both, so that a new key cannot be left out unnoticed.
    pub(super) fn spec_with(&self, work: Vec<Step>) -> JobSpec {
        #[rustfmt::skip]
        let Self {
            setup, checks, isolation, image, node, labels, cpus, memory, timeout, priority, retries, env, allow, secrets,
            caches, fix, max_cost, max_tokens, stall, no_defaults, publish, base, allow_unpushed, workdir, services, artifacts, tools,
            answer_timeout, issue, draft, pr_reviewers, pr_labels, auto_merge,
            // These make the work, and the number of jobs.
            review: _, steps: _, command: _, agent: _, prompt: _, model: _, endpoint: _, variants: _,
            // These are for whoever submits the job.
            attach: _, queue: _, repo: _, r#ref: _, dirty: _, include: _, omit: _, with: _, no_repo: _, after: _, written_at: _, agents_at: _,
        } = self.clone();
        let review =
            Vec::from_iter(self.review.iter().map(|name| reviewer(name, self.model.as_ref(), &work)));
        JobSpec {
            attachments: Vec::new(),
            answer_timeout_ms: answer_timeout.map(milliseconds),
            steps: [setup, work, checks, review]
                .into_iter()
                .flatten()
                .map(|step| Step { workdir: workdir.clone(), ..step })
                .collect(),
            services,
            artifacts,
            tools,
            isolation: isolation.unwrap_or_default(),
            image,
            node,
            labels,
            millicpus: cpus,
            memory_bytes: memory,
            timeout_ms: timeout.map(milliseconds),
            priority: priority.unwrap_or(0),
            retries: retries.unwrap_or(0),
            env,
            allow,
            secrets,
            caches,
            fix,
            max_cost,
            max_tokens,
            stall_ms: stall.map(milliseconds),
            no_defaults,
            publish: publish.map(|mode| Publish {
                mode,
                base,
                allow_unpushed,
                pull_request: PullOptions { draft, reviewers: pr_reviewers, labels: pr_labels, auto_merge },
            }),
            issue,
            strangers_commit: None,
            source: None,
            after: None,
            continues: false,
            group: None,
            group_size: None,
            ask_timeout_ms: None,
            revision: None,
        }
    }

    fn work(&self, agent: Option<&String>) -> Vec<Step> {
        if !self.command.is_empty() {
            return vec![Step::command(StepKind::Command, self.command.clone())];
        }
        let mut steps = self.steps.clone();
        if steps.is_empty() {
            let blank = AgentTask {
                name: String::new(),
                prompt: DEFAULT_PROMPT.to_owned(),
                model: None,
                endpoint: None,
            };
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
    fn check_work(&self) -> Result<(), Error> {
        let (has_agent, has_command) = (!self.agent.is_empty(), !self.command.is_empty());
        let refuse = |keys: &[&str], fault: Wording| Err(self.mistake(keys, fault));
        if !self.steps.is_empty() {
            let beside =
                ["command", "prompt", "agent"].into_iter().find(|key| self.written_at.contains_key(*key));
            return match (beside, self.agent_steps()) {
                (Some(key), _) => {
                    refuse(&[key], "the file has [[steps]], so this belongs in one of them".into())
                }
                (_, 0) if has_agent || self.prompt.is_some() => refuse(
                    &["steps"],
                    wording!([agent], "there is no agent step for {agent} or a prompt to change"),
                ),
                (_, 2..) if self.prompt.is_some() => refuse(
                    &["steps"],
                    "there are several agent steps, so a prompt must be changed in the file".into(),
                ),
                _ => Ok(()),
            };
        }
        match (has_agent, &self.prompt, has_command) {
            (true, Some(_), false) | (false, None, true) => Ok(()),
            (true, None, false) if self.issue.is_some() => Ok(()),
            (false, _, false) if self.issue.is_some() => {
                refuse(&["issue"], wording!([agent], "no agent is named to work on the issue; give {agent}"))
            }
            (true, None, true) if self.written_at.is_empty() => {
                refuse(&[], "an agent's prompt takes no `--` before it: muster run --agent NAME 'PROMPT'".into())
            }
            (true, _, true) | (false, Some(_), true) => refuse(
                &["command"],
                "give a command, or an agent and a prompt; to run both, use a check or a job file's [[steps]]".into(),
            ),
            (true, None, false) => refuse(
                &["agent"],
                Wording::new("the agent has no prompt; give `prompt`", "the agent has no prompt; give one, as in: muster run --agent NAME 'Fix the flaky test'"),
            ),
            (false, Some(_), false) if self.written_at.contains_key("prompt") => {
                refuse(&["prompt"], Wording::new("no agent is named for it; add `agent`", "no agent is named for it; add `agent`, or give --agent NAME"))
            }
            (false, Some(prompt), false) => refuse(
                &[],
                wording!("{} is a prompt without --agent NAME; if it is a command, put `--` before it", quoted(prompt)),
            ),
            (false, None, false) => refuse(
                &[],
                Wording::new("there is nothing to run; give `command`, `agent` and `prompt`, or `steps`", "there is nothing to run; give `-- COMMAND`, `--agent NAME PROMPT`, or a job file that has one of them"),
            ),
        }
    }

    fn check_conflicts(&self) -> Result<(), Error> {
        let for_agents = [
            ("model", self.model.is_some()),
            ("endpoint", self.endpoint.is_some()),
            ("fix", self.fix.is_some_and(|fix| fix > 0)),
            ("max_cost", self.max_cost.is_some()),
            ("max_tokens", self.max_tokens.is_some()),
            ("attach", !self.attach.is_empty()),
            ("review", self.review.is_some()),
            ("issue", self.issue.is_some()),
            ("answer_timeout", self.answer_timeout.is_some()),
        ];
        if let Some(key) =
            first_given(&for_agents).filter(|_| self.agent.is_empty() && self.agent_steps() == 0)
        {
            return Err(self.conflict([key], |[key]| format!("{key} is for an agent, and the job has none")));
        }
        let for_sandboxes = [
            ("image", self.image.is_some()),
            ("cpus", self.cpus.is_some()),
            ("memory", self.memory.is_some()),
            ("allow", !self.allow.is_empty()),
        ];
        if let Some(key) = first_given(&for_sandboxes).filter(|_| self.isolation == Some(Isolation::Host)) {
            let lacks = if key == "allow" { "with all of the node's network" } else { "without a container" };
            return Err(self.conflict([key, "isolation"], |[key, isolation]| {
                format!(
                    "{isolation} host runs {lacks}, so {key} could not be enforced; leave one of them out"
                )
            }));
        }
        let sources = [
            ("no_repo", self.no_repo),
            ("after", self.after.is_some()),
            ("ref", self.r#ref.is_some()),
            ("dirty", self.dirty),
            ("repo", self.repo.is_some() && (self.no_repo || self.after.is_some())),
            ("omit", !self.omit.is_empty() && (self.no_repo || self.after.is_some())),
            ("with", !self.with.is_empty() && (self.no_repo || self.after.is_some())),
        ];
        let mut given = sources.iter().filter(|(_, is_given)| *is_given).map(|(key, _)| *key);
        if let (Some(one), Some(other)) = (given.next(), given.next()) {
            return Err(
                self.conflict([one, other], |[one, other]| format!("{one} cannot be used with {other}"))
            );
        }
        match self.secrets.iter().find(|name| self.env.contains_key(name.as_str())) {
            Some(name) => Err(self.conflict(["secrets", "env"], |[secrets, env]| {
                format!("{name} is given with both {env} and {secrets}")
            })),
            None => Ok(()),
        }
    }

    fn check_publishing(&self) -> Result<(), Error> {
        let for_publishing = [
            ("base", self.base.is_some()),
            ("allow_unpushed", self.allow_unpushed),
            ("draft", self.draft),
            ("pr_reviewers", !self.pr_reviewers.is_empty()),
            ("pr_labels", !self.pr_labels.is_empty()),
            ("auto_merge", self.auto_merge),
        ];
        Err(match first_given(&for_publishing) {
            Some(key) if self.publish.is_none() => {
                self.conflict([key, "publish"], |[key, publish]| format!("{key} is for a job with {publish}"))
            }
            _ if self.publish.is_none() => return Ok(()),
            _ if self.no_repo => self.conflict(["no_repo", "publish"], |[no_repo, publish]| {
                format!("{no_repo} leaves nothing for {publish}")
            }),
            _ if self.dirty && !self.allow_unpushed => {
                self.conflict(["dirty", "publish", "allow_unpushed"], |[_, publish, allow]| {
                    format!("{publish} would publish your uncommitted changes too; {allow} allows that")
                })
            }
            _ => return Ok(()),
        })
    }

    /// `fault` gets each key as the person gave it: as a key or as a flag.
    fn conflict<const N: usize>(&self, keys: [&str; N], fault: impl Fn([String; N]) -> String) -> Error {
        let as_key = |key| format!("`{key}`");
        let as_given = |key| if self.written_at.contains_key(key) { as_key(key) } else { flag(key) };
        self.mistake(&keys, Wording::new(fault(keys.map(as_key)), fault(keys.map(as_given))))
    }

    /// Points at the first of these keys that came from a file, if any did.
    fn mistake(&self, keys: &[&str], fault: impl Into<Wording>) -> Error {
        let fault = Error::invalid(fault);
        match keys.iter().find_map(|key| Some((*key, self.written_at.get(*key)?))) {
            Some((key, place)) => place.iter().fold(fault.about(key).in_field(key), Error::about),
            None => keys.first().into_iter().fold(fault, |fault, key| fault.in_field(*key)),
        }
    }
}

/// It has the author's endpoint, and the author's model if it is the same agent and no other is named for it.
pub(super) fn reviewer(name: &str, model: Option<&super::Model>, work: &[Step]) -> Step {
    let author = work.iter().rfind(|step| step.kind == StepKind::Agent).and_then(|step| step.agent.as_ref());
    let own =
        model.filter(|model| matches!(model, super::Model::ByAgent(_))).and_then(|model| model.of(name));
    let model = own.or_else(|| author.filter(|author| author.name == name)?.model.clone());
    Step::review(name.to_owned(), model, author.and_then(|author| author.endpoint.clone()))
}

fn first_given(keys: &[(&'static str, bool)]) -> Option<&'static str> {
    keys.iter().find(|(_, is_given)| *is_given).map(|(key, _)| *key)
}
