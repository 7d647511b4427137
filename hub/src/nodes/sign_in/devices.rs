//! Logs a terminal in: it shows a code, and somebody who has signed in to the console confirms that. The hub gives
//! out the codes itself, since many providers have none.

use super::{SignIn, TIME_TO_SIGN_IN};
use crate::access::audit::AuditTarget;
use crate::access::people::TokenRow;
use crate::access::sessions::{digest, new_secret};
use crate::access::{Action, Actor, RequestInfo};
use crate::storage::db::engine::sql;
use jiff::SignedDuration;
use muster_common::base::ids::{Name, random_id};
use muster_common::base::keys::sha256;
use muster_common::{Error, Result};

/// With no vowels a code spells no word, and with no digits nothing is mistaken for a letter.
const LETTERS: &[u8; 20] = b"BCDFGHJKLMNPQRSTVWXZ";
const MAX_FROM_AN_ADDRESS: u32 = 100;
const MAX_WAITING: u32 = 10_000;
const TIME_TO_ENROL: SignedDuration = SignedDuration::from_mins(2);

/// As in `BCDF-GHJK`, from however somebody has typed it.
fn plain(typed: &str) -> String {
    let mut code =
        String::from_iter(typed.chars().filter(char::is_ascii_alphanumeric).take(16)).to_uppercase();
    code.insert(code.len().min(4), '-');
    code
}

fn no_such_code() -> Error {
    Error::not_found("no terminal waits with that code")
        .hint("check it, or run `muster login URL` again")
        .in_field("code")
}

impl SignIn {
    /// Returns the secret that the terminal keeps, and the code that it shows.
    pub(crate) async fn new_device(&self, origin: &RequestInfo) -> Result<(String, String)> {
        self.provider()?;
        let (secret, now) = (new_secret()?, crate::clock::now());
        let letters = sha256(format!("code {secret}").as_bytes())
            .map(|byte| char::from(LETTERS[usize::from(byte) % LETTERS.len()]));
        let code = plain(&String::from_iter(&letters[..8]));
        let insert = sql("INSERT INTO device_codes (secret_sha256, code, address, expires_at) SELECT $1, $2, $3, $4
             WHERE (SELECT COUNT(*) FROM device_codes WHERE address = $3) < $5 AND (SELECT COUNT(*) FROM device_codes) < $6
             ON CONFLICT DO NOTHING");
        let insert = insert.text(digest(&secret)).text(&code).text(origin.address.to_canonical());
        let insert = insert
            .integer((now + TIME_TO_SIGN_IN).as_millisecond())
            .integer(MAX_FROM_AN_ADDRESS)
            .integer(MAX_WAITING);
        let sweep = sql("DELETE FROM device_codes WHERE expires_at <= $1").integer(now.as_millisecond());
        self.db
            .write(vec![
                sweep,
                insert.or_conflict("too many terminals wait to sign in; try again in 10 minutes"),
            ])
            .await?;
        Ok((secret, code))
    }

    /// The code as the terminal shows it, and the address that the terminal has called from.
    pub(crate) async fn waiting_device(&self, caller: &Actor, typed: &str) -> Result<(String, String)> {
        // The session of a token's holder must not become a login, which would outlive it for good.
        if caller.valid_until.is_none() {
            return Err(Error::denied(format!(
                "{} has logged in with a token, and so cannot confirm a code",
                caller.name
            ))
            .hint("sign out, and sign in through the provider"));
        }
        let query = sql(
            "SELECT code, address FROM device_codes WHERE code = $1 AND person IS NULL AND expires_at > $2",
        );
        let query = query.text(plain(typed)).integer(crate::clock::now().as_millisecond());
        self.db.one(query, |row| Ok((row.get(0)?, row.get(1)?))).await?.ok_or_else(no_such_code)
    }

    pub(crate) async fn answer_device(&self, caller: &Actor, typed: &str, is_theirs: bool) -> Result<()> {
        let work = async {
            let (code, _) = self.waiting_device(caller, typed).await?;
            let answer = match is_theirs {
                true => sql("UPDATE device_codes SET person = $2 WHERE code = $1 AND person IS NULL")
                    .text(code)
                    .text(&caller.name),
                false => sql("DELETE FROM device_codes WHERE code = $1 AND person IS NULL").text(code),
            };
            Ok(self.db.write(vec![answer.or_conflict("that code has just been used")]).await?)
        };
        caller
            .audited(
                Action::ConfirmDevice,
                AuditTarget::named(&caller.name).with("confirmed", Some(is_theirs)),
                work,
            )
            .await
    }

    /// A token for `muster login`, which is given once. It is `None` until the code has been confirmed.
    pub(crate) async fn token_for_device(&self, secret: &str) -> Result<Option<String>> {
        let now = crate::clock::now();
        let query = sql("SELECT person FROM device_codes WHERE secret_sha256 = $1 AND expires_at > $2");
        let found = self
            .db
            .one(query.text(digest(secret)).integer(now.as_millisecond()), |row| row.optional::<Name>(0));
        let gone = || {
            Error::unauthenticated("the code has expired, or was turned down")
                .hint("run `muster login URL` again")
        };
        let Some(name) = found.await?.ok_or_else(gone)? else { return Ok(None) };
        let spend = sql("DELETE FROM device_codes WHERE secret_sha256 = $1").text(digest(secret));
        self.db.write(vec![spend.or_conflict("the code has been used already")]).await?;
        let person = self.membership.people.person(&name).await?.ok_or_else(gone)?.active()?;
        let token = TokenRow {
            id: random_id(),
            role: person.role,
            name: Some(name.clone()),
            uses_left: 1,
            expires_at: now + TIME_TO_ENROL,
            created_by: name,
            all_repositories: false,
            posture: None,
            team: None,
        };
        self.membership.issue_token(&token).await.map(Some)
    }
}
