//! What can stop an attempt or make it wait: the hub, the machine's owner and a full disk.

use crate::attempt::folder::AttemptFolder;
use crate::attempt::sequence::RunPlan;
use crate::supervisor::{RunPosition, Stop};
use muster_common::job::report::{Ending, Exit};
use muster_common::job::self_check;
use muster_common::job::spec::StepKind;
use muster_common::network::Rule;
use muster_proto::v1::Presence;
use std::sync::LazyLock;
use tokio::sync::watch;

/// What the hub wants of an attempt, beyond its assignment.
#[derive(Default, PartialEq)]
pub(super) struct DesiredState {
    pub stop: bool,
    pub added_rules: Vec<Rule>,
    pub declined_rules: Vec<Rule>,
    /// A parked attempt goes on once this has reached its number of parks.
    pub parks_over: u32,
    /// Why its agents must stop.
    pub halt: Option<String>,
    /// It is to go on elsewhere.
    pub leave: bool,
    pub checkpoints_asked: u32,
    pub messages: Vec<muster_common::job::message::Message>,
}

pub(super) struct Control<'a> {
    pub folder: &'a AttemptFolder,
    /// The messages that are on disk, for the running step.
    pub said: watch::Sender<Vec<crate::supervisor::Said>>,
    pub desired: watch::Receiver<DesiredState>,
    presence: watch::Receiver<Presence>,
    /// How the job ends, once it has been found to fill the disk.
    pub filled_disk: watch::Sender<Option<Exit>>,
}

static NOBODY: LazyLock<watch::Sender<Presence>> = LazyLock::new(watch::Sender::default);

impl<'a> Control<'a> {
    pub(super) fn new(
        folder: &'a AttemptFolder,
        desired: watch::Receiver<DesiredState>,
        presence: &watch::Receiver<Presence>,
    ) -> Self {
        // The machine's owner is the one who waits for a self-check, so it never pauses for them.
        let is_self_check = self_check::is_of(&folder.node_name, &folder.record.spec);
        let presence = if is_self_check { NOBODY.subscribe() } else { presence.clone() };
        Self {
            folder,
            desired,
            presence,
            filled_disk: watch::Sender::default(),
            said: watch::Sender::default(),
        }
    }
}

impl Control<'_> {
    /// A node's check of itself gives way to nobody: whoever upgrades a machine is using it.
    pub(super) fn presence(&self) -> watch::Receiver<Presence> {
        self.presence.clone()
    }

    pub(super) fn is_machine_in_use(&self) -> bool {
        self.presence.borrow().in_use.is_some()
    }

    /// A job that has not begun loses nothing by going elsewhere at once.
    pub(super) fn declined_for_owner(&self, run: usize) -> Option<Exit> {
        (run == 0 && self.is_machine_in_use()).then(|| Exit::because(Ending::Declined, "it is in use"))
    }

    /// `None` if the attempt is told to stop first, or the machine comes into use.
    pub(super) async fn unless_called_off<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut presence = self.presence();
        tokio::select! {
            biased;
            _ = presence.wait_for(|presence| presence.in_use.is_some()) => None,
            done = self.unless_stopped(work) => done,
        }
    }

    /// Returns sooner if the attempt is told to stop or to leave.
    pub(super) async fn await_idle_machine(&self) {
        let (mut presence, mut desired) = (self.presence(), self.desired.clone());
        tokio::select! {
            _ = presence.wait_for(|presence| presence.in_use.is_none()) => {}
            _ = desired.wait_for(|desired| desired.stop || desired.leave) => {}
        }
    }

    /// `None` if the attempt is told to stop first.
    pub(super) async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.stopped() => None,
            done = work => Some(done),
        }
    }

    pub(super) async fn stopped(&self) {
        let _ = self.desired.clone().wait_for(|desired| desired.stop).await;
    }

    pub(super) fn order_to_stop(&self, plan: &RunPlan) -> Option<Exit> {
        let desired = self.desired.borrow();
        if desired.stop {
            let reason = (plan.run == 0).then(|| "it had not started".to_owned());
            return Some(Exit { ending: Ending::Cancelled, code: 0, reason });
        }
        desired
            .halt
            .as_ref()
            .filter(|_| plan.turn.is_some())
            .map(|why| Exit::because(Ending::OverBudget, why))
            .or_else(|| self.filled_disk.borrow().clone())
            .or(desired.leave.then_some(Exit { ending: Ending::Moved, code: 0, reason: None }))
            .or(self.declined_for_owner(plan.run))
    }

    /// The hub's budget stops only agents: a check costs nothing. A move waits for a command that may not run twice.
    pub(super) async fn wait_for_stop(&self, mark: impl Fn() -> Option<RunPosition>) -> Stop {
        let kind = || mark().and_then(|mark| self.folder.step_of(&mark)).map(|step| step.kind);
        let is_halted = |desired: &DesiredState| {
            desired.halt.is_some() && matches!(kind(), Some(StepKind::Agent | StepKind::Review))
        };
        let may_move =
            || self.folder.record.spec.retries > 0 || kind().is_some_and(|kind| kind != StepKind::Command);
        let (mut desired, mut filled_disk) = (self.desired.clone(), self.filled_disk.subscribe());
        let ordered = async {
            match desired
                .wait_for(|desired| desired.stop || is_halted(desired) || (desired.leave && may_move()))
                .await
            {
                Ok(desired) if !desired.stop && is_halted(&desired) => Stop::OverBudget,
                Ok(desired) if !desired.stop => Stop::Moved,
                _ => Stop::Cancelled,
            }
        };
        tokio::select! {
            stop = ordered => stop,
            _ = async { filled_disk.wait_for(Option::is_some).await.is_ok() } => Stop::AtOnce,
        }
    }
}
