//! The hub's side of its nodes: who belongs to the fleet and its teams, each node's link and reports, shells,
//! and events.

mod enrolment;
mod events;
mod link;
mod membership;
mod operations;
mod self_service;
mod shell;
pub(crate) mod sign_in;
mod teams;

pub(crate) use events::Events;
pub(crate) use link::NodeLinks;
pub(crate) use membership::Membership;
pub(crate) use operations::Nodes;
pub(crate) use shell::Shells;
pub(crate) use sign_in::SignIn;
pub(crate) use teams::Teams;

use crate::fleet::node_requests::{NodeRequests, Sweepers};
use std::sync::Arc;

/// What the hub can ask of a connected node, by the kind of answer.
#[derive(Default)]
pub(crate) struct Requests {
    /// Each answer is JSON.
    diagnoses: NodeRequests<String>,
    shells: NodeRequests<shell::NodeEnd>,
    pub sweeps: Arc<Sweepers>,
}
