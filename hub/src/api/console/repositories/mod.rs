//! The list of repositories, and adding one.

mod page;
mod settings;

pub(super) use page::{act, show};

use super::form::Form;
use super::problem::{Page, Problem};
use super::session::Session;
use super::view::icons::Icon;
use super::view::layout::{Frame, heading};
use super::view::{self, badges, card, fields, number, repository};
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use muster_common::fleet::role::Role;
use muster_common::git::url;
use muster_proto::v1::open_request::Identity;
use muster_proto::v1::{Repository, SetRepositoryRequest};

const PAGE: usize = 100;

fn name(repository: &Repository) -> String {
    repository::shown(repository.origin.strip_prefix("url:").unwrap_or(&repository.name))
}

pub(super) async fn list(session: Session, form: Form) -> Page {
    let (mut all, wanted) =
        (session.hub.repositories.list(&session).await?, form.raw("q").trim().to_lowercase());
    let is_empty = all.is_empty();
    all.retain(|repository| name(repository).to_lowercase().contains(&wanted));
    let pages = all.len().div_ceil(PAGE).max(1);
    let page = form.number::<usize>("page").unwrap_or(1).clamp(1, pages);
    let link = |page: usize| {
        (1..=pages)
            .contains(&page)
            .then(|| form.link("/repositories", &["q"], &[("page", &page.to_string())]))
    };
    Ok(Frame::new(&session, "/repositories", "Repositories").status(form.status()).around(html! {
        (heading("Repositories", "Who may use each, and what its jobs get.", html! {}))
        div.notices { (form.general_problem()) }
        div.with-aside[session.is(Role::Admin)] {
            div {
                @if !is_empty { form.filters action="/repositories" role="search" { (fields::search("q", "Search names", &form)) } }
                section.card {
                    @if is_empty {
                        (view::empty(Icon::Repository, "No repositories yet", "A checkout becomes one with its first job.", Some("muster run -- true")))
                    } @else if all.is_empty() { (view::empty(Icon::Search, "No repository matches", "", None)) }
                    ul.rows { @for repository in all.iter().skip((page - 1) * PAGE).take(PAGE) { (row(repository)) } }
                }
                (view::pager([("Previous", link(page - 1)), ("Next", link(page + 1))], &format!("{} repositories", number(all.len()))))
            }
            @if session.is(Role::Admin) {
                aside {
                    (card("Add a repository", html! {
                        form.body method="post" action="/repositories" {
                            (form.field("url", "URL").example("https://git.example.com/team/app")
                                .hint("The hub then fetches it with its own credentials, for all of its people.").line())
                            div.send { button.primary { "Add the repository" } }
                        }
                    }))
                }
            }
        }
    }))
}

fn standing(repository: &Repository) -> Markup {
    if repository.added { badges::pill("good", "added") } else { badges::pill("idle", "not added") }
}

fn row(repository: &Repository) -> Markup {
    html! {
        li {
            div.what {
                div.named { a.title href=(repository::address(&repository.id)) data-row { (name(repository)) } (standing(repository)) }
                div.meta {
                    span.id { (repository.id) }
                    @if let Some(base) = &repository.base { span { (Icon::Branch) (view::text(base)) } }
                    span.remark { (Icon::People) (repository.users.join(", ")) }
                }
            }
        }
    }
}

/// Returns its id.
async fn try_to_add(session: &Session, form: &Form) -> Result<String, Problem> {
    let address = form.required("url", |text| url::check_fetchable(text).map(|_| text.to_owned()))?;
    let repositories = &session.hub.repositories;
    let id = repositories.open(session, Some(Identity::RemoteUrl(address))).await?.repository;
    Ok(repositories.set_repository(session, SetRepositoryRequest { id, ..Default::default() }).await?.id)
}

pub(super) async fn add(session: Session, form: Form) -> Page {
    // Anybody else would be left with a repository that was opened and not added.
    session.require(Role::Admin)?;
    match try_to_add(&session, &form).await {
        Ok(id) => Ok(Redirect::to(&repository::address(id)).into_response()),
        Err(problem) => list(session, form.failed(problem)).await,
    }
}
