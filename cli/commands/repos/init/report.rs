//! What `muster init` did, and what is left to do.

use super::detect::Project;
use super::forge::Forge;
use crate::ui::output;
use crate::views::agents::Readiness;
use crate::views::follow;
use anyhow::Result;
use muster_common::config::job_file::DEFAULTS_FILE;
use muster_common::job::{Job, JobState};
use muster_common::network::Rule;
use muster_proto::v1::Repository;
use serde_json::json;
use std::path::PathBuf;

#[derive(Default)]
pub(super) struct Report {
    pub file: PathBuf,
    pub is_written: bool,
    pub is_committed: bool,
    pub has_steps: bool,
    pub has_checks: bool,
    /// No node could try the file but unconfined.
    pub lacks_sandbox: bool,
    pub projects: Vec<Project>,
    /// What was guessed, or found and left out.
    pub notes: Vec<String>,
    pub repository: Option<Repository>,
    pub job: Option<Job>,
    pub declined: Vec<Rule>,
    pub for_admin: Option<String>,
    /// The best choice is first. It is empty if nobody has looked.
    pub agents: Vec<Readiness>,
    pub forge: Option<Forge>,
}

impl Report {
    /// Returns the exit code.
    pub(super) fn print(&self, as_json: bool) -> Result<u8> {
        if as_json {
            output::json(&self.to_json())?;
        } else {
            let hosts = self.repository.iter().flat_map(|repository| {
                [
                    ("its jobs may reach:", &repository.allow),
                    ("its setup may reach:", &repository.setup_allow),
                ]
            });
            let hosts = hosts.map(|(label, rules)| (label, output::list_or(rules, "")));
            let lines =
                hosts.chain([("declined:", output::list_or(&self.declined, ""))]).chain(self.next_steps());
            output::fields(lines.map(|(label, text)| (label, Some(text))))?;
        }
        Ok(self.job.as_ref().map_or(0, follow::exit_code))
    }

    /// Each is a label and a command.
    fn next_steps(&self) -> Vec<(&'static str, String)> {
        let mut steps =
            Vec::from_iter(self.for_admin.clone().map(|command| ("ask an admin to run:", command)));
        let again = match &self.job {
            None if !self.has_steps => Some("write setup and checks into the file, and then:"),
            None if self.lacks_sandbox => None,
            None => Some("try the file:"),
            Some(job) if job.state != JobState::Succeeded => Some("mend the cause or the file, and then:"),
            Some(_) => None,
        };
        steps.extend(again.map(|label| (label, "muster init".to_owned())));
        let publishes = self.forge.as_ref().is_some_and(|forge| forge.ready);
        if !self.is_committed {
            let here = std::env::current_dir().is_ok_and(|here| self.file.parent() == Some(&here));
            let file = output::command_line(&[if here {
                DEFAULTS_FILE.into()
            } else {
                self.file.display().to_string()
            }]);
            let commit = format!("git add {file} && git commit -m 'Set up Muster' {file}");
            // A job for a pull request starts from what the forge has.
            steps.push(match publishes {
                true => ("jobs read it once it is pushed:", commit + " && git push"),
                false => ("jobs read it once it is committed:", commit),
            });
        }
        if self.lacks_sandbox {
            steps.push((
                "then try it, unconfined:",
                "muster run --isolation host --check true -- true".to_owned(),
            ));
        }
        let unready = self.forge.iter().filter(|forge| !forge.ready);
        steps.extend(unready.map(|forge| ("for pull requests:", forge.commands.clone())));
        match self.agents.first() {
            Some(agent) if agent.ready || (agent.is_installed() && agent.key_to_store.is_some()) => {
                let store = agent.key_to_store.iter().map(|name| format!("muster secret set {name}"));
                steps.extend(store.map(|command| ("store the agent's key, as an admin:", command)));
                let fix = if self.has_checks { " --fix 2" } else { "" };
                let publish = if publishes { " --publish pr" } else { "" };
                steps.push((
                    "give an agent a task:",
                    format!("{}{fix}{publish} 'Fix the flaky test'", agent.command()),
                ));
            }
            Some(agent) if !agent.is_installed() => {
                steps.push((
                    "install an agent, such as claude or codex, and then:",
                    "muster up && muster init".to_owned(),
                ));
            }
            _ => steps.push(("see what the agents need:", "muster agents".to_owned())),
        }
        steps
    }

    fn to_json(&self) -> serde_json::Value {
        let project = |Project { toolchain, folder, recipe }: &Project| json!({"toolchain": toolchain.name(), "tool": recipe.tool, "folder": if folder.is_empty() { "." } else { folder }});
        json!({
            "file": self.file.display().to_string(),
            "written": self.is_written,
            "projects": self.projects.iter().map(project).collect::<Vec<_>>(),
            "repository": self.repository.as_ref().map(muster_common::json::Repository::value),
            "job": self.job.as_ref().map(Job::to_json),
            "notes": self.notes,
            "declined": self.declined,
            "agents": self.agents,
            "forge": self.forge,
            "next": self.next_steps().into_iter().map(|(_, command)| command).collect::<Vec<_>>(),
        })
    }
}
