//! The address of a model server other than the agent's maker's.

use crate::network::{NODE_LOOPBACK, Rule};
use crate::{Error, require};

/// It holds no character that could end a quoted string.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    url: String,
    has_path: bool,
    rule: Rule,
}

impl Endpoint {
    /// Its host and port.
    /// Without a last slash.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn rule(&self) -> &Rule {
        &self.rule
    }

    /// The same server as a sandbox reaches it, where `localhost` is the sandbox itself.
    pub fn in_sandbox(self) -> Result<Self, Error> {
        let (scheme, rest) = self.url.split_once("://").unwrap_or_default();
        let Some(rest) = ["localhost", "127.0.0.1", "[::1]"].iter().find_map(|host| after_host(rest, host))
        else {
            return Ok(self);
        };
        require!(
            scheme == "http" && !self.url.contains("[::1]"),
            "a sandbox reaches its node's loopback only as http://localhost or http://127.0.0.1; use that, or another of the node's addresses"
        );
        Ok(Self { url: format!("http://{NODE_LOOPBACK}{rest}"), ..self })
    }

    /// For programs that add the API's version themselves.
    pub(super) fn without_version(&self) -> &str {
        self.url.strip_suffix("/v1").filter(|_| self.has_path).unwrap_or(&self.url)
    }

    /// For programs that do not. A path that was given is taken to be complete.
    pub(super) fn with_version(&self) -> String {
        format!("{}{}", self.url, if self.has_path { "" } else { "/v1" })
    }
}

fn after_host<'a>(text: &'a str, host: &str) -> Option<&'a str> {
    text.strip_prefix(host).filter(|rest| rest.is_empty() || rest.starts_with([':', '/']))
}

impl std::str::FromStr for Endpoint {
    type Err = Error;

    /// The message does not repeat the input, which may hold a password.
    fn from_str(text: &str) -> Result<Self, Error> {
        let url = text.trim_end_matches('/');
        let is_plain = url.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~:/[]%".contains(&byte));
        let read = || {
            let (rest, port) = match url.split_once("://").filter(|_| is_plain && url.len() <= 1024)? {
                ("https", rest) => (rest, 443),
                ("http", rest) => (rest, 80),
                _ => return None,
            };
            let authority = rest.split('/').next()?;
            let has_port = authority.contains(':') && !authority.ends_with(']');
            let host = if has_port { authority.to_owned() } else { format!("{authority}:{port}") };
            let host = after_host(&host, "localhost").map_or(host.clone(), |port| format!("127.0.0.1{port}"));
            Some(Self {
                url: url.to_owned(),
                has_path: rest.contains('/'),
                rule: Rule::parse_host(&host).ok()?,
            })
        };
        read().ok_or_else(|| {
            Error::invalid(
                "write the endpoint as http://HOST[:PORT][/PATH] or with https, without a login or a query",
            )
        })
    }
}
