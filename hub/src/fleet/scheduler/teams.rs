//! Whose turn it is among teams. The jobs that have no team count as one more.

use muster_common::base::ids::Name;
use std::collections::BTreeMap;

/// Large enough that dividing by a share loses nothing that matters.
const SCALE: u64 = 1 << 20;

pub(super) type Team = Option<Name>;

#[derive(Clone, Copy)]
struct Standing {
    share: u32,
    /// Its jobs on the nodes that teams share.
    running: u64,
    /// Those that were placed there just now, and are not counted as running yet.
    placed: u64,
    /// Each placement adds to it, and adds less the larger the share is.
    turns: u64,
}

impl Default for Standing {
    fn default() -> Self {
        Self { share: 1, running: 0, placed: 0, turns: 0 }
    }
}

#[derive(Default)]
pub(super) struct Teams {
    all: BTreeMap<Team, Standing>,
    /// The turns of whoever was served last. A team that has been idle starts from here, so it has saved none up.
    turns: u64,
}

impl Teams {
    pub(super) fn set_share(&mut self, team: &Name, share: u32) {
        self.all.entry(Some(team.clone())).or_default().share = share.max(1);
    }

    pub(super) fn count_running(&mut self, team: &Team, change: i64) {
        let standing = self.all.entry(team.clone()).or_default();
        standing.running = standing.running.saturating_add_signed(change);
    }

    /// The least goes first: the team that runs least for its share, and then the one that has had least turns for it.
    pub(super) fn rank(&self, team: &Team) -> (u64, u64) {
        let Standing { share, running, placed, turns } = self.all.get(team).copied().unwrap_or_default();
        ((running + placed) * SCALE / u64::from(share), turns.max(self.turns))
    }

    pub(super) fn take_turn(&mut self, team: &Team) {
        let standing = self.all.entry(team.clone()).or_default();
        self.turns = self.turns.max(standing.turns);
        standing.turns = self.turns + SCALE / u64::from(standing.share);
        standing.placed += 1;
    }

    pub(super) fn forget_placed(&mut self) {
        self.all.values_mut().for_each(|standing| standing.placed = 0);
    }
}
