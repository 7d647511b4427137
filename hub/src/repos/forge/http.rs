//! Calls to a forge's API: with a deadline, of a bounded size, and never redirected.

use super::{ForgeError, ForgeUrl, Outcome};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::{SignedDuration, Timestamp};
use muster_common::base::text::{one_line, shorten};
use muster_common::base::wire::Invalid;
use muster_common::require;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Client, Method, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

const MAX_ANSWER: usize = 16 << 20;
const MAX_PAGES: usize = 40;
/// A rate limit that ends this soon is waited out.
const SHORT_WAIT: SignedDuration = SignedDuration::from_secs(5);
const DEFAULT_WAIT: i64 = 60;
const MAX_WAIT: i64 = 3600;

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
    pub(crate) fn new(text: String) -> Result<Self, Invalid> {
        require!(
            (8..=4096).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "that is no token: one has 8 to 4096 characters, and no space. It comes on standard input"
        );
        Ok(Self(text))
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
    /// Until when the forge has asked to be left alone. All calls to it share this.
    pub limited_until: Arc<Mutex<Timestamp>>,
}

pub(super) struct Answer<T> {
    pub content: T,
    pub headers: HeaderMap,
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

impl Api {
    pub(super) async fn get<T: DeserializeOwned>(&self, url: &str) -> Outcome<T> {
        Ok(self.call(Method::GET, url, None).await?.content)
    }

    pub(super) async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        url: &str,
        body: Value,
    ) -> Outcome<T> {
        Ok(self.call(method, url, Some(body)).await?.content)
    }

    pub(super) async fn list<T: DeserializeOwned>(&self, url: &str) -> Outcome<Vec<T>> {
        // Gitea and Forgejo put `null` in place of an item that they cannot load.
        Ok(self.pages(url, |page: Vec<Option<T>>| page, |_| false).await?.into_iter().flatten().collect())
    }

    /// Asks for pages by number, since a link to the next one could lead anywhere. `url` has a query already.
    pub(super) async fn pages<P: DeserializeOwned, T>(
        &self,
        url: &str,
        items_of: impl Fn(P) -> Vec<T>,
        is_far_enough: impl Fn(&T) -> bool,
    ) -> Outcome<Vec<T>> {
        let mut items = Vec::new();
        for page in 1..=MAX_PAGES {
            let Answer { content, headers } =
                self.call(Method::GET, &format!("{url}&page={page}"), None).await?;
            let page = items_of(content);
            let is_last = page.last().is_none_or(&is_far_enough);
            items.extend(page);
            let has_more = header(&headers, "link").is_some_and(|links| links.contains(r#"rel="next""#))
                || header(&headers, "x-next-page").is_some_and(|next| !next.is_empty())
                || header(&headers, "x-total-count").and_then(|all| all.parse().ok()) > Some(items.len());
            if is_last || !has_more {
                return Ok(items);
            }
        }
        Err(self.too_many_pages())
    }

    pub(super) fn too_many_pages(&self) -> ForgeError {
        ForgeError::permanent(format!("a list from {} is too long to be read", self.forge))
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        url: &str,
        body: Option<Value>,
    ) -> Outcome<Answer<T>> {
        let response = self.request(method, url, &format!("Bearer {}", self.token.0), body).await?;
        let headers = response.headers().clone();
        let content = serde_json::from_slice(&self.read(response).await?).map_err(|error| {
            ForgeError::permanent(format!(
                "the answer from {} cannot be read ({}); check the forge's address and kind",
                self.forge,
                self.harmless(&error.to_string())
            ))
        })?;
        Ok(Answer { content, headers })
    }

    /// The response, if it is a success.
    pub(super) async fn request(
        &self,
        method: Method,
        url: &str,
        authorization: &str,
        body: Option<Value>,
    ) -> Outcome<Response> {
        let mut authorization = HeaderValue::from_str(authorization)
            .map_err(|_| ForgeError::permanent("the token is malformed"))?;
        authorization.set_sensitive(true);
        for _ in 0..3 {
            let left = Timestamp::now().duration_until(self.limit());
            if left > SHORT_WAIT {
                break;
            } else if left.is_positive() {
                tokio::time::sleep(left.unsigned_abs()).await;
            }
            let request = self.client.request(method.clone(), url).header(AUTHORIZATION, &authorization);
            let mut request = request.header(ACCEPT, "application/json, */*");
            if let Some(body) = &body {
                request = request.header(CONTENT_TYPE, "application/json").body(body.to_string());
            }
            let response = request.send().await.map_err(|error| self.unreachable(error))?;
            let (status, headers) = (response.status(), response.headers().clone());
            if status.is_success() {
                return Ok(response);
            }
            let said = complaint(&self.read(response).await.unwrap_or_default());
            if !is_rate_limit(status, &headers, &said) {
                return Err(self.refusal(&method, url, status, &said));
            }
            self.note_limit(&headers);
        }
        Err(self.rate_limited())
    }

    fn limit(&self) -> Timestamp {
        *self.limited_until.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn note_limit(&self, headers: &HeaderMap) {
        *self.limited_until.lock().unwrap_or_else(PoisonError::into_inner) =
            end_of_limit(headers, Timestamp::now());
    }

    pub(super) fn rate_limited(&self) -> ForgeError {
        let until = self.limit();
        let why = format!("the token has reached a rate limit of {}, until {until:.0}", self.forge);
        ForgeError::Transient { why, not_before: Some(until) }
    }

    async fn read(&self, mut response: Response) -> Outcome<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(piece) = response.chunk().await.map_err(|error| self.unreachable(error))? {
            require!(bytes.len() + piece.len() <= MAX_ANSWER, "an answer from {} exceeds 16 MiB", self.forge);
            bytes.extend(piece);
        }
        Ok(bytes)
    }

    fn unreachable(&self, error: reqwest::Error) -> ForgeError {
        let (forge, cause) =
            (&self.forge, self.harmless(&anyhow::Error::from(error).root_cause().to_string()));
        match cause.contains("certificate") {
            true => ForgeError::permanent(format!(
                "the hub does not trust {forge} ({cause}); its `extra_ca` setting names further authorities"
            )),
            false => ForgeError::transient(format!("{forge} cannot be reached: {cause}")),
        }
    }

    fn refusal(&self, method: &Method, url: &str, status: StatusCode, said: &str) -> ForgeError {
        let forge = &self.forge;
        let path = reqwest::Url::parse(url).map(|url| url.path().to_owned()).unwrap_or_default();
        let said = if said.is_empty() { String::new() } else { format!(": {}", self.harmless(said)) };
        let why = format!("{forge} answered {method} {path} with {}{said}", status.as_u16());
        let why = match status.as_u16() {
            408 | 500.. => return ForgeError::transient(why),
            401 => format!(
                "{why}\nThe token is wrong, has expired or was revoked; an admin can give another: muster forge add {forge}"
            ),
            300..=399 => format!(
                "{why}\nThe hub follows no redirect. If the repository has moved, an admin can say where: \
                 muster repo set --upstream URL"
            ),
            _ => why,
        };
        ForgeError::Permanent { why, status: Some(status.as_u16()) }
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

fn end_of_limit(headers: &HeaderMap, now: Timestamp) -> Timestamp {
    let number = |name: &str| header(headers, name)?.parse::<i64>().ok();
    // GitHub says when its hourly limit starts anew even if it was another limit that was reached.
    let reset = number("x-ratelimit-reset").filter(|_| number("x-ratelimit-remaining") == Some(0));
    let until_reset = reset.or(number("ratelimit-reset")).map(|at| at.saturating_sub(now.as_second()));
    let seconds = number("retry-after").or(until_reset).unwrap_or(DEFAULT_WAIT);
    now + SignedDuration::from_secs(seconds.clamp(1, MAX_WAIT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_limit_lasts_as_long_as_the_forge_says_within_bounds() {
        let now = Timestamp::from_second(1000).unwrap();
        for (headers, seconds) in [
            (&[("retry-after", "7"), ("ratelimit-reset", "1500")][..], 7),
            (&[("ratelimit-reset", "1500")], 500),
            (&[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1200")], 200),
            (&[("x-ratelimit-remaining", "9"), ("x-ratelimit-reset", "1200")], 60),
            (&[("ratelimit-reset", "-9223372036854775808")], 1),
            (&[("retry-after", "9223372036854775807")], 3600),
            (&[("retry-after", "soon")], 60),
        ] {
            let map =
                headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            assert_eq!(end_of_limit(&map, now).as_second() - 1000, seconds, "{headers:?}");
        }
    }
}
