//! Runs an attempt's services. Each has a supervisor and a sandbox of its own, so it outlives the daemon as a step does.
//!
//! The job's own tree and the checks' tree each have a group of them, which shares one network with the steps there.
//! That network leads nowhere: a step's way out goes through its own supervisor, which no service has a way to.

mod record;
mod start;

pub(super) use record::spools_in;
pub(super) use start::NotReady;

use super::control::Control;
use super::folder::AttemptFolder;
use super::sequence::RunPlan;
use crate::sandbox::Sandboxes;
use crate::sandbox::executor::{ResolvedImage, SharedNetwork};
use crate::supervisor::{Running, Spool, Stop};
use anyhow::Result;
use muster_common::job::report::{Ending, Exit};
use muster_proto::v1::Presence;
use record::Group;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;

const POLL: Duration = Duration::from_millis(10);
const TIME_TO_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Services<'a> {
    pub folder: &'a AttemptFolder,
    pub control: &'a Control<'a>,
    pub sandboxes: &'a Arc<Sandboxes>,
    pub live: Mutex<Vec<LiveGroup>>,
}

/// A group that has not been stopped.
pub(super) struct LiveGroup {
    group: Group,
    /// Its services are paused while no step of their tree can need them.
    is_idle: watch::Sender<bool>,
    stop: watch::Sender<bool>,
    /// One for each supervisor, which ends when that does.
    supervisors: JoinSet<()>,
}

impl LiveGroup {
    fn new(group: Group, is_idle: bool) -> Self {
        Self {
            group,
            is_idle: watch::Sender::new(is_idle),
            stop: watch::Sender::default(),
            supervisors: JoinSet::new(),
        }
    }

    /// Keeps a supervisor told of pauses and of the stop, and closes its journal if it dies.
    fn follow(&mut self, spool: Spool, running: Option<Running>, mut presence: watch::Receiver<Presence>) {
        let (mut is_idle, mut stop) = (self.is_idle.subscribe(), self.stop.subscribe());
        self.supervisors.spawn(async move {
            let (pauses, paused) = watch::channel(Presence::default());
            let pass_on = async {
                loop {
                    let in_use = presence.borrow_and_update().in_use.clone().or(is_idle.borrow_and_update().then(String::new));
                    pauses.send_replace(Presence { in_use, ..Presence::default() });
                    tokio::select! {
                        Ok(()) = presence.changed() => {}
                        Ok(()) = is_idle.changed() => {}
                        else => std::future::pending().await,
                    }
                }
            };
            // Its data is thrown away, and whatever it wrote as it shut down could land in a tree that has been checked.
            let stop = async {
    // The sender goes when the daemon does, which the service is to outlive.
    if stop.wait_for(|stop| *stop).await.is_err() {
        std::future::pending::<()>().await;
    }
    Stop::AtOnce
};
            if let Some(running) = running {
                tokio::select! { biased; () = pass_on => {}, _ = running.paused_by(paused).wait(stop, || ()) => {} }
            }
            if spool.journal(0).is_ok_and(|journal| journal.is_none_or(|journal| journal.end.is_none())) {
                let _ = spool.close(0, Exit::because(Ending::Lost, "was killed with its supervisor, or its machine restarted"));
            }
        });
    }

    fn network(&self, attempt: &AttemptFolder) -> Option<SharedNetwork> {
        let owner = self.group.sandbox(attempt, self.group.record.network.as_ref()?);
        Some(SharedNetwork { owner, spool: self.group.spool(None) })
    }

    fn is_at_rest(&self) -> bool {
        let is_still = |(member, _)| {
            self.group
                .spool(member)
                .journal(0)
                .ok()
                .flatten()
                .is_none_or(|run| run.end.is_some() || run.pauses.is_under_way())
        };
        self.group.members().all(is_still)
    }
}

impl Services<'_> {
    /// Picks up the groups that an earlier daemon left.
    pub(super) async fn recover(&self) {
        let is_checking = self.folder.latest_mark().is_some_and(|(_, mark)| mark.checked_commit.is_some());
        for group in Group::all_in(&self.folder.path) {
            let spools: Vec<_> = group.members().map(|(member, _)| group.spool(member)).collect();
            let is_idle = group.record.is_for_checks != is_checking;
            let mut live = LiveGroup::new(group, is_idle);
            for spool in spools {
                live.follow(spool.clone(), Running::reattach(&spool).ok().flatten(), self.control.presence());
            }
            // One that was started for a run that never began is started again with it.
            if live.group.record.stopped_at.is_some() || !self.folder.spool.has_started(0) {
                self.stop_group(live).await;
            } else {
                self.live.lock().await.push(live);
            }
        }
    }

    /// Before that run's tree is arranged: stops the services that must not go on.
    pub(super) async fn clear_for(&self, plan: &RunPlan) {
        let is_for_checks = plan.mark.checked_commit.is_some();
        self.stop_where(|live| match live.group.record.is_for_checks {
            of_checks if of_checks == is_for_checks => {
                let has_lost_network =
                    matches!(live.group.spool(None).journal(0), Ok(Some(journal)) if journal.end.is_some());
                plan.starts_services
                    || has_lost_network
                    || live.group.folder == Group::folder_for(&self.folder.path, plan.run)
            }
            of_checks => of_checks,
        })
        .await;
    }

    /// Starts the services of that run's tree, or lets them go on. It returns once they are ready, and may be dropped.
    pub(super) async fn provide(
        &self,
        plan: &RunPlan,
        platform: &ResolvedImage,
    ) -> Result<Option<SharedNetwork>> {
        let (mut all, is_for_checks) = (self.live.lock().await, plan.mark.checked_commit.is_some());
        if let Some(live) = all.iter().find(|live| live.group.record.is_for_checks == is_for_checks) {
            live.is_idle.send_replace(false);
            return Ok(live.network(self.folder));
        }
        self.start_group(plan, platform, &mut all).await
    }

    /// The network of the services in the job's own tree, for a shell.
    pub(super) async fn own_network(&self) -> Option<SharedNetwork> {
        self.live.lock().await.iter().find(|live| !live.group.record.is_for_checks)?.network(self.folder)
    }

    /// Holds the job's own services still, so that they change no file while the work is collected and checked.
    /// Unconfined ones have the ports that those of the checks need, so they are stopped.
    pub(super) async fn set_aside(&self, is_for_checks: bool) {
        self.stop_where(|live| {
            is_for_checks && (live.group.record.is_for_checks || live.group.record.network.is_none())
        })
        .await;
        let (all, began) = (self.live.lock().await, Instant::now());
        all.iter().for_each(|live| _ = live.is_idle.send_replace(true));
        while !all.iter().all(LiveGroup::is_at_rest) && began.elapsed() < TIME_TO_PAUSE {
            tokio::time::sleep(POLL).await;
        }
    }

    pub(super) async fn stop_all(&self) {
        self.stop_where(|_| true).await;
    }

    async fn stop_where(&self, is_over: impl Fn(&LiveGroup) -> bool) {
        let over = Vec::from_iter(self.live.lock().await.extract_if(.., |live| is_over(live)));
        for live in over {
            self.stop_group(live).await;
        }
    }

    async fn stop_group(&self, LiveGroup { mut group, stop, supervisors, is_idle: _is_idle }: LiveGroup) {
        group.record.stopped_at.get_or_insert_with(jiff::Timestamp::now);
        if let Err(error) = group.save() {
            tracing::warn!("{error:#}");
        }
        stop.send_replace(true);
        let _ = tokio::time::timeout(Duration::from_secs(30), supervisors.join_all()).await;
        let mut removals = JoinSet::new();
        for (_, id) in group.members() {
            let (sandboxes, sandbox) = (self.sandboxes.clone(), group.sandbox(self.folder, id));
            removals.spawn(async move { sandboxes.executors.of(sandbox.posture).destroy(&sandbox).await });
        }
        removals.join_all().await;
    }
}
