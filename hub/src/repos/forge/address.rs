//! Where a forge is, and where a repository is on it.

use muster_common::base::text::quoted;
use muster_common::{Error, require};
use reqwest::Url;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// Of a forge's web pages, with no slash at its end.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct ForgeUrl(String);

impl FromStr for ForgeUrl {
    type Err = Error;

    /// No error repeats the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, Error> {
        let url = Url::parse(&if text.contains("://") { text.to_owned() } else { format!("https://{text}") });
        let url = url.ok().filter(|url| url.has_host() && url.query().is_none() && url.fragment().is_none());
        let url = url.filter(|_| text.len() <= 512).ok_or_else(|| {
            Error::invalid("that is not an address of a forge").hint("one looks like https://git.example.com")
        })?;
        require!(
            url.username().is_empty() && url.password().is_none(),
            "a forge's address holds no name or password; the token comes on standard input"
        );
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        require!(
            url.scheme() == "https" || (url.scheme() == "http" && muster_common::network::is_loopback(host)),
            "a token goes only over https, or over http to this machine; the hub's `extra_ca` setting lets it trust \
             your own authority"
        );
        Ok(Self(url.as_str().trim_end_matches('/').to_owned()))
    }
}

impl fmt::Display for ForgeUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl ForgeUrl {
    pub(crate) fn without_scheme(&self) -> &str {
        self.0.split_once("://").map_or("", |(_, rest)| rest)
    }

    /// The rest of a repository's canonical URL, if that is on this forge.
    pub(super) fn path_of<'a>(&self, canonical: &'a str) -> Option<&'a str> {
        canonical.strip_prefix(self.without_scheme())?.strip_prefix('/')
    }
}

/// As in `team/app`. It is safe in a URL as it is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ProjectPath(String);

impl FromStr for ProjectPath {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_name = |name: &str| {
            !["", ".", ".."].contains(&name)
                && name
                    .chars()
                    .all(|character| character.is_ascii_alphanumeric() || "._-".contains(character))
        };
        require!(
            text.len() <= 512 && text.contains('/') && text.split('/').all(is_name),
            "{} is not a repository on a forge; one looks like `team/app`",
            quoted(text)
        );
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for ProjectPath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl ProjectPath {
    /// A longer path would name another endpoint on the forges that have no subgroups.
    pub(super) fn owner_and_name(&self) -> Result<(&str, &str), Error> {
        let parts = self.0.split_once('/').filter(|(_, name)| !name.contains('/'));
        parts.ok_or_else(|| {
            Error::refused(format!("`{self}` is not a repository on this forge"))
                .hint("one looks like `team/app`")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forge_holds_only_what_lies_beneath_its_address() {
        let forge: ForgeUrl = "Git.example.com:443/code/".parse().unwrap();
        assert_eq!(forge.to_string(), "https://git.example.com/code");
        assert_eq!(forge.path_of("git.example.com/code/team/app"), Some("team/app"));
        for other in
            ["git.example.com/codex/a/b", "git.example.com.example.net/code/a/b", "git.example.com:1/code/a"]
        {
            assert_eq!(forge.path_of(other), None);
        }
    }

    #[test]
    fn an_address_that_would_expose_the_token_is_refused_without_being_repeated() {
        for bad in [
            "http://example.com",
            "https://a:hunter2@example.com",
            "ssh://example.com",
            "x.test/?hunter2",
            "",
        ] {
            assert!(!bad.parse::<ForgeUrl>().unwrap_err().to_string().contains("hunter2"), "{bad}");
        }
        assert!("http://[::1]:3000".parse::<ForgeUrl>().is_ok());
    }

    #[test]
    fn a_path_cannot_name_another_endpoint() {
        for bad in ["app", "a/../user", "a/b?c", "a//b", "a/b#", "a/%2e%2e"] {
            assert!(bad.parse::<ProjectPath>().is_err(), "{bad}");
        }
        assert!("a/b/keys".parse::<ProjectPath>().unwrap().owner_and_name().is_err());
    }
}
