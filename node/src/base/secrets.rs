//! The secrets that a node keeps for its owners' jobs. The hub learns only their names.

use crate::Identity;
use crate::base::folders;
use anyhow::{Context, Result, ensure};
use muster_common::base::files;
use muster_common::base::home::{Daemon, Home};
use muster_common::base::sealing::SealingKey;
use muster_common::client::connect;
use muster_common::job::grant::{NodeSecret, Secret};
use muster_proto::v1::AnnounceSecretsRequest;
use muster_proto::v1::node_link_client::NodeLinkClient;
use std::path::PathBuf;

/// As many as a hub accepts from one node.
const MAX_SECRETS: usize = 256;

pub struct NodeSecrets {
    folder: PathBuf,
    pub(crate) key: SealingKey,
}

/// Authenticated with the value, so that moving a file gives nobody else the secret.
fn purpose(NodeSecret { owner, name }: &NodeSecret) -> String {
    format!("secret {name} of {owner}")
}

impl NodeSecrets {
    pub fn open(home: &Home) -> Result<Self> {
        let node = home.folder(Daemon::Node);
        files::create_private_folder(&node.join("secrets"))?;
        Ok(Self { folder: node.join("secrets"), key: SealingKey::read_or_create(&node.join("sealing.key"))? })
    }

    fn path(&self, NodeSecret { owner, name }: &NodeSecret) -> PathBuf {
        self.folder.join(format!("{name}@{owner}"))
    }

    pub fn list(&self) -> Vec<NodeSecret> {
        let read = |path: &PathBuf| {
            let (name, owner) = path.file_name()?.to_str()?.split_once('@')?;
            Some(NodeSecret { owner: owner.parse().ok()?, name: name.parse().ok()? })
        };
        let mut secrets: Vec<_> =
            folders::entries(&self.folder).unwrap_or_default().iter().filter_map(read).collect();
        secrets.sort();
        secrets
    }

    pub fn get(&self, which: &NodeSecret) -> Result<Option<Secret>> {
        let Some(sealed) = files::read_if_present(&self.path(which))? else { return Ok(None) };
        let plain = self.key.unseal(&purpose(which), &sealed);
        let secret = plain.and_then(|plain| serde_json::from_slice(&plain).ok());
        secret.map(Some).with_context(|| {
            format!("the secret {} cannot be decrypted; remove it, and set it again", which.name)
        })
    }

    pub fn set(&self, which: &NodeSecret, secret: &Secret) -> Result<()> {
        let kept = self.list();
        ensure!(
            kept.len() < MAX_SECRETS || kept.contains(which),
            "a node keeps at most {MAX_SECRETS} secrets"
        );
        files::write_durably(
            &self.path(which),
            &self.key.seal(&purpose(which), &serde_json::to_vec(secret)?)?,
        )
    }

    /// Returns whether it was there.
    pub fn remove(&self, which: &NodeSecret) -> Result<bool> {
        match std::fs::remove_file(self.path(which)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(false),
            removed => Ok(removed.and_then(|()| files::sync_folder(&self.folder)).map(|()| true)?),
        }
    }

    /// Tells the hub the names. The daemon does the same whenever it connects.
    pub async fn announce(&self, identity: &Identity) -> Result<()> {
        let request = AnnounceSecretsRequest { secrets: self.list().into_iter().map(Into::into).collect() };
        NodeLinkClient::new(connect::authenticated(&identity.credentials)?).announce_secrets(request).await?;
        Ok(())
    }
}
