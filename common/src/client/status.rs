//! How an [`Error`] travels over gRPC.

use crate::{Error, Kind};
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

const FIELD: &str = "muster-field-bin";
const VALUE: &str = "muster-value-bin";
/// Metadata travels in a header, which has little room.
const MAX_BYTES: usize = 256;

/// A code that several kinds share is read back as the first of them.
const CODES: [(Kind, Code); 12] = [
    (Kind::Invalid, Code::InvalidArgument),
    (Kind::Unauthenticated, Code::Unauthenticated),
    (Kind::Denied, Code::PermissionDenied),
    (Kind::NotFound, Code::NotFound),
    (Kind::AlreadyExists, Code::AlreadyExists),
    (Kind::Refused, Code::FailedPrecondition),
    (Kind::Upstream, Code::FailedPrecondition),
    (Kind::OutOfRange, Code::OutOfRange),
    (Kind::Exhausted, Code::ResourceExhausted),
    (Kind::Aborted, Code::Aborted),
    (Kind::Unavailable, Code::Unavailable),
    (Kind::Internal, Code::Internal),
];

pub fn from_error(error: Error) -> Status {
    let code = CODES.iter().find(|(kind, _)| *kind == error.kind()).map_or(Code::Internal, |(_, code)| *code);
    let mut status = Status::new(code, error.to_string());
    for (name, text) in [(FIELD, error.field()), (VALUE, error.value())] {
        if let Some(text) = text.filter(|text| text.len() <= MAX_BYTES) {
            status.metadata_mut().insert_bin(name, MetadataValue::from_bytes(text.as_bytes()));
        }
    }
    status
}

/// Any other code comes from a broken connection.
pub fn to_error(status: &Status) -> Error {
    let kind =
        CODES.iter().find(|(_, code)| *code == status.code()).map_or(Kind::Unavailable, |(kind, _)| *kind);
    let text = |name| String::from_utf8(status.metadata().get_bin(name)?.to_bytes().ok()?.into()).ok();
    let error = text(FIELD).into_iter().fold(Error::new(kind, status.message()), Error::in_field);
    text(VALUE).into_iter().fold(error, Error::of_value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kind_the_field_and_the_value_arrive() {
        let sent = Error::invalid("it is not an agent").hint("use another").in_field("agent").of_value("é\n");
        let arrived = to_error(&from_error(sent.clone()));
        assert_eq!(
            (arrived.kind(), arrived.field(), arrived.value()),
            (Kind::Invalid, Some("agent"), Some("é\n"))
        );
        assert_eq!(arrived.to_string(), sent.to_string());
    }
}
