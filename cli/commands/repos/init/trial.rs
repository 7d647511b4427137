//! Follows the job that tries the file, and answers its questions.

use super::answers::Answers;
use crate::client::Client;
use crate::ui::{failure, output};
use crate::views::follow::{self, Reconnect};
use crate::views::screen::Screen;
use anyhow::Result;
use muster_common::base::ids::JobId;
use muster_common::base::wire;
use muster_common::job::{Job, JobState};
use muster_common::network::{Question, Rule, Selector};
use muster_proto::v1::{AllowEgressRequest, JobRequest, LogChunk};
use std::cell::{Cell, RefCell};
use std::time::Duration;

const QUESTION_POLL: Duration = Duration::from_millis(200);

pub(super) struct Decision {
    pub question: Question,
    /// `None` if it was declined.
    pub allowed: Option<Selector>,
}

pub(super) struct Trial<'a> {
    client: &'a Client,
    id: JobId,
    repository: &'a str,
    screen: RefCell<Screen>,
    /// While a question is on the screen, the log waits here.
    backlog: RefCell<Option<Vec<LogChunk>>>,
    has_ended: Cell<bool>,
    was_cancelled: Cell<bool>,
    decisions: RefCell<Vec<Decision>>,
}

impl<'a> Trial<'a> {
    pub(super) fn new(client: &'a Client, job: &Job, repository: &'a str) -> Self {
        Self {
            client,
            id: job.id.clone(),
            repository,
            screen: Screen::new(job, false).into(),
            backlog: RefCell::default(),
            has_ended: Cell::default(),
            was_cancelled: Cell::default(),
            decisions: RefCell::default(),
        }
    }

    /// The decisions hold even if following the job fails.
    pub(super) async fn follow(
        self,
        shows_log: bool,
        answers: Option<Answers>,
    ) -> (Result<Job>, Vec<Decision>) {
        let asking = async {
            match answers {
                Some(answers) => self.interview(answers).await,
                None => Ok(()),
            }
        };
        let ended =
            tokio::try_join!(self.await_end(shows_log), asking).map(|(job, ())| job).inspect_err(|_| {
                output::say(&format!("job {0} may go on; `muster cancel {0}` stops it", self.id));
            });
        self.screen.borrow_mut().start_line();
        (ended, self.decisions.into_inner())
    }

    async fn await_end(&self, shows_log: bool) -> Result<Job> {
        let explainer = tokio::spawn(follow::explain_wait(self.client.clone(), self.id.clone()));
        if shows_log {
            let show = |chunk| {
                explainer.abort();
                match self.backlog.borrow_mut().as_mut() {
                    Some(backlog) => backlog.push(chunk),
                    None => self.screen.borrow_mut().show(chunk)?,
                }
                Ok(())
            };
            follow::log(self.client, &self.id, true, show).await?;
        }
        let job = follow::end(self.client, &self.id).await?;
        self.has_ended.set(true);
        self.was_cancelled.set(job.state == JobState::Cancelled);
        Ok(job)
    }

    /// A question that the job did not wait out is still put: the answer counts for the next job.
    async fn interview(&self, mut answers: Answers) -> Result<()> {
        loop {
            let is_last_look = self.has_ended.get();
            match self.next_question().await? {
                Some(question) if !self.was_cancelled.get() => self.answer(question, &mut answers).await?,
                _ if is_last_look => return Ok(()),
                _ => tokio::time::sleep(QUESTION_POLL).await,
            }
        }
    }

    /// Also notes which of the earlier hosts a check has come to want.
    async fn next_question(&self) -> Result<Option<Question>> {
        let mut reconnect = Reconnect::silent();
        let egress = loop {
            match self.client.jobs().get_egress(JobRequest { id: self.id.to_string() }).await {
                Ok(egress) => break egress.into_inner(),
                Err(status) => reconnect.after(status).await?,
            }
        };
        let (mut decisions, mut next) = (self.decisions.borrow_mut(), None);
        for question in wire::convert_all::<Question, _>(egress.questions)? {
            match decisions.iter_mut().find(|known| known.question.rule == question.rule) {
                Some(known) => known.question.is_setup_only &= question.is_setup_only,
                None => next = next.or(Some(question)),
            }
        }
        Ok(next)
    }

    async fn answer(&self, question: Question, answers: &mut Answers) -> Result<()> {
        self.screen.borrow_mut().start_line();
        self.backlog.replace(Some(Vec::new()));
        let mut allowed = answers.to(&question).await;
        if let Err(refusal) = self.send(allowed.as_ref(), &question.rule).await {
            output::say(&format!("{} stays denied: {}", question.rule, failure::describe(&refusal)));
            allowed = None;
            self.send(None, &question.rule).await?;
        }
        if let Some(selector) = &allowed {
            output::say(&format!("allowed {selector}"));
        }
        let decision = Decision { question, allowed };
        // So that no interrupt loses it. All are saved again at the end, where a failure is reported.
        let _ = super::hosts::save(self.client, self.repository, std::slice::from_ref(&decision)).await;
        self.decisions.borrow_mut().push(decision);
        self.backlog.take().into_iter().flatten().try_for_each(|chunk| self.screen.borrow_mut().show(chunk))
    }

    async fn send(&self, allowed: Option<&Selector>, asked: &Rule) -> Result<()> {
        let request = AllowEgressRequest {
            id: self.id.to_string(),
            allow: wire::strings(allowed),
            decline: wire::strings(allowed.is_none().then_some(asked)),
        };
        let mut reconnect = Reconnect::silent();
        loop {
            match self.client.jobs().allow_egress(request.clone()).await {
                Ok(_) => return Ok(()),
                // The hub has looked at the rule before it finds that.
                // The job may have ended while the person thought about it.
                Err(_) if self.client.job(self.id.as_str()).await.is_ok_and(|job| job.state.has_ended()) => {
                    return Ok(());
                }
                Err(status) => reconnect.after(status).await?,
            }
        }
    }
}
