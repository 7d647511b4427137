//! Talks to the OpenID provider: the authorization code flow with PKCE, refreshes and user info.

use super::id_token::{Claims, Expected};
use crate::repos::forge::Forges;
use base64::prelude::*;
use jsonwebtoken::jwk::Jwk;
use muster_common::base::keys;
use muster_common::base::text::{one_line, shorten};
use muster_common::config::settings::{Settings, values};
use muster_common::{Error, Kind, Result};
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) const CALLBACK: &str = "/oidc/callback";
/// A key that the provider has replaced is noticed within this time.
const KEEP_DISCOVERY: Duration = Duration::from_secs(60);
const MAX_ANSWER: usize = 1 << 20;
/// Many providers give no refresh token without it.
const OFFLINE: &str = "offline_access";

pub(super) struct Provider {
    pub issuer: String,
    id: String,
    callback: String,
    settings: Arc<Settings>,
    /// Its HTTP client trusts what the hub trusts, and follows no redirect.
    forges: Arc<Forges>,
    discovered: parking_lot::Mutex<Option<(Instant, Arc<Metadata>)>>,
}

#[derive(Deserialize)]
struct Metadata {
    issuer: String,
    authorization_endpoint: String,
    token_endpoint: String,
    userinfo_endpoint: Option<String>,
    jwks_uri: String,
    id_token_signing_alg_values_supported: Vec<String>,
    scopes_supported: Option<Vec<String>>,
    #[serde(skip)]
    keys: Vec<Jwk>,
}

/// What ties the provider's answer to the browser that asked.
#[derive(Serialize, Deserialize)]
pub(super) struct Challenge {
    pub state: String,
    nonce: String,
    verifier: String,
}

/// The provider's answer to a code or a refresh token.
#[derive(Deserialize)]
pub(super) struct Tokens {
    access_token: String,
    refresh_token: Option<String>,
    id_token: Option<String>,
}

/// Somebody as the provider knows them.
pub(super) struct Account {
    pub subject: String,
    pub name: Option<String>,
    pub groups: Vec<String>,
}

struct Answer {
    status: StatusCode,
    is_web_page: bool,
    body: Vec<u8>,
}

fn trouble(error: impl Into<anyhow::Error>) -> Error {
    let causes = shorten(&one_line(&format!("{:#}", error.into())), 400);
    Error::unavailable(format!("the sign-in provider cannot be used: {causes}"))
        .hint("try again, or have an admin check the hub's `oidc_` settings")
}

fn fault(words: impl Into<String>) -> Error {
    trouble(anyhow::Error::msg(words.into()))
}

/// Only this kind of error ends a sign-in at once.
fn refusal(why: impl std::fmt::Display) -> Error {
    Error::unauthenticated(format!("the sign-in provider refuses: {why}")).hint("sign in again")
}

fn secure(url: &str) -> Result<Url> {
    values::secure_url(url)
        .map_err(|_| fault("it names an address that is not https"))?
        .parse()
        .map_err(trouble)
}

async fn send(request: RequestBuilder) -> Result<Answer> {
    let failed = |error: reqwest::Error| trouble(error.without_url());
    let mut response = request.header(ACCEPT, "application/json").send().await.map_err(failed)?;
    let (status, kind) = (response.status(), response.headers().get(CONTENT_TYPE));
    // Whatever the body of such an answer says, it is no verdict on a person.
    if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        return Err(fault(format!("it answers {status}")));
    }
    let (is_web_page, mut body) =
        (kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/html")), Vec::new());
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        if body.len() + chunk.len() > MAX_ANSWER {
            return Err(fault("its answer is larger than 1 MiB"));
        }
        body.extend(chunk);
    }
    Ok(Answer { status, is_web_page, body })
}

impl Answer {
    fn json<T: DeserializeOwned>(&self) -> Result<T> {
        if !self.status.is_success() {
            let said = ["error", "error_description"].map(|name| self.text(name)).join(" ");
            return Err(fault(format!("it answers {} {said}", self.status).trim_end()));
        }
        serde_json::from_slice(&self.body).map_err(trouble)
    }

    fn text(&self, name: &str) -> String {
        serde_json::from_slice::<Value>(&self.body).unwrap_or_default()[name]
            .as_str()
            .unwrap_or_default()
            .to_owned()
    }
}

impl Tokens {
    pub(super) fn refresh_token(&self) -> Option<&str> {
        self.refresh_token.as_deref()
    }
}

impl Provider {
    /// `None` if the settings name none.
    pub(super) fn new(
        settings: &Arc<Settings>,
        forges: Arc<Forges>,
        console_url: &str,
    ) -> anyhow::Result<Option<Self>> {
        let (issuer, id) = match (&settings.oidc_issuer, &settings.oidc_client_id) {
            (Some(issuer), Some(id)) => (issuer.clone(), id.clone()),
            (None, None) => return Ok(None),
            _ => anyhow::bail!("set both `oidc_issuer` and `oidc_client_id`, or neither"),
        };
        anyhow::ensure!(
            settings.oidc_renew_every < settings.oidc_lifetime,
            "`oidc_renew_every` must be shorter than `oidc_lifetime`, or every sign-in would lapse"
        );
        let (callback, settings) = (format!("{console_url}{CALLBACK}"), settings.clone());
        Ok(Some(Self { issuer, id, callback, settings, forges, discovered: Default::default() }))
    }

    fn secret(&self) -> Option<&str> {
        self.settings.oidc_client_secret.as_ref().map(|secret| secret.0.as_str())
    }

    async fn request(&self, method: Method, url: &str) -> Result<RequestBuilder> {
        Ok(self.forges.http_client().await?.request(method, secure(url)?))
    }

    async fn metadata(&self) -> Result<Arc<Metadata>> {
        let known = self.discovered.lock().clone();
        if let Some((_, metadata)) = known.filter(|(at, _)| at.elapsed() < KEEP_DISCOVERY) {
            return Ok(metadata);
        }
        let url = format!("{}/.well-known/openid-configuration", self.issuer.trim_end_matches('/'));
        let mut metadata: Metadata = send(self.request(Method::GET, &url).await?).await?.json()?;
        if metadata.issuer != self.issuer {
            return Err(fault(format!(
                "it calls itself {}, so `oidc_issuer` must be exactly that",
                metadata.issuer
            )));
        }
        let published: Value = send(self.request(Method::GET, &metadata.jwks_uri).await?).await?.json()?;
        // A key of an unknown kind must not keep the others from use.
        let keys = published["keys"].as_array().into_iter().flatten();
        metadata.keys = keys.filter_map(|key| serde_json::from_value(key.clone()).ok()).collect();
        let metadata = Arc::new(metadata);
        *self.discovered.lock() = Some((Instant::now(), metadata.clone()));
        Ok(metadata)
    }

    /// Where to send a browser.
    pub(super) async fn challenge(&self) -> Result<(String, Challenge)> {
        let metadata = self.metadata().await?;
        let is_offered = metadata.scopes_supported.iter().flatten().any(|scope| scope == OFFLINE);
        let own = self.settings.oidc_scopes.iter().map(String::as_str);
        let own = own.filter(|scope| *scope != "openid" && !(is_offered && *scope == OFFLINE));
        let scopes = Vec::from_iter(["openid"].into_iter().chain(own).chain(is_offered.then_some(OFFLINE)));
        let random =
            || keys::random_secret::<32>().map(|bytes| BASE64_URL_SAFE_NO_PAD.encode(bytes)).map_err(trouble);
        let challenge = Challenge { state: random()?, nonce: random()?, verifier: random()? };
        let mut url = secure(&metadata.authorization_endpoint)?;
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &self.id),
            ("redirect_uri", &self.callback),
            ("scope", &scopes.join(" ")),
            ("state", &challenge.state),
            ("nonce", &challenge.nonce),
            ("code_challenge", &BASE64_URL_SAFE_NO_PAD.encode(keys::sha256(challenge.verifier.as_bytes()))),
            ("code_challenge_method", "S256"),
        ]);
        Ok((url.into(), challenge))
    }

    async fn ask_for_tokens(&self, grant: &[(&str, &str)]) -> Result<Answer> {
        let request = self.request(Method::POST, &self.metadata().await?.token_endpoint).await?;
        let own_id = self.secret().is_none().then_some(("client_id", self.id.as_str()));
        let form =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(grant).extend_pairs(own_id).finish();
        // RFC 6749 has both parts of the login encoded as in a form.
        let encoded = |text: &str| String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()));
        let request = match self.secret() {
            Some(secret) => request.basic_auth(encoded(&self.id), Some(encoded(secret))),
            None => request,
        };
        send(request.header(CONTENT_TYPE, "application/x-www-form-urlencoded").body(form)).await
    }

    /// Those of the ID token, if there is one.
    async fn claims(&self, tokens: &Tokens, nonce: Option<&str>) -> Result<Option<Claims>> {
        let (Some(token), metadata) = (&tokens.id_token, self.metadata().await?) else { return Ok(None) };
        let expected = Expected {
            issuer: &self.issuer,
            client_id: &self.id,
            client_secret: self.secret(),
            algorithms: &metadata.id_token_signing_alg_values_supported,
            keys: &metadata.keys,
            nonce,
        };
        expected.check(token).map(Some).map_err(|error| trouble(error.context("its ID token is not valid")))
    }

    /// For the code that a browser has brought back.
    pub(super) async fn redeem(&self, code: &str, challenge: Challenge) -> Result<(Account, Tokens)> {
        let grant = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", &challenge.verifier),
            ("redirect_uri", &self.callback),
        ];
        let tokens = self.ask_for_tokens(&grant).await?.json()?;
        let claims = self.claims(&tokens, Some(&challenge.nonce)).await?;
        let claims = claims.ok_or_else(|| refusal("it gave no ID token"))?;
        let subject = claims.get("sub").and_then(Value::as_str).unwrap_or_default().to_owned();
        Ok((self.account(&tokens, subject, claims).await?, tokens))
    }

    pub(super) async fn refresh(&self, token: String) -> Result<Tokens> {
        let answer =
            self.ask_for_tokens(&[("grant_type", "refresh_token"), ("refresh_token", &token)]).await?;
        match answer.text("error").as_str() {
            // Gitea says the second of a token that has expired.
            error @ ("invalid_grant" | "unauthorized_client") => Err(refusal(error)),
            _ => answer.json(),
        }
    }

    /// Who that subject is now, by the tokens of a refresh.
    pub(super) async fn renewed(&self, tokens: &Tokens, subject: String) -> Result<Account> {
        self.account(tokens, subject, self.claims(tokens, None).await?.unwrap_or_default()).await
    }

    /// Some providers give the groups only as user info.
    async fn account(&self, tokens: &Tokens, subject: String, mut claims: Claims) -> Result<Account> {
        let is_theirs = |claims: &Claims| claims.get("sub").and_then(Value::as_str) == Some(&subject);
        let mut is_same = claims.is_empty() || is_theirs(&claims);
        if let Some(url) = &self.metadata().await?.userinfo_endpoint {
            let answer =
                send(self.request(Method::GET, url).await?.bearer_auth(&tokens.access_token)).await?;
            // For a blocked account Gitea gives fresh tokens, and then a web page in place of the user info.
            if matches!(answer.status.as_u16(), 401 | 403) || answer.is_web_page {
                return Err(refusal("it tells nothing of the account"));
            }
            let info: Claims = answer.json()?;
            is_same &= is_theirs(&info);
            claims.extend(info);
        }
        if !is_same {
            return Err(refusal("it speaks of another account").with_kind(Kind::Unavailable));
        }
        let groups = match claims.remove(&self.settings.oidc_groups_claim) {
            Some(Value::Array(all)) => all.iter().filter_map(Value::as_str).map(str::to_owned).collect(),
            Some(Value::String(only)) => vec![only],
            _ => Vec::new(),
        };
        let name = claims.get(&self.settings.oidc_name_claim).and_then(Value::as_str).map(str::to_owned);
        Ok(Account { subject, name, groups })
    }
}
