//! What agents are given beside a prompt: attachments, and the instructions, skills and MCP servers that admins keep.
//!
//! These are stored formats: add fields, with defaults.

use crate::agent::Endpoint;
use crate::base::files::is_safe_path;
use crate::base::ids::{RepositoryId, SecretName};
use crate::base::text::quoted;
use crate::base::wire;
use crate::network::Rule;
use crate::{Error, require};
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// For a job's attachments together, and for one skill.
pub const MAX_BYTES: u64 = 20 << 20;
pub const MAX_ATTACHMENTS: usize = 20;
pub const MAX_SKILL_FILES: usize = 100;
pub const MAX_INSTRUCTIONS: usize = 32 << 10;
pub const SKILL_FILE: &str = "SKILL.md";
/// The name of Muster's own MCP server.
pub const OWN_SERVER: &str = "muster";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub name: String,
    pub size: u64,
    pub sha256: String,
    pub blob: String,
    pub is_executable: bool,
}

crate::string_enum! {
    pub enum Kind { Instructions, Skill, Mcp }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContextItem {
    /// `None` for the whole fleet.
    pub repository: Option<RepositoryId>,
    pub name: String,
    pub content: Content,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Instructions(String),
    Skill(Vec<Attachment>),
    Server(Server),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Server {
    /// It runs beside the agent, with the agent's rights.
    Command(Vec<String>),
    Remote {
        url: String,
        secret: Option<SecretName>,
    },
}

impl Attachment {
    /// For the kinds of image that models take.
    pub fn is_image(&self) -> bool {
        [".png", ".jpg", ".jpeg", ".gif", ".webp"].iter().any(|end| self.name.to_lowercase().ends_with(end))
    }
}

fn check_files(files: &[Attachment], most: usize, what: &str) -> Result<(), Error> {
    let bytes = files.iter().fold(0, |sum: u64, file| sum.saturating_add(file.size));
    require!(
        files.len() <= most && bytes <= MAX_BYTES,
        "{what} at most {most} files, of {} MiB in all",
        MAX_BYTES >> 20
    );
    let mut names = BTreeSet::new();
    for Attachment { name, .. } in files {
        require!(is_safe_path(name), "{} is not a name that every disk takes; rename the file", quoted(name));
        require!(names.insert(name.to_lowercase()), "two files are named {}; rename one", quoted(name));
    }
    Ok(())
}

pub fn check_attachments(files: &[Attachment]) -> Result<(), Error> {
    require!(files.iter().all(|file| !file.name.contains('/')), "an attachment's name has no `/`");
    check_files(files, MAX_ATTACHMENTS, "a prompt has")
}

/// The rule that lets an agent reach a remote server.
pub fn rule_for(url: &str) -> Result<Rule, Error> {
    Ok(url.parse::<Endpoint>().map_err(|fault| fault.in_field("url"))?.rule().clone())
}

impl ContextItem {
    pub fn kind(&self) -> Kind {
        match self.content {
            Content::Instructions(_) => Kind::Instructions,
            Content::Skill(_) => Kind::Skill,
            Content::Server(_) => Kind::Mcp,
        }
    }

    pub fn files(&self) -> &[Attachment] {
        if let Content::Skill(files) = &self.content { files } else { &[] }
    }

    /// The URL and the secret of a remote server.
    pub fn remote(&self) -> Option<(&str, Option<&SecretName>)> {
        let Content::Server(Server::Remote { url, secret }) = &self.content else { return None };
        Some((url, secret.as_ref()))
    }
}

impl From<Attachment> for proto::Attachment {
    fn from(Attachment { name, size, sha256, blob, is_executable }: Attachment) -> Self {
        Self { name, size, sha256, blob, executable: is_executable }
    }
}

impl From<proto::Attachment> for Attachment {
    fn from(proto::Attachment { name, size, sha256, blob, executable }: proto::Attachment) -> Self {
        Self { name, size, sha256, blob, is_executable: executable }
    }
}

impl From<ContextItem> for proto::ContextItem {
    fn from(item: ContextItem) -> Self {
        let named = Self {
            kind: item.kind().to_string(),
            repository: item.repository.map(String::from),
            name: item.name,
            ..Self::default()
        };
        match item.content {
            Content::Instructions(text) => Self { text, ..named },
            Content::Skill(files) => Self { files: files.into_iter().map(Into::into).collect(), ..named },
            Content::Server(Server::Command(command)) => Self { command, ..named },
            Content::Server(Server::Remote { url, secret }) => {
                Self { url: Some(url), secret: secret.map(String::from), ..named }
            }
        }
    }
}

impl TryFrom<proto::ContextItem> for ContextItem {
    type Error = Error;

    fn try_from(
        proto::ContextItem { repository, kind, name, text, files, url, secret, command }: proto::ContextItem,
    ) -> Result<Self, Error> {
        // It becomes a folder, a key of TOML and a part of each tool's name.
        require!(
            (1..=64).contains(&name.len())
                && name.starts_with(|first: char| first.is_ascii_alphanumeric())
                && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_')),
            "{} is not a name here; use up to 64 small letters, digits, `-` and `_`",
            quoted(&name)
        );
        let content = match (wire::word(&kind, "kind of context")?, url) {
            (Kind::Instructions, _) => {
                require!(
                    !text.trim().is_empty() && !text.contains('\0'),
                    "the instructions are empty, or are not text"
                );
                require!(
                    text.len() <= MAX_INSTRUCTIONS,
                    "instructions hold at most {} KiB; make a skill of the rest",
                    MAX_INSTRUCTIONS >> 10
                );
                Content::Instructions(text)
            }
            (Kind::Skill, _) => {
                let files = Vec::from_iter(files.into_iter().map(Attachment::from));
                require!(
                    files.iter().any(|file| file.name == SKILL_FILE),
                    "a skill is a folder with a {SKILL_FILE}"
                );
                check_files(&files, MAX_SKILL_FILES, "a skill has")?;
                Content::Skill(files)
            }
            (Kind::Mcp, _) if name == OWN_SERVER => {
                return Err(Error::invalid("that is the name of Muster's own server").hint("choose another"));
            }
            (Kind::Mcp, Some(url)) if command.is_empty() => {
                rule_for(&url)?;
                Content::Server(Server::Remote { url, secret: wire::parse_optional(secret)? })
            }
            (Kind::Mcp, None) if !command.is_empty() && secret.is_none() => {
                require!(
                    command.concat().len() <= 8192 && !command.concat().contains('\0'),
                    "a server's command holds at most 8 KiB, and no NUL"
                );
                Content::Server(Server::Command(command))
            }
            (Kind::Mcp, _) => {
                return Err(Error::invalid("a server has either a URL, perhaps with a secret, or a command"));
            }
        };
        Ok(Self { repository: wire::parse_optional(repository)?, name, content })
    }
}
