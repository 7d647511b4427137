//! Browsers: sign-in links, and the sessions that they become.

use crate::access::audit::AuditTarget;
use crate::access::{Access, Action, Actor, PeerKey};
use crate::storage::db::engine::sql;
use crate::storage::db::{StoreError, StoreResult};
use jiff::{SignedDuration, Timestamp};
use muster_common::Error;
use muster_common::base::ids::{Name, random_id};
use muster_common::base::keys;

pub(crate) const LINK_LIFETIME: SignedDuration = SignedDuration::from_mins(5);
pub(crate) const SESSION_LIFETIME: SignedDuration = SignedDuration::from_hours(7 * 24);

pub(crate) fn new_secret() -> StoreResult<String> {
    keys::random_secret::<32>().map(hex::encode).map_err(StoreError::failed)
}

pub(crate) fn digest(secret: &str) -> String {
    keys::sha256_hex(secret.as_bytes())
}

impl Access {
    /// Returns the secret of a link that leads to the page, and when the link expires.
    pub(crate) async fn create_link(
        &self,
        caller: &Actor,
        page: impl Future<Output = Result<String, Error>>,
    ) -> Result<(String, Timestamp), Error> {
        caller
            .audited(Action::OpenConsole, AuditTarget::named(&caller.name), async {
                let (secret, expires_at) = (new_secret()?, crate::clock::now() + LINK_LIFETIME);
                self.add_sign_in_link(&digest(&secret), &caller.key.sha256, &page.await?, expires_at).await?;
                Ok((secret, expires_at))
            })
            .await
    }

    /// `None` if the link has been used or has expired.
    pub(crate) async fn page_of_link(&self, link: &str) -> StoreResult<Option<String>> {
        Ok(self.console_secret(&digest(link)).await?.and_then(|(_, page)| page))
    }

    /// Uses the link up, and returns the secret of the new session. `None` if somebody else was first.
    pub(crate) async fn sign_in(&self, link: &str) -> StoreResult<Option<String>> {
        let secret = new_secret()?;
        match self
            .start_session(&digest(link), &digest(&secret), crate::clock::now() + SESSION_LIFETIME)
            .await
        {
            Err(StoreError::Conflict(_)) => Ok(None),
            started => started.map(|()| Some(secret)),
        }
    }

    /// For somebody who has signed in by OpenID Connect, and so has no key. Returns the session's secret.
    pub(crate) async fn start_session_of(&self, person: &Name) -> StoreResult<String> {
        // A row among the keys lets the session end in all the ways that any other does.
        let (secret, key, now) = (new_secret()?, format!("browser-{}", random_id()), crate::clock::now());
        let add_key = sql("INSERT INTO public_keys (sha256, kind, name)
             SELECT $1, kind, name FROM principals WHERE kind = 'person' AND name = $2 AND NOT revoked");
        let insert =
            sql("INSERT INTO console_sessions (secret_sha256, key_sha256, expires_at) VALUES ($1, $2, $3)");
        let statements = vec![
            sql("DELETE FROM console_sessions WHERE expires_at <= $1").integer(now.as_millisecond()),
            sql(
                "DELETE FROM public_keys WHERE sha256 LIKE 'browser-%' AND sha256 NOT IN (SELECT key_sha256 FROM console_sessions)",
            ),
            add_key.text(&key).text(person).or_conflict(format!("{person} has been revoked")),
            insert.text(digest(&secret)).text(&key).integer((now + SESSION_LIFETIME).as_millisecond()),
        ];
        self.db.write(statements).await.map(|()| secret)
    }

    /// The key of the login that the session came from. `None` once the session has ended.
    pub(crate) async fn key_of_session(&self, secret: &str) -> StoreResult<Option<PeerKey>> {
        let session = self.console_secret(&digest(secret)).await?.filter(|(_, page)| page.is_none());
        Ok(session.map(|(sha256, _)| PeerKey { sha256, expires: i64::MAX, ..PeerKey::default() }))
    }

    pub(crate) async fn sign_out(&self, secret: &str) -> StoreResult<()> {
        self.db
            .write(vec![sql("DELETE FROM console_sessions WHERE secret_sha256 = $1").text(digest(secret))])
            .await
    }

    async fn add_sign_in_link(
        &self,
        secret_sha256: &str,
        key_sha256: &str,
        page: &str,
        expires_at: Timestamp,
    ) -> StoreResult<()> {
        let sweep = sql("DELETE FROM console_sessions WHERE expires_at <= $1")
            .integer(crate::clock::now().as_millisecond());
        let insert =
            sql("INSERT INTO console_sessions (secret_sha256, key_sha256, page, expires_at) VALUES ($1, $2, $3, $4)")
                .text(secret_sha256)
                .text(key_sha256)
                .text(page)
                .integer(expires_at.as_millisecond());
        self.db.write(vec![sweep, insert]).await
    }

    /// The key behind a secret that still counts, and its page if it is a link's.
    async fn console_secret(&self, secret_sha256: &str) -> StoreResult<Option<(String, Option<String>)>> {
        let query =
            sql("SELECT key_sha256, page FROM console_sessions JOIN public_keys ON sha256 = key_sha256
             WHERE secret_sha256 = $1 AND expires_at > $2");
        let query = query.text(secret_sha256).integer(crate::clock::now().as_millisecond());
        self.db.one(query, |row| Ok((row.get(0)?, row.get(1)?))).await
    }

    /// Turns a link into a session with another secret. Only the first to try succeeds.
    async fn start_session(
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
        self.db.write(vec![update.or_conflict("the link has been used already")]).await
    }
}
