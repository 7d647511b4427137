//! What acts with nobody at a terminal: schedules and webhooks.

pub(crate) mod schedules;
pub(crate) mod webhooks;

pub(crate) use schedules::Schedules;
pub(crate) use webhooks::Webhooks;
