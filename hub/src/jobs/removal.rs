//! Erases jobs and repositories, on the hub and on the nodes.

use crate::access::ownership::{Ownership, Scope};
use crate::api::grpc::Services;
use crate::fleet::JobRecord;
use crate::fleet::rows::summaries::{Cursor, JobFilter};
use crate::jobs::retention;
use crate::repos::rows::RepositoryRow;
use crate::storage::blobs::Key;
use muster_common::base::ids::{JobId, random_id};
use muster_common::base::wire;
use muster_proto::v1::{Hello, Removal, SweepOrder, hub_message::Message};
use std::time::Duration;
use tokio::task::JoinSet;
use tonic::Status;

/// A node that takes longer still erases. The answer just does not wait for it.
const NODE_TIMEOUT: Duration = Duration::from_secs(10);
/// A larger database is not rewritten, since deleted rows are overwritten in any case.
const MAX_BYTES_TO_REWRITE: u64 = 64 << 20;

fn check_has_ended(record: &JobRecord) -> Result<(), Status> {
    let (job, id) = (&record.job, &record.job.id);
    let why = match &job.node {
        _ if !job.state.has_ended() => format!("is still {}; `muster cancel {id}` stops it", job.state),
        Some(node) if record.is_active() => {
            format!("may still run on {node}; wait for that node, or run `muster node revoke {node}`")
        }
        _ if job.is_publishing() => format!("is being published; `muster wait {id}` waits for that"),
        _ => return Ok(()),
    };
    Err(Status::failed_precondition(format!("job {id} {why}")))
}

impl Services {
    pub(crate) async fn remove_job(&self, id: &JobId) -> Result<Removal, Status> {
        let no_new_jobs = self.retention.exclude_new_jobs().await;
        let record = self.stored_job(id).await?;
        check_has_ended(&record)?;
        let followers =
            wire::strings(self.store.jobs_mentioning(&format!(r#""after":"{id}""#), id).await?).join(" ");
        if !followers.is_empty() {
            return Err(Status::failed_precondition(format!(
                "later jobs hold the work of job {id}; to remove them too, run: muster rm {followers} {id}"
            )));
        }
        let (mut blobs, mut notes) = (Vec::new(), Vec::new());
        for (key, kind) in retention::blobs_of(&record) {
            match self.store.jobs_mentioning(key.0.rsplit('/').next().unwrap_or_default(), id).await?.first()
            {
                None => blobs.push(key),
                Some(other) if kind == "snapshots" => notes.push(format!(
                    "the --dirty snapshot of job {id} stays until job {other}, which has it too, is removed"
                )),
                // The work is that of the job that this one followed, or has passed to one that retried it.
                Some(_) => {}
            }
        }
        notes.extend(published_note(&record));
        self.store.remove_jobs(&[(id.clone(), Ownership::from(&record.job))], &blobs).await?;
        drop(no_new_jobs);
        let order = SweepOrder { removed_jobs: vec![id.to_string()], ..Default::default() };
        self.finish_removal(order, notes).await
    }

    pub(crate) async fn erase_repository(
        &self,
        RepositoryRow { id, .. }: &RepositoryRow,
    ) -> Result<Removal, Status> {
        let no_new_jobs = self.retention.exclude_new_jobs().await;
        for schedule in self.store.schedules().await? {
            if Ownership::from(&schedule).repository.as_ref() == Some(id) {
                let name = schedule.name;
                return Err(Status::failed_precondition(format!(
                    "a schedule runs on repository {id}; first run `muster schedule rm {name}`"
                )));
            }
        }
        let (mut jobs, mut blobs, mut before) = (Vec::new(), Vec::<Key>::new(), i64::MAX);
        let filter = JobFilter { repository: Some(id.to_string()), ..Default::default() };
        while let page = self.store.search_jobs(&Scope::All, &filter, Cursor::Before(before), 50).await?
            && let Some(last) = page.last()
        {
            before = last.sequence;
            for record in &page {
                check_has_ended(record)?;
                jobs.push((record.job.id.clone(), Ownership::from(&record.job)));
                blobs.extend(retention::blobs_of(record).into_iter().map(|(key, _)| key));
            }
        }
        self.store.remove_jobs(&jobs, &blobs).await?;
        self.store.remove_repository(id).await?;
        drop(no_new_jobs);
        self.revocations.send_replace(());
        self.repositories.remove_cache(id).await?;
        let removed_jobs = jobs.into_iter().map(|(id, _)| id.into()).collect();
        self.finish_removal(
            SweepOrder { removed_jobs, removed_repositories: vec![id.to_string()], ..Default::default() },
            Vec::new(),
        )
        .await
    }

    async fn finish_removal(&self, order: SweepOrder, mut notes: Vec<String>) -> Result<Removal, Status> {
        if !retention::remove_discarded(self).await? {
            notes.push(
                "a backup is being made, so the files stay until `muster gc` or the next sweep".to_owned(),
            );
        }
        self.store.purge(MAX_BYTES_TO_REWRITE).await?;
        let mut asked = JoinSet::new();
        for node in self.fleet.apply(|fleet, _| fleet.node_names()).await? {
            let (services, ticket) = (self.clone(), random_id());
            let message = Message::Sweep(SweepOrder { ticket: ticket.clone(), ..order.clone() });
            asked.spawn(async move {
                let failure = services.sweepers.ask(&node, ticket, message, NODE_TIMEOUT).await?.failure?;
                Some(format!("node {node} could not erase its part: {failure}"))
            });
        }
        notes.extend(asked.join_all().await.into_iter().flatten());
        Ok(Removal { jobs: order.removed_jobs, notes })
    }

    /// What a node still has of that which was removed while it was away.
    pub(crate) async fn removed_among(&self, hello: &Hello) -> Result<SweepOrder, Status> {
        let mut order = SweepOrder::default();
        for id in &hello.kept_jobs {
            order.removed_jobs.extend(self.store.is_job_removed(&id.parse()?).await?.then(|| id.clone()));
        }
        for id in &hello.repositories {
            order
                .removed_repositories
                .extend(self.store.is_repository_removed(&id.parse()?).await?.then(|| id.clone()));
        }
        Ok(order)
    }
}

fn published_note(JobRecord { job, .. }: &JobRecord) -> Option<String> {
    let is_published =
        job.publication.as_ref()?.state == muster_common::job::publish::PublicationState::Published;
    is_published.then(|| format!("the branch {} stays on the forge; delete it there", job.branch()))
}
