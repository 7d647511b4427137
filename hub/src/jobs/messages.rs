//! What people say to a job's agent. A message that no agent of the job takes becomes a follow-up.

use super::{Retention, Submitter};
use crate::access::people::People;
use crate::access::policy::Policy;
use crate::access::{Access, Action, Actor, RequestInfo};
use crate::background::Task;
use crate::fleet::{Dispatcher, JobRecord, JobStore};
use crate::storage::db::Db;
use crate::storage::db::engine::sql;
use muster_common::base::ids::{self, JobId};
use muster_common::base::keys::sha256_hex;
use muster_common::fleet::audit::Via;
use muster_common::job::message::{self, ALLOW, Message};
use muster_common::job::{EXIT_OVER_BUDGET, Job, JobState};
use muster_common::{Error, Result};
use muster_proto::v1::{SayRequest, SayResponse};
use std::sync::Arc;
use std::time::Duration;

/// For rows that another hub wrote.
const LOOK_AGAIN: Duration = Duration::from_secs(60);

pub(crate) struct Messages {
    pub db: Db,
    pub store: JobStore,
    pub fleet: Dispatcher,
    pub access: Arc<Access>,
    pub people: People,
    pub policy: Policy,
    pub submitter: Arc<Submitter>,
    pub retention: Arc<Retention>,
}

fn digest_of(caller: &Actor, request_key: &str) -> Option<String> {
    Some(sha256_hex(format!("{} {request_key}", caller.name).as_bytes()))
}

impl Messages {
    pub(crate) fn has_had(job: &Job, caller: &Actor, request_key: &str) -> bool {
        let digest = digest_of(caller, request_key);
        job.messages.iter().any(|message| message.request_sha256 == digest)
    }

    pub(crate) async fn say(&self, caller: &Actor, request: SayRequest) -> Result<SayResponse> {
        let target = self.store.audit_target(caller, &request.id).await;
        caller.audited(Action::SayToJob, target, Box::pin(self.add(caller, Action::SayToJob, request))).await
    }

    pub(crate) async fn answer(&self, caller: &Actor, request: SayRequest) -> Result<SayResponse> {
        let target = self.store.audit_target(caller, &request.id).await;
        caller
            .audited(Action::AnswerJob, target, Box::pin(self.add(caller, Action::AnswerJob, request)))
            .await
    }

    async fn add(&self, caller: &Actor, action: Action, request: SayRequest) -> Result<SayResponse> {
        let key = if request.request_key.is_empty() { ids::random_id() } else { request.request_key };
        let request_sha256 = digest_of(caller, &key);
        let named = self.store.job_for(caller, action, &request.id).await?;
        message::check_text(&request.text).map_err(|fault| fault.in_field("text"))?;
        let (mut id, mut seen_question) = (named.job.id.clone(), None);
        loop {
            let record = self.store.job_for(caller, action, id.as_str()).await?;
            let said = |job: Job, is_follow_up| Ok(SayResponse { job: Some(job.into()), is_follow_up });
            if id == JobId::for_request(&caller.name, &key) {
                return said(record.job, true);
            } else if Self::has_had(&record.job, caller, &key) {
                return said(record.job, false);
            }
            muster_common::refuse_unless!(
                action == Action::AnswerJob
                    || record.job.state.has_ended()
                    || record.job.spec.tasks().next().is_some(),
                "job {id} has no agent to read a message"
            );
            // An answer must not pass on to a later question, which the person has not seen.
            let question = record.question_id();
            if action == Action::AnswerJob
                && question.is_none_or(|open| *seen_question.get_or_insert(open) != open)
            {
                muster_common::refuse_unless!(
                    record.job.spec.tasks().next().is_some(),
                    "job {id} has no agent, and so no open question; `muster logs {id}` shows its output"
                );
                return Err(Error::refused(format!("job {id} has no open question"))
                    .hint(format!("`muster say {id} TEXT` gives its agent a message")));
            }
            if record.job.state.has_ended() {
                if record.has_late_messages() {
                    self.follow_up(&id).await?;
                }
                match self.store.jobs_on_branch_after(&record.job.branch_of, record.sequence).await?.pop() {
                    Some(newest) => id = newest.job.id,
                    None => {
                        return said(self.submitter.follow_up(caller, &id, request.text, key).await?, true);
                    }
                }
                continue;
            }

            let (text, rules) = self.as_answer(caller, action, &record, &request.text).await?;
            let message = Message {
                by: caller.name.clone(),
                at: crate::clock::now(),
                text,
                is_urgent: request.now,
                answers: record.job.question().map(|question| question.sentence()),
                follow_up: None,
                why_undelivered: None,
                request_sha256: request_sha256.clone(),
            };
            let job = id.clone();
            // The next turn of the loop finds the message, or what has changed meanwhile.
            self.fleet
                .apply(move |fleet, now| fleet.add_message(&job, message, question, rules, now))
                .await??;
        }
    }

    /// The text that the agent gets, and the rules that it allows.
    async fn as_answer(
        &self,
        caller: &Actor,
        action: Action,
        record: &JobRecord,
        text: &str,
    ) -> Result<(String, Vec<muster_common::network::Rule>)> {
        let Some(question) = record.job.question() else { return Ok((text.to_owned(), Vec::new())) };
        let choice = question.choice(text).filter(|_| action == Action::AnswerJob);
        let is_yes = action == Action::AnswerJob
            && (choice.is_some_and(|choice| choice == ALLOW) || text.trim().eq_ignore_ascii_case("yes"));
        Ok(match &question.host {
            None => (choice.map_or(text, String::as_str).to_owned(), Vec::new()),
            Some(host) if is_yes => {
                let rule = muster_common::network::Rule::parse_host(host)?;
                let selector = muster_common::network::Selector::Rule(rule);
                (
                    format!("{host} is allowed now."),
                    self.policy.current().await?.pick_all(&[selector], caller.is_admin())?,
                )
            }
            Some(host) => (
                format!("{host} is not allowed. {}", if choice.is_some() { "" } else { text })
                    .trim_end()
                    .to_owned(),
                Vec::new(),
            ),
        })
    }

    /// A repeat finds the follow-up that the first call made.
    async fn follow_up(&self, id: &JobId) -> Result<()> {
        if let Some(JobRecord { job, .. }) = self.store.job(id).await?.filter(JobRecord::has_late_messages) {
            let outcome = match self.submit_late_messages(&job).await {
                Err(error) if error.is_transient() => return Err(error),
                outcome => outcome.map(|follow_up| follow_up.id).map_err(|refusal| refusal.to_string()),
            };
            // Otherwise a job that is being removed could be written again.
            let _kept = self.retention.pin().await;
            if let Some(stored) = self.store.job(id).await? {
                self.fleet.apply(move |fleet, _| fleet.settle_messages(stored, outcome)).await?;
            }
        }
        Ok(self.db.write(vec![sql("DELETE FROM late_messages WHERE job = $1").text(id)]).await?)
    }

    /// It has the present rights of whoever sent the first.
    async fn submit_late_messages(&self, job: &Job) -> Result<Job> {
        let is_stopped = matches!(job.state, JobState::Cancelled | JobState::Lost)
            || job.exit_code == Some(EXIT_OVER_BUDGET.into());
        muster_common::refuse_unless!(!is_stopped, "the job {}", job.ending());
        let by = &job.queued_messages().next().ok_or_else(|| Error::internal("no message is queued"))?.by;
        let person = self.people.person(by).await?.filter(|person| !person.revoked);
        let person = person.ok_or_else(|| Error::refused(format!("{by} may no longer start a job")))?;
        let prompt = |message: &Message| {
            if message.by == *by && message.answers.is_none() {
                message.text.clone()
            } else {
                message.for_agent()
            }
        };
        let prompt = Vec::from_iter(job.queued_messages().map(prompt)).join("\n\n");
        let sender = self.access.act_as(person, RequestInfo::internal(Via::Schedule));
        self.submitter.follow_up(&sender, &job.id, prompt, format!("late messages of {}", job.id)).await
    }
}

pub(crate) struct LateMessages(pub Arc<Messages>);

impl Task for LateMessages {
    async fn run_once(&mut self) -> Result<Duration> {
        for id in self.0.db.all(sql("SELECT job FROM late_messages"), |row| row.parsed(0)).await? {
            Box::pin(self.0.follow_up(&id)).await?;
        }
        Ok(LOOK_AGAIN)
    }

    async fn woken(&mut self) {
        self.0.store.late_messages_written.notified().await;
    }
}
