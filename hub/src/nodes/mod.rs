//! The hub's side of each node: enrolment, its link, and its reports.

pub(crate) mod doctors;
pub(crate) mod enrolment;
pub(crate) mod events;
pub(crate) mod gc;
pub(crate) mod hub_addresses;
pub(crate) mod late_reports;
pub(crate) mod link;
pub(crate) mod node_link;
pub(crate) mod node_requests;
pub(crate) mod reports;
pub(crate) mod self_service;
pub(crate) mod service;
pub(crate) mod shell;
