//! Why a job that has ended needs a person.

use super::publish::{PublicationState, PullState};
use super::{Job, JobState, summary};

crate::string_enum! {
    /// The most urgent first. These words are stored.
    pub enum Need {
        Question,
        /// A job that is under way has been denied a host.
        Denied,
        Approval,
        Secret,
        /// No node can take the job.
        Stuck,
        /// A trigger or a campaign.
        Paused,
        Node,
        Failure,
        Warning,
        PullRequest,
        Result,
    }
}

impl Job {
    /// With the reason. It knows nothing of what people have done about the job, such as pulling its result.
    pub fn need(&self) -> Option<(Need, String)> {
        if !self.state.has_ended() || self.is_the_hubs_own() {
            return None;
        }
        let publication = self.publication.as_ref();
        let why = || publication.and_then(|own| own.reason.clone()).unwrap_or_default();
        let state = publication.map(|own| own.state).or(self
            .spec
            .publish
            .as_ref()
            .map(|_| PublicationState::Pending));
        let mut warnings =
            self.reason.iter().cloned().chain(self.warnings().into_iter().map(|warning| warning.message));
        let has_work = self.new_tip().is_some() || !self.work.is_empty();
        Some(match (self.state, state) {
            _ if let Some(why) = self.secret_found() => {
                (Need::Secret, format!("its result cannot be published: {why}"))
            }
            _ if publication.is_some_and(|own| {
                matches!(own.pull_request, Some(PullState::Merged | PullState::Closed))
            }) =>
            {
                return None;
            }
            (JobState::Cancelled, _) if self.id != self.branch_of && self.inherited.is_some() => {
                (Need::Result, "its follow-up was cancelled, and the earlier work remains".to_owned())
            }
            (JobState::Cancelled, _) => return None,
            (JobState::Failed | JobState::TimedOut | JobState::Lost, _) => {
                (Need::Failure, self.how_it_failed())
            }
            (_, Some(PublicationState::Pending)) => return None,
            (_, Some(PublicationState::AwaitingApproval)) => {
                (Need::Approval, format!("it awaits approval: {}", publication?.holds.join("; ")))
            }
            (_, Some(PublicationState::Failed)) => {
                (Need::Failure, format!("it could not be published: {}", why()))
            }
            (_, Some(PublicationState::Retrying)) => {
                (Need::Failure, format!("it is not published yet: {}", why()))
            }
            // It was rejected, another variant is better, or the target has it already.
            (_, Some(PublicationState::Skipped)) if has_work => return None,
            _ if let Some(first) = warnings.next() => (
                Need::Warning,
                warnings.fold(format!("it succeeded, but {first}"), |all, next| format!("{all}; {next}")),
            ),
            _ if publication.is_some_and(|own| own.url.is_some()) => {
                (Need::PullRequest, self.to_review("pull request"))
            }
            (_, None) if has_work => (Need::Result, self.to_review("result")),
            _ => return None,
        })
    }

    fn how_it_failed(&self) -> String {
        match (&self.reason, self.exit_code) {
            (None, Some(code)) => format!("it {} with exit code {code}", self.ending()),
            _ => format!("it {}", self.ending()),
        }
    }

    fn to_review(&self, what: &str) -> String {
        let facts = [
            self.work.size.map(|size| size.to_string()),
            summary::checks(self).map(|checks| format!("checks: {checks}")),
            self.cost.and(summary::cost(self)),
        ];
        let facts = Vec::from_iter(facts.into_iter().flatten()).join(", ");
        format!("its {what} is ready for review{}{facts}", if facts.is_empty() { "" } else { ": " })
    }
}
