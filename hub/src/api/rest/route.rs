//! One route of the JSON API. Its handler's types say what it takes and what it answers.

use super::call::{self, Call};
use super::reply::{self, Reply};
use super::{PREFIX, fields};
use crate::api::Hub;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::response::Response;
use axum::routing::{MethodFilter, on};
use futures_util::future::BoxFuture;
use muster_common::fleet::role::Role;
use muster_common::{Error, Result};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::sync::{Arc, OnceLock};

type Handler = Box<dyn Fn(Call, Value) -> BoxFuture<'static, Result<Response>> + Send + Sync>;
type Describe = fn(&mut SchemaGenerator) -> Schema;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Media {
    Json,
    /// An array or, with `follow`, one item on each line.
    Feed,
    Text,
    Bytes,
}

pub(super) struct Route {
    pub method: Method,
    pub path: &'static str,
    pub id: &'static str,
    /// This is only for the document. The operation checks the role.
    pub role: Role,
    pub summary: &'static str,
    pub takes_key: bool,
    /// The body is a job file, whose own reader checks it.
    pub takes_job_file: bool,
    pub media: Media,
    pub input: Describe,
    pub answer: Describe,
    whole_input: OnceLock<Value>,
    handler: Handler,
}

impl Route {
    /// `request` is a method and a path, as in `GET /jobs`.
    pub(super) fn new<
        In: DeserializeOwned + JsonSchema,
        Out: JsonSchema,
        F: Future<Output = Result<Reply<Out>>> + Send + 'static,
    >(
        request: &'static str,
        id: &'static str,
        role: Role,
        summary: &'static str,
        handler: impl Fn(Call, In) -> F + Send + Sync + 'static,
    ) -> Self {
        let (method, path) = request.split_once(' ').unwrap_or_default();
        let handler: Handler = Box::new(move |call, given| {
            let answer = serde_json::from_value(given).map(|input| handler(call, input));
            Box::pin(async { Ok(answer.map_err(|error| Error::invalid(error.to_string()))?.await?.response) })
        });
        Self {
            method: method.parse().unwrap_or_default(),
            path,
            id,
            role,
            summary,
            takes_key: false,
            takes_job_file: false,
            media: Media::Json,
            input: In::json_schema,
            answer: SchemaGenerator::subschema_for::<Out>,
            whole_input: OnceLock::new(),
            handler,
        }
    }

    pub(super) fn media(self, media: Media) -> Self {
        Self { media, ..self }
    }

    /// It makes a job, and an `Idempotency-Key` keeps a repeat from making another.
    pub(super) fn with_key(self) -> Self {
        Self { takes_key: true, ..self }
    }

    pub(super) fn with_job_file(self) -> Self {
        Self { takes_job_file: true, ..self }
    }

    /// Otherwise its input is the query.
    pub(super) fn has_body(&self) -> bool {
        [Method::POST, Method::PUT].contains(&self.method)
    }

    /// The input's schema, with no references in it.
    pub(super) fn whole_input(&self) -> &Value {
        self.whole_input.get_or_init(|| {
            let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
            (self.input)(&mut settings.into_generator()).to_value()
        })
    }

    async fn answer(&self, hub: Arc<Hub>, request: Request) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        let (call, nothing) = (Call::read(hub, &mut head).await?, json!({}));
        let (of_query, of_body) =
            if self.has_body() { (&nothing, self.whole_input()) } else { (self.whole_input(), &nothing) };
        let mut given = fields::read_query(of_query, head.uri.query().unwrap_or_default())?;
        let body = call::read_body(body).await?;
        if !self.takes_job_file {
            fields::check(of_body, &body)?;
        }
        given.extend(body);
        (self.handler)(call, given.into()).await
    }

    pub(super) fn add_to(self, router: Router<Arc<Hub>>) -> Router<Arc<Hub>> {
        let Ok(method) = MethodFilter::try_from(self.method.clone()) else { return router };
        let (path, route) = (format!("{PREFIX}{}", self.path), Arc::new(self));
        let handle = move |State(hub): State<Arc<Hub>>, request: Request| async move {
            route.answer(hub, request).await.unwrap_or_else(|refusal| reply::error(&refusal))
        };
        router.route(&path, on(method, handle))
    }
}
