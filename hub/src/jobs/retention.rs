//! Frees the logs, packs and conversations of jobs that ended long ago.
//!
//! Only what an expired job names is ever freed, and only if no other job needs it. A blob that this module has not
//! heard of stays.

use crate::Hub;
use crate::access::ownership::Scope;
use crate::fleet::JobRecord;
use crate::storage::blobs::Key;
use crate::storage::store::{Store, StoreResult};
use jiff::Timestamp;
use muster_common::base::disk::pile_up;
use muster_common::job::JobState;
use muster_proto::v1::{Sweep, SweepRequest};
use serde_json::Value;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Mutex, RwLock, RwLockReadGuard};
use tonic::Status;

const MAX_PAUSE: Duration = Duration::from_secs(6 * 3600);
const MAX_FIRST_PAUSE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Retention {
    sweeping: Mutex<()>,
    freeing: RwLock<()>,
}

impl Retention {
    /// Nothing is freed while this lives. Hold it from finding that a blob is there until a job that names it is saved.
    pub(crate) async fn hold(&self) -> RwLockReadGuard<'_, ()> {
        self.freeing.read().await
    }

    /// No job is stored while this lives.
    pub(crate) async fn exclude_new_jobs(&self) -> tokio::sync::RwLockWriteGuard<'_, ()> {
        self.freeing.write().await
    }
}

/// Fails if the blob has been freed.
pub(crate) async fn check_kept(store: &Store, key: &Key, what: &str) -> Result<(), Status> {
    let Some(at) = store.blob_freed_at(key).await? else { return Ok(()) };
    Err(Status::failed_precondition(format!(
        "the hub freed {what} at {at:.0}, for its age (`keep_results`); work that a job left had been pulled or published by then"
    )))
}

/// The blobs that the job's result is read from, or that it starts from, each with its kind.
pub(crate) fn blobs_of(record: &JobRecord) -> Vec<(Key, &'static str)> {
    let job = &record.job;
    let snapshot = job.spec.source.iter().flat_map(|source| &source.snapshot);
    let results = record.result_packs.iter().chain(job.inherited.iter().map(|inherited| &inherited.pack));
    let results = results.chain(&record.checkpoints.pack);
    let conversations =
        record.conversation.iter().chain(&record.continued).chain(&record.checkpoints.conversation);
    (results.map(|pack| (Key::pack(pack), "results")))
        .chain(snapshot.map(|snapshot| (Key::pack(&snapshot.pack), "snapshots")))
        .chain(conversations.map(|key| (Key(key.clone()), "conversations")))
        .collect()
}

/// From anywhere in the record, so that a field which [`blobs_of`] does not know still keeps its blob.
fn whatever_may_name_a_blob(record: &JobRecord) -> StoreResult<Vec<String>> {
    let (mut keys, mut values) = (Vec::new(), vec![serde_json::to_value(record)?]);
    while let Some(value) = values.pop() {
        match value {
            Value::Array(items) => values.extend(items),
            Value::Object(fields) => values.extend(fields.into_iter().map(|(_, value)| value)),
            Value::String(text) if text != record.job.id.as_str() => {
                keys.extend(Key::named_by(&text).map(|key| key.0))
            }
            _ => {}
        }
    }
    Ok(keys)
}

/// Sweeps for as long as the hub runs.
pub(crate) async fn keep_sweeping(hub: Arc<Hub>) {
    let shortest = hub.settings.keep_logs.min(hub.settings.keep_results);
    let pause = shortest.clamp(Duration::from_secs(1), MAX_PAUSE);
    tokio::time::sleep(pause.min(MAX_FIRST_PAUSE)).await;
    loop {
        let Sweep { freed, failure, .. } = sweep(&hub, SweepRequest::default()).await;
        freed.iter().for_each(|pile| tracing::info!(pile.count, pile.bytes, "freed old {}", pile.kind));
        failure.iter().for_each(|failure| tracing::warn!("cannot free what is old: {failure}"));
        tokio::time::sleep(pause).await;
    }
}

pub(crate) async fn sweep(hub: &Hub, request: SweepRequest) -> Sweep {
    let _one_at_a_time = hub.retention.sweeping.lock().await;
    let now = Timestamp::now();
    let before = |setting| {
        now.checked_sub(request.older_than_ms.map_or(setting, Duration::from_millis))
            .unwrap_or(Timestamp::MIN)
    };
    let mut sweeper = Sweeper {
        hub,
        now,
        dry_run: request.dry_run,
        logs_before: before(hub.settings.keep_logs),
        results_before: before(hub.settings.keep_results),
        expired: BTreeMap::new(),
        needed: HashSet::new(),
        report: Sweep::default(),
    };
    let failure = sweeper.run().await.err().map(|error| error.to_string());
    Sweep { failure, ..sweeper.report }
}

struct Sweeper<'a> {
    hub: &'a Hub,
    now: Timestamp,
    dry_run: bool,
    logs_before: Timestamp,
    results_before: Timestamp,
    /// The blobs that expired jobs name, and those that other jobs do.
    expired: BTreeMap<String, &'static str>,
    needed: HashSet<String>,
    report: Sweep,
}

impl Sweeper<'_> {
    async fn run(&mut self) -> StoreResult<()> {
        let newest = self.visit_jobs_after(0).await?;
        self.free_blobs(newest).await?;
        if self.dry_run { Ok(()) } else { remove_discarded(self.hub).await.map(drop) }
    }

    /// Returns the newest job's sequence.
    async fn visit_jobs_after(&mut self, sequence: i64) -> StoreResult<i64> {
        let (store, mut before, mut newest) = (&self.hub.store, i64::MAX, sequence);
        loop {
            let mut page = store.jobs_before(&Scope::All, before, &[], None).await?;
            page.retain(|record| record.sequence > sequence);
            let (Some(first), Some(last)) = (page.first(), page.last()) else { return Ok(newest) };
            (newest, before) = (newest.max(first.sequence), last.sequence);
            self.free_logs(&page).await?;
            for record in &page {
                self.sort_blobs(record).await?;
            }
        }
    }

    async fn free_logs(&mut self, page: &[JobRecord]) -> StoreResult<()> {
        let (store, mut jobs, mut sizes) = (&self.hub.store, Vec::new(), Vec::new());
        for record in page.iter().filter(|record| has_ended_before(record, self.logs_before)) {
            if let size @ 1.. = store.log_size(&record.job.id).await? {
                jobs.push(record.job.id.clone());
                sizes.push(size);
            }
        }
        if !self.dry_run && !jobs.is_empty() {
            store.free_logs(&jobs, self.now).await?;
        }
        sizes.into_iter().for_each(|size| pile_up(&mut self.report.freed, "logs", size));
        Ok(())
    }

    async fn sort_blobs(&mut self, record: &JobRecord) -> StoreResult<()> {
        if !self.has_expired(record).await? {
            self.needed.extend(whatever_may_name_a_blob(record)?);
            return Ok(());
        }
        for (key, kind) in blobs_of(record) {
            if self.hub.store.blob_freed_at(&key).await?.is_none() {
                self.expired.insert(key.0, kind);
            }
        }
        Ok(())
    }

    async fn has_expired(&mut self, record: &JobRecord) -> StoreResult<bool> {
        let job = &record.job;
        // A checkpoint that is all there is of a job's work is uncollected work.
        if !has_ended_before(record, self.results_before) || job.unfinished_work().is_some() {
            return Ok(false);
        } else if job.work.is_empty() {
            // What a lost job did may yet turn up, and would build on these.
            return Ok(job.state != JobState::Lost);
        }
        let collected_at = self.hub.store.collected_at(&job.id, &job.work).await?;
        if collected_at.is_none() {
            let mut size = 0;
            for pack in &record.result_packs {
                size += self.hub.blobs.size(&Key::pack(pack)).await?;
            }
            pile_up(&mut self.report.kept, "uncollected_results", size);
        }
        Ok(collected_at.is_some_and(|at| at < self.results_before))
    }

    async fn free_blobs(&mut self, newest: i64) -> StoreResult<()> {
        let (hub, mut keys, mut piles) = (self.hub, Vec::new(), self.report.freed.clone());
        let mut sized = Vec::new();
        for (key, kind) in std::mem::take(&mut self.expired) {
            if !self.needed.contains(&key) {
                let key = Key(key);
                sized.push((hub.blobs.size(&key).await?, kind, key));
            }
        }
        if sized.is_empty() {
            return Ok(());
        }
        // Submits wait only for this last look, at the jobs that have come since the first.
        let _freeing = hub.retention.freeing.write().await;
        self.visit_jobs_after(newest).await?;
        for (size, kind, key) in sized.into_iter().filter(|(_, _, key)| !self.needed.contains(&key.0)) {
            pile_up(&mut piles, kind, size);
            keys.push(key);
        }
        if !self.dry_run {
            hub.store.free_blobs(&keys, self.now).await?;
        }
        self.report.freed = piles;
        Ok(())
    }
}

fn has_ended_before(record: &JobRecord, moment: Timestamp) -> bool {
    !record.is_active() && record.job.finished_at.is_some_and(|at| at < moment)
}

/// Deletes the files that the database has let go of. Returns false if a backup holds them for now.
pub(crate) async fn remove_discarded(Hub { store, blobs, .. }: &Hub) -> StoreResult<bool> {
    loop {
        let keys = store.discarded_blobs().await?;
        if keys.is_empty() || !blobs.remove_unless_held(&keys).await? {
            return Ok(keys.is_empty());
        }
        store.forget_discarded(&keys).await?;
    }
}
