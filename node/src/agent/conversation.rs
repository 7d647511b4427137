//! Carries an agent's conversation between its state folder and one file, which the hub keeps for a follow-up.

use crate::base::file_worker::{self, Reach};
use crate::base::mask::Patterns;
use crate::base::sandbox_dir::SandboxDir;
use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use muster_common::agent::usage::Tokens;
use muster_common::agent::{Agent, Conversation, SessionId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, BufWriter, Write};
use std::path::PathBuf;

const FORMAT: u32 = 1;

/// What it takes to resume a conversation whose files are in place.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Thread {
    pub session: SessionId,
    /// Some agents report only the whole conversation's.
    pub tokens: Tokens,
}

/// This is a stored format: add fields, with defaults.
#[derive(Serialize, Deserialize)]
struct ConversationArchive {
    format: u32,
    thread: Thread,
    /// In base64.
    files: BTreeMap<String, String>,
}

/// Where one agent keeps its state for one job.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StateFolder {
    agent: Agent,
    on_host: PathBuf,
    /// `None` for an unconfined agent that has its user's own folder.
    pub in_sandbox: Option<PathBuf>,
    working_path: PathBuf,
}

#[derive(Serialize, Deserialize)]
enum Task {
    Create,
    Unpack(PathBuf),
    Pack { thread: Thread, masks: Patterns, to: PathBuf, is_live: bool },
}

impl SandboxDir {
    /// These lie where a file worker reaches them, and the job does not.
    pub(crate) fn inherited_conversation(&self) -> PathBuf {
        self.git_folder().join("inherited-conversation.json")
    }

    pub(crate) fn packed_conversation(&self, is_live: bool) -> PathBuf {
        self.git_folder().join(if is_live { "live-conversation.json" } else { "conversation.json" })
    }
}

impl StateFolder {
    /// `None` if Muster knows of none. `env` is the job's.
    pub(crate) fn of(
        agent: &Agent,
        sandbox: &SandboxDir,
        env: &BTreeMap<String, String>,
        has_endpoint: bool,
    ) -> Option<Self> {
        let (on_host, in_sandbox) = if sandbox.posture.is_confined() {
            let (home, seen) = sandbox.home();
            let place = |home: PathBuf| {
                agent
                    .default_state_folder(&home)
                    .or(agent.state_variable.as_ref().map(|_| home.join(format!(".{}", agent.name))))
            };
            (place(home)?, place(seen))
        } else {
            let variable = |name: &str| {
                env.get(name).map(PathBuf::from).or_else(|| std::env::var_os(name).map(PathBuf::from))
            };
            let moved =
                agent.state_variable.as_deref().and_then(variable).filter(|folder| folder.is_absolute());
            (
                moved
                    .or_else(|| agent.default_state_folder(&variable("HOME").or_else(std::env::home_dir)?))?,
                None,
            )
        };
        let folder = Self { agent: agent.clone(), on_host, in_sandbox, working_path: sandbox.view().tree };
        let has_own_login = !sandbox.posture.is_confined() && agent.state_variable.is_some();
        Some(if has_endpoint && has_own_login { folder.without_login(sandbox) } else { folder })
    }

    /// An agent files a conversation under the folder that it started in.
    pub(crate) fn started_in(mut self, workdir: Option<&str>) -> Self {
        self.working_path.extend(workdir.filter(|folder| *folder != "."));
        self
    }

    /// A folder in the place of the user's own, whose login the agent would send to the endpoint.
    fn without_login(mut self, sandbox: &SandboxDir) -> Self {
        for (file, keys) in &self.agent.kept_settings {
            let text = File::open(self.on_host.join(file))
                .ok()
                .and_then(|own| muster_common::base::user_text::read(file, own).ok());
            let mut settings: serde_json::Map<_, _> =
                text.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
            settings.retain(|key, _| keys.contains(key));
            self.agent.state_files.insert(file.clone(), Value::from(settings).to_string());
        }
        let folder = sandbox.job_folder().join(format!("state-of-{}", self.agent.name));
        Self { on_host: folder.clone(), in_sandbox: Some(folder), ..self }
    }

    pub(crate) async fn create(&self, sandbox: &SandboxDir) -> Result<()> {
        match self.in_sandbox {
            Some(_) => self.run(sandbox, Task::Create).await.context("cannot make the agent's state folder"),
            None => Ok(()),
        }
    }

    /// Puts the inherited conversation in place.
    pub(crate) async fn unpack(&self, sandbox: &SandboxDir) -> Result<Thread> {
        let task = Task::Unpack(sandbox.inherited_conversation());
        self.run(sandbox, task).await.context("cannot hand the agent its conversation")
    }

    /// An agent records what its tools printed, so secrets are masked here as they are in the log. `is_live` says
    /// that it may be writing.
    pub(crate) async fn pack(
        &self,
        sandbox: &SandboxDir,
        thread: Thread,
        masks: Patterns,
        is_live: bool,
    ) -> Result<()> {
        self.run(sandbox, Task::Pack { thread, masks, to: sandbox.packed_conversation(is_live), is_live })
            .await
    }

    async fn run<T: serde::de::DeserializeOwned>(&self, sandbox: &SandboxDir, task: Task) -> Result<T> {
        let is_confined = sandbox.posture.is_confined();
        if !is_confined {
            muster_common::base::files::create_private_folder(&self.on_host)?;
        }
        let home = if is_confined { sandbox.home().0 } else { self.on_host.clone() };
        let reach = Reach {
            user: sandbox.user,
            is_confined,
            read: Vec::new(),
            write: vec![home, sandbox.git_folder()],
        };
        file_worker::run("conversation", reach, &(self, task)).await
    }
}

pub(crate) fn serve() -> Result<()> {
    file_worker::serve(|(StateFolder { agent, on_host, working_path, .. }, task)| match task {
        Task::Create => {
            fs::create_dir_all(&on_host)?;
            for (file, text) in agent
                .state_files
                .iter()
                .map(|(path, text)| (on_host.join(path), text))
                .filter(|(file, _)| !file.exists())
            {
                file.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::write(file, text)?;
            }
            Ok(Value::Null)
        }
        Task::Unpack(file) => {
            let ConversationArchive { format, thread, files } =
                serde_json::from_reader(BufReader::new(File::open(file)?))?;
            ensure!(format <= FORMAT, "a newer Muster stored it; upgrade this node");
            let files = files.into_iter().map(|(path, text)| Ok((path, BASE64_STANDARD.decode(text)?)));
            let conversation = Conversation { files: files.collect::<Result<_>>()? };
            agent.write_conversation(&conversation, &on_host, &thread.session, &working_path)?;
            Ok(to_value(thread)?)
        }
        Task::Pack { thread, masks, to, is_live } => {
            let mut found = agent.read_conversation(&on_host, &thread.session, &working_path)?.files;
            ensure!(!found.is_empty(), "the agent left no record of it");
            for (_, bytes) in found.iter_mut().filter(|(path, _)| is_live && path.ends_with(".jsonl")) {
                // Half a record cannot be resumed, and half a secret would not be masked.
                bytes.truncate(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1));
            }
            let files = found
                .into_iter()
                .map(|(path, bytes)| (masks.mask_text(&path), BASE64_STANDARD.encode(masks.mask(&bytes))));
            let mut file = BufWriter::new(File::create(to)?);
            serde_json::to_writer(
                &mut file,
                &ConversationArchive { format: FORMAT, thread, files: files.collect() },
            )?;
            Ok(file.flush().map(|()| Value::Null)?)
        }
    })
}
