//! Turns an HTTP request into a call: whose token it has, and what it asks for.

use crate::access::Actor;
use crate::api::{Hub, http};
use axum::extract::{FromRequestParts, RawPathParams};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use muster_common::config::job_file::MAX_FILE;
use muster_common::fleet::audit::Via;
use muster_common::{Error, Result};
use serde_json::{Map, Value, json};
use std::sync::Arc;
use std::time::Duration;

const BODY_DEADLINE: Duration = Duration::from_secs(30);

pub(super) struct Call {
    pub hub: Arc<Hub>,
    pub caller: Actor,
    /// The id or the name in the path, if the route has one.
    pub id: String,
    /// It is empty if there is none.
    pub request_key: String,
}

/// No cookie counts here, so no other site can make a browser call the API.
pub(super) async fn bearer(hub: &Hub, request: &Parts) -> Result<Actor> {
    let given = request.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let (_, token) = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(|| {
        Error::unauthenticated("send `Authorization: Bearer TOKEN`")
            .hint("`muster api-token create NAME` makes one")
    })?;
    hub.access.identify_bearer(token.trim(), http::request_info(&request.extensions, Via::Api)?).await
}

impl Call {
    pub(super) async fn read(hub: Arc<Hub>, head: &mut Parts) -> Result<Self> {
        let caller = bearer(&hub, head).await?;
        let path = RawPathParams::from_request_parts(head, &()).await;
        let path = path.map_err(|_| Error::invalid("the path is not UTF-8 text"))?;
        let id = path.iter().next().map(|(_, value)| value.to_owned()).unwrap_or_default();
        let key = head.headers.get("idempotency-key").map(|key| String::from_utf8_lossy(key.as_bytes()));
        Ok(Self { hub, caller, id, request_key: key.unwrap_or_default().into_owned() })
    }
}

pub(super) async fn read_body(body: axum::body::Body) -> Result<Map<String, Value>> {
    let bytes = tokio::time::timeout(BODY_DEADLINE, axum::body::to_bytes(body, MAX_FILE)).await;
    let bytes = (bytes.ok().and_then(Result::ok)).ok_or_else(|| {
        Error::invalid("the body must come whole within 30 seconds, and have at most 1 MiB")
    })?;
    let given = match muster_common::base::user_text::decode("the body", &bytes)?.as_bytes().trim_ascii() {
        [] => json!({}),
        text => serde_json::from_slice(text)
            .map_err(|error| Error::invalid(format!("the body is not JSON: {error}")))?,
    };
    let Value::Object(given) = given else { return Err(Error::invalid("the body must be a JSON object")) };
    Ok(given)
}
