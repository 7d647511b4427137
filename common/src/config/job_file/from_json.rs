//! A job file's keys as a JSON object. They go through the file's own reader, so the two cannot come to differ.

use super::Options;
use crate::base::wire::Invalid;
use serde_json::{Map, Value};

const NAME: &str = "request";

/// JSON's escapes are TOML's, but TOML wants one for DEL too.
fn string(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

/// A key whose value is null is unset.
fn pairs(object: &Map<String, Value>, separator: &str) -> String {
    let set = object.iter().filter(|(_, value)| !value.is_null());
    set.map(|(key, value)| format!("{} = {}", string(key), toml(value))).collect::<Vec<_>>().join(separator)
}

fn toml(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(toml).collect::<Vec<_>>().join(", ")),
        Value::Object(object) => format!("{{{}}}", pairs(object, ", ")),
        Value::String(text) => string(text),
        // In a list. No reader takes an empty table for a value.
        Value::Null => "{}".to_owned(),
        // The reader takes these in quotes too, where none is too large for TOML.
        Value::Bool(_) | Value::Number(_) => format!("\"{value}\""),
    }
}

impl Options {
    pub fn from_json(keys: &Map<String, Value>) -> Result<Self, Invalid> {
        Self::read(NAME, pairs(keys, "\n").as_bytes()).map_err(Self::without_place)
    }

    /// Takes the line number out of a mistake in options that came as JSON.
    pub fn without_place(Invalid(fault): Invalid) -> Invalid {
        let rest = fault.strip_prefix(NAME).and_then(|rest| rest.strip_prefix(':')?.split_once(": "));
        Invalid(rest.map_or(&*fault, |(_, rest)| rest).to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn read(keys: Value) -> Result<Options, String> {
        Options::from_json(keys.as_object().unwrap()).map_err(|Invalid(fault)| fault)
    }

    #[test]
    fn json_asks_for_the_same_job_as_a_file() {
        let file =
            "max_cost = 1.5\nqueue = true\nenv = { A = '1' }\n[[steps]]\nagent = 'codex'\nprompt = 'Go'";
        let keys = json!({
            "max_cost": 1.5, "queue": true, "env": {"A": 1}, "node": null, "steps": [{"agent": "codex", "prompt": "Go"}],
        });
        assert_eq!(read(keys).unwrap().specs(), Options::read("job.toml", file.as_bytes()).unwrap().specs());
    }

    #[test]
    fn text_stays_one_value_and_a_mistake_names_its_key() {
        let prompt = "a\"\nisolation = 'host'\r\n\\ \u{7f}\u{1b}\u{feff}😀";
        let options = read(json!({"prompt": prompt})).unwrap();
        assert_eq!((options.prompt.as_deref(), options.isolation), (Some(prompt), None));
        assert!(read(json!({"timeout": "soon"})).unwrap_err().starts_with("timeout: "));
        assert!(read(json!({"command": ["a", null]})).unwrap_err().starts_with("command: "));
        assert!(read(json!({"timeuot": "1h"})).unwrap_err().contains("did you mean `timeout`"));
    }
}
