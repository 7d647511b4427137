//! The manual and the layers, against the code.

pub(crate) mod layers;
pub(crate) mod manual;
mod tutorial;
