//! What GitHub does for an App, and its storage, neither of which takes an ordinary token.

use super::{Call, error, ok, strings};
use crate::fakes::forge::response;
use crate::lab::components::output_of;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

const APP: u64 = 42;

impl Call<'_> {
    /// Whether it has a token of the App's that opens the repository which it asks for.
    pub(super) fn is_app(&self) -> bool {
        let repository = self
            .token
            .strip_prefix("ghs_token_")
            .and_then(|index| self.state.app_tokens.get(index.parse::<usize>().ok()?));
        repository.is_some_and(|name| {
            self.request.path().contains(&format!("/{name}")) || self.request.path().ends_with("/graphql")
        })
    }

    /// OpenSSL checks the signature.
    fn is_signed_by_the_app(&self) -> Option<bool> {
        let (signed, signature) = self.token.rsplit_once('.')?;
        let part = |text: &str| serde_json::from_slice::<Value>(&URL_SAFE_NO_PAD.decode(text).ok()?).ok();
        let (head, claims, now) = (
            part(signed.split_once('.')?.0)?,
            part(signed.split_once('.')?.1)?,
            Timestamp::now().as_second(),
        );
        let [message, proof] =
            ["message", "signature"].map(|name| self.site.folder.join(name).display().to_string());
        std::fs::write(&message, signed)
            .and_then(|()| std::fs::write(&proof, URL_SAFE_NO_PAD.decode(signature).unwrap()))
            .ok()?;
        let key = self.state.app_key.as_ref()?.to_str()?;
        Some(
            output_of("openssl", &["dgst", "-sha256", "-prverify", key, "-signature", &proof, &message])
                .is_ok()
                && (head["alg"] == "RS256" && claims["iss"].as_str() == Some(&APP.to_string()))
                && (claims["iat"].as_i64()? <= now && (now..=now + 600).contains(&claims["exp"].as_i64()?)),
        )
    }

    pub(super) fn without_a_token(&mut self, path: &[&str]) -> Option<Vec<u8>> {
        Some(match path {
            ["storage", _] if self.request.header("authorization").is_some() => {
                error(400, "two ways to log in")
            }
            ["storage", job] => self.log(job)?,
            ["api", "v3", "app-manifests", "the-code", "conversions"] => response(
                201,
                &[],
                &json!({"id": APP, "slug": "helper", "pem": std::fs::read_to_string(self.state.app_key.as_ref()?).ok()?}),
            ),
            ["api", "v3", "app", ..] | [.., "installation"] if self.is_signed_by_the_app() != Some(true) => {
                error(401, "A JSON web token could not be decoded")
            }
            ["api", "v3", "app"] => {
                let permissions = json!({"contents": "write", "pull_requests": "write", "issues": "write", "checks": "write"});
                ok(json!({"id": APP, "slug": "helper", "permissions": permissions}))
            }
            ["api", "v3", "repos", "team", _, "installation"] => ok(json!({"id": 9})),
            [.., "installation"] => error(404, "Not Found"),
            ["api", "v3", "app", "installations", "9", "access_tokens"] => {
                let token = format!("ghs_token_{}", self.state.app_tokens.len());
                self.state.app_tokens.push(strings(&self.body["repositories"]).join(","));
                response(
                    201,
                    &[],
                    &json!({"token": token, "expires_at": self.site.now() + SignedDuration::from_hours(1)}),
                )
            }
            _ => return None,
        })
    }
}
