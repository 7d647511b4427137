//! The one error of Muster's own operations. Code decides by its kind and its field, and never by its words.

use super::wording::Wording;
use std::fmt::{self, Display};
use std::sync::Arc;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The input breaks a rule, whatever the state is.
    Invalid,
    Unauthenticated,
    Denied,
    NotFound,
    AlreadyExists,
    /// The input is fine, and the present state does not allow it.
    Refused,
    /// What was asked for is before or past what there is.
    OutOfRange,
    /// The caller has reached a limit, and may try again later.
    Exhausted,
    Aborted,
    /// The hub cannot answer now, and the caller should try again.
    Unavailable,
    /// A forge cannot answer now. A client must not take this for an outage of the hub.
    Upstream,
    Internal,
}

#[derive(Debug, Clone)]
pub struct Error(Box<Details>);

#[derive(Debug, Clone)]
struct Details {
    kind: Kind,
    message: Wording,
    /// Each with the text that sets it off from what comes before it.
    hints: Vec<(&'static str, Wording)>,
    field: Option<String>,
    value: Option<String>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

macro_rules! constructors {
    ($($name:ident: $kind:ident),+) => {$(
        pub fn $name(message: impl Into<Wording>) -> Self {
            Self::new(Kind::$kind, message)
        }
    )+};
}

impl Error {
    /// The first key that the message names becomes the field.
    pub fn new(kind: Kind, message: impl Into<Wording>) -> Self {
        let message = message.into();
        let field = message.first_key().map(str::to_owned);
        Self(Box::new(Details { kind, message, hints: Vec::new(), field, value: None, source: None }))
    }

    constructors! {
        invalid: Invalid, unauthenticated: Unauthenticated, denied: Denied, not_found: NotFound,
        already_exists: AlreadyExists, refused: Refused, out_of_range: OutOfRange, exhausted: Exhausted,
        aborted: Aborted, unavailable: Unavailable, upstream: Upstream, internal: Internal
    }

    /// Adds the next step, which is shown after a semicolon.
    pub fn hint(mut self, hint: impl Into<Wording>) -> Self {
        self.0.hints.push(("; ", hint.into()));
        self
    }

    /// Adds a next step that is shown on a line of its own.
    pub fn hint_below(mut self, hint: impl Into<Wording>) -> Self {
        self.0.hints.push(("\n", hint.into()));
        self
    }

    /// Names the key of the request or of the job file that is at fault.
    pub fn in_field(mut self, field: impl Into<String>) -> Self {
        self.0.field = Some(field.into());
        self
    }

    /// Names the value at fault, for a field that has several.
    pub fn of_value(mut self, value: impl Into<String>) -> Self {
        self.0.value = Some(value.into());
        self
    }

    pub fn with_kind(mut self, kind: Kind) -> Self {
        self.0.kind = kind;
        self
    }

    pub fn caused_by(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    /// Changes the message, and keeps all else.
    pub fn reword(mut self, change: impl Fn(&str) -> String) -> Self {
        self.0.message = self.0.message.map(change);
        self
    }

    /// Puts `what`, and a colon, before the message.
    pub fn about(self, what: impl Display) -> Self {
        self.reword(|message| format!("{what}: {message}"))
    }

    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    pub fn field(&self) -> Option<&str> {
        self.0.field.as_deref()
    }

    pub fn value(&self) -> Option<&str> {
        self.0.value.as_deref()
    }

    pub fn cause<T: std::error::Error + 'static>(&self) -> Option<&T> {
        self.0.source.as_ref()?.downcast_ref()
    }

    /// Whether the same request may succeed later, with nothing changed by anybody.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind(), Kind::Unavailable | Kind::Upstream)
    }

    /// The message with its hints.
    pub fn wording(&self) -> Wording {
        self.0.hints.iter().fold(self.0.message.clone(), |whole, (gap, hint)| whole.join(gap, hint))
    }

    pub fn hints(&self) -> Option<Wording> {
        let ((_, first), rest) = self.0.hints.split_first()?;
        Some(rest.iter().fold(first.clone(), |whole, (gap, hint)| whole.join(gap, hint)))
    }
}

/// As the command line shows it.
impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.wording().with_flags())
    }
}

/// It has no `source`, because the message already says what a person needs of that.
impl std::error::Error for Error {}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind(), self.field(), self.wording()) == (other.kind(), other.field(), other.wording())
    }
}

/// An error and its causes in one line.
pub fn describe(error: &anyhow::Error) -> String {
    error.chain().map(describe_cause).collect::<Vec<_>>().join(": ")
}

/// The `Display` of libgit2's errors adds its codes, which tell a person nothing.
pub fn describe_cause(cause: &(dyn std::error::Error + 'static)) -> String {
    let wrapped = cause.downcast_ref::<std::io::Error>().and_then(|io| io.get_ref()?.downcast_ref());
    match cause.downcast_ref::<git2::Error>().or(wrapped) {
        Some(git) => git.message().to_owned(),
        None => cause.to_string(),
    }
}

/// Returns an error of the kind `Invalid` unless the condition holds. The rest is as for [`wording!`](crate::wording).
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::invalid($crate::wording!($($message)+)).into());
        }
    };
}

/// The same as [`require!`], with the kind `Refused`.
#[macro_export]
macro_rules! refuse_unless {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::refused($crate::wording!($($message)+)).into());
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wording;

    #[test]
    fn each_reader_gets_its_own_spelling_and_a_users_text_is_left_alone() {
        let typed = "--max-cost {queue}";
        let error = Error::refused(wording!([max_cost, secrets], "{max_cost} and {secrets} in '{typed}'"))
            .hint(wording!([queue], "add {queue}"))
            .hint_below("Or wait.")
            .about("job");
        assert_eq!(
            error.to_string(),
            "job: --max-cost and --secret in '--max-cost {queue}'; add --queue\nOr wait."
        );
        assert_eq!(
            error.wording().with_keys(),
            "job: `max_cost` and `secrets` in '--max-cost {queue}'; add `queue`\nOr wait."
        );
        assert_eq!((error.kind(), error.field()), (Kind::Refused, Some("max_cost")));
        assert_eq!(error.hints().unwrap().with_keys(), "add `queue`\nOr wait.");
    }

    #[test]
    fn libgit2s_codes_are_left_out() {
        let git = || git2::Error::new(git2::ErrorCode::NotFound, git2::ErrorClass::Odb, "no such object");
        assert_eq!(
            describe(&anyhow::Error::from(git()).context("cannot read")),
            "cannot read: no such object"
        );
        assert_eq!(describe(&std::io::Error::other(git()).into()), "no such object");
    }
}
