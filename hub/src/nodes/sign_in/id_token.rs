//! Checks the ID token in which the provider says who has signed in.

use anyhow::{Context, Result, ensure};
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde_json::{Map, Value};

pub(super) type Claims = Map<String, Value>;

pub(super) struct Expected<'a> {
    pub issuer: &'a str,
    pub client_id: &'a str,
    pub client_secret: Option<&'a str>,
    /// Those that the provider says it signs with.
    pub algorithms: &'a [String],
    pub keys: &'a [Jwk],
    /// The token of a refresh has none.
    pub nonce: Option<&'a str>,
}

impl Expected<'_> {
    /// Returns the claims once the signature, issuer, audience, time and nonce have passed.
    pub(super) fn check(&self, token: &str) -> Result<Claims> {
        let header = jsonwebtoken::decode_header(token)?;
        ensure!(
            self.algorithms.iter().any(|name| name.parse() == Ok(header.alg)),
            "it is signed with {:?}, which the provider does not list",
            header.alg
        );
        let mut rules = Validation::new(header.alg);
        rules.set_required_spec_claims(&["iss", "aud", "sub", "exp"]);
        rules.set_issuer(&[self.issuer]);
        rules.set_audience(&[self.client_id]);
        let key = self.key(header.alg, header.kid.as_deref())?;
        let claims: Claims = jsonwebtoken::decode(token, &key, &rules)?.claims;

        let text = |name| claims.get(name).and_then(Value::as_str);
        let is_shared = claims.get("aud").and_then(Value::as_array).is_some_and(|all| all.len() > 1);
        ensure!(
            text("azp").map_or(!is_shared, |party| party == self.client_id),
            "it was made for another application"
        );
        ensure!(self.nonce.is_none() || self.nonce == text("nonce"), "it answers another sign-in");
        Ok(claims)
    }

    fn key(&self, algorithm: Algorithm, id: Option<&str>) -> Result<DecodingKey> {
        // Anybody can read the published keys, so none of them may serve as a shared secret.
        if matches!(algorithm, Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512) {
            let secret = self.client_secret.filter(|secret| !secret.is_empty());
            return Ok(DecodingKey::from_secret(secret.context("it needs `oidc_client_secret`")?.as_bytes()));
        }
        let mut fitting = self.keys.iter().filter(|key| {
            !matches!(key.algorithm, AlgorithmParameters::OctetKey(_))
                && key.common.public_key_use != Some(jsonwebtoken::jwk::PublicKeyUse::Encryption)
                && (id.is_none() || id == key.common.key_id.as_deref())
        });
        let key = fitting.next().context("the provider publishes no key for its signature")?;
        Ok(DecodingKey::from_jwk(key)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use base64::prelude::*;
    use jsonwebtoken::{EncodingKey, Header};
    use serde_json::json;

    fn key_pair(id: &str) -> (EncodingKey, Jwk) {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let [x, y] = [1, 33].map(|at| BASE64_URL_SAFE_NO_PAD.encode(&pair.public_key_raw()[at..at + 32]));
        let public = json!({"kty": "EC", "crv": "P-256", "kid": id, "x": x, "y": y});
        (EncodingKey::from_ec_der(pair.serialized_der()), serde_json::from_value(public).unwrap())
    }

    /// A change to null takes the claim out.
    fn token(algorithm: Algorithm, id: &str, key: &EncodingKey, changes: Value) -> String {
        let now = jiff::Timestamp::now().as_second();
        let mut claims =
            json!({"iss": "https://example.com", "aud": "hub", "sub": "7", "exp": now + 600, "nonce": "n"});
        let all = claims.as_object_mut().unwrap();
        all.extend(changes.as_object().unwrap().clone());
        all.retain(|_, value| !value.is_null());
        jsonwebtoken::encode(&Header { kid: Some(id.to_owned()), ..Header::new(algorithm) }, &claims, key)
            .unwrap()
    }

    fn expected<'a>(algorithms: &'a [String], keys: &'a [Jwk]) -> Expected<'a> {
        let (issuer, client_id, client_secret) = ("https://example.com", "hub", Some("shared"));
        Expected { issuer, client_id, client_secret, algorithms, keys, nonce: Some("n") }
    }

    #[test]
    fn a_token_passes_only_if_each_claim_fits() {
        let (private, public) = key_pair("one");
        let (algorithms, keys) = (["ES256".to_owned()], [public]);
        for (changes, fault) in [
            (json!({}), None),
            (json!({"aud": ["hub"]}), None),
            (json!({"aud": ["hub", "other"], "azp": "hub"}), None),
            (json!({"aud": ["hub", "other"]}), Some("another application")),
            (json!({"azp": "other"}), Some("another application")),
            (json!({"aud": "other"}), Some("InvalidAudience")),
            (json!({"aud": 1}), Some("claim: aud")),
            (json!({"iss": "https://example.com/other"}), Some("InvalidIssuer")),
            (json!({"iss": null}), Some("claim: iss")),
            (json!({"sub": null}), Some("claim: sub")),
            (json!({"exp": 1}), Some("Expired")),
            (json!({"exp": null}), Some("claim: exp")),
            (json!({"exp": "never"}), Some("")),
            (json!({"nonce": "m"}), Some("another sign-in")),
            (json!({"nonce": null}), Some("another sign-in")),
        ] {
            let token = token(Algorithm::ES256, "one", &private, changes.clone());
            match (expected(&algorithms, &keys).check(&token), fault) {
                (Ok(claims), None) => assert_eq!(claims["sub"], "7"),
                (Err(error), Some(fault)) => assert!(error.to_string().contains(fault), "{changes}: {error}"),
                (outcome, _) => panic!("{changes}: {outcome:?}"),
            }
        }
    }

    #[test]
    fn a_token_passes_only_with_the_providers_signature() {
        let ((old, old_public), (new, new_public), (other, _)) =
            (key_pair("old"), key_pair("new"), key_pair("new"));
        let published = serde_json::from_value(json!({"kty": "oct", "kid": "open", "k": "b3Blbg"})).unwrap();
        let (algorithms, keys) =
            (["ES256", "HS256", "none"].map(String::from), [old_public, new_public, published]);
        let (expected, secret) =
            (expected(&algorithms, &keys), |text: &str| EncodingKey::from_secret(text.as_bytes()));
        for (algorithm, id, key, passes) in [
            (Algorithm::ES256, "old", old, true),
            (Algorithm::ES256, "new", new.clone(), true),
            (Algorithm::ES256, "old", new.clone(), false),
            (Algorithm::ES256, "unknown", new.clone(), false),
            (Algorithm::ES256, "new", other, false),
            (Algorithm::HS256, "any", secret("shared"), true),
            (Algorithm::HS384, "any", secret("shared"), false),
            (Algorithm::HS256, "open", secret("open"), false),
        ] {
            assert_eq!(
                expected.check(&token(algorithm, id, &key, json!({}))).is_ok(),
                passes,
                "{algorithm:?} {id}"
            );
        }
        let signed = token(Algorithm::ES256, "new", &new, json!({}));
        let (header, claims) =
            (BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#), signed.split('.').nth(1).unwrap());
        assert!(expected.check(&format!("{header}.{claims}.")).is_err());
        let without_secret = Expected { client_secret: Some(""), ..expected };
        assert!(without_secret.check(&token(Algorithm::HS256, "any", &secret(""), json!({}))).is_err());
    }
}
