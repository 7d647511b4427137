//! The folders that a repository's jobs keep warm.

use crate::base::text::quoted;
use crate::{Error, require};
use serde::{Deserialize, Serialize};
use std::path::Path;

const MAX_CACHES: usize = 32;

/// A folder beneath the tree, or after `~/` beneath the job's home.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct CachePath(String);

impl CachePath {
    pub fn in_home(&self) -> Option<&str> {
        self.0.strip_prefix("~/")
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl std::str::FromStr for CachePath {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let path = text.trim().trim_start_matches("./").trim_end_matches('/');
        let is_name = |name: &str| {
            !["", ".", "..", ".git"].contains(&&*name.to_lowercase())
                && !name.starts_with(['~', '$'])
                && !name.contains(|character: char| character.is_control() || "*?[\\".contains(character))
        };
        require!(
            path.len() <= 256 && path.strip_prefix("~/").unwrap_or(path).split('/').all(is_name),
            "{} is not a folder to cache; name one in the repository, as in `web/node_modules`, or in the job's home, as \
             in `~/.cargo`, without patterns",
            quoted(text)
        );
        Ok(Self(path.to_owned()))
    }
}

impl TryFrom<String> for CachePath {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl std::fmt::Display for CachePath {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

pub(crate) fn check_all(caches: &[CachePath]) -> Result<(), Error> {
    require!(caches.len() <= MAX_CACHES, "a job has at most {MAX_CACHES} caches");
    for (index, one) in caches.iter().enumerate() {
        for other in &caches[..index] {
            let (a, b) = (Path::new(&one.0), Path::new(&other.0));
            require!(
                !a.starts_with(b) && !b.starts_with(a),
                "the caches `{other}` and `{one}` overlap; leave one out"
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_lies_beneath_the_tree_or_the_home() {
        let read = |text: &str| text.parse::<CachePath>();
        assert_eq!(read("./target/").unwrap().as_str(), "target");
        assert_eq!(read("~/.cargo").unwrap().in_home(), Some(".cargo"));
        for bad in [
            "",
            ".",
            "~",
            "~/",
            "/root",
            "../x",
            "a/../b",
            ".git/objects",
            "a//b",
            "*/node_modules",
            "$HOME/x",
            "~/..",
        ] {
            assert!(read(bad).is_err(), "{bad}");
        }
        assert!(check_all(&[read("a").unwrap(), read("ab").unwrap(), read("~/a").unwrap()]).is_ok());
        assert!(check_all(&[read("a/b").unwrap(), read("a").unwrap()]).is_err());
    }
}
