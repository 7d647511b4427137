//! Helpers for checking wire messages as they become domain types.

use crate::Error;
use crate::base::text::quoted;
use jiff::Timestamp;
use std::str::FromStr;
use strum::VariantNames;

pub fn required<T>(field: Option<T>, name: &str) -> Result<T, Error> {
    field.ok_or_else(|| Error::invalid(format!("the message has no {name}")))
}

pub fn parse_optional<T: FromStr>(text: Option<String>) -> Result<Option<T>, T::Err> {
    text.as_deref().map(str::parse).transpose()
}

pub fn parse_all<T: FromStr>(texts: &[String]) -> Result<Vec<T>, T::Err> {
    texts.iter().map(|text| text.parse()).collect()
}

pub fn convert_all<T: TryFrom<W>, W>(messages: Vec<W>) -> Result<Vec<T>, T::Error> {
    // Collecting would make room for at least four, and a hub holds the steps of every job that waits.
    let mut all = Vec::with_capacity(messages.len());
    for message in messages {
        all.push(message.try_into()?);
    }
    Ok(all)
}

pub fn strings<T: ToString>(values: impl IntoIterator<Item = T>) -> Vec<String> {
    values.into_iter().map(|value| value.to_string()).collect()
}

/// Parses one word of a fixed set, and lists the set if it is not in it.
pub fn word<T: FromStr + VariantNames>(text: &str, what: &str) -> Result<T, Error> {
    text.parse().map_err(|_| {
        Error::invalid(format!(
            "{} is not a known {what}; use one of {}",
            quoted(text),
            T::VARIANTS.join(", ")
        ))
    })
}

/// Refuses a word that is not one of the known ones, and names the near match or else all of them.
pub(crate) fn check_word(word: &str, known: &[&str], what: &str) -> Result<(), Error> {
    if known.contains(&word) { Ok(()) } else { Err(unknown_word(word, known, what)) }
}

/// No longer word is near a known one, and measuring that would take long.
pub(crate) const MAX_WORD: usize = 64;

pub(crate) fn unknown_word(word: &str, known: &[&str], what: &str) -> Error {
    let typed = word.to_lowercase().replace('-', "_");
    let nearest = known
        .iter()
        .filter(|_| typed.len() <= MAX_WORD)
        .map(|known| (strsim::damerau_levenshtein(known, &typed), known))
        .min();
    Error::invalid(match nearest.filter(|(distance, known)| *distance <= 1 + known.len() / 6) {
        Some((_, known)) => format!("{} is not a known {what}; did you mean `{known}`?", quoted(word)),
        None => format!("{} is not a known {what}; use one of {}", quoted(word), known.join(", ")),
    })
}

pub fn json<T: serde::de::DeserializeOwned>(text: &str, what: &str) -> Result<T, Error> {
    serde_json::from_str(text).map_err(|error| Error::invalid(format!("the {what} cannot be read: {error}")))
}

pub fn timestamp(milliseconds: i64) -> Result<Timestamp, Error> {
    Timestamp::from_millisecond(milliseconds).map_err(|error| Error::invalid(error.to_string()))
}

/// Declares an enum whose variants are the same snake-case words in JSON, on the wire and on screen.
#[macro_export]
macro_rules! string_enum {
    ($(#[$meta:meta])* pub enum $name:ident $variants:tt) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, strum::Display, strum::EnumString, strum::VariantNames)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        $(#[$meta])*
        pub enum $name $variants

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn inline_schema() -> bool {
                true
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({"type": "string", "enum": <Self as strum::VariantNames>::VARIANTS})
            }
        }
    };
}
