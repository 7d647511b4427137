//! Signing a browser in with a single-use link, knowing it by its cookie, and signing it out.

use super::problem::{Page, Problem};
use super::view::layout;
use crate::access::sessions::SESSION_LIFETIME;
use crate::api::http::{self, Origin, guard};
use crate::api::{Actor, Hub};
use crate::fleet::VisibleJobs;
use axum::extract::{Extension, FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use jiff::SignedDuration;
use muster_common::Error;
use muster_common::base::keys::sha256_hex;
use muster_common::fleet::audit::Via;
use muster_common::fleet::role::Role;
use std::sync::Arc;

/// Somebody who is signed in.
#[derive(Clone)]
pub(super) struct Session {
    pub hub: Arc<Hub>,
    actor: Actor,
    secret: String,
}

impl std::ops::Deref for Session {
    type Target = Actor;

    fn deref(&self) -> &Actor {
        &self.actor
    }
}

impl Session {
    /// The jobs that this person may read.
    pub(super) fn jobs(&self) -> Result<VisibleJobs, Error> {
        self.hub.jobs.visible_to(self)
    }

    pub(super) async fn rights_changed(&mut self) {
        self.actor.rights_changed().await
    }

    pub(super) fn is(&self, role: Role) -> bool {
        self.role.includes(role)
    }

    /// For a page that is of no use without the role. The operation checks again when its form is sent.
    pub(super) fn require(&self, role: Role) -> Result<(), Problem> {
        let why = || format!("This needs the {role} role, and {} has the {} role.", self.name, self.role);
        self.is(role).then_some(()).ok_or_else(|| Problem::new(StatusCode::FORBIDDEN, why()))
    }

    /// Reads the person's rights afresh. It returns false once they have signed out or been revoked, or time is up.
    pub(super) async fn refresh(&mut self) -> bool {
        let is_signed_in = matches!(self.hub.access.key_of_session(&self.secret).await, Ok(Some(_)));
        is_signed_in && self.actor.refreshed().await.map(|actor| self.actor = actor).is_ok()
    }
}

impl<S: Sync> FromRequestParts<S> for Session {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        parts.extensions.get().cloned().ok_or_else(not_signed_in)
    }
}

fn not_signed_in() -> Problem {
    Problem::new(
        StatusCode::UNAUTHORIZED,
        "Run this in a terminal that is logged in to the hub, and open its link.",
    )
}

pub(super) struct Cookie {
    name: String,
    is_secure: bool,
}

impl Cookie {
    /// A browser sends a host's cookies to all of its ports, so each hub and port has a name of its own.
    pub(super) fn of(hub: &Hub, headers: &HeaderMap) -> Self {
        let site = guard::own_origin(hub, headers);
        let mark = &sha256_hex(format!("{} {site}", hub.authority.sha256()).as_bytes())[..12];
        let is_secure = site.starts_with("https:");
        // The prefix keeps another host of the same domain from setting it.
        Self { name: format!("{}muster_{mark}", if is_secure { "__Host-" } else { "" }), is_secure }
    }

    /// The one that holds an attempt to sign in through the provider.
    pub(super) fn of_attempt(self) -> Self {
        Self { name: self.name + "_attempt", ..self }
    }

    pub(super) fn secret_in(&self, headers: &HeaderMap) -> Option<String> {
        let lines = headers.get_all(header::COOKIE).into_iter().filter_map(|line| line.to_str().ok());
        let mut cookies = lines.flat_map(cookie::Cookie::split_parse).flatten();
        cookies.find(|cookie| cookie.name() == self.name).map(|cookie| cookie.value().to_owned())
    }

    /// `Lax`, so that a link to a job works from a chat. No GET changes anything.
    pub(super) fn set(&self, secret: &str, lifetime: SignedDuration) -> [(header::HeaderName, String); 1] {
        let cookie = cookie::Cookie::build((&self.name, secret))
            .path("/")
            .max_age(cookie::time::Duration::seconds(lifetime.as_secs()))
            .http_only(true)
            .same_site(cookie::SameSite::Lax)
            .secure(self.is_secure);
        [(header::SET_COOKIE, cookie.to_string())]
    }
}

pub(super) async fn sign_in(
    State(hub): State<Arc<Hub>>,
    Extension(origin): Extension<Origin>,
    Path(secret): Path<String>,
    method: Method,
    headers: HeaderMap,
) -> Response {
    let start = async {
        hub.access.throttles.anonymous_request(origin.address)?;
        let spent = || {
            let why =
                "That link has been used or has expired: each works once, for 5 minutes. This makes another.";
            Problem::new(StatusCode::UNAUTHORIZED, why)
        };
        let page = hub.access.page_of_link(&secret).await?.ok_or_else(spent)?;
        if method == Method::HEAD {
            return Ok(StatusCode::OK.into_response());
        }
        let secret = hub.access.sign_in(&secret).await?.ok_or_else(spent)?;
        enter(&hub, &headers, &secret, &page).await
    };
    start.await.unwrap_or_else(|problem: Problem| layout::outside(&problem))
}

/// Gives the browser a new session in place of any that it had, and sends it to the page.
pub(super) async fn enter(hub: &Hub, headers: &HeaderMap, secret: &str, page: &str) -> Page {
    let cookie = Cookie::of(hub, headers);
    if let Some(replaced) = cookie.secret_in(headers) {
        hub.access.sign_out(&replaced).await?;
    }
    Ok((cookie.set(secret, SESSION_LIFETIME), Redirect::to(page)).into_response())
}

pub(super) async fn sign_out(session: Session, headers: HeaderMap) -> Page {
    session.hub.access.sign_out(&session.secret).await?;
    Ok((Cookie::of(&session.hub, &headers).set("", SignedDuration::ZERO), Redirect::to("/")).into_response())
}

async fn find(hub: Arc<Hub>, request: &Parts) -> Result<Session, Problem> {
    let secret = Cookie::of(&hub, &request.headers).secret_in(&request.headers).ok_or_else(not_signed_in)?;
    let key = hub.access.key_of_session(&secret).await?.ok_or_else(not_signed_in)?;
    let actor =
        hub.access.identify(key.into(), http::request_info(&request.extensions, Via::Console)?).await?;
    Ok(Session { hub, actor, secret })
}

/// Stands before every page and action.
pub(super) async fn require(State(hub): State<Arc<Hub>>, request: Request, next: Next) -> Response {
    if !request.method().is_safe() && !guard::is_from_own_page(&hub, request.headers()) {
        let why = "That form did not come from one of this console's own pages, so nothing was changed.";
        return layout::outside(&Problem::new(StatusCode::FORBIDDEN, why));
    }
    let (head, body) = request.into_parts();
    let session = match find(hub.clone(), &head).await {
        Ok(session) => session,
        Err(problem) if problem.status == StatusCode::UNAUTHORIZED && hub.sign_in.has_provider() => {
            let page = head.uri.path_and_query().filter(|_| head.method.is_safe());
            return super::sign_in::invitation(&hub, page.map_or("/", |page| page.as_str()));
        }
        Err(problem) => return layout::outside(&problem),
    };
    let mut request = Request::from_parts(head, body);
    request.extensions_mut().insert(session.clone());
    let response = next.run(request).await;
    match response.extensions().get::<Problem>() {
        Some(problem) => layout::trouble(&session, problem),
        None => response,
    }
}
