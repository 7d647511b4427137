//! The pages and calls of signing in through the provider, for a browser and for a terminal.

use super::form::{self, Form};
use super::problem::{Page, Problem};
use super::route::{get, post};
use super::session::{self, Cookie, Session};
use super::view::fields::hidden;
use super::view::icons::Icon;
use super::view::layout::{self, Frame, heading};
use super::view::{self, card};
use crate::access::RequestInfo;
use crate::api::{Hub, http};
use crate::nodes::sign_in::{CALLBACK, TIME_TO_SIGN_IN};
use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Extensions, HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use maud::{Markup, html};
use muster_common::Result;
use muster_common::base::text::quoted;
use muster_common::fleet::audit::Via;
use serde_json::{Value, json};
use std::sync::Arc;

const START: &str = "/oidc/start";

/// For those who have no session yet.
pub(super) fn open_routes() -> Router<Arc<Hub>> {
    Router::new()
        .route(START, get(start))
        .route(CALLBACK, get(come_back))
        .route("/oidc/device", post(new_device))
        .route("/oidc/token", post(poll))
        .layer(DefaultBodyLimit::max(1024))
}

fn stranger(hub: &Hub, extensions: &Extensions) -> Result<RequestInfo> {
    let origin = http::request_info(extensions, Via::Console)?;
    hub.access.throttles.anonymous_request(origin.address).map(|()| origin)
}

/// A link must not be able to send somebody on to another site.
fn own_page(asked: &str) -> &str {
    let is_plain = asked.len() <= 1000 && asked.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    if is_plain && asked.starts_with('/') && !asked.starts_with("//") { asked } else { "/" }
}

/// The provider sends the browser back to the console's own address, so the attempt must begin there.
fn button(hub: &Hub, page: &str) -> Markup {
    html! { a.button.primary #sign-in href={ (hub.console.url) (form::link(START, &[("page", page)])) } { "Sign in" } }
}

pub(super) fn invitation(hub: &Hub, page: &str) -> Response {
    let why = "Use your company's account. If you have logged in with a token, run `muster console`.";
    layout::outside_with(&Problem::new(StatusCode::UNAUTHORIZED, why), button(hub, page))
}

fn failed(hub: &Hub, problem: &Problem) -> Response {
    layout::outside_with(problem, html! { @if hub.sign_in.has_provider() { (button(hub, "/")) } })
}

async fn start(
    State(hub): State<Arc<Hub>>,
    extensions: Extensions,
    headers: HeaderMap,
    query: Form,
) -> Response {
    let begun = async {
        stranger(&hub, &extensions)?;
        let (url, attempt) = hub.sign_in.begin(own_page(query.raw("page"))).await?;
        Ok((Cookie::of(&hub, &headers).of_attempt().set(&attempt, TIME_TO_SIGN_IN), Redirect::to(&url))
            .into_response())
    };
    begun.await.unwrap_or_else(|problem: Problem| failed(&hub, &problem))
}

async fn come_back(
    State(hub): State<Arc<Hub>>,
    extensions: Extensions,
    headers: HeaderMap,
    query: Form,
) -> Response {
    let finished = async {
        let origin = stranger(&hub, &extensions)?;
        if let Some(error) = query.text("error") {
            let why = format!("The provider has not signed you in. It says {}.", quoted(error));
            return Err(Problem::new(StatusCode::UNAUTHORIZED, why));
        }
        let attempt = Cookie::of(&hub, &headers).of_attempt().secret_in(&headers).unwrap_or_default();
        let (secret, page) =
            hub.sign_in.finish(origin, &attempt, (query.raw("state"), query.raw("code"))).await?;
        session::enter(&hub, &headers, &secret, &page).await
    };
    finished.await.unwrap_or_else(|problem| failed(&hub, &problem))
}

fn for_terminal(answer: Result<Value>) -> Response {
    let (status, body) = match answer.map_err(Problem::from) {
        Ok(body) => (StatusCode::OK, body),
        Err(problem) => (problem.status, json!({"error": problem.message})),
    };
    (status, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

async fn new_device(State(hub): State<Arc<Hub>>, extensions: Extensions) -> Response {
    let made = async {
        let (secret, code) = hub.sign_in.new_device(&stranger(&hub, &extensions)?).await?;
        Ok(json!({"secret": secret, "code": code, "url": format!("{}/device", hub.console.url)}))
    };
    for_terminal(made.await)
}

async fn poll(State(hub): State<Arc<Hub>>, extensions: Extensions, form: Form) -> Response {
    let asked = async {
        stranger(&hub, &extensions)?;
        Ok(json!({"token": hub.sign_in.token_for_device(form.raw("secret")).await?}))
    };
    for_terminal(asked.await)
}

fn device_page(session: &Session, status: StatusCode, content: Markup) -> Response {
    let title = "Log a terminal in";
    Frame::new(session, "", title).status(status).around(html! { (heading(title, "", html! {})) (content) })
}

fn ask_for_code(session: &Session, form: &Form) -> Response {
    device_page(
        session,
        form.status(),
        html! {
            div.notices { (form.general_problem()) }
            (card("The code in your terminal", html! {
                form.body action="/device" {
                    (form.field("code", "Code").example("BCDF-GHJK").line())
                    div.send { button.primary { "Go on" } }
                }
            }))
        },
    )
}

pub(super) async fn show_device(session: Session, query: Form) -> Page {
    let Some(typed) = query.owned("code") else { return Ok(ask_for_code(&session, &query)) };
    let (code, address) = match session.hub.sign_in.waiting_device(&session, &typed).await {
        Ok(waiting) => waiting,
        Err(refusal) => return Ok(ask_for_code(&session, &query.failed(refusal.into()))),
    };
    Ok(device_page(
        &session,
        StatusCode::OK,
        card(
            "Is this your terminal?",
            html! {
                form.body method="post" action="/device" {
                    (hidden("code", &code))
                    p { "A terminal at " (view::code(address)) " shows this code:" }
            p { strong { (view::code(&code)) } }
                    p { "It will act as " strong { (session.name) } ". Confirm only if you have just run " (view::code("muster login")) " yourself, and never a code that somebody has sent you." }
                    div.send { button.primary name="do" value="confirm" { "Log it in" } " " button name="do" value="refuse" { "It is not mine" } }
                }
            },
        ),
    ))
}

pub(super) async fn answer_device(session: Session, form: Form) -> Page {
    let is_theirs = form.raw("do") == "confirm";
    session.hub.sign_in.answer_device(&session, form.raw("code"), is_theirs).await?;
    let said = if is_theirs { "The terminal is logging in" } else { "The terminal is turned down" };
    Ok(device_page(
        &session,
        StatusCode::OK,
        html! { section.card { (view::empty(Icon::Key, said, "You can close this page.", None)) } },
    ))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_sign_in_leads_only_to_a_page_of_the_console() {
        assert_eq!(super::own_page("/jobs?q=a%20b"), "/jobs?q=a%20b");
        for asked in ["", "https://example.com", "//example.com", "/\\example.com", "/\t/example.com", "/é"]
        {
            assert_eq!(super::own_page(asked), "/", "{asked}");
        }
    }
}
