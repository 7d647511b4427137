//! An attempt's progress, and the pauses that a provider's rate limit or its agent's question puts in it.
//!
//! A parked attempt stays its node's, and takes none of that node's room.

use super::{Fleet, JobRecord};
use jiff::Timestamp;
use muster_common::base::ids::{AttemptId, JobId, Name};
use muster_common::fleet::node::Resources;
use muster_common::job::JobState;
use muster_common::job::progress::Progress;
use std::collections::BTreeMap;

/// Grows as an attempt goes on, so that a report which was overtaken can be told.
fn extent(progress: &Progress) -> (u32, usize, usize, u64) {
    let finished = progress.runs.iter().filter(|run| run.finished_at.is_some()).count();
    (progress.parks, progress.runs.len(), finished, progress.usage().tokens().unwrap_or_default().total())
}

impl JobRecord {
    pub(super) fn is_parked(&self) -> bool {
        self.job.progress.parked_until.is_some()
    }

    /// One that is paused for its node's owner goes on without asking, so it keeps its place.
    pub(super) fn has_a_slot(&self) -> bool {
        matches!(self.job.state, JobState::Running | JobState::Paused) && !self.is_parked()
    }

    pub(crate) fn parks_over(&self) -> u32 {
        self.job.progress.parks.saturating_sub(self.is_parked().into())
    }

    /// When it may go on, if it waits to.
    pub(super) fn wakes_at(&self) -> Option<Timestamp> {
        self.job
            .progress
            .parked_until
            .filter(|_| self.job.state == JobState::Paused && self.cancelled_by.is_none())
    }

    /// Gives it the state of a job that its node has.
    pub(super) fn show_as_assigned(&mut self) {
        let job = &mut self.job;
        (job.exit_code, job.finished_at) = (None, None);
        (job.state, job.reason) = match job.progress.parked_until {
            Some(_) if let Some(question) = &job.progress.question => {
                let asks =
                    || format!("it asks: {}", muster_common::base::text::one_line(&question.sentence()));
                (
                    JobState::Paused,
                    Some(if question.is_answered {
                        "it has its answer, and waits for its node".to_owned()
                    } else {
                        asks()
                    }),
                )
            }
            Some(until) => (JobState::Paused, Some(format!("parked by a rate limit until {until:.0}"))),
            None if self.is_paused_for_owner => (JobState::Paused, Some("its node is in use".to_owned())),
            None => (JobState::Running, None),
        };
    }
}

impl Fleet {
    /// Returns false, and changes nothing, if the attempt is stale or another node's.
    pub(crate) fn report_progress(
        &mut self,
        node: &Name,
        attempt: &AttemptId,
        mut progress: Progress,
        now: Timestamp,
    ) -> bool {
        let Some(assigned) = self.assigned(node, attempt) else { return false };
        let known = &assigned.job.progress;
        // The node begins a park, and only the hub ends one.
        if progress.parks == known.parks || progress.parked_until.is_none() {
            progress.parked_until = known.parked_until;
            progress.question.clone_from(&known.question);
        }
        progress.delivered = progress.delivered.max(known.delivered).min(assigned.job.messages.len() as u32);
        let is_repeat = match assigned.job.state {
            // The hub has marked its own copy as partial.
            JobState::Lost => extent(&progress) == extent(known),
            _ => progress == *known,
        };
        if is_repeat || extent(&progress) < extent(known) {
            return true;
        }
        let mut record = (*assigned).clone();
        record.job.progress = progress;
        if record.is_parked() && !assigned.is_parked() {
            self.scheduler.vacate(node, record.needs().demand);
        }
        if record.job.state != JobState::Lost {
            record.show_as_assigned();
        }
        if record.parks_over() != assigned.parks_over() {
            self.nodes_to_tell.insert(node.clone());
        }
        self.record_usage(&mut record, now);
        self.save_job(record);
        true
    }

    /// Lets the parked jobs go on whose time has come. One that finds its node full keeps its claim on that node
    /// and on `max_agents`, so that no queued job overtakes it.
    pub(super) fn wake_parked(&mut self, now: Timestamp) {
        let (mut agent_room, mut claims) = (self.agent_room(now), BTreeMap::<Name, Resources>::new());
        let due = self.parked.iter().take_while(|(until, _)| *until <= now);
        for id in due.map(|(_, id)| id.clone()).collect::<Vec<JobId>>() {
            let Some(record) = self.jobs.get(&id).filter(|_| agent_room != Some(0)) else { continue };
            if self.budget_stop(record.job.team.as_ref(), now).is_some() {
                continue;
            }
            let Some(node) = record.assigned_node().filter(|node| self.can_go_on(node)).cloned() else {
                continue;
            };
            agent_room = agent_room.map(|room| room - 1);
            let (demand, claimed) = (record.needs().demand, claims.get(&node).copied().unwrap_or_default());
            if !self.scheduler.has_room(&node, demand, claimed) {
                claims.insert(node, claimed.plus(demand));
                continue;
            }
            let mut record = (**record).clone();
            (record.job.progress.parked_until, record.job.progress.question) = (None, None);
            record.show_as_assigned();
            self.scheduler.occupy(&node, demand);
            self.nodes_to_tell.insert(node);
            self.save_job(record);
        }
        self.scheduler.set_claims(claims);
        self.scheduler.set_agent_room(agent_room);
        self.scheduler.set_teams_out_of_budget(self.teams_out_of_budget(now));
    }

    /// A draining node finishes what it has.
    pub(super) fn can_go_on(&self, name: &Name) -> bool {
        let node = self.nodes.get(name);
        node.filter(|node| node.in_use.is_none())
            .is_some_and(|node| node.session.is_some() && node.is_attested && node.record.attested.is_some())
    }
}
