//! Describes a JSON value, once for checking requests and for the OpenAPI document.

use muster_common::base::text::quoted;
use muster_common::base::wire::Invalid;
use muster_common::require;
use serde_json::{Map, Value, json};

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Text,
    /// In RFC 3339.
    Time,
    Flag,
    Integer,
    /// A whole number between two others.
    Within(u64, u64),
    Number,
    Word(&'static [&'static str]),
    List(&'static Kind),
    /// An object with any keys.
    Table(&'static Kind),
    Object(&'static [Field]),
    /// The fields of one object, and more.
    Extended(&'static Kind, &'static [Field]),
    OneOf(&'static [Kind]),
    OrNull(&'static Kind),
    /// A schema of its own in the document.
    Named(&'static str, &'static Kind),
    /// The keys of a job file, which its own reader checks.
    JobFile,
    Any,
}

pub(super) const COUNT: Kind = Kind::Within(0, i64::MAX as u64);

#[derive(Clone, Copy)]
pub(super) struct Field {
    pub name: &'static str,
    pub kind: Kind,
    pub is_required: bool,
    pub about: &'static str,
}

pub(super) const fn field(name: &'static str, kind: Kind) -> Field {
    Field { name, kind, is_required: true, about: "" }
}

pub(super) const fn optional(name: &'static str, kind: Kind, about: &'static str) -> Field {
    Field { name, kind, is_required: false, about }
}

impl Field {
    pub(super) const fn about(self, about: &'static str) -> Self {
        Self { about, ..self }
    }
}

/// A field that nobody reads is refused, since its sender counts on it.
pub(super) fn check_fields(fields: &[Field], given: &Map<String, Value>) -> Result<(), Invalid> {
    if let Some(unknown) = given.keys().find(|name| fields.iter().all(|field| field.name != *name)) {
        let known: Vec<_> = fields.iter().map(|field| field.name).collect();
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        return Err(Invalid(format!("{} is no field of this request, which takes {known}", quoted(unknown))));
    }
    for Field { name, kind, is_required, .. } in fields {
        match given.get(*name) {
            Some(value) => require!(kind.admits(value), "`{name}` must be {}", kind.in_words()),
            None => require!(!is_required, "`{name}` is missing; it must be {}", kind.in_words()),
        }
    }
    Ok(())
}

impl Kind {
    fn admits(self, value: &Value) -> bool {
        match self {
            Self::Text => value.is_string(),
            Self::Time => value.as_str().is_some_and(|text| text.parse::<jiff::Timestamp>().is_ok()),
            Self::Flag => value.is_boolean(),
            Self::Within(least, most) => {
                value.as_u64().is_some_and(|number| (least..=most).contains(&number))
            }
            Self::Number => value.is_number(),
            Self::Word(words) => value.as_str().is_some_and(|word| words.contains(&word)),
            Self::List(kind) => {
                value.as_array().is_some_and(|items| items.iter().all(|item| kind.admits(item)))
            }
            Self::OneOf(kinds) => kinds.iter().any(|kind| kind.admits(value)),
            Self::Named(_, kind) => kind.admits(value),
            Self::JobFile => value.is_object(),
            // No request has these.
            Self::Integer
            | Self::Table(_)
            | Self::Object(_)
            | Self::Extended(..)
            | Self::OrNull(_)
            | Self::Any => false,
        }
    }

    fn in_words(self) -> String {
        match self {
            Self::Text => "text".to_owned(),
            Self::Time => "a time, as in 2030-01-31T08:00:00Z".to_owned(),
            Self::Flag => "true or false".to_owned(),
            Self::Within(least, most) => format!("a whole number from {least} to {most}"),
            Self::Number => "a number".to_owned(),
            Self::Word(words) => format!("one of {}", words.join(", ")),
            Self::List(kind) => format!("a list in which each is {}", kind.in_words()),
            Self::OneOf(kinds) => kinds.iter().map(|kind| kind.in_words()).collect::<Vec<_>>().join(" or "),
            _ => "an object".to_owned(),
        }
    }

    /// In JSON Schema. Named kinds go to `named`.
    pub(super) fn schema(self, named: &mut Map<String, Value>) -> Value {
        match self {
            Self::Text => json!({"type": "string"}),
            Self::Time => json!({"type": "string", "format": "date-time"}),
            Self::Flag => json!({"type": "boolean"}),
            Self::Integer => json!({"type": "integer"}),
            Self::Within(least, most) => json!({"type": "integer", "minimum": least, "maximum": most}),
            Self::Number => json!({"type": "number"}),
            Self::Word(words) => json!({"type": "string", "enum": words}),
            Self::List(kind) => json!({"type": "array", "items": kind.schema(named)}),
            Self::Table(kind) => json!({"type": "object", "additionalProperties": kind.schema(named)}),
            Self::Object(_) | Self::Extended(..) => {
                let (mut properties, fields) = (Map::new(), self.fields());
                for Field { name, kind, about, .. } in &fields {
                    let mut schema = kind.schema(named);
                    if !about.is_empty() {
                        schema["description"] = json!(about);
                    }
                    properties.insert((*name).to_owned(), schema);
                }
                let required: Value = fields.iter().filter(|it| it.is_required).map(|it| it.name).collect();
                json!({"type": "object", "properties": properties, "required": required})
            }
            Self::OneOf(kinds) => {
                json!({"anyOf": kinds.iter().map(|kind| kind.schema(named)).collect::<Value>()})
            }
            Self::OrNull(kind) => json!({"anyOf": [kind.schema(named), {"type": "null"}]}),
            Self::Named(name, kind) => {
                let schema = kind.schema(named);
                named.insert(name.to_owned(), schema);
                json!({"$ref": format!("#/components/schemas/{name}")})
            }
            Self::JobFile => {
                let keys = muster_common::config::job_file::KEYS
                    .iter()
                    .filter(|key| !["dirty", "variants"].contains(key));
                json!({
                    "type": "object",
                    "description": "The keys of a job file, with the same values. `repo` is a URL or a repository's id.",
                    "properties": keys.map(|key| ((*key).to_owned(), json!({}))).collect::<Map<_, _>>(),
                    "additionalProperties": false,
                    "examples": [{"repo": "https://example.com/team/app.git", "command": ["make", "test"]}],
                })
            }
            Self::Any => json!({}),
        }
    }

    fn fields(self) -> Vec<Field> {
        match self {
            Self::Object(fields) => fields.to_vec(),
            Self::Extended(base, more) => [&base.fields(), more].concat(),
            Self::Named(_, kind) => kind.fields(),
            _ => Vec::new(),
        }
    }
}
