//! The audit log. Every method that changes something does its work inside [`Services::audited`].
//!
//! An entry is on disk no later than its change, with the outcome `unknown`, and gets its outcome afterwards. It holds
//! no error message, since one may repeat what the caller typed.

mod targets;

pub(crate) use targets::{AuditTarget, AuditedRequest, AuditedResponse};

use crate::access::Action;
use crate::access::people::Principal;
use crate::access::scope;
use crate::access::{Resource, authorize};
use crate::api::grpc::{Answer, Caller, Services};
use crate::storage::store::AuditRow;
use jiff::Timestamp;
use muster_common::base::text::shorten;
use muster_common::base::wire;
use muster_common::fleet::audit::{Outcome, Via};
use muster_common::fleet::role::Role;
use muster_common::require;
use muster_proto::v1::{self as proto, audit_server::Audit};
use tonic::{Request, Response, Status};

const DEFAULT_PAGE: u32 = 100;
const MAX_PAGE: u32 = 1000;
const MAX_TEXT: usize = 500;

/// How a request came in.
pub(crate) struct Origin {
    through: Via,
    api_token: Option<String>,
}

impl From<Via> for Origin {
    fn from(through: Via) -> Self {
        Self { through, api_token: None }
    }
}

/// When an entry reaches the disk.
#[derive(Clone, Copy, PartialEq)]
enum Writing {
    /// Before the work starts, or else the work is refused.
    First,
    /// In the same commit as the job that the work submits, so that a submit waits for one flush and not three.
    WithTheJob,
    /// Before the work, which goes ahead regardless: it is what frees a full disk.
    IfPossible,
}

impl Services {
    /// Takes the place of [`Self::admit`], and records the call.
    pub(crate) async fn audited<T: AuditedRequest, A: AuditedResponse, W: Future<Output = Answer<A>>>(
        &self,
        action: Action,
        request: Request<T>,
        work: impl FnOnce(Caller, T) -> W,
    ) -> Answer<A> {
        let (caller, content) = self.identify(request).await?;
        let origin = Origin { through: caller.via, api_token: caller.key.api_token.clone() };
        let entry = self.entry(&caller, origin, action.name(), content.subject(&caller.name)).await;
        match authorize(&caller, action, Resource::Hub) {
            Ok(()) if caller.role == Role::Viewer && !self.throttles.may_add_entry(&caller.name) => {
                Err(Status::resource_exhausted(
                    "a viewer has made too many such calls; wait a minute, and try again",
                ))
            }
            Ok(()) => self.recorded(entry, work(caller, content)).await,
            Err(denial) => Err(self.denied(entry, denial)),
        }
    }

    pub(crate) async fn entry(
        &self,
        actor: &Principal,
        Origin { through, api_token }: Origin,
        action: &'static str,
        AuditTarget { mut target, detail, is_start_of_job_id }: AuditTarget,
    ) -> Entry {
        if is_start_of_job_id && let Ok(record) = self.find_job(&scope(actor), &target).await {
            target = record.job.id.into();
        }
        let writing = match action {
            "job.submit" | "job.retry" | "job.continue" => Writing::WithTheJob,
            "hub.gc" | "job.cancel" | "job.remove" | "repository.remove" => Writing::IfPossible,
            _ => Writing::First,
        };
        let row = AuditRow {
            id: self.store.next_audit_id(),
            at: Timestamp::now().as_millisecond(),
            actor: actor.name.clone(),
            role: actor.role,
            through,
            api_token,
            action,
            target: shorten(&target, MAX_TEXT),
            detail: shorten(&detail, MAX_TEXT),
            outcome: Outcome::Unknown,
        };
        Entry { row, writing }
    }

    pub(crate) async fn recorded<A: AuditedResponse>(
        &self,
        Entry { mut row, writing }: Entry,
        work: impl Future<Output = Answer<A>>,
    ) -> Answer<A> {
        let write = async |row: AuditRow| {
            self.store.queue_audit(row);
            if writing == Writing::WithTheJob { Ok(()) } else { self.store.flush_audit().await }
        };
        let answer = match write(row.clone()).await {
            Err(error) if writing == Writing::First => Err(error.into()),
            _ => work.await,
        };
        row.outcome = Outcome::of(&answer);
        row.target = answer.as_ref().ok().and_then(|made| made.get_ref().id()).unwrap_or(row.target);
        // If this fails the entry stays queued, and the change has been made all the same.
        let _ = write(row).await;
        answer
    }

    pub(crate) fn denied(&self, Entry { row, .. }: Entry, denial: Status) -> Status {
        if self.throttles.may_add_entry(&row.actor) {
            self.store.queue_audit(AuditRow { outcome: Outcome::Denied, ..row });
        }
        denial
    }
}

/// One that is not in the log yet.
pub(crate) struct Entry {
    row: AuditRow,
    writing: Writing,
}

#[tonic::async_trait]
impl Audit for Services {
    async fn list(&self, request: Request<proto::ListAuditRequest>) -> Answer<proto::ListAuditResponse> {
        let (_, filter) = self.admit(request, Action::ReadAdministration).await?;
        let limit = filter.limit.unwrap_or(DEFAULT_PAGE);
        require!((1..=MAX_PAGE).contains(&limit), "a page has 1 to {MAX_PAGE} entries");
        filter.outcome.as_deref().map(|outcome| wire::word::<Outcome>(outcome, "outcome")).transpose()?;
        // What is on disk can still be read if this fails.
        let _ = self.store.flush_audit().await;
        let mut entries = self.store.audit(&filter, limit + 1).await?;
        let has_more = entries.len() > limit as usize;
        entries.truncate(limit as usize);
        let next = entries.last().map(|entry| entry.id).filter(|_| has_more);
        Ok(Response::new(proto::ListAuditResponse { entries, next }))
    }
}
