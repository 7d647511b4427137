//! One step of a job, and where it runs.

use crate::base::text::shorten;
use crate::base::wire::{self};
use crate::fleet::posture::{Isolation, Posture};
use crate::{Error, require};
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};

crate::string_enum! {
    pub enum StepKind { Setup, Agent, Command, Check, Review }
}

impl StepKind {
    /// A job's steps are in this order.
    pub fn phase(self) -> u8 {
        match self {
            Self::Setup => 0,
            Self::Agent | Self::Command => 1,
            Self::Check => 2,
            Self::Review => 3,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub kind: StepKind,
    /// Empty for an agent step.
    pub command: Vec<String>,
    pub agent: Option<AgentTask>,
    /// Unconfined, whatever the job's isolation.
    pub on_host: bool,
    /// The folder that it starts in, from the top of the tree.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentTask {
    pub name: String,
    pub prompt: String,
    pub model: Option<String>,
    pub endpoint: Option<String>,
}

crate::string_enum! {
    pub enum Place { Container, HostSandbox, Unconfined }
}

impl Place {
    pub fn of(posture: Posture) -> Self {
        match posture {
            Posture::LinuxDockerLandlock => Self::Container,
            Posture::LinuxLandlock => Self::HostSandbox,
            Posture::LinuxHost | Posture::MacosHost => Self::Unconfined,
        }
    }

    /// Whether a step that ran here was at least as isolated as that.
    pub fn meets(self, isolation: Isolation) -> bool {
        match isolation {
            Isolation::Container => self == Self::Container,
            Isolation::Sandbox => self != Self::Unconfined,
            Isolation::Host | Isolation::Any => true,
        }
    }

    /// Words that follow "runs".
    pub fn label(self) -> &'static str {
        match self {
            Self::Container => "in a container",
            Self::HostSandbox => "in the host sandbox",
            Self::Unconfined => "on the host, unconfined",
        }
    }
}

/// Linux refuses a longer argument or variable.
pub(crate) const MAX_ARGUMENT_BYTES: usize = 128 * 1024;

impl Step {
    pub fn command(kind: StepKind, command: Vec<String>) -> Self {
        Self { kind, command, agent: None, on_host: false, workdir: None }
    }

    pub fn shell(kind: StepKind, line: String) -> Self {
        Self::command(kind, vec!["sh".to_owned(), "-c".to_owned(), line])
    }

    pub fn agent(task: AgentTask) -> Self {
        Self { kind: StepKind::Agent, command: Vec::new(), agent: Some(task), on_host: false, workdir: None }
    }

    pub fn review(name: String, model: Option<String>, endpoint: Option<String>) -> Self {
        let prompt = "Review the change.".to_owned();
        Self { kind: StepKind::Review, ..Self::agent(AgentTask { name, prompt, model, endpoint }) }
    }

    /// A line of a setup step or a check stops at its first failure. A pipe's failure counts too if `sh` or bash can.
    pub fn command_to_run(&self) -> Vec<String> {
        const STRICTLY: &str = r#"if (set -o pipefail) 2>/dev/null; then exec sh -e -o pipefail -c -- "$1"
elif command -v bash >/dev/null; then exec bash --posix -e -o pipefail -c -- "$1" sh
else exec sh -e -c -- "$1"; fi"#;
        match (self.kind, &self.command[..]) {
            (StepKind::Setup | StepKind::Check, [shell, flag, line]) if shell == "sh" && flag == "-c" => {
                ["sh", "-c", STRICTLY, "sh", line].map(str::to_owned).into()
            }
            _ => self.command.clone(),
        }
    }

    /// How it runs in a job that has this posture.
    pub fn posture(&self, of_job: Posture) -> Posture {
        if self.on_host { of_job.unconfined() } else { of_job }
    }

    /// Its agent's name, or its command as a person would type it. The text is the submitter's.
    pub fn name(&self) -> String {
        let name = match (&self.agent, &self.command[..]) {
            (Some(task), _) => task.name.clone(),
            (None, [shell, flag, line]) if shell == "sh" && flag == "-c" => line.clone(),
            (None, words) => shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default(),
        };
        shorten(&name, 200)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { kind, command, agent, .. } = self;
        self.workdir.as_deref().map(workdir).transpose()?;
        require!(
            agent.is_some() == matches!(kind, StepKind::Agent | StepKind::Review),
            "agent steps and reviews, and no others, name an agent"
        );
        if let Some(task) = agent {
            require!(command.is_empty(), "an agent step has no command");
            require!(!task.prompt.trim().is_empty(), "the prompt is empty; say what the agent should do");
            return Ok(());
        }
        require!(command.first().is_some_and(|program| !program.is_empty()), "the command is empty");
        require!(!command.iter().any(|word| word.contains('\0')), "the command holds a NUL byte");
        require!(
            command.iter().all(|word| word.len() < MAX_ARGUMENT_BYTES),
            "a word of the command is longer than 128 KiB, which no program can be started with; put it in a file in the repository"
        );
        Ok(())
    }
}

/// A folder to start in, in its plain spelling. `.` is the top.
pub fn workdir(text: &str) -> Result<String, Error> {
    let path = text.trim().trim_end_matches('/');
    let path = path.strip_prefix("./").unwrap_or(path);
    require!(
        path == "." || (crate::base::files::is_safe_path(path) && !path.starts_with('~')),
        "{} is not a folder of the tree; name it from the top, with `/`, as in `services/api`",
        crate::base::text::quoted(text)
    );
    Ok(path.to_owned())
}

impl From<Step> for proto::Step {
    fn from(Step { kind, command, agent, on_host, workdir }: Step) -> Self {
        let task =
            |AgentTask { name, prompt, model, endpoint }| proto::AgentTask { name, prompt, model, endpoint };
        Self { command, kind: kind.to_string(), agent: agent.map(task), on_host, workdir }
    }
}

impl TryFrom<proto::Step> for Step {
    type Error = Error;

    fn try_from(proto::Step { command, kind, agent, on_host, workdir }: proto::Step) -> Result<Self, Error> {
        let task =
            |proto::AgentTask { name, prompt, model, endpoint }| AgentTask { name, prompt, model, endpoint };
        let kind = if kind.is_empty() { StepKind::Command } else { wire::word(&kind, "kind of step")? };
        Ok(Self { kind, command, agent: agent.map(task), on_host, workdir })
    }
}
