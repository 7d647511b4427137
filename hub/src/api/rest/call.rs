//! Turns an HTTP request into a call: whose token it has, and its fields, checked against its route.

use super::kind::{Field, Kind, check_fields};
use super::route::{Body, Route};
use crate::access::http::Visitor;
use crate::api::console::Origin;
use crate::api::grpc::Services;
use axum::extract::{FromRequestParts, RawPathParams, Request};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use muster_common::base::text::quoted;
use muster_common::base::wire::Invalid;
use muster_common::config::job_file::MAX_FILE;
use muster_common::require;
use muster_proto::v1::{JobRequest, NodeRequest};
use serde_json::{Map, Value, json};
use std::time::Duration;
use tonic::Status;

const BODY_DEADLINE: Duration = Duration::from_secs(30);

pub(super) struct Call {
    pub hub: Services,
    pub visitor: Visitor,
    /// Those of the path, the query and the body.
    pub fields: Map<String, Value>,
    /// Empty if there is none.
    pub request_key: String,
}

/// No cookie counts here, so no other site can make a browser call the API.
pub(super) async fn bearer(hub: &Services, request: &Parts) -> Result<Visitor, Status> {
    let origin =
        request.extensions.get::<Origin>().ok_or_else(|| Status::internal("the call has no origin"))?;
    let given = request.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let (_, token) = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(|| {
        Status::unauthenticated(
            "send `Authorization: Bearer TOKEN`; `muster api-token create NAME` makes one",
        )
    })?;
    hub.bearer_of(token.trim(), origin.address).await
}

fn read_query(fields: &[Field], query: &str) -> Result<Map<String, Value>, Invalid> {
    let mut given = Map::new();
    for (name, text) in form_urlencoded::parse(query.as_bytes()) {
        let value = match fields.iter().find(|field| field.name == name).map(|field| field.kind) {
            Some(Kind::List(_)) => {
                let list = given.entry(name).or_insert(json!([]));
                list.as_array_mut()
                    .into_iter()
                    .for_each(|list| list.extend(text.split(',').map(Value::from)));
                continue;
            }
            Some(Kind::Flag | Kind::Within(..)) => text.parse().unwrap_or_default(),
            _ => text.into(),
        };
        require!(given.insert(name.to_string(), value).is_none(), "{} is given twice", quoted(&name));
    }
    check_fields(fields, &given).map(|()| given)
}

async fn read_body(expected: Body, body: axum::body::Body) -> Result<Map<String, Value>, Invalid> {
    let bytes = tokio::time::timeout(BODY_DEADLINE, axum::body::to_bytes(body, MAX_FILE)).await;
    let bytes = (bytes.ok().and_then(Result::ok)).ok_or_else(|| {
        Invalid("the body must come whole within 30 seconds, and have at most 1 MiB".to_owned())
    })?;
    let given = match muster_common::base::user_text::decode("the body", &bytes)?.as_bytes().trim_ascii() {
        [] => json!({}),
        text => {
            serde_json::from_slice(text).map_err(|error| Invalid(format!("the body is not JSON: {error}")))?
        }
    };
    let Value::Object(given) = given else {
        return Err(Invalid("the body must be a JSON object".to_owned()));
    };
    match expected {
        Body::Nothing => check_fields(&[], &given)?,
        Body::Fields(fields) => check_fields(fields, &given)?,
        Body::Whole(_) => {}
    }
    Ok(given)
}

impl Call {
    pub(super) async fn read(hub: Services, route: &Route, request: Request) -> Result<Self, Status> {
        let (mut head, body) = request.into_parts();
        let visitor = bearer(&hub, &head).await?;
        let mut fields = read_query(route.query, head.uri.query().unwrap_or_default())?;
        fields.extend(read_body(route.body, body).await?);
        let path = RawPathParams::from_request_parts(&mut head, &()).await;
        let path = path.map_err(|_| Status::invalid_argument("the path is not UTF-8 text"))?;
        fields.extend(path.iter().map(|(name, value)| (name.to_owned(), value.into())));
        let key = head.headers.get("idempotency-key").map(|key| String::from_utf8_lossy(key.as_bytes()));
        Ok(Self { hub, visitor, fields, request_key: key.unwrap_or_default().into_owned() })
    }

    pub(super) fn request<T>(&self, message: T) -> tonic::Request<T> {
        self.visitor.request(message)
    }

    pub(super) fn job(&self) -> tonic::Request<JobRequest> {
        self.request(JobRequest { id: self.text("id") })
    }

    pub(super) fn node(&self) -> tonic::Request<NodeRequest> {
        self.request(NodeRequest { name: self.text("name") })
    }

    /// A number counts as its digits.
    pub(super) fn optional(&self, name: &str) -> Option<String> {
        self.fields.get(name).map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }

    pub(super) fn text(&self, name: &str) -> String {
        self.optional(name).unwrap_or_default()
    }

    /// Reads a field as the command line reads its flag.
    pub(super) fn parsed<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, Invalid>,
    ) -> Result<Option<T>, Invalid> {
        let parsed = self.optional(name).map(|text| parse(&text)).transpose();
        parsed.map_err(|fault| Invalid(format!("{name}: {fault}")))
    }

    pub(super) fn list(&self, name: &str) -> Option<Vec<String>> {
        Some(self.fields.get(name)?.as_array()?.iter().filter_map(Value::as_str).map(str::to_owned).collect())
    }

    pub(super) fn number<T: TryFrom<u64>>(&self, name: &str) -> Option<T> {
        self.fields.get(name)?.as_u64()?.try_into().ok()
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.fields.get(name) == Some(&Value::Bool(true))
    }
}
