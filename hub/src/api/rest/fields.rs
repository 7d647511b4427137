//! Checks a request's fields against the schema of its type, so that a refusal says what the field takes.

use muster_common::base::text::quoted;
use muster_common::{Error, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// The input of a route that takes none.
#[derive(Deserialize, JsonSchema)]
pub(super) struct Nothing {}

/// Reads a field as the command line reads its flag.
pub(super) fn parsed<T>(
    name: &str,
    given: Option<impl ToString>,
    parse: impl Fn(&str) -> Result<T>,
) -> Result<Option<T>> {
    given.map(|given| parse(&given.to_string())).transpose().map_err(|fault| fault.about(name).in_field(name))
}

pub(super) fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

/// A query has only text, so the schema says what each value stands for.
pub(super) fn read_query(schema: &Value, query: &str) -> Result<Map<String, Value>> {
    let mut given = Map::new();
    for (name, text) in form_urlencoded::parse(query.as_bytes()) {
        let value = match types(&schema["properties"][&*name]).first().copied() {
            Some("array") => {
                let list = given.entry(name).or_insert(json!([]));
                list.as_array_mut()
                    .into_iter()
                    .for_each(|list| list.extend(text.split(',').map(Value::from)));
                continue;
            }
            Some("boolean" | "integer") => {
                text.parse().ok().filter(|value: &Value| !value.is_null()).unwrap_or(text.into())
            }
            _ => text.into(),
        };
        if given.insert(name.to_string(), value).is_some() {
            return Err(Error::invalid(format!("{} is given twice", quoted(&name))));
        }
    }
    check(schema, &given).map(|()| given)
}

/// A field that nobody reads is refused, since its sender counts on it.
pub(super) fn check(schema: &Value, given: &Map<String, Value>) -> Result<()> {
    if let Some(unknown) = given.keys().find(|name| schema["properties"].get(name).is_none()) {
        let known: Vec<_> = properties(schema).map(|(name, _)| name.as_str()).collect();
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        let fault = format!("{} is not a field of this request, which takes {known}", quoted(unknown));
        return Err(Error::invalid(fault).in_field(muster_common::base::text::shorten(unknown, 80)));
    }
    for (name, kind) in properties(schema) {
        let is_required = schema["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
        let fault = match given.get(name) {
            Some(value)
                if !(admits(kind, value) || value.is_null() && kind["default"].is_null() && !is_required) =>
            {
                "must be"
            }
            None if is_required => "is missing; it must be",
            _ => continue,
        };
        return Err(Error::invalid(format!("`{name}` {fault} {}", in_words(kind))).in_field(name));
    }
    Ok(())
}

fn types(schema: &Value) -> Vec<&str> {
    match &schema["type"] {
        Value::Array(types) => types.iter().filter_map(Value::as_str).collect(),
        one => one.as_str().into_iter().collect(),
    }
}

fn range(schema: &Value) -> std::ops::RangeInclusive<u64> {
    let largest = if schema["format"] == "uint32" { u32::MAX.into() } else { i64::MAX as u64 };
    schema["minimum"].as_u64().unwrap_or(0)..=schema["maximum"].as_u64().unwrap_or(largest)
}

fn admits(schema: &Value, value: &Value) -> bool {
    if let Some(choices) = schema["anyOf"].as_array() {
        return choices.iter().any(|choice| admits(choice, value));
    } else if let Some(words) = schema["enum"].as_array() {
        return words.contains(value);
    }
    types(schema).into_iter().any(|kind| match (kind, value) {
        ("string", Value::String(text)) => {
            schema["format"] != "date-time" || text.parse::<jiff::Timestamp>().is_ok()
        }
        ("integer", _) => value.as_u64().is_some_and(|number| range(schema).contains(&number)),
        ("array", Value::Array(items)) => items.iter().all(|item| admits(&schema["items"], item)),
        ("null", Value::Null)
        | ("boolean", Value::Bool(_))
        | ("number", Value::Number(_))
        | ("object", Value::Object(_)) => true,
        _ => false,
    })
}

fn in_words(schema: &Value) -> String {
    if let Some(choices) = schema["anyOf"].as_array() {
        let choices = choices.iter().filter(|choice| choice["type"] != "null");
        return choices.map(in_words).collect::<Vec<_>>().join(" or ");
    } else if let Some(words) = schema["enum"].as_array() {
        return format!("one of {}", words.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", "));
    }
    match types(schema).first().copied() {
        Some("string") if schema["format"] == "date-time" => "a time, as in 2030-01-31T08:00:00Z".to_owned(),
        Some("string") => "text".to_owned(),
        Some("boolean") => "true or false".to_owned(),
        Some("integer") => {
            format!("a whole number from {} to {}", range(schema).start(), range(schema).end())
        }
        Some("number") => "a number".to_owned(),
        Some("array") => format!("a list in which each is {}", in_words(&schema["items"])),
        _ => "an object".to_owned(),
    }
}
