//! One turn of a trigger: it finds new causes, and takes each open run a step on.

use super::On;
use crate::access::Actor;
use crate::automation::runs::{Automation, Automations, Kind, NoRoom, Run};
use crate::fleet::JobRecord;
use crate::jobs::Messages;
use crate::repos::Destination;
use crate::repos::forge::{MARK, Subject, http_status, visible_text};
use muster_common::base::text::{one_line, shorten};
use muster_common::job::JobState;
use muster_common::job::publish::PullState;
use muster_common::json::{AutomationState, RunState};
use muster_common::{Error, Result};
use muster_proto::v1::SayRequest;
use tokio::sync::OnceCell;

const MAX_FAILURES_IN_A_ROW: u32 = 3;

pub(super) struct Turn<'a> {
    pub automations: &'a Automations,
    pub trigger: &'a Automation,
    on: &'a On,
    /// Those that have changed, if the forge was polled.
    changed: Option<Vec<Subject>>,
    /// A turn that has nothing to tell the forge does not call it.
    destination: OnceCell<Destination>,
    /// The jobs that this turn has seen at work.
    working: u32,
}

fn request_key(comment: u64) -> String {
    format!("forge comment {comment}")
}

impl Automations {
    async fn forge_of(&self, trigger: &Automation) -> Result<Destination> {
        let (owner, id) = (self.owner_of(trigger).await?, trigger.repository().map_or("", |id| id.as_str()));
        self.repositories.destination_to_poll(&self.repositories.usable_repository(&owner, id).await?).await
    }

    /// Returns whether a job's event may give it more to do.
    pub(in crate::automation) async fn run_trigger(
        &self,
        trigger: &mut Automation,
        is_poll_due: bool,
    ) -> Result<bool> {
        let Kind::Trigger { on, .. } = trigger.plan.kind.clone() else { return Ok(false) };
        let (mut fault, mut changed, mut destination) = (None, None, None);
        if is_poll_due {
            let poll = async {
                let destination = self.forge_of(trigger).await?;
                Result::Ok((self.find_causes(trigger, &on, &destination).await?, destination))
            };
            (changed, destination) = poll.await.map_err(|error| fault = Some(error)).ok().unzip();
        }
        let (mut turn, mut runs) = (
            Turn {
                automations: self,
                trigger,
                on: &on,
                changed,
                destination: OnceCell::new_with(destination),
                working: 0,
            },
            self.open_runs(trigger).await?,
        );
        let is_forge_away = fault.is_some();
        for place in 0..runs.len() {
            let (run, later) = (&mut runs[place].clone(), &runs[place + 1..]);
            let mut read = run.clone();
            let stepped = match is_forge_away {
                true => self.follow(run).await.map(drop),
                false => Box::pin(turn.step(run, later, &mut read)).await,
            };
            self.save_run(run, &mut read).await?;
            (runs[place], fault) = (read, fault.or(stepped.err()));
            // The pause must come before the next run starts.
            if run.state == RunState::Failed && turn.trigger.state == AutomationState::Active {
                let Turn { changed, destination, working, .. } = turn;
                self.pause_if_failing(trigger).await?;
                turn = Turn { automations: self, trigger, on: &on, changed, destination, working };
            }
        }
        let error = fault.map(|fault| shorten(&fault.to_string(), 2000));
        if (is_poll_due || error.is_some()) && trigger.progress.last_error != error {
            error.iter().for_each(|error| tracing::warn!(trigger = %trigger.name, "{error}"));
            trigger.progress.last_error = error;
            self.db.write(vec![trigger.save_progress()?]).await?;
        }
        Ok(!is_forge_away && runs.iter().any(|run| run.is_open && run.job.is_some()))
    }

    async fn pause_if_failing(&self, trigger: &mut Automation) -> Result<()> {
        let latest = self.failures_since(trigger, trigger.resumed_at, MAX_FAILURES_IN_A_ROW).await?;
        if latest == [true; MAX_FAILURES_IN_A_ROW as usize] {
            let why = format!(
                "its last {MAX_FAILURES_IN_A_ROW} jobs failed; `muster trigger resume {}` lets it go on",
                trigger.name
            );
            self.set_state(trigger, AutomationState::Paused, Some(why)).await?;
        }
        Ok(())
    }
}

impl Turn<'_> {
    pub(super) async fn destination(&self) -> Result<&Destination> {
        self.destination.get_or_try_init(|| self.automations.forge_of(self.trigger)).await
    }

    /// `read` is the run as it is on disk.
    async fn step(&mut self, run: &mut Run, later: &[Run], read: &mut Run) -> Result<()> {
        let (automations, trigger) = (self.automations, self.trigger);
        let subject = run.record.on_forge.as_ref().map(|own| own.subject);
        if !run.record.is_stopped
            && !run.state.is_settled()
            && let Some(why) = self.why_to_stop(run, subject, later).await?
        {
            automations.stop_run(trigger, run, why).await?;
        }
        let earlier =
            if subject.is_some() { automations.runs_before(trigger, run).await? } else { Vec::new() };
        // Without a fresh poll, the cause may be gone.
        if run.state == RunState::Waiting && (self.changed.is_some() || read.record.reason.is_some()) {
            self.start(run, &earlier).await?;
        }
        let job = automations.follow(run).await?;
        let state = job.as_ref().map(|record| record.job.state);
        self.working += u32::from(state.is_some_and(|state| !state.has_ended() && state != JobState::Paused));
        if subject.is_some() && run.is_open {
            let is_behind = earlier.iter().any(|other| other.is_open && !other.state.is_settled());
            if run.job.is_some() {
                for other in earlier.iter().filter(|other| other.is_open && other.state != RunState::Waiting)
                {
                    automations
                        .save_run(&Run { is_open: false, ..other.clone() }, &mut other.clone())
                        .await?;
                }
            }
            if let Some(job) = &job {
                self.pass_on_answer(run, job).await?;
            }
            // The comment is an earlier run's for as long as that is under way.
            if run.job.is_some() || !is_behind {
                automations.save_run(run, read).await?;
                self.report(run, job.as_ref()).await?;
            }
        }
        run.is_open &= !run.state.is_settled();
        Ok(())
    }

    async fn why_to_stop(
        &self,
        run: &Run,
        subject: Option<Subject>,
        later: &[Run],
    ) -> Result<Option<&'static str>> {
        let (Some(changed), Some(subject)) = (&self.changed, subject) else {
            let is_mended = matches!(self.on, On::Red(_))
                && !self.trigger.progress.is_red
                && run.state == RunState::Waiting;
            return Ok(is_mended.then_some("the branch has passed its CI since"));
        };
        let is_put_on_again = later
            .iter()
            .any(|other| other.record.on_forge.as_ref().is_some_and(|own| own.subject == subject));
        if matches!(self.on, On::Label(_)) && is_put_on_again {
            return Ok(Some("the label was taken off"));
        } else if !changed.contains(&subject) && !matches!(run.state, RunState::Running | RunState::Asking) {
            return Ok(None);
        }
        let destination = self.destination().await?;
        Ok(match destination.connection.forge.issue(&destination.route.target, subject).await {
            Err(fault)
                if matches!(http_status(&fault), Some(301 | 404 | 410))
                    || fault.kind() == muster_common::Kind::NotFound =>
            {
                Some("this is gone")
            }
            Err(fault) => return Err(fault),
            Ok(issue) if !issue.is_open => Some("this was closed"),
            Ok(issue) => matches!(self.on, On::Label(label) if !issue.has_label(label))
                .then_some("the label was taken off"),
        })
    }

    /// One issue has one job at a time, and one pull request.
    async fn start(&self, run: &mut Run, earlier: &[Run]) -> Result<()> {
        let (automations, trigger) = (self.automations, self.trigger);
        let is_begun = automations.store.job(&run.id).await?;
        let mut after = is_begun.as_ref().and_then(|record| record.job.spec.after.clone());
        if is_begun.is_none()
            && let Some(last) =
                earlier.iter().find(|other| other.job.is_some() || other.state == RunState::Waiting)
        {
            let mut last = last.clone();
            let job = automations.follow(&mut last).await?;
            let mention = run.record.on_forge.as_ref().and_then(|own| own.mention.clone());
            if let Some((JobRecord { job, .. }, (comment, text))) = job.as_ref().zip(mention) {
                let owner = automations.owner_of(trigger).await?;
                let is_listening =
                    !job.state.has_ended() && job.spec.tasks().next().is_some() && !last.record.is_stopped;
                if Messages::has_had(job, &owner, &request_key(comment)) {
                    run.settle(RunState::Done, format!("it went to job {} as a message", job.id));
                    run.is_open = false;
                    return Ok(());
                } else if is_listening && job.question().is_some_and(|question| question.host.is_none()) {
                    // The earlier run passes it on, if it is the answer.
                    run.record.reason = Some("the agent has a question open".to_owned());
                    return Ok(());
                } else if is_listening {
                    let text = format!(
                        "{} has commented:\n\n{text}",
                        run.record.cause.by.as_deref().unwrap_or_default()
                    );
                    let said = automations.messages.say(
                        &owner,
                        SayRequest {
                            id: job.id.to_string(),
                            text,
                            request_key: request_key(comment),
                            now: false,
                        },
                    );
                    match said.await {
                        Err(fault) if fault.is_transient() => return Err(fault),
                        Err(refusal) => run.settle(RunState::Cancelled, refusal),
                        Ok(_) => {
                            run.settle(RunState::Done, format!("it went to job {} as a message", job.id))
                        }
                    }
                    run.is_open = false;
                    return Ok(());
                }
            }
            if last.state <= RunState::Asking {
                run.record.reason = Some("earlier work on this has not ended".to_owned());
                return Ok(());
            }
            let pull = match &last.record.url {
                Some(url) => {
                    automations.publisher.pull_at(url).await?.filter(|pull| pull.state == PullState::Open)
                }
                None => None,
            };
            let has_agent = trigger.plan.specs.iter().all(|spec| spec.tasks().next().is_some());
            after = last.job.filter(|_| (pull.is_some() || last.state == RunState::Held) && has_agent);
            run.record.url = pull.filter(|_| after.is_some()).map(|pull| pull.url);
        }
        // One of them may have failed since, and only the next turn would pause the trigger for that.
        if is_begun.is_none() && self.working >= trigger.plan.at_once {
            let no_room =
                automations.room(trigger).await?.err().unwrap_or(NoRoom::AtOnce(trigger.plan.at_once));
            run.record.reason = Some(format!("the trigger {no_room}"));
            return Ok(());
        }
        automations.start_run(trigger, run, after.as_ref()).await.map(drop)
    }

    /// The first comment that a writer makes after the question answers it. No comment allows a host.
    async fn pass_on_answer(&self, run: &mut Run, record: &JobRecord) -> Result<()> {
        let (Some(own), job) = (&mut run.record.on_forge, &record.job) else { return Ok(()) };
        let Some((question, (attempt, number))) =
            job.question().filter(|question| question.host.is_none()).zip(record.question_id())
        else {
            own.question = None;
            return Ok(());
        };
        let id = format!("{} {attempt} {number}", job.id);
        let known = own.question.as_ref().filter(|(asked, _)| *asked == id).map(|(_, known)| known);
        if known.is_some() && self.changed.is_none() {
            return Ok(());
        }
        let destination = self.destination().await?;
        let comments = destination.connection.forge.comments(&destination.route.target, own.subject).await?;
        let Some(known) = known else {
            own.question = Some((id, comments.iter().map(|comment| comment.id).collect()));
            return Ok(());
        };
        let mut writers = destination.writers(None);
        for comment in
            comments.iter().filter(|comment| !known.contains(&comment.id) && !comment.text.starts_with(MARK))
        {
            let text = shorten(&visible_text(&comment.text), 7000);
            if let Some(by) = comment.written.by.as_ref().filter(|_| !text.is_empty())
                && writers.has(Some(by)).await?
            {
                let bare = text
                    .split_once(' ')
                    .filter(|(first, _)| first.starts_with('@'))
                    .map_or(text.as_str(), |(_, rest)| rest);
                let text = format!(
                    "{}\n\n({} has answered on the forge.)",
                    question.choice(bare).unwrap_or(&text),
                    one_line(&by.login)
                );
                return self
                    .answer(&self.automations.owner_of(self.trigger).await?, record, text, comment.id)
                    .await;
            }
        }
        Ok(())
    }

    async fn answer(&self, owner: &Actor, record: &JobRecord, text: String, comment: u64) -> Result<()> {
        // Somebody may have answered since the job was read, and the next question may be another.
        if self.automations.store.get(&record.job.id).await?.question_id() == record.question_id() {
            let request = SayRequest {
                id: record.job.id.to_string(),
                text,
                request_key: request_key(comment),
                now: false,
            };
            self.automations
                .messages
                .answer(owner, request)
                .await
                .map_err(|fault: Error| fault.about("an answer"))?;
        }
        Ok(())
    }
}
