//! The gRPC services. Every method starts by finding out who calls, and asks `authorize` about the call.

mod console;

use crate::access::http::{Via, Visitor};

use crate::Hub;
use crate::access::people::Principal;
use crate::access::tls::{Connections, Peer, PeerKey};
use crate::access::{Action, Resource, authorize};
use crate::storage::store::StoreError;
use muster_common::client::connect::{PING_INTERVAL, PING_TIMEOUT};
use muster_common::fleet::role::Role;
use muster_common::git::transfer;
use muster_proto::v1::{
    PackChunk, access_server::AccessServer, console_server::ConsoleServer, enrolment_server::EnrolmentServer,
    fleet_server::FleetServer, jobs_server::JobsServer, node_link_server::NodeLinkServer,
    policy_server::PolicyServer, publishing_server::PublishingServer,
    repositories_server::RepositoriesServer, schedules_server::SchedulesServer, shell_server::ShellServer,
    upkeep_server::UpkeepServer,
};
use muster_proto::v1::{
    api_tokens_server::ApiTokensServer, audit_server::AuditServer, events_server::EventsServer,
    webhooks_server::WebhooksServer,
};
use std::pin::Pin;
use std::sync::Arc;
use tokio::io::AsyncRead;
use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status};

/// Several for each slot of the largest node.
const MAX_CALLS_ON_A_CONNECTION: u32 = 8192;
/// What a caller may send on one call, and on all of them, before the hub has read it. Each is several chunks of a log.
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 16 << 20;
const MAX_FRAME: u32 = 256 << 10;

/// Implements every service. Cloning it gives a stream something to own.
#[derive(Clone)]
pub(crate) struct Services(pub Arc<Hub>);

pub(crate) type Answer<T> = Result<Response<T>, Status>;
pub(crate) type Items<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

impl std::ops::Deref for Services {
    type Target = Hub;

    fn deref(&self) -> &Hub {
        &self.0
    }
}

pub(crate) async fn serve(hub: Arc<Hub>, connections: Connections) -> anyhow::Result<()> {
    let services = Services(hub);
    let (reporter, health) = tonic_health::server::health_reporter();
    for name in [
        "Access",
        "ApiTokens",
        "Audit",
        "Console",
        "Enrolment",
        "Events",
        "Fleet",
        "Jobs",
        "NodeLink",
        "Policy",
        "Publishing",
        "Repositories",
        "Schedules",
        "Shell",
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
    let server = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .max_concurrent_streams(MAX_CALLS_ON_A_CONNECTION)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(MAX_FRAME)
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(AccessServer::new(services.clone()))
        .add_service(ApiTokensServer::new(services.clone()))
        .add_service(AuditServer::new(services.clone()))
        .add_service(EventsServer::new(services.clone()))
        .add_service(WebhooksServer::new(services.clone()))
        .add_service(ConsoleServer::new(services.clone()))
        .add_service(EnrolmentServer::new(services.clone()).max_decoding_message_size(64 << 10))
        .add_service(FleetServer::new(services.clone()))
        .add_service(SchedulesServer::new(services.clone()))
        .add_service(JobsServer::new(services.clone()))
        .add_service(NodeLinkServer::new(services.clone()))
        .add_service(PolicyServer::new(services.clone()))
        .add_service(PublishingServer::new(services.clone()))
        .add_service(ShellServer::new(services.clone()))
        .add_service(UpkeepServer::new(services.clone()))
        .add_service(RepositoriesServer::new(services.clone()))
        .serve_with_incoming(connections);
    tokio::select! {
        served = server => Ok(served?),
        never = services.run_schedules() => match never {},
    }
}

/// Somebody whose role allowed a call.
pub(crate) struct Caller {
    pub(crate) principal: Principal,
    pub(crate) key: Arc<PeerKey>,
    pub(crate) via: Via,
    pub(crate) revocations: tokio::sync::watch::Receiver<()>,
}

impl std::ops::Deref for Caller {
    type Target = Principal;

    fn deref(&self) -> &Principal {
        &self.principal
    }
}

pub(crate) fn address_of<T>(request: &Request<T>) -> Result<std::net::IpAddr, Status> {
    let peer = request.extensions().get::<Peer>();
    peer.map(|peer| peer.address).ok_or_else(|| Status::internal("the call came from no address"))
}

impl Services {
    pub(crate) async fn admit<T>(&self, request: Request<T>, action: Action) -> Result<(Caller, T), Status> {
        let (caller, content) = self.identify(request).await?;
        authorize(&caller, action, Resource::Hub).map(|()| (caller, content))
    }

    /// Every method but enrolment's gets at its request through this.
    pub(crate) async fn identify<T>(&self, request: Request<T>) -> Result<(Caller, T), Status> {
        let (key, via) = match request.extensions().get::<Visitor>() {
            Some(visitor) => (Some(visitor.key()), visitor.via),
            None => (request.extensions().get::<Peer>().and_then(|peer| peer.key.clone()), Via::Grpc),
        };
        let key =
            key.ok_or_else(|| Status::unauthenticated("this call needs a client certificate from this hub"))?;
        self.throttles.request(&key.sha256)?;
        self.store.check_leading()?;
        let revocations = self.revocations.subscribe();
        let principal = self.holder_of(&key).await?;
        if via != Via::Grpc && principal.role == Role::Node {
            return Err(Status::permission_denied("a node calls only over gRPC"));
        }
        // TLS checked this only when the connection was made.
        if key.expires < jiff::Timestamp::now().as_second() {
            return Err(Status::unavailable("the certificate has expired, and must be renewed"));
        }
        Ok((Caller { principal, key, via, revocations }, request.into_inner()))
    }

    pub(crate) async fn holder_of(&self, key: &PeerKey) -> Result<Principal, Status> {
        if key.api_token.is_some() {
            return self.holder_of_api_token(&key.sha256).await;
        }
        let holder = self.store.key_holder(&key.sha256).await?;
        holder
            .ok_or_else(|| Status::unauthenticated("this key has been revoked; ask an admin for a new token"))
    }

    /// Fails once the caller has lost a right. A client that asks again then gets what it may still have.
    async fn check_rights_kept(&self, caller: &Caller) -> Result<(), Status> {
        match self.holder_of(&caller.key).await?.has_rights_of(caller) {
            true => Ok(()),
            false => Err(Status::unavailable("your rights have changed; ask again")),
        }
    }

    /// Answers with a stream, which breaks off the moment that its reader loses a right.
    pub(crate) fn streamed<T: Send + 'static>(
        &self,
        mut caller: Caller,
        items: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> Answer<Items<T>> {
        let (services, mut items) = (self.clone(), Box::pin(items));
        let place = (caller.role != Role::Node)
            .then(|| self.throttles.open_stream(&caller.name, caller.via != Via::Grpc))
            .transpose()?;
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            let _place = place;
            loop {
                let next = tokio::select! {
                    biased;
                    _ = caller.revocations.changed() => None,
                    item = items.next() => Some(item),
                };
                match next {
                    None => services.check_rights_kept(&caller).await?,
                    Some(Some(item)) => yield item?,
                    Some(None) => break,
                }
            }
        })))
    }
}

pub(crate) fn pack_chunks(
    pack: String,
    reader: impl AsyncRead + Unpin,
) -> impl Stream<Item = Result<PackChunk, Status>> {
    transfer::pieces(reader)
        .map(move |data| Ok(PackChunk { pack: pack.clone(), data: data.map_err(StoreError::from)? }))
}

/// Writes the rest of an upload to a file. `first` is the data that came along with its header.
pub(crate) async fn receive_file(
    hub: &Hub,
    first: Vec<u8>,
    rest: impl Stream<Item = Result<Vec<u8>, Status>> + Unpin,
) -> Result<tempfile::TempPath, Status> {
    let mut incoming = hub.repositories.incoming()?;
    let mut pieces = tokio_stream::once(Ok(first)).chain(rest);
    while let Some(piece) = pieces.next().await {
        incoming.append(&piece?).await.map_err(StoreError::from)?;
    }
    Ok(incoming.finish().await.map_err(StoreError::from)?)
}

/// Sees work through even if the caller hangs up, where stopping half way would leave two things disagreeing.
pub(crate) async fn to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Result<T, Status> {
    tokio::spawn(work).await.map_err(|error| Status::internal(error.to_string()))?
}
