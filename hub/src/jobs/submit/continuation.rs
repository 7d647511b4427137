//! The job that `muster continue` asks for.

use crate::access::{Action, Actor};
use crate::fleet::JobRecord;
use crate::jobs::Submitter;
use crate::publishing::{Feedback, RevisionPlan, Wanted};
use muster_common::job::spec::{JobSpec, Step, StepKind};
use muster_common::{Error, require};
use muster_proto::v1::{self as proto, ContinueRequest};

/// How much a follow-up's reviewer is told of the earlier tasks.
const MAX_EARLIER_TASKS: usize = 16_000;

impl Submitter {
    /// As a continuation, but an agent that cannot be given its conversation starts afresh on the result.
    pub(crate) async fn continuation_or_new(
        &self,
        caller: &Actor,
        request: ContinueRequest,
    ) -> Result<JobSpec, Error> {
        let earlier = self.store.job_for(caller, Action::ContinueJob, &request.id).await?;
        let mut spec = self.continuation(caller, request, None).await?;
        if !can_go_on(
            self.publisher.latest_with_agent(&earlier).await?.as_ref().unwrap_or(&earlier),
            &earlier,
        ) {
            let first = self.publisher.first_prompt(&earlier).await?.unwrap_or_default();
            for task in spec
                .steps
                .iter_mut()
                .filter(|step| step.kind == StepKind::Agent)
                .flat_map(|step| &mut step.agent)
            {
                task.prompt =
                    format!("You have worked on this task here:\n\n{first}\n\nNow:\n\n{}", task.prompt);
            }
            spec.continues = false;
        }
        Ok(spec)
    }

    pub(crate) async fn continuation(
        &self,
        caller: &Actor,
        mut request: ContinueRequest,
        feedback: Option<Feedback>,
    ) -> Result<JobSpec, Error> {
        let earlier = self.store.job_for(caller, Action::ContinueJob, &request.id).await?;
        let (id, with_agent) = (&earlier.job.id, self.publisher.latest_with_agent(&earlier).await?);
        let mut spec = JobSpec {
            after: Some(id.clone()),
            continues: true,
            group: None,
            group_size: None,
            publish: self.publisher.last_publish_request(&earlier).await?,
            revision: None,
            attachments: Vec::new(),
            ..self.spec_to_reuse(caller, with_agent.as_ref().unwrap_or(&earlier))?
        };
        if request.from_pr || request.update {
            let (record, repository) =
                self.publisher.result_for(caller, Action::ContinueJob, id.as_str()).await?;
            let RevisionPlan { revision, mut tasks, why_idle, publish } = self
                .publisher
                .plan_revision(
                    &repository,
                    record,
                    Wanted { from_pr: request.from_pr, update: request.update, feedback },
                    caller,
                )
                .await?;
            tasks.extend(Some(request.prompt).filter(|prompt| !prompt.trim().is_empty()));
            if tasks.is_empty() && revision.merges.is_empty() {
                return Err(Error::refused(why_idle));
            }
            (spec.revision, spec.publish) = (Some(revision), publish);
            if tasks.is_empty() {
                return Ok(only_checks(spec));
            }
            require!(
                with_agent.is_some(),
                "job {id} ran no agent, so there is none to hand this to:\n\n{}",
                tasks.join("\n\n")
            );
            spec.continues = with_agent.is_some_and(|latest| can_go_on(&latest, &earlier));
            if !spec.continues
                && let Some(first) = self.publisher.first_prompt(&earlier).await?
            {
                tasks.insert(0, format!("This branch holds your work on this task:\n\n{first}"));
            }
            request.prompt = tasks.join("\n\n");
        }
        with_new_prompt(spec, request)
    }
}

/// Whether the agent can be given its conversation.
fn can_go_on(latest_with_agent: &JobRecord, earlier: &JobRecord) -> bool {
    latest_with_agent.last_author().is_some_and(|agent| agent.can_move_conversation())
        && earlier.conversation_to_pass_on().is_some()
}

/// For a merge that leaves an agent nothing to do.
fn only_checks(mut spec: JobSpec) -> JobSpec {
    let has_checks = spec.has(StepKind::Check);
    spec.steps.retain(|step| has_checks && matches!(step.kind, StepKind::Setup | StepKind::Check));
    if !has_checks {
        (spec.steps, spec.no_defaults) = (vec![Step::shell(StepKind::Command, "true".to_owned())], true);
    }
    JobSpec { continues: false, fix: None, max_cost: None, max_tokens: None, answer_timeout_ms: None, ..spec }
}

/// The setup, the last agent, the checks and the review.
fn with_new_prompt(mut spec: JobSpec, request: ContinueRequest) -> Result<JobSpec, Error> {
    let Some((last, _)) = spec.tasks().next_back() else {
        let id = spec.after.map_or(request.id, String::from);
        return Err(Error::refused(format!("job {id} ran no agent")).hint(crate::fleet::start_after(
            "start one on its result",
            &id,
            "NAME",
        )));
    };
    // A review is of the branch's whole change.
    let earlier_tasks = String::from_iter(
        spec.tasks().map(|(_, task)| format!("\n\nAn earlier task on this branch:\n{}", task.prompt)),
    );
    for review in
        spec.steps.iter_mut().filter(|step| step.kind == StepKind::Review).flat_map(|step| &mut step.agent)
    {
        review.prompt = muster_common::base::text::shorten(
            &format!("{}{earlier_tasks}", review.prompt),
            MAX_EARLIER_TASKS,
        );
    }
    if let Some(task) = &mut spec.steps[last].agent {
        (task.prompt, task.model) = (request.prompt, request.model.or(task.model.take()));
    }
    let steps = std::mem::take(&mut spec.steps).into_iter().enumerate();
    let kept = steps
        .filter(|(index, step)| *index == last || !matches!(step.kind, StepKind::Agent | StepKind::Command));
    spec.steps = kept.map(|(_, step)| step).collect();
    let same = proto::JobSpec::from(spec);
    let changed = proto::JobSpec {
        attachments: request.attachments,
        fix: request.fix.or(same.fix),
        max_cost: request.max_cost.or(same.max_cost),
        max_tokens: request.max_tokens.or(same.max_tokens),
        timeout_ms: request.timeout_ms.or(same.timeout_ms),
        node: request.node.or(same.node.clone()),
        ..same
    };
    changed.try_into()
}
