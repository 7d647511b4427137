//! Submitting a job that starts from another's result, or goes on with its conversation.

use crate::access::Action;
use crate::access::people::Principal;
use crate::fleet::{JobRecord, Submission};
use crate::jobs::Submitter;
use crate::jobs::submit::Retry;
use muster_common::config::job_file::Options;
use muster_common::job::spec::{GitIdentity, JobSpec, Source};
use muster_common::job::{Job, JobState};
use muster_common::{Error, Wording, require};
use muster_proto::v1::RetryRequest;

impl Submitter {
    /// The job that the spec follows, whose source it gets.
    pub(crate) async fn earlier_job(
        &self,
        caller: &Principal,
        spec: &mut JobSpec,
    ) -> Result<Option<Box<JobRecord>>, Error> {
        let Some(id) = &spec.after else { return Ok(None) };
        let action = if spec.stays_on_branch() { Action::ContinueJob } else { Action::ReadJob };
        let earlier = self.store.job_for(caller, action, id.as_str()).await?;
        require!(
            spec.source.as_ref().is_none_or(|source| earlier
                .job
                .spec
                .source
                .as_ref()
                .is_some_and(|same| source.is_same_tree(same))),
            "a job that follows {id} has that job's repository and commit, and can name no other"
        );
        spec.strangers_commit.clone_from(&earlier.job.spec.strangers_commit);
        if spec.source.is_none() {
            spec.source = source_for(caller, &earlier.job);
        }
        Ok(Some(Box::new(earlier)))
    }

    /// What a job that retries or continues this one starts from. A teammate gets nothing that is the submitter's own.
    pub(crate) fn spec_to_reuse(&self, caller: &Principal, record: &JobRecord) -> Result<JobSpec, Error> {
        let spec = self.secrets.with_variables(&record.job.spec, record.sealed_env.as_ref())?;
        let mut spec = JobSpec { source: source_for(caller, &record.job), ..spec };
        record.default_limits.remove_from(&mut spec);
        if !caller.may(Action::ReuseVariables, &record.job) {
            (spec.env, spec.ask_timeout_ms) = Default::default();
        }
        Ok(spec)
    }

    pub(crate) async fn retry_of(
        &self,
        caller: &Principal,
        request: &RetryRequest,
    ) -> Result<(JobSpec, Option<Retry>), Error> {
        let record = self.store.job_for(caller, Action::RetryJob, &request.id).await?;
        self.check_retry(&record).await?;
        let (job, publish) = (&record.job, self.publisher.last_publish_request(&record).await?);
        if !job.state.has_ended() {
            let (id, state) = (&job.id, job.state);
            return Err(
                Error::refused(format!("job {id} is still {state}")).hint("wait for it or cancel it first")
            );
        }
        let spec = JobSpec { ask_timeout_ms: None, publish, ..self.spec_to_reuse(caller, &record)? };
        let spec = Options::of_changes(request.changes.as_deref())?.change(spec)?;
        // A checkpoint says where it stands by the numbers of the steps, and holds one agent's conversation.
        let outline = |spec: &JobSpec| {
            Vec::from_iter(spec.steps.iter().map(|step| (step.kind, step.name(), step.workdir.clone())))
        };
        let may_read_work = job.secret_found().is_none() || caller.may(Action::ReadResultWithSecret, job);
        let from_checkpoint = job.state == JobState::Lost
            && !request.afresh
            && may_read_work
            && outline(&spec) == outline(&job.spec);
        Ok((spec, Some(Retry { of: record.into(), from_checkpoint })))
    }

    /// Once a job has ended, whatever it left can be followed. A retry must not slip through that way.
    async fn check_retry(&self, record: &JobRecord) -> Result<(), Error> {
        let Some(awaited) = record.awaited() else { return Ok(()) };
        let Job { id, state, .. } = self.store.get(awaited).await?.job;
        if state.has_ended() && state != JobState::Succeeded {
            let step = |how| format!("`muster retry {id}` runs that again, and {how} starts from either");
            let why = format!("job {} waited for job {id}, which did not succeed", record.job.id);
            return Err(
                Error::refused(why).hint(Wording::new(step("`after`"), step("`muster run --after ID`")))
            );
        }
        Ok(())
    }

    /// The inner error is the fleet's refusal.
    pub(crate) async fn submit_follow_up(
        &self,
        mut submission: Submission,
        mut earlier: JobRecord,
    ) -> Result<Result<Job, Error>, Error> {
        let _one_at_a_time = self.branches.lock(&earlier.job.branch_of).await;
        if submission.spec.continues {
            check_agent(
                &submission,
                self.publisher.latest_with_agent(&earlier).await?.as_ref().unwrap_or(&earlier),
            )?;
        }
        if submission.spec.stays_on_branch() {
            self.join_branch(&mut submission, &earlier).await?;
        }
        loop {
            let (mut submission, id) = (submission.clone(), earlier.job.id.clone());
            if earlier.job.state.has_ended() && earlier.job.state != JobState::Succeeded {
                let (state, left) = (earlier.job.state, earlier.job.latest_commit().is_some());
                let start = if left { "from what it left" } else { "where that one did" };
                submission
                    .grant
                    .warnings
                    .push(format!("the state of job {id} is {state}; this job starts {start}"));
            }
            let submitted = self.fleet.apply(move |fleet, now| {
                fleet.can_follow(&earlier).then(|| fleet.submit(submission, Some(&earlier), now))
            });
            match submitted.await? {
                Some(outcome) => return Ok(outcome),
                None => earlier = self.store.get(&id).await?,
            }
        }
    }

    /// A branch only moves forward. So a retry that would fork it gets one of its own, as any other retry does.
    async fn join_branch(&self, submission: &mut Submission, earlier: &JobRecord) -> Result<(), Error> {
        let (id, branch) = (&earlier.job.id, earlier.job.branch());
        let later = self.store.jobs_on_branch_after(&earlier.job.branch_of, earlier.sequence).await?;
        let moves_it = |job: &&Job| !job.state.has_ended() || job.new_tip().is_some();
        match later.iter().map(|record| &record.job).rfind(moves_it).map(|job| &job.id) {
            None => submission.branch_of = earlier.job.branch_of.clone(),
            Some(newest) if submission.retry_of.is_some() => {
                let note = format!("job {newest} has moved {branch} on, so this job has a branch of its own");
                submission.grant.warnings.push(note);
            }
            Some(newest) => {
                return Err(Error::refused(format!("job {newest} has gone on from job {id} already"))
                    .hint(format!("continue that one: muster continue {newest} PROMPT")));
            }
        }
        Ok(())
    }
}

fn check_agent(submission: &Submission, earlier: &JobRecord) -> Result<(), Error> {
    let (id, began) = (&earlier.job.id, earlier.last_author().map(|agent| &agent.name));
    match submission.grant.agents.first().map(|agent| &agent.definition) {
        Some(agent) if Some(&agent.name) == began && agent.can_move_conversation() => Ok(()),
        Some(agent) if Some(&agent.name) == began => {
            Err(Error::refused(format!("Muster cannot move a conversation of {} to another job", agent.name))
                .hint(crate::fleet::start_after("start a new one on the result", id, &agent.name)))
        }
        _ => Err(Error::refused(format!("only the last agent of job {id} can continue it"))),
    }
}

/// The job's source, with commits in the name of whoever asks.
fn source_for(caller: &Principal, job: &Job) -> Option<Source> {
    let source = job.spec.source.clone()?;
    Some(if caller.name == job.submitter {
        source
    } else {
        Source { author: GitIdentity::of(&caller.name), ..source }
    })
}
