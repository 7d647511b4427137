//! How an HTTP handler calls the services as a person, under the same roles, revocation and throttles as gRPC.

use crate::access::tls::PeerKey;
use jiff::Timestamp;
pub(crate) use muster_common::fleet::audit::Via;
use muster_proto::v1::ApiToken;
use std::sync::Arc;
use tonic::Request;

/// A person whose cookie or token an HTTP handler has checked: `services.get(visitor.request(message))`.
#[derive(Clone)]
pub(crate) struct Visitor {
    key: Arc<PeerKey>,
    pub via: Via,
}

impl Visitor {
    /// `key_sha256` names a row of `public_keys`. Each call looks it up afresh, so it fails once that is revoked.
    pub(crate) fn new(key_sha256: String, via: Via) -> Self {
        // Only a node's calls need the key itself, and none of those comes this way.
        let key = PeerKey {
            sha256: key_sha256,
            public_key: Vec::new(),
            certificate: Vec::new(),
            expires: i64::MAX,
            api_token: None,
        };
        Self { key: Arc::new(key), via }
    }

    /// The same for an API token, which has that hash.
    pub(crate) fn bearer(sha256: String, token: ApiToken) -> Self {
        let (public_key, certificate, expires) = (Vec::new(), Vec::new(), token.expires_at / 1000 + 1);
        let key = PeerKey { sha256, public_key, certificate, expires, api_token: Some(token.id) };
        Self { key: Arc::new(key), via: Via::Api }
    }

    /// For a stream, which is not looked up afresh.
    pub(crate) fn expires(&self) -> Timestamp {
        Timestamp::from_second(self.key.expires).unwrap_or(Timestamp::MAX)
    }

    pub(crate) fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.extensions_mut().insert(self.clone());
        request
    }

    pub(crate) fn key(&self) -> Arc<PeerKey> {
        self.key.clone()
    }
}
