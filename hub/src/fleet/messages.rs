//! Adds people's messages to a job, and notes what became of those that came too late.

use super::{Fleet, JobRecord};
use jiff::Timestamp;
use muster_common::Error;
use muster_common::base::ids::JobId;
use muster_common::job::message::Message;
use muster_common::network::Rule;

/// The question that an answer is meant for: the job's attempt, and the number of its park.
pub(crate) type QuestionId = (u32, u32);

impl JobRecord {
    pub(crate) fn question_id(&self) -> Option<QuestionId> {
        self.job.question().map(|_| (self.job.attempt, self.job.progress.parks))
    }

    pub(crate) fn has_late_messages(&self) -> bool {
        !self.is_active() && self.job.queued_messages().next().is_some()
    }
}

impl Fleet {
    /// `rules` are those that an answer allows. Returns false, and changes nothing, if the job has ended or its open
    /// question is not `answered`.
    pub(crate) fn add_message(
        &mut self,
        id: &JobId,
        message: Message,
        answered: Option<QuestionId>,
        rules: Vec<Rule>,
        now: Timestamp,
    ) -> Result<bool, Error> {
        let Some(mut record) =
            self.copy(id).filter(|record| !record.job.state.has_ended() && record.question_id() == answered)
        else {
            return Ok(false);
        };
        record.job.check_room_for(&message.text)?;
        record.job.messages.push(message);
        if let Some(question) = record.job.progress.question.as_mut().filter(|_| answered.is_some()) {
            question.is_answered = true;
            record.job.progress.parked_until = Some(now);
            record.show_as_assigned();
        }
        self.nodes_to_tell.extend(record.assigned_node().cloned());
        self.save_job(record);
        Ok(rules.is_empty() || self.add_rules(id, rules, Vec::new()))
    }

    /// Gives the job's queued messages their follow-up, or the reason why they have none.
    pub(crate) fn settle_messages(&mut self, stored: JobRecord, outcome: Result<JobId, String>) {
        let mut record =
            self.changed_jobs.get(&stored.job.id).map_or(stored, |changed| (*changed.record).clone());
        let late = record.job.messages.iter_mut().skip(record.job.progress.delivered as usize);
        for message in late.filter(|message| message.follow_up.is_none() && message.why_undelivered.is_none())
        {
            (message.follow_up, message.why_undelivered) = (outcome.clone().ok(), outcome.clone().err());
        }
        self.keep_unannounced(record);
    }
}
