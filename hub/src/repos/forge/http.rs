//! Calls to a forge's API: with a deadline, of a bounded size, and never redirected.

use super::ForgeUrl;
use super::limits::Limits;
use crate::telemetry;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};
use muster_common::base::text::{one_line, shorten};
use muster_common::{Error, Wording, refuse_unless};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, ETAG, HeaderMap, HeaderValue, IF_NONE_MATCH};
use reqwest::{Client, Method, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::sync::Arc;
use std::time::Duration;

const MAX_ANSWER: usize = 16 << 20;
const MAX_PAGES: usize = 40;
/// A rate limit that ends this soon is waited out.
const SHORT_WAIT: SignedDuration = SignedDuration::from_secs(5);
/// How much of a log's end is kept, and how much of it is read at all.
const MAX_LOG: usize = 1 << 20;
const MAX_LOG_READ: usize = 256 << 20;

/// The cause of an error that is a forge's refusal.
#[derive(Debug, thiserror::Error)]
#[error("HTTP {0}")]
struct HttpStatus(u16);

/// The cause of an error after which trying again is of no use before that time.
#[derive(Debug, thiserror::Error)]
#[error("not before {0}")]
pub(crate) struct RetryAt(pub Timestamp);

pub(crate) fn http_status(error: &Error) -> Option<u16> {
    error.cause().map(|HttpStatus(status)| *status)
}

/// `None` if the forge answered with one of these statuses.
pub(super) fn unless<T>(statuses: &[u16], outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(fault) if http_status(&fault).is_some_and(|status| statuses.contains(&status)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub(super) fn client(tls: rustls::ClientConfig) -> reqwest::Result<Client> {
    Client::builder()
        .tls_backend_preconfigured(tls)
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(10))
        .timeout(Duration::from_secs(30))
        .user_agent(concat!("muster/", env!("CARGO_PKG_VERSION")))
        .build()
}

/// For one segment of a path, or one value in a query.
pub(super) fn escaped(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text, RESERVED).to_string()
}

/// It has neither `Debug` nor `Display`, so it cannot slip into a message.
#[derive(Clone)]
pub(crate) struct Token(String);

impl Token {
    pub(crate) fn new(text: String) -> Result<Self, Error> {
        muster_common::require!(
            (8..=4096).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "that is not a token: one has 8 to 4096 characters, and no space. It comes on standard input"
        );
        Ok(Self(text))
    }

    /// For an App, until it has signed one.
    pub(super) fn pending() -> Self {
        Self("no token yet".to_owned())
    }

    pub(super) fn reveal(&self) -> &str {
        &self.0
    }

    /// As git's own protocol takes it.
    pub(super) fn basic(&self, login: &str) -> String {
        STANDARD.encode(format!("{login}:{}", self.0))
    }
}

#[derive(Clone)]
pub(super) struct Api {
    pub client: Client,
    pub forge: ForgeUrl,
    pub token: Token,
    /// All calls with the token share them.
    pub limits: Arc<Limits>,
    /// Whether nobody waits for its calls, which then give way to others.
    pub is_polling: bool,
}

pub(super) struct Answer<T> {
    pub content: T,
    pub headers: HeaderMap,
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

impl Api {
    pub(super) async fn get<T: DeserializeOwned>(&self, url: &str) -> Result<T, Error> {
        Ok(self.call(Method::GET, url, None).await?.content)
    }

    pub(super) async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        url: &str,
        body: Value,
    ) -> Result<T, Error> {
        Ok(self.call(method, url, Some(body)).await?.content)
    }

    pub(super) async fn list<T: DeserializeOwned>(&self, url: &str) -> Result<Vec<T>, Error> {
        // Gitea and Forgejo put `null` in place of an item that they cannot load.
        Ok(self.pages(url, |page: Vec<Option<T>>| page, |_| false).await?.into_iter().flatten().collect())
    }

    /// Asks for pages by number, since a link to the next one could lead anywhere. `url` has a query already.
    pub(super) async fn pages<P: DeserializeOwned, T>(
        &self,
        url: &str,
        items_of: impl Fn(P) -> Vec<T>,
        is_far_enough: impl Fn(&T) -> bool,
    ) -> Result<Vec<T>, Error> {
        let mut items = Vec::new();
        for page in 1..=MAX_PAGES {
            let Answer { content, headers } =
                self.call(Method::GET, &format!("{url}&page={page}"), None).await?;
            let page = items_of(content);
            // GitLab leaves out what the token may not read after it has cut the page, so an empty one need not be the last.
            let is_announced = header(&headers, "x-next-page").is_some_and(|next| !next.is_empty());
            let is_last = page.last().map_or(!is_announced, &is_far_enough);
            items.extend(page);
            let has_more = header(&headers, "link").is_some_and(|links| links.contains(r#"rel="next""#))
                || is_announced
                || header(&headers, "x-total-count").and_then(|all| all.parse().ok()) > Some(items.len());
            if is_last || !has_more {
                return Ok(items);
            }
        }
        Err(self.too_many_pages())
    }

    pub(super) fn too_many_pages(&self) -> Error {
        Error::refused(format!("a list from {} is too long to be read", self.forge))
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        url: &str,
        body: Option<Value>,
    ) -> Result<Answer<T>, Error> {
        let cached = self.limits.cached(url).filter(|_| method == Method::GET);
        let tag = cached.as_ref().and_then(|(headers, _)| headers.get(ETAG));
        let response = self.exchange(method.clone(), url, &self.bearer(), body, tag).await?;
        let (headers, bytes) = match cached {
            Some(cached) if response.status() == StatusCode::NOT_MODIFIED => cached,
            _ => {
                let response = self.successful(&method, url, response).await?;
                let (headers, bytes) = (response.headers().clone(), Bytes::from(self.read(response).await?));
                if method == Method::GET && headers.contains_key(ETAG) {
                    self.limits.cache(url, &headers, &bytes);
                }
                (headers, bytes)
            }
        };
        let content =
            serde_json::from_slice(if bytes.is_empty() { b"null" } else { &bytes }).map_err(|error| {
                Error::refused(format!(
                    "the answer from {} cannot be read ({})",
                    self.forge,
                    self.harmless(&error.to_string())
                ))
                .hint("check the forge's address and kind")
            })?;
        Ok(Answer { content, headers })
    }

    /// The URL is itself a secret, so no error repeats it.
    pub(super) async fn without_login(&self, method: Method, url: &str) -> Result<Value, Error> {
        let sent =
            self.client.request(method.clone(), url).header(reqwest::header::CONTENT_LENGTH, 0).send().await;
        let response = sent.map_err(|error| self.unreachable(error.without_url()))?;
        let response = self.successful(&method, "", response).await?;
        Ok(serde_json::from_slice(&self.read(response).await?).unwrap_or_default())
    }

    fn bearer(&self) -> String {
        format!("Bearer {}", self.token.0)
    }

    /// The end of a CI log, unless the forge has none or keeps it from this token.
    pub(super) async fn log(&self, url: &str) -> Result<Option<String>, Error> {
        let mut response = self.exchange(Method::GET, url, &self.bearer(), None, None).await?;
        // GitHub sends the caller on to storage, whose link is all the login that it needs.
        if let Some(link) = header(response.headers(), "location").filter(|link| link.starts_with("https://"))
        {
            response =
                self.client.get(link).send().await.map_err(|error| self.unreachable(error.without_url()))?;
        }
        let answer = self.successful(&Method::GET, url, response).await;
        let Some(mut response) = unless(&[302, 403, 404, 410], answer)? else { return Ok(None) };
        let (mut end, mut read) = (Vec::new(), 0);
        while read < MAX_LOG_READ
            && let Some(piece) =
                response.chunk().await.map_err(|error| self.unreachable(error.without_url()))?
        {
            read += piece.len();
            end.extend(piece);
            if end.len() > 2 * MAX_LOG {
                end.drain(..end.len() - MAX_LOG);
            }
        }
        Ok(Some(String::from_utf8_lossy(&end).replace(&self.token.0, "[token]")))
    }

    /// The response, if it is a success.
    pub(super) async fn request(
        &self,
        method: Method,
        url: &str,
        authorization: &str,
    ) -> Result<Response, Error> {
        let response = self.exchange(method.clone(), url, authorization, None, None).await?;
        self.successful(&method, url, response).await
    }

    async fn successful(&self, method: &Method, url: &str, response: Response) -> Result<Response, Error> {
        match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(self.refusal(
                method,
                url,
                status,
                &complaint(&self.read(response).await.unwrap_or_default()),
            )),
        }
    }

    /// The response, if it is no refusal and no failure.
    async fn exchange(
        &self,
        method: Method,
        url: &str,
        authorization: &str,
        body: Option<Value>,
        tag: Option<&HeaderValue>,
    ) -> Result<Response, Error> {
        let _turn = if self.is_polling { Some(self.limits.turn_to_poll().await) } else { None };
        let mut authorization =
            HeaderValue::from_str(authorization).map_err(|_| Error::refused("the token is malformed"))?;
        authorization.set_sensitive(true);
        for _ in 0..3 {
            let left = crate::clock::now().duration_until(self.limits.until());
            if left > SHORT_WAIT {
                break;
            } else if left.is_positive() {
                tokio::time::sleep(left.unsigned_abs()).await;
            }
            let request = self.client.request(method.clone(), url).header(AUTHORIZATION, &authorization);
            let mut request = request.header(ACCEPT, "application/json, */*");
            if let Some(tag) = tag {
                request = request.header(IF_NONE_MATCH, tag);
            }
            if let Some(body) = &body {
                request = request.header(CONTENT_TYPE, "application/json").body(body.to_string());
            }
            let (began, sent) = (std::time::Instant::now(), request.send().await);
            let class = sent
                .as_ref()
                .map_or("none".to_owned(), |answer| telemetry::status_class(answer.status().as_u16()));
            telemetry::FORGE_SECONDS
                .with_label_values(&[method.as_str(), &class])
                .observe(began.elapsed().as_secs_f64());
            let response = sent.map_err(|error| self.unreachable(error))?;
            let (status, headers) = (response.status(), response.headers().clone());
            self.limits.note_answer(&headers, status != StatusCode::NOT_MODIFIED);
            if status.is_success() || status.is_redirection() {
                return Ok(response);
            }
            let said = complaint(&self.read(response).await.unwrap_or_default());
            if !is_rate_limit(status, &headers, &said) {
                return Err(self.refusal(&method, url, status, &said));
            }
            self.limits.note_reached(&headers);
        }
        Err(self.rate_limited())
    }

    pub(super) fn rate_limited(&self) -> Error {
        let until = self.limits.until();
        let why = format!("the token has reached a rate limit of {}, until {until:.0}", self.forge);
        Error::upstream(why).caused_by(RetryAt(until))
    }

    async fn read(&self, mut response: Response) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        while let Some(piece) = response.chunk().await.map_err(|error| self.unreachable(error))? {
            refuse_unless!(
                bytes.len() + piece.len() <= MAX_ANSWER,
                "an answer from {} exceeds 16 MiB",
                self.forge
            );
            bytes.extend(piece);
        }
        Ok(bytes)
    }

    fn unreachable(&self, error: reqwest::Error) -> Error {
        let (forge, cause) =
            (&self.forge, self.harmless(&anyhow::Error::from(error).root_cause().to_string()));
        match cause.contains("certificate") {
            true => Error::refused(format!("the hub does not trust {forge} ({cause})"))
                .hint("its `extra_ca` setting names further authorities"),
            false => Error::upstream(format!("{forge} cannot be reached: {cause}")),
        }
    }

    fn refusal(&self, method: &Method, url: &str, status: StatusCode, said: &str) -> Error {
        let forge = &self.forge;
        let path = reqwest::Url::parse(url).map(|url| url.path().to_owned()).unwrap_or_default();
        let said = if said.is_empty() { String::new() } else { format!(": {}", self.harmless(said)) };
        let why = format!("{forge} answered {method} {path} with {}{said}", status.as_u16());
        let refusal = match status.as_u16() {
            408 | 500.. => return Error::upstream(why),
            401 => Error::refused(why).hint_below(format!(
                "The token is wrong, has expired or was revoked; an admin can give another: muster forge add {forge}"
            )),
            300..=399 => Error::refused(why).hint_below(Wording::command(
                "The hub follows no redirect. If the repository has moved, an admin can say where",
                "repo set",
                "--upstream URL",
            )),
            _ => Error::refused(why),
        };
        refusal.caused_by(HttpStatus(status.as_u16()))
    }

    /// The forge's words, fit to be shown.
    pub(super) fn harmless(&self, text: &str) -> String {
        one_line(&shorten(&text.replace(&self.token.0, "[token]"), 400))
    }
}

/// What the three kinds of forge put in the JSON of an error.
fn complaint(body: &[u8]) -> String {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let detail = |error: &Value| match (error["field"].as_str(), error["code"].as_str()) {
        (Some(field), Some(code)) if error["message"].is_null() => Value::from(format!("{field}: {code}")),
        _ if error.is_string() => error.clone(),
        _ => error["message"].clone(),
    };
    let details: Vec<_> = body["errors"].as_array().into_iter().flatten().map(detail).collect();
    let parts = [&body["message"], &body["error"], &body["error_description"]].into_iter().chain(&details);
    let parts = parts.filter(|part| !part.is_null());
    parts
        .map(|part| part.as_str().map_or_else(|| part.to_string(), str::to_owned))
        .collect::<Vec<_>>()
        .join("; ")
}

fn is_rate_limit(status: StatusCode, headers: &HeaderMap, said: &str) -> bool {
    status == StatusCode::TOO_MANY_REQUESTS
        || (status == StatusCode::FORBIDDEN
            && (headers.contains_key("retry-after")
                || header(headers, "x-ratelimit-remaining") == Some("0")
                || said.contains("rate limit")))
}
