//! What a job can reach and use.

pub(crate) mod confinement;
pub(crate) mod containers;
pub(crate) mod egress;
pub(crate) mod hazards;
pub(crate) mod images;
pub(crate) mod resources;
pub(crate) mod spares;
pub(crate) mod toolchains;
