//! Commands that run and inspect hubs and nodes.

pub(crate) mod agents;
pub(crate) mod console;
pub(crate) mod container;
pub(crate) mod doctor;
pub(crate) mod down;
pub(crate) mod events;
pub(crate) mod gc;
pub(crate) mod hub;
pub(crate) mod node;
pub(crate) mod nodes;
pub(crate) mod status;
pub(crate) mod up;
