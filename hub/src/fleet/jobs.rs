//! Everything that can happen to a job.

use super::{AssignmentState, ChangedJob, Fleet, JobRecord};
use crate::fleet::DefaultLimits;
use crate::fleet::scheduler::{AgentNeeds, Placement, SecretNeeds, Waiting};
use muster_common::Error;
use muster_common::job::artifact::Artifact;

use jiff::Timestamp;
use muster_common::base::ids::{AttemptId, JobId, Name, PackId};
use muster_common::job::grant::Grant;
use muster_common::job::report::{Ending, Exit, Report, SideBranch, Work};
use muster_common::job::spec::{JobSpec, Snapshot, SourceManifest, StepKind};
use muster_common::job::{
    EXIT_CANCELLED, EXIT_MUSTER_FAILED, EXIT_OVER_BUDGET, EXIT_TIMED_OUT, Job, JobState,
};
use muster_common::network::Rule;
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone)]
pub(crate) struct Submission {
    pub id: JobId,
    pub branch_of: JobId,
    pub submitter: Name,
    pub submitter_is_admin: bool,
    pub spec: JobSpec,
    pub manifest: Option<SourceManifest>,
    pub grant: Grant,
    pub secret_needs: SecretNeeds,
    pub agent_needs: AgentNeeds,
    pub retry_of: Option<JobId>,
    /// The lost job from whose checkpoint it goes on.
    pub resumes: Option<Arc<JobRecord>>,
    /// What it starts from in place of the earlier job's result.
    pub merged: Option<Snapshot>,
    /// Accept it even if no node could take it.
    pub queue: bool,
    pub sealed_env: Option<String>,
    pub request_sha256: Option<String>,
    pub default_limits: DefaultLimits,
    pub request_id: Option<String>,
    pub brief: Option<String>,
    pub cause: Option<muster_common::job::cause::Cause>,
    pub repository_name: Option<String>,
    pub team: Option<Name>,
    pub team_needs: super::TeamNeeds,
}

impl Fleet {
    /// `earlier` is the job that it follows. The error says why the job could never run.
    pub(crate) fn submit(
        &mut self,
        submission: Submission,
        earlier: Option<&JobRecord>,
        now: Timestamp,
    ) -> Result<Job, Error> {
        if let Some(same) = self.current(&submission.id) {
            return Ok(same.job.clone());
        }
        self.check_room_in_queue(&submission.submitter).map_err(Error::refused)?;
        let record = self.record_for(submission, earlier, now)?;
        self.last_sequence += 1;
        self.enqueue(&record);
        let job = record.job.clone();
        self.save_job(record);
        Ok(job)
    }

    /// What [`Self::submit`] would keep, or why it would refuse even with room in the queue.
    pub(crate) fn record_for(
        &self,
        submission: Submission,
        earlier: Option<&JobRecord>,
        now: Timestamp,
    ) -> Result<JobRecord, Error> {
        let Submission {
            id,
            branch_of,
            agent_needs,
            submitter,
            submitter_is_admin,
            spec,
            manifest,
            grant,
            secret_needs,
            retry_of,
            resumes,
            merged,
            queue,
            sealed_env,
            request_sha256,
            default_limits,
            request_id,
            brief,
            cause,
            repository_name,
            team,
            team_needs,
        } = submission;
        let job = Job {
            cause,
            repository_name,
            team,
            messages: Vec::new(),
            brief,
            branch_of,
            inherited: None,
            progress: Default::default(),
            usage: Default::default(),
            cost: None,
            id,
            submitter,
            spec_sha256: spec.sha256(),
            spec: Arc::new(spec),
            retry_of,
            state: JobState::Queued,
            reason: earlier.map(|earlier| format!("it waits for job {}", earlier.job.id)),
            exit_code: None,
            attempt: 0,
            node: None,
            posture: None,
            work: Work::default(),
            checkpoint: None,
            artifacts: Vec::new(),
            submitted_at: now,
            started_at: None,
            finished_at: None,
            publication: None,
        };
        let mut record = JobRecord {
            job,
            sequence: self.last_sequence + 1,
            submitter_is_admin,
            manifest: manifest.clone(),
            grant,
            secret_needs,
            agent_needs,
            added_rules: Vec::new(),
            declined_rules: Vec::new(),
            assignment: AssignmentState::Nobody,
            is_restored: false,
            artifact_blobs: BTreeMap::new(),
            retries_used: 0,
            cancelled_by: None,
            result_packs: Vec::new(),
            spending: Default::default(),
            is_waiting: earlier.is_some(),
            continued: None,
            conversation: None,
            checkpoints: Default::default(),
            leases: Default::default(),
            has_merges: false,
            is_paused_for_owner: false,
            sealed_env,
            request_sha256,
            default_limits,
            request_id,
            team_needs,
        };
        if record.sealed_env.is_some() {
            Arc::make_mut(&mut record.job.spec).env.values_mut().for_each(String::clear);
        }
        if let Some(earlier) = earlier.filter(|earlier| earlier.job.state.has_ended()) {
            record.inherit(earlier)?;
        }
        if merged.is_some() {
            (record.job.inherited, record.manifest, record.has_merges) = (merged, manifest, true);
        }
        resumes.iter().for_each(|lost| record.borrow_checkpoint(lost));
        if !queue && let Some(refusal) = self.refusal(&record) {
            return Err(refusal);
        }
        Ok(record)
    }

    /// A running job ends when its node has stopped it and sent its work.
    pub(crate) fn cancel(&mut self, id: &JobId, by: &Name, now: Timestamp) {
        let Some(mut record) = self.copy(id).filter(|record| record.cancelled_by.is_none()) else { return };
        record.cancelled_by = Some(by.clone());
        match record.assigned_node() {
            Some(node) => drop(self.nodes_to_tell.insert(node.clone())),
            None => {
                self.scheduler.dequeue(&record.needs(), record.sequence);
                conclude(&mut record, Exit { ending: Ending::Cancelled, code: 0, reason: None }, now);
            }
        }
        self.save_job(record);
    }

    pub(crate) fn cancel_all_of(&mut self, submitter: &Name, by: &Name, now: Timestamp) {
        let theirs = self.jobs.values().filter(|record| record.job.submitter == *submitter);
        for id in theirs.map(|record| record.job.id.clone()).collect::<Vec<_>>() {
            self.cancel(&id, by, now);
        }
    }

    /// Returns false if the job has ended.
    pub(crate) fn add_rules(&mut self, id: &JobId, rules: Vec<Rule>, declined: Vec<Rule>) -> bool {
        let Some(mut record) = self.copy(id).filter(|record| !record.job.state.has_ended()) else {
            return false;
        };
        for (list, rules) in [(&mut record.added_rules, rules), (&mut record.declined_rules, declined)] {
            for rule in rules {
                if !list.contains(&rule) {
                    list.push(rule);
                }
            }
        }
        self.nodes_to_tell.extend(record.assigned_node().cloned());
        self.save_job(record);
        true
    }

    /// The job, if this is its latest attempt and that node's to report on.
    pub(crate) fn assigned(&self, node: &Name, attempt: &AttemptId) -> Option<Arc<JobRecord>> {
        self.jobs.get(&attempt.job).filter(|record| record.is_assigned_to(node, attempt)).cloned()
    }

    /// The node has the attempt. If it had been given up for lost, it is running again.
    pub(crate) fn accept(&mut self, node: &Name, attempt: &AttemptId) {
        let Some(assigned) = self.assigned(node, attempt) else { return };
        if assigned.assignment == AssignmentState::Assigned || assigned.job.state == JobState::Lost {
            let mut record = JobRecord { assignment: AssignmentState::Accepted, ..(*assigned).clone() };
            record.show_as_assigned();
            self.save_job(record);
        }
    }

    /// Returns false, and changes nothing, if the attempt is stale or another node's. `result` is the pack of its
    /// work, and the shared objects that this builds on.
    pub(crate) fn finish(
        &mut self,
        node: &Name,
        report: Report,
        result: Option<(PackId, SourceManifest)>,
        now: Timestamp,
    ) -> bool {
        let Some(assigned) = self.assigned(node, &report.attempt) else { return false };
        let mut record = (*assigned).clone();
        self.release(&mut record, AssignmentState::Reported);
        self.finalise_usage(&mut record, now);
        let (pack, manifest) = result.unzip();
        record.manifest = manifest.or(record.manifest);
        let Report { attempt, mut exit, work } = report;
        if exit.ending == Ending::Moved && record.cancelled_by.is_none() && record.has_used_up_a_limit() {
            exit = Exit::because(Ending::OverBudget, "stopped to be moved, with nothing left of its limit");
        }
        let is_given_back = exit.ending == Ending::Declined
            || (exit.ending == Ending::Moved && record.why_immovable().is_none());
        let is_retried = matches!(exit.ending, Ending::NotRun | Ending::Lost) && may_retry(&record);
        if is_retried || (is_given_back && record.cancelled_by.is_none()) {
            if pack != record.checkpoints.pack {
                set_aside(&mut record, work, pack, attempt.number);
            }
            if is_retried {
                self.retry(&mut record, exit.reason);
            } else {
                let why = exit.reason.unwrap_or_else(|| "it is to go on elsewhere".to_owned());
                self.requeue(&mut record, Some(format!("{node} gave it back: {why}")));
            }
        } else {
            record.result_packs.extend(pack);
            let result = &mut record.job.work;
            (result.commit, result.secret_found) =
                (work.commit, work.secret_found.or(result.secret_found.take()));
            result.side_branches.extend(work.side_branches);
            (result.warnings, result.size) = (work.warnings, work.size);
            conclude(&mut record, exit, now);
        }
        self.save_job(record);
        true
    }

    pub(super) fn assign(&mut self, placement: Placement, now: Timestamp) {
        let (Some(mut record), Some(node)) = (self.copy(&placement.job), self.nodes.get_mut(&placement.node))
        else {
            return;
        };
        let posture = node.record.attested.as_ref().map(|attested| attested.posture);
        node.jobs.insert(placement.job);
        self.nodes_to_tell.insert(placement.node.clone());
        record.assignment = AssignmentState::Assigned;
        record.leases.length = may_retry(&record).then_some(self.settings.lease);
        record.go_on_from_checkpoint();
        self.set_attempt_budget(&mut record, now);
        record.job = Job {
            state: JobState::Running,
            reason: None,
            attempt: record.job.attempt + 1,
            node: Some(placement.node),
            posture: posture.map(|posture| if placement.confined { posture } else { posture.unconfined() }),
            started_at: Some(now),
            ..record.job
        };
        self.save_job(record);
    }

    /// The node has been away too long. A job that may not run twice stays the node's, in case it comes back.
    pub(super) fn end_lease(&mut self, node: &Name, now: Timestamp) {
        for mut record in self.jobs_of(node).into_iter().filter(|record| record.job.state != JobState::Lost) {
            let reason = format!("node {node} went away, and did not come back within the lease");
            self.finalise_usage(&mut record, now);
            if may_retry(&record) {
                record.note_given_up();
                self.release(&mut record, AssignmentState::Nobody);
                self.retry(&mut record, Some(reason));
            } else {
                conclude(&mut record, Exit::because(Ending::Lost, reason), now);
            }
            self.save_job(record);
        }
    }

    pub(super) fn abandon_jobs(&mut self, node: &Name, now: Timestamp) {
        for record in self.jobs_of(node) {
            self.give_up(record, format!("node {node} was revoked"), now);
        }
    }

    /// Squares the hub's view with the attempts that a node says it has.
    pub(super) fn reconcile(&mut self, node: &Name, attempts: &[AttemptId], now: Timestamp) {
        for mut record in self.jobs_of(node) {
            if attempts.contains(&record.attempt()) {
                self.accept(node, &record.attempt());
            } else if record.assignment == AssignmentState::Accepted || record.job.state == JobState::Lost {
                self.give_up(record, format!("node {node} came back without the job"), now);
            } else {
                // It never arrived there, so it has not run.
                self.release(&mut record, AssignmentState::Nobody);
                match record.cancelled_by {
                    Some(_) => {
                        conclude(&mut record, Exit { ending: Ending::Cancelled, code: 0, reason: None }, now)
                    }
                    None => self.requeue(&mut record, None),
                }
                self.save_job(record);
            }
        }
    }

    /// `record` must be as it is on disk.
    pub(super) fn restore_job(&mut self, mut record: JobRecord) {
        match record.assigned_node() {
            Some(name) => self.count_on_node(name, &record),
            None if record.is_restored => {
                record.mark_lost_after_restore(self.settled_at);
                return self.save_job(record);
            }
            None => self.enqueue(&record),
        }
        self.track(Arc::new(record));
    }

    /// For a job that the scheduler has not placed.
    pub(super) fn count_on_node(&mut self, name: &Name, record: &JobRecord) {
        if !record.is_parked() {
            self.scheduler.occupy(name, record.needs().demand);
        }
        self.nodes.entry(name.clone()).or_default().jobs.insert(record.job.id.clone());
    }

    fn give_up(&mut self, mut record: JobRecord, reason: String, now: Timestamp) {
        record.note_given_up();
        self.release(&mut record, AssignmentState::Nobody);
        self.finalise_usage(&mut record, now);
        if record.is_restored {
            record.mark_lost_after_restore(now);
        } else if may_retry(&record) {
            self.retry(&mut record, Some(reason));
        } else {
            conclude(&mut record, Exit::because(Ending::Lost, reason), now);
        }
        self.save_job(record);
    }

    fn release(&mut self, record: &mut JobRecord, assignment: AssignmentState) {
        if let Some(name) = record.assigned_node() {
            if !record.is_parked() {
                self.scheduler.vacate(name, record.needs().demand);
            }
            self.nodes_to_tell.insert(name.clone());
            if let Some(node) = self.nodes.get_mut(name) {
                node.jobs.remove(&record.job.id);
            }
        }
        (record.assignment, record.job.progress.parked_until) = (assignment, None);
        record.is_paused_for_owner = false;
    }

    fn retry(&mut self, record: &mut JobRecord, why: Option<String>) {
        record.retries_used += 1;
        self.requeue(record, why.map(|why| format!("attempt {}: {why}", record.job.attempt)));
    }

    fn requeue(&mut self, record: &mut JobRecord, reason: Option<String>) {
        if record.is_restored {
            return record.mark_lost_after_restore(self.settled_at);
        }
        record.assignment = AssignmentState::Nobody;
        let job = &mut record.job;
        (job.state, job.reason, job.node, job.posture, job.started_at) =
            (JobState::Queued, reason, None, None, None);
        (job.exit_code, job.finished_at) = (None, None);
        self.enqueue(record);
    }

    pub(super) fn enqueue(&mut self, record: &JobRecord) {
        if let Some(awaited) = record.awaited() {
            return self.followers.entry(awaited.clone()).or_default().push(record.job.id.clone());
        }
        let repository = record.job.spec.source.as_ref().map(|source| source.repository.clone());
        self.scheduler.enqueue(
            record.needs(),
            record.sequence,
            Waiting {
                job: record.job.id.clone(),
                repository,
                has_caches: !record.job.spec.caches.is_empty(),
            },
        );
    }

    pub(super) fn copy(&self, id: &JobId) -> Option<JobRecord> {
        self.jobs.get(id).map(|record| (**record).clone())
    }

    pub(super) fn jobs_of(&self, node: &Name) -> Vec<JobRecord> {
        self.nodes.get(node).into_iter().flat_map(|node| &node.jobs).filter_map(|id| self.copy(id)).collect()
    }

    /// Every change to a job ends here.
    pub(super) fn save_job(&mut self, record: JobRecord) {
        self.announce_job(&record);
        self.keep_unannounced(record);
    }

    /// For a change that leaves the state as it is. The fleet has forgotten that of a job which has ended.
    pub(super) fn keep_unannounced(&mut self, mut record: JobRecord) {
        // Other jobs can build on a lost one, which may yet come back and go on.
        if record.job.state == JobState::Lost {
            record.share_blobs();
        }
        self.garbage.extend(
            self.jobs.get(&record.job.id).into_iter().flat_map(|before| record.dropped_since(before)),
        );
        let (id, record) = (record.job.id.clone(), Arc::new(record));
        if record.job.state.has_ended() {
            self.endings.extend(self.followers.remove(&id).map(|followers| (record.clone(), followers)));
        }
        let stored = match self.changed_jobs.get(&id) {
            Some(changed) => changed.stored,
            None => self.jobs.get(&id).map(|before| before.stage()),
        };
        self.track(record.clone());
        self.changed_jobs.insert(id, ChangedJob { record, stored });
    }

    fn track(&mut self, record: Arc<JobRecord>) {
        let id = record.job.id.clone();
        if let Some(before) = self.jobs.remove(&id) {
            self.queue.remove(&before);
            self.count_against_share(&before, -1);
            if let Some(until) = before.wakes_at() {
                self.parked.remove(&(until, id.clone()));
            }
        }
        self.queue.add(&record);
        self.count_against_share(&record, 1);
        self.parked.extend(record.wakes_at().map(|until| (until, id.clone())));
        let is_agent = record.has_a_slot() && record.job.spec.has(StepKind::Agent);
        let is_halted = record.spending.halt.is_some();
        for (set, belongs) in [
            (&mut self.running_agents, is_agent),
            (&mut self.halted_agents, is_agent && is_halted),
            (&mut self.working_agents, is_agent && !is_halted && record.working_agent().is_some()),
        ] {
            if belongs {
                set.insert(id.clone())
            } else {
                set.remove(&id)
            };
        }
        if record.is_active() {
            self.jobs.insert(id, record);
        }
    }
}

fn may_retry(record: &JobRecord) -> bool {
    record.cancelled_by.is_none()
        && !record.is_restored
        && record.retries_used < record.job.spec.retries
        && !record.has_used_up_a_limit()
}

/// Keeps work that is not the job's result on side branches. It replaces what that attempt left under the same names.
pub(super) fn set_aside(record: &mut JobRecord, work: Work, pack: Option<PackId>, attempt: u32) {
    let Some(pack) = pack else { return };
    let main = work.commit.map(|commit| SideBranch { name: format!("attempt{attempt}"), commit });
    let sides = work.side_branches.into_iter().map(|side| SideBranch {
        name: SideBranch::safe_name(&format!("attempt{attempt}-{}", side.name)),
        commit: side.commit,
    });
    let kept = &mut record.job.work;
    for side in main.into_iter().chain(sides) {
        kept.side_branches.retain(|other| other.name != side.name);
        kept.side_branches.push(side);
    }
    kept.secret_found = kept.secret_found.take().or(work.secret_found);
    if !record.result_packs.contains(&pack) {
        record.result_packs.insert(0, pack);
    }
}

pub(super) fn conclude(record: &mut JobRecord, exit: Exit, now: Timestamp) {
    let (state, code) = match exit.ending {
        Ending::Exited if exit.code == 0 => (JobState::Succeeded, 0),
        Ending::Exited => (JobState::Failed, exit.code),
        Ending::Moved if record.cancelled_by.is_none() => (JobState::Lost, EXIT_MUSTER_FAILED.into()),
        Ending::Cancelled | Ending::Declined | Ending::Moved => (JobState::Cancelled, EXIT_CANCELLED.into()),
        Ending::TimedOut => (JobState::TimedOut, EXIT_TIMED_OUT.into()),
        Ending::OverBudget => (JobState::Failed, EXIT_OVER_BUDGET.into()),
        Ending::NotRun => (JobState::Failed, EXIT_MUSTER_FAILED.into()),
        Ending::Lost => (JobState::Lost, EXIT_MUSTER_FAILED.into()),
    };
    let reason = match (&record.cancelled_by, exit.reason) {
        (Some(person), None) if state == JobState::Cancelled => Some(format!("cancelled by {person}")),
        (Some(person), Some(how)) if state == JobState::Cancelled => {
            Some(format!("cancelled by {person}; {how}"))
        }
        (_, reason) => reason,
    };
    let job = &mut record.job;
    (job.state, job.exit_code, job.reason, job.finished_at) = (state, Some(code), reason, Some(now));
}

impl Fleet {
    /// `blobs` has those that the job lacks. Returns false unless the attempt is that node's, and each artifact has a blob.
    pub(crate) fn set_artifacts(
        &mut self,
        node: &Name,
        attempt: &AttemptId,
        artifacts: Vec<Artifact>,
        mut blobs: BTreeMap<String, String>,
    ) -> bool {
        let Some(mut record) = self.assigned(node, attempt).map(|assigned| (*assigned).clone()) else {
            return false;
        };
        record.artifact_blobs.append(&mut blobs);
        record.artifact_blobs.retain(|digest, _| artifacts.iter().any(|artifact| artifact.sha256 == *digest));
        let is_whole = artifacts.iter().all(|artifact| record.artifact_blobs.contains_key(&artifact.sha256));
        if is_whole {
            record.job.artifacts = artifacts;
            self.save_job(record);
        }
        is_whole
    }
}
