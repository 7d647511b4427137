//! What the hub says on a pull request. Each comment has a mark of its own, by which a hub that was killed finds it.

use super::Look;
use crate::publishing::{Feedback, answer_to, quotation};
use crate::repos::forge::{MARK, ReplyTo, Subject};
use muster_common::Result;
use muster_common::base::ids::JobId;
use muster_common::base::keys::sha256_hex;
use muster_common::job::publish::PublicationState;
use muster_common::job::{Job, JobState};
use serde::{Deserialize, Serialize};

/// A follow-up whose feedback has not had its replies. This is a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Round {
    job: JobId,
    /// Each with its number in the prompt.
    threads: Vec<(usize, ReplyTo)>,
    /// Whether it is also for what has no thread: a comment on the whole, a failed check or a conflict.
    needs_summary: bool,
}

impl Round {
    pub(super) fn new(job: JobId, feedback: &Feedback) -> Self {
        let threads = Vec::from_iter(
            feedback
                .points
                .iter()
                .zip(1..)
                .filter_map(|(point, number)| Some((number, point.reply_to.clone()?))),
        );
        Self { job, needs_summary: threads.is_empty() || threads.len() < feedback.points.len(), threads }
    }
}

/// `said` is the agent's.
fn outcome(job: &Job, link: &str, said: &str) -> String {
    let (id, named) = (&job.id, format!("[job `{}`]({link})", job.id));
    let said =
        if said.trim().is_empty() || job.secret_found().is_some() { String::new() } else { quotation(said) };
    match (job.publication.as_ref().map(|publication| publication.state), job.new_tip()) {
        (Some(PublicationState::Published), Some(commit)) => {
            format!("Muster has pushed {commit} for this, in {named}.\n\n{said}")
        }
        (Some(PublicationState::Failed), _) => {
            format!("The result of Muster's {named} could not be pushed. `muster show {id}` tells why.")
        }
        _ if job.state == JobState::Succeeded => {
            format!("Muster has changed nothing for this, in {named}.\n\n{said}")
        }
        _ => format!("Muster's {named} for this has not succeeded. `muster show {id}` tells why."),
    }
}

impl Look<'_> {
    /// Says it once, until there has been something else to say.
    pub(super) async fn note(&mut self, key: &str, text: &str) -> Result<()> {
        let mark = format!(
            "{MARK}note {} -->",
            &sha256_hex(format!("{} {key}", self.lineage.newest.job.id).as_bytes())[..16]
        );
        if self.memory.noted.as_ref() != Some(&mark) {
            let (connection, project, subject) = (
                &self.destination.connection,
                &self.destination.route.target,
                Subject::pull(self.pull.number),
            );
            let comments = connection.forge.comments(project, subject).await?;
            if !comments
                .iter()
                .any(|comment| comment.text.starts_with(&mark) && comment.is_by(&connection.account))
            {
                self.automations.db.check_leading()?;
                unless_refused(
                    connection
                        .forge
                        .add_comment(project, subject, &format!("{mark}\n{}", text.trim_end()))
                        .await
                        .map(drop),
                )?;
            }
            self.memory.noted = Some(mark);
        }
        Ok(())
    }

    /// For when no job is under way.
    pub(super) async fn reply(&mut self) -> Result<()> {
        let Some(round) = self.memory.round.clone() else { return Ok(()) };
        let Some(job) = self.lineage.jobs().find(|job| job.id == round.job).cloned() else {
            // It was never submitted.
            self.memory.round = None;
            return Ok(());
        };
        let (link, summary) = (
            self.automations.publisher.link_to(&job.id),
            job.progress.summary.as_deref().unwrap_or_default(),
        );
        if job.awaits_approval() && job.id == self.lineage.newest.job.id {
            let text = format!(
                "The result of Muster's [job `{0}`]({link}) needs approval before it is pushed: `muster approve {0}`.",
                job.id
            );
            return self.note("held", &text).await;
        }
        let (forge, route) = (&self.destination.connection.forge, &self.destination.route);
        let open = if round.threads.is_empty() {
            Vec::new()
        } else {
            forge.threads(route, self.pull.number).await?
        };
        for (number, to) in &round.threads {
            let mark = format!("{MARK}reply {} {number} -->", job.id);
            if !open.iter().flat_map(|thread| &thread.comments).any(|comment| comment.text.starts_with(&mark))
            {
                self.automations.db.check_leading()?;
                let text =
                    format!("{mark}\n{}", outcome(&job, &link, answer_to(*number, summary)).trim_end());
                unless_refused(forge.reply(route, self.pull.number, to, &text).await)?;
            }
            self.memory.round.iter_mut().for_each(|left| left.threads.retain(|(other, _)| other != number));
            self.save().await?;
        }
        if round.needs_summary {
            self.note("round", &outcome(&job, &link, summary)).await?;
        }
        self.memory.round = None;
        Ok(())
    }
}

/// A thread may be gone or locked, which must not hold up the rest.
fn unless_refused(outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(refusal) if !refusal.is_transient() => {
            tracing::warn!("a comment is not made: {refusal}");
            Ok(())
        }
        outcome => outcome,
    }
}
