//! Nodes that their owners are using. Such a node pauses its jobs by itself, and says when they should move.

use super::{Fleet, JobRecord, Session};
use muster_common::base::ids::Name;
use muster_common::job::JobState;
use muster_proto::v1::Presence;

impl Fleet {
    pub(crate) fn set_presence(&mut self, name: &Name, session: Session, presence: Presence) {
        let Presence { in_use, is_time_to_move } = presence;
        if !self.is_current(name, session) {
            return;
        }
        let is_in_use = in_use.is_some();
        let is_draining = self.nodes.get(name).is_some_and(|node| node.record.draining);
        for mut record in
            self.jobs_of(name).into_iter().filter(|record| record.is_paused_for_owner != is_in_use)
        {
            record.is_paused_for_owner = is_in_use;
            record.checkpoints.is_leaving &= is_in_use || is_draining;
            if record.job.state != JobState::Lost {
                record.show_as_assigned();
            }
            let id = record.job.id.clone();
            self.nodes_to_tell.insert(name.clone());
            self.save_job(record);
            if is_in_use {
                // The owner may shut the lid next.
                self.ask_for_checkpoint(&id);
            }
        }
        if is_in_use && is_time_to_move {
            self.long_in_use.insert(name.clone());
        } else {
            self.long_in_use.remove(name);
        }
        self.change_node(name, |node| node.in_use = in_use);
    }

    /// Must follow each change to a node, which may have made a place for such jobs.
    pub(super) fn move_yielding_jobs(&mut self) {
        let has_jobs = |name: &&Name| {
            self.nodes.get(*name).is_some_and(|node| node.session.is_some() && !node.jobs.is_empty())
        };
        for name in self.long_in_use.iter().filter(has_jobs).cloned().collect::<Vec<_>>() {
            self.move_jobs(&name);
        }
    }

    pub(super) fn explain_yielding(&self, record: &JobRecord, name: &Name) -> String {
        let node = self.nodes.get(name).filter(|node| node.session.is_some());
        let Some(why) = node.and_then(|node| node.in_use.as_ref()) else {
            return format!("it was paused on {name}, which was in use and is now offline");
        };
        let next = match self.why_staying(record) {
            _ if record.checkpoints.is_leaving => {
                "it is moving to another node, unless it is in a command that may not run twice".to_owned()
            }
            Some(why) => format!("it goes on when that node is idle, and cannot move because {why}"),
            None => "it goes on when that node is idle, or moves after its `idle_move_after`".to_owned(),
        };
        format!("it is paused on {name}, which is in use ({why}); {next}")
    }
}
