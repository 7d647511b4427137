//! People on a forge, and which of them may start or steer a job.

use super::{Connection, Route};
use muster_common::Error;
use std::collections::HashMap;

/// Each comment of Muster's starts with this. Its account does not tell, since the token may be a person's own.
pub(crate) const MARK: &str = "<!-- muster:";

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Person {
    pub login: String,
    /// GitLab's, which knows its members by number.
    pub id: Option<u64>,
    /// The forge has said so.
    pub is_bot: bool,
}

/// Most bots on Gitea, and many elsewhere, are ordinary accounts.
fn is_named_as_a_bot(login: &str) -> bool {
    let login = login.to_lowercase();
    let mut words = login.split(|letter: char| !letter.is_ascii_alphanumeric());
    words.any(|word| ["bot", "robot", "muster", "renovate", "renovatebot", "dependabot"].contains(&word))
        || ["github-actions", "gitea-actions", "forgejo-actions"].contains(&login.as_str())
}

/// Asks the forge once for each person. It lasts for one look, so a right that is taken away counts at the next.
pub(crate) struct Writers<'a> {
    connection: &'a Connection,
    route: &'a Route,
    pull: Option<u64>,
    known: HashMap<Person, bool>,
}

impl<'a> Writers<'a> {
    pub(crate) fn new(connection: &'a Connection, route: &'a Route, pull: Option<u64>) -> Self {
        Self { connection, route, pull, known: HashMap::new() }
    }

    /// Whether this is a human who can write to the repository.
    pub(crate) async fn has(&mut self, person: Option<&Person>) -> Result<bool, Error> {
        let Some(person) = person.filter(|person| !person.is_bot && !is_named_as_a_bot(&person.login)) else {
            return Ok(false);
        };

        if let Some(known) = self.known.get(person) {
            return Ok(*known);
        }
        let forge = &self.connection.forge;
        let is_writer =
            forge.can_write(self.route, self.pull, person).await? && !forge.is_bot(person).await?;
        self.known.insert(person.clone(), is_writer);
        Ok(is_writer)
    }
}

#[cfg(test)]
mod tests {
    use super::is_named_as_a_bot;

    #[test]
    fn a_bot_is_known_by_a_whole_word_of_its_name() {
        for name in ["bot", "Release-Bot", "app[bot]", "project_7_bot_a1", "renovate", "gitea-actions"] {
            assert!(is_named_as_a_bot(name), "{name}");
        }
        for name in ["abbot", "botany", "writer"] {
            assert!(!is_named_as_a_bot(name), "{name}");
        }
    }
}
