//! What can go wrong on the way to a forge, by what to do next.

use crate::storage::store::StoreError;
use jiff::Timestamp;
use muster_common::base::wire::Invalid;
use tonic::{Code, Status};

/// Marks a status that came from a passing fault.
const TRANSIENT: &str = "muster-passing";

pub(crate) type Outcome<T> = Result<T, ForgeError>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ForgeError {
    /// Trying again may help, though not before a rate limit is over.
    #[error("{why}")]
    Transient { why: String, not_before: Option<Timestamp> },
    /// Somebody has to change something. `status` is that of an HTTP answer.
    #[error("{why}")]
    Permanent { why: String, status: Option<u16> },
}

impl ForgeError {
    pub(crate) fn transient(why: impl Into<String>) -> Self {
        Self::Transient { why: why.into(), not_before: None }
    }

    pub(crate) fn permanent(why: impl Into<String>) -> Self {
        Self::Permanent { why: why.into(), status: None }
    }

    pub(crate) fn status(&self) -> Option<u16> {
        match self {
            Self::Permanent { status, .. } => *status,
            Self::Transient { .. } => None,
        }
    }
}

/// `None` if the forge answered with one of these statuses.
pub(super) fn unless<T>(statuses: &[u16], outcome: Outcome<T>) -> Outcome<Option<T>> {
    match outcome {
        Err(fault) if fault.status().is_some_and(|status| statuses.contains(&status)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Never `unavailable`, which a client would take to be about the hub.
impl From<ForgeError> for Status {
    fn from(fault: ForgeError) -> Self {
        let mut status = Self::failed_precondition(fault.to_string());
        if matches!(fault, ForgeError::Transient { .. }) {
            status.metadata_mut().insert(TRANSIENT, tonic::metadata::MetadataValue::from_static("true"));
        }
        status
    }
}

impl From<Status> for ForgeError {
    fn from(status: Status) -> Self {
        match status.code() == Code::Unavailable || status.metadata().contains_key(TRANSIENT) {
            true => Self::transient(status.message()),
            false => Self::permanent(status.message()),
        }
    }
}

impl From<StoreError> for ForgeError {
    fn from(error: StoreError) -> Self {
        Self::transient(error.to_string())
    }
}

impl From<Invalid> for ForgeError {
    fn from(invalid: Invalid) -> Self {
        Self::permanent(invalid.0)
    }
}
