//! Signing a browser in with a single-use link, knowing it by its cookie, and signing it out.

use super::problem::{Page, Problem};
use super::view::layout;
use super::{Origin, guard};
use crate::Hub;
use crate::access::http::{Via, Visitor};
use crate::access::ownership::Scope;
use crate::access::people::Principal;
use crate::access::{self};
use crate::api::grpc::Services;
use crate::storage::store::{StoreError, StoreResult};
use axum::extract::{Extension, FromRequestParts, Path, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header, request::Parts};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use jiff::{SignedDuration, Timestamp};
use muster_common::base::keys::{self, sha256_hex};
use muster_common::fleet::role::Role;

const LINK_LIFETIME: SignedDuration = SignedDuration::from_mins(5);
const SESSION_LIFETIME: SignedDuration = SignedDuration::from_hours(7 * 24);

/// Somebody who is signed in. Everybody may read jobs and nodes; all else goes through [`Self::ask`].
#[derive(Clone)]
pub(super) struct Session {
    pub hub: Services,
    person: Principal,
    visitor: Visitor,
    secret_sha256: String,
}

impl std::ops::Deref for Session {
    type Target = Principal;

    fn deref(&self) -> &Principal {
        &self.person
    }
}

impl Session {
    /// The jobs that this person may read.
    pub(super) fn scope(&self) -> Scope {
        access::scope(self)
    }

    /// A request to one of the hub's services, in this person's name.
    pub(super) fn ask<T>(&self, message: T) -> tonic::Request<T> {
        self.visitor.request(message)
    }

    pub(super) fn is(&self, role: Role) -> bool {
        self.role.includes(role)
    }

    /// For a page that is of no use without the role. The service checks again when its form is sent.
    pub(super) fn require(&self, role: Role) -> Result<(), Problem> {
        let why = || format!("This needs the {role} role, and {} has the {} role.", self.name, self.role);
        self.is(role).then_some(()).ok_or_else(|| Problem::new(StatusCode::FORBIDDEN, why()))
    }

    /// False once it has expired, or the person has signed out or been revoked.
    pub(super) async fn still_counts(&self) -> bool {
        matches!(self.hub.store.console_secret(&self.secret_sha256).await, Ok(Some(_)))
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

fn new_secret() -> StoreResult<String> {
    keys::random_secret::<32>().map(hex::encode).map_err(StoreError::failed)
}

/// The link's path, and when it expires.
pub(crate) async fn new_link(hub: &Hub, key_sha256: &str, page: &str) -> StoreResult<(String, Timestamp)> {
    let (secret, expires_at) = (new_secret()?, Timestamp::now() + LINK_LIFETIME);
    hub.store.add_sign_in_link(&sha256_hex(secret.as_bytes()), key_sha256, page, expires_at).await?;
    Ok((format!("/sign-in/{secret}"), expires_at))
}

struct Cookie {
    name: String,
    is_secure: bool,
}

impl Cookie {
    /// A browser sends a host's cookies to all of its ports, so each hub and port has a name of its own.
    fn of(hub: &Hub, headers: &HeaderMap) -> Self {
        let site = guard::own_origin(hub, headers);
        let mark = &sha256_hex(format!("{} {site}", hub.authority.sha256()).as_bytes())[..12];
        let is_secure = site.starts_with("https:");
        // The prefix keeps another host of the same domain from setting it.
        Self { name: format!("{}muster_{mark}", if is_secure { "__Host-" } else { "" }), is_secure }
    }

    fn digest_in(&self, headers: &HeaderMap) -> Option<String> {
        let lines = headers.get_all(header::COOKIE).into_iter().filter_map(|line| line.to_str().ok());
        let mut cookies =
            lines.flat_map(|line| line.split(';')).filter_map(|cookie| cookie.trim().split_once('='));
        cookies.find(|(name, _)| *name == self.name).map(|(_, secret)| sha256_hex(secret.as_bytes()))
    }

    /// `Lax`, so that a link to a job works from a chat. No GET changes anything.
    fn set(&self, secret: &str, lifetime: SignedDuration) -> [(header::HeaderName, String); 1] {
        let (name, seconds) = (&self.name, lifetime.as_secs());
        let secure = if self.is_secure { "; Secure" } else { "" };
        [(
            header::SET_COOKIE,
            format!("{name}={secret}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}"),
        )]
    }
}

pub(super) async fn sign_in(
    State(hub): State<Services>,
    Extension(origin): Extension<Origin>,
    Path(secret): Path<String>,
    method: Method,
    headers: HeaderMap,
) -> Response {
    let start = async {
        hub.throttles.anonymous_request(origin.address)?;
        let spent = || {
            let why =
                "That link has been used or has expired: each works once, for 5 minutes. This makes another.";
            Problem::new(StatusCode::UNAUTHORIZED, why)
        };
        let link = sha256_hex(secret.as_bytes());
        let Some((_, Some(page))) = hub.store.console_secret(&link).await? else { return Err(spent()) };
        if method == Method::HEAD {
            return Ok(StatusCode::OK.into_response());
        }
        let (secret, expires_at) = (new_secret()?, Timestamp::now() + SESSION_LIFETIME);
        match hub.store.start_session(&link, &sha256_hex(secret.as_bytes()), expires_at).await {
            Err(StoreError::Conflict(_)) => return Err(spent()),
            started => started?,
        }
        let cookie = Cookie::of(&hub, &headers);
        if let Some(replaced) = cookie.digest_in(&headers) {
            hub.store.end_session(&replaced).await?;
        }
        Ok((cookie.set(&secret, SESSION_LIFETIME), Redirect::to(&page)).into_response())
    };
    start.await.unwrap_or_else(|problem: Problem| layout::outside(&problem))
}

pub(super) async fn sign_out(session: Session, headers: HeaderMap) -> Page {
    session.hub.store.end_session(&session.secret_sha256).await?;
    Ok((Cookie::of(&session.hub, &headers).set("", SignedDuration::ZERO), Redirect::to("/")).into_response())
}

async fn find(hub: Services, headers: &HeaderMap) -> Result<Session, Problem> {
    let secret_sha256 = Cookie::of(&hub, headers).digest_in(headers).ok_or_else(not_signed_in)?;
    let Some((key, None)) = hub.store.console_secret(&secret_sha256).await? else {
        return Err(not_signed_in());
    };
    hub.throttles.request(&key)?;
    let visitor = Visitor::new(key, Via::Console);
    let person = hub.person_behind(&visitor).await?;
    Ok(Session { hub, person, visitor, secret_sha256 })
}

/// Stands before every page and action.
pub(super) async fn require(State(hub): State<Services>, mut request: Request, next: Next) -> Response {
    if !request.method().is_safe() && !guard::is_from_own_page(&hub, request.headers()) {
        let why = "That form did not come from one of this console's own pages, so nothing was changed.";
        return layout::outside(&Problem::new(StatusCode::FORBIDDEN, why));
    }
    let session = match find(hub, request.headers()).await {
        Ok(session) => session,
        Err(problem) => return layout::outside(&problem),
    };
    request.extensions_mut().insert(session.clone());
    let response = next.run(request).await;
    match response.extensions().get::<Problem>() {
        Some(problem) => layout::trouble(&session, problem),
        None => response,
    }
}
