//! Getting Muster onto a machine.

pub(crate) mod bare_machine;
pub(crate) mod bootstrap;
pub(crate) mod packages;
pub(crate) mod workbench;
