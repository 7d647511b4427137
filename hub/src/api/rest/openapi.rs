//! The OpenAPI document, made from the table of routes.

use super::kind::{Field, Kind};
use super::reply::{ERRORS, JSON, LINES, TEXT};
use super::route::{Answer, Body, Route};
use super::{PREFIX, shapes};
use serde_json::{Map, Value, json};

pub(super) fn document(routes: &[Route]) -> Value {
    let (mut paths, mut schemas) = (json!({}), Map::new());
    for route in routes {
        paths[route.path][route.method.as_str().to_lowercase()] = operation(route, &mut schemas);
    }
    let error = json!({JSON: {"schema": shapes::ERROR.schema(&mut schemas)}});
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
            "schemas": schemas,
            "responses": {"Error": {"description": "The cause, and the next step", "content": error}},
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer", "description": "From `muster api-token create`"},
            },
        },
    })
}

fn operation(route: &Route, schemas: &mut Map<String, Value>) -> Value {
    let in_path = route.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let mut parameters: Vec<_> = in_path
        .map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}))
        .collect();
    for Field { name, kind, about, .. } in route.query {
        parameters
            .push(json!({"name": name, "in": "query", "description": about, "schema": kind.schema(schemas)}));
    }
    if route.takes_key {
        let about = "A repeat with the same key gets the same job, and makes no second one";
        parameters
            .push(json!({"name": "Idempotency-Key", "in": "header", "description": about, "schema": {"type": "string"}}));
    }
    let content = match route.answer {
        Answer::Json(kind) => json!({JSON: {"schema": kind.schema(schemas)}}),
        Answer::Feed(kind) => {
            let item = kind.schema(schemas);
            json!({JSON: {"schema": {"type": "array", "items": item}}, LINES: {"schema": item}})
        }
        Answer::Text => json!({TEXT: {"schema": {"type": "string"}}}),
    };
    let mut responses = json!({"200": {"description": "Done", "content": content}});
    for (_, status, _) in ERRORS {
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
    let (schema, is_required) = match route.body {
        Body::Nothing => return operation,
        Body::Whole(kind) => (kind.schema(schemas), true),
        Body::Fields(fields) => {
            let mut schema = Kind::Object(fields).schema(schemas);
            schema["additionalProperties"] = json!(false);
            (schema, fields.iter().any(|field| field.is_required))
        }
    };
    operation["requestBody"] = json!({"required": is_required, "content": {JSON: {"schema": schema}}});
    operation
}
