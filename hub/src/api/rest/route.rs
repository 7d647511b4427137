//! One route of the JSON API: what it takes, what it answers, and its handler.

use super::call::Call;
use super::kind::{Field, Kind};
use super::{PREFIX, reply};
use crate::api::grpc::Services;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::Method;
use axum::response::Response;
use axum::routing::{MethodFilter, on};
use muster_common::fleet::role::Role;
use std::pin::Pin;
use std::sync::Arc;
use tonic::Status;

pub(super) type Reply = Result<Response, Status>;
type Handler = Box<dyn Fn(Call) -> Pin<Box<dyn Future<Output = Reply> + Send>> + Send + Sync>;

#[derive(Clone, Copy)]
pub(super) enum Body {
    Nothing,
    Fields(&'static [Field]),
    /// An object that the handler checks.
    Whole(Kind),
}

#[derive(Clone, Copy)]
pub(super) enum Answer {
    Json(Kind),
    /// An array of these or, with `follow`, one on each line.
    Feed(Kind),
    Text,
}

pub(super) struct Route {
    pub method: Method,
    pub path: &'static str,
    pub id: &'static str,
    /// For the document. The service checks it.
    pub role: Role,
    pub summary: &'static str,
    pub query: &'static [Field],
    pub body: Body,
    pub takes_key: bool,
    pub answer: Answer,
    handler: Handler,
}

impl Route {
    pub(super) fn new<F: Future<Output = Reply> + Send + 'static>(
        (method, path): (Method, &'static str),
        id: &'static str,
        role: Role,
        summary: &'static str,
        answer: Answer,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) -> Self {
        let handler: Handler = Box::new(move |call| Box::pin(handler(call)));
        Self {
            method,
            path,
            id,
            role,
            summary,
            query: &[],
            body: Body::Nothing,
            takes_key: false,
            answer,
            handler,
        }
    }

    pub(super) fn query(self, query: &'static [Field]) -> Self {
        Self { query, ..self }
    }

    pub(super) fn body(self, fields: &'static [Field]) -> Self {
        Self { body: Body::Fields(fields), ..self }
    }

    pub(super) fn whole_body(self, kind: Kind) -> Self {
        Self { body: Body::Whole(kind), ..self }
    }

    /// It makes a job, and an `Idempotency-Key` keeps a repeat from making another.
    pub(super) fn with_key(self) -> Self {
        Self { takes_key: true, ..self }
    }

    pub(super) fn add_to(self, router: Router<Services>) -> Router<Services> {
        let Ok(method) = MethodFilter::try_from(self.method.clone()) else { return router };
        let (path, route) = (format!("{PREFIX}{}", self.path), Arc::new(self));
        let handle = move |State(hub): State<Services>, request: Request| async move {
            let answered = async { (route.handler)(Call::read(hub, &route, request).await?).await };
            answered.await.unwrap_or_else(|refusal| reply::error(&refusal))
        };
        router.route(&path, on(method, handle))
    }
}
