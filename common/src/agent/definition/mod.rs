//! What Muster knows about one agent program.

mod briefing;
mod catalogue;
mod endpoint;
mod invocation;
pub(super) mod template;
#[cfg(test)]
mod tests;

pub use briefing::{BRIEF_FILE, Briefing, SERVERS_FILE, SKILLS_FOLDER, TOOL_FILE};
pub use catalogue::Agents;
pub use endpoint::Endpoint;
pub use invocation::{Ask, Invocation, model_name};

use super::events::Format;
use crate::agent::dialogue::Protocol;
use crate::network::Rule;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The fields are the keys of an `[agents.NAME]` table. The lists of arguments follow each other in this order.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Agent {
    pub name: String,
    pub program: String,
    pub arguments: Vec<String>,
    pub sandbox_arguments: Vec<String>,
    /// Without these, even an empty list, the agent does not run on a plain host.
    pub host_arguments: Option<Vec<String>>,
    /// With `{model}`.
    pub model_arguments: Vec<String>,
    /// With `{endpoint}` or `{endpoint_v1}`.
    pub endpoint_arguments: Vec<String>,
    /// For an endpoint with a key, whose name is `{key}`.
    pub key_arguments: Vec<String>,
    /// With `{session}`.
    pub resume_arguments: Vec<String>,
    /// With `{context}`, the folder that has its brief, its skills and the list of its MCP servers.
    pub context_arguments: Vec<String>,
    /// Unless these hold `{prompt}`, the prompt goes to standard input.
    pub prompt_arguments: Vec<String>,

    pub env: BTreeMap<String, String>,
    pub sandbox_env: BTreeMap<String, String>,
    /// With `{endpoint}` or `{endpoint_v1}`.
    pub endpoint_env: BTreeMap<String, String>,
    /// For an endpoint without a key.
    pub keyless_env: BTreeMap<String, String>,

    /// The endpoint of a job that names none and has a key that is not a subscription's.
    pub default_endpoint: Option<String>,
    /// The preferred one first.
    pub keys: Vec<Key>,
    pub hosts: Vec<Rule>,

    pub state_variable: Option<String>,
    /// What the variable stands for when it is not set, beneath the home.
    pub state_folder: Option<String>,
    /// Written into a state folder that Muster has made, by their paths in it.
    pub state_files: BTreeMap<String, String>,
    /// JSON files in the user's own state folder, and the keys of each that hold no login. An unconfined agent with an
    /// endpoint has a state folder of its own, and only these are copied there.
    pub kept_settings: BTreeMap<String, Vec<String>>,
    /// The files and folders of one conversation, in the state folder. A pattern may hold `*`, `{session}`, its first
    /// eight characters as `{session_start}`, and the working path as `{path_slug}` or `{path_sha256}`.
    pub conversation: Vec<String>,
    pub events: Format,
    /// How Muster talks to it while it runs. Without one, a message stops and resumes it.
    pub protocol: Option<Protocol>,
    /// Whether the brief goes before the prompt, where no protocol carries it.
    pub brief_in_prompt: bool,
}

/// A variable from which the agent takes its key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    pub name: String,
    /// A person's login, which must stay on the node where they made it.
    #[serde(default, rename = "subscription")]
    pub is_subscription: bool,
    /// Where it is sent, if not to the agent's `hosts`.
    #[serde(default)]
    pub hosts: Vec<Rule>,
}

impl Agent {
    pub fn key(&self, name: &str) -> Option<&Key> {
        self.keys.iter().find(|key| key.name == name)
    }

    /// Where this key may be sent.
    pub fn hosts_of<'a>(&'a self, key: &'a Key) -> &'a [Rule] {
        if key.hosts.is_empty() { &self.hosts } else { &key.hosts }
    }

    /// What the agent must reach with the key of this name. An endpoint takes the place of its maker's hosts.
    pub fn egress(&self, key: Option<&str>, endpoint: Option<&Endpoint>) -> Vec<Rule> {
        let of_key = key.and_then(|name| self.key(name)).into_iter().flat_map(|key| &key.hosts);
        match endpoint {
            Some(endpoint) => vec![endpoint.rule().clone()],
            None => self.hosts.iter().chain(of_key).cloned().collect(),
        }
    }

    pub fn default_state_folder(&self, home: &Path) -> Option<PathBuf> {
        self.state_folder.as_ref().map(|folder| home.join(folder))
    }

    /// Whether it can go on with a conversation in the state folder where it began.
    pub fn can_resume(&self) -> bool {
        !self.resume_arguments.is_empty() || self.protocol == Some(Protocol::Acp)
    }

    /// Whether it can go on with a conversation in another job.
    pub fn can_move_conversation(&self) -> bool {
        self.can_resume() && !self.conversation.is_empty()
    }
}
