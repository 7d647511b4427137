//! A program that uses the JSON API, by way of curl. Its answers are held against the hub's OpenAPI document.

use crate::lab::{Machine, Running, components, text};
use serde_json::{Value, json};
use std::cell::RefCell;

pub(crate) struct Api {
    machine: Machine,
    pub url: String,
    pub token: String,
    /// The method, the path and the JSON of each answer.
    seen: RefCell<Vec<(String, String, u16, Value)>>,
}

pub(crate) struct Answer {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Answer {
    #[track_caller]
    pub(crate) fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("no JSON in: {}", self.body))
    }

    #[track_caller]
    pub(crate) fn refuses(&self, status: u16, why: &str) {
        crate::lab::assert_has(text(&self.json(status)["error"]["message"]), why);
    }
}

/// So that a field which the document lacks is a fault too.
fn close_objects(schema: &mut Value) {
    match schema {
        Value::Object(fields) => {
            fields.values_mut().for_each(close_objects);
            if fields.contains_key("properties") {
                fields.insert("additionalProperties".to_owned(), json!(false));
            }
        }
        Value::Array(items) => items.iter_mut().for_each(close_objects),
        _ => {}
    }
}

impl Api {
    /// With a new token of the person who is logged in on `machine`.
    pub(crate) fn of(machine: &Machine, role: &str) -> Self {
        let token = machine.ok(&["api-token", "create", "test", "--role", role]);
        let url = text(&machine.json(&["status"])["console"]["url"]).to_owned();
        Self { machine: machine.clone(), url, token, seen: RefCell::default() }
    }

    pub(crate) fn with_token(&self, token: &str) -> Self {
        Self {
            machine: self.machine.clone(),
            url: self.url.clone(),
            token: token.into(),
            seen: RefCell::default(),
        }
    }

    /// `path` is from the top.
    pub(crate) fn begin(&self, path: &str, flags: &[&str]) -> Running {
        let (url, bearer) = (format!("{}{path}", self.url), format!("Authorization: Bearer {}", self.token));
        let bearer = if self.token.is_empty() { "Authorization:" } else { &bearer };
        let usual =
            ["--silent", "--show-error", "--no-buffer", "--globoff", "-H", "Expect:", "-H", bearer, &url];
        Running::start(self.machine.program("curl", &[&usual, flags].concat()))
    }

    #[track_caller]
    pub(crate) fn fetch(&self, path: &str, flags: &[&str]) -> Answer {
        let whole = self.begin(path, &[&["--include"], flags].concat()).finish().exits(0).stdout;
        let (head, body) = whole.split_once("\r\n\r\n").unwrap();
        Answer {
            status: head.split(' ').nth(1).unwrap().parse().unwrap(),
            head: head.into(),
            body: body.into(),
        }
    }

    /// `call` is a method and a path under `/api/v1`, as in `GET /jobs`.
    #[track_caller]
    pub(crate) fn call(&self, call: &str, flags: &[&str]) -> Answer {
        let (method, path) = call.split_once(' ').unwrap();
        let answer = self.fetch(&format!("/api/v1{path}"), &[&["-X", method], flags].concat());
        if let Ok(json) = serde_json::from_str(&answer.body) {
            let path = path.split('?').next().unwrap().to_owned();
            self.seen.borrow_mut().push((method.to_lowercase(), path, answer.status, json));
        }
        answer
    }

    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        self.call(&format!("GET {path}"), &[]).json(200)
    }

    #[track_caller]
    pub(crate) fn send(&self, call: &str, body: Value) -> Answer {
        self.call(call, &["--data-raw", &body.to_string()])
    }

    pub(crate) fn document(&self) -> Value {
        self.with_token("").fetch("/api/v1/openapi.json", &[]).json(200)
    }

    /// Has `openapi-spec-validator` judge the document, and `jsonschema` every answer so far.
    #[track_caller]
    pub(crate) fn check_answers(&self, python: &str) {
        let (document, seen) = (self.document(), self.seen.borrow());
        let schema_of = |(method, path, status, _): &(String, String, u16, Value)| {
            let fits = |pattern: &str| {
                pattern.split('/').count() == path.split('/').count()
                    && pattern
                        .split('/')
                        .zip(path.split('/'))
                        .all(|(one, other)| one == other || one.starts_with('{'))
            };
            let (_, item) =
                document["paths"].as_object().unwrap().iter().find(|(pattern, _)| fits(pattern)).unwrap();
            let listed = &item[method]["responses"][status.to_string()];
            let error = &document["components"]["responses"]["Error"];
            let schema = &(if listed["$ref"].is_null() { listed } else { error })["content"]["application/json"]
                ["schema"];
            assert!(schema.is_object(), "the document has no {status} for {method} {path}");
            schema.clone()
        };
        let items: Value = seen.iter().map(schema_of).collect();
        let mut schema =
            json!({"prefixItems": items, "components": {"schemas": document["components"]["schemas"]}});
        close_objects(&mut schema);
        let file = self.machine.user_home.join("answers.json");
        let answers: Value = seen.iter().map(|(.., answer)| answer.clone()).collect();
        std::fs::write(&file, json!([document, answers, schema]).to_string()).unwrap();
        let judge = "import json, sys, jsonschema, openapi_spec_validator as spec; \
                     document, *rest = json.load(open(sys.argv[1])); spec.validate(document); jsonschema.validate(*rest)";
        if let Err(fault) = components::output_of(python, &["-c", judge, file.to_str().unwrap()]) {
            panic!("hub/src/api/rest/shapes.rs does not describe an answer: {fault}");
        }
    }
}
