//! Gives a run's agent its brief, its attachments, and what the admins keep for it.

use crate::agent::context::{self, Content, ContextFile};
use crate::agent::tools::{Check, SETTINGS_FILE, ToolSettings};
use crate::attempt::folder::AttemptFolder;
use crate::attempt::record::Record;
use crate::base::sandbox_dir::SandboxDir;
use anyhow::Result;
use muster_common::agent::Endpoint;
use muster_common::agent::context::{self as kept, Attachment, ContextItem, OWN_SERVER, Server};
use muster_common::agent::definition::{BRIEF_FILE, Briefing, SERVERS_FILE, SKILLS_FOLDER, TOOL_FILE};
use muster_common::job::step::{Step, StepKind};
use std::collections::BTreeMap;

const ATTACHMENTS: &str = "attachments";
const FOR_A_REVIEWER: &str = "You run unattended, as a reviewer in a job of Muster. Nobody can answer a question. This checkout is thrown away afterwards.";

impl Record {
    /// All that the node must fetch.
    pub(super) fn files_for_agents(&self) -> impl Iterator<Item = &Attachment> {
        self.spec.attachments.iter().chain(self.grant.context.iter().flat_map(ContextItem::files))
    }

    /// A reviewer has no servers. Without a proxy, a step has none whose key is bound to a host.
    pub(super) fn context_of(&self, step: &Step) -> impl Iterator<Item = &ContextItem> {
        let (kind, is_confined) = (step.kind, step.posture(self.posture).is_confined());
        self.grant.context.iter().filter(move |item| match &item.content {
            kept::Content::Server(Server::Remote { secret: Some(_), .. }) => {
                kind == StepKind::Agent && is_confined
            }
            kept::Content::Server(_) => kind == StepKind::Agent,
            _ => matches!(kind, StepKind::Agent | StepKind::Review),
        })
    }
}

impl AttemptFolder {
    /// Makes the context folder. `tool` is the command of Muster's own tools, without that folder.
    pub(super) async fn brief(&self, step: &Step, place: &SandboxDir, tool: Vec<String>) -> Result<Briefing> {
        let (record, seen, fetched) = (&self.record, place.context_folder().1, self.sandbox.fetched_files());
        let (is_author, is_confined, tree) =
            (step.kind == StepKind::Agent, place.posture.is_confined(), place.view().tree);
        let folder_of = |step: &Step| {
            step.workdir
                .iter()
                .filter(|folder| *folder != ".")
                .fold(tree.clone(), |tree, folder| tree.join(folder))
        };
        let mut briefing = Briefing {
            folder: seen.display().to_string(),
            working_folder: folder_of(step).display().to_string(),
            instructions: if is_author {
                record.brief.clone().unwrap_or_default()
            } else {
                FOR_A_REVIEWER.to_owned()
            },
            skills: Vec::new(),
            servers: Vec::from_iter(is_author.then(|| {
                (OWN_SERVER.to_owned(), Server::Command(vec![seen.join(TOOL_FILE).display().to_string()]))
            })),
            images: Vec::new(),
            env: BTreeMap::new(),
        };
        let copy = |folder: &str, file: &Attachment| ContextFile {
            path: format!("{folder}/{}", file.name),
            content: Content::CopyOf(fetched.join(&file.sha256)),
            is_executable: file.is_executable,
        };
        let mut files = Vec::from_iter(record.spec.attachments.iter().map(|file| copy(ATTACHMENTS, file)));
        for item in record.context_of(step) {
            match item.content.clone() {
                kept::Content::Instructions(text) => briefing.instructions += &format!("\n\n{}", text.trim()),
                kept::Content::Skill(skill) => {
                    files.extend(
                        skill.iter().map(|file| copy(&format!("{SKILLS_FOLDER}/{}", item.name), file)),
                    );
                    briefing.skills.push(item.name.clone());
                }
                kept::Content::Server(Server::Remote { url, secret }) if is_confined => {
                    let url = url.parse::<Endpoint>()?.in_sandbox()?.url().to_owned()
                        + &url[url.trim_end_matches('/').len()..];
                    briefing.servers.push((item.name.clone(), Server::Remote { url, secret }));
                }
                kept::Content::Server(server) => briefing.servers.push((item.name.clone(), server)),
            }
        }
        let check = |step: &Step| Check {
            name: step.name(),
            command: Some(step.command_to_run()).filter(|_| !(step.on_host && is_confined)),
            folder: folder_of(step),
        };
        // A check that is meant to be confined must not run beside an agent on the host.
        let may_check = is_confined || !record.posture.is_confined();
        let checks = record.spec.steps.iter().filter(|step| step.kind == StepKind::Check).map(check);
        let checks =
            checks.map(|check| Check { command: check.command.filter(|_| may_check), ..check }).collect();
        let settings = ToolSettings { folder: seen, tree: tree.clone(), is_confined, checks };
        let script = format!(
            "#!/bin/sh\nexec {} \"$@\"\n",
            shlex::try_join(tool.iter().chain([&briefing.folder]).map(String::as_str))?
        );
        let texts = [
            (BRIEF_FILE, briefing.instructions.clone()),
            (SERVERS_FILE, briefing.servers_json()),
            (SETTINGS_FILE, serde_json::to_string(&settings)?),
            (TOOL_FILE, script),
        ];
        files.extend(texts.map(|(path, text)| ContextFile {
            path: path.to_owned(),
            content: Content::Text(text),
            is_executable: path == TOOL_FILE,
        }));
        context::provide(place, &fetched, files).await?;
        Ok(briefing)
    }

    /// For the first prompt of a conversation in this job: the words that name the attachments. Images go with it.
    pub(super) fn announce_attachments(&self, briefing: &mut Briefing) -> String {
        let (files, folder) = (&self.record.spec.attachments, briefing.folder.clone());
        let path = |file: &Attachment| format!("{folder}/{ATTACHMENTS}/{}", file.name);
        briefing.images = files.iter().filter(|file| file.is_image()).map(path).collect();
        String::from_iter(files.iter().map(|file| format!("\n\nAttached: {}", path(file))))
    }
}
