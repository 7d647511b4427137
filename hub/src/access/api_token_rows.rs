//! Rows of API tokens.

use crate::access::Access;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Row, Statement, sql};
use jiff::Timestamp;
use muster_common::base::ids::Name;
use muster_proto::v1::ApiToken;

fn api_token(row: &Row) -> StoreResult<ApiToken> {
    Ok(ApiToken {
        id: row.get("id")?,
        name: row.get("name")?,
        owner: row.get("owner")?,
        role: row.get("role")?,
        created_at: row.get("created_at")?,
        expires_at: row.get("expires_at")?,
        all_repositories: row.get("all_repositories")?,
    })
}

pub(super) fn forget_api_tokens(owner: &Name) -> Statement {
    sql("DELETE FROM api_tokens WHERE owner = $1").text(owner)
}

impl Access {
    pub(super) async fn add_api_token(&self, token: &ApiToken, secret_sha256: &str) -> StoreResult<()> {
        let expired = sql("DELETE FROM api_tokens WHERE owner = $1 AND expires_at <= $2");
        // A token that came just after its owner was revoked would work again for the next person of that name.
        let insert = sql(
            "INSERT INTO api_tokens (id, secret_sha256, name, owner, role, created_at, expires_at)
             SELECT $1, $2, $3, $4, $5, $6, $7 FROM principals WHERE kind = 'person' AND name = $4 AND NOT revoked",
        );
        let insert = insert.text(&token.id).text(secret_sha256).text(&token.name).text(&token.owner);
        let insert = insert.text(&token.role).integer(token.created_at).integer(token.expires_at);
        let insert = insert.or_conflict(format!("{} has been revoked", token.owner));
        self.db.write(vec![insert, expired.text(&token.owner).integer(token.created_at)]).await
    }

    /// Those that have not expired, of one person or of all.
    pub(super) async fn api_tokens(
        &self,
        owner: Option<&Name>,
        now: Timestamp,
    ) -> StoreResult<Vec<ApiToken>> {
        let query = sql(
            "SELECT * FROM api_tokens WHERE ($1 IS NULL OR owner = $1) AND expires_at > $2 ORDER BY created_at",
        );
        self.db.all(query.optional_text(owner).integer(now.as_millisecond()), api_token).await
    }

    /// Whether or not it has expired. Revoking a person deletes theirs.
    pub(super) async fn api_token(&self, secret_sha256: &str) -> StoreResult<Option<ApiToken>> {
        self.db
            .one(sql("SELECT * FROM api_tokens WHERE secret_sha256 = $1").text(secret_sha256), api_token)
            .await
    }

    pub(super) async fn remove_api_token(&self, id: &str) -> StoreResult<()> {
        let delete = sql("DELETE FROM api_tokens WHERE id = $1").text(id);
        self.db.write(vec![delete.or_conflict("the token is gone already")]).await
    }
}
