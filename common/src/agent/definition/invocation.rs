//! Turns an agent and a task into a command.

use super::template::{fill, placeholders};
use super::{Agent, Endpoint};
use crate::agent::SessionId;
use crate::base::text::quoted;
use crate::base::wire::{self};
use crate::{Error, require};
use std::collections::BTreeMap;
use std::path::Path;

/// Linux takes no argument of more than 128 KiB.
const MAX_ARGUMENT: usize = 120 * 1024;

/// Flags, values and variables with which the known agents stop asking for permission altogether.
const BLANKET: &[&str] = &[
    "--allow-all",
    "--allow-all-paths",
    "--allow-all-tools",
    "--allow-dangerously-skip-permissions",
    "--auto",
    "--dangerously-bypass-approvals-and-sandbox",
    "--dangerously-skip-permissions",
    "--force",
    "--yes-always",
    "--yolo",
    "-y",
    "COPILOT_ALLOW_ALL",
    "bypassPermissions",
    "danger-full-access",
    "yolo",
];

#[derive(Debug, Clone, Copy, Default)]
pub struct Ask<'a> {
    pub prompt: &'a str,
    pub model: Option<&'a str>,
    pub endpoint: Option<&'a str>,
    /// The conversation to go on with.
    pub session: Option<&'a str>,
    pub is_confined: bool,
    /// As the agent will see it. It must exist. `None` leaves the agent with the one in its home.
    pub state_folder: Option<&'a Path>,
    /// The name of the variable that will hold a key.
    pub key: Option<&'a str>,
    /// The folder for `context_arguments`, as the agent will see it.
    pub context: Option<&'a str>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Invocation {
    pub command: Vec<String>,
    /// To be added to the job's.
    pub env: BTreeMap<String, String>,
    pub stdin: Option<String>,
}

impl Agent {
    pub fn invocation(&self, ask: &Ask) -> Result<Invocation, Error> {
        self.check_ask(ask)?;
        let has_api_key = ask.key.is_some_and(|name| self.key(name).is_none_or(|key| !key.is_subscription));
        let endpoint = ask.endpoint.or(self.default_endpoint.as_deref().filter(|_| has_api_key));
        let mut endpoint: Option<Endpoint> = endpoint.map(str::parse).transpose()?;
        if ask.is_confined {
            endpoint = endpoint.map(Endpoint::in_sandbox).transpose()?;
        }
        let versioned = endpoint.as_ref().map(Endpoint::with_version).unwrap_or_default();
        // An agent would take it for one of its own commands.
        let is_like_a_command =
            self.events != crate::agent::events::Format::Text && ask.prompt.trim_start().starts_with('/');
        let task = format!("{}{}", if is_like_a_command { "Task: " } else { "" }, ask.prompt);
        // With a space before it, no parser takes it for a flag.
        let prompt = format!("{}{task}", if task.starts_with('-') { " " } else { "" });
        let values = [
            ("model", ask.model.unwrap_or_default()),
            ("endpoint", endpoint.as_ref().map_or("", Endpoint::without_version)),
            ("endpoint_v1", &versioned),
            ("key", ask.key.unwrap_or_default()),
            ("session", ask.session.unwrap_or_default()),
            ("context", ask.context.unwrap_or_default()),
            ("prompt", &prompt),
        ];

        let arguments = [
            (true, self.arguments.as_slice()),
            (true, if ask.is_confined { &self.sandbox_arguments } else { self.check_host()? }),
            (ask.model.is_some(), &self.model_arguments),
            (endpoint.is_some(), &self.endpoint_arguments),
            (endpoint.is_some() && ask.key.is_some(), &self.key_arguments),
            (ask.session.is_some(), &self.resume_arguments),
            (ask.context.is_some(), &self.context_arguments),
            (true, &self.prompt_arguments),
        ];
        let arguments = arguments.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, list)| list);
        let mut command = vec![self.program.clone()];
        command.extend(arguments.map(|argument| fill(argument, &values)));

        let env = [
            (true, &self.env),
            (ask.is_confined, &self.sandbox_env),
            (endpoint.is_some(), &self.endpoint_env),
            (endpoint.is_some() && ask.key.is_none(), &self.keyless_env),
        ];
        let env = env.into_iter().filter(|(applies, _)| *applies).flat_map(|(_, table)| table);
        let mut env: BTreeMap<_, _> = env.map(|(name, value)| (name.clone(), fill(value, &values))).collect();
        if let (Some(variable), Some(folder)) = (&self.state_variable, ask.state_folder) {
            let folder = folder
                .to_str()
                .ok_or_else(|| Error::invalid(format!("{} is not UTF-8", folder.display())))?;
            env.insert(variable.clone(), folder.to_owned());
        }
        Ok(Invocation { command, env, stdin: self.reads_stdin().then_some(task) })
    }

    /// The arguments for a plain host, or why the agent may not run on one.
    pub fn check_host(&self) -> Result<&[String], Error> {
        let name = &self.name;
        let host_arguments = self.host_arguments.as_deref().ok_or_else(|| {
            Error::invalid(format!(
                "{name} has no allow-list mode that Muster knows of, so it does not run unconfined"
            ))
            .hint(format!(
                "run it in a sandbox, or set host_arguments under [agents.{name}] in the hub's muster.toml"
            ))
        })?;
        let arguments = [
            &self.arguments,
            host_arguments,
            &self.model_arguments,
            &self.endpoint_arguments,
            &self.key_arguments,
            &self.resume_arguments,
            &self.context_arguments,
            &self.prompt_arguments,
        ];
        let variables =
            [&self.env, &self.endpoint_env, &self.keyless_env].into_iter().flat_map(BTreeMap::keys);
        let is_boundary = |character: char| !character.is_ascii_alphanumeric() && !"-_./".contains(character);
        let mut words =
            arguments.into_iter().flatten().chain(variables).flat_map(|text| text.split(is_boundary));
        // `-f` is cursor's `--force`, and harmless to most others.
        let is_blanket =
            |word: &&str| BLANKET.contains(word) || (*word == "-f" && self.program.ends_with("cursor-agent"));
        match words.find(is_blanket) {
            Some(word) => Err(Error::invalid(format!("{name} would run with `{word}`, which skips its permission checks, and an unconfined step has no sandbox")).hint(format!("run it in a sandbox, or move that to sandbox_arguments or sandbox_env under [agents.{name}]"))),
            None => Ok(host_arguments),
        }
    }

    fn reads_stdin(&self) -> bool {
        self.prompt_arguments.iter().all(|argument| placeholders(argument).next().is_none())
    }

    fn check_ask(&self, ask: &Ask) -> Result<(), Error> {
        let name = &self.name;
        require!(!ask.prompt.trim().is_empty(), "the prompt is empty; say what {name} should do");
        require!(
            self.reads_stdin() || (ask.prompt.len() <= MAX_ARGUMENT && !ask.prompt.contains('\0')),
            "{name} takes its prompt as an argument, which holds at most {} KiB and no NUL; \
             put the rest in a file in the repository",
            MAX_ARGUMENT / 1024
        );
        for (is_asked, is_possible, what, key) in [
            (ask.model.is_some(), !self.model_arguments.is_empty(), "choose a model", "model_arguments"),
            (ask.session.is_some(), self.can_resume(), "resume a conversation", "resume_arguments"),
            (
                ask.endpoint.is_some(),
                !self.endpoint_arguments.is_empty() || !self.endpoint_env.is_empty(),
                "use another endpoint",
                "endpoint_arguments or endpoint_env",
            ),
        ] {
            require!(
                !is_asked || is_possible,
                "Muster does not know how to make {name} {what}; set {key} under [agents.{name}] in the hub's muster.toml"
            );
        }
        ask.model.map(model_name).transpose()?;
        ask.key.map(super::catalogue::check_variable).transpose()?;
        wire::parse_optional::<SessionId>(ask.session.map(str::to_owned)).map(drop)
    }
}

pub fn model_name(text: &str) -> Result<String, Error> {
    require!(
        text.len() <= 200
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:/@[]+".contains(&byte)),
        "{} is not a name of a model",
        quoted(text)
    );
    Ok(text.to_owned())
}
