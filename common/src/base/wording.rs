//! Text for two kinds of reader: the command line's users type flags, and the API's users send keys.

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wording {
    with_keys: String,
    /// `None` if it is the same.
    with_flags: Option<String>,
    first_key: Option<&'static str>,
}

impl Wording {
    pub fn new(with_keys: impl Into<String>, with_flags: impl Into<String>) -> Self {
        Self { with_keys: with_keys.into(), with_flags: Some(with_flags.into()), first_key: None }
    }

    /// A next step and the command that takes it. The API's users get only the command's name.
    pub fn command(step: &str, name: &str, arguments: impl std::fmt::Display) -> Self {
        Self::new(format!("{step}, with `muster {name}`"), format!("{step}: muster {name} {arguments}"))
    }

    #[doc(hidden)]
    pub fn naming(self, keys: &[&'static str]) -> Self {
        Self { first_key: keys.first().copied(), ..self }
    }

    pub fn with_keys(&self) -> &str {
        &self.with_keys
    }

    pub fn with_flags(&self) -> &str {
        self.with_flags.as_deref().unwrap_or(&self.with_keys)
    }

    pub(super) fn first_key(&self) -> Option<&'static str> {
        self.first_key
    }

    pub fn map(&self, change: impl Fn(&str) -> String) -> Self {
        let with_flags = self.with_flags.as_deref().map(&change);
        Self { with_keys: change(&self.with_keys), with_flags, first_key: self.first_key }
    }

    pub fn join(&self, gap: &str, next: &Self) -> Self {
        let with_keys = [self.with_keys(), next.with_keys()].join(gap);
        let with_flags = [self.with_flags(), next.with_flags()].join(gap);
        Self { with_keys, with_flags: Some(with_flags), first_key: self.first_key }
    }
}

impl From<String> for Wording {
    fn from(text: String) -> Self {
        Self { with_keys: text, with_flags: None, first_key: None }
    }
}

impl From<&str> for Wording {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

/// The flag that sets a key. A flag that is given once for each item of a list is in the singular.
pub fn flag(key: &str) -> String {
    let singular = [
        "artifacts",
        "caches",
        "checks",
        "hosts",
        "labels",
        "pr_labels",
        "pr_reviewers",
        "secrets",
        "tools",
        "users",
    ]
    .contains(&key);
    format!("--{}", if singular { &key[..key.len() - 1] } else { key }.replace('_', "-"))
}

/// Like `format!`. With `[max_cost]` before the text, `{max_cost}` in it stands for that key or its flag.
#[macro_export]
macro_rules! wording {
    ([$($key:ident),+], $($text:tt)+) => {
        $crate::Wording::new(
            {
                $(let $key = concat!("`", stringify!($key), "`");)+
                format!($($text)+)
            },
            {
                $(let $key = $crate::base::wording::flag(stringify!($key));)+
                format!($($text)+)
            },
        )
        .naming(&[$(stringify!($key)),+])
    };
    ($($text:tt)+) => {
        $crate::Wording::from(format!($($text)+))
    };
}
