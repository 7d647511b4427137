//! Routes whose handlers all have one type. Otherwise rustc builds and checks axum's layers anew for each page.

use crate::api::Hub;
use axum::extract::Request;
use axum::handler::Handler;
use axum::response::Response;
use axum::routing::{self, MethodRouter};
use futures_util::future::BoxFuture;
use std::sync::Arc;

type Answer = BoxFuture<'static, Response>;

#[derive(Clone)]
struct AnyHandler(Arc<dyn Fn(Request, Arc<Hub>) -> Answer + Send + Sync>);

impl AnyHandler {
    fn new<T>(handler: impl Handler<T, Arc<Hub>>) -> Self {
        Self(Arc::new(move |request, hub| Box::pin(handler.clone().call(request, hub))))
    }
}

impl Handler<(), Arc<Hub>> for AnyHandler {
    type Future = Answer;

    fn call(self, request: Request, hub: Arc<Hub>) -> Answer {
        (self.0)(request, hub)
    }
}

pub(super) fn get<T>(show: impl Handler<T, Arc<Hub>>) -> MethodRouter<Arc<Hub>> {
    routing::get(AnyHandler::new(show))
}

pub(super) fn post<T>(act: impl Handler<T, Arc<Hub>>) -> MethodRouter<Arc<Hub>> {
    routing::post(AnyHandler::new(act))
}

/// For a page whose forms are sent to its own address.
pub(super) fn get_and_post<S, A>(
    show: impl Handler<S, Arc<Hub>>,
    act: impl Handler<A, Arc<Hub>>,
) -> MethodRouter<Arc<Hub>> {
    get(show).post(AnyHandler::new(act))
}
