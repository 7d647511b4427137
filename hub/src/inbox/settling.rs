//! Dismissing an entry, and rejecting a result.

use super::{Entry, Inbox, Subject};
use crate::access::audit::AuditTarget;
use crate::access::{Action, Actor};
use crate::fleet::JobRecord;
use crate::fleet::rows::needs;
use crate::fleet::rows::summaries::{Cursor, JobFilter};
use crate::storage::db::engine::{Statement, sql};
use muster_common::base::ids::Name;
use muster_common::base::text::quoted;
use muster_common::config::job_file::MAX_VARIANTS;
use muster_common::{Error, Result, refuse_unless};
use muster_proto::v1::InboxResponse;

fn dismissal(entry: &Entry) -> Statement {
    sql("INSERT INTO dismissals (subject, mark) VALUES ($1, $2) ON CONFLICT (subject) DO UPDATE SET mark = excluded.mark")
        .text(&entry.subject)
        .text(entry.mark.as_deref().unwrap_or_default())
}

impl Inbox {
    /// The job and the other variants of its task.
    async fn variants(&self, record: JobRecord) -> Result<Vec<JobRecord>> {
        let Some(group) = &record.job.spec.group else { return Ok(vec![record]) };
        let (group, submitter) = (Some(group.to_string()), Some(record.job.submitter.to_string()));
        let (filter, most) =
            (JobFilter { group, submitter, ..Default::default() }, 4 * MAX_VARIANTS as usize);
        let mut all = self.store.all().search_jobs(&filter, Cursor::Before(i64::MAX), most).await?;
        all.retain(|other| other.job.id != record.job.id);
        Ok([vec![record], all].concat())
    }

    /// Dismissing a job that is not in the inbox is no error, since somebody else may just have done so.
    pub(crate) async fn dismiss(&self, caller: &Actor, id: &str) -> Result<InboxResponse> {
        let subject = Subject::from(id);
        let target = match &subject {
            Subject::Job(id) => self.store.audit_target(caller, id).await,
            Subject::Trigger(name)
            | Subject::Campaign(name)
            | Subject::Schedule(name)
            | Subject::Node(name) => AuditTarget::valid::<Name>(name),
        };
        let work = async {
            let (id, statements) = match &subject {
                Subject::Job(id) => self.dismiss_job(caller, id).await?,
                other => (other.to_string(), self.dismiss_other(caller, other).await?),
            };
            self.db.write(statements).await?;
            Ok(InboxResponse { id, closed: Vec::new() })
        };
        caller.audited(Action::DismissJob, target, Box::pin(work)).await
    }

    async fn dismiss_job(&self, caller: &Actor, id: &str) -> Result<(String, Vec<Statement>)> {
        let record = self.store.job_for(caller, Action::DismissJob, id).await?;
        let (id, has_ended, state) = (record.job.id.clone(), record.job.state.has_ended(), record.job.state);
        if has_ended {
            let newest = self.store.newest_on_branch(record).await?.job;
            let ids = [&id].into_iter().chain(caller.may(Action::DismissJob, &newest).then_some(&newest.id));
            return Ok((id.to_string(), ids.map(|id| needs::clear_task(id, &[])).collect()));
        }
        let mut alike = self.variants(record).await?;
        alike.retain(|other| {
            other.job.id == id || (state == other.job.state && other.job.started_at.is_none())
        });
        let entries = self.of_unfinished(caller, alike).await?;
        refuse_unless!(
            !entries.is_empty(),
            "job {id} is {state}, and needs nobody; `muster cancel {id}` stops it"
        );
        Ok((id.into(), entries.iter().map(dismissal).collect()))
    }

    async fn dismiss_other(&self, caller: &Actor, subject: &Subject) -> Result<Vec<Statement>> {
        let campaigns = self.automations.campaigns(caller).await?;
        let entries = self.of_the_fleet(caller, &campaigns, true).await?;
        let mut statements =
            Vec::from_iter(entries.iter().filter(|entry| entry.subject == *subject).map(dismissal));
        if let Subject::Campaign(name) = subject
            && campaigns.iter().any(|one| one.name == *name)
        {
            for id in self.store.visible_to(caller)?.waiting_of(name).await? {
                let job = self.store.job_for(caller, Action::DismissJob, id.as_str()).await?.job;
                statements.push(needs::clear_task(&job.id, &[]));
            }
        }
        if statements.is_empty() {
            let absent = Error::not_found(format!("the inbox has no entry {}", quoted(&subject.to_string())));
            return Err(absent.hint("`muster inbox` lists them"));
        }
        Ok(statements)
    }

    /// It covers the task: the job's follow-ups, and its other variants. The results stay, and can still be pulled.
    pub(crate) async fn reject(&self, caller: &Actor, id: &str) -> Result<InboxResponse> {
        let work = async {
            refuse_unless!(
                matches!(Subject::from(id), Subject::Job(_)),
                "only a job can be rejected; `muster dismiss` takes any entry"
            );
            let record = self.store.job_for(caller, Action::RejectJob, id).await?;
            let (id, mut tasks) = (record.job.id.to_string(), Vec::new());
            for variant in self.variants(record).await? {
                let newest = self.store.newest_on_branch(variant).await?;
                let (job, id) = (&newest.job, &newest.job.id);
                crate::access::authorize(caller, Action::RejectJob, job)?;
                refuse_unless!(
                    job.state.has_ended(),
                    "job {id} is still {}; `muster cancel {id}` stops it",
                    job.state
                );
                tasks.push(newest);
            }
            let mut closed = Vec::new();
            for record in tasks {
                let id = record.job.id.clone();
                closed.extend(self.publisher.reject(caller, record).await?);
                self.store.clear_task(&id, &[]).await?;
            }
            Ok(InboxResponse { id, closed })
        };
        caller.audited(Action::RejectJob, self.store.audit_target(caller, id).await, Box::pin(work)).await
    }
}
