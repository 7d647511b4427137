//! Decides which waiting job goes to which node. Plain synchronous code: no clock, socket or SQL.
//!
//! Jobs with the same needs wait in one lane, oldest first, so a pass asks about each lane and not each job.
//! Teams take turns first, by their shares. A team's lanes take turns by priority,
//! and then by whose submitter was served longest ago.

mod fit;
mod nodes;
mod teams;
#[cfg(test)]
mod tests;

pub(crate) use fit::{AgentNeeds, Needs, Obstacle, Offer, Program, SecretNeeds};

use muster_common::base::ids::{JobId, Name, RepositoryId};
use muster_common::fleet::node::Resources;
use nodes::Nodes;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::sync::Arc;
use teams::{Team, Teams};

#[derive(Debug, Clone)]
pub(crate) struct Waiting {
    pub job: JobId,
    pub repository: Option<RepositoryId>,
    pub has_caches: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub job: JobId,
    pub node: Name,
    pub confined: bool,
}

#[derive(Default)]
struct Lane {
    jobs: BTreeMap<i64, Waiting>,
    /// No node that takes work suits it, so a pass can skip it until a node changes.
    is_unsuited: bool,
}

/// The least goes first: priority, the submitter's last turn, the job's place in the order of submission.
type Rank = (Reverse<i32>, u64, i64);

#[derive(Default)]
pub(crate) struct Scheduler {
    nodes: Nodes,
    teams: Teams,
    /// Those whose budget lets no agent start.
    teams_out_of_budget: BTreeSet<Name>,
    lanes: BTreeMap<Arc<Needs>, Lane>,
    /// The node that keeps room for each lane that has one.
    reservations: BTreeMap<Arc<Needs>, Name>,
    last_turn: BTreeMap<Name, u64>,
    turns: u64,
    claims: BTreeMap<Name, Resources>,
    /// How many more agent jobs may be placed, if that is limited.
    agent_room: Option<usize>,
    /// Whether anything has happened that could let a job be placed.
    stirred: bool,
}

impl Scheduler {
    pub(crate) fn set_node(&mut self, name: &Name, offer: Option<Offer>, unavailable: Option<Obstacle>) {
        let node = self.nodes.add(name);
        if node.offer == offer && node.unavailable == unavailable {
            return;
        }
        self.end_reservation_on(name);
        self.nodes.change(name, |node| (node.offer, node.unavailable) = (offer, unavailable));
        if let Some(node) = self.nodes.get(name).filter(|node| node.unavailable.is_none()) {
            for (needs, lane) in self.lanes.iter_mut().filter(|(_, lane)| lane.is_unsuited) {
                lane.is_unsuited = !node.suits(name, needs);
            }
        }
        self.stirred = true;
    }

    /// Before [`Self::set_node`].
    pub(crate) fn set_team_of_node(&mut self, name: &Name, team: Option<&Name>) {
        if self.nodes.add(name).team.as_ref() != team {
            self.nodes.change(name, |node| node.team = team.cloned());
        }
    }

    pub(crate) fn set_share(&mut self, team: &Name, share: u32) {
        self.teams.set_share(team, share);
    }

    /// Counts a job that has begun or ceased to take a slot of a node that teams share.
    pub(crate) fn count_running(&mut self, team: &Team, change: i64) {
        self.teams.count_running(team, change);
    }

    pub(crate) fn set_teams_out_of_budget(&mut self, teams: BTreeSet<Name>) {
        self.stirred |= teams != self.teams_out_of_budget;
        self.teams_out_of_budget = teams;
    }

    pub(crate) fn remove_node(&mut self, name: &Name) {
        self.end_reservation_on(name);
        self.stirred |= self.nodes.remove(name).is_some();
    }

    /// `warm` are those of which it has a cache.
    pub(crate) fn set_repositories(
        &mut self,
        name: &Name,
        repositories: BTreeSet<RepositoryId>,
        warm: BTreeSet<RepositoryId>,
    ) {
        self.nodes.add(name);
        self.nodes.change(name, |node| (node.repositories, node.warm) = (repositories, warm));
    }

    pub(crate) fn warm_nodes(&self) -> impl Iterator<Item = (&Name, &BTreeSet<RepositoryId>)> {
        self.nodes.iter().map(|(name, node)| (name, &node.warm))
    }

    pub(crate) fn enqueue(&mut self, needs: Needs, sequence: i64, waiting: Waiting) {
        self.lanes.entry(Arc::new(needs)).or_default().jobs.insert(sequence, waiting);
        self.stirred = true;
    }

    pub(crate) fn dequeue(&mut self, needs: &Needs, sequence: i64) {
        let Some(lane) = self.lanes.get_mut(needs) else { return };
        lane.jobs.remove(&sequence);
        if lane.jobs.is_empty() {
            self.lanes.remove(needs);
            self.stirred |= self.release_reservation(needs);
        }
    }

    /// Counts a job that was placed before the hub started, or before it was parked.
    pub(crate) fn occupy(&mut self, name: &Name, demand: Resources) {
        self.nodes.change(name, |node| node.used = node.used.plus(demand));
    }

    pub(crate) fn vacate(&mut self, name: &Name, demand: Resources) {
        self.stirred |= self.nodes.change(name, |node| node.used = node.used.minus(demand)).is_some();
    }

    /// Whether a parked job can go on. A node that has shrunk since still takes it, once it is idle.
    pub(crate) fn has_room(&self, name: &Name, demand: Resources, claimed: Resources) -> bool {
        self.nodes.get(name).is_some_and(|node| {
            node.free().minus(claimed).covers(demand) || node.used.plus(claimed) == Resources::default()
        })
    }

    pub(crate) fn set_claims(&mut self, claims: BTreeMap<Name, Resources>) {
        if claims != self.claims {
            for name in self.claims.keys().chain(claims.keys()) {
                self.nodes.change(name, |node| node.claimed = claims.get(name).copied().unwrap_or_default());
            }
            (self.claims, self.stirred) = (claims, true);
        }
    }

    pub(crate) fn set_agent_room(&mut self, room: Option<usize>) {
        self.stirred |= (room == Some(0)) != self.is_closed_to_agents();
        self.agent_room = room;
    }

    pub(crate) fn is_closed_to_agents(&self) -> bool {
        self.agent_room == Some(0)
    }

    pub(crate) fn used(&self, name: &Name) -> Resources {
        self.nodes.get(name).map(|node| node.used).unwrap_or_default()
    }

    /// What stands between such a job and each node, except those of other teams.
    pub(crate) fn explain<'a>(&'a self, needs: &'a Needs) -> impl Iterator<Item = (&'a Name, Vec<Obstacle>)> {
        let open = self.nodes.iter().filter(|(_, node)| node.is_open_to(needs));
        open.map(move |(name, node)| (name, node.obstacles(name, needs)))
    }

    /// Whether a node that has attested could take such a job some day. Quicker than asking [`Self::explain`].
    pub(crate) fn could_ever_place(&self, needs: &Needs) -> bool {
        self.nodes.any_could_ever(needs)
    }

    /// Whether a node that takes work could have the job once it has room.
    pub(crate) fn any_suits(&self, needs: &Needs) -> bool {
        self.nodes.any_suits(needs)
    }

    /// How many jobs with the same needs go before this one.
    pub(crate) fn ahead_of(&self, needs: &Needs, sequence: i64) -> usize {
        self.lanes.get(needs).map_or(0, |lane| lane.jobs.range(..sequence).count())
    }

    /// Places every job that can be placed now.
    pub(crate) fn place(&mut self) -> Vec<Placement> {
        let mut placements = Vec::new();
        // A hold that ends during a pass can free room for a lane that the pass has been through.
        while std::mem::take(&mut self.stirred) {
            self.pass(&mut placements);
        }
        self.teams.forget_placed();
        placements
    }

    fn pass(&mut self, placements: &mut Vec<Placement>) {
        let ranked = |needs: &Arc<Needs>| Some(Reverse((self.head(needs)?.0, needs.clone())));
        let suited = self.lanes.iter().filter(|(_, lane)| !lane.is_unsuited);
        let mut by_team = BTreeMap::<Team, BinaryHeap<_>>::new();
        for (needs, _) in suited {
            by_team.entry(needs.team.clone()).or_default().extend(ranked(needs));
        }
        while let Some((_, lanes)) = by_team
            .iter_mut()
            .filter(|(_, lanes)| !lanes.is_empty())
            .min_by_key(|(team, _)| self.teams.rank(team))
            && let Some(Reverse((listed_rank, needs))) = lanes.pop()
        {
            let Some((rank, waiting)) = self.head(&needs) else { continue };
            if rank != listed_rank {
                // Its submitter has had a turn since.
                lanes.push(Reverse((rank, needs)));
                continue;
            }
            let is_out_of_budget =
                needs.team.as_ref().is_some_and(|team| self.teams_out_of_budget.contains(team));
            if needs.has_agent && (self.is_closed_to_agents() || is_out_of_budget) {
                if self.release_reservation(&needs) {
                    self.stirred = true;
                    return;
                }
                continue;
            }
            let Some(placement) = self.choose_node(&needs, waiting) else {
                self.leave_waiting(&needs);
                continue;
            };
            let (repository, has_caches) = (waiting.repository.clone(), waiting.has_caches);
            self.nodes.change(&placement.node, |node| {
                node.used = node.used.plus(needs.demand);
                node.warm.extend(repository.clone().filter(|_| has_caches));
                node.repositories.extend(repository);
            });
            if needs.has_agent {
                self.set_agent_room(self.agent_room.map(|room| room - 1));
            }
            if self.nodes.get(&placement.node).is_some_and(|node| node.team.is_none()) {
                self.teams.take_turn(&needs.team);
            }
            self.turns += 1;
            self.last_turn.insert(needs.submitter.clone(), self.turns);
            self.dequeue(&needs, rank.2);
            placements.push(placement);
            if self.release_reservation(&needs) {
                self.stirred = true;
                return;
            }
            lanes.push(Reverse((rank, needs)));
        }
    }

    fn head(&self, needs: &Needs) -> Option<(Rank, &Waiting)> {
        let (sequence, waiting) = self.lanes.get(needs)?.jobs.first_key_value()?;
        let last_turn = self.last_turn.get(&needs.submitter).copied().unwrap_or(0);
        Some(((Reverse(needs.priority), last_turn, *sequence), waiting))
    }

    fn choose_node(&self, needs: &Needs, waiting: &Waiting) -> Option<Placement> {
        let (name, node) = self.nodes.best(needs, waiting.repository.as_ref(), waiting.has_caches)?;
        Some(Placement { job: waiting.job.clone(), node: name.clone(), confined: node.confines(needs) })
    }

    fn leave_waiting(&mut self, needs: &Arc<Needs>) {
        if self.nodes.any_suits(needs) {
            self.reserve_room(needs);
        } else if let Some(lane) = self.lanes.get_mut(needs) {
            lane.is_unsuited = true;
        }
    }

    /// Has the node that is nearest to fitting the lane keep room for it. Slots alone need no hold: any job that
    /// ends frees a whole one, and then rank decides.
    fn reserve_room(&mut self, needs: &Arc<Needs>) {
        let wants_room = needs.demand.millicpus > 0 || needs.demand.memory_bytes > 0;
        if !wants_room || self.reservations.contains_key(needs) {
            return;
        }
        if let Some(name) = self.nodes.nearest(needs).cloned() {
            self.stirred |= self.end_reservation_on(&name);
            self.nodes.change(&name, |node| node.reserved_for = Some(needs.clone()));
            self.reservations.insert(needs.clone(), name);
        }
    }

    /// Returns whether there was one, as does [`Self::end_reservation_on`].
    fn release_reservation(&mut self, needs: &Needs) -> bool {
        self.reservations
            .remove(needs)
            .and_then(|name| self.nodes.change(&name, |node| node.reserved_for = None))
            .is_some()
    }

    fn end_reservation_on(&mut self, name: &Name) -> bool {
        let reserver = self.nodes.get(name).and_then(|node| node.reserved_for.clone());
        reserver.is_some_and(|reserver| self.release_reservation(&reserver))
    }
}
