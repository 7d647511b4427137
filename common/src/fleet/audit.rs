//! The words of the audit log.

crate::string_enum! {
    pub enum Outcome {
        Ok,
        /// The caller may not do that.
        Denied,
        /// The request was bad, or did not fit the state of things.
        Refused,
        Failed,
        /// It is under way, or the caller hung up or the hub stopped before the end.
        Unknown,
    }
}

crate::string_enum! {
    /// The way by which a call came.
    pub enum Via { Grpc, Api, Console, Schedule }
}

impl Outcome {
    pub fn of<T>(answer: &Result<T, tonic::Status>) -> Self {
        use tonic::Code::*;
        match answer.as_ref().map_err(tonic::Status::code) {
            Result::Ok(_) => Self::Ok,
            Err(PermissionDenied | Unauthenticated) => Self::Denied,
            Err(InvalidArgument | NotFound | AlreadyExists | FailedPrecondition | ResourceExhausted) => {
                Self::Refused
            }
            Err(_) => Self::Failed,
        }
    }
}
