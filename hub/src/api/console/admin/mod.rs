//! The pages for running a hub: people and tokens, secrets, schedules, policy, forges, webhooks and the audit log.

pub(super) mod audit;
pub(super) mod forges;
pub(super) mod people;
pub(super) mod policy;
pub(super) mod schedules;
pub(super) mod secrets;
pub(super) mod webhooks;
