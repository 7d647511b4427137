//! The requests that make jobs. Each front end and each schedule goes through these.

use super::{RequestKey, Submitter};
use crate::access::audit::{AuditTarget, valid_id, valid_list, valid_word};
use crate::access::{Action, Actor};
use crate::background::to_completion;
use muster_common::base::ids::{JobId, SecretName};
use muster_common::base::text::count;
use muster_common::base::wire;
use muster_common::config::job_file::{MAX_VARIANTS, Options};
use muster_common::job::Job;
use muster_common::{Result, require};
use muster_proto::v1::{ContinueRequest, RetryRequest, SubmitRequest};
use std::sync::Arc;

impl Submitter {
    pub(crate) async fn submit(self: &Arc<Self>, caller: &Actor, request: SubmitRequest) -> Result<Job> {
        let (key, queue) = (RequestKey::new(caller, &request.request_key, &request), request.queue);
        let target = AuditTarget::named(&key.id)
            .with("isolation", request.spec.as_ref().and_then(|spec| valid_word(&spec.isolation)))
            .with("secrets", request.spec.as_ref().and_then(|spec| valid_list::<SecretName>(&spec.secrets)));
        let spec = async {
            let mut spec = wire::required(request.spec, "spec")?;
            require!(spec.revision.is_none(), "only the hub sets `revision`; Continue asks for one");
            if let Some(prefix) = &spec.after {
                spec.after = Some(self.store.job_for(caller, Action::ReadJob, prefix).await?.job.id.into());
            }
            Ok((spec.try_into()?, None))
        };
        caller.audited(Action::SubmitJob, target, Box::pin(self.accept(caller, key, queue, spec))).await
    }

    pub(crate) async fn submit_variants(
        self: &Arc<Self>,
        caller: &Actor,
        requests: Vec<SubmitRequest>,
    ) -> Result<Vec<Job>> {
        require!(requests.len() <= MAX_VARIANTS as usize, "one task has at most {MAX_VARIANTS} variants");
        let (submitter, caller) = (self.clone(), caller.clone());
        to_completion(async move {
            let variants = requests.into_iter().map(|request| submitter.submit(&caller, request));
            submitter.all_or_none(&caller, variants.collect()).await
        })
        .await
    }

    /// Submits the variants of one task in turn. If one is refused, those before it are cancelled. After a transient
    /// error they stay, for the repeat to find.
    pub(crate) async fn all_or_none(
        &self,
        caller: &Actor,
        variants: Vec<impl Future<Output = Result<Job>>>,
    ) -> Result<Vec<Job>> {
        let mut jobs = Vec::new();
        for variant in variants {
            match variant.await {
                Ok(job) => jobs.push(job),
                Err(refusal) if jobs.is_empty() || refusal.is_transient() => return Err(refusal),
                Err(refusal) => {
                    let note = format!(
                        "The hub has cancelled the {} already submitted.",
                        count(jobs.len(), "variant")
                    );
                    let by = caller.name.clone();
                    self.fleet
                        .apply(move |fleet, now| jobs.iter().for_each(|job| fleet.cancel(&job.id, &by, now)))
                        .await?;
                    return Err(refusal.hint_below(note));
                }
            }
        }
        Ok(jobs)
    }

    pub(crate) async fn retry(self: &Arc<Self>, caller: &Actor, request: RetryRequest) -> Result<Job> {
        let key = RequestKey::new(caller, &request.request_key, &request);
        let target = AuditTarget::named(&key.id).with("of", valid_id(&request.id));
        let work = self.accept(caller, key, request.queue, self.retry_of(caller, &request));
        caller.audited(Action::RetryJob, target, Box::pin(work)).await
    }

    /// The job that a message becomes once the agent that it was for has gone.
    pub(crate) async fn follow_up(
        self: &Arc<Self>,
        caller: &Actor,
        id: &JobId,
        prompt: String,
        request_key: String,
    ) -> Result<Job> {
        let request =
            ContinueRequest { id: id.to_string(), prompt, request_key, queue: true, ..Default::default() };
        let key = RequestKey::new(caller, &request.request_key, &request);
        let target = AuditTarget::named(&key.id).with("of", Some(id));
        let spec = async { Ok((Box::pin(self.continuation_or_new(caller, request)).await?, None)) };
        caller.audited(Action::ContinueJob, target, Box::pin(self.accept(caller, key, true, spec))).await
    }

    pub(crate) async fn continue_job(
        self: &Arc<Self>,
        caller: &Actor,
        request: ContinueRequest,
    ) -> Result<Job> {
        let (key, queue) = (RequestKey::new(caller, &request.request_key, &request), request.queue);
        let target = AuditTarget::named(&key.id).with("of", valid_id(&request.id));
        let spec = async {
            let changes = Options::of_changes(request.changes.as_deref())?;
            Ok((changes.change(Box::pin(self.continuation(caller, request, None)).await?)?, None))
        };
        caller.audited(Action::ContinueJob, target, Box::pin(self.accept(caller, key, queue, spec))).await
    }
}
