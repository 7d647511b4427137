//! The pages for running a hub: people and tokens, secrets, schedules, and the audit log.

pub(super) mod audit;
pub(super) mod people;
pub(super) mod schedules;
pub(super) mod secrets;
