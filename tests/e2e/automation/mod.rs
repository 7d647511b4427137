//! What the hub does by itself.

pub(crate) mod schedules;
pub(crate) mod webhooks;
