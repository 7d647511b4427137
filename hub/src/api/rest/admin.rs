//! The routes for people, tokens, secrets, repositories, webhooks and the audit log.

use super::call::Call;
use super::kind::{COUNT, Field, Kind::*, field, optional};
use super::route::{Answer::Json, Reply, Route};
use super::{reply, shapes};
use axum::http::Method;
use jiff::Timestamp;
use muster_common::config::settings::values;
use muster_common::fleet::audit::Outcome;
use muster_common::fleet::posture::Posture;
use muster_common::fleet::role::Role::{self, Admin, Viewer};
use muster_common::json;
use muster_proto::v1::{self as proto, Words};
use muster_proto::v1::{access_server::Access, api_tokens_server::ApiTokens, audit_server::Audit};
use muster_proto::v1::{policy_server::Policy, webhooks_server::Webhooks};
use std::time::Duration;
use strum::VariantNames;

const AUDIT: &[Field] = &[
    optional("actor", Text, "Only what this person or node did"),
    optional("action", Text, "Only this action, as in job.cancel, or this kind, as in job"),
    optional("target", Text, "Only this id or name, or any start of it"),
    optional("outcome", Word(Outcome::VARIANTS), "Only this outcome"),
    optional("since", Time, "Only entries from this time on"),
    optional("before", COUNT, "Only entries older than the one with this id: the last of the page before"),
    optional("limit", Within(1, 1000), "100 by default"),
];
const TOKEN: &[Field] = &[
    field("role", Word(Role::VARIANTS)),
    optional("name", Text, "The name that its holder gets"),
    optional("ttl", Text, "How long it can be used. 1h by default"),
    optional("uses", Within(1, u32::MAX as u64), "1 by default"),
    optional("posture", Word(Posture::VARIANTS), "The only posture that a node which joins with it may have"),
    optional("all_repositories", Flag, "Its holder reads the jobs of every repository"),
];
const SECRET: &[Field] = &[
    field("value", Text),
    optional("hosts", List(&Text), "Jobs see a placeholder, and only these hosts get the value"),
    optional("users", List(&Text), "Who may use it, beside the admins"),
];

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    let (get, post) = (|path| (Method::GET, path), |path| (Method::POST, path));
    let (delete, done) = (|path| (Method::DELETE, path), Json(shapes::DONE));
    vec![
        Route::new(get("/audit"), "list_audit", Admin, "Read the audit log, newest first",
            Json(List(&shapes::AUDIT_ENTRY)), audit).query(AUDIT),
        Route::new(get("/users"), "list_users", Admin, "List the people", Json(List(&shapes::USER)), users),
        Route::new(post("/users/{name}/revoke"), "revoke_user", Admin, "End a person's logins, tokens and jobs", done,
            revoke_user),
        Route::new(get("/tokens"), "list_tokens", Admin, "List the invitations that can still be used",
            Json(List(&shapes::TOKEN)), tokens),
        Route::new(post("/tokens"), "create_token", Admin, "Invite a node or a person", Json(shapes::NEW_TOKEN),
            create_token).body(TOKEN),
        Route::new(delete("/tokens/{id}"), "revoke_token", Admin, "Withdraw an invitation", done, revoke_token),
        Route::new(get("/api-tokens"), "list_api_tokens", Viewer, "List your API tokens, or as an admin everybody's",
            Json(List(&shapes::API_TOKEN)), api_tokens),
        Route::new(delete("/api-tokens/{id}"), "revoke_api_token", Admin, "End an API token", Json(shapes::API_TOKEN),
            revoke_api_token),
        Route::new(get("/secrets"), "list_secrets", Viewer, "List the secrets, without their values",
            Json(List(&shapes::SECRET)), secrets),
        Route::new((Method::PUT, "/secrets/{name}"), "set_secret", Admin, "Set a secret", Json(shapes::SECRET),
            set_secret).body(SECRET),
        Route::new(delete("/secrets/{name}"), "remove_secret", Admin, "Remove a secret", done, remove_secret),
        Route::new(get("/repositories"), "list_repositories", Viewer, "List the repositories that you may use",
            Json(List(&shapes::REPOSITORY)), repositories),
        Route::new(delete("/repositories/{id}"), "remove_repository", Role::Submitter, "Erase a repository with all of its jobs",
            Json(shapes::REMOVAL), remove_repository),
        Route::new(get("/webhooks"), "list_webhooks", Admin, "List the webhooks, and how their deliveries fare",
            Json(List(&shapes::WEBHOOK)), webhooks),
    ]
}

async fn audit(call: Call) -> Reply {
    let request = proto::ListAuditRequest {
        before: call.number("before"),
        limit: call.number("limit"),
        actor: call.optional("actor"),
        action: call.optional("action"),
        target: call.optional("target"),
        outcome: call.optional("outcome"),
        since_at: call.optional("since").and_then(|at| at.parse().ok()).map(Timestamp::as_millisecond),
    };
    reply::array(&Audit::list(&call.hub, call.request(request)).await?.get_ref().entries, json::audit_entry)
}

async fn users(call: Call) -> Reply {
    reply::array(
        &call.hub.list_users(call.request(proto::ListUsersRequest {})).await?.get_ref().users,
        json::user,
    )
}

async fn revoke_user(call: Call) -> Reply {
    call.hub.revoke_user(call.request(proto::RevokeUserRequest { name: call.text("name") })).await?;
    reply::done()
}

async fn tokens(call: Call) -> Reply {
    let listed = call.hub.list_tokens(call.request(proto::ListTokensRequest {})).await?;
    reply::array(&listed.get_ref().tokens, json::token)
}

async fn create_token(call: Call) -> Reply {
    let ttl = call.parsed("ttl", values::duration)?.unwrap_or(Duration::from_secs(3600));
    let request = proto::CreateTokenRequest {
        role: call.text("role"),
        name: call.optional("name"),
        ttl_ms: u64::try_from(ttl.as_millis()).unwrap_or(u64::MAX),
        uses: call.number("uses").unwrap_or(1),
        posture: call.optional("posture"),
        all_repositories: call.flag("all_repositories"),
    };
    reply::json(json::new_token(call.hub.create_token(call.request(request)).await?.get_ref()))
}

async fn revoke_token(call: Call) -> Reply {
    call.hub.revoke_token(call.request(proto::RevokeTokenRequest { id: call.text("id") })).await?;
    reply::done()
}

async fn api_tokens(call: Call) -> Reply {
    let listed = ApiTokens::list(&call.hub, call.request(proto::ListApiTokensRequest {})).await?;
    reply::array(&listed.get_ref().tokens, json::api_token)
}

async fn revoke_api_token(call: Call) -> Reply {
    let request = proto::RevokeApiTokenRequest { id: call.text("id") };
    reply::json(json::api_token(ApiTokens::revoke(&call.hub, call.request(request)).await?.get_ref()))
}

async fn secrets(call: Call) -> Reply {
    let listed = call.hub.list_secrets(call.request(proto::ListSecretsRequest {})).await?;
    reply::array(&listed.get_ref().secrets, json::secret)
}

async fn set_secret(call: Call) -> Reply {
    let [hosts, users] = ["hosts", "users"].map(|name| call.list(name).map(|words| Words { words }));
    let request =
        proto::SetSecretRequest { name: call.text("name"), value: call.text("value"), hosts, users };
    reply::json(json::secret(call.hub.set_secret(call.request(request)).await?.get_ref()))
}

async fn remove_secret(call: Call) -> Reply {
    call.hub.remove_secret(call.request(proto::RemoveSecretRequest { name: call.text("name") })).await?;
    reply::done()
}

async fn remove_repository(call: Call) -> Reply {
    let request = call.request(proto::RemoveRepositoryRequest { id: call.text("id") });
    reply::json(json::removal(Policy::remove_repository(&call.hub, request).await?.get_ref()))
}

async fn repositories(call: Call) -> Reply {
    let listed = call.hub.list_repositories(call.request(proto::ListRepositoriesRequest {})).await?;
    reply::array(&listed.get_ref().repositories, json::repository)
}

async fn webhooks(call: Call) -> Reply {
    let listed = Webhooks::list(&call.hub, call.request(proto::ListWebhooksRequest {})).await?;
    reply::array(&listed.get_ref().webhooks, json::webhook)
}
