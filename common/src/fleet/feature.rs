//! What a node's version of Muster can do. A node ignores a field that it does not know, so the hub must not rely on one there.

use crate::string_enum;
use std::collections::BTreeSet;
use strum::IntoEnumIterator;

string_enum! {
    /// Add one with each key or message that an older node would ignore.
    #[derive(strum::EnumIter)]
    pub enum Feature {
        /// It binds an agent's key to its maker's hosts in every step.
        BoundAgentKeys,
        /// It tells the hub's default limits on spending from those that a person set.
        DefaultLimits,
        ConfinedShells,
        /// It erases what it keeps of a removed job or repository.
        Removal,
        Services,
        Artifacts,
        Workdir,
        Companions,
        DevContainers,
        Forwarding,
        AgentClientProtocol,
        /// Attachments, instructions, skills and MCP servers.
        Context,
        Questions,
        Review,
    }
}

pub type Features = BTreeSet<Feature>;

impl Feature {
    /// Those of this version.
    pub fn all() -> Features {
        Self::iter().collect()
    }

    /// A newer node may name features that this hub has no use for.
    pub fn known(words: &[impl AsRef<str>]) -> Features {
        words.iter().filter_map(|word| word.as_ref().parse().ok()).collect()
    }

    /// It completes "the node is too old to".
    pub fn purpose(self) -> &'static str {
        match self {
            Self::BoundAgentKeys => "keep an agent's key from the job's other steps",
            Self::DefaultLimits => "apply the hub's default limits to an agent",
            Self::ConfinedShells => "confine a shell",
            Self::Services => "run services",
            Self::Artifacts => "bring back artifacts",
            Self::Workdir => "start a step in a subfolder",
            Self::Companions => "put another repository beside the tree",
            Self::DevContainers => "read a devcontainer.json",
            Self::AgentClientProtocol => "speak the Agent Client Protocol",
            Self::Context => "give an agent attachments, instructions, skills or MCP servers",
            Self::Questions => "let an agent ask a question",
            Self::Review => "run a review",
            Self::Forwarding => "forward a port",
            Self::Removal => "erase what it keeps of removed work",
        }
    }
}
