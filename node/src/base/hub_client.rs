//! The node's connection to its hub.

use anyhow::Result;
use muster_common::base::backoff::Backoff;
use muster_common::client::connect;
use muster_common::client::credentials::Credentials;
use muster_proto::v1::node_link_client::NodeLinkClient;
use tokio::sync::watch;
use tonic::transport::Channel;

/// Its clones share the connection, which is replaced whenever the certificate is.
#[derive(Clone)]
pub(crate) struct HubClient(watch::Sender<Channel>);

impl HubClient {
    pub(crate) fn new(credentials: &Credentials) -> Result<Self> {
        Ok(Self(watch::Sender::new(connect::authenticated(credentials)?)))
    }

    pub(crate) fn use_credentials(&self, credentials: &Credentials) -> Result<()> {
        self.0.send_replace(connect::authenticated(credentials)?);
        Ok(())
    }

    pub(crate) fn channel(&self) -> Channel {
        self.0.borrow().clone()
    }

    pub(crate) fn link(&self) -> NodeLinkClient<Channel> {
        // One message carries a new assignment for each free slot.
        NodeLinkClient::new(self.channel()).max_decoding_message_size(usize::MAX)
    }
}

/// Tries for as long as the hub is away.
pub(crate) async fn retry_while_unavailable<T, F: Future<Output = Result<T>>>(
    fetch: impl Fn() -> F,
) -> Result<T> {
    let mut backoff = Backoff::default();
    loop {
        match fetch().await.map_err(anyhow::Error::downcast::<tonic::Status>) {
            Ok(fetched) => return Ok(fetched),
            Err(Ok(status)) if connect::is_transient(&status) => backoff.pause().await,
            Err(error) => return Err(error.map_or_else(|other| other, |status| connect::explain(&status))),
        }
    }
}
