//! What `muster init` did, and what is left to do.

use super::detect::Project;
use crate::ui::output;
use crate::views::{follow, summary};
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
    pub projects: Vec<Project>,
    /// What was guessed, or found and left out.
    pub notes: Vec<String>,
    pub repository: Option<Repository>,
    pub job: Option<Job>,
    pub declined: Vec<Rule>,
    pub for_admin: Option<String>,
}

impl Report {
    /// Returns the exit code.
    pub(super) fn print(&self, as_json: bool) -> Result<u8> {
        if as_json {
            output::json(&self.to_json())?;
        } else {
            self.job.iter().for_each(|job| output::say(&summary::closing(job)));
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
            None => Some("try the file:"),
            Some(job) if job.state != JobState::Succeeded => Some("mend the cause or the file, and then:"),
            Some(_) => None,
        };
        steps.extend(again.map(|label| (label, "muster init".to_owned())));
        if !self.is_committed {
            let here = std::env::current_dir().is_ok_and(|here| self.file.parent() == Some(&here));
            let file = output::command_line(&[if here {
                DEFAULTS_FILE.into()
            } else {
                self.file.display().to_string()
            }]);
            let commit = format!("git add {file} && git commit -m 'Set up Muster' {file}");
            steps.push(("jobs read it once it is committed:", commit));
        }
        if again.is_none() {
            steps.push((
                "give an agent a task:",
                "muster run --agent claude --fix 2 'Fix the flaky test'".to_owned(),
            ));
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
            "next": self.next_steps().into_iter().map(|(_, command)| command).collect::<Vec<_>>(),
        })
    }
}
