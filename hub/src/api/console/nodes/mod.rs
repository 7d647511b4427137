//! The list of nodes, and what an admin can do to one.

mod doctor;
mod invitation;
mod page;

pub(super) use invitation::{invite, show as show_invitation, token_commands};
pub(super) use page::show;

use super::form::Form;
use super::live;
use super::problem::{Page, Problem};
use super::session::Session;
use super::view::icons::Icon;
use super::view::layout::{Frame, heading};
use super::view::{self, badges, fields, number};
use axum::extract::Path;
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use muster_common::VERSION;
use muster_common::base::text::{one_line, shorten};
use muster_common::fleet::role::Role;
use muster_proto::v1::Node;

const PAGE: usize = 100;

pub(super) async fn all(session: &Session) -> Result<Vec<Node>, Problem> {
    Ok(session.hub.nodes.list(session).await?)
}

fn labels(node: &Node) -> impl Iterator<Item = String> {
    node.labels.iter().map(|(key, value)| format!("{key}={value}"))
}

fn version(node: &Node) -> Option<Markup> {
    let version = one_line(&shorten(node.version.as_ref()?, 40));
    Some(html! {
        @if version == VERSION { (version) } @else { span.pill.warn data-drift { (version) ", and the hub has " (VERSION) } }
    })
}

fn gauge(used: u64, offered: u64, words: &str) -> Markup {
    html! { span.gauge { progress value=(used) max=(offered.max(1)) aria-hidden="true" {} span { (words) } } }
}

fn slots(node: &Node) -> Markup {
    let (used, offered) = (node.used.unwrap_or_default().slots, node.offered.unwrap_or_default().slots);
    gauge(used.into(), offered.into(), &format!("{used} of {offered} slots"))
}

pub(super) fn none_yet(session: &Session) -> Markup {
    let next = if session.is(Role::Admin) { "muster token create --role node" } else { "muster up" };
    view::empty(
        Icon::Node,
        "No nodes yet",
        "A job needs a machine to run on. `muster up` starts one beside the hub.",
        Some(next),
    )
}

pub(super) async fn list(session: Session, query: Form) -> Page {
    let (mut nodes, wanted) = (all(&session).await?, query.raw("q").trim().to_lowercase());
    let is_empty = nodes.is_empty();
    nodes.retain(|node| {
        let own =
            [node.name.clone(), node.state.clone(), node.posture().to_owned(), node.version().to_owned()];
        wanted.is_empty()
            || own.into_iter().chain(labels(node)).any(|text| text.to_lowercase().contains(&wanted))
    });
    nodes.sort_by_key(|node| (node.state != "quarantined", node.state == "revoked"));
    let pages = nodes.len().div_ceil(PAGE).max(1);
    let page = query.number::<usize>("page").unwrap_or(1).clamp(1, pages);
    let link = |page: usize| {
        (1..=pages).contains(&page).then(|| query.link("/nodes", &["q"], &[("page", &page.to_string())]))
    };
    Ok(Frame::new(&session, "/nodes", "Nodes").live(live::of_fleet()).around(html! {
        (heading("Nodes", "What each machine has shown that it enforces.", html! {
            @if session.is(Role::Admin) { a.button.primary href="/add-node" { (Icon::Plus) "Add a node" } }
        }))
        @if !is_empty { form.filters action="/nodes" role="search" { (fields::search("q", "Search names, states and labels", &query)) } }
        section.card {
            @if is_empty { (none_yet(&session)) }
            @else if nodes.is_empty() { (view::empty(Icon::Search, "No node matches", "", None)) }
            ul.rows.nodes { @for node in nodes.iter().skip((page - 1) * PAGE).take(PAGE) { (row(node)) } }
        }
        (view::pager([("Previous", link(page - 1)), ("Next", link(page + 1))], &format!("{} nodes", number(nodes.len()))))
    }))
}

fn row(node: &Node) -> Markup {
    html! {
        li id={ "node-" (node.name) } {
            div.what {
                div.named { a.title href={ "/nodes/" (node.name) } data-row { (node.name) } (badges::node_state(node)) }
                div.meta {
                    @if let Some(team) = &node.team { span { (Icon::People) "only for " (team) } }
                    @if let Some(version) = version(node) { span { (version) } }
                    @if node.posture.is_some() { span { "canary " (view::when_ms(node.attested_at)) } }
                    @if !node.agents.is_empty() { span { (Icon::Spark) (node.agents.join(", ")) } }
                    @if let Some(labels) = view::chips(labels(node).take(6)) { (labels) }
                }
                @if let Some(reason) = &node.reason { p.hint { (view::sentence(&shorten(reason, 200))) } }
            }
            div.places { (badges::node_place(node)) }
            (slots(node))
        }
    }
}

pub(super) async fn act(session: Session, Path((name, action)): Path<(String, String)>) -> Page {
    let nodes = &session.hub.nodes;
    let node = match action.as_str() {
        "drain" => nodes.drain(&session, &name).await?,
        "resume" => nodes.resume(&session, &name).await?,
        "revoke" => nodes.revoke(&session, &name).await?,
        "doctor" => return doctor::show(&session, &name).await,
        _ => return Err(Problem::not_found()),
    };
    Ok(Redirect::to(&format!("/nodes/{}", node.name)).into_response())
}
