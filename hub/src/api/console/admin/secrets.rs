//! Secrets, whose values go in and never come out.

use crate::api::console::form::Form;
use crate::api::console::problem::{Page, Problem};
use crate::api::console::session::Session;
use crate::api::console::view::fields::{confirmed, hidden};
use crate::api::console::view::icons::Icon;
use crate::api::console::view::layout::{Frame, heading};
use crate::api::console::view::{self, badges, card, chips, rows};
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use muster_common::base::ids::{Name, SecretName};
use muster_common::base::wire;

use muster_common::network::Rule;
use muster_proto::v1::{self as proto, Secret, Words};

pub(in crate::api) async fn list(session: Session, form: Form) -> Page {
    let secrets = crate::api::all_secrets(&session.hub, &session).await?;
    let has_teams = !session.hub.teams.list(&session).await?.is_empty();
    Ok(Frame::new(&session, "/secrets", "Secrets").status(form.status()).around(html! {
        (heading("Secrets", "A value can be set and replaced. Nothing reads it back.", html! {}))
        div.notices { (form.general_problem()) }
        div.with-aside[session.is_any_admin()] {
            section.card {
                @if secrets.is_empty() {
                    (view::empty(Icon::Key, "No secrets yet", "An agent needs its key.", Some("muster secret set ANTHROPIC_API_KEY < key.txt")))
                }
                ul.rows { @for secret in &secrets { (row(&session, secret)) } }
            }
            @if session.is_any_admin() { aside { (card("Set a secret", setter(&form, has_teams))) } }
        }
    }))
}

fn row(session: &Session, secret: &Secret) -> Markup {
    html! {
        li {
            div.what {
                div.named {
                    strong { code { (secret.name) } }
                    @if !secret.hosts.is_empty() { (badges::pill("good", "jobs see a placeholder")) }
                }
                div.meta {
                    @if let Some(hosts) = chips(&secret.hosts) { span { "only for " (hosts) } }
                    @if let Some(node) = &secret.node { span { "kept on " (rows::node_link(node)) " for " (secret.users.join(", ")) } }
                    @else if let Some(team) = &secret.team { span { (Icon::People) "the team " (team) } }
                    @else { span { (Icon::People) "admins" @for user in &secret.users { ", " (user) } } }
                    @if secret.updated_at.is_some() { span { "set " (view::when_ms(secret.updated_at)) } }
                }
            }
            @if secret.node.is_none() && (session.is_admin() || session.administered_teams().iter().any(|team| team.as_str() == secret.team())) {
                (confirmed("Remove", "/secrets", "Its value is gone for good.", &[("do", "remove"), ("name", &secret.name), ("team", secret.team())]))
            }
        }
    }
}

fn setter(form: &Form, has_teams: bool) -> Markup {
    let value_hint = if form.problem.is_some() { "Paste it again: no page ever holds a value." } else { "" };
    html! {
        form.body method="post" action="/secrets" {
            (hidden("do", "set"))
            (form.field("name", "Name").example("API_KEY").line())
            (form.field("value", "Value").hint(value_hint).secret())
            (form.field("hosts", "Hosts").example("api.example.com").hint("With hosts, jobs see only a placeholder.").line())
            (form.field("users", "People").hint("Who may use it, beside admins. Left empty, this and the hosts stay as they were.").line())
            @if has_teams { (form.field("team", "Team").hint("It is then for that team's jobs alone.").line()) }
            div.send { button.primary { "Set the secret" } }
        }
    }
}

async fn perform(session: &Session, form: &Form) -> Result<(), Problem> {
    let name: String = form.required("name", str::parse::<SecretName>)?.into();
    if form.raw("do") == "remove" {
        return Ok(session.hub.secrets.remove(session, &name, form.owned("team")).await?);
    }
    form.required("value", |_| Ok::<_, String>(()))?;
    let value = &muster_common::job::grant::clean_value(form.raw("name").trim(), form.raw("value"))
        .map_err(|why| Problem::in_field("value", why))?;
    let given = |words: Vec<String>| (!words.is_empty()).then_some(Words { words });
    let hosts = form.words::<String>("hosts")?;
    hosts
        .iter()
        .try_for_each(|host| Rule::parse_host(host).map(drop))
        .map_err(|why| Problem::in_field("hosts", why))?;
    let request = proto::SetSecretRequest {
        name,
        value: value.strip_suffix('\n').unwrap_or(value).to_owned(),
        hosts: given(hosts),
        team: form.owned("team"),
        users: given(wire::strings(form.words::<Name>("users")?)),
    };
    Ok(session.hub.secrets.set(session, request).await.map(drop)?)
}

pub(in crate::api) async fn act(session: Session, form: Form) -> Page {
    match perform(&session, &form).await {
        Ok(()) => Ok(Redirect::to("/secrets").into_response()),
        Err(problem) if !session.is_any_admin() => Err(problem),
        Err(problem) => list(session, form.failed(problem)).await,
    }
}
