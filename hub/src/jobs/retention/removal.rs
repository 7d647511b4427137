//! Erases jobs and repositories, on the hub and on the nodes.

use super::Retention;
use crate::access::audit::AuditTarget;
use crate::access::ownership::Ownership;
use crate::access::{Action, Actor, authorize};
use crate::background::to_completion;
use crate::fleet::JobRecord;
use crate::fleet::rows::summaries::{Cursor, JobFilter};
use crate::repos::rows::RepositoryRow;
use crate::storage::blobs::Key;
use muster_common::base::ids::{JobId, RepositoryId, random_id};
use muster_common::base::wire;
use muster_common::fleet::feature::Feature;
use muster_common::{Error, Kind};
use muster_proto::v1::hub_message::Message;
use muster_proto::v1::{Hello, Removal, SweepOrder};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;

/// A node that takes longer still erases. The answer just does not wait for it.
const NODE_TIMEOUT: Duration = Duration::from_secs(10);
/// A larger database is not rewritten, since deleted rows are overwritten in any case.
const MAX_BYTES_TO_REWRITE: u64 = 64 << 20;

fn check_has_ended(record: &JobRecord) -> Result<(), Error> {
    let (job, id) = (&record.job, &record.job.id);
    let why = match &job.node {
        _ if !job.state.has_ended() => format!("is still {}; `muster cancel {id}` stops it", job.state),
        Some(node) if record.is_active() => {
            format!("may still run on {node}; wait for that node, or run `muster node revoke {node}`")
        }
        _ if job.is_publishing() => format!("is being published; `muster wait {id}` waits for that"),
        _ => return Ok(()),
    };
    Err(Error::refused(format!("job {id} {why}")))
}

impl Retention {
    pub(crate) async fn remove_job(self: &Arc<Self>, caller: &Actor, id: &str) -> Result<Removal, Error> {
        caller
            .audited(Action::RemoveJob, self.store.audit_target(caller, id).await, async {
                let (retention, id) =
                    (self.clone(), self.store.job_for(caller, Action::RemoveJob, id).await?.job.id);
                let caller = caller.clone();
                to_completion(async move { retention.erase_job(caller, &id).await }).await
            })
            .await
    }

    pub(crate) async fn remove_repository(
        self: &Arc<Self>,
        caller: &Actor,
        id: &str,
    ) -> Result<Removal, Error> {
        caller
            .audited(Action::RemoveRepository, AuditTarget::valid::<RepositoryId>(id), async {
                // As for a job, one that the caller may not see is as if it did not exist.
                let hide = |error: Error| {
                    if error.kind() == Kind::Denied { error.with_kind(Kind::NotFound) } else { error }
                };
                let row = self
                    .repositories
                    .repository_for(caller, Action::ReadRepository, id)
                    .await
                    .map_err(hide)?;
                authorize(caller, Action::RemoveRepository, &row)?;
                let (retention, caller) = (self.clone(), caller.clone());
                to_completion(async move { retention.erase_repository(caller, &row).await }).await
            })
            .await
    }

    async fn erase_job(&self, caller: Actor, id: &JobId) -> Result<Removal, Error> {
        let no_new_jobs = self.freeing.write().await;
        let record = self.store.get(id).await?;
        check_has_ended(&record)?;
        let followers = wire::strings(self.store.jobs_linked_to(id.as_str(), id).await?).join(" ");
        if !followers.is_empty() {
            return Err(Error::refused(format!("later jobs hold the work of job {id}"))
                .hint(format!("to remove them too, run: muster rm {followers} {id}")));
        }
        let (mut blobs, mut notes) = (Vec::new(), Vec::new());
        for (key, kind) in record.blobs() {
            match self.store.jobs_linked_to(&key.0, id).await?.first() {
                None => blobs.push(key),
                Some(other) if kind == "snapshots" => notes.push(format!(
                    "the --dirty snapshot of job {id} stays until job {other}, which has it too, is removed"
                )),
                // The work is that of the job that this one followed, or has passed to one that retried it.
                Some(_) => {}
            }
        }
        notes.extend(published_note(&record));
        self.remove_jobs(&[(id.clone(), Ownership::from(&record.job))], &blobs).await?;
        drop(no_new_jobs);
        let order = SweepOrder { removed_jobs: vec![id.to_string()], ..Default::default() };
        self.finish_removal(caller, order, notes).await
    }

    async fn erase_repository(
        &self,
        caller: Actor,
        RepositoryRow { id, .. }: &RepositoryRow,
    ) -> Result<Removal, Error> {
        let no_new_jobs = self.freeing.write().await;
        (self.check_unused)(self.storage.db.clone(), id.clone()).await?;
        let (mut jobs, mut blobs, mut before) = (Vec::new(), Vec::<Key>::new(), i64::MAX);
        let filter = JobFilter { repositories: vec![id.to_string()], ..Default::default() };
        while let page = self.store.all().search_jobs(&filter, Cursor::Before(before), 50).await?
            && let Some(last) = page.last()
        {
            before = last.sequence;
            for record in &page {
                check_has_ended(record)?;
                jobs.push((record.job.id.clone(), Ownership::from(&record.job)));
                blobs.extend(record.blobs().into_iter().map(|(key, _)| key));
            }
        }
        self.remove_jobs(&jobs, &blobs).await?;
        self.repositories.erase(id).await?;
        drop(no_new_jobs);
        let removed_jobs = jobs.into_iter().map(|(id, _)| id.into()).collect();
        self.finish_removal(
            caller,
            SweepOrder { removed_jobs, removed_repositories: vec![id.to_string()], ..Default::default() },
            Vec::new(),
        )
        .await
    }

    async fn finish_removal(
        &self,
        caller: Actor,
        order: SweepOrder,
        mut notes: Vec<String>,
    ) -> Result<Removal, Error> {
        if !self.storage.freed.remove_discarded().await? {
            notes.push(
                "a backup is being made, so the files stay until `muster gc` or the next sweep".to_owned(),
            );
        }
        self.storage.db.purge(MAX_BYTES_TO_REWRITE).await?;
        let mut asked = JoinSet::new();
        let nodes = self.fleet.apply(move |fleet, _| {
            Vec::from_iter(fleet.node_names().into_iter().map(|node| {
                (
                    fleet.check_feature(&node, Feature::Removal),
                    caller.sees_team(fleet.team_of_node(&node)),
                    node,
                )
            }))
        });
        for (is_able, is_visible, node) in nodes.await? {
            if let Err(too_old) = is_able {
                notes.extend(is_visible.then(|| format!("{too_old}, and it will erase its part")));
                continue;
            }
            let (sweepers, ticket) = (self.sweepers.clone(), random_id());
            let message = Message::Sweep(SweepOrder { ticket: ticket.clone(), ..order.clone() });
            asked.spawn(async move {
                let failure = sweepers.ask(&node, ticket, message, NODE_TIMEOUT).await?.failure?;
                is_visible.then(|| format!("node {node} could not erase its part: {failure}"))
            });
        }
        notes.extend(asked.join_all().await.into_iter().flatten());
        Ok(Removal { jobs: order.removed_jobs, notes })
    }

    /// What a node still has of that which was removed while it was away.
    pub(crate) async fn removed_among(&self, hello: &Hello) -> Result<SweepOrder, Error> {
        let mut order = SweepOrder::default();
        for id in &hello.kept_jobs {
            order.removed_jobs.extend(self.is_job_removed(&id.parse()?).await?.then(|| id.clone()));
        }
        for id in &hello.repositories {
            order
                .removed_repositories
                .extend(self.repositories.is_removed(&id.parse()?).await?.then(|| id.clone()));
        }
        Ok(order)
    }
}

fn published_note(JobRecord { job, .. }: &JobRecord) -> Option<String> {
    let is_published =
        job.publication.as_ref()?.state == muster_common::job::publish::PublicationState::Published;
    is_published.then(|| format!("the branch {} stays on the forge; delete it there", job.branch()))
}
