//! What can go wrong on the way to a forge, by what to do next.

use crate::storage::store::StoreError;
use jiff::Timestamp;
use muster_common::base::wire::Invalid;
use tonic::{Code, Status};

/// Marks a status that came from a passing fault.
const PASSING: &str = "muster-passing";

pub(crate) type Outcome<T> = Result<T, Fault>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    /// Trying again may help, though not before a rate limit is over.
    #[error("{why}")]
    Passing { why: String, not_before: Option<Timestamp> },
    /// Somebody has to change something. `status` is that of an HTTP answer.
    #[error("{why}")]
    Lasting { why: String, status: Option<u16> },
}

impl Fault {
    pub(crate) fn passing(why: impl Into<String>) -> Self {
        Self::Passing { why: why.into(), not_before: None }
    }

    pub(crate) fn lasting(why: impl Into<String>) -> Self {
        Self::Lasting { why: why.into(), status: None }
    }

    pub(crate) fn status(&self) -> Option<u16> {
        match self {
            Self::Lasting { status, .. } => *status,
            Self::Passing { .. } => None,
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
impl From<Fault> for Status {
    fn from(fault: Fault) -> Self {
        let mut status = Self::failed_precondition(fault.to_string());
        if matches!(fault, Fault::Passing { .. }) {
            status.metadata_mut().insert(PASSING, tonic::metadata::MetadataValue::from_static("true"));
        }
        status
    }
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        match status.code() == Code::Unavailable || status.metadata().contains_key(PASSING) {
            true => Self::passing(status.message()),
            false => Self::lasting(status.message()),
        }
    }
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        Self::passing(error.to_string())
    }
}

impl From<Invalid> for Fault {
    fn from(invalid: Invalid) -> Self {
        Self::lasting(invalid.0)
    }
}
