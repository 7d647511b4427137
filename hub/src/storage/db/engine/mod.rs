//! What differs between SQLite and PostgreSQL. The rest of the store gives both the same statements.

mod postgres;
mod postgres_url;
mod sqlite;
mod statement;
mod writer;

pub(crate) use postgres::{Postgres, Session, execute};
pub(crate) use sqlite::Sqlite;
pub(crate) use statement::{MAX_LIST, Statement, Value, sql};
pub(crate) use writer::Writer;

use super::{StoreError, StoreResult};
use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

#[derive(Clone)]
pub(crate) enum Readers {
    Sqlite(Arc<Sqlite>),
    Postgres(Postgres),
}

pub(crate) enum Row<'a> {
    Sqlite(&'a rusqlite::Row<'a>),
    Postgres(&'a tokio_postgres::Row),
}

/// A column's name or place.
pub(crate) trait Column: rusqlite::RowIndex + tokio_postgres::row::RowIndex + Display {}
impl<T: rusqlite::RowIndex + tokio_postgres::row::RowIndex + Display> Column for T {}

pub(crate) trait Cell:
    rusqlite::types::FromSql + tokio_postgres::types::FromSqlOwned + Send + 'static
{
}
impl<T: rusqlite::types::FromSql + tokio_postgres::types::FromSqlOwned + Send + 'static> Cell for T {}

impl Row<'_> {
    pub(crate) fn get<T: Cell>(&self, column: impl Column) -> StoreResult<T> {
        match self {
            Self::Sqlite(row) => Ok(row.get(column)?),
            Self::Postgres(row) => Ok(row.try_get(column)?),
        }
    }

    pub(crate) fn number<T: TryFrom<i64, Error: Display>>(&self, column: impl Column) -> StoreResult<T> {
        self.get::<i64>(column)?.try_into().map_err(StoreError::failed)
    }

    fn text(&self, column: impl Column) -> StoreResult<Option<&str>> {
        match self {
            Self::Sqlite(row) => Ok(row.get_ref(column)?.as_str_or_null()?),
            Self::Postgres(row) => Ok(row.try_get(column)?),
        }
    }

    pub(crate) fn parsed<T: FromStr<Err: Display>>(&self, column: impl Column) -> StoreResult<T> {
        present(self.optional(column)?)
    }

    pub(crate) fn optional<T: FromStr<Err: Display>>(&self, column: impl Column) -> StoreResult<Option<T>> {
        self.text(column)?.map(str::parse).transpose().map_err(StoreError::failed)
    }

    pub(crate) fn json<T: serde::de::DeserializeOwned>(&self, column: impl Column) -> StoreResult<T> {
        present(self.optional_json(column)?)
    }

    pub(crate) fn optional_json<T: serde::de::DeserializeOwned>(
        &self,
        column: impl Column,
    ) -> StoreResult<Option<T>> {
        Ok(self.text(column)?.map(serde_json::from_str).transpose()?)
    }
}

/// Counts a row against [`Statement::max_bytes`], and returns whether there was any room left for it.
fn has_room_for(row: &Row, room: &mut Option<usize>) -> StoreResult<bool> {
    let Some(left) = room else { return Ok(true) };
    let had_room = *left > 0;
    *left = left.saturating_sub(row.text(0)?.map_or(0, str::len));
    Ok(had_room)
}

fn present<T>(found: Option<T>) -> StoreResult<T> {
    found.ok_or_else(|| StoreError::failed("a value is missing in the database"))
}

impl super::Db {
    pub(crate) async fn all<T: Send + 'static>(
        &self,
        query: Statement,
        read: fn(&Row) -> StoreResult<T>,
    ) -> StoreResult<Vec<T>> {
        match &self.readers {
            Readers::Sqlite(database) => database.scan(query, read).await,
            Readers::Postgres(database) => database.read(query, read).await,
        }
    }

    /// As [`Self::all`], but it ends once the text in the first column has passed that many bytes.
    pub(crate) async fn all_within<T: Send + 'static>(
        &self,
        query: Statement,
        max_bytes: usize,
        read: fn(&Row) -> StoreResult<T>,
    ) -> StoreResult<Vec<T>> {
        self.all(Statement { max_bytes: Some(max_bytes), ..query }, read).await
    }

    /// For a few rows that are found by their key. With SQLite that takes microseconds, and handing it to another
    /// thread takes ten times as long.
    pub(crate) async fn by_key<T: Send>(
        &self,
        query: Statement,
        read: fn(&Row) -> StoreResult<T>,
    ) -> StoreResult<Vec<T>> {
        match &self.readers {
            Readers::Sqlite(database) => database.read(&query, read),
            Readers::Postgres(database) => database.read(query, read).await,
        }
    }

    /// As [`Self::by_key`].
    pub(crate) async fn one<T: Send>(
        &self,
        query: Statement,
        read: fn(&Row) -> StoreResult<T>,
    ) -> StoreResult<Option<T>> {
        Ok(self.by_key(query, read).await?.pop())
    }

    /// For a query that may scan, and always gives one row.
    pub(crate) async fn total<T: Send + 'static>(
        &self,
        query: Statement,
        read: fn(&Row) -> StoreResult<T>,
    ) -> StoreResult<T> {
        present(self.all(query, read).await?.pop())
    }
}
