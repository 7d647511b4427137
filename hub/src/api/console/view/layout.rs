//! What surrounds every page.

use super::icons::Icon;
use super::{command, sentence};
use crate::api::console::assets;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use maud::{DOCTYPE, Markup, html};
use muster_common::base::text::one_line;
use muster_common::fleet::role::Role;

/// Each with its address, the key that follows `g`, and who may see it.
const SECTIONS: [(&str, &str, Icon, char, Role); 14] = [
    ("Inbox", "/", Icon::Download, 'i', Role::Viewer),
    ("Overview", "/overview", Icon::Overview, 'o', Role::Viewer),
    ("Jobs", "/jobs", Icon::List, 'j', Role::Viewer),
    ("Repositories", "/repositories", Icon::Repository, 'r', Role::Viewer),
    ("Campaigns", "/campaigns", Icon::Columns, 'm', Role::Viewer),
    ("Usage", "/usage", Icon::Chart, 'u', Role::Viewer),
    ("Nodes", "/nodes", Icon::Node, 'n', Role::Viewer),
    ("Schedules", "/schedules", Icon::Clock, 'c', Role::Viewer),
    ("Secrets", "/secrets", Icon::Key, 's', Role::Viewer),
    ("Policy", "/policy", Icon::Globe, 'l', Role::Viewer),
    ("Forges", "/forges", Icon::Branch, 'f', Role::Admin),
    ("Webhooks", "/webhooks", Icon::Send, 'w', Role::Submitter),
    ("People", "/people", Icon::People, 'p', Role::Admin),
    ("Audit log", "/audit", Icon::Scroll, 'a', Role::Admin),
];

const SHORTCUTS: [(&str, &str); 5] = [
    ("/", "Search"),
    ("j k", "Next or previous row"),
    ("[ ]", "Previous or next tab"),
    ("n", "New job"),
    ("?", "These keys"),
];

pub(in crate::api) struct Frame<'a> {
    session: &'a Session,
    /// Its address in [`SECTIONS`].
    section: &'a str,
    title: String,
    live: Option<String>,
    status: StatusCode,
}

impl<'a> Frame<'a> {
    pub(in crate::api) fn new(session: &'a Session, section: &'a str, title: &str) -> Self {
        Self { session, section, title: one_line(title), live: None, status: StatusCode::OK }
    }

    /// The script fetches the page again whenever this stream says so.
    pub(in crate::api) fn live(self, stream: Option<String>) -> Self {
        Self { live: stream, ..self }
    }

    pub(in crate::api) fn status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub(in crate::api) fn around(self, content: Markup) -> Response {
        let (name, role) = (&self.session.name, self.session.role);
        let sections = || {
            SECTIONS.iter().filter(|(_, address, .., needed)| {
                self.session.is(*needed) || (*address == "/audit" && self.session.is_any_admin())
            })
        };
        let body = html! {
            a.skip href="#main" { "Skip to the content" }
            header.side {
                a.brand href="/" { span.logo { (Icon::Logo) } "Muster" }
                nav aria-label="Sections" {
                    @for (label, address, icon, key, _) in sections() {
                        a href=(address) data-go=(key) aria-current=[(*address == self.section).then_some("page")] {
                            (icon) (label)
                        }
                    }
                }
                div.account {
                    div.who { strong { (name) } span { (role) } }
                    button.plain type="button" data-theme-switch aria-label="Light or dark" title="Light or dark" {
                        (Icon::Theme)
                    }
                    form method="post" action="/sign-out" {
                        button.plain aria-label="Sign out" title="Sign out" { (Icon::Exit) }
                    }
                }
            }
            main #main data-live=[&self.live] tabindex="-1" { (content) }
            p #offline role="status" hidden { "The hub does not answer. This page may be out of date." }
            dialog #keys aria-label="Keys" {
                h2 { "Keys" }
                dl {
                    @for (keys, meaning) in SHORTCUTS {
                        dt { @for key in keys.split(' ') { kbd { (key) } } } dd { (meaning) }
                    }
                    @for (label, _, _, key, _) in sections() { dt { kbd { "g" } kbd { (key) } } dd { (label) } }
                }
                form method="dialog" { button { "Close" } }
            }
        };
        document(self.status, &self.title, body)
    }
}

fn document(status: StatusCode, title: &str, body: Markup) -> Response {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Muster" }
                link rel="icon" href=(assets::url("icon.svg"));
                link rel="stylesheet" href=(assets::url("console.css"));
                script src=(assets::url("console.js")) {}
            }
            body { (body) }
        }
    };
    (status, Html(page.into_string())).into_response()
}

/// The top of a page.
pub(in crate::api) fn heading(title: &str, explanation: &str, actions: Markup) -> Markup {
    html! {
        header.heading {
            div { h1 { (title) } @if !explanation.is_empty() { p.muted { (sentence(explanation)) } } }
            div.actions { (actions) }
        }
    }
}

fn title_of(problem: &Problem) -> &'static str {
    match problem.status {
        StatusCode::UNAUTHORIZED => "Sign in",
        StatusCode::FORBIDDEN => "Not allowed",
        StatusCode::NOT_FOUND => "Not found",
        status if status.is_server_error() => "The hub could not do that",
        _ => "That did not work",
    }
}

/// For somebody who is not signed in.
pub(in crate::api) fn outside(problem: &Problem) -> Response {
    outside_with(
        problem,
        html! { @if problem.status == StatusCode::UNAUTHORIZED { (command("muster console")) } },
    )
}

/// `next` is what they can do about it.
pub(in crate::api) fn outside_with(problem: &Problem, next: Markup) -> Response {
    let body = html! {
        main.outside {
            span.logo { (Icon::Logo) }
            h1 { (title_of(problem)) }
            p.muted { (sentence(&problem.message)) }
            (next)
        }
    };
    document(problem.status, title_of(problem), body)
}

pub(in crate::api) fn trouble(session: &Session, problem: &Problem) -> Response {
    Frame::new(session, "", title_of(problem)).status(problem.status).around(html! {
        div.empty {
            (Icon::Alert)
            h1 { (title_of(problem)) }
            p role="alert" { (sentence(&problem.message)) }
            a.button href="/" { "Go to the inbox" }
        }
    })
}
