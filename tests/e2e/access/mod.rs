//! Who may do what, and what is kept of it.

pub(crate) mod audit;
mod company;
pub(crate) mod keys;
pub(crate) mod membership;
pub(crate) mod policy;
pub(crate) mod rights;
pub(crate) mod roles;
pub(crate) mod secrets;
pub(crate) mod sign_in;
pub(crate) mod teams;
