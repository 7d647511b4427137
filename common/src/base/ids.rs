//! Identifiers. Each is checked when it is made, so it is safe in a path, a ref or a command.

use crate::Error;
use crate::base::{keys, text};
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

const ID_ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
const ID_LENGTH: usize = 12;
const MAX_NAME: usize = 63;

macro_rules! checked_string {
    ($(#[$meta:meta])* $name:ident, $is_valid:expr, $rule:literal) => {
        $(#[$meta])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;
            fn try_from(text: String) -> Result<Self, Error> {
                crate::require!($is_valid(&text), "{} is not {}", text::quoted(&text), $rule);
                Ok(Self(text))
            }
        }

        impl FromStr for $name {
            type Err = Error;
            fn from_str(text: &str) -> Result<Self, Error> {
                text.to_owned().try_into()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> String {
                value.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(&self.0)
            }
        }
    };
}

checked_string!(JobId, is_id, "a job id");
checked_string!(RepositoryId, is_id, "a repository id");
checked_string!(PackId, is_id, "a pack id");
checked_string!(SandboxId, is_id, "a sandbox id");
checked_string!(CommitId, is_commit, "a full SHA-1 commit id");
checked_string!(LfsId, is_sha256, "the SHA-256 of a Git LFS object");
checked_string!(
    /// The name of a node or a person.
    Name,
    is_name,
    "a name: use up to 63 letters, digits, `.`, `_` and `-`, and start with a letter or digit"
);

checked_string!(
    /// Also the name of the variable that a job finds it in.
    SecretName,
    is_variable_name,
    "a name for a secret: it becomes a variable, so use letters, digits and `_`, and do not start with a digit"
);

checked_string!(BranchName, is_branch_name, "a branch's name");

fn is_branch_name(text: &str) -> bool {
    text.len() <= 255
        && !text.starts_with('-')
        && !text.contains(char::is_control)
        && git2::Reference::is_valid_name(&format!("refs/heads/{text}"))
}

fn is_variable_name(text: &str) -> bool {
    text.len() <= 128
        && text.starts_with(|first: char| !first.is_ascii_digit())
        && text.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
}

fn is_id(text: &str) -> bool {
    text.len() == ID_LENGTH && is_id_prefix(text)
}

pub fn is_id_prefix(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| ID_ALPHABET.contains(&byte))
}

/// A slip of the finger must not pick something to change or erase.
const SHORTEST_ID_TO_ACT_ON: usize = 3;

/// The id, or the start of one, in what a person has typed: any letter case, or the name of a job's branch. Other
/// text, such as a URL, comes back as it is.
pub fn typed_id(typed: &str) -> String {
    let lower = typed.trim().to_ascii_lowercase();
    let id = match lower.rsplit_once("muster/").filter(|_| !lower.contains(':')) {
        // A side branch has its name after the id.
        Some((remote, branch)) if remote.is_empty() || remote.ends_with('/') => {
            branch.split_once('-').map(|(id, _)| id).filter(|id| is_id(id)).unwrap_or(branch)
        }
        _ => &lower,
    };
    if is_id_prefix(id) { id } else { typed }.to_owned()
}

pub fn check_long_enough_to_act(id: &str) -> Result<(), Error> {
    crate::require!(
        !is_id_prefix(id) || id.len() >= SHORTEST_ID_TO_ACT_ON,
        "{} is too short to act on; give at least {SHORTEST_ID_TO_ACT_ON} characters of the id",
        text::quoted(id)
    );
    Ok(())
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && is_hex(text)
}

fn is_sha256(text: &str) -> bool {
    text.len() == 64 && is_hex(text)
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._-".contains(character)
}

fn is_name(text: &str) -> bool {
    text.len() <= MAX_NAME
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(is_name_character)
}

fn spell(bytes: impl IntoIterator<Item = u8>) -> String {
    bytes.into_iter().take(ID_LENGTH).map(|byte| char::from(ID_ALPHABET[usize::from(byte % 32)])).collect()
}

/// An id that is unique, not secret.
pub fn random_id() -> String {
    // The generator's own seed comes from the clock, which two machines can share.
    let seed = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), fastrand::u64(..));
    spell(keys::sha256(&seed.to_be_bytes()))
}

macro_rules! random {
    ($($name:ident),+) => {$(
        impl $name {
            pub fn random() -> Self {
                Self(random_id())
            }
        }
    )+};
}
random!(RepositoryId, PackId, SandboxId);

impl JobId {
    /// The same request always gives the same id, which is what makes a repeated submit harmless.
    pub fn for_request(submitter: &Name, request_key: &str) -> Self {
        Self(spell(keys::sha256(format!("{submitter}\n{request_key}").as_bytes())))
    }

    pub fn branch(&self) -> String {
        format!("muster/{self}")
    }
}

impl CommitId {
    pub fn short(&self) -> &str {
        &self.0[..10]
    }

    pub fn oid(&self) -> git2::Oid {
        git2::Oid::from_str(&self.0).unwrap_or_else(|_| git2::Oid::zero())
    }
}

impl From<git2::Oid> for CommitId {
    fn from(oid: git2::Oid) -> Self {
        Self(oid.to_string())
    }
}

impl Name {
    /// The nearest valid name to a host or user name, with room left for a suffix.
    pub fn from_hint(hint: &str) -> Self {
        let kept = hint.chars().filter(|character| is_name_character(*character));
        let name: String = kept.skip_while(|first| !first.is_ascii_alphanumeric()).take(48).collect();
        Self(if name.is_empty() { "unnamed".to_owned() } else { name })
    }

    pub fn with_random_suffix(&self) -> Self {
        Self(format!("{}-{}", Self::from_hint(&self.0), &random_id()[..6]))
    }
}

/// One numbered try at a job.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttemptId {
    pub job: JobId,
    pub number: u32,
}

impl fmt::Display for AttemptId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.job, self.number)
    }
}

impl From<&AttemptId> for proto::Attempt {
    fn from(attempt: &AttemptId) -> Self {
        Self { job: attempt.job.to_string(), number: attempt.number }
    }
}

impl TryFrom<proto::Attempt> for AttemptId {
    type Error = Error;
    fn try_from(attempt: proto::Attempt) -> Result<Self, Error> {
        Ok(Self { job: attempt.job.try_into()?, number: attempt.number })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_could_leave_a_folder_or_start_a_flag_is_an_identifier() {
        for text in ["", "..", "../../etc/xx", "-rf", "a/b", "a b", "@admins"] {
            assert!(text.parse::<Name>().is_err(), "{text}");
            assert!(text.parse::<JobId>().is_err(), "{text}");
        }
        for text in ["", "a/../b", "-rf", "a:b", "a b", "a\0", "*"] {
            assert!(text.parse::<BranchName>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_id_is_found_in_what_people_type_and_other_text_is_left_alone() {
        for (typed, id) in [
            ("7F3K", "7f3k"),
            (" 7f3k\r", "7f3k"),
            ("Muster/7F3K", "7f3k"),
            ("origin/muster/7f3k9xq27f3k", "7f3k9xq27f3k"),
            ("refs/heads/muster/7f3k9xq27f3k-tag-v2", "7f3k9xq27f3k"),
        ] {
            assert_eq!(typed_id(typed), id);
        }
        for other in [
            "https://Example.com/Team/muster/12",
            "https://x/A/b/pull/7",
            "xmuster/7f3k",
            "muster/",
            "muster/7-x",
        ] {
            assert_eq!(typed_id(other), other);
        }
        assert_eq!(["7", "7f", "7f3"].map(|id| check_long_enough_to_act(id).is_ok()), [false, false, true]);
    }

    #[test]
    fn any_hint_gives_a_valid_name() {
        for hint in ["", "--", "Büro PC.local", &"x".repeat(300)] {
            let name = Name::from_hint(hint);
            assert!(is_name(name.as_str()) && is_name(name.with_random_suffix().as_str()), "{hint}");
        }
    }

    #[test]
    fn a_job_id_depends_on_the_submitter_and_the_key() {
        let (one, other) = (Name::from_hint("one"), Name::from_hint("other"));
        assert_eq!(JobId::for_request(&one, "k"), JobId::for_request(&one, "k"));
        assert_ne!(JobId::for_request(&one, "k"), JobId::for_request(&other, "k"));
        assert_ne!(JobId::for_request(&one, "k"), JobId::for_request(&one, "l"));
    }
}
