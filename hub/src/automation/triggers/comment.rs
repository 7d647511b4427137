//! The one comment on an issue that says how the work stands. Anybody may read it, so it names no node, secret or error.

use super::tending::Turn;
use crate::automation::runs::Run;
use crate::fleet::JobRecord;
use crate::publishing::quotation;
use crate::repos::forge::{MARK, http_status};
use muster_common::Result;
use muster_common::base::keys::sha256_hex;
use muster_common::job::Job;
use muster_common::json::RunState;

/// `link` is to its job, and `trigger` the trigger's name.
fn standing(run: &Run, job: Option<&Job>, link: &str, trigger: &str) -> String {
    let (reason, url) =
        (run.record.reason.as_deref().unwrap_or_default(), run.record.url.as_deref().unwrap_or_default());
    let Some(job) = job else {
        return match run.state {
            RunState::Waiting if reason.is_empty() => "Muster will start on this shortly.".to_owned(),
            RunState::Waiting => format!("Muster has not started on this yet: {reason}."),
            RunState::Failed => {
                format!("Muster could not start on this. `muster trigger list` tells why, under `{trigger}`.")
            }
            _ => format!("Muster has not started on this: {reason}."),
        };
    };
    let (id, named) = (&job.id, format!("[job `{}`]({link})", job.id));
    let said = job
        .progress
        .summary
        .as_deref()
        .filter(|_| job.secret_found().is_none())
        .map(quotation)
        .unwrap_or_default();
    match (run.state, job.question()) {
        (RunState::Merged, _) => format!("Muster's pull request {url} is merged."),
        (RunState::Closed, _) => format!("Muster's pull request {url} was closed without a merge."),
        (RunState::Cancelled | RunState::Running | RunState::Asking, _) if run.record.is_stopped => {
            format!("Muster has stopped {named}: {reason}.")
        }
        (_, Some(question)) if question.host.is_some() => {
            format!(
                "The agent of {named} asks to reach a host. Only its owner can allow that, with `muster answer {id}`."
            )
        }
        (_, Some(question)) => {
            let choices = String::from_iter(
                question.choices.iter().zip(1..).map(|(choice, number)| format!("\n{number}. {choice}")),
            );
            let asked = quotation(&format!("{}\n{choices}", question.text));
            format!(
                "The agent of {named} has a question. The next comment here by somebody with write access answers it.\n\n{asked}"
            )
        }
        (RunState::Waiting | RunState::Running | RunState::Asking, _) if url.is_empty() => {
            format!("Muster is working on this, in {named}.")
        }
        (RunState::Waiting | RunState::Running | RunState::Asking, _) => {
            format!("Muster is revising {url}, in {named}.")
        }
        (RunState::Held, _) => {
            format!("The result of {named} needs approval before it is published: `muster approve {id}`.")
        }
        (RunState::Open, _) => format!("Muster has opened {url}, in {named}."),
        (RunState::Unchanged, _) => format!("Muster's {named} has ended with no change.\n\n{said}"),
        (RunState::Done, _) => {
            format!("Muster's {named} has succeeded. `muster pull {id}` fetches its work.\n\n{said}")
        }
        (RunState::Failed, _) => format!("Muster's {named} has failed. `muster show {id}` tells why."),
        (RunState::Cancelled, _) if job.publication.as_ref().is_some_and(|own| own.is_rejected) => {
            format!("The result of {named} was rejected.")
        }
        (RunState::Cancelled, _) => format!("Muster's {named} was cancelled."),
    }
}

impl Turn<'_> {
    pub(super) async fn report(&self, run: &mut Run, job: Option<&JobRecord>) -> Result<()> {
        let (job, mark) = (job.map(|record| &record.job), format!("{MARK}status -->"));
        let link = job.map(|job| self.automations.publisher.link_to(&job.id)).unwrap_or_default();
        let text = format!("{mark}\n{}", standing(run, job, &link, self.trigger.name.as_str()).trim_end());
        let digest = sha256_hex(text.as_bytes());
        let Some(own) = run
            .record
            .on_forge
            .as_mut()
            .filter(|own| own.comment.as_ref().is_none_or(|(_, said)| *said != digest))
        else {
            return Ok(());
        };
        let destination = self.destination().await?;
        let (connection, project, subject) =
            (&destination.connection, &destination.route.target, own.subject);
        let written = async {
            self.automations.db.check_leading()?;
            if let Some((id, _)) = own.comment {
                match connection.forge.edit_comment(project, subject, id, &text).await {
                    // Somebody has deleted it.
                    Err(fault) if http_status(&fault) == Some(404) => {}
                    edited => return edited.map(|()| id),
                }
            }
            // An earlier run may have made it, or a hub that died before it could note that.
            let comments = connection.forge.comments(project, subject).await?;
            match comments
                .iter()
                .find(|comment| comment.text.starts_with(&mark) && comment.is_by(&connection.account))
            {
                Some(found) => {
                    connection.forge.edit_comment(project, subject, found.id, &text).await.map(|()| found.id)
                }
                None => connection.forge.add_comment(project, subject, &text).await,
            }
        };
        match written.await {
            Ok(id) => own.comment = Some((id, digest)),
            Err(fault) if fault.is_transient() || !run.state.is_settled() => return Err(fault),
            Err(refusal) => {
                tracing::warn!(trigger = %self.trigger.name, "the comment on {subject} is out of date: {refusal}")
            }
        }
        Ok(())
    }
}
