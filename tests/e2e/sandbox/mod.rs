//! What a job can reach and use.

pub(crate) mod confinement;
pub(crate) mod containers;
pub(crate) mod devcontainers;
pub(crate) mod direct;
pub(crate) mod egress;
pub(crate) mod hazards;
pub(crate) mod images;
pub(crate) mod real_projects;
pub(crate) mod resources;
pub(crate) mod services;
pub(crate) mod spares;
pub(crate) mod toolchains;
