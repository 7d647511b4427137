//! The routes for people, tokens, secrets, repositories, webhooks and the audit log.

use super::call::Call;
use super::fields::{Nothing, parsed};
use super::reply::{self, Reply};
use super::route::Route;
use jiff::Timestamp;
use muster_common::config::settings::values;
use muster_common::fleet::audit::Outcome;
use muster_common::fleet::posture::Posture;
use muster_common::fleet::role::Role::{self, Admin, Submitter, Viewer};
use muster_common::{Error, Result, json};
use muster_proto::v1::{self as proto, Words};
use schemars::JsonSchema;
use serde::Deserialize;
use std::time::Duration;

#[derive(Deserialize, JsonSchema)]
struct WhichContext {
    /// A repository's id. Without it, the item is the whole fleet's
    repository: Option<String>,
    kind: muster_common::agent::context::Kind,
}

#[derive(Deserialize, JsonSchema)]
struct NewContext {
    /// A repository's id. Without it, the item is the whole fleet's
    repository: Option<String>,
    kind: muster_common::agent::context::Kind,
    /// Of instructions
    text: Option<String>,
    /// Of a remote server
    url: Option<String>,
    /// The name of the secret that is its bearer token
    secret: Option<String>,
    /// Of a server that runs beside the agent
    #[serde(default)]
    command: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
struct NewOwner {
    /// Without it, the repository has no team
    team: Option<String>,
}

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::new("GET /audit", "list_audit", Admin, "Read the audit log, newest first", audit),
        Route::new(
            "GET /context",
            "list_context",
            Viewer,
            "List the instructions, skills and MCP servers of agents",
            async |call: Call, _: Nothing| {
                reply::array(&call.hub.context.list(&call.caller).await?, json::ContextItem::of)
            },
        ),
        Route::new(
            "PUT /context/{name}",
            "set_context",
            Admin,
            "Store instructions or an MCP server",
            async |call: Call, given: NewContext| {
                let NewContext { repository, kind, text, url, secret, command } = given;
                let (kind, text) = (kind.to_string(), text.unwrap_or_default());
                let item = proto::ContextItem {
                    repository,
                    kind,
                    name: call.id,
                    text,
                    files: Vec::new(),
                    url,
                    secret,
                    command,
                };
                reply::json(json::ContextItem::of(&call.hub.context.set(&call.caller, item).await?))
            },
        ),
        Route::new(
            "DELETE /context/{name}",
            "remove_context",
            Admin,
            "Remove instructions, a skill or an MCP server",
            async |call: Call, WhichContext { repository, kind }| {
                let item = proto::ContextItem {
                    repository,
                    kind: kind.to_string(),
                    name: call.id,
                    ..Default::default()
                };
                reply::done(call.hub.context.remove(&call.caller, item).await?)
            },
        ),
        Route::new("GET /users", "list_users", Admin, "List the people", async |call: Call, _: Nothing| {
            reply::array(&call.hub.membership.list_users(&call.caller).await?, json::User::of)
        }),
        Route::new(
            "POST /users/{name}/revoke",
            "revoke_user",
            Admin,
            "End a person's logins, tokens and jobs",
            async |call: Call, _: Nothing| {
                reply::done(call.hub.membership.revoke_user(&call.caller, &call.id).await?)
            },
        ),
        Route::new(
            "POST /users/{name}/allow",
            "allow_user",
            Admin,
            "Let the provider's account of that name sign in as this person",
            async |call: Call, _: Nothing| reply::done(call.hub.sign_in.allow(&call.caller, &call.id).await?),
        ),
        Route::new(
            "GET /tokens",
            "list_tokens",
            Admin,
            "List the invitations that can still be used",
            async |call: Call, _: Nothing| {
                reply::array(&call.hub.membership.list_tokens(&call.caller).await?, json::Token::of)
            },
        ),
        Route::new("POST /tokens", "create_token", Admin, "Invite a node or a person", create_token),
        Route::new(
            "DELETE /tokens/{id}",
            "revoke_token",
            Admin,
            "Withdraw an invitation",
            async |call: Call, _: Nothing| {
                reply::done(call.hub.membership.revoke_token(&call.caller, &call.id).await?)
            },
        ),
        Route::new(
            "GET /api-tokens",
            "list_api_tokens",
            Viewer,
            "List your API tokens, or as an admin everybody's",
            async |call: Call, _: Nothing| {
                reply::array(&call.hub.access.list_api_tokens(&call.caller).await?, json::ApiToken::of)
            },
        ),
        Route::new(
            "DELETE /api-tokens/{id}",
            "revoke_api_token",
            Admin,
            "End an API token",
            async |call: Call, _: Nothing| {
                reply::json(json::ApiToken::of(
                    &call.hub.access.revoke_api_token(&call.caller, &call.id).await?,
                ))
            },
        ),
        Route::new(
            "GET /secrets",
            "list_secrets",
            Viewer,
            "List the secrets, without their values",
            async |call: Call, _: Nothing| {
                reply::array(&crate::api::all_secrets(&call.hub, &call.caller).await?, json::Secret::of)
            },
        ),
        Route::new("PUT /secrets/{name}", "set_secret", Admin, "Set a secret", set_secret),
        Route::new(
            "DELETE /secrets/{name}",
            "remove_secret",
            Admin,
            "Remove a secret",
            async |call: Call, WhichSecret { team }| {
                reply::done(call.hub.secrets.remove(&call.caller, &call.id, team).await?)
            },
        ),
        Route::new(
            "GET /repositories",
            "list_repositories",
            Viewer,
            "List the repositories that you may use",
            async |call: Call, _: Nothing| {
                reply::array(&call.hub.repositories.list(&call.caller).await?, json::Repository::of)
            },
        ),
        Route::new(
            "PUT /repositories/{id}/team",
            "set_team_of_repository",
            Admin,
            "Give a repository to a team, or take it back",
            async |call: Call, NewOwner { team }| {
                let request = proto::SetRepositoryRequest {
                    id: call.id,
                    team: Some(team.unwrap_or_default()),
                    ..Default::default()
                };
                // As for its removal, a repository that does not exist is not found.
                if call.caller.is_admin()
                    && call.hub.repositories.repository(&request.id.parse()?).await?.is_none()
                {
                    return Err(Error::not_found(format!("no repository has the id {}", request.id))
                        .hint("`muster repo list` shows them"));
                }
                reply::json(json::Repository::of(
                    &call.hub.repositories.set_repository(&call.caller, request).await?,
                ))
            },
        ),
        Route::new(
            "DELETE /repositories/{id}",
            "remove_repository",
            Submitter,
            "Erase a repository with all of its jobs",
            async |call: Call, _: Nothing| {
                reply::json(json::Removal::of(
                    &call.hub.retention.remove_repository(&call.caller, &call.id).await?,
                ))
            },
        ),
        Route::new(
            "GET /webhooks",
            "list_webhooks",
            muster_common::fleet::role::Role::Submitter,
            "List the webhooks, and how their deliveries fare",
            async |call: Call, _: Nothing| {
                reply::array(&call.hub.webhooks.list(&call.caller).await?, json::Webhook::of)
            },
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct AuditFilter {
    /// Only what this person or node did
    actor: Option<String>,
    /// Only this action, as in job.cancel, or this kind, as in job
    action: Option<String>,
    /// Only this id or name, or any start of it
    target: Option<String>,
    /// Only this outcome
    outcome: Option<Outcome>,
    /// Only entries from this time on
    since: Option<Timestamp>,
    /// Only entries older than the one with this id: the last of the page before
    before: Option<u64>,
    /// 100 by default
    #[schemars(range(min = 1, max = 1000))]
    limit: Option<u32>,
}

async fn audit(call: Call, filter: AuditFilter) -> Result<Reply<Vec<json::AuditEntry>>> {
    let AuditFilter { actor, action, target, outcome, since, before, limit } = filter;
    let (outcome, since_at) =
        (outcome.map(|outcome| outcome.to_string()), since.map(Timestamp::as_millisecond));
    let request = proto::ListAuditRequest { before, limit, actor, action, target, outcome, since_at };
    reply::array(&call.hub.access.audit.list(&call.caller, request).await?.entries, json::AuditEntry::of)
}

#[derive(Deserialize, JsonSchema)]
struct Invitation {
    role: Role,
    /// The name that its holder gets
    name: Option<String>,
    /// How long it can be used. 1h by default
    ttl: Option<String>,
    /// 1 by default
    #[schemars(range(min = 1))]
    uses: Option<u32>,
    /// The only posture that a node which joins with it may have
    posture: Option<Posture>,
    /// Its holder reads the jobs of every repository
    #[serde(default)]
    all_repositories: bool,
    /// The team that a person joins with it, or that a node works for alone
    team: Option<String>,
}

async fn create_token(call: Call, asked: Invitation) -> Result<Reply<json::NewToken>> {
    let ttl = parsed("ttl", asked.ttl, values::duration)?.unwrap_or(Duration::from_secs(3600));
    let request = proto::CreateTokenRequest {
        role: asked.role.to_string(),
        name: asked.name,
        ttl_ms: u64::try_from(ttl.as_millis()).unwrap_or(u64::MAX),
        uses: asked.uses.unwrap_or(1),
        posture: asked.posture.map(|posture| posture.to_string()),
        all_repositories: asked.all_repositories,
        team: asked.team,
    };
    reply::json(json::NewToken::of(&call.hub.membership.create_token(&call.caller, request).await?))
}

#[derive(Deserialize, JsonSchema)]
struct WhichSecret {
    /// Whose it is. By default the hub's or, for the admin of one team, that team's
    team: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct NewSecret {
    value: String,
    /// Jobs see a placeholder, and only these hosts get the value
    hosts: Option<Vec<String>>,
    /// Who may use it, beside the admins
    users: Option<Vec<String>>,
    /// Whose it is. By default the hub's or, for the admin of one team, that team's
    team: Option<String>,
}

async fn set_secret(
    call: Call,
    NewSecret { value, hosts, users, team }: NewSecret,
) -> Result<Reply<json::Secret>> {
    let [hosts, users] = [hosts, users].map(|list| list.map(|words| Words { words }));
    let request = proto::SetSecretRequest { name: call.id, value, hosts, users, team };
    reply::json(json::Secret::of(&call.hub.secrets.set(&call.caller, request).await?))
}
