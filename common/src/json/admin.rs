//! People, tokens, secrets, repositories, schedules, webhooks and the audit log in JSON.

use super::events::Topic;
use super::{at, json_struct};
use crate::agent::usage::Money;
use jiff::Timestamp;
use muster_proto::v1 as proto;

json_struct! {
    AuditEntry(entry: &proto::AuditEntry) {
        id: u64,
        at: Timestamp = at(entry.at),
        actor: String,
        role: String,
        through: String,
        api_token: Option<String>,
        action: String,
        target: String,
        detail: String,
        outcome: String,
    }
}

json_struct! {
    User(user: &proto::User) {
        name: String,
        role: String,
        state: &'static str = if user.revoked { "revoked" } else if user.has_lapsed { "lapsed" } else { "active" },
        created_at: Timestamp = at(user.created_at),
        all_repositories: bool,
        teams: Vec<String>,
        /// Set for somebody who signs in by OpenID Connect. Each renewal moves it on.
        lapses_at: Option<Timestamp> = user.lapses_at.map(at),
    }
}

json_struct! {
    TeamMember(member: &proto::TeamMember) {
        name: String,
        role: String,
        /// `hub` for an admin of the hub, `team` for one of the team, or `provider`.
        added_by: String,
    }
}

json_struct! {
    Team(team: &proto::Team) {
        name: String,
        share: u32,
        daily_budget_usd: Option<f64> = team.daily_budget.map(|budget| Money(budget).dollars()),
        spent_today_usd: f64 = Money(team.spent_today).dollars(),
        members: Vec<TeamMember> = team.members.iter().map(TeamMember::of).collect(),
        viewer_groups: Vec<String>,
        submitter_groups: Vec<String>,
        admin_groups: Vec<String>,
        nodes: Vec<String>,
        created_at: Timestamp = at(team.created_at),
    }
}

json_struct! {
    Token(token: &proto::Token) {
        id: String,
        role: String,
        name: Option<String>,
        posture: Option<String>,
        uses_left: u32,
        expires_at: Timestamp = at(token.expires_at),
        created_by: String,
        team: Option<String>,
        all_repositories: bool,
    }
}

json_struct! {
    NewToken(created: &proto::CreateTokenResponse) {
        #[serde(flatten)]
        details: Token = Token::of(&created.token.clone().unwrap_or_default()),
        token: String = created.text.clone(),
    }
}

json_struct! {
    ApiToken(token: &proto::ApiToken) {
        id: String,
        name: String,
        owner: String,
        role: String,
        created_at: Timestamp = at(token.created_at),
        expires_at: Timestamp = at(token.expires_at),
    }
}

json_struct! {
    Secret(secret: &proto::Secret) {
        name: String,
        hosts: Vec<String>,
        users: Vec<String>,
        node: Option<String>,
        team: Option<String>,
        updated_at: Option<Timestamp> = secret.updated_at.map(at),
    }
}

json_struct! {
    Repository(repository: &proto::Repository) {
        id: String,
        name: String,
        origin: String,
        added: bool,
        team: Option<String>,
        follow_up: bool,
        allow_build: bool,
        users: Vec<String>,
        allow: Vec<String>,
        setup_allow: Vec<String>,
        secrets: Vec<String>,
        setup_secrets: Vec<String>,
        upstream: Option<String>,
        fork: Option<String>,
        base: Option<String>,
        protected: Vec<String>,
    }
}

json_struct! {
    Removal(removal: &proto::Removal) {
        jobs: Vec<String>,
        notes: Vec<String>,
    }
}

json_struct! {
    Schedule(schedule: &proto::Schedule) {
        name: String,
        owner: String,
        cron: String,
        time_zone: String,
        pinned_commit: Option<String>,
        next_run: Option<Timestamp> = schedule.next_run.map(at),
        last_run: Option<Timestamp> = schedule.last_run.map(at),
        last_jobs: Vec<String>,
        skipped: u64,
        last_skipped: Option<Timestamp> = schedule.last_skipped.map(at),
        last_error: Option<String>,
    }
}

json_struct! {
    Webhook(webhook: &proto::Webhook) {
        name: String,
        origin: String,
        format: String,
        #[schemars(with = "Vec<Topic>")]
        topics: Vec<String>,
        states: Vec<String>,
        added_by: String,
        added_at: Timestamp = at(webhook.added_at),
        delivered: u64,
        dropped: u64,
        last_error: Option<String>,
        retry_at: Option<Timestamp> = webhook.retry_at.map(at),
        owner: Option<String>,
        /// The cron expression of its digest.
        digest: Option<String> = webhook.digest.as_ref().map(|digest| digest.cron.clone()),
        time_zone: Option<String> = webhook.digest.as_ref().map(|digest| digest.time_zone.clone()),
        team: Option<String>,
    }
}
