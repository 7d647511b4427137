//! The promises. They are judged by what the machines do and the hub saves, and never by the fleet's memory.

use super::*;
use muster_common::base::ids::{CommitId, PackId};
use muster_common::job::spec::{Source, SourceManifest};

#[derive(Default)]
pub(super) struct Referee {
    /// Each attempt that has started a step, and whether its node gave it back to be moved.
    runs: BTreeMap<AttemptId, bool>,
    final_commits: BTreeMap<AttemptId, CommitId>,
    /// Those that a later attempt was told to go on from.
    resumed: BTreeSet<CommitId>,
    commits: u64,
    deleted: BTreeSet<Blob>,
    pub seen: BTreeSet<&'static str>,
}

pub(super) fn source() -> Source {
    let source = serde_json::json!({
        "repository": muster_common::base::ids::RepositoryId::random(),
        "commit": "a".repeat(40),
        "author": {"name": "owner", "email": "owner@example.com"},
    });
    serde_json::from_value(source).unwrap()
}

pub(super) fn pack() -> (PackId, SourceManifest) {
    let pack = PackId::random();
    (pack.clone(), SourceManifest { pack, shallow: Vec::new() })
}

impl Referee {
    pub(super) fn new_commit(&mut self) -> CommitId {
        self.commits += 1;
        format!("{:040x}", self.commits).parse().unwrap()
    }

    pub(super) fn note_run(&mut self, attempt: &AttemptId) {
        assert!(self.runs.insert(attempt.clone(), false).is_none(), "attempt {attempt} was started twice");
    }

    pub(super) fn final_commit(&mut self, attempt: &AttemptId, ending: Ending) -> CommitId {
        if !self.final_commits.contains_key(attempt) {
            let commit = self.new_commit();
            self.final_commits.insert(attempt.clone(), commit);
            self.runs.insert(attempt.clone(), ending == Ending::Moved);
        }
        self.final_commits[attempt].clone()
    }

    pub(super) fn watch(&self, hosts: &[Host], tick: u64) {
        let mut running = Vec::new();
        for attempt in hosts.iter().flat_map(|host| host.running(tick)) {
            assert!(!running.contains(&&attempt.job), "two attempts of job {} run at once", attempt.job);
            running.push(&attempt.job);
        }
    }

    pub(super) fn judge_change(&mut self, before: Option<&JobRecord>, record: &JobRecord) {
        let (Some(JobRecord { job: was, assignment, .. }), job) = (before, &record.job) else { return };
        let may_come_back = matches!(assignment, AssignmentState::Assigned | AssignmentState::Accepted);
        if was.state == JobState::Lost && may_come_back && job.state != JobState::Lost {
            self.seen.insert("back from lost");
        } else if was.state.has_ended() {
            assert_eq!((was.state, was.exit_code), (job.state, job.exit_code), "a job had two final states");
            assert_eq!(was.attempt, job.attempt, "a job that had ended was started again");
        }
        assert!(was.work.commit.is_none() || was.work.commit == job.work.commit, "a job had two results");
        if job.attempt > was.attempt {
            let commit = record.checkpoints.resumption.as_ref().and_then(|from| from.commit.clone());
            self.seen.extend(commit.is_some().then_some("resumed"));
            self.resumed.extend(commit);
        }
    }

    pub(super) fn judge_garbage(&mut self, garbage: Vec<Blob>, jobs: &BTreeMap<JobId, Arc<JobRecord>>) {
        if garbage.is_empty() {
            return;
        }
        self.seen.insert("replaced checkpoint");
        self.deleted.extend(garbage);
        self.judge_packs(jobs);
    }

    fn judge_packs(&self, jobs: &BTreeMap<JobId, Arc<JobRecord>>) {
        for pack in
            jobs.values().flat_map(|record| record.result_packs.iter().chain(&record.checkpoints.pack))
        {
            assert!(!self.deleted.contains(&Blob::Pack(pack.clone())), "a pack that a job needs was deleted");
        }
    }

    pub(super) fn judge_the_end(&mut self, jobs: &BTreeMap<JobId, Arc<JobRecord>>) {
        self.judge_packs(jobs);
        for JobRecord { job, .. } in jobs.values().map(|record| &**record) {
            assert!(job.state.has_ended());
            let runs = || self.runs.iter().filter(|(attempt, _)| attempt.job == job.id);
            let moves = runs().filter(|(_, was_moved)| **was_moved).count();
            assert!(
                moves == 0 || job.spec.retries > 0 || job.spec.has(StepKind::Agent),
                "a command was moved"
            );
            assert!(
                runs().count() <= 1 + moves + job.spec.retries as usize,
                "a job ran more often than allowed"
            );
            self.seen.extend((moves > 0 && job.state == JobState::Succeeded).then_some("moved"));
        }
        for (attempt, commit) in &self.final_commits {
            let job = &jobs[&attempt.job].job;
            let is_beside = job.work.side_branches.iter().any(|side| side.commit == *commit);
            let is_kept = is_beside || job.latest_commit() == Some(commit) || self.resumed.contains(commit);
            assert!(is_kept, "the work of attempt {attempt} is lost");
            assert!(
                job.work.commit.as_ref() != Some(commit) || job.attempt == attempt.number,
                "a stale result won"
            );
            self.seen.extend(is_beside.then_some("late work"));
        }
    }
}
