//! Frees the logs, packs and conversations of jobs that ended long ago.
//!
//! Only what an expired job names is freed, or a pack or Git LFS object that the hub has on record, and only if no job
//! needs it. A blob that this module has not heard of stays.

use super::Retention;
use crate::background::Background;
use crate::fleet::JobRecord;
use crate::storage::blobs::Key;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::sql;
use jiff::Timestamp;
use muster_common::base::disk::add_freed;
use muster_common::job::JobState;
use muster_proto::v1::{Sweep, SweepRequest};
use serde_json::Value;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

const MAX_PAUSE: Duration = Duration::from_secs(6 * 3600);
const MAX_FIRST_PAUSE: Duration = Duration::from_secs(600);
/// How long an upload may wait for the submit or the report that names it.
const TIME_TO_BE_NAMED: Duration = Duration::from_secs(3600);

/// From anywhere in the record, so that a field which [`JobRecord::blobs`] does not know still keeps its blob.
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

impl Retention {
    pub(crate) fn keep_sweeping(self: &Arc<Self>, background: &mut Background) {
        let pause =
            self.settings.keep_logs.min(self.settings.keep_results).clamp(Duration::from_secs(1), MAX_PAUSE);
        let retention = self.clone();
        background.repeat("freeing old jobs", pause.min(MAX_FIRST_PAUSE), pause, move || {
            let retention = retention.clone();
            async move {
                let Sweep { freed, failure, .. } = sweep(&retention, SweepRequest::default()).await;
                freed
                    .iter()
                    .for_each(|total| tracing::info!(total.count, total.bytes, "freed old {}", total.kind));
                // A sweep reads every job, so a failed one waits for its usual time.
                failure.iter().for_each(|failure| tracing::warn!("cannot free what is old: {failure}"));
                Ok(())
            }
        });
    }
}

pub(super) async fn sweep(retention: &Retention, request: SweepRequest) -> Sweep {
    let _one_at_a_time = retention.sweeping.lock().await;
    let now = crate::clock::now();
    let before = |setting| {
        now.checked_sub(request.older_than_ms.map_or(setting, Duration::from_millis))
            .unwrap_or(Timestamp::MIN)
    };
    let mut sweeper = Sweeper {
        retention,
        now,
        dry_run: request.dry_run,
        logs_before: before(retention.settings.keep_logs),
        results_before: before(retention.settings.keep_results),
        uploads_before: before(TIME_TO_BE_NAMED).max(now - TIME_TO_BE_NAMED),
        busy: HashSet::new(),
        collected: HashMap::new(),
        expired: BTreeMap::new(),
        needed: HashSet::new(),
        report: Sweep::default(),
    };
    let failure = sweeper.run().await.err().map(|error| error.to_string());
    Sweep { failure, ..sweeper.report }
}

struct Sweeper<'a> {
    retention: &'a Retention,
    now: Timestamp,
    dry_run: bool,
    logs_before: Timestamp,
    results_before: Timestamp,
    uploads_before: Timestamp,
    /// The repositories with a job that may be uploading now.
    busy: HashSet<muster_common::base::ids::RepositoryId>,
    /// When the work of a job was collected as a part of a later one's on its branch.
    collected: HashMap<muster_common::base::ids::JobId, Timestamp>,
    /// The blobs that expired jobs name, and those that other jobs do.
    expired: BTreeMap<String, &'static str>,
    needed: HashSet<String>,
    report: Sweep,
}

impl Sweeper<'_> {
    async fn run(&mut self) -> Result<(), muster_common::Error> {
        // Before the jobs, so that each pack's job is among those that are visited.
        let (repositories, packs) =
            (&self.retention.repositories, self.retention.repositories.private_packs().await?);
        let newest = self.visit_jobs_after(0).await?;
        for pack in &packs {
            if pack.added_at < self.uploads_before(&pack.repository).as_millisecond() {
                self.expired.entry(Key::pack(&pack.id).0).or_insert(if pack.is_snapshot {
                    "snapshots"
                } else {
                    "results"
                });
            }
        }
        let storage = &self.retention.storage;
        let old =
            sql("SELECT blob FROM uploads WHERE added_at < $1").integer(self.uploads_before.as_millisecond());
        self.expired.extend(storage.db.all(old, |row| Ok((row.get(0)?, "attachments"))).await?);
        let items = crate::jobs::context::all_items(storage).await?;
        self.needed.extend(items.iter().flat_map(|item| item.files()).map(|file| file.blob.clone()));
        let freed = self.free_blobs(newest).await?;
        storage
            .db
            .write(vec![sql("DELETE FROM uploads WHERE EXISTS (SELECT 1 FROM freed WHERE name = blob)")])
            .await?;
        let packs = repositories.private_packs().await?;
        let mut kept = HashMap::<_, Vec<_>>::new();
        for pack in packs.iter().filter(|pack| !freed.contains(&Key::pack(&pack.id).0)) {
            kept.entry(&pack.repository).or_default().push(pack);
        }
        for id in repositories.repository_ids().await? {
            let before = self.uploads_before(&id);
            for (object, blob) in
                repositories.unneeded_lfs(&id, &kept.remove(&id).unwrap_or_default(), before).await?
            {
                let size = self.retention.storage.blobs.size(&blob).await?;
                if self.dry_run || repositories.free_lfs(&id, &object, &blob, before).await? {
                    add_freed(&mut self.report.freed, "lfs_objects", size);
                }
            }
            if !self.dry_run {
                repositories.compact(&id).await?;
            }
        }
        if !self.dry_run {
            self.retention.storage.freed.remove_discarded().await?;
        }
        Ok(())
    }

    /// `--older-than` does not shorten the time for a job that is running.
    fn uploads_before(&self, repository: &muster_common::base::ids::RepositoryId) -> Timestamp {
        if self.busy.contains(repository) { self.now - 24 * TIME_TO_BE_NAMED } else { self.uploads_before }
    }

    /// Returns the newest job's sequence.
    async fn visit_jobs_after(&mut self, sequence: i64) -> StoreResult<i64> {
        let (store, mut before, mut newest) = (&self.retention.store, i64::MAX, sequence);
        loop {
            let mut page = store.all().jobs_before(before, &[], None).await?;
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
        let (logs, mut jobs, mut sizes) = (&self.retention.logs, Vec::new(), Vec::new());
        for record in page.iter().filter(|record| has_ended_before(record, self.logs_before)) {
            if let size @ 1.. = logs.log_size(&record.job.id).await? {
                jobs.push(record.job.id.clone());
                sizes.push(size);
            }
        }
        if !self.dry_run && !jobs.is_empty() {
            logs.free_logs(&jobs, self.now).await?;
        }
        sizes.into_iter().for_each(|size| add_freed(&mut self.report.freed, "logs", size));
        Ok(())
    }

    async fn sort_blobs(&mut self, record: &JobRecord) -> StoreResult<()> {
        self.busy.extend(
            record
                .job
                .spec
                .source
                .iter()
                .filter(|_| record.is_active())
                .map(|source| source.repository.clone()),
        );
        if !self.has_expired(record).await? {
            self.needed.extend(whatever_may_name_a_blob(record)?);
            return Ok(());
        }
        for (key, kind) in record.blobs() {
            if self.retention.storage.freed.blob_freed_at(&key).await?.is_none() {
                self.expired.insert(key.0, kind);
            }
        }
        Ok(())
    }

    async fn has_expired(&mut self, record: &JobRecord) -> StoreResult<bool> {
        let job = &record.job;
        let mut collected_at = self.collected.remove(&job.id);
        let own = match job.state.has_ended() && (!job.work.is_empty() || job.branch_of != job.id) {
            true => self.retention.store.collected_at(&job.id, &job.work).await?,
            false => None,
        };
        // A branch only moves forward, and later jobs are visited first.
        if let Some((earlier, at)) =
            job.spec.after.clone().zip(own.or(collected_at)).filter(|_| job.branch_of != job.id)
        {
            self.collected.insert(earlier, at);
        }
        collected_at = own.or(collected_at.filter(|_| job.work.side_branches.is_empty()));
        // A checkpoint that is all there is of a job's work is uncollected work.
        if !has_ended_before(record, self.results_before) || job.unfinished_work().is_some() {
            return Ok(false);
        } else if job.work.is_empty() {
            // What a lost job did may yet turn up, and would build on these.
            return Ok(job.state != JobState::Lost);
        }
        if collected_at.is_none() {
            let mut size = 0;
            for pack in &record.result_packs {
                size += self.retention.storage.blobs.size(&Key::pack(pack)).await?;
            }
            add_freed(&mut self.report.kept, "uncollected_results", size);
        }
        Ok(collected_at.is_some_and(|at| at < self.results_before))
    }

    /// Returns their keys.
    async fn free_blobs(&mut self, newest: i64) -> StoreResult<HashSet<String>> {
        let (retention, mut keys, mut totals) = (self.retention, Vec::new(), self.report.freed.clone());
        let mut sized = Vec::new();
        for (key, kind) in std::mem::take(&mut self.expired) {
            if !self.needed.contains(&key) {
                let key = Key(key);
                sized.push((retention.storage.blobs.size(&key).await?, kind, key));
            }
        }
        if sized.is_empty() {
            return Ok(HashSet::new());
        }
        // Submits wait only for this last look, at the jobs that have come since the first.
        let _freeing = retention.freeing.write().await;
        self.visit_jobs_after(newest).await?;
        let going = HashSet::<&String>::from_iter(
            sized.iter().map(|(_, _, key)| &key.0).filter(|key| !self.needed.contains(*key)),
        );
        let staying = retention
            .repositories
            .private_packs()
            .await?
            .into_iter()
            .filter(|pack| !going.contains(&Key::pack(&pack.id).0));
        self.needed.extend(staying.filter_map(|pack| Some(Key::pack(&pack.base?).0)));
        for (size, kind, key) in sized.into_iter().filter(|(_, _, key)| !self.needed.contains(&key.0)) {
            add_freed(&mut totals, kind, size);
            keys.push(key);
        }
        if !self.dry_run {
            retention.storage.freed.free_blobs(&keys, self.now).await?;
        }
        self.report.freed = totals;
        Ok(keys.into_iter().map(|key| key.0).collect())
    }
}

fn has_ended_before(record: &JobRecord, moment: Timestamp) -> bool {
    !record.is_active() && record.job.finished_at.is_some_and(|at| at < moment)
}
