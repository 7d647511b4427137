//! Copies a SQLite database into PostgreSQL.

use super::engine::{Postgres, Session, Value, execute};
use anyhow::{Context, Result, ensure};
use muster_common::config::settings::Settings;
use rusqlite::{Connection, OpenFlags};
use std::path::Path;
use tokio_postgres::binary_copy::BinaryCopyInWriter;
use tokio_postgres::types::Type;

/// In the order in which they were made, so that a row comes after those that it refers to.
const TABLES: &str =
    "SELECT name FROM sqlite_schema WHERE type = 'table' AND name <> 'leader' ORDER BY rowid";

/// A transaction on a database that holds no hub, and that no hub can take meanwhile.
pub(crate) struct Transfer(Session);

impl Transfer {
    pub(crate) async fn begin(target: &Postgres) -> Result<Self> {
        let session = target.session().await?;
        Postgres::migrate(&session, false).await?;
        session.batch_execute("BEGIN; SET LOCAL idle_in_transaction_session_timeout = 0").await?;
        let lock = "SELECT 1 FROM lease WHERE expires_at < clock_timestamp() AND NOT EXISTS (SELECT 1 FROM authority) FOR UPDATE";
        ensure!(
            session.execute(lock, &[]).await? == 1,
            "that database holds a hub already, which this never overwrites; give an empty one"
        );
        Ok(Self(session))
    }

    /// `source` must be migrated, and have no writer. Returns how many rows there were.
    pub(crate) async fn copy(&self, source: &Path) -> Result<u64> {
        let source = Connection::open_with_flags(source, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        let tables: Vec<String> =
            source.prepare(TABLES)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
        let mut rows = 0;
        for table in tables {
            rows += self
                .copy_table(&source, &table)
                .await
                .with_context(|| format!("cannot copy the table {table}"))?;
        }
        Ok(rows)
    }

    async fn copy_table(&self, source: &Connection, table: &str) -> Result<u64> {
        let mut select = source.prepare(&format!("SELECT * FROM {table}"))?;
        let columns = select.column_names().join(", ");
        let described = self.0.prepare(&format!("SELECT {columns} FROM {table}")).await?;
        let types: Vec<_> = described.columns().iter().map(|column| column.type_().clone()).collect();
        let sink = self.0.copy_in(&format!("COPY {table} ({columns}) FROM STDIN BINARY")).await?;
        let mut writer = std::pin::pin!(BinaryCopyInWriter::new(sink, &types));
        let (mut rows, mut read) = (select.query([])?, 0);
        while let Some(row) = rows.next()? {
            let value = |(place, kind): (usize, &Type)| match *kind {
                Type::INT8 => row.get(place).map(Value::Integer),
                Type::BOOL => row.get(place).map(Value::Boolean),
                Type::BYTEA => row.get(place).map(Value::Bytes),
                _ => row.get(place).map(Value::Text),
            };
            let values: Vec<_> = types.iter().enumerate().map(value).collect::<Result<_, _>>()?;
            writer.as_mut().write_raw(&values).await?;
            read += 1;
        }
        let written = writer.finish().await?;
        ensure!(written == read, "{written} of its {read} rows arrived");
        Ok(read)
    }

    pub(crate) async fn commit(self, settings: &Settings) -> Result<()> {
        execute(&self.0, &super::cluster_settings::update(settings)).await?;
        Ok(self.0.batch_execute("ANALYZE; COMMIT").await?)
    }
}
