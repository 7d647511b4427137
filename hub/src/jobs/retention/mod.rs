//! Frees what old jobs left behind, and erases jobs and repositories, on the hub and on its nodes.

mod gc;
mod removal;
mod rows;
mod sweep;

use super::Logs;
use crate::fleet::node_requests::Sweepers;
use crate::fleet::{Dispatcher, JobRecord, JobStore};
use crate::repos::Repositories;
use crate::storage::blobs::Key;
use crate::storage::{Db, Storage};
use futures_util::future::BoxFuture;
use muster_common::Error;
use muster_common::base::ids::RepositoryId;
use muster_common::config::settings::Settings;
use muster_common::job::spec::JobSpec;
use std::sync::Arc;
use tokio::sync::{Mutex, RwLock, RwLockReadGuard};

/// How a higher layer refuses the removal of a repository that it still needs.
pub(crate) type UseCheck = fn(Db, RepositoryId) -> BoxFuture<'static, muster_common::Result<()>>;

pub(crate) struct Retention {
    storage: Storage,
    store: JobStore,
    fleet: Dispatcher,
    logs: Arc<Logs>,
    repositories: Arc<Repositories>,
    sweepers: Arc<Sweepers>,
    settings: Arc<Settings>,
    check_unused: UseCheck,
    sweeping: Mutex<()>,
    /// No job is stored while somebody holds it for writing.
    freeing: RwLock<()>,
}

impl Retention {
    #[expect(clippy::too_many_arguments, reason = "each is a handle of another type")]
    pub(crate) fn new(
        storage: Storage,
        store: JobStore,
        fleet: Dispatcher,
        logs: Arc<Logs>,
        repositories: Arc<Repositories>,
        sweepers: Arc<Sweepers>,
        settings: Arc<Settings>,
        check_unused: UseCheck,
    ) -> Self {
        let (sweeping, freeing) = Default::default();
        Self {
            storage,
            store,
            fleet,
            logs,
            repositories,
            sweepers,
            settings,
            check_unused,
            sweeping,
            freeing,
        }
    }

    /// Nothing is freed while this lives. Keep it from finding that a blob is there until a job that names it is saved.
    pub(crate) async fn pin(&self) -> RwLockReadGuard<'_, ()> {
        self.freeing.read().await
    }

    /// Fails if something that the job would start from has been freed.
    pub(crate) async fn check_start_is_kept(
        &self,
        spec: &JobSpec,
        earlier: Option<&JobRecord>,
    ) -> Result<(), Error> {
        if let Some(snapshot) = spec.source.as_ref().and_then(|source| source.snapshot.as_ref()) {
            self.storage
                .freed
                .check_kept(&Key::pack(&snapshot.pack), "the snapshot of uncommitted changes")
                .await?;
        }
        let Some(JobRecord { job, result_packs, conversation, continued, .. }) = earlier else {
            return Ok(());
        };
        let own = result_packs.last().filter(|_| job.work.commit.is_some());
        if let Some(pack) = own.or(job.inherited.as_ref().map(|inherited| &inherited.pack)) {
            self.storage.freed.check_kept(&Key::pack(pack), &format!("the result of job {}", job.id)).await?;
        }
        if let Some(key) = conversation.clone().or(continued.clone()).filter(|_| spec.continues) {
            self.storage.freed.check_kept(&Key(key), &format!("the conversation of job {}", job.id)).await?;
        }
        Ok(())
    }
}
