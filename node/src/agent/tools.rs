//! Muster's own tools for an agent. They run in its sandbox with its rights, as an MCP server or one call at a time.

use anyhow::{Context, Result, bail, ensure};
use muster_common::agent::mcp::{Tool, Tools};
use muster_common::base::files::is_safe_path;
use muster_common::base::text::quoted;
use muster_common::job::artifact::MAX_ARTIFACT_BYTES;
use muster_common::job::message::Question;
use muster_common::network::Rule;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

/// These are in the context folder.
pub(crate) const SETTINGS_FILE: &str = "tools.json";
pub(crate) const QUESTIONS: &str = "questions";
pub(crate) const ARTIFACTS: &str = "artifacts";

const MAX_OUTPUT_OF_A_CHECK: u64 = 8000;

/// Paths are as the agent sees them.
#[derive(Serialize, Deserialize)]
pub(crate) struct ToolSettings {
    pub folder: PathBuf,
    pub tree: PathBuf,
    pub is_confined: bool,
    pub checks: Vec<Check>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Check {
    pub name: String,
    /// `None` for one that runs on the host, out of the sandbox's reach.
    pub command: Option<Vec<String>>,
    pub folder: PathBuf,
}

#[derive(Deserialize, JsonSchema)]
struct Ask {
    /// The whole question. The person has not read your other messages.
    question: String,
    /// Up to ten answers to pick from. The person may write another.
    #[serde(default)]
    choices: Vec<String>,
}

#[derive(Deserialize, JsonSchema)]
struct AskForHost {
    /// As in api.example.com, or with a port as in db.example.com:5432.
    host: String,
    /// What you need it for.
    reason: String,
}

#[derive(Deserialize, JsonSchema)]
struct Save {
    /// A file in the checkout or in the temporary folder.
    path: PathBuf,
}

#[derive(Deserialize, JsonSchema)]
struct Nothing {}

impl ToolSettings {
    /// The supervisor stops the agent, so this returns only an error.
    async fn ask(self: Arc<Self>, question: Question) -> Result<String> {
        ensure!(!question.text.trim().is_empty(), "say what you want to know, or why");
        let line = format!("{}\n", json!(question.bounded()));
        let fifo = self.folder.join(QUESTIONS);
        // A blocking open would wait for ever if the supervisor were not reading.
        let probe = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&fifo);
        let _probe = probe.context("nobody can be asked in this job; use your own judgement")?;
        File::options().write(true).open(fifo)?.write_all(line.as_bytes())?;
        std::future::pending().await
    }

    async fn ask_for_host(self: Arc<Self>, AskForHost { host, reason }: AskForHost) -> Result<String> {
        ensure!(self.is_confined, "you are not in a sandbox, so Muster blocks no host");
        let rule = Rule::parse_host(host.trim())?;
        self.ask(Question { text: reason, host: Some(rule.to_string()), ..Question::default() }).await
    }

    async fn run_checks(self: Arc<Self>) -> Result<String> {
        let (mut report, mut has_failed) = (Vec::new(), false);
        for Check { name, command, folder } in &self.checks {
            let Some([program, arguments @ ..]) = command.as_deref() else {
                report.push(format!("not run, since it runs outside the sandbox: {name}"));
                continue;
            };
            let mut output = tempfile::tempfile()?;
            let mut check = tokio::process::Command::new(program);
            check
                .args(arguments)
                .current_dir(folder)
                .stdin(Stdio::null())
                .stdout(output.try_clone()?)
                .stderr(output.try_clone()?);
            let outcome = match check.kill_on_drop(true).status().await {
                Ok(status) if status.success() => {
                    report.push(format!("passed: {name}"));
                    continue;
                }
                Ok(status) => status.to_string(),
                Err(error) => error.to_string(),
            };
            let mut end = Vec::new();
            output.seek(SeekFrom::Start(output.metadata()?.len().saturating_sub(MAX_OUTPUT_OF_A_CHECK)))?;
            output.take(MAX_OUTPUT_OF_A_CHECK).read_to_end(&mut end)?;
            report.push(format!("FAILED ({outcome}): {name}\n{}", String::from_utf8_lossy(&end).trim_end()));
            has_failed = true;
        }
        match (report.join("\n"), has_failed) {
            (report, _) if report.is_empty() => Ok("The job has no checks.".to_owned()),
            (report, true) => bail!(report),
            (report, false) => Ok(report),
        }
    }

    async fn save(self: Arc<Self>, Save { path }: Save) -> Result<String> {
        let file = path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?;
        // Without a sandbox, this must not read what the agent's own permissions would not let it.
        let is_in = |folder: &Path| folder.canonicalize().is_ok_and(|folder| file.starts_with(folder));
        ensure!(
            self.is_confined || is_in(&self.tree) || is_in(&std::env::temp_dir()),
            "it is neither in the checkout nor in the temporary folder"
        );
        let (status, name) = (file.metadata()?, path.file_name().unwrap_or_default().to_string_lossy());
        ensure!(
            status.is_file() && status.len() <= MAX_ARTIFACT_BYTES,
            "an artifact is one file of at most {} MiB",
            MAX_ARTIFACT_BYTES >> 20
        );
        ensure!(
            is_safe_path(&name),
            "{} is not a name that every disk takes; rename the file",
            quoted(&name)
        );
        fs::create_dir_all(self.folder.join(ARTIFACTS))?;
        std::io::copy(&mut File::open(file)?, &mut File::create(self.folder.join(ARTIFACTS).join(&*name))?)?;
        Ok(format!("It is saved as {name}."))
    }

    fn tools(self: Arc<Self>) -> Tools {
        let [a, b, c, d] = [(); 4].map(|()| self.clone());
        Tools(vec![
            Tool::new(
                "ask",
                "Ask a person, and wait for the answer, which comes as your next message. It may take hours, and whatever you have running is stopped.",
                move |Ask { question, choices }| {
                    a.clone().ask(Question { text: question, choices, ..Question::default() })
                },
            ),
            Tool::new(
                "ask_for_host",
                "Ask a person to let you reach a host that the sandbox blocks. You wait as for `ask`.",
                move |input| b.clone().ask_for_host(input),
            ),
            Tool::new(
                "run_checks",
                "Run the job's checks in your checkout, and get the output of those that fail.",
                move |Nothing {}| c.clone().run_checks(),
            ),
            Tool::new(
                "save_artifact",
                "Keep a copy of a file, such as a screenshot or a report, for people to see.",
                move |input| d.clone().save(input),
            ),
        ])
    }
}

/// With no words it is an MCP server.
pub(crate) fn serve(folder: &str, words: &[&str]) -> Result<()> {
    let settings: ToolSettings = serde_json::from_slice(&fs::read(Path::new(folder).join(SETTINGS_FILE))?)?;
    let (tools, runtime) =
        (Arc::new(settings).tools(), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    let input = match words {
        [] => {
            let served = runtime.block_on(tools.serve_standard_streams());
            runtime.shutdown_background();
            return served;
        }
        ["ask", question, choices @ ..] => json!({"question": question, "choices": choices}),
        ["ask_for_host", host, reason @ ..] => json!({"host": host, "reason": reason.join(" ")}),
        ["save_artifact", path] => json!({"path": path}),
        _ => json!({}),
    };
    Ok(writeln!(std::io::stdout(), "{}", runtime.block_on(tools.call(words[0], input))?)?)
}
