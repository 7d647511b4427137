//! What a person types, and the hub and the node that their own machine runs for them.

mod first_job;
mod local_fleet;
mod typing;
