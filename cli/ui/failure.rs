//! The one place where an error becomes words and an exit code.

use crate::ui::output;
use muster_common::Error;
use muster_common::client::connect::{self, Unreachable};
use muster_common::job::{EXIT_MUSTER_FAILED, EXIT_USAGE};
use tonic::{Code, Status};

/// What a shell reports for a program whose reader has gone.
const EXIT_BROKEN_PIPE: u8 = 141;

pub(crate) fn report(error: &anyhow::Error) -> u8 {
    if error.is::<output::ReaderGone>() {
        return EXIT_BROKEN_PIPE;
    }
    output::say(&format!("error: {}", describe(error)));
    let is_usage =
        error.downcast_ref().is_some_and(|error: &Error| error.kind() == muster_common::Kind::Invalid)
            || error.downcast_ref().is_some_and(|status: &Status| status.code() == Code::InvalidArgument);
    if is_usage { EXIT_USAGE } else { EXIT_MUSTER_FAILED }
}

pub(crate) fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        let Some(status) = cause.downcast_ref::<Status>() else {
            parts.push(muster_common::base::error::describe_cause(cause));
            continue;
        };
        let explained = connect::explain(status);
        let next_step = "\nIf the hub is on this machine, `muster up` starts it. If not, check that it runs and that its port is open.";
        let is_down = explained.downcast_ref().is_some_and(|failure: &Unreachable| !failure.has_answered);
        parts.push(format!("{explained}{}", if is_down { next_step } else { "" }));
        break;
    }
    parts.join(": ")
}

/// Says where in a job file the refused thing stands.
pub(crate) fn with_file_location(
    options: &muster_common::config::job_file::Options,
    refusal: anyhow::Error,
) -> anyhow::Error {
    match refusal
        .downcast_ref()
        .and_then(|status| options.place_of(&muster_common::client::status::to_error(status)))
    {
        Some(place) => refusal.context(place),
        None => refusal,
    }
}
