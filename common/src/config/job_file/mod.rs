//! What a person writes to ask for jobs: the options of `muster run`, a job file, and a repository's `.muster.toml`.

mod defaults;
mod document;
mod from_json;
mod keys;
mod specs;
mod steps;
#[cfg(test)]
mod tests;

pub use defaults::{AppliedDefaults, DEFAULTS_FILE, RepositoryDefaults};
pub use document::MAX_FILE;
pub use keys::KEYS;
pub use specs::MAX_VARIANTS;

use crate::agent::usage::Money;
use crate::base::ids::{BranchName, Name, SecretName};
use crate::base::text::quoted;
use crate::base::wire::Invalid;
use crate::fleet::posture::Isolation;
use crate::job::cache::CachePath;
use crate::job::publish::PublishMode;
use crate::job::spec::{Labels, Step};
use crate::network::Selector;
use document::Document;
use std::collections::BTreeMap;
use std::time::Duration;

/// Each field is named as its key in a file. `None` and an empty list are unset.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Options {
    pub setup: Vec<Step>,
    /// The agent and command steps of a file's `[[steps]]`.
    pub steps: Vec<Step>,
    pub checks: Vec<Step>,
    pub command: Vec<String>,
    /// Each does the task in a job of its own.
    pub agent: Vec<String>,
    pub prompt: Option<String>,
    pub model: Option<Model>,
    pub endpoint: Option<String>,
    pub variants: Option<u32>,
    pub fix: Option<u32>,
    pub max_cost: Option<Money>,
    pub max_tokens: Option<u64>,
    pub stall: Option<Duration>,
    pub timeout: Option<Duration>,
    pub retries: Option<u32>,
    pub env: BTreeMap<String, String>,
    pub allow: Vec<Selector>,
    pub secrets: Vec<SecretName>,
    pub caches: Vec<CachePath>,
    pub isolation: Option<Isolation>,
    pub image: Option<String>,
    pub node: Option<Name>,
    pub labels: Labels,
    /// In thousandths of a CPU.
    pub cpus: Option<u64>,
    pub memory: Option<u64>,
    pub priority: Option<i32>,
    pub queue: bool,
    pub no_defaults: bool,
    pub repo: Option<String>,
    pub r#ref: Option<String>,
    pub dirty: bool,
    pub include: Vec<String>,
    pub omit: Vec<String>,
    pub no_repo: bool,
    /// A job's id, or the start of one.
    pub after: Option<String>,
    pub publish: Option<PublishMode>,
    pub base: Option<BranchName>,
    pub allow_unpushed: bool,
    /// For each key that a file set, its name and line, as in `job.toml:3`.
    pub written_at: BTreeMap<String, String>,
    /// The same for each name of an agent, which only a hub can judge.
    pub agents_at: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Model {
    ForAll(String),
    ByAgent(BTreeMap<String, String>),
}

impl Model {
    fn of(&self, agent: &str) -> Option<String> {
        match self {
            Self::ForAll(model) => Some(model.clone()),
            Self::ByAgent(models) => models.get(agent).cloned(),
        }
    }
}

impl Options {
    /// Reads a job file. Whether its keys fit together shows in [`Self::specs`], once flags have had their say.
    pub fn read(file_name: &str, bytes: &[u8]) -> Result<Self, Invalid> {
        let mut options = Self::default();
        Document::parse(file_name, bytes)?.entries().iter().try_for_each(|entry| options.set(entry))?;
        Ok(options)
    }

    /// Where the file names the agent that the hub says it does not know.
    pub fn place_of_refusal(&self, refusal: &str) -> Option<String> {
        let is_meant = |name: &str| refusal.contains(&format!("{} is no agent", quoted(name)));
        self.agents_at.iter().find(|(name, _)| is_meant(name)).map(|(_, place)| format!("{place}: agent"))
    }

    /// Puts flags on top of a file. A list replaces the file's, and variables and labels go name by name.
    pub fn over(self, mut file: Self) -> Self {
        let unset = Self::default();
        macro_rules! take {
            ($from:expr; $($field:ident),+) => {{$(
                file.$field = $from.$field.clone();
                file.written_at.remove(stringify!($field).trim_start_matches("r#"));
            )+}};
        }
        if !self.command.is_empty() {
            take!(unset; steps, agent, prompt, model, endpoint, fix, max_cost, max_tokens);
        }
        if !self.agent.is_empty() || self.prompt.is_some() {
            take!(unset; command);
        }
        if self.no_repo || self.after.is_some() {
            take!(unset; repo, r#ref, dirty, include, omit, no_repo, after);
        }
        if self.repo.is_some() || self.r#ref.is_some() || self.dirty {
            take!(unset; no_repo, after);
        }
        if self.r#ref.is_some() || self.dirty {
            take!(unset; r#ref, dirty);
        }
        for task in file.steps.iter_mut().filter_map(|step| step.agent.as_mut()) {
            task.model.take_if(|_| self.model.is_some());
            task.endpoint.take_if(|_| self.endpoint.is_some());
        }
        macro_rules! take_if_set {
            ($($field:ident),+) => {$(
                if self.$field != unset.$field {
                    take!(self; $field);
                }
            )+};
        }
        take_if_set!(
            setup, checks, command, agent, prompt, model, endpoint, variants, fix, max_cost, max_tokens
        );
        take_if_set!(caches);
        take_if_set!(stall, timeout, retries, allow, secrets, isolation, image, node, cpus, memory, priority);
        take_if_set!(publish, base, allow_unpushed);
        take_if_set!(queue, no_defaults, repo, r#ref, dirty, include, omit, no_repo, after);
        file.env.extend(self.env);
        file.labels.extend(self.labels);
        file
    }
}

fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis() as u64
}
