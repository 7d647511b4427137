//! The database, the blobs, and the key under which secrets are stored in them.

pub(crate) mod blobs;
pub(crate) mod events;
pub(crate) mod master_key;
pub(crate) mod store;
