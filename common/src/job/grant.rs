//! The rules and secrets that one job gets. The hub settles them at submit.

use crate::agent::Agent;
use crate::agent::context::ContextItem;
use crate::agent::events::Format;
use crate::base::ids::{Name, SecretName};
use crate::base::wire::{self};
use crate::job::spec::SourceManifest;
use crate::network::Rule;
use crate::{Error, require};
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};

pub const MAX_SECRET: usize = 64 * 1024;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub rules: Vec<Rule>,
    /// Setup steps have these whole. Agents and checks may only download from their hosts.
    pub setup_rules: Vec<Rule>,
    pub secrets: Vec<GrantedSecret>,
    /// For the job's log: what it did not get, such as one of its repository's defaults.
    pub warnings: Vec<String>,
    /// One for each agent step, and then one for the review.
    pub agents: Vec<GrantedAgent>,
    /// For a job that holds connections: outside these rules it has nothing to ask.
    pub ceiling: Option<Vec<Rule>>,
    /// One for each of the source's companions.
    #[serde(default)]
    pub companions: Vec<SourceManifest>,
    /// The instructions, skills and MCP servers of its agents.
    #[serde(default)]
    pub context: Vec<ContextItem>,
}

impl Grant {
    /// Those that let its agents reach their remote MCP servers.
    pub fn server_rules(&self) -> impl Iterator<Item = Rule> {
        self.context.iter().filter_map(|item| crate::agent::context::rule_for(item.remote()?.0).ok())
    }
}

/// What one agent step gets beyond what every step does.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GrantedAgent {
    /// An index into the spec's steps.
    pub step: usize,
    pub definition: Agent,
    /// One of the grant's secrets. An unconfined step does not get one that is `agent_only`.
    pub key: Option<SecretName>,
    /// In a sandbox the key is bound to these hosts, if it was stored with none.
    pub key_hosts: Vec<Rule>,
    /// Its model servers. Tokens are counted on the way to them.
    pub rules: Vec<Rule>,
}

impl GrantedAgent {
    /// Whether its tokens are counted request by request, as a limit on them needs.
    pub fn is_counted_live(&self, is_confined: bool, endpoint: Option<&str>) -> bool {
        self.is_counted_at_proxy(is_confined, endpoint) || self.definition.events.reports_usage_live()
    }

    /// The proxy reads only what it carries a key for or what has no TLS, and knows no API but those of Anthropic,
    /// OpenAI and Gemini.
    pub fn is_counted_at_proxy(&self, is_confined: bool, endpoint: Option<&str>) -> bool {
        let is_read = self.key.is_some() || endpoint.is_some_and(|url| url.starts_with("http://"));
        is_confined && is_read && !matches!(self.definition.events, Format::Copilot | Format::Cursor)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GrantedSecret {
    pub name: SecretName,
    pub on_node: bool,
    pub setup_only: bool,
    /// Only for the confined agent steps whose key it is.
    pub agent_only: bool,
    /// Of an agent's key: the hosts that it is bound to, unless it was stored with hosts of its own.
    #[serde(default)]
    pub maker_hosts: Vec<Rule>,
}

/// Has no `Debug`, so that it cannot end up in a log.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret {
    pub name: SecretName,
    pub value: String,
    /// If there are any, only these get the value, and the job gets a placeholder.
    pub hosts: Vec<Rule>,
}

/// All that the hub learns of a secret on a node.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeSecret {
    pub owner: Name,
    pub name: SecretName,
}

impl Secret {
    pub fn new(name: SecretName, value: String, hosts: &[String]) -> Result<Self, Error> {
        require!(value.len() <= MAX_SECRET, "a secret holds at most 64 KiB");
        require!(!value.contains('\0'), "a secret cannot hold a NUL byte; encode it, with base64 for one");
        require!(hosts.len() <= 64, "a secret has at most 64 hosts");
        require!(
            hosts.is_empty() || !(value.is_empty() || value.contains(char::is_control)),
            [hosts],
            "a secret with {hosts} goes into a header, so it must be one line, and not empty"
        );
        Ok(Self {
            name,
            value,
            hosts: hosts.iter().map(|host| Rule::parse_host(host)).collect::<Result<_, _>>()?,
        })
    }
}

/// Why the hub does not take such a secret.
/// A secret as people save it: among blank lines, in quotes, or as a line of a `.env` file.
pub fn clean_value(name: &str, text: &str) -> Result<String, Error> {
    let is_blank =
        |character: char| character.is_whitespace() || ['\u{200b}', '\u{feff}'].contains(&character);
    let text = text.replace("\r\n", "\n");
    let whole = text.trim_matches(is_blank);
    if whole.contains('\n') {
        return Ok(text.trim_start_matches('\n').trim_end_matches(is_blank).to_owned());
    }
    let line = whole.strip_prefix("export ").unwrap_or(whole);
    let value = match line
        .split_once('=')
        .map(|(left, value)| (left.trim_matches(is_blank), value.trim_matches(is_blank)))
    {
        Some((left, value)) if left.eq_ignore_ascii_case(name) => value,
        Some((left, value)) => {
            let is_name = left.len() > 2
                && left.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_')
                && crate::base::sensitive::is_credential_name(left);
            require!(
                !is_name || value.trim_matches('=').is_empty(),
                "the value starts with `{left}=`, which is not {name}; give the value alone, or add --raw"
            );
            whole
        }
        None => whole,
    };
    let unquoted = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')]
        .into_iter()
        .find_map(|(open, close)| value.strip_prefix(open)?.strip_suffix(close));
    Ok(unquoted.unwrap_or(value).trim_matches(is_blank).to_owned())
}

/// No maker's key has anything else, so it would only be turned down at night.
pub fn check_agent_key(name: &SecretName, value: &str) -> Result<(), Error> {
    let odd = value.chars().find(|character| !character.is_ascii_graphic() || "\"'".contains(*character));
    odd.map_or(Ok(()), |odd| {
        Err(Error::invalid(format!(
            "{name} is an agent's key, and this value holds U+{:04X}, which no key does",
            odd as u32
        ))
        .hint("give the key alone, on one line")
        .in_field("value"))
    })
}

pub fn subscription_refusal(name: &SecretName) -> Error {
    Error::invalid(format!("{name} is a person's login to a subscription, which must not reach the hub"))
        .hint(crate::Wording::command("store it on their node", "secret set", format!("{name} --on-node")))
        .in_field("name")
}

impl From<Grant> for proto::Grant {
    fn from(grant: Grant) -> Self {
        let secret =
            |GrantedSecret { name, on_node, setup_only, agent_only, maker_hosts }| proto::GrantedSecret {
                maker_hosts: wire::strings(maker_hosts),
                name: name.into(),
                on_node,
                setup_only,
                agent_only,
            };
        let agent = |agent: GrantedAgent| proto::GrantedAgent {
            step: agent.step as u32,
            definition: serde_json::json!(agent.definition).to_string(),
            key: agent.key.map(String::from),
            key_hosts: wire::strings(agent.key_hosts),
            rules: wire::strings(agent.rules),
        };
        Self {
            rules: wire::strings(grant.rules),
            setup_rules: wire::strings(grant.setup_rules),
            ceiling: grant.ceiling.map(|rules| proto::Words { words: wire::strings(rules) }),
            secrets: grant.secrets.into_iter().map(secret).collect(),
            agents: grant.agents.into_iter().map(agent).collect(),
            companions: grant.companions.into_iter().map(Into::into).collect(),
            context: grant.context.into_iter().map(Into::into).collect(),
            warnings: grant.warnings,
        }
    }
}

impl TryFrom<proto::Grant> for Grant {
    type Error = Error;
    fn try_from(grant: proto::Grant) -> Result<Self, Error> {
        let secret = |proto::GrantedSecret { name, on_node, setup_only, agent_only, maker_hosts }| {
            let maker_hosts = wire::parse_all(&maker_hosts)?;
            Ok(GrantedSecret { name: name.try_into()?, on_node, setup_only, agent_only, maker_hosts })
        };
        let agent = |agent: proto::GrantedAgent| {
            Ok(GrantedAgent {
                step: agent.step as usize,
                definition: wire::json(&agent.definition, "agent")?,
                key: wire::parse_optional(agent.key)?,
                key_hosts: wire::parse_all(&agent.key_hosts)?,
                rules: wire::parse_all(&agent.rules)?,
            })
        };
        Ok(Self {
            rules: wire::parse_all(&grant.rules)?,
            setup_rules: wire::parse_all(&grant.setup_rules)?,
            ceiling: grant.ceiling.map(|rules| wire::parse_all(&rules.words)).transpose()?,
            secrets: grant.secrets.into_iter().map(secret).collect::<Result<_, Error>>()?,
            agents: grant.agents.into_iter().map(agent).collect::<Result<_, Error>>()?,
            companions: wire::convert_all(grant.companions)?,
            context: wire::convert_all(grant.context)?,
            warnings: grant.warnings,
        })
    }
}

impl From<NodeSecret> for proto::NodeSecret {
    fn from(NodeSecret { owner, name }: NodeSecret) -> Self {
        Self { owner: owner.into(), name: name.into() }
    }
}

impl TryFrom<proto::NodeSecret> for NodeSecret {
    type Error = Error;
    fn try_from(secret: proto::NodeSecret) -> Result<Self, Error> {
        Ok(Self { owner: secret.owner.try_into()?, name: secret.name.try_into()? })
    }
}
