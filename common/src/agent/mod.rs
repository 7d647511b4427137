//! The coding agents: how each is started, where it keeps a conversation, and what its output means.

pub mod context;
mod conversation;
pub mod definition;
pub mod dialogue;
pub mod events;
pub mod mcp;
mod session;
pub mod usage;

pub use conversation::Conversation;
pub use definition::{Agent, Agents, Ask, Endpoint, Invocation, Key, model_name};
pub use session::SessionId;
