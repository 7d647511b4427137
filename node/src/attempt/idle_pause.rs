//! What an attempt does between its steps while the machine is in use. A step that runs is paused by its supervisor.

use super::run::Attempt;
use muster_common::job::report::{Ending, Exit};
use muster_common::job::self_check;
use muster_proto::v1::Presence;
use std::sync::LazyLock;
use tokio::sync::watch;

static NOBODY: LazyLock<watch::Sender<Presence>> = LazyLock::new(watch::Sender::default);

impl Attempt {
    /// A node's check of itself gives way to nobody: whoever upgrades a machine is using it.
    pub(super) fn presence(&self) -> watch::Receiver<Presence> {
        let is_self_check = self_check::is_of(&self.node.identity.credentials.name, &self.record.spec);
        if is_self_check { NOBODY.subscribe() } else { self.node.presence.subscribe() }
    }

    pub(super) fn is_machine_in_use(&self) -> bool {
        self.presence().borrow().in_use.is_some()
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
        let (mut presence, mut orders) = (self.presence(), self.orders.clone());
        tokio::select! {
            _ = presence.wait_for(|presence| presence.in_use.is_none()) => {}
            _ = orders.wait_for(|orders| orders.stop || orders.leave) => {}
        }
    }
}
