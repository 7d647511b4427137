//! Commands for people, secrets and policy.

pub(crate) mod api_token;
pub(crate) mod audit;
pub(crate) mod context;
pub(crate) mod login;
pub(crate) mod logout;
pub(crate) mod policy;
pub(crate) mod secret;
pub(crate) mod team;
pub(crate) mod token;
pub(crate) mod usage;
pub(crate) mod user;
pub(crate) mod webhook;
