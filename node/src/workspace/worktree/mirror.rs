//! The node's copy of each repository's shared objects, which jobs borrow. One is only ever removed whole.

use crate::base::folders::{self, Folders};
use anyhow::{Context, Result};
use muster_common::base::files;
use muster_common::base::ids::{AttemptId, PackId, RepositoryId};
use muster_common::git::transfer::Incoming;
use muster_common::git::{compact, objects};
use muster_proto::v1::FetchSourceRequest;
use muster_proto::v1::node_link_client::NodeLinkClient;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tempfile::TempPath;
use tokio::sync::OwnedMutexGuard;
use tonic::transport::Channel;

pub(super) type HubLink = NodeLinkClient<Channel>;

/// Of the packs that a mirror has had. For an earlier one the hub is asked, and sends nothing.
const MAX_LISTED: usize = 256;

pub(crate) struct Mirrors {
    folder: PathBuf,
    pub(super) scratch: PathBuf,
    /// In memory, so that a killed daemon leaves no stale lock.
    updating: Mutex<HashMap<PathBuf, Arc<tokio::sync::Mutex<()>>>>,
}

impl Mirrors {
    pub(crate) fn new(folders: &Folders) -> Self {
        Self { folder: folders.mirrors.clone(), scratch: folders.scratch.clone(), updating: Mutex::default() }
    }

    pub(crate) fn repositories(&self) -> Vec<RepositoryId> {
        let mirrors = folders::entries(&self.folder).unwrap_or_default();
        mirrors.iter().filter_map(|mirror| mirror.file_name()?.to_str()?.parse().ok()).collect()
    }

    pub(crate) fn objects(&self, repository: &RepositoryId) -> PathBuf {
        self.folder.join(repository.as_str()).join("objects")
    }

    /// Each under its hash. No job sees this folder, so it may hold those of results and snapshots too.
    pub(crate) fn lfs_objects(&self, repository: &RepositoryId) -> PathBuf {
        self.folder.join(repository.as_str()).join("lfs")
    }

    fn lock_of(&self, folder: &Path) -> Arc<tokio::sync::Mutex<()>> {
        self.updating.lock().entry(folder.to_owned()).or_default().clone()
    }

    pub(super) async fn lock(&self, folder: &Path) -> OwnedMutexGuard<()> {
        self.lock_of(folder).lock_owned().await
    }

    /// The mirror's folder, which no update looks at while the guard lives. `None` during one.
    pub(crate) fn try_lock(&self, repository: &RepositoryId) -> Option<(OwnedMutexGuard<()>, PathBuf)> {
        Some((
            self.lock_of(&self.objects(repository)).try_lock_owned().ok()?,
            self.folder.join(repository.as_str()),
        ))
    }

    /// Fetches the packs that the mirror lacks, up to `needed`. Jobs that start together share one transfer.
    /// If the hub is at fault, the error is a [`tonic::Status`].
    pub(crate) async fn update(
        &self,
        hub: &HubLink,
        attempt: &AttemptId,
        repository: &RepositoryId,
        needed: &PackId,
    ) -> Result<()> {
        let objects = self.objects(repository);
        let updating = Arc::new(self.lock(&objects).await);
        folders::mark_used(&self.folder.join(repository.as_str()));
        folders::create_open(&self.lfs_objects(repository))?;
        let list = objects.with_file_name("packs");
        let packs = String::from_utf8_lossy(&files::read_if_present(&list)?.unwrap_or_default()).into_owned();
        let mut packs: Vec<String> =
            packs.lines().filter(|line| line.parse::<PackId>().is_ok()).map(str::to_owned).collect();
        if packs.iter().any(|pack| pack == needed.as_str()) {
            return Ok(());
        }
        packs.drain(..packs.len().saturating_sub(MAX_LISTED));
        [objects.clone(), objects.join("pack")].iter().try_for_each(|folder| folders::create_open(folder))?;
        let request = FetchSourceRequest {
            attempt: Some(attempt.into()),
            after: packs.last().cloned(),
            repository: Some(repository.to_string()),
            ..Default::default()
        };
        for (pack, file) in self.download(hub, request).await? {
            packs.push(pack.into());
            let (objects, list, packs, updating) =
                (objects.clone(), list.clone(), packs.join("\n"), updating.clone());
            let quarantine = tempfile::tempdir_in(&self.scratch)?;
            crate::base::blocking(move || {
                // The lock must outlast this even if the job that wanted it is cancelled.
                let _updating = updating;
                objects::index_pack(&file, quarantine.path(), &[&objects])?;
                objects::move_packs(quarantine.path(), &objects)?;
                files::write_durably(&list, packs.as_bytes())
            })
            .await?;
        }
        if !packs.is_empty() && packs.iter().all(|pack| pack != needed.as_str()) {
            // It came in a merged pack, which is listed under the last of those that it replaces.
            packs.insert(packs.len().saturating_sub(1), needed.to_string());
            crate::base::blocking(move || files::write_durably(&list, packs.join("\n").as_bytes())).await?;
        }
        self.compact_later(objects);
        Ok(())
    }

    fn compact_later(&self, objects: PathBuf) {
        if compact::is_due(&objects)
            && let Ok(alone) = self.lock_of(&objects.join("pack")).try_lock_owned()
        {
            let scratch = self.scratch.clone();
            // A thread of its own, since a daemon that is stopping need not wait for it.
            std::thread::spawn(move || {
                let _alone = alone;
                compact::folder(&objects, &scratch)
                    .unwrap_or_else(|error| tracing::warn!("cannot merge a mirror's packs: {error:#}"));
            });
        }
    }

    /// A snapshot or an inherited result goes to its job's folder, and never into the mirror.
    pub(crate) async fn fetch_private(
        &self,
        hub: &HubLink,
        request: FetchSourceRequest,
        destination: &Path,
    ) -> Result<()> {
        let (_, file) = self.download(hub, request).await?.pop().context("the hub sent no pack")?;
        file.persist(destination)?;
        folders::set_mode(destination, 0o644)
    }

    async fn download(&self, hub: &HubLink, request: FetchSourceRequest) -> Result<Vec<(PackId, TempPath)>> {
        let mut chunks = hub.clone().fetch_source(request).await?.into_inner();
        let mut packs = Vec::new();
        let mut next = chunks.message().await?;
        while let Some(pack) = next.as_ref().map(|chunk| chunk.pack.clone()) {
            let mut incoming = Incoming::new(&self.scratch)?;
            while let Some(chunk) = next.take_if(|chunk| chunk.pack == pack) {
                incoming.append(&chunk.data).await?;
                next = chunks.message().await?;
            }
            packs.push((pack.try_into()?, incoming.finish().await?));
        }
        Ok(packs)
    }
}
