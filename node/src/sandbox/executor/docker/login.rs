//! The node user's logins to registries. One goes to the engine with a pull, and nowhere else.

use bollard::BollardRequest;
use bollard::auth::DockerCredentials;
use docker_credential::{CredentialRetrievalError as Fault, DockerCredential};
use std::time::Duration;

const DEFAULT_REGISTRY: &str = "docker.io";
/// What `docker login` files the default registry under.
const DEFAULT_REGISTRY_KEY: &str = "https://index.docker.io/v1/";
/// A helper may be waiting for somebody to unlock a keyring.
const HELPER_DEADLINE: Duration = Duration::from_secs(30);
const HEADER: &str = "x-registry-auth";

pub(super) struct Login {
    registry: String,
    /// A login that cannot be read does not stop a pull, since the image may be public.
    found: Result<Option<DockerCredential>, String>,
}

impl Login {
    /// Reads the configuration afresh, so that `docker login` needs no restart.
    pub(super) async fn for_image(reference: &str) -> Self {
        let registry = registry_of(reference).to_owned();
        let key = key_of(&registry).to_owned();
        let lookup = tokio::task::spawn_blocking(move || look_up(&key));
        let found = match tokio::time::timeout(HELPER_DEADLINE, lookup).await {
            Ok(Ok(found)) => found,
            _ => Err("its credential helper does not answer".to_owned()),
        };
        Self { registry, found }
    }

    pub(super) fn credentials(&self) -> Option<DockerCredentials> {
        let server = DockerCredentials {
            serveraddress: Some(key_of(&self.registry).to_owned()),
            ..Default::default()
        };
        Some(match self.found.as_ref().ok()?.as_ref()? {
            DockerCredential::IdentityToken(token) => {
                DockerCredentials { identitytoken: Some(token.clone()), ..server }
            }
            DockerCredential::UsernamePassword(name, password) => {
                DockerCredentials { username: Some(name.clone()), password: Some(password.clone()), ..server }
            }
        })
    }

    /// A registry's refusal may quote what it was sent.
    pub(super) fn masked(&self, text: &str) -> String {
        match &self.found {
            Ok(Some(
                DockerCredential::IdentityToken(secret) | DockerCredential::UsernamePassword(_, secret),
            )) if !secret.is_empty() => text.replace(secret, "***"),
            _ => text.to_owned(),
        }
    }

    /// The next step after a pull that failed for this cause.
    pub(super) fn advice(&self, cause: &str) -> String {
        let cause = cause.to_lowercase();
        let is_refusal = ["auth", "denied", "forbidden", "login"].iter().any(|word| cause.contains(word));
        let log_in =
            format!("check the name, or run `docker login {}` there as the node's user", self.registry);
        match &self.found {
            _ if !is_refusal => "check the name, or `docker pull` it there".to_owned(),
            Ok(Some(_)) => format!("the registry refused the node's login; {log_in}"),
            Ok(None) => format!("the node has no login for it; {log_in}"),
            Err(why) => format!("the node's login cannot be read, because {why}; {log_in}"),
        }
    }
}

/// The error never quotes a helper's output, which may hold the secret.
fn look_up(key: &str) -> Result<Option<DockerCredential>, String> {
    let folder = std::env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty()).map(Into::into);
    let Some(folder) = folder.or_else(|| Some(std::env::home_dir()?.join(".docker"))) else {
        return Ok(None);
    };
    let path = folder.join("config.json");
    let config = muster_common::base::files::read_if_present(&path).map_err(|error| format!("{error:#}"))?;
    let Some(config) = config else { return Ok(None) };
    match docker_credential::get_credential_from_reader(&config[..], key) {
        Ok(credential) => Ok(Some(credential)),
        Err(Fault::NoCredentialConfigured) => Ok(None),
        Err(Fault::HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => Ok(None),
        Err(Fault::HelperFailure { helper, .. }) => Err(format!("{helper} fails")),
        Err(Fault::HelperCommunicationError) => {
            Err(format!("the credential helper that {} names is not on the node's PATH", path.display()))
        }
        Err(Fault::MalformedHelperResponse) => Err("its credential helper answers with no login".to_owned()),
        Err(_) => Err(format!("{} is malformed", path.display())),
    }
}

/// By the engine's own rule, or a login would go to another registry than its own.
fn registry_of(reference: &str) -> &str {
    let is_host =
        |part: &&str| *part == "localhost" || part.contains(['.', ':']) || part.contains(char::is_uppercase);
    reference.split_once('/').map(|(first, _)| first).filter(is_host).unwrap_or(DEFAULT_REGISTRY)
}

fn key_of(registry: &str) -> &str {
    if [DEFAULT_REGISTRY, "index.docker.io"].contains(&registry) { DEFAULT_REGISTRY_KEY } else { registry }
}

/// bollard writes a login in standard base64, and the engine reads the URL-safe kind. Some passwords with `?`, `>` or
/// `~` would be dropped without a word.
pub(super) fn mend_header(mut request: BollardRequest) -> BollardRequest {
    if let Some(value) = request.headers_mut().get_mut(HEADER)
        && let Ok(text) = value.to_str()
        && let Ok(mended) = text.replace('+', "-").replace('/', "_").parse()
    {
        *value = mended;
    }
    request
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_looked_up_for_the_registry_that_the_engine_will_ask() {
        for (reference, key) in [
            ("debian:12", DEFAULT_REGISTRY_KEY),
            ("team/tools:1.4", DEFAULT_REGISTRY_KEY),
            ("docker.io/team/tools", DEFAULT_REGISTRY_KEY),
            ("example.com/tools", "example.com"),
            ("localhost/tools", "localhost"),
            ("Registry/tools", "Registry"),
            ("registry:5000/team/tools", "registry:5000"),
        ] {
            assert_eq!(key_of(registry_of(reference)), key);
        }
    }
}
