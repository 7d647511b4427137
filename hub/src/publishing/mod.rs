//! Gets results to their forge. Each wish to publish is a row, which the publisher works off in the background.

mod branch;
mod closing;
mod delivery;
mod description;
mod destination;
mod feedback;
mod holds;
mod lineage;
mod publisher;
mod requests;
mod revision;
pub(crate) mod rows;

pub(crate) use branch::PublishedBranch;
pub(crate) use destination::Rules;
pub(crate) use publisher::run;
pub(crate) use requests::PublishOptions;
pub(crate) use revision::Plan;
