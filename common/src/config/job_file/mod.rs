//! What a person writes to ask for jobs: the options of `muster run`, a job file, and a repository's `.muster.toml`.

mod changes;
mod defaults;
mod document;
mod entry;
mod keys;
mod read;
mod schema;
mod services;
mod specs;
mod steps;
#[cfg(test)]
mod tests;

pub(crate) use defaults::put_first;
pub use defaults::{AppliedDefaults, DEFAULTS_FILE, RepositoryDefaults};
pub use document::MAX_FILE;
pub use keys::{KEYS, Key, Options, Shape};
pub use schema::Changes;
pub use specs::{DEFAULT_PROMPT, MAX_VARIANTS};

use crate::Error;

use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Model {
    ForAll(String),
    ByAgent(BTreeMap<String, String>),
}

impl Model {
    fn of(&self, agent: &str) -> Option<String> {
        match self {
            Self::ForAll(model) => Some(model.clone()),
            Self::ByAgent(models) => models
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(agent))
                .map(|(_, model)| model.clone()),
        }
    }
}

impl Options {
    /// Where the file names the agent that the hub has refused, as in `job.toml:3: agent`.
    pub fn place_of(&self, refusal: &Error) -> Option<String> {
        let name = refusal.value().filter(|_| refusal.field() == Some("agent"))?;
        Some(format!("{}: agent", self.agents_at.get(name)?.as_ref()?))
    }

    /// Puts flags on top of a file. A list replaces the file's, and variables and labels go name by name.
    pub fn over(mut self, mut file: Self) -> Self {
        let mut unset = |is_replaced: bool, names: &[&str]| {
            for key in KEYS.iter().filter(|key| is_replaced && names.contains(&key.name)) {
                file.take(key, &Self::default());
            }
        };
        let for_agents = [
            "steps",
            "agent",
            "prompt",
            "model",
            "endpoint",
            "fix",
            "max_cost",
            "max_tokens",
            "attach",
            "review",
            "answer_timeout",
            "issue",
        ];
        unset(!self.command.is_empty(), &for_agents);
        unset(!self.agent.is_empty() || self.prompt.is_some(), &["command"]);
        unset(
            self.no_repo || self.after.is_some(),
            &["repo", "ref", "dirty", "include", "omit", "with", "no_repo", "after"],
        );
        unset(self.repo.is_some() || self.r#ref.is_some() || self.dirty, &["no_repo", "after"]);
        unset(self.r#ref.is_some() || self.dirty, &["ref", "dirty"]);
        for task in file.steps.iter_mut().filter_map(|step| step.agent.as_mut()) {
            task.model.take_if(|_| self.model.is_some());
            task.endpoint.take_if(|_| self.endpoint.is_some());
        }
        file.env.append(&mut self.env);
        file.labels.append(&mut self.labels);
        for key in KEYS.iter().filter(|key| (key.is_set)(&self)) {
            file.take(key, &self);
        }
        file
    }

    fn take(&mut self, key: &Key, from: &Self) {
        (key.copy)(self, from);
        self.written_at.remove(key.name);
    }
}

fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis() as u64
}
