//! The hub's answers in the JSON that the command line and the JSON API share. The field names are a contract.

pub mod events;
mod log;
mod usage;

pub use log::LogEntries;
pub use usage::usage;
pub(crate) use usage::usage_json;

use crate::fleet::node::cpus;
use jiff::Timestamp;
use muster_proto::v1 as proto;
use serde_json::{Value, json};

pub fn time(milliseconds: i64) -> Option<Timestamp> {
    Timestamp::from_millisecond(milliseconds).ok()
}

pub fn audit_entry(entry: &proto::AuditEntry) -> Value {
    json!({
        "id": entry.id,
        "at": time(entry.at),
        "actor": entry.actor,
        "role": entry.role,
        "through": entry.through,
        "api_token": entry.api_token,
        "action": entry.action,
        "target": entry.target,
        "detail": entry.detail,
        "outcome": entry.outcome,
    })
}

pub fn api_token(token: &proto::ApiToken) -> Value {
    json!({
        "id": token.id,
        "name": token.name,
        "owner": token.owner,
        "role": token.role,
        "created_at": time(token.created_at),
        "expires_at": time(token.expires_at),
    })
}

pub fn webhook(webhook: &proto::Webhook) -> Value {
    json!({
        "name": webhook.name,
        "origin": webhook.origin,
        "format": webhook.format,
        "topics": webhook.topics,
        "states": webhook.states,
        "added_by": webhook.added_by,
        "added_at": time(webhook.added_at),
        "delivered": webhook.delivered,
        "dropped": webhook.dropped,
        "last_error": webhook.last_error,
        "retry_at": webhook.retry_at.map(time),
    })
}

pub fn node(node: &proto::Node) -> Value {
    let size = |size: Option<proto::Resources>| {
        size.map(|size| json!({"slots": size.slots, "cpus": cpus(size.millicpus), "memory_bytes": size.memory_bytes}))
    };
    json!({
        "name": node.name,
        "state": node.state,
        "reason": node.reason,
        "posture": node.posture,
        "capabilities": node.capabilities,
        "agents": node.agents,
        "host_agents": node.host_agents,
        "labels": node.labels,
        "version": node.version,
        "version_drift": node.hub_version.is_some(),
        "allow_host": node.allow_host,
        "offered": size(node.offered),
        "used": size(node.used),
        "attested_at": node.attested_at.map(time),
        "evidence": evidence(node),
    })
}

pub fn evidence(node: &proto::Node) -> Value {
    serde_json::from_str(node.evidence_json()).unwrap_or_default()
}

pub fn token(token: &proto::Token) -> Value {
    json!({
        "id": token.id,
        "role": token.role,
        "name": token.name,
        "posture": token.posture,
        "uses_left": token.uses_left,
        "expires_at": time(token.expires_at),
        "created_by": token.created_by,
        "all_repositories": token.all_repositories,
    })
}

pub fn secret(secret: &proto::Secret) -> Value {
    json!({
        "name": secret.name,
        "hosts": secret.hosts,
        "users": secret.users,
        "node": secret.node,
        "updated_at": secret.updated_at.map(time),
    })
}

pub fn repository(repository: &proto::Repository) -> Value {
    json!({
        "id": repository.id,
        "origin": repository.origin,
        "added": repository.added,
        "allow_build": repository.allow_build,
        "users": repository.users,
        "allow": repository.allow,
        "setup_allow": repository.setup_allow,
        "secrets": repository.secrets,
        "setup_secrets": repository.setup_secrets,
        "upstream": repository.upstream,
        "fork": repository.fork,
        "base": repository.base,
        "protected": repository.protected,
    })
}

pub fn schedule(schedule: &proto::Schedule) -> Value {
    json!({
        "name": schedule.name,
        "owner": schedule.owner,
        "cron": schedule.cron,
        "time_zone": schedule.time_zone,
        "pinned_commit": schedule.pinned_commit,
        "next_run": schedule.next_run.map(time),
        "last_run": schedule.last_run.map(time),
        "last_jobs": schedule.last_jobs,
        "skipped": schedule.skipped,
        "last_skipped": schedule.last_skipped.map(time),
        "last_error": schedule.last_error,
    })
}

pub fn node_with_containers(described: &proto::Node, containers: &[proto::ContainerStatus]) -> Value {
    let mut json = node(described);
    json["containers"] = containers.iter().map(crate::json::events::container_json).collect();
    json
}

pub fn moves(answer: &proto::MoveJobsResponse) -> Value {
    let mut json = answer.node.as_ref().map(node).unwrap_or_default();
    (json["moving"], json["staying"]) = (json!(answer.moving), json!(answer.staying));
    json
}

pub fn new_token(created: &proto::CreateTokenResponse) -> Value {
    let mut json = created.token.as_ref().map(token).unwrap_or_default();
    json["token"] = json!(created.text);
    json
}

pub fn removal(proto::Removal { jobs, notes }: &proto::Removal) -> Value {
    json!({"jobs": jobs, "notes": notes})
}

pub fn user(user: &proto::User) -> Value {
    let state = if user.revoked { "revoked" } else { "active" };
    json!({
        "name": user.name, "role": user.role, "state": state, "created_at": time(user.created_at),
        "all_repositories": user.all_repositories,
    })
}

pub fn explanation(proto::Explanation { job, summary, nodes }: &proto::Explanation) -> Value {
    let (likely, others): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| node.could_ever);
    let verdict = |node: &proto::NodeVerdict| json!({"node": node.node, "could_ever": node.could_ever, "reasons": node.reasons});
    let nodes: Value = likely.into_iter().chain(others).map(verdict).collect();
    let (id, state) = job.as_ref().map(|job| (&job.id, &job.state)).unzip();
    json!({"id": id, "state": state, "summary": summary, "nodes": nodes})
}

pub fn changed_file(file: &proto::ChangedFile) -> Value {
    json!({"path": file.path, "status": file.status, "additions": file.additions, "deletions": file.deletions})
}
