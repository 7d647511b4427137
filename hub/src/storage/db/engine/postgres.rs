//! PostgreSQL: a database that several hubs share.

use super::writer::{self, Outcomes, QUEUE, Write};
use super::{Row, Statement, Value, Writer, postgres_url, sql};
use crate::storage::db::leadership::LeaderLease;
use crate::storage::db::{StoreError, StoreResult};
use anyhow::Context;
use bytes::BytesMut;
use deadpool_postgres::{ClientWrapper, Manager, ManagerConfig, Object, Pool, PoolError, Runtime};
use futures_util::future::{BoxFuture, try_join_all};
use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};
use tokio_stream::StreamExt;

/// The table `migrations` has a row for each that the database has had.
const MIGRATIONS: &[&str] = &[
    include_str!("../../../../migrations/postgres/0001_initial.sql"),
    include_str!("../../../../migrations/postgres/0002_rights.sql"),
    include_str!("../../../../migrations/postgres/0003_columns_for_searches.sql"),
    include_str!("../../../../migrations/postgres/0004_compaction.sql"),
    include_str!("../../../../migrations/postgres/0005_agents.sql"),
    include_str!("../../../../migrations/postgres/0006_times_and_sums.sql"),
    include_str!("../../../../migrations/postgres/0007_automation.sql"),
    include_str!("../../../../migrations/postgres/0008_inbox.sql"),
    include_str!("../../../../migrations/postgres/0009_teams.sql"),
];
const MAX_READERS: usize = 8;
/// A server that is set to answer before its disk has a commit would lose what the hub has acknowledged.
/// A hub that froze in a transaction would keep its locks, and so the lease, from all others.
const FOR_WRITING: &str = "SET default_transaction_isolation = 'read committed';
    SET idle_in_transaction_session_timeout = '20s';
    SELECT set_config('synchronous_commit', 'on', FALSE) WHERE current_setting('synchronous_commit') = 'off'";

/// A connection outside the pool.
pub(crate) type Session = ClientWrapper;

#[derive(Clone)]
pub(crate) struct Postgres {
    pool: Pool,
    is_suitable: Arc<tokio::sync::OnceCell<()>>,
    /// What the server calls each connection of this process.
    pub(crate) name: String,
}

impl Postgres {
    /// It connects when it is first used.
    pub(crate) fn at(url: &str, extra_ca: &[PathBuf]) -> anyhow::Result<Self> {
        let (mut config, tls) = postgres_url::read(url, extra_ca).context("the setting `database`")?;
        let name = format!("muster {}", muster_common::base::ids::random_id());
        config.application_name(&name);
        let pool = Pool::builder(Manager::from_config(config, tls, ManagerConfig::default()))
            .max_size(MAX_READERS)
            .runtime(Runtime::Tokio1)
            // Several hosts are tried in turn.
            .create_timeout(Some(3 * postgres_url::CONNECT_TIMEOUT));
        Ok(Self { pool: pool.build()?, is_suitable: Arc::default(), name })
    }

    pub(crate) async fn session(&self) -> StoreResult<Session> {
        let session = Object::take(self.pool.get().await?);
        self.is_suitable.get_or_try_init(|| self.check(&session)).await?;
        session.batch_execute(FOR_WRITING).await?;
        Ok(session)
    }

    /// Refuses at the start what would otherwise fail in the middle of a night.
    async fn check(&self, session: &Session) -> StoreResult<()> {
        // A prepared statement would not get through a pooler.
        let ask = async |client: &Session, query| {
            let value = |message| match message {
                tokio_postgres::SimpleQueryMessage::Row(row) => row.get(0).map(str::to_owned),
                _ => None,
            };
            StoreResult::Ok(client.simple_query(query).await?.into_iter().find_map(value).unwrap_or_default())
        };
        let encoding = ask(session, "SHOW server_encoding").await?;
        if !["UTF8", "SQL_ASCII"].contains(&encoding.as_str()) {
            return Err(StoreError::Refused(format!(
                "the database's encoding is {encoding}, which cannot hold every prompt; make one with ENCODING 'UTF8'"
            )));
        }
        let (other, process) = (Object::take(self.pool.get().await?), "SELECT pg_backend_pid()");
        let (first, of_other, again) =
            (ask(session, process).await?, ask(&other, process).await?, ask(session, process).await?);
        if first == of_other || first != again {
            return Err(StoreError::Refused("the database is behind a pooler in transaction mode, and the hub needs sessions of its own; connect directly, or in session mode".into()));
        }
        Ok(())
    }

    pub(crate) async fn read<T: Send>(
        &self,
        query: Statement,
        read: fn(&Row) -> StoreResult<T>,
    ) -> StoreResult<Vec<T>> {
        let mut found = Vec::new();
        self.each_row(query, &mut |row| read(row).map(|item| found.push(item))).await?;
        Ok(found)
    }

    /// It is boxed, since every call that reads the database would otherwise hold room for it, also with SQLite.
    fn each_row<'a>(
        &'a self,
        query: Statement,
        take: &'a mut (dyn FnMut(&Row) -> StoreResult<()> + Send),
    ) -> BoxFuture<'a, StoreResult<()>> {
        Box::pin(async move {
            let client = self.pool.get().await?;
            let rows = client.query_raw(&prepare(&client, &query).await?, &query.values).await?;
            let (mut rows, mut room) = (std::pin::pin!(rows), query.max_bytes);
            while let Some(row) = rows.next().await.transpose()?
                && super::has_room_for(&Row::Postgres(&row), &mut room)?
            {
                take(&Row::Postgres(&row))?;
            }
            Ok(())
        })
    }

    /// Makes the tables of an empty database. Only a hub that leads may change those that exist.
    pub(crate) async fn migrate(session: &Session, is_leading: bool) -> StoreResult<()> {
        // Hubs that start together take turns. The number is arbitrary.
        let begin = "BEGIN; SELECT pg_advisory_xact_lock(7411);
            CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)";
        session.batch_execute(begin).await?;
        let done: i64 = session.query_one("SELECT COUNT(*) FROM migrations", &[]).await?.try_get(0)?;
        let due = MIGRATIONS.get(done as usize..);
        let due = due.ok_or_else(|| {
            StoreError::Refused("a newer Muster wrote the database; upgrade this one".into())
        })?;
        for (version, migration) in (done + 1..).zip(due).filter(|_| is_leading || done == 0) {
            session.batch_execute(migration).await?;
            execute(session, &sql("INSERT INTO migrations VALUES ($1)").integer(version)).await?;
        }
        Ok(session.batch_execute("COMMIT").await?)
    }

    /// Without a leader lease its writes are not fenced.
    pub(crate) fn start_writer(&self, leader_lease: Option<Arc<LeaderLease>>) -> Writer {
        let (database, (writer, mut queue)) = (self.clone(), Writer::new());
        tokio::spawn(async move {
            let (mut batch, mut session) = (Vec::new(), None);
            while queue.recv_many(&mut batch, QUEUE).await > 0 {
                let outcomes = database.write(&mut session, leader_lease.as_deref(), &batch).await;
                writer::answer(&mut batch, outcomes);
            }
        });
        writer
    }

    async fn write(
        &self,
        kept: &mut Option<Session>,
        leader_lease: Option<&LeaderLease>,
        batch: &[Write],
    ) -> Outcomes {
        leader_lease.map(LeaderLease::check).transpose()?;
        let session = match kept.take().filter(|session| !session.is_closed()) {
            Some(session) => session,
            None => self.session().await?,
        };
        // After a failure the session is dropped, which undoes its transaction.
        let outcomes = apply(&session, leader_lease, batch).await?;
        if let Err(error) = session.batch_execute("COMMIT").await {
            // It may yet take effect, after the hub has read what it takes to be the truth. A new epoch waits for it.
            leader_lease.inspect(|leader_lease| leader_lease.end("a commit went unanswered"));
            return Err(error.into());
        }
        *kept = Some(session);
        Ok(outcomes)
    }
}

async fn apply(session: &Session, leader_lease: Option<&LeaderLease>, batch: &[Write]) -> Outcomes {
    // The lock makes whoever takes the next epoch wait until this transaction has ended.
    let fence = leader_lease.map(|leader_lease| {
        sql("SELECT 1 FROM leader WHERE epoch = $1 FOR SHARE").integer(leader_lease.epoch)
    });
    let opening: Vec<_> = [sql("BEGIN")].into_iter().chain(fence).collect();
    if let (Some(leader_lease), [_, 0]) = (leader_lease, &pipeline(session, &opening).await?[..]) {
        leader_lease.end("another hub has taken over");
        return Err(writer::deposed());
    }
    let may_be_undone = |write: &Write| {
        write.statements.len() > 1 && write.statements.iter().any(|statement| statement.conflict.is_some())
    };
    let mut outcomes = Vec::new();
    for run in batch.chunk_by(|one, next| !may_be_undone(one) && !may_be_undone(next)) {
        if let [write] = run
            && may_be_undone(write)
        {
            outcomes.push(apply_or_undo(session, &write.statements).await?);
            continue;
        }
        let statements: Vec<_> = run.iter().flat_map(|write| &write.statements).collect();
        let mut counts = pipeline(session, statements).await?.into_iter();
        for write in run {
            let mut verdicts = write.statements.iter().zip(&mut counts);
            outcomes.push(verdicts.try_for_each(|(statement, count)| writer::judge(statement, count)));
        }
    }
    Ok(outcomes)
}

async fn apply_or_undo(session: &Session, statements: &[Statement]) -> StoreResult<StoreResult<()>> {
    session.batch_execute("SAVEPOINT one_write").await?;
    for statement in statements {
        if let Err(conflict) = writer::judge(statement, execute(session, statement).await?) {
            session.batch_execute("ROLLBACK TO one_write; RELEASE one_write").await?;
            return Ok(Err(conflict));
        }
    }
    Ok(Ok(session.batch_execute("RELEASE one_write").await?))
}

/// Sends all the statements before it waits for any. Returns how many rows each has changed or found.
async fn pipeline(
    session: &Session,
    statements: impl IntoIterator<Item = &Statement>,
) -> StoreResult<Vec<u64>> {
    let mut prepared = Vec::new();
    for statement in statements {
        prepared.push((prepare(session, statement).await?, &statement.values));
    }
    // Each is sent when it is first polled, and they are polled in order.
    let calls: Vec<_> =
        prepared.iter().map(|(statement, values)| session.execute_raw(statement, *values)).collect();
    Ok(try_join_all(calls).await?)
}

/// Returns how many rows it has changed or found.
pub(crate) async fn execute(session: &Session, statement: &Statement) -> StoreResult<u64> {
    Ok(session.execute_raw(&prepare(session, statement).await?, &statement.values).await?)
}

async fn prepare(session: &Session, statement: &Statement) -> StoreResult<tokio_postgres::Statement> {
    let types = statement.values.iter().map(|value| match value {
        Value::Integer(_) => Type::INT8,
        Value::Boolean(_) => Type::BOOL,
        Value::Text(_) => Type::TEXT,
        Value::Bytes(_) => Type::BYTEA,
    });
    Ok(session.prepare_typed_cached(&statement.sql, &types.collect::<Vec<_>>()).await?)
}

impl std::fmt::Debug for Value {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a value")
    }
}

impl ToSql for Value {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        match self {
            Self::Integer(integer) => integer.to_sql_checked(kind, out),
            Self::Boolean(boolean) => boolean.to_sql_checked(kind, out),
            // PostgreSQL has no NUL in text, and would fail the whole batch. In JSON it is spelt out, and so stays.
            Self::Text(Some(text)) if text.contains('\0') => {
                text.replace('\0', "\u{fffd}").to_sql_checked(kind, out)
            }
            Self::Text(text) => text.to_sql_checked(kind, out),
            Self::Bytes(bytes) => bytes.to_sql_checked(kind, out),
        }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

impl From<tokio_postgres::Error> for StoreError {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(answer) = error.as_db_error() else {
            let inner = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>()?.get_ref());
            let is_of_trust = inner.is_some_and(|inner| inner.is::<rustls::Error>());
            return match format!("{:#}", anyhow::Error::from(error)) {
                why if is_of_trust || why.contains("does not support TLS") => Self::Refused(format!(
                    "cannot trust the database: {why}; add sslrootcert=FILE to its URL, or sslmode=disable to do without TLS"
                )),
                why if why.starts_with("invalid configuration") => {
                    Self::Refused(format!("cannot use the database: {why}"))
                }
                why => Self::failed(format!("the database does not answer ({why})")),
            };
        };
        let is_of_login = answer.parsed_severity() == Some(Severity::Fatal)
            && (answer.code().code().starts_with("28") || *answer.code() == SqlState::INVALID_CATALOG_NAME);
        let is_of_rights =
            [SqlState::INSUFFICIENT_PRIVILEGE, SqlState::DUPLICATE_TABLE].contains(answer.code());
        // Its detail may repeat a row.
        let why = format!("the database says: {}", answer.message());
        if is_of_login || is_of_rights { Self::Refused(why) } else { Self::Failed(why) }
    }
}

impl From<PoolError> for StoreError {
    fn from(error: PoolError) -> Self {
        match error {
            PoolError::Backend(error) => error.into(),
            _ => Self::failed("the database does not answer"),
        }
    }
}
