//! Finds out who makes a request. Every operation takes the [`Actor`] that comes of it.

use super::audit::AuditLog;
use super::people::{People, Principal};
use super::throttle::Throttles;
use crate::storage::Db;
use jiff::Timestamp;
use muster_common::base::ids::{Name, random_id};
use muster_common::fleet::audit::Via;
use muster_common::fleet::role::Role;
use muster_common::{Error, Result};
use std::net::{IpAddr, Ipv4Addr};
use std::pin::Pin;
use std::sync::Arc;
use tokio::sync::watch;
use tokio_stream::{Stream, StreamExt};

pub(crate) type Items<T> = Pin<Box<dyn Stream<Item = Result<T>> + Send>>;

/// What a caller has proved that it holds. Only a TLS client has `public_key` and `certificate`.
#[derive(Default)]
pub(crate) struct PeerKey {
    pub public_key: Vec<u8>,
    pub sha256: String,
    pub certificate: Vec<u8>,
    /// In seconds since the epoch.
    pub expires: i64,
    /// Set if `sha256` is that of an API token: its id.
    pub api_token: Option<String>,
}

/// How a request came in.
#[derive(Clone)]
pub(crate) struct RequestInfo {
    /// The id by which the logs know it.
    pub id: String,
    pub via: Via,
    /// Behind a reverse proxy, this is the proxy's.
    pub address: IpAddr,
}

impl RequestInfo {
    /// For what the hub does by itself.
    pub(crate) fn internal(via: Via) -> Self {
        Self { id: random_id(), via, address: Ipv4Addr::UNSPECIFIED.into() }
    }
}

/// Authentication, with each person's own credentials: API tokens and sessions of the console.
pub(crate) struct Access {
    pub(super) db: Db,
    pub(super) people: People,
    pub throttles: Throttles,
    pub audit: AuditLog,
}

/// A person or a node, in one request.
#[derive(Clone)]
pub(crate) struct Actor {
    principal: Principal,
    pub key: Arc<PeerKey>,
    pub request: RequestInfo,
    pub(super) access: Arc<Access>,
    revocations: watch::Receiver<()>,
}

impl std::ops::Deref for Actor {
    type Target = Principal;

    fn deref(&self) -> &Principal {
        &self.principal
    }
}

impl Access {
    pub(crate) fn new(db: Db, people: People, audit: AuditLog, max_request_rate: u32) -> Self {
        Self { db, people, throttles: Throttles::new(max_request_rate), audit }
    }

    pub(crate) async fn identify(self: &Arc<Self>, key: Arc<PeerKey>, request: RequestInfo) -> Result<Actor> {
        self.throttles.request(&key.sha256)?;
        self.db.check_leading()?;
        let revocations = self.people.watch_revocations();
        let principal = self.holder_of(&key).await?;
        if request.via != Via::Grpc && principal.role == Role::Node {
            return Err(Error::denied("a node calls only over gRPC"));
        }
        // TLS checked this only when the connection was made.
        if key.expires < crate::clock::now().as_second() {
            return Err(Error::unavailable("the certificate has expired, and must be renewed"));
        }
        Ok(Actor { principal, key, request, access: self.clone(), revocations })
    }

    /// For the owner of a schedule, and for somebody who is just enrolling. Neither has shown a key.
    pub(crate) fn act_as(self: &Arc<Self>, principal: Principal, request: RequestInfo) -> Actor {
        let revocations = self.people.watch_revocations();
        Actor { principal, key: Arc::default(), request, access: self.clone(), revocations }
    }

    async fn holder_of(&self, key: &PeerKey) -> Result<Principal> {
        if key.api_token.is_some() {
            return self.holder_of_api_token(&key.sha256).await;
        }
        let holder = self.people.key_holder(&key.sha256).await?;
        holder
            .ok_or_else(|| {
                Error::unauthenticated("this key has been revoked")
                    .hint("ask an admin for a new token, or sign in again with `muster login URL`")
            })?
            .active()
    }
}

impl Actor {
    /// The same caller, with the rights that they have now.
    pub(crate) async fn refreshed(&self) -> Result<Self> {
        Ok(Self { principal: self.access.holder_of(&self.key).await?, ..self.clone() })
    }

    /// The team that a request names, which must exist. It is for the admins of the hub.
    pub(crate) async fn team_named(&self, name: Option<String>) -> Result<Option<Name>> {
        let Some(name) = name.map(Name::try_from).transpose()? else { return Ok(None) };
        self.access.people.check_team(&name).await.map(|()| Some(name))
    }

    pub(crate) fn expires(&self) -> Timestamp {
        Timestamp::from_second(self.key.expires).unwrap_or(Timestamp::MAX)
    }

    /// Returns once anybody's rights have shrunk since the request began, or since the last call.
    pub(crate) async fn rights_changed(&mut self) {
        // The sender lives in `self.access`.
        let _ = self.revocations.changed().await;
    }

    /// Returns once this caller has been revoked.
    pub(crate) async fn revoked(&mut self) -> Error {
        loop {
            self.rights_changed().await;
            if let Err(refusal) = self.refreshed().await {
                return refusal;
            }
        }
    }

    /// An answer in a stream, which breaks off the moment that this caller loses a right.
    pub(crate) fn stream<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> Result<Items<T>> {
        let (mut reader, mut items) = (self.clone(), Box::pin(items));
        let counted = match self.role {
            Role::Node => None,
            _ => Some(self.access.throttles.open_stream(&self.name, self.request.via != Via::Grpc)?),
        };
        Ok(Box::pin(async_stream::try_stream! {
            let _counted = counted;
            loop {
                let next = tokio::select! {
                    biased;
                    () = reader.rights_changed() => None,
                    item = items.next() => Some(item),
                };
                match next {
                    None => reader.check_rights_kept().await?,
                    Some(Some(item)) => yield item?,
                    Some(None) => break,
                }
            }
        }))
    }

    /// A client that asks again after this has failed gets what it may still have.
    async fn check_rights_kept(&self) -> Result<()> {
        match self.access.holder_of(&self.key).await?.has_rights_of(self) {
            true => Ok(()),
            false => Err(Error::unavailable("your rights have changed").hint("ask again")),
        }
    }
}
