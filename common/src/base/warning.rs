//! What a person should know about a job before acting on its state.

use crate::base::text::shorten;
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};

/// The most warnings that are read from one message. The rest are dropped, which costs no job its result.
pub const MAX_WARNINGS: usize = 50;
const MAX_MESSAGE_CHARACTERS: usize = 1000;
const MAX_KIND_CHARACTERS: usize = 50;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum WarningKind {
    ChangedNothing,
    HostDenied,
    ToolDenied,
    SubagentCutOff,
    WorkLeftBehind,
    ConflictOpen,
    ChecksEdited,
    ServiceDied,
    SetupFailed,
    ArtifactLeftOut,
    TestsSkipped,
    TestsFailed,
    QuestionUnanswered,
    ReviewOpen,
    /// A kind from a newer release, which is passed on as it came.
    #[serde(untagged)]
    #[strum(default)]
    Other(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub kind: WarningKind,
    /// A clause that reads well after "warning: ". It may hold a job's own text, so escape it to show it.
    pub message: String,
}

impl Warning {
    pub fn new(kind: WarningKind, message: impl AsRef<str>) -> Self {
        Self { kind, message: shorten(message.as_ref(), MAX_MESSAGE_CHARACTERS) }
    }

    pub fn from_wire(warnings: Vec<proto::Warning>) -> Vec<Self> {
        let read = |proto::Warning { kind, message }| {
            Some(Self::new(shorten(&kind, MAX_KIND_CHARACTERS).parse().ok()?, message))
        };
        warnings.into_iter().take(MAX_WARNINGS).filter_map(read).collect()
    }

    pub fn into_wire(warnings: Vec<Self>) -> Vec<proto::Warning> {
        let write = |Self { kind, message }| proto::Warning { kind: kind.to_string(), message };
        warnings.into_iter().map(write).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_cannot_send_more_than_the_limits() {
        let long = proto::Warning { kind: "k".repeat(5000), message: "m".repeat(5000) };
        let read = Warning::from_wire(vec![long; 10 * MAX_WARNINGS]);
        assert_eq!(read.len(), MAX_WARNINGS);
        assert_eq!(read[0].message.chars().count(), MAX_MESSAGE_CHARACTERS + 1);
        assert_eq!(read[0].kind.to_string().chars().count(), MAX_KIND_CHARACTERS + 1);
    }
}
