//! Copies of a SQLite database. Nothing here takes the leader's epoch, so a hub may be running.

use super::{StoreError, StoreResult};
use rusqlite::{Connection, OpenFlags};
use std::path::Path;

/// Copies every table as of one moment. Returns how many jobs there are, and how many of them are unfinished.
pub(crate) fn take(database: &Path, copy: &Path) -> StoreResult<(u64, u64)> {
    let live = Connection::open_with_flags(database, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    live.execute("VACUUM INTO $1", [copy.to_string_lossy()])?;

    // Marked in the copy itself, so that they are safe however it comes to be used.
    let mark = "UPDATE jobs SET record = json_set(record, '$.is_restored', json('true')) WHERE active";
    let copy = Connection::open(copy)?;
    copy.execute("UPDATE schedules SET history = json_set(history, '$.is_restored', json('true'))", [])?;
    // A hub of an earlier release, which may still be running, has no such table.
    if copy.prepare("SELECT 1 FROM automations").is_ok() {
        let why = "it comes from a backup, and may have done more since; once resumed, it may do that again";
        copy.execute("UPDATE automations SET state = 'paused', reason = $1 WHERE state = 'active'", [why])?;
    }
    let unfinished = copy.execute(mark, [])?;
    Ok((copy.query_row("SELECT COUNT(*) FROM jobs", [], |row| row.get(0))?, unfinished as u64))
}

/// Checks the copy's structure, and returns its authority's sealed key.
pub(crate) fn examine(copy: &Path) -> StoreResult<Vec<u8>> {
    let copy = Connection::open_with_flags(copy, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let verdict: String = copy.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    if verdict != "ok" {
        return Err(StoreError::failed(verdict));
    }
    Ok(copy.query_row("SELECT sealed_key FROM authority", [], |row| row.get(0))?)
}
