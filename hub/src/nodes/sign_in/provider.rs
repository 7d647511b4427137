//! Talks to the OpenID provider, and checks what it says.

use crate::repos::forge::Forges;
use base64::prelude::*;
use muster_common::base::text::{one_line, shorten};
use muster_common::config::settings::{Settings, values};
use muster_common::{Error, Kind, Result};
use openidconnect::core::{
    CoreAuthenticationFlow, CoreClient, CoreErrorResponseType, CoreProviderMetadata, CoreTokenResponse,
};
use openidconnect::{
    AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointMaybeSet, EndpointNotSet, EndpointSet,
    HttpRequest, HttpResponse, IssuerUrl, Nonce, NonceVerifier, OAuth2TokenResponse, PkceCodeChallenge,
    PkceCodeVerifier, RedirectUrl, RefreshToken, RequestTokenError, Scope, TokenResponse, http,
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) const CALLBACK: &str = "/oidc/callback";
/// A key that the provider has replaced is noticed within this time.
const KEEP_DISCOVERY: Duration = Duration::from_secs(60);
const MAX_ANSWER: usize = 1 << 20;
/// Many providers give no refresh token without it.
const OFFLINE: &str = "offline_access";

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;
type Claims = Map<String, Value>;

pub(super) struct Provider {
    pub issuer: IssuerUrl,
    id: ClientId,
    callback: RedirectUrl,
    settings: Arc<Settings>,
    /// Its HTTP client trusts what the hub trusts, and follows no redirect.
    forges: Arc<Forges>,
    discovered: parking_lot::Mutex<Option<(Instant, CoreProviderMetadata)>>,
}

/// What ties the provider's answer to the browser that asked.
#[derive(Serialize, Deserialize)]
pub(super) struct Challenge {
    pub state: String,
    nonce: String,
    verifier: String,
}

/// The provider's answer to a code or a refresh token.
pub(super) struct Tokens {
    answer: CoreTokenResponse,
    client: Client,
}

/// Somebody as the provider knows them.
pub(super) struct Account {
    pub subject: String,
    pub name: Option<String>,
    pub groups: Vec<String>,
}

fn causes(error: impl std::error::Error + Send + Sync + 'static) -> String {
    shorten(&one_line(&format!("{:#}", anyhow::Error::from(error))), 400)
}

fn trouble(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::unavailable(format!("the sign-in provider cannot be used: {}", causes(error)))
        .hint("try again, or have an admin check the hub's `oidc_` settings")
}

/// Only this kind of error ends a sign-in at once.
fn refusal(why: impl std::fmt::Display) -> Error {
    Error::unauthenticated(format!("the sign-in provider refuses: {why}")).hint("sign in again")
}

async fn send(client: reqwest::Client, request: HttpRequest) -> std::io::Result<HttpResponse> {
    let failed = |error: reqwest::Error| std::io::Error::other(causes(error.without_url()));
    if values::secure_url(&request.uri().to_string()).is_err() {
        return Err(std::io::Error::other("it names an address that is not https"));
    }
    let mut response = client.execute(request.try_into().map_err(failed)?).await.map_err(failed)?;
    let status = response.status();
    // Whatever the body of such an answer says, it is no verdict on a person.
    if status.is_server_error() || status == http::StatusCode::TOO_MANY_REQUESTS {
        return Err(std::io::Error::other(format!("it answers {status}")));
    }
    let mut answer = HttpResponse::default();
    (*answer.status_mut(), *answer.headers_mut()) = (status, response.headers().clone());
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        if answer.body().len() + chunk.len() > MAX_ANSWER {
            return Err(std::io::Error::other("its answer is larger than 1 MiB"));
        }
        answer.body_mut().extend(chunk);
    }
    Ok(answer)
}

impl Tokens {
    pub(super) fn refresh_token(&self) -> Option<&str> {
        self.answer.refresh_token().map(|token| token.secret().as_str())
    }

    /// Those of the ID token, if there is one, once its signature, issuer, audience, time and nonce have passed.
    fn verified_claims(&self, nonce: impl NonceVerifier) -> Result<Option<Claims>> {
        let Some(token) = self.answer.id_token() else { return Ok(None) };
        token.claims(&self.client.id_token_verifier(), nonce).map_err(trouble)?;
        // The settings name the claims, so no type can.
        let text = token.to_string();
        let payload =
            BASE64_URL_SAFE_NO_PAD.decode(text.split('.').nth(1).unwrap_or_default()).map_err(trouble)?;
        serde_json::from_slice(&payload).map(Some).map_err(trouble)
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
            (Some(issuer), Some(id)) => (IssuerUrl::new(issuer.clone())?, ClientId::new(id.clone())),
            (None, None) => return Ok(None),
            _ => anyhow::bail!("set both `oidc_issuer` and `oidc_client_id`, or neither"),
        };
        anyhow::ensure!(
            settings.oidc_renew_every < settings.oidc_lifetime,
            "`oidc_renew_every` must be shorter than `oidc_lifetime`, or every sign-in would lapse"
        );
        let callback = RedirectUrl::new(format!("{console_url}{CALLBACK}"))?;
        Ok(Some(Self {
            issuer,
            id,
            callback,
            settings: settings.clone(),
            forges,
            discovered: Default::default(),
        }))
    }

    async fn metadata(&self) -> Result<CoreProviderMetadata> {
        let known = self.discovered.lock().clone();
        if let Some((_, metadata)) = known.filter(|(at, _)| at.elapsed() < KEEP_DISCOVERY) {
            return Ok(metadata);
        }
        let client = self.forges.http_client().await?.clone();
        let http = move |request| send(client.clone(), request);
        let metadata =
            CoreProviderMetadata::discover_async(self.issuer.clone(), &http).await.map_err(trouble)?;
        *self.discovered.lock() = Some((Instant::now(), metadata.clone()));
        Ok(metadata)
    }

    fn client(&self, metadata: CoreProviderMetadata) -> Client {
        let secret =
            self.settings.oidc_client_secret.as_ref().map(|secret| ClientSecret::new(secret.0.clone()));
        CoreClient::from_provider_metadata(metadata, self.id.clone(), secret)
            .set_redirect_uri(self.callback.clone())
    }

    /// Where to send a browser.
    pub(super) async fn challenge(&self) -> Result<(String, Challenge)> {
        let (metadata, mut scopes) = (self.metadata().await?, self.settings.oidc_scopes.clone());
        let is_offered =
            metadata.scopes_supported().is_some_and(|all| all.iter().any(|scope| scope.as_str() == OFFLINE));
        scopes.retain(|scope| scope != "openid" && !(is_offered && scope == OFFLINE));
        scopes.extend(is_offered.then(|| OFFLINE.to_owned()));
        let (client, (pkce, verifier)) = (self.client(metadata), PkceCodeChallenge::new_random_sha256());
        let (url, state, nonce) = client
            .authorize_url(
                CoreAuthenticationFlow::AuthorizationCode,
                CsrfToken::new_random,
                Nonce::new_random,
            )
            .add_scopes(scopes.into_iter().map(Scope::new))
            .set_pkce_challenge(pkce)
            .url();
        let (state, nonce, verifier) =
            (state.secret().clone(), nonce.secret().clone(), verifier.secret().clone());
        Ok((url.into(), Challenge { state, nonce, verifier }))
    }

    /// For the code that a browser has brought back.
    pub(super) async fn redeem(&self, code: &str, challenge: Challenge) -> Result<(Account, Tokens)> {
        let (client, http) = (self.client(self.metadata().await?), self.forges.http_client().await?.clone());
        let http = move |request| send(http.clone(), request);
        let request = client.exchange_code(AuthorizationCode::new(code.to_owned())).map_err(trouble)?;
        let answer =
            request.set_pkce_verifier(PkceCodeVerifier::new(challenge.verifier)).request_async(&http).await;
        let tokens = Tokens { answer: answer.map_err(trouble)?, client };
        let claims = tokens
            .verified_claims(&Nonce::new(challenge.nonce))?
            .ok_or_else(|| refusal("it gave no ID token"))?;
        let subject = claims.get("sub").and_then(Value::as_str).unwrap_or_default().to_owned();
        Ok((self.account(&tokens, subject, claims).await?, tokens))
    }

    pub(super) async fn refresh(&self, token: String) -> Result<Tokens> {
        use CoreErrorResponseType::{InvalidGrant, UnauthorizedClient};
        let (client, http) = (self.client(self.metadata().await?), self.forges.http_client().await?.clone());
        let (http, token) = (move |request| send(http.clone(), request), RefreshToken::new(token));
        let answer = client.exchange_refresh_token(&token).map_err(trouble)?.request_async(&http).await;
        match answer {
            Ok(answer) => Ok(Tokens { answer, client }),
            // Gitea says the second of a token that has expired.
            Err(RequestTokenError::ServerResponse(said))
                if matches!(said.error(), InvalidGrant | UnauthorizedClient) =>
            {
                Err(refusal(said.error()))
            }
            Err(error) => Err(trouble(error)),
        }
    }

    /// Who that subject is now, by the tokens of a refresh.
    pub(super) async fn renewed(&self, tokens: &Tokens, subject: String) -> Result<Account> {
        let claims = tokens.verified_claims(|_: Option<&Nonce>| Ok(()))?;
        self.account(tokens, subject, claims.unwrap_or_default()).await
    }

    /// Some providers give the groups only as user info.
    async fn account(&self, tokens: &Tokens, subject: String, mut claims: Claims) -> Result<Account> {
        let is_theirs = |claims: &Claims| claims.get("sub").and_then(Value::as_str) == Some(&subject);
        let mut is_same = claims.is_empty() || is_theirs(&claims);
        if let Some(url) = tokens.client.user_info_url() {
            let bearer = format!("Bearer {}", tokens.answer.access_token().secret());
            let request = http::Request::get(url.as_str())
                .header("authorization", bearer)
                .header("accept", "application/json");
            let client = self.forges.http_client().await?.clone();
            let answer = send(client, request.body(Vec::new()).map_err(trouble)?).await.map_err(trouble)?;
            // For a blocked account Gitea gives fresh tokens, and then a web page in place of the user info.
            let kind = answer.headers().get("content-type").map_or(&[][..], http::HeaderValue::as_bytes);
            if matches!(answer.status().as_u16(), 401 | 403) || kind.starts_with(b"text/html") {
                return Err(refusal("it tells nothing of the account"));
            }
            let info: Claims = serde_json::from_slice(answer.body()).map_err(trouble)?;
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
