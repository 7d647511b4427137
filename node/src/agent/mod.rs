//! An agent's conversation and budget.

pub(crate) mod budget;
pub(crate) mod context;
pub(crate) mod conversation;
pub(crate) mod tools;
