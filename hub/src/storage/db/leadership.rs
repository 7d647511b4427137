//! Which of the hubs that share a database leads.
//!
//! The lease only says when another hub may take over. What keeps a deposed leader from writing is the epoch.

use super::engine::{Postgres, Session, execute, sql};
use super::{Db, StoreError, StoreResult};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::Instant;

/// The time of day on the database's machine is the only one that counts.
const EXTEND: &str = "expires_at = clock_timestamp() + $1 * interval '1 millisecond'";

/// This hub's time as the leader. Once it has ended it never goes on.
pub(crate) struct LeaderLease {
    pub(super) epoch: i64,
    database: Postgres,
    /// Until when it holds, or why it has ended.
    state: watch::Sender<Result<Instant, String>>,
}

impl LeaderLease {
    pub(crate) fn check(&self) -> StoreResult<()> {
        match &*self.state.borrow() {
            Ok(end) if Instant::now() < *end => Ok(()),
            _ => Err(StoreError::failed("this hub no longer leads")),
        }
    }

    pub(super) fn end(&self, why: &str) {
        self.state
            .send_if_modified(|state| state.is_ok() && std::mem::replace(state, Err(why.to_owned())).is_ok());
    }

    /// Returns why.
    pub(crate) async fn ended(&self) -> String {
        let mut state = self.state.subscribe();
        loop {
            let end = match state.borrow_and_update().clone() {
                Ok(end) => end,
                Err(why) => return why,
            };
            if tokio::time::timeout_at(end, state.changed()).await.is_err() && self.check().is_err() {
                self.end("its lease has run out");
            }
        }
    }

    /// Lets another hub take over at once.
    pub(crate) async fn resign(&self) -> StoreResult<()> {
        self.end("it has resigned");
        let release = sql("UPDATE lease SET expires_at = '-infinity' WHERE epoch = $1").integer(self.epoch);
        execute(&self.database.session().await?, &release).await.map(drop)
    }

    async fn keep_renewing(self: Arc<Self>, mut session: Session, length: Duration) {
        let renew = sql(format!("UPDATE lease SET {EXTEND} WHERE epoch = $2 AND expires_at > '-infinity'"));
        let renew = renew.integer(length.as_millis() as i64).integer(self.epoch);
        loop {
            tokio::time::sleep(length / 5).await;
            let asked = Instant::now();
            if self.check().is_err() {
                return;
            }
            let renewed = async {
                if session.is_closed() {
                    session = self.database.session().await?;
                }
                execute(&session, &renew).await
            };
            match renewed.await {
                Ok(0) => return self.end("another hub has taken over"),
                Ok(_) => self.state.send_modify(|state| match state {
                    Ok(end) if Instant::now() < *end => *end = good_until(asked, length),
                    _ => {}
                }),
                Err(error) => tracing::warn!("cannot renew the lease: {error}"),
            }
        }
    }
}

/// Counted from before the database counts, and with a tenth left for clocks that run apart.
fn good_until(asked: Instant, length: Duration) -> Instant {
    asked + length / 10 * 9
}

/// A hub that does not lead, with its connection.
pub(crate) struct Candidate {
    database: Postgres,
    session: Session,
}

impl Candidate {
    pub(crate) async fn connect(database: &Postgres) -> StoreResult<Self> {
        let session = database.session().await?;
        Postgres::migrate(&session, false).await?;
        Ok(Self { database: database.clone(), session })
    }

    /// Its writes are not fenced, so they must be only such as no leader holds in memory.
    pub(crate) fn db(&self) -> Db {
        Db::on_postgres(&self.database, None)
    }

    pub(crate) async fn is_lease_free(&self) -> StoreResult<bool> {
        Ok(execute(&self.session, &sql("SELECT 1 FROM lease WHERE expires_at < clock_timestamp()")).await?
            > 0)
    }

    /// `None` if another hub holds the lease after all.
    pub(crate) async fn take_over(self, length: Duration) -> StoreResult<Option<(Db, Arc<LeaderLease>)>> {
        let Self { database, session } = self;
        Postgres::migrate(&session, false).await?;
        // A leader that is frozen in a transaction would hold its locks for ever.
        let evict = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity, lease
            WHERE application_name = holder AND holder <> current_setting('application_name')
            AND usename = current_user AND expires_at < clock_timestamp()";
        session.batch_execute(&format!("{evict}; BEGIN; SET LOCAL lock_timeout = '2s'")).await?;
        let take = sql(format!(
            "UPDATE lease SET {EXTEND}, holder = $2, epoch = epoch + 1 WHERE expires_at < clock_timestamp()"
        ));
        let asked = Instant::now();
        if execute(&session, &take.integer(length.as_millis() as i64).text(&database.name)).await? == 0 {
            return Ok(None);
        }
        let fence = "UPDATE leader SET epoch = (SELECT epoch FROM lease) RETURNING epoch";
        let epoch = session.query_one(fence, &[]).await?.try_get(0)?;
        session.batch_execute("COMMIT").await?;

        let state = watch::Sender::new(Ok(good_until(asked, length)));
        let leader_lease = Arc::new(LeaderLease { epoch, database: database.clone(), state });
        tokio::spawn(leader_lease.clone().keep_renewing(session, length));
        let store = Db::on_postgres(&database, Some(leader_lease.clone()));
        let opened = async { Postgres::migrate(&database.session().await?, true).await };
        opened.await.inspect_err(|_| leader_lease.end("it could not start"))?;
        Ok(Some((store, leader_lease)))
    }
}

impl Db {
    /// For a hub that acts on what it has in memory. It is always so for SQLite.
    pub(crate) fn check_leading(&self) -> StoreResult<()> {
        self.leader_lease.as_deref().map_or(Ok(()), LeaderLease::check)
    }
}
