//! The JSON Schema of a job file, for editors and for the OpenAPI document.

use super::{KEYS, Options, Shape};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

impl JsonSchema for Options {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "JobFile".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "object",
            "description": "A job of Muster. In a request, `repo` is a URL or a repository's id.",
            "properties": properties(|_| true),
            "additionalProperties": false,
            "examples": [{"repo": "https://example.com/team/app.git", "command": ["make", "test"]}],
        })
    }
}

/// The keys that `continue` and `retry` take, as a request has them.
#[derive(Default, serde::Deserialize)]
#[serde(transparent)]
pub struct Changes(pub Map<String, Value>);

impl Changes {
    /// As a request to the hub carries them.
    pub fn to_json(&self) -> Option<String> {
        (!self.0.is_empty()).then(|| Value::from(self.0.clone()).to_string())
    }
}

impl JsonSchema for Changes {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Changes".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "properties": properties(super::Key::can_change)})
    }
}

fn properties(is_wanted: fn(&super::Key) -> bool) -> Map<String, Value> {
    let property = |key: &super::Key| {
        let mut schema = of_shape(key.shape);
        schema["description"] = key.about().into();
        (key.name.to_owned(), schema)
    };
    KEYS.iter().filter(|key| is_wanted(key)).map(property).collect()
}

fn of_shape(shape: Shape) -> Value {
    // A value may stand in quotes or not, and a list of one needs no brackets.
    let one = json!({"type": ["string", "number", "boolean"]});
    let list_of = |item: &Value| json!({"anyOf": [item, {"type": "array", "items": item}]});
    let table = json!({"type": "object", "additionalProperties": one});
    let command = list_of(&one);
    match shape {
        Shape::Switch => json!({"enum": [true, false, "true", "false"]}),
        Shape::One => one,
        Shape::List | Shape::Command => command,
        Shape::Table => table,
        Shape::Commands => list_of(&command),
        Shape::OneOrTable => json!({"anyOf": [one, table]}),
        Shape::Services => json!({"type": "object", "additionalProperties": {
            "type": "object",
            "properties": {
                "command": command, "image": one, "entrypoint": command, "env": table, "ready": command, "ready_timeout": one,
                "after": command, "cpus": one, "memory": one,
            },
            "additionalProperties": false,
        }}),
        Shape::Steps => json!({"type": "array", "items": {
            "type": "object",
            "properties": {
                "setup": command, "command": command, "check": command,
                "agent": one, "prompt": one, "model": one, "endpoint": one, "on": {"enum": ["host"]},
            },
            "additionalProperties": false,
        }}),
    }
}
