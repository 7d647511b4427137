//! The built-in agents, with the operator's `[agents.NAME]` tables on top.

use super::template::placeholders;
use super::{Agent, Endpoint};
use crate::agent::conversation::is_name;
use crate::agent::dialogue::Protocol;
use crate::agent::events::Format;
use crate::base::text::{one_line, quoted};
use crate::base::wire::{check_word, unknown_word};
use crate::network::Rule;
use crate::{Error, require};
use figment::Figment;
use figment::providers::{Format as _, Toml};
use serde::Serialize;
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::sync::LazyLock;
use strum::VariantNames;

/// A test shows that the file is sound. It is read only by the commands that need it.
static BUILT_IN: LazyLock<BTreeMap<String, Agent>> = LazyLock::new(|| built_in().unwrap_or_default());

pub(super) fn built_in() -> Result<BTreeMap<String, Agent>, Error> {
    let file = Figment::from(Toml::string(include_str!("built_in.toml")));
    let tables: Value = file.extract_inner("agents").map_err(|error| Error::invalid(error.to_string()))?;
    read_all(&tables, |_| None)
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Agents {
    configured: BTreeMap<String, Agent>,
}

impl Agents {
    pub fn read(tables: &impl Serialize) -> Result<Self, Error> {
        let tables = serde_json::to_value(tables).unwrap_or_default();
        Ok(Self { configured: read_all(&tables, |name| BUILT_IN.get(name))? })
    }

    pub fn all(&self) -> impl Iterator<Item = &Agent> {
        let untouched = BUILT_IN.values().filter(|agent| !self.configured.contains_key(&agent.name));
        untouched.chain(self.configured.values())
    }

    pub fn get(&self, name: &str) -> Result<Agent, Error> {
        self.all().find(|agent| agent.name == name).cloned().ok_or_else(|| {
            unknown_word(name, &self.all().map(|agent| agent.name.as_str()).collect::<Vec<_>>(), "agent")
                .in_field("agent")
                .of_value(name)
        })
    }

    /// Whether a secret of this name is a person's login. Changing a built-in agent does not make it less so.
    pub fn is_subscription_key(&self, name: &str) -> bool {
        self.subscription_keys().any(|key| key == name)
    }

    /// Where any agent sends a key of this name. It is empty for a secret that is not an agent's key.
    pub fn maker_hosts(&self, name: &str) -> Vec<Rule> {
        let hosts = self.all().flat_map(|agent| agent.key(name).map_or(&[][..], |key| agent.hosts_of(key)));
        hosts.cloned().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    pub fn subscription_keys(&self) -> impl Iterator<Item = &str> {
        let keys = BUILT_IN.values().chain(self.configured.values()).flat_map(|agent| &agent.keys);
        keys.filter(|key| key.is_subscription).map(|key| key.name.as_str())
    }
}

fn read_all(
    tables: &Value,
    base: fn(&str) -> Option<&'static Agent>,
) -> Result<BTreeMap<String, Agent>, Error> {
    let tables =
        tables.as_object().ok_or_else(|| Error::invalid("give a table for each, as in [agents.mine]"))?;
    let agents = tables.iter().map(|(name, table)| {
        let agent = read(name, table, base(name)).map_err(at(&quoted(name)))?;
        Ok((name.clone(), agent))
    });
    agents.collect()
}

fn at(place: &str) -> impl Fn(Error) -> Error {
    move |fault| fault.about(place)
}

fn read(name: &str, table: &Value, base: Option<&Agent>) -> Result<Agent, Error> {
    require!(
        name.len() <= 40
            && name.starts_with(|first: char| first.is_ascii_lowercase())
            && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_')),
        "an agent's name has up to 40 small letters, digits, `-` and `_`, and starts with a letter"
    );
    let table = table.as_object().ok_or_else(|| Error::invalid("give a table, as in [agents.mine]"))?;
    let blank = json!(Agent::default());
    let known = blank.as_object().into_iter().flat_map(Map::keys).map(String::as_str);
    let known: Vec<&str> = known.filter(|key| *key != "name").collect();

    let mut merged = base.map_or_else(|| blank.clone(), |base| json!(base));
    for (key, value) in table {
        check_word(key, &known, "key of an agent")?;
        match (&mut merged[key], read_value(key, value).map_err(at(key))?) {
            (Value::Object(variables), Value::Object(more)) => variables.extend(more),
            (old, new) => *old = new,
        }
    }
    let mut agent = Agent { name: name.to_owned(), ..from_json(merged)? };
    if agent.protocol == Some(Protocol::Acp) {
        agent.events = Format::Acp;
        (agent.prompt_arguments, agent.resume_arguments, agent.context_arguments) = Default::default();
    }
    check(&agent)?;
    Ok(agent)
}

fn from_json(table: Value) -> Result<Agent, Error> {
    serde_json::from_value(table).map_err(|error| {
        Error::invalid(
            one_line(&error.to_string()).replace("a sequence", "a list").replace("a map", "a table"),
        )
    })
}

/// Checks one value by itself, so that a mistake can be given its key.
fn read_value(key: &str, value: &Value) -> Result<Value, Error> {
    let mut value = value.clone();
    match (key, &mut value) {
        ("events", Value::String(format)) => check_word(format, Format::VARIANTS, "format of events")?,
        ("protocol", Value::String(word)) if word == "none" => value = Value::Null,
        ("protocol", Value::String(word)) => {
            check_word(word, &[Protocol::VARIANTS, &["none"]].concat(), "protocol")?
        }
        ("keys", Value::Array(keys)) => {
            for key in keys {
                if key.is_string() {
                    *key = json!({ "name": key });
                }
                for field in key.as_object().into_iter().flat_map(Map::keys) {
                    check_word(field, &["name", "subscription", "hosts"], "part of a key")?;
                }
            }
        }
        _ => {}
    }
    from_json(json!({ key: value })).map(|_| value)
}

fn check(agent: &Agent) -> Result<(), Error> {
    require!(!agent.program.is_empty(), "`program` is missing; name the program to start");
    const ENDPOINT: &[&str] = &["endpoint", "endpoint_v1"];
    const CONVERSATION: &[&str] = &["session", "session_start", "path_slug", "path_sha256"];
    let texts: [(&str, Vec<&String>, &[&str]); 14] = [
        ("context_arguments", agent.context_arguments.iter().collect(), &["context"]),
        ("arguments", agent.arguments.iter().collect(), &[]),
        ("sandbox_arguments", agent.sandbox_arguments.iter().collect(), &[]),
        ("host_arguments", agent.host_arguments.iter().flatten().collect(), &[]),
        ("model_arguments", agent.model_arguments.iter().collect(), &["model"]),
        ("endpoint_arguments", agent.endpoint_arguments.iter().collect(), ENDPOINT),
        ("key_arguments", agent.key_arguments.iter().collect(), &["key"]),
        ("resume_arguments", agent.resume_arguments.iter().collect(), &["session"]),
        ("prompt_arguments", agent.prompt_arguments.iter().collect(), &["prompt"]),
        ("env", agent.env.values().collect(), &[]),
        ("sandbox_env", agent.sandbox_env.values().collect(), &[]),
        ("endpoint_env", agent.endpoint_env.values().collect(), ENDPOINT),
        ("keyless_env", agent.keyless_env.values().collect(), &[]),
        ("conversation", agent.conversation.iter().collect(), CONVERSATION),
    ];
    for (key, texts, allowed) in texts {
        for name in texts.into_iter().flat_map(|text| placeholders(text)) {
            require!(
                !allowed.is_empty(),
                "{key}: `{{{name}}}` is not filled in here; it belongs in a key of its own, such as prompt_arguments"
            );
            check_word(name, allowed, "placeholder here").map_err(at(key))?;
        }
    }
    require!(
        agent.model_arguments.is_empty() || agent.model_arguments.iter().any(|text| text.contains("{model}")),
        "model_arguments: put `{{model}}` where the model's name goes"
    );

    let tables = [&agent.env, &agent.sandbox_env, &agent.endpoint_env, &agent.keyless_env];
    let variables = tables.into_iter().flat_map(BTreeMap::keys).chain(&agent.state_variable);
    variables.chain(agent.keys.iter().map(|key| &key.name)).try_for_each(|name| check_variable(name))?;
    for rule in agent.keys.iter().flat_map(|key| agent.hosts_of(key)) {
        Rule::parse_host(&rule.to_string()).map_err(at("hosts"))?;
    }
    agent
        .default_endpoint
        .as_deref()
        .map(str::parse::<Endpoint>)
        .transpose()
        .map_err(at("default_endpoint"))?;

    let is_beneath = |path: &str| path.split('/').all(is_name);
    require!(
        agent.state_folder.as_deref().is_none_or(|folder| folder.is_empty() || is_beneath(folder)),
        "state_folder: give a path beneath the home, as in `.mine`"
    );
    require!(
        agent.conversation.is_empty() || agent.state_folder.is_some(),
        "conversation: these paths lie in the state folder; set state_folder too"
    );
    require!(
        agent.state_files.keys().chain(agent.kept_settings.keys()).all(|path| is_beneath(path)),
        "state_files and kept_settings: give each a path in the state folder"
    );
    for pattern in &agent.conversation {
        require!(
            is_beneath(pattern) && placeholders(pattern).any(|name| name.starts_with("session")),
            "conversation: {} must lie in the state folder and hold `{{session}}`, so that no login or other \
             conversation leaves the node",
            quoted(pattern)
        );
    }
    Ok(())
}

pub(super) fn check_variable(name: &str) -> Result<(), Error> {
    require!(
        name.starts_with(|first: char| !first.is_ascii_digit())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'),
        "{} is not a name of a variable; use letters, digits and `_`",
        quoted(name)
    );
    Ok(())
}
