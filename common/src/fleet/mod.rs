//! Nodes, people and what each may do.

pub mod attestation;
pub mod audit;
pub mod doctor;
pub mod feature;
pub mod lease;
pub mod node;
pub mod posture;
pub mod role;
pub mod shell;
pub mod token;
