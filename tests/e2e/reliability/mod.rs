//! Crashes, full disks and old data.

pub(crate) mod backup;
pub(crate) mod chaos;
pub(crate) mod compatibility;
pub(crate) mod full_disk;
pub(crate) mod gc;
pub(crate) mod growth;
pub(crate) mod interruptions;
pub(crate) mod memory;
pub(crate) mod recovery;
