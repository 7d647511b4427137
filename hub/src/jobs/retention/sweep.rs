//! Frees the logs, packs and conversations of jobs that ended long ago.
//!
//! Only what an expired job names is ever freed, and only if no other job needs it. A blob that this module has not
//! heard of stays.

use super::Retention;
use crate::background::Background;
use crate::fleet::JobRecord;
use crate::storage::blobs::Key;
use crate::storage::db::StoreResult;
use jiff::Timestamp;
use muster_common::base::disk::add_freed;
use muster_common::job::JobState;
use muster_proto::v1::{Sweep, SweepRequest};
use serde_json::Value;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

const MAX_PAUSE: Duration = Duration::from_secs(6 * 3600);
const MAX_FIRST_PAUSE: Duration = Duration::from_secs(600);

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
    /// The blobs that expired jobs name, and those that other jobs do.
    expired: BTreeMap<String, &'static str>,
    needed: HashSet<String>,
    report: Sweep,
}

impl Sweeper<'_> {
    async fn run(&mut self) -> StoreResult<()> {
        let newest = self.visit_jobs_after(0).await?;
        self.free_blobs(newest).await?;
        if self.dry_run { Ok(()) } else { self.retention.storage.freed.remove_discarded().await.map(drop) }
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
        // A checkpoint that is all there is of a job's work is uncollected work.
        if !has_ended_before(record, self.results_before) || job.unfinished_work().is_some() {
            return Ok(false);
        } else if job.work.is_empty() {
            // What a lost job did may yet turn up, and would build on these.
            return Ok(job.state != JobState::Lost);
        }
        let collected_at = self.retention.store.collected_at(&job.id, &job.work).await?;
        if collected_at.is_none() {
            let mut size = 0;
            for pack in &record.result_packs {
                size += self.retention.storage.blobs.size(&Key::pack(pack)).await?;
            }
            add_freed(&mut self.report.kept, "uncollected_results", size);
        }
        Ok(collected_at.is_some_and(|at| at < self.results_before))
    }

    async fn free_blobs(&mut self, newest: i64) -> StoreResult<()> {
        let (retention, mut keys, mut totals) = (self.retention, Vec::new(), self.report.freed.clone());
        let mut sized = Vec::new();
        for (key, kind) in std::mem::take(&mut self.expired) {
            if !self.needed.contains(&key) {
                let key = Key(key);
                sized.push((retention.storage.blobs.size(&key).await?, kind, key));
            }
        }
        if sized.is_empty() {
            return Ok(());
        }
        // Submits wait only for this last look, at the jobs that have come since the first.
        let _freeing = retention.freeing.write().await;
        self.visit_jobs_after(newest).await?;
        for (size, kind, key) in sized.into_iter().filter(|(_, _, key)| !self.needed.contains(&key.0)) {
            add_freed(&mut totals, kind, size);
            keys.push(key);
        }
        if !self.dry_run {
            retention.storage.freed.free_blobs(&keys, self.now).await?;
        }
        self.report.freed = totals;
        Ok(())
    }
}

fn has_ended_before(record: &JobRecord, moment: Timestamp) -> bool {
    !record.is_active() && record.job.finished_at.is_some_and(|at| at < moment)
}
