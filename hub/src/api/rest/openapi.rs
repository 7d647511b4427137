//! The OpenAPI document, made from the table of routes.

use super::reply::{self, JSON, LINES, STATUSES, TEXT};
use super::route::{Media, Route};
use super::{PREFIX, fields};
use muster_common::config::job_file::Options;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

pub(super) fn document(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut paths, mut schemas) = (json!({}), settings.for_serialize().into_generator());
    for route in routes {
        paths[route.path][route.method.as_str().to_lowercase()] = operation(route, &mut schemas);
    }
    let error = json!({JSON: {"schema": schemas.subschema_for::<reply::Failure>()}});
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Muster",
            "version": muster_common::VERSION,
            "description": "Later versions may add fields, routes and words. `x-role` is the least role for a route.",
        },
        "servers": [{"url": PREFIX}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": schemas.definitions(),
            "responses": {"Error": {"description": "The cause, and the next step", "content": error}},
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer", "description": "From `muster api-token create`"},
            },
        },
    })
}

fn operation(route: &Route, schemas: &mut SchemaGenerator) -> Value {
    let in_path = route.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let mut parameters: Vec<_> = in_path
        .map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}))
        .collect();
    let mut input = route.whole_input().clone();
    for (name, schema) in fields::properties(&input).filter(|_| !route.has_body()) {
        let about = schema["description"].as_str().unwrap_or_default();
        parameters.push(json!({"name": name, "in": "query", "description": about, "schema": schema}));
    }
    if route.takes_key {
        let about = "A repeat with the same key gets the same job, and makes no second one";
        parameters
            .push(json!({"name": "Idempotency-Key", "in": "header", "description": about, "schema": {"type": "string"}}));
    }
    let answer = (route.answer)(schemas).to_value();
    let content = match route.media {
        Media::Json => json!({JSON: {"schema": answer}}),
        Media::Feed => json!({JSON: {"schema": answer}, LINES: {"schema": answer["items"]}}),
        Media::Text => json!({TEXT: {"schema": answer}}),
        Media::Bytes => json!({super::reply::BYTES: {}}),
    };
    let mut responses = json!({"200": {"description": "Done", "content": content}});
    for (_, status, _) in STATUSES {
        responses[status.as_str()] = json!({"$ref": "#/components/responses/Error"});
    }
    let mut operation = json!({
        "operationId": route.id,
        "summary": route.summary,
        "tags": [route.path.split('/').nth(1)],
        "x-role": route.role,
        "parameters": parameters,
        "responses": responses,
    });
    if route.has_body() && input.get("properties").is_some() {
        let is_required = route.takes_job_file || input.get("required").is_some();
        input["additionalProperties"] = json!(false);
        let schema = if route.takes_job_file { schemas.subschema_for::<Options>().to_value() } else { input };
        operation["requestBody"] = json!({"required": is_required, "content": {JSON: {"schema": schema}}});
    }
    operation
}
