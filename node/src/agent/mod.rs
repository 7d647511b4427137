//! An agent's conversation and budget.

pub(crate) mod budget;
pub(crate) mod conversation;
