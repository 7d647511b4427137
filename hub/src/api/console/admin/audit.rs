//! The audit log: who changed what.

use crate::api::console::form::Form;
use crate::api::console::problem::Page;
use crate::api::console::session::Session;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::layout::{Frame, heading};
use crate::api::console::view::{self, badges, fields, rows};
use maud::{Markup, html};
use muster_common::base::ids::JobId;
use muster_proto::v1::{AuditEntry, ListAuditRequest};

const FILTERS: [&str; 3] = ["target", "actor", "action"];

pub(in crate::api) async fn list(session: Session, query: Form) -> Page {
    let [target, actor, action] = FILTERS.map(|name| query.owned(name));
    let request = ListAuditRequest {
        before: query.number("before"),
        limit: Some(50),
        actor,
        action,
        target,
        ..Default::default()
    };
    let listed = session.hub.access.audit.list(&session, request).await;
    let (page, fault) = match listed {
        Err(fault) if fault.kind() == muster_common::Kind::Invalid => (Default::default(), fault.to_string()),
        listed => (listed?, String::new()),
    };
    let newest = query.has("before").then(|| query.link("/audit", &FILTERS, &[]));
    let older = page.next.map(|next| query.link("/audit", &FILTERS, &[("before", &next.to_string())]));
    Ok(Frame::new(&session, "/audit", "Audit log").around(html! {
        (heading("Audit log", "Every change, and who asked for it. `muster audit` prints the same.", html! {}))
        form.filters action="/audit" role="search" {
            (fields::search("target", "A job, node or name", &query))
            input name="actor" value=(query.raw("actor")) placeholder="Who" aria-label="Who" autocapitalize="off";
            input name="action" value=(query.raw("action")) placeholder="Action" aria-label="Action" autocapitalize="off";
            button { "Filter" }
        }
        section.card {
            @if page.entries.is_empty() { (view::empty(Icon::Scroll, "No entry matches", &fault, None)) }
            ul.rows.audit { @for entry in &page.entries { (row(entry)) } }
        }
        (view::pager([("Newest", newest), ("Older", older)], ""))
    }))
}

fn row(entry: &AuditEntry) -> Markup {
    let job = entry.target.parse::<JobId>().ok().filter(|_| entry.action.starts_with("job."));
    html! {
        li {
            div.what {
                div.named {
                    strong { (entry.actor) } span.chip { (entry.action) }
                    @if let Some(job) = job { (rows::job_link(job)) } @else { span { (view::text(&entry.target)) } }
                    @if entry.outcome != "ok" { (badges::pill(if entry.outcome == "unknown" { "idle" } else { "bad" }, &entry.outcome)) }
                }
                div.meta {
                    span { (entry.role) ", by " (entry.through) @if let Some(token) = &entry.api_token { " with token " (token) } }
                    @if !entry.detail.is_empty() { span.remark { (view::text(&entry.detail)) } }
                }
            }
            div.times { (view::when_ms(Some(entry.at))) }
        }
    }
}
