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
    pub enum Via {
        Grpc,
        Api,
        Console,
        Schedule,
        /// A trigger, a campaign, or a follow-up on a pull request.
        Automation,
    }
}

impl Outcome {
    pub fn of<T>(answer: &crate::Result<T>) -> Self {
        use crate::Kind::*;
        match answer.as_ref().map_err(crate::Error::kind) {
            Ok(_) => Self::Ok,
            Err(Denied | Unauthenticated) => Self::Denied,
            Err(Invalid | NotFound | AlreadyExists | Refused | Upstream | Exhausted) => Self::Refused,
            Err(OutOfRange | Aborted | Unavailable | Internal) => Self::Failed,
        }
    }
}
