//! Rows about browsers: sign-in links, and the sessions that they become.

use crate::storage::store::engine::sql;
use crate::storage::store::{Store, StoreResult};
use jiff::Timestamp;

impl Store {
    pub(crate) async fn add_sign_in_link(
        &self,
        secret_sha256: &str,
        key_sha256: &str,
        page: &str,
        expires_at: Timestamp,
    ) -> StoreResult<()> {
        let sweep = sql("DELETE FROM console_sessions WHERE expires_at <= $1")
            .integer(Timestamp::now().as_millisecond());
        let insert =
            sql("INSERT INTO console_sessions (secret_sha256, key_sha256, page, expires_at) VALUES ($1, $2, $3, $4)")
                .text(secret_sha256)
                .text(key_sha256)
                .text(page)
                .integer(expires_at.as_millisecond());
        self.writer.write(vec![sweep, insert]).await
    }

    /// The key behind a secret that still counts, and its page if it is a link's.
    pub(crate) async fn console_secret(
        &self,
        secret_sha256: &str,
    ) -> StoreResult<Option<(String, Option<String>)>> {
        let query =
            sql("SELECT key_sha256, page FROM console_sessions JOIN public_keys ON sha256 = key_sha256
             WHERE secret_sha256 = $1 AND expires_at > $2");
        let query = query.text(secret_sha256).integer(Timestamp::now().as_millisecond());
        self.readers.one(query, |row| Ok((row.get(0)?, row.get(1)?))).await
    }

    /// Turns a link into a session with another secret. Only the first to try succeeds.
    pub(crate) async fn start_session(
        &self,
        link_sha256: &str,
        session_sha256: &str,
        expires_at: Timestamp,
    ) -> StoreResult<()> {
        let update = sql("UPDATE console_sessions SET secret_sha256 = $1, page = NULL, expires_at = $2
             WHERE secret_sha256 = $3 AND page IS NOT NULL")
        .text(session_sha256)
        .integer(expires_at.as_millisecond())
        .text(link_sha256);
        self.writer.write(vec![update.or_conflict("the link has been used already")]).await
    }

    pub(crate) async fn end_session(&self, secret_sha256: &str) -> StoreResult<()> {
        self.writer
            .write(vec![sql("DELETE FROM console_sessions WHERE secret_sha256 = $1").text(secret_sha256)])
            .await
    }
}
