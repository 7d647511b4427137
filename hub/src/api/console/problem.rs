//! Why a request was not done, in a form that a page can show.

use crate::storage::db::StoreError;
use axum::extract::Extension;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use muster_common::{Error, Kind};

pub(super) type Page = Result<Response, Problem>;

#[derive(Debug, Clone)]
pub(super) struct Problem {
    pub status: StatusCode,
    pub message: String,
    /// The name of the form's field that is at fault.
    pub field: Option<String>,
    /// Whether the form's own reader has named that field, so that the form surely has it.
    pub is_of_form: bool,
}

impl Problem {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), field: None, is_of_form: false }
    }

    pub(super) fn in_field(field: &'static str, why: impl ToString) -> Self {
        Self {
            field: Some(field.to_owned()),
            is_of_form: true,
            ..Self::new(StatusCode::UNPROCESSABLE_ENTITY, why.to_string())
        }
    }

    pub(super) fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "The console has no such page.")
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        crate::api::log_if_the_hubs_fault(&error);
        let status = match error.kind() {
            Kind::Invalid | Kind::OutOfRange => StatusCode::UNPROCESSABLE_ENTITY,
            Kind::Refused | Kind::Upstream | Kind::AlreadyExists | Kind::Aborted => StatusCode::CONFLICT,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::Denied => StatusCode::FORBIDDEN,
            Kind::Unauthenticated => StatusCode::UNAUTHORIZED,
            Kind::Exhausted => StatusCode::TOO_MANY_REQUESTS,
            Kind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Kind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self {
            status,
            message: error.to_string(),
            field: error.field().map(str::to_owned),
            is_of_form: false,
        }
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        Error::from(error).into()
    }
}

/// [`super::session::require`] knows who is signed in, and makes a page of it.
impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}
