//! A job's latest checkpoint, going on from it, and moving jobs by way of it.

use super::jobs::set_aside;
use super::{Fleet, JobRecord};
use jiff::Timestamp;
use muster_common::base::ids::{AttemptId, JobId, Name, PackId};
use muster_common::job::JobState;
use muster_common::job::checkpoint::{Checkpoint, EarlierAttempt, ResumePoint, Resumption};
use muster_common::job::report::{Report, Work};
use muster_common::job::spec::{Snapshot, SourceManifest, StepKind};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::time::Duration;

/// What the hub keeps beside [`Checkpoint`]. This is a stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Checkpoints {
    pub resumption: Option<Resumption>,
    pub pack: Option<PackId>,
    pub conversation: Option<String>,
    /// Those that the latest attempt went on from.
    pub earlier: Vec<EarlierAttempt>,
    /// These four are of the latest attempt.
    pub asked: u32,
    pub answered: u32,
    pub failure: Option<String>,
    pub is_leaving: bool,
    /// Another job may use these, so they stay when they are replaced.
    shared: BTreeSet<Blob>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Blob {
    Pack(PackId),
    Conversation(String),
    Artifact(String),
}

/// A checkpoint whose blobs are on disk.
pub(crate) struct Upload {
    pub resume_point: ResumePoint,
    pub work: Work,
    /// With the shared objects that it builds on. `None` if there is no work, or it is as in the checkpoint before.
    pub pack: Option<(PackId, SourceManifest)>,
    pub conversation: Option<String>,
}

impl JobRecord {
    /// The commit that an attempt's work starts from, unless that is the source's base.
    pub(crate) fn starting_point(&self) -> Option<Snapshot> {
        self.checkpoint_commit().or(self.job.inherited.clone())
    }

    pub(super) fn checkpoint_commit(&self) -> Option<Snapshot> {
        let commit = self.job.checkpoint.as_ref()?.work.commit.clone()?;
        Some(Snapshot { commit, pack: self.checkpoints.pack.clone()? })
    }

    /// The blobs that a later checkpoint or attempt replaces.
    fn passing_blobs(&self) -> impl Iterator<Item = Blob> + use<> {
        let conversations =
            self.checkpoints.conversation.clone().into_iter().chain(self.conversation.clone());
        conversations.map(Blob::Conversation).chain(self.checkpoints.pack.clone().map(Blob::Pack))
    }

    pub(super) fn share_blobs(&mut self) {
        let blobs = self.passing_blobs();
        self.checkpoints.shared.extend(blobs);
    }

    /// The blobs that `before` had and nothing needs any more.
    pub(super) fn dropped_since(&self, before: &Self) -> BTreeSet<Blob> {
        let results = self.result_packs.iter().cloned().map(Blob::Pack);
        let needed: Vec<_> = self.passing_blobs().chain(results).collect();
        let is_dropped = |blob: &Blob| !needed.contains(blob) && !self.checkpoints.shared.contains(blob);
        let replaced = before
            .artifact_blobs
            .iter()
            .filter(|(digest, key)| self.artifact_blobs.get(*digest) != Some(key));
        before
            .passing_blobs()
            .filter(is_dropped)
            .chain(replaced.map(|(_, key)| Blob::Artifact(key.clone())))
            .collect()
    }

    /// For a retry of a lost job, which has its limits anew.
    pub(super) fn borrow_checkpoint(&mut self, lost: &Self) {
        let Checkpoints { resumption, pack, conversation, .. } = lost.checkpoints.clone();
        let resumption = resumption.map(|resumption| Resumption { time_spent: Duration::ZERO, ..resumption });
        self.checkpoints = Checkpoints { resumption, pack, conversation, ..Checkpoints::default() };
        self.job.checkpoint =
            lost.job.checkpoint.clone().map(|checkpoint| Box::new(Checkpoint { attempt: 0, ..*checkpoint }));
        self.manifest.clone_from(&lost.manifest);
        self.share_blobs();
    }

    /// For a new attempt. It gets the checkpoint's own branch, and the others stay with the job.
    pub(super) fn go_on_from_checkpoint(&mut self) {
        let checkpoints = &mut self.checkpoints;
        (checkpoints.asked, checkpoints.answered, checkpoints.failure) = (0, 0, None);
        checkpoints.is_leaving = false;
        checkpoints.earlier = checkpoints.resumption.iter().flat_map(|from| from.earlier.clone()).collect();
        self.conversation = self.last_agents_conversation();
        if let Some(Checkpoint { attempt, work, .. }) = self.job.checkpoint.as_deref().cloned()
            && !work.side_branches.is_empty()
            // What that attempt has sent since is newer.
            && !self.job.work.side_branches.iter().any(|side| side.name.starts_with(&format!("attempt{attempt}-")))
        {
            let pack = self.checkpoints.pack.clone();
            set_aside(self, Work { commit: None, ..work }, pack, attempt);
        }
    }

    /// In the checkpoint.
    pub(super) fn last_agents_conversation(&self) -> Option<String> {
        let step = self.checkpoints.resumption.as_ref()?.conversation_of?;
        self.checkpoints
            .conversation
            .clone()
            .filter(|_| self.job.spec.tasks().all(|(other, _)| other <= step))
    }

    /// Why its owner has not allowed a move, if so.
    pub(super) fn why_immovable(&self) -> Option<&'static str> {
        let spec = &self.job.spec;
        if spec.retries > 0 {
            None
        } else if !spec.has(StepKind::Agent) {
            Some("it would run its command again, and it has no --retries")
        } else {
            spec.source.is_none().then_some("it has no repository to carry its work, and no --retries")
        }
    }

    /// Returns false if the upload lacks a pack that it needs.
    fn take(&mut self, Upload { resume_point, work, pack, conversation }: Upload, now: Timestamp) -> bool {
        let (job, checkpoints) = (&mut self.job, &mut self.checkpoints);
        let Some((node, posture)) = job.node.clone().zip(job.posture) else { return false };
        match pack {
            Some((pack, manifest)) => (checkpoints.pack, self.manifest) = (Some(pack), Some(manifest)),
            None if work.is_empty() => checkpoints.pack = None,
            None if job.checkpoint.as_ref().is_some_and(|last| last.work.tips() == work.tips()) => {}
            None => return false,
        }
        let ResumePoint { position, time_spent, conversation_of, account } = resume_point;
        let mut known_of = checkpoints.resumption.as_ref().and_then(|last| last.conversation_of);
        if conversation_of.is_some() && conversation.is_some() {
            (known_of, checkpoints.conversation) = (conversation_of, conversation);
        }
        let (attempt, commit) = (job.attempt, work.commit.clone());
        let own =
            EarlierAttempt { job: job.id.clone(), attempt, node, posture, commit: commit.clone(), account };
        let earlier = checkpoints.earlier.iter().cloned().chain([own]).collect();
        checkpoints.resumption =
            Some(Resumption { commit, position, time_spent, conversation_of: known_of, earlier });
        job.checkpoint = Some(Box::new(Checkpoint { attempt, taken_at: now, work }));
        true
    }
}

impl Fleet {
    /// `news` is `Ok(None)` if nothing has changed. Returns false, and drops the upload, if the attempt is stale or
    /// another node's, or the upload is incomplete.
    pub(crate) fn put_checkpoint(
        &mut self,
        node: &Name,
        attempt: &AttemptId,
        answers: u32,
        pending_events: Result<Option<Upload>, String>,
        now: Timestamp,
    ) -> bool {
        let (upload, failure) = pending_events.map_or_else(|why| (None, Some(why)), |upload| (upload, None));
        let mut blobs = Vec::new();
        if let Some(Upload { pack, conversation, .. }) = &upload {
            blobs.extend(pack.clone().map(|(pack, _)| Blob::Pack(pack)));
            blobs.extend(conversation.clone().map(Blob::Conversation));
        }
        if let Some(mut record) = self.assigned(node, attempt).map(|assigned| (*assigned).clone())
            && upload.is_none_or(|upload| record.take(upload, now))
        {
            record.checkpoints.answered = record.checkpoints.answered.max(answers);
            record.checkpoints.failure = failure;
            self.save_job(record);
            return true;
        }
        self.garbage.extend(blobs);
        false
    }

    /// Like [`Self::finish`], for a report that holds all the job's work. If the job was cut short, that is its last
    /// checkpoint.
    pub(crate) fn finish_with_tree(
        &mut self,
        node: &Name,
        report: Report,
        result: Option<(PackId, SourceManifest)>,
        resume_point: ResumePoint,
        now: Timestamp,
    ) -> bool {
        let Some(mut record) = self.assigned(node, &report.attempt).map(|assigned| (*assigned).clone())
        else {
            return false;
        };
        if report.exit.ending.is_cut_short() {
            let conversation = record.conversation.clone();
            record.take(
                Upload { resume_point, work: report.work.clone(), pack: result.clone(), conversation },
                now,
            );
            record.conversation = record.last_agents_conversation();
        } else {
            let checkpoints = &mut record.checkpoints;
            (checkpoints.resumption, checkpoints.pack, checkpoints.conversation) = (None, None, None);
            record.job.checkpoint = None;
        }
        self.save_job(record);
        self.finish(node, report, result, now)
    }

    /// Returns what `answered` comes to once the node has answered, or `None` if there is no node to ask.
    pub(crate) fn ask_for_checkpoint(&mut self, id: &JobId) -> Option<u32> {
        let mut record = self.copy(id).filter(|record| record.job.spec.source.is_some())?;
        let name = record.assigned_node()?.clone();
        self.nodes.get(&name)?.session?;
        record.checkpoints.asked = record.checkpoints.asked.saturating_add(1);
        let asked = record.checkpoints.asked;
        self.nodes_to_tell.insert(name);
        self.save_job(record);
        Some(asked)
    }

    /// Tells a node to give back those of its jobs that can go on elsewhere, which uses up no retry. The node should
    /// be taking no work. Returns each of its jobs, with the reason if it stays.
    pub(crate) fn move_jobs(&mut self, name: &Name) -> Vec<(JobId, Option<&'static str>)> {
        let mut verdicts = Vec::new();
        for mut record in self.jobs_of(name).into_iter().filter(|record| record.job.state != JobState::Lost) {
            let why_not = self.why_staying(&record);
            verdicts.push((record.job.id.clone(), why_not));
            if why_not.is_none() && !record.checkpoints.is_leaving {
                record.checkpoints.is_leaving = true;
                self.nodes_to_tell.insert(name.clone());
                self.save_job(record);
            }
        }
        verdicts
    }

    /// For a job whose node takes no work.
    pub(super) fn why_staying(&self, record: &JobRecord) -> Option<&'static str> {
        // Its tree could not be delivered either, whereas it loses nothing by waiting.
        let is_stuck = record.is_paused_for_owner && record.checkpoints.failure.is_some();
        (record.cancelled_by.is_some().then_some("it is being cancelled"))
            .or(record.is_restored.then_some("it comes from a backup, and is not started again"))
            .or(record.why_immovable())
            .or(is_stuck.then_some("its latest checkpoint failed"))
            .or_else(|| {
                (!self.scheduler.any_suits(&record.needs())).then_some("no other node that is ready suits it")
            })
    }

    /// A job that its node has stopped already moves all the same.
    pub(super) fn call_off_moves(&mut self, name: &Name) {
        for mut record in self.jobs_of(name).into_iter().filter(|record| record.checkpoints.is_leaving) {
            record.checkpoints.is_leaving = false;
            self.nodes_to_tell.insert(name.clone());
            self.save_job(record);
        }
    }
}
