//! Commands that run and inspect hubs and nodes.

pub(crate) mod backup;
pub(crate) mod console;
pub(crate) mod container;
pub(crate) mod doctor;
pub(crate) mod down;
pub(crate) mod events;
pub(crate) mod gc;
pub(crate) mod hub;
pub(crate) mod node;
pub(crate) mod node_check;
pub(crate) mod node_leave;
pub(crate) mod nodes;
pub(crate) mod status;
pub(crate) mod up;
