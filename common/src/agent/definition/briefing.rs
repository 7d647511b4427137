//! Starts an agent with its brief, its skills and its MCP servers, each in the form that the agent takes.

use super::{Agent, Ask, Invocation};
use crate::Error;
use crate::agent::context::Server;
use crate::agent::dialogue::{Opening, Protocol};
use crate::base::wire::strings;
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;

/// These are in the context folder.
pub const BRIEF_FILE: &str = "brief.md";
pub const SERVERS_FILE: &str = "mcp.json";
pub const SKILLS_FOLDER: &str = "skills";
pub const TOOL_FILE: &str = "tool";

/// Muster's own limits end a call, and a project's checks may take hours.
const CALL_SECONDS: u64 = 24 * 3600;

/// Paths are as the agent sees them.
#[derive(Clone, Default)]
pub struct Briefing {
    pub folder: String,
    pub working_folder: String,
    /// The brief, and the admins' instructions.
    pub instructions: String,
    pub skills: Vec<String>,
    pub servers: Vec<(String, Server)>,
    pub images: Vec<String>,
    /// The step's variables, which some agents do not pass on to a server.
    pub env: BTreeMap<String, String>,
}

impl Briefing {
    /// The content of [`SERVERS_FILE`].
    pub fn servers_json(&self) -> String {
        let entry = |(name, server): &(String, Server)| {
            let mut entry = match server {
                Server::Command(words) => json!({"type": "stdio", "command": words[0], "args": words[1..]}),
                Server::Remote { url, secret } => {
                    let headers = secret
                        .iter()
                        .map(|name| ("Authorization".to_owned(), format!("Bearer ${{{name}}}").into()));
                    json!({"type": "http", "url": url, "headers": Map::from_iter(headers)})
                }
            };
            entry["timeout"] = (CALL_SECONDS * 1000).into();
            entry["alwaysLoad"] = (name == crate::agent::context::OWN_SERVER).into();
            (name.clone(), entry)
        };
        json!({"mcpServers": Map::from_iter(self.servers.iter().map(entry))}).to_string()
    }

    /// For an agent that does not find skills by itself.
    fn with_skills(&self) -> String {
        let paths =
            self.skills.iter().map(|name| format!("\n- {}/{SKILLS_FOLDER}/{name}/SKILL.md", self.folder));
        let heading =
            if self.skills.is_empty() { "" } else { "\n\nRead a skill if its name fits your task:" };
        format!("{}{heading}{}", self.instructions, String::from_iter(paths))
    }

    fn for_claude(&self, mut command: Vec<String>) -> Option<Vec<String>> {
        command.iter().find(|word| word.ends_with("stream-json"))?;
        let folder = &self.folder;
        command.extend(strings(["--input-format=stream-json", "--replay-user-messages"]));
        command.extend(
            (!has_own_instructions(&command))
                .then(|| format!("--append-system-prompt-file={folder}/{BRIEF_FILE}")),
        );
        command.extend([
            format!("--mcp-config={folder}/{SERVERS_FILE}"),
            format!("--allowedTools=Read(/{folder}/**)"),
        ]);
        command.extend((!self.skills.is_empty()).then(|| format!("--plugin-dir={folder}")));
        command.extend(self.servers.iter().map(|(name, _)| format!("--allowedTools=mcp__{name}")));
        Some(command)
    }

    /// The app server takes only `-c`. `None` if `exec` has a flag for which no setting is known.
    fn for_codex(&self, command: &[String]) -> Option<Vec<String>> {
        // Otherwise a message cuts an answer short, and its tokens are never reported.
        let mut settings = strings([r#"approval_policy="never""#, "features.instant_interrupt=false"]);
        let mut words = command.get(1..)?.iter().map(String::as_str);
        words.next().filter(|word| *word == "exec")?;
        while let Some(word) = words.next() {
            let (flag, attached) =
                word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
            let mut value = || attached.or_else(|| words.next());
            match flag {
                "--json" | "--skip-git-repo-check" | "-" => {}
                "resume" => drop(value()?),
                "-c" | "--config" => settings.push(value()?.to_owned()),
                "-m" | "--model" => settings.push(format!("model={}", json!(value()?))),
                "-s" | "--sandbox" => settings.push(format!("sandbox_mode={}", json!(value()?))),
                "--dangerously-bypass-approvals-and-sandbox" => {
                    settings.push(r#"sandbox_mode="danger-full-access""#.to_owned())
                }
                _ => return None,
            }
        }
        for (name, server) in &self.servers {
            let mut keys = vec![
                ("tool_timeout_sec", json!(CALL_SECONDS)),
                ("default_tools_approval_mode", json!("approve")),
            ];
            match server {
                Server::Command(words) => {
                    let variables = Vec::from_iter(self.env.keys());
                    keys.extend([
                        ("command", json!(words[0])),
                        ("args", json!(words[1..])),
                        ("env_vars", json!(variables)),
                    ]);
                }
                Server::Remote { url, secret } => {
                    keys.push(("url", json!(url)));
                    keys.extend(secret.iter().map(|name| ("bearer_token_env_var", json!(name))));
                }
            }
            settings.extend(keys.into_iter().map(|(key, value)| format!("mcp_servers.{name}.{key}={value}")));
        }
        let settings = settings.into_iter().flat_map(|setting| ["-c".to_owned(), setting]);
        Some([command[0].clone(), "app-server".to_owned()].into_iter().chain(settings).collect())
    }

    fn servers_for_acp(&self) -> Value {
        let pair = |name: &str, value: &str| json!({"name": name, "value": value});
        let entry = |(name, server): &(String, Server)| match server {
            Server::Command(words) => {
                let env = Vec::from_iter(self.env.iter().map(|(name, value)| pair(name, value)));
                json!({"name": name, "command": words[0], "args": words[1..], "env": env})
            }
            Server::Remote { url, secret } => {
                let token = secret.as_ref().and_then(|secret| self.env.get(secret.as_str()));
                let headers =
                    Vec::from_iter(token.map(|token| pair("Authorization", &format!("Bearer {token}"))));
                json!({"type": "http", "name": name, "url": url, "headers": headers})
            }
        };
        self.servers.iter().map(entry).collect()
    }
}

/// claude takes only one text to append to its instructions.
fn has_own_instructions(command: &[String]) -> bool {
    command.iter().any(|word| word.starts_with("--append-system-prompt"))
}

impl Agent {
    /// With an opening, the prompt is in that, and standard input is for the dialogue.
    pub fn briefed(&self, ask: &Ask, briefing: &Briefing) -> Result<(Invocation, Option<Opening>), Error> {
        let ask = &Ask { context: Some(&briefing.folder), ..*ask };
        let mut plain = self.invocation(ask)?;
        let before_prompt = |prompt: &str| match ask.session {
            Some(_) => prompt.to_owned(),
            None => format!("{}\n\nYour task:\n\n{prompt}", briefing.with_skills()),
        };
        let spoken = self.protocol.zip(plain.stdin.clone()).and_then(|(protocol, prompt)| {
            Some(match protocol {
                Protocol::Claude => {
                    let prompt =
                        if has_own_instructions(&plain.command) { before_prompt(&prompt) } else { prompt };
                    (protocol, briefing.for_claude(plain.command.clone())?, prompt)
                }
                Protocol::Codex => (protocol, briefing.for_codex(&plain.command)?, prompt),
                Protocol::Acp => (protocol, plain.command.clone(), before_prompt(&prompt)),
            })
        });
        let Some((protocol, command, prompt)) = spoken else {
            if self.brief_in_prompt {
                plain = self.invocation(&Ask { prompt: &before_prompt(ask.prompt), ..*ask })?;
            }
            return Ok((plain, None));
        };
        let opening = Opening {
            protocol,
            prompt,
            images: briefing.images.clone(),
            session: ask.session.map(str::to_owned),
            model: ask.model.map(str::to_owned),
            working_folder: briefing.working_folder.clone(),
            is_confined: ask.is_confined,
            instructions: briefing.instructions.clone(),
            skills: (!briefing.skills.is_empty()).then(|| format!("{}/{SKILLS_FOLDER}", briefing.folder)),
            servers: if protocol == Protocol::Acp { briefing.servers_for_acp() } else { Value::Null },
        };
        Ok((Invocation { command, stdin: Some(String::new()), ..plain }, Some(opening)))
    }
}
