//! One repository: its latest jobs, its settings and its caches.

use super::{name, settings, standing};
use crate::access::Action;
use crate::api::console::form::{self, Form};
use crate::api::console::problem::{Page, Problem};
use crate::api::console::session::Session;
use crate::api::console::view::fields::confirmed;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::layout::Frame;
use crate::api::console::view::{self, card, chips, facts, repository, rows};
use crate::fleet::JobRecord;
use crate::fleet::rows::summaries::{Cursor, JobFilter};
use axum::extract::Path;
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use muster_common::base::ids::Name;
use muster_common::fleet::role::Role;
use muster_proto::v1::Repository;
use std::collections::BTreeSet;

const RECENT_JOBS: usize = 8;

pub(in crate::api) async fn show(session: Session, Path(id): Path<String>) -> Page {
    page(&session, &id, None).await
}

/// `refused` is the form of its settings, if that is shown again.
async fn page(session: &Session, id: &str, refused: Option<Form>) -> Page {
    let row = session.hub.repositories.repository_for(session, Action::ReadRepository, id).await?;
    let may_set = session.may(Action::SetRepository, &row);
    let (may_remove, shown) = (session.may(Action::RemoveRepository, &row), Repository::from(row));
    let filter = JobFilter { repositories: vec![shown.id.clone()], ..JobFilter::default() };
    let jobs = session.jobs()?.search_jobs(&filter, Cursor::Before(i64::MAX), RECENT_JOBS).await?;
    let nodes = session.hub.jobs.idle_nodes_with_cache(session, id).await?;
    let mut triggers = session.hub.automations.triggers(session).await?;
    triggers.retain(|trigger| trigger.repository == shown.id);
    let (form, address) =
        (refused.unwrap_or_else(|| settings::filled(&shown)), repository::address(&shown.id));
    let source = match (shown.origin.strip_prefix("url:"), jobs.first()) {
        (Some(url), _) => Some(format!("url:https://{url}")),
        (None, last) => last.map(|last| format!("job:{}", last.job.id)),
    };
    Ok(Frame::new(session, "/repositories", &name(&shown)).status(form.status()).around(html! {
        header.heading {
            div {
                p.crumbs { a href="/repositories" { "Repositories" } " / " span.id { (shown.id) } }
                h1 { (name(&shown)) }
                div.meta { (standing(&shown)) }
            }
            div.actions {
                @if may_remove {
                    (confirmed("Remove", &address, "This erases it from the hub and the nodes for good, with all of its jobs.", &[("do", "remove")]))
                }
                @if let Some(source) = source.filter(|_| session.is(Role::Submitter)) {
                    a.button.primary href=(form::link("/jobs/new", &[("source", &source)])) { (Icon::Plus) "New job" }
                }
            }
        }
        div.notices { (form.general_problem()) }
        div.with-aside {
            div.stack {
                (card("Recent jobs", html! {
                    @if jobs.is_empty() { (view::empty(Icon::List, "It has had no job yet", "", None)) } @else {
                        (rows::job_list(&jobs, false))
                        p.body { a href=(form::link("/jobs", &[("repository", &shown.id)])) { "All of its jobs" } }
                    }
                }))
                (card("Triggers", crate::api::console::automation::triggers::list(session, &triggers)))
                (card("Settings", if may_set { settings::editor(&shown, &form) } else { settings::summary(&form) }))
            }
            aside { (card("Caches", caches(&jobs, nodes))) }
        }
    }))
}

fn caches(jobs: &[JobRecord], idle_nodes: Option<Vec<Name>>) -> Markup {
    let folders: BTreeSet<_> = jobs.iter().flat_map(|record| &record.job.spec.caches).collect();
    let nodes = match idle_nodes {
        None => html! { "none" },
        Some(idle) if idle.is_empty() => html! { "only some that are not idle" },
        Some(idle) => html! { span.chips { @for node in idle { (rows::node_link(node)) } } },
    };
    html! {
        div #caches {
            (facts([("Folders", Some(chips(folders).unwrap_or_else(|| html! { "none in its recent jobs" }))), ("Nodes", Some(nodes))]))
        }
        p.body.hint { (view::sentence("`caches` in its `.muster.toml` names the folders. Each node keeps its own copy, and idle ones that have one are listed.")) }
    }
}

async fn save(session: &Session, id: &str, form: &Form) -> Result<(), Problem> {
    let repositories = &session.hub.repositories;
    let current = repositories.repository_for(session, Action::ReadRepository, id).await?.into();
    Ok(repositories.set_repository(session, settings::request(&current, form)?).await.map(drop)?)
}

pub(in crate::api) async fn act(session: Session, Path(id): Path<String>, form: Form) -> Page {
    if form.raw("do") == "remove" {
        session.hub.retention.remove_repository(&session, &id).await?;
        return Ok(Redirect::to("/repositories").into_response());
    }
    match save(&session, &id, &form).await {
        Ok(()) => Ok(Redirect::to(&repository::address(id)).into_response()),
        Err(problem) if !session.is_any_admin() => Err(problem),
        Err(problem) => page(&session, &id, Some(form.failed(problem))).await,
    }
}
