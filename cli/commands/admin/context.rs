//! `muster context`

use crate::Context;
use crate::submit::attachments::{self, Local};
use crate::ui::output;
use anyhow::{Context as _, Result};
use muster_common::agent::context::{ContextItem, Kind, MAX_SKILL_FILES, SKILL_FILE};
use muster_common::base::text::{count, shorten};
use muster_common::base::{user_text, wire};
use muster_common::{json, require};
use muster_proto::v1 as proto;
use std::path::{Path, PathBuf};

/// Keep instructions, skills and MCP servers for every agent, of the fleet or of one repository
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Store instructions, which follow Muster's own brief
    #[command(after_help = "Examples:
  muster context instructions style house-style.md
  muster context instructions tests - --repo . < testing.md")]
    Instructions {
        name: String,
        /// The file, or `-` for standard input
        file: PathBuf,
        #[command(flatten)]
        scope: Scope,
    },
    /// Store a skill: a folder with a SKILL.md, which gives the skill its name
    #[command(after_help = "Examples:
  muster context skill skills/release-notes")]
    Skill {
        folder: PathBuf,
        #[command(flatten)]
        scope: Scope,
    },
    /// Store an MCP server: a remote one, or a command that runs beside the agent
    #[command(after_help = "Examples:
  muster context mcp tracker --url https://mcp.example.com/mcp --secret TRACKER_KEY
  muster context mcp docs --repo . -- python3 tools/docs_server.py")]
    Mcp {
        name: String,
        #[arg(long, required_unless_present = "command", conflicts_with = "command")]
        url: Option<String>,
        /// Its bearer token, from `muster secret list`. Only that host gets it, and the agent sees a placeholder
        #[arg(long, value_name = "NAME", requires = "url")]
        secret: Option<String>,
        #[command(flatten)]
        scope: Scope,
        #[arg(last = true)]
        command: Vec<String>,
    },
    /// List what is stored
    #[command(after_help = "Examples:
  muster context list")]
    List,
    /// Remove one. Jobs that have been submitted keep it
    #[command(after_help = "Examples:
  muster context rm skill release-notes")]
    Rm {
        /// instructions, skill or mcp
        #[arg(value_parser = |text: &str| wire::word::<Kind>(text, "kind of context"))]
        kind: Kind,
        name: String,
        #[command(flatten)]
        scope: Scope,
    },
}

#[derive(clap::Args)]
pub(crate) struct Scope {
    /// Only for this repository: a checkout, a URL or an id [default: the whole fleet]
    #[arg(long, value_name = "REPO")]
    repo: Option<String>,
}

/// Hidden files stay here, since a `.env` or a `.git` may lie beside a skill.
fn files_of_skill(top: &Path) -> Result<Vec<Local>> {
    let (mut files, mut pending) = (Vec::new(), vec![String::new()]);
    while let Some(folder) = pending.pop() {
        for entry in std::fs::read_dir(top.join(&folder))
            .with_context(|| format!("cannot read the folder {}", top.display()))?
        {
            let entry = entry?;
            let name = format!("{folder}{}", entry.file_name().display());
            match entry.file_type()? {
                _ if entry.file_name().as_encoded_bytes().starts_with(b".") => {}
                kind if kind.is_dir() => pending.push(name + "/"),
                kind => {
                    require!(!kind.is_symlink(), "{name} is a link; put a copy of the file in its place");
                    files.push(Local::at(
                        &entry.path(),
                        if name.eq_ignore_ascii_case(SKILL_FILE) { SKILL_FILE.to_owned() } else { name },
                    )?);
                }
            }
            require!(files.len() <= MAX_SKILL_FILES, "a skill has at most {MAX_SKILL_FILES} files");
        }
    }
    Ok(files)
}

/// Agents pass over a SKILL.md that has a byte order mark or no description, and say nothing.
fn clean_skill_file(folder: &Path, files: &mut [Local]) -> Result<Option<tempfile::NamedTempFile>> {
    let Some(file) = files.iter_mut().find(|file| file.described.name == SKILL_FILE) else { return Ok(None) };
    let text = user_text::plain(SKILL_FILE, &std::fs::read(file.path())?)?.replace("\r\n", "\n");
    let header = text
        .trim_start()
        .strip_prefix("---")
        .and_then(|rest| rest.split_once("\n---"))
        .map_or("", |(header, _)| header);
    require!(
        ["name:", "description:"].iter().all(|key| header.lines().any(|line| line.starts_with(key))),
        "{}/{SKILL_FILE} must start with `name:` and `description:` between two lines of `---`",
        folder.display()
    );
    let clean = tempfile::NamedTempFile::new()?;
    std::fs::write(clean.path(), text.trim_start())?;
    *file = Local::at(clean.path(), SKILL_FILE.to_owned())?;
    Ok(Some(clean))
}

fn row(item: &proto::ContextItem) -> Vec<String> {
    let what = match &item.url {
        Some(url) => item.secret.iter().fold(url.clone(), |url, secret| format!("{url} with {secret}")),
        None if !item.files.is_empty() => count(item.files.len(), "file"),
        None if !item.command.is_empty() => output::command_line(&item.command),
        None => item.text.trim().lines().next().unwrap_or_default().to_owned(),
    };
    vec![
        item.repository.clone().unwrap_or_else(|| "the fleet".to_owned()),
        item.kind.clone(),
        item.name.clone(),
        shorten(&what, 70),
    ]
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let named = async |kind: Kind, name: &str, scope: Scope| {
            let repository = match scope.repo {
                Some(repo) => Some(crate::checkout::repository::resolve(&client, Some(&repo)).await?),
                None => None,
            };
            anyhow::Ok(proto::ContextItem {
                repository,
                kind: kind.to_string(),
                name: name.to_lowercase(),
                ..Default::default()
            })
        };
        let item = match self {
            Self::List => {
                let items = client.context().list(proto::ListContextRequest {}).await?.into_inner().items;
                if context.json {
                    return output::json(&items.iter().map(json::ContextItem::value).collect()).map(|()| 0);
                }
                return output::listing(
                    "FOR KIND NAME WHAT",
                    items.iter().map(row).collect(),
                    "agents get only Muster's own brief",
                )
                .map(|()| 0);
            }
            Self::Rm { kind, name, scope } => {
                let item = named(kind, &name, scope).await?;
                client.context().remove(item.clone()).await?;
                return output::either(
                    context.json,
                    &json::ContextItem::value(&item),
                    &format!("removed the {kind} {}", item.name),
                );
            }
            Self::Instructions { name, file, scope } => {
                let text = user_text::plain(
                    "the instructions",
                    &crate::submit::input::bytes_of(&file, "the instructions")?,
                )?;
                proto::ContextItem {
                    text: text.replace("\r\n", "\n"),
                    ..named(Kind::Instructions, &name, scope).await?
                }
            }
            Self::Mcp { name, url, secret, scope, command } => {
                proto::ContextItem { url, secret, command, ..named(Kind::Mcp, &name, scope).await? }
            }
            Self::Skill { folder, scope } => {
                let (mut files, whole_path) = (files_of_skill(&folder)?, folder.canonicalize()?);
                let _clean = clean_skill_file(&folder, &mut files)?;
                let item =
                    named(Kind::Skill, &whole_path.file_name().unwrap_or_default().to_string_lossy(), scope)
                        .await?;
                let described = files.iter().map(|file| file.described.clone().into()).collect();
                ContextItem::try_from(proto::ContextItem { files: described, ..item.clone() })?;
                proto::ContextItem {
                    files: attachments::send(&client, files).await?.into_iter().map(Into::into).collect(),
                    ..item
                }
            }
        };
        let item = client.context().set(item).await?.into_inner();
        output::either(
            context.json,
            &json::ContextItem::value(&item),
            &format!("stored the {} {}; jobs get it from now on", item.kind, item.name),
        )
    }
}
