//! A GitHub App. Its key signs requests for tokens that last an hour and open one repository.

use super::github::endpoints;
use super::http::{Api, Token, escaped, unless};
use super::{Account, ProjectPath};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use muster_common::base::wire;
use muster_common::{Error, refuse_unless};
use reqwest::Method;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// What the App must be allowed to write.
const WRITES: [&str; 4] = ["contents", "pull_requests", "issues", "checks"];

pub(super) struct App {
    pub id: u64,
    pub pem: String,
}

#[derive(Deserialize)]
struct Details {
    slug: String,
    permissions: BTreeMap<String, String>,
}

#[derive(Clone)]
pub(super) struct Installed {
    pub token: Token,
    pub expires_at: Timestamp,
    /// Each has rate limits of its own.
    pub installation: u64,
}

impl App {
    /// Takes over the App that a person has just made from a manifest. The code works once, within an hour.
    pub(super) async fn from_code(api: &Api, code: &str) -> Result<Self, Error> {
        let url = format!("{}/app-manifests/{}/conversions", endpoints(&api.forge).0, escaped(code));
        let made: Value = api.without_login(Method::POST, &url).await?;
        Ok(Self {
            id: wire::required(made["id"].as_u64(), "App")?,
            pem: wire::required(made["pem"].as_str(), "private key")?.to_owned(),
        })
    }

    /// The API as the App itself, for nine minutes.
    fn signed_in(&self, api: &Api) -> Result<Api, Error> {
        let key = match PrivateKeyDer::from_pem_slice(self.pem.as_bytes()) {
            Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
            Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok(),
            _ => None,
        };
        let key = key.ok_or_else(|| {
            Error::invalid("that is not an App's private key")
                .hint("give the .pem file from the App's page on standard input")
        })?;
        // It is dated back, in case GitHub's clock is behind.
        let now = crate::clock::now().as_second();
        let parts = [
            json!({"alg": "RS256", "typ": "JWT"}),
            json!({"iat": now - 60, "exp": now + 540, "iss": self.id.to_string()}),
        ];
        let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; key.public().modulus_len()];
        key.sign(&RSA_PKCS1_SHA256, &ring::rand::SystemRandom::new(), signed.as_bytes(), &mut signature)
            .map_err(|_| Error::internal("the App's key cannot sign"))?;
        Ok(Api {
            token: Token::new(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)))?,
            ..api.clone()
        })
    }

    pub(super) async fn account(&self, api: &Api) -> Result<Account, Error> {
        let Details { slug, permissions } =
            self.signed_in(api)?.get(&format!("{}/app", endpoints(&api.forge).0)).await?;
        let lacking = Vec::from_iter(
            WRITES.into_iter().filter(|name| permissions.get(*name).is_none_or(|may| may != "write")),
        );
        refuse_unless!(
            lacking.is_empty(),
            "the App may not write {}; allow that on its page",
            lacking.join(", ")
        );
        Ok(Account { login: format!("{slug}[bot]"), warnings: Vec::new(), may_comment: true })
    }

    pub(super) async fn token_for(&self, api: &Api, project: &ProjectPath) -> Result<Installed, Error> {
        let (api, rest, (owner, name)) =
            (self.signed_in(api)?, endpoints(&api.forge).0, project.owner_and_name()?);
        let found =
            unless(&[404], api.get::<Value>(&format!("{rest}/repos/{owner}/{name}/installation")).await)?;
        let installation = found.and_then(|found| found["id"].as_u64()).ok_or_else(|| {
            Error::refused(format!("the hub's App is not installed on {project}"))
                .hint("install it from the App's page")
        })?;
        let url = format!("{rest}/app/installations/{installation}/access_tokens");
        let made: Value = api.send(Method::POST, &url, json!({"repositories": [name]})).await?;
        Ok(Installed {
            token: Token::new(wire::required(made["token"].as_str(), "token")?.to_owned())?,
            expires_at: wire::required(
                made["expires_at"].as_str().and_then(|at| at.parse().ok()),
                "end of the token",
            )?,
            installation,
        })
    }
}
