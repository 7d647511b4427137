//! Where a job may connect to, and where it did.

mod address;
mod rule;

pub use address::{Destination, Host, is_public};
pub use rule::{Rule, Selector};

use crate::Error;
use crate::base::text::shorten;
use crate::base::wire::{self};
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};

/// Reasons for a denial that a rule would mend. An address follows the second.
pub const NO_RULE: &str = "no rule allows it";
pub const LEADS_TO: &str = "it leads to ";

/// Whether a name or an address, as it is written, means this machine.
pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
}

/// A sandbox has a loopback of its own. By this name it asks the proxy for the node's `127.0.0.1`, which a rule
/// must name all the same.
pub const NODE_LOOPBACK: &str = "node.muster.internal";
/// How many different contacts are recorded for one attempt. Hosts that were reached have as many again.
pub const MAX_CONTACTS: usize = 500;
/// How many different hosts one attempt may ask about. Further ones are denied at once.
pub const MAX_QUESTIONS: usize = 64;

crate::string_enum! {
    pub enum Verdict {
        Allowed,
        Denied,
        /// It was allowed, and could not be reached.
        Failed,
    }
}

/// Something that a job tried to reach.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Contact {
    pub verdict: Verdict,
    pub host: String,
    pub port: u16,
    /// These two are set where a request was denied, and not a connection.
    pub method: Option<String>,
    pub path: Option<String>,
    pub reason: Option<String>,
    pub count: u64,
}

impl From<Contact> for proto::Contact {
    fn from(Contact { verdict, host, port, method, path, reason, count }: Contact) -> Self {
        Self { verdict: verdict.to_string(), host, port: port.into(), method, path, reason, count }
    }
}

impl TryFrom<proto::Contact> for Contact {
    type Error = Error;
    fn try_from(contact: proto::Contact) -> Result<Self, Error> {
        let short = |text: String| shorten(&text, 600);
        Ok(Self {
            // A verdict of a newer version must not hide that the host may have been reached.
            verdict: contact.verdict.parse().unwrap_or(Verdict::Allowed),
            host: short(contact.host),
            port: wire::required(contact.port.try_into().ok(), "valid port")?,
            method: contact.method.map(short),
            path: contact.path.map(short),
            reason: contact.reason.map(short),
            count: contact.count,
        })
    }
}

/// A host that a job wants, for an admin to allow or decline.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    pub rule: Rule,
    /// Set if the rule is for a private address: the name that led there. It is the job's text.
    pub name: Option<String>,
    pub is_setup_only: bool,
}

impl From<Question> for proto::Question {
    fn from(Question { rule, name, is_setup_only }: Question) -> Self {
        Self { rule: rule.to_string(), name, setup_only: is_setup_only }
    }
}

impl TryFrom<proto::Question> for Question {
    type Error = Error;
    fn try_from(proto::Question { rule, name, setup_only }: proto::Question) -> Result<Self, Error> {
        let rule: Rule = rule.parse()?;
        crate::require!(rule.is_one_destination(), "a question is about one host and port");
        Ok(Self { rule, name: name.map(|name| shorten(&name, 300)), is_setup_only: setup_only })
    }
}
