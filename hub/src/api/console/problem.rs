//! Why a request was not done, in a form that a page can show.

use crate::storage::store::StoreError;
use axum::extract::Extension;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use muster_common::base::wire::Invalid;
use tonic::{Code, Status};

pub(super) type Page = Result<Response, Problem>;

#[derive(Debug, Clone)]
pub(super) struct Problem {
    pub status: StatusCode,
    pub message: String,
    /// The name of the form's field that is at fault.
    pub field: Option<&'static str>,
}

impl Problem {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), field: None }
    }

    pub(super) fn in_field(field: &'static str, why: impl ToString) -> Self {
        Self { field: Some(field), ..Self::new(StatusCode::UNPROCESSABLE_ENTITY, why.to_string()) }
    }

    pub(super) fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "The console has no such page.")
    }

    /// A service words its refusals for the command line. This finds the field by the first clue in such words.
    pub(super) fn blaming(self, clues: &[(&str, &'static str)]) -> Self {
        let first_line = self.message.lines().next().unwrap_or_default();
        let found = clues.iter().find(|(clue, _)| first_line.contains(clue)).map(|(_, field)| *field);
        Self { field: self.field.or(found), ..self }
    }
}

impl From<Status> for Problem {
    fn from(status: Status) -> Self {
        let code = match status.code() {
            Code::InvalidArgument | Code::OutOfRange => StatusCode::UNPROCESSABLE_ENTITY,
            Code::FailedPrecondition | Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable | Code::DeadlineExceeded => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(code, status.message())
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        Status::from(error).into()
    }
}

impl From<Invalid> for Problem {
    fn from(invalid: Invalid) -> Self {
        Status::from(invalid).into()
    }
}

/// [`super::session::require`] knows who is signed in, and makes a page of it.
impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}
