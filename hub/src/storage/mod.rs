//! The database, the blobs, the events, and the key under which secrets are stored.

pub(crate) mod blobs;
pub(crate) mod db;
pub(crate) mod events;
pub(crate) mod freed;
pub(crate) mod hub_addresses;
pub(crate) mod master_key;

pub(crate) use db::Db;

/// The handles on all that the hub stores.
#[derive(Clone)]
pub(crate) struct Storage {
    pub db: Db,
    pub blobs: blobs::Blobs,
    pub events: events::EventLog,
    pub freed: freed::Freed,
}

impl Storage {
    pub(crate) fn new(db: Db, blobs: blobs::Blobs) -> Self {
        Self {
            events: events::EventLog::new(db.clone()),
            freed: freed::Freed::new(db.clone(), blobs.clone()),
            db,
            blobs,
        }
    }
}
