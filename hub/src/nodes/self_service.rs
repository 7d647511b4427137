//! What a node may ask for itself, with no person's login: a check, and leaving the fleet.

use super::Nodes;
use crate::access::audit::AuditTarget;
use crate::access::{Action, Actor};
use crate::background::to_completion;
use muster_common::Error;
use muster_common::base::ids::{self, AttemptId, JobId, Name};
use muster_common::job::log::LogStream;
use muster_common::job::{Job, JobState, self_check};
use muster_proto::v1::{CheckSelfResponse, LeaveResponse};
use std::sync::Arc;
use std::time::Duration;

/// Beyond the job's own timeout, for a node that never reports.
const TIMEOUT: Duration = Duration::from_secs(150);

impl Nodes {
    pub(crate) async fn check_self(
        self: &Arc<Self>,
        caller: &Actor,
        tools: Vec<String>,
    ) -> Result<CheckSelfResponse, Error> {
        let (nodes, node) = (self.clone(), caller.clone());
        let work = to_completion(async move { nodes.run_self_check(&node, &tools).await });
        caller.audited(Action::CheckNode, AuditTarget::named(&caller.name), work).await
    }

    pub(crate) async fn leave(self: &Arc<Self>, caller: &Actor, force: bool) -> Result<LeaveResponse, Error> {
        let (nodes, name) = (self.clone(), caller.name.clone());
        let target = AuditTarget::named(&name).with("force", force.then_some(true));
        caller
            .audited(
                Action::LeaveFleet,
                target,
                to_completion(async move { nodes.let_leave(name, force).await }),
            )
            .await
    }

    /// The hub writes the job. It has no repository, secret or network, and goes to the caller alone.
    async fn run_self_check(&self, caller: &Actor, tools: &[String]) -> Result<CheckSelfResponse, Error> {
        let (name, spec) = (caller.name.clone(), self_check::spec(&caller.name, tools)?);
        self.repositories.check_room_for_new_work()?;
        self.access.throttles.self_check(&caller.key.sha256)?;
        let id = JobId::for_request(&name, &ids::random_id());
        let started = id.clone();
        let start = self.fleet.apply(move |fleet, now| fleet.start_self_check(&name, started, spec, now));
        start.await?.map_err(Error::refused)?;

        let job = tokio::time::timeout(TIMEOUT, self.off_its_node(&id)).await.ok().transpose()?;
        let Some(job) = job.filter(|job| job.state.has_ended()) else {
            let (cancelled, by) = (id.clone(), caller.name.clone());
            self.fleet.apply(move |fleet, now| fleet.cancel(&cancelled, &by, now)).await?;
            return Err(
                Error::aborted(format!("the node did not run job {id}")).hint("see its log, and try again")
            );
        };
        let log = self.logs.read(&AttemptId { job: id, number: job.attempt }, 0).await?;
        let frames = log.into_iter().flat_map(|chunk| chunk.frames);
        let output: Vec<u8> =
            frames.filter(|frame| frame.stream() == LogStream::Stdout).flat_map(|frame| frame.data).collect();
        Ok(CheckSelfResponse { job: Some(job.into()), output: String::from_utf8_lossy(&output).into_owned() })
    }

    /// The job, once it has ended or its node has given it back.
    async fn off_its_node(&self, id: &JobId) -> Result<Job, Error> {
        let mut watcher = self.fleet.watchers.watch(id);
        loop {
            let job = self.store.get(id).await?.job;
            if job.state.has_ended() || job.state == JobState::Queued {
                return Ok(job);
            }
            watcher.changed().await;
        }
    }

    async fn let_leave(&self, name: Name, force: bool) -> Result<LeaveResponse, Error> {
        let leaving = name.clone();
        let (jobs, is_in_use) = self.fleet.apply(move |fleet, _| fleet.drain_to_leave(&leaving)).await?;
        let has_left = force || jobs.is_empty();
        if has_left {
            self.cut_off(&name, &name).await?;
        }
        Ok(LeaveResponse { has_left, jobs: muster_common::base::wire::strings(jobs), is_in_use })
    }
}
