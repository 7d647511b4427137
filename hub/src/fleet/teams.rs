//! Each team's share and budget, and which nodes are its own.

use super::{Fleet, JobRecord};
use muster_common::agent::usage::Money;
use muster_common::base::ids::Name;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct TeamLimits {
    pub share: u32,
    pub daily_budget: Option<Money>,
}

impl Fleet {
    /// With `None`, the team is gone.
    pub(crate) fn set_team(&mut self, name: &Name, limits: Option<TeamLimits>) {
        self.scheduler.set_share(name, limits.map_or(1, |limits| limits.share));
        match limits.and_then(|limits| limits.daily_budget) {
            Some(budget) => self.team_budgets.insert(name.clone(), budget),
            None => self.team_budgets.remove(name),
        };
    }

    pub(crate) fn team_of_node(&self, name: &Name) -> Option<&Name> {
        self.nodes.get(name)?.record.team.as_ref()
    }

    pub(crate) fn nodes_of_team(&self, team: &Name) -> Vec<Name> {
        let own = self
            .nodes
            .iter()
            .filter(|(_, node)| node.record.team.as_ref() == Some(team) && !node.record.revoked);
        own.map(|(name, _)| name.clone()).collect()
    }

    /// `change` is 1 for a record that the fleet now keeps, and -1 for one that it has dropped.
    pub(super) fn count_against_share(&mut self, record: &JobRecord, change: i64) {
        let is_shared = |node: &Name| self.team_of_node(node).is_none();
        if record.has_a_slot() && record.job.node.as_ref().is_some_and(is_shared) {
            self.scheduler.count_running(&record.job.team, change);
        }
    }
}
