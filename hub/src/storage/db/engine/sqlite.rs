//! SQLite: a file that one hub uses.

use super::writer::{self, Outcomes, QUEUE, Write};
use super::{Row, Statement, Value, Writer, sql};
use crate::storage::db::{StoreError, StoreResult};
use muster_common::base::disk::Reserve;
use parking_lot::{Mutex, MutexGuard};
use rusqlite::{CachedStatement, Connection, OpenFlags};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::sync::Semaphore;

/// The database's `user_version` says how many of them it has had.
const MIGRATIONS: &[&str] = &[
    include_str!("../../../../migrations/sqlite/0001_initial.sql"),
    include_str!("../../../../migrations/sqlite/0002_lighter_jobs.sql"),
    include_str!("../../../../migrations/sqlite/0003_events.sql"),
    include_str!("../../../../migrations/sqlite/0004_console.sql"),
    include_str!("../../../../migrations/sqlite/0005_rights.sql"),
    include_str!("../../../../migrations/sqlite/0006_columns_for_searches.sql"),
    include_str!("../../../../migrations/sqlite/0007_compaction.sql"),
    include_str!("../../../../migrations/sqlite/0008_agents.sql"),
    include_str!("../../../../migrations/sqlite/0009_times_and_sums.sql"),
    include_str!("../../../../migrations/sqlite/0010_automation.sql"),
    include_str!("../../../../migrations/sqlite/0011_inbox.sql"),
    include_str!("../../../../migrations/sqlite/0012_teams.sql"),
];
/// On macOS a plain fsync stops at the drive's cache. The page cache, in KiB, fills only as the database is used.
const FOR_WRITING: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
    PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY; PRAGMA cache_size = -16384; PRAGMA secure_delete = ON";
/// It is small, since every write empties it.
const FOR_READING: &str = "PRAGMA cache_size = -256";
/// Large enough to cache every statement that the hub prepares.
const PREPARED_STATEMENTS: usize = 128;
const MAX_SCANS: usize = 4;

pub(crate) struct Sqlite {
    path: PathBuf,
    idle: Mutex<Vec<Connection>>,
    scans: Arc<Semaphore>,
}

impl Sqlite {
    /// Makes or migrates the database, and takes the next leader epoch, which fences every earlier writer.
    pub(crate) fn open(path: &Path) -> anyhow::Result<(Self, Writer)> {
        let connection = Connection::open(path)?;
        connection.execute_batch(FOR_WRITING)?;
        connection.set_prepared_statement_cache_capacity(PREPARED_STATEMENTS);
        connection.execute_batch("BEGIN IMMEDIATE")?;
        migrate(&connection)?;
        connection.execute_batch("UPDATE leader SET epoch = epoch + 1")?;
        let epoch = current_epoch(&connection)?;
        connection.execute_batch("COMMIT")?;

        // With a thread of its own, a batch costs one change of thread, and not two a statement.
        let (writer, mut queue) = Writer::new();
        let reserve = Reserve::in_folder(path.parent().unwrap_or(path));
        std::thread::Builder::new().name("writer".to_owned()).spawn(move || {
            let mut batch = Vec::new();
            while queue.blocking_recv_many(&mut batch, QUEUE) > 0 {
                let mut outcomes = commit_or_roll_back(&connection, epoch, &batch);
                // A full disk must not block the cancel or the removal that would make room.
                if outcomes.is_err() && reserve.release_if_full() {
                    outcomes = commit_or_roll_back(&connection, epoch, &batch);
                }
                writer::answer(&mut batch, outcomes);
            }
        })?;
        let scans = Arc::new(Semaphore::new(MAX_SCANS));
        Ok((Self { path: path.to_owned(), idle: Mutex::default(), scans }, writer))
    }

    pub(super) async fn scan<T: Send + 'static>(
        self: &Arc<Self>,
        query: Statement,
        read: fn(&Row) -> StoreResult<T>,
    ) -> StoreResult<Vec<T>> {
        let (database, turn) = (self.clone(), self.scans.clone().acquire_owned().await);
        muster_common::base::blocking::run(move || (database.read(&query, read), turn).0).await?
    }

    pub(super) fn read<T>(&self, query: &Statement, read: fn(&Row) -> StoreResult<T>) -> StoreResult<Vec<T>> {
        let idle = self.idle().pop();
        let (connection, mut found) = (idle.map_or_else(|| self.connect(), Ok)?, Vec::new());
        let outcome = each_row(&connection, query, &mut |row| read(row).map(|item| found.push(item)));
        self.idle().push(connection);
        outcome.map(|()| found)
    }

    /// Leaves no copy of deleted rows in the write-ahead log, nor in a database of up to that size.
    pub(crate) fn purge(&self, max_bytes: u64) -> StoreResult<()> {
        let connection = Connection::open(&self.path)?;
        if self.path.metadata()?.len() <= max_bytes {
            // This takes as much room again, and the deleted rows have been overwritten in any case.
            let _ = connection.execute_batch("VACUUM");
        }
        Ok(connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.idle.lock()
    }

    fn connect(&self) -> StoreResult<Connection> {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(&self.path, flags)?;
        connection.set_prepared_statement_cache_capacity(PREPARED_STATEMENTS);
        connection.execute_batch(FOR_READING)?;
        Ok(connection)
    }
}

fn each_row(
    connection: &Connection,
    query: &Statement,
    take: &mut dyn FnMut(&Row) -> StoreResult<()>,
) -> StoreResult<()> {
    let (mut prepared, mut room) = (bound(connection, query)?, query.max_bytes);
    let mut rows = prepared.raw_query();
    while let Some(row) = rows.next()?.map(Row::Sqlite)
        && super::has_room_for(&row, &mut room)?
    {
        take(&row)?;
    }
    Ok(())
}

fn migrate(connection: &Connection) -> anyhow::Result<()> {
    let done: usize = connection.query_row("PRAGMA user_version", [], |row| row.get(0))?;
    let due =
        MIGRATIONS.get(done..).ok_or_else(|| anyhow::anyhow!("a newer Muster wrote it; upgrade this one"))?;
    due.iter().try_for_each(|migration| connection.execute_batch(migration))?;
    Ok(connection.pragma_update(None, "user_version", MIGRATIONS.len())?)
}

fn bound<'a>(connection: &'a Connection, statement: &Statement) -> StoreResult<CachedStatement<'a>> {
    let mut prepared = connection.prepare_cached(&statement.sql)?;
    // To SQLite `$2` is a name, whose place is that of its first use.
    for place in 1..=prepared.parameter_count() {
        let number = prepared.parameter_name(place).and_then(|name| name.get(1..)?.parse::<usize>().ok());
        match number.and_then(|number| statement.values.get(number.checked_sub(1)?)) {
            Some(Value::Integer(integer)) => prepared.raw_bind_parameter(place, integer)?,
            Some(Value::Boolean(boolean)) => prepared.raw_bind_parameter(place, boolean)?,
            Some(Value::Text(text)) => prepared.raw_bind_parameter(place, text)?,
            Some(Value::Bytes(bytes)) => prepared.raw_bind_parameter(place, bytes)?,
            None => return Err(StoreError::failed(format!("a value is missing for: {}", statement.sql))),
        }
    }
    Ok(prepared)
}

fn current_epoch(connection: &Connection) -> StoreResult<i64> {
    Ok(connection.prepare_cached("SELECT epoch FROM leader")?.query_row([], |row| row.get(0))?)
}

fn commit_or_roll_back(connection: &Connection, epoch: i64, batch: &[Write]) -> Outcomes {
    let outcomes = commit(connection, epoch, batch);
    // SQLite ends a transaction by itself when the disk is full.
    if !connection.is_autocommit() {
        let _ = execute(connection, &sql("ROLLBACK"));
    }
    outcomes
}

fn commit(connection: &Connection, epoch: i64, batch: &[Write]) -> Outcomes {
    execute(connection, &sql("BEGIN IMMEDIATE"))?;
    if current_epoch(connection)? != epoch {
        return Err(writer::deposed());
    }
    let outcomes =
        batch.iter().map(|write| apply(connection, &write.statements)).collect::<StoreResult<_>>()?;
    execute(connection, &sql("COMMIT"))?;
    Ok(outcomes)
}

fn apply(connection: &Connection, statements: &[Statement]) -> StoreResult<StoreResult<()>> {
    let may_be_undone = statements.iter().skip(1).any(|statement| statement.conflict.is_some());
    if !may_be_undone {
        return apply_until_conflict(connection, statements);
    }
    execute(connection, &sql("SAVEPOINT one_write"))?;
    let outcome = apply_until_conflict(connection, statements)?;
    if outcome.is_err() {
        execute(connection, &sql("ROLLBACK TO one_write"))?;
    }
    execute(connection, &sql("RELEASE one_write"))?;
    Ok(outcome)
}

fn apply_until_conflict(connection: &Connection, statements: &[Statement]) -> StoreResult<StoreResult<()>> {
    for statement in statements {
        if let Err(conflict) = writer::judge(statement, execute(connection, statement)?) {
            return Ok(Err(conflict));
        }
    }
    Ok(Ok(()))
}

/// Returns how many rows it changed.
fn execute(connection: &Connection, statement: &Statement) -> StoreResult<u64> {
    Ok(bound(connection, statement)?.raw_execute()? as u64)
}
