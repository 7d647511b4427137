//! Starts the job with which a node checks itself.

use super::{Fleet, Submission};
use crate::fleet::scheduler::Placement;
use jiff::Timestamp;
use muster_common::base::ids::{JobId, Name};
use muster_common::job::spec::JobSpec;

impl Fleet {
    /// It skips the queue, since a node that is being upgraded is often full or drained. The error says why not.
    pub(crate) fn start_self_check(
        &mut self,
        name: &Name,
        id: JobId,
        spec: JobSpec,
        now: Timestamp,
    ) -> Result<(), String> {
        let node = self.nodes.get(name).filter(|node| node.session.is_some() && node.is_attested);
        let node = node.ok_or_else(|| format!("node {name} is offline"))?;
        if let Some(shortage) = &node.shortage {
            return Err(format!("node {name} is {shortage}"));
        }
        let attested = node.record.attested.as_ref().ok_or_else(|| format!("node {name} is quarantined"))?;
        let confined = attested.posture.is_confined();
        let submission = Submission {
            brief: None,
            cause: None,
            repository_name: None,
            team: None,
            team_needs: Default::default(),
            branch_of: id.clone(),
            id: id.clone(),
            submitter: Name::from_hint(&format!("node.{name}")),
            submitter_is_admin: false,
            spec,
            manifest: None,
            grant: Default::default(),
            secret_needs: Default::default(),
            agent_needs: Default::default(),
            retry_of: None,
            resumes: None,
            merged: None,
            queue: true,
            sealed_env: None,
            request_sha256: None,
            default_limits: Default::default(),
            request_id: None,
        };
        let record = self.record_for(submission, None, now).map_err(|refusal| refusal.to_string())?;
        self.last_sequence += 1;
        self.scheduler.occupy(name, record.needs().demand);
        self.save_job(record);
        self.assign(Placement { job: id, node: name.clone(), confined }, now);
        Ok(())
    }
}
