//! The gRPC front end. It turns calls into operations and errors into statuses, and decides nothing itself.

mod admin;
mod automation;
mod console;
mod fleet;
mod jobs;
mod tls;

use super::Hub;
use super::http::observe;
use crate::access::{Actor, Items, RequestInfo};
use muster_common::client::connect::{PING_INTERVAL, PING_TIMEOUT};
use muster_common::client::status;
use muster_common::fleet::audit::Via;
use muster_common::{Error, Result};
use muster_proto::v1 as proto;
use std::pin::Pin;
use std::sync::Arc;
use tokio::net::TcpListener;
use tokio_stream::{Stream, StreamExt};
use tonic::service::Routes;
use tonic::{Extensions, Status, Streaming};

/// Several for each slot of the largest node.
const MAX_CALLS_ON_A_CONNECTION: u32 = 8192;
/// What a caller may send on one call, and on all of them, before the hub has read it. Each is several chunks of a log.
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 16 << 20;
const MAX_FRAME: u32 = 256 << 10;

/// It implements every service.
#[derive(Clone)]
struct Grpc(Arc<Hub>);

type Answer<'a, T> = futures_util::future::BoxFuture<'a, Result<tonic::Response<T>, Status>>;
type Outgoing<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Implements a service, each of whose methods needs a known caller and is one expression.
macro_rules! service {
    ($service:path, |$hub:ident, $caller:ident| {
        $(type $stream:ident = $item:ty;)*
        $(fn $method:ident($request:tt: $message:ty) -> $answer:ty = $body:expr;)+
    }) => {
        impl $service for super::Grpc {
            $(type $stream = super::Outgoing<$item>;)*

            $(fn $method<'own: 'call, 'call>(
                &'own self,
                request: tonic::Request<$message>,
            ) -> super::Answer<'call, $answer>
            where
                Self: 'call,
            {
                // Under bounds on lifetimes rustc caches no proof of `Send`, which slows the hub's build by a fifth.
                fn answer(grpc: &super::Grpc, request: tonic::Request<$message>) -> super::Answer<'_, $answer> {
                    Box::pin(async move {
                        let answer = async {
                            let (_, extensions, $request) = request.into_parts();
                            let ($hub, $caller) = (&grpc.0, &grpc.identify(&extensions).await?);
                            muster_common::Result::Ok(tonic::Response::new($body))
                        };
                        answer.await.map_err(super::to_status)
                    })
                }
                answer(self, request)
            })+
        }
    };
}
use service;

impl Grpc {
    async fn identify(&self, extensions: &Extensions) -> Result<Actor> {
        let key = extensions.get::<tls::Peer>().and_then(|peer| peer.key.clone());
        let key =
            key.ok_or_else(|| Error::unauthenticated("this call needs a client certificate from this hub"))?;
        self.0.access.identify(key, request_info(extensions)?).await
    }
}

fn request_info(extensions: &Extensions) -> Result<RequestInfo> {
    let peer =
        extensions.get::<tls::Peer>().ok_or_else(|| Error::internal("the call came from no address"))?;
    Ok(RequestInfo { id: observe::request_id(extensions), via: Via::Grpc, address: peer.address })
}

fn to_status(error: Error) -> Status {
    super::log_if_the_hubs_fault(&error);
    status::from_error(error)
}

fn incoming<T: Send + 'static>(messages: Streaming<T>) -> Items<T> {
    Box::pin(messages.map(|message| message.map_err(|broken| status::to_error(&broken))))
}

fn outgoing<T: Into<M>, M>(items: impl Stream<Item = Result<T>> + Send + 'static) -> Outgoing<M> {
    Box::pin(items.map(|item| item.map(Into::into).map_err(to_status)))
}

/// The answer of a method that has nothing to say.
fn done<T: Default>((): ()) -> T {
    T::default()
}

pub(crate) async fn serve(hub: Arc<Hub>, listener: TcpListener) -> anyhow::Result<()> {
    let (connections, grpc) = (tls::accept(listener, hub.clone())?, Grpc(hub));
    let (reporter, health) = tonic_health::server::health_reporter();
    for name in [
        "Access",
        "AgentContext",
        "ApiTokens",
        "Audit",
        "Campaigns",
        "Console",
        "Enrolment",
        "Events",
        "Fleet",
        "Inbox",
        "Jobs",
        "NodeLink",
        "Policy",
        "Publishing",
        "Repositories",
        "Schedules",
        "Shell",
        "Triggers",
        "Upkeep",
        "Webhooks",
    ] {
        reporter.set_service_status(format!("muster.v1.{name}"), tonic_health::ServingStatus::Serving).await;
    }
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(muster_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(proto::access_server::AccessServer::new(grpc.clone()))
        .add_service(proto::agent_context_server::AgentContextServer::new(grpc.clone()))
        .add_service(proto::api_tokens_server::ApiTokensServer::new(grpc.clone()))
        .add_service(proto::audit_server::AuditServer::new(grpc.clone()))
        .add_service(proto::campaigns_server::CampaignsServer::new(grpc.clone()))
        .add_service(proto::triggers_server::TriggersServer::new(grpc.clone()))
        .add_service(proto::console_server::ConsoleServer::new(grpc.clone()))
        .add_service(
            proto::enrolment_server::EnrolmentServer::new(grpc.clone()).max_decoding_message_size(64 << 10),
        )
        .add_service(proto::events_server::EventsServer::new(grpc.clone()))
        .add_service(proto::fleet_server::FleetServer::new(grpc.clone()))
        .add_service(proto::inbox_server::InboxServer::new(grpc.clone()))
        .add_service(proto::jobs_server::JobsServer::new(grpc.clone()))
        .add_service(proto::node_link_server::NodeLinkServer::new(grpc.clone()))
        .add_service(proto::policy_server::PolicyServer::new(grpc.clone()))
        .add_service(proto::publishing_server::PublishingServer::new(grpc.clone()))
        .add_service(proto::repositories_server::RepositoriesServer::new(grpc.clone()))
        .add_service(proto::schedules_server::SchedulesServer::new(grpc.clone()))
        .add_service(proto::shell_server::ShellServer::new(grpc.clone()))
        .add_service(proto::upkeep_server::UpkeepServer::new(grpc.clone()))
        .add_service(proto::webhooks_server::WebhooksServer::new(grpc.clone()));
    let server = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .max_concurrent_streams(MAX_CALLS_ON_A_CONNECTION)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME);
    let routes = routes.prepare();
    let observed = tower::service_fn(move |request| observe::grpc(request, routes.clone()));
    Ok(server.serve_with_incoming(observed, connections).await?)
}
