//! Everything that can happen to a node.

use super::{Fleet, Node, NodeRecord};
use crate::access::people::Principal;
use crate::fleet::attestation::Attested;
use crate::fleet::scheduler::{Obstacle, Offer};
use jiff::Timestamp;
use muster_common::VERSION;
use muster_common::base::ids::{AttemptId, JobId, Name, RepositoryId};
use muster_common::base::wire;
use muster_common::fleet::feature::{Feature, Features};
use muster_common::fleet::node::{NodeState, Resources};
use muster_common::fleet::posture::AllowHost;
use muster_common::job::grant::NodeSecret;
use muster_common::job::spec::Labels;
use muster_proto::v1 as proto;
use std::collections::{BTreeMap, BTreeSet};

/// Tells one stream of a node from its others, so that a dying one cannot speak for its successor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Session(pub u64);

pub(crate) struct NodeHello {
    pub features: Features,
    pub version: String,
    pub labels: Labels,
    pub offered: Resources,
    pub repositories: BTreeSet<RepositoryId>,
    /// Those of which it has a saved cache.
    pub warm_repositories: BTreeSet<RepositoryId>,
    pub attempts: Vec<AttemptId>,
    pub secrets: BTreeSet<NodeSecret>,
}

impl Node {
    /// Its version, if that is not the hub's.
    fn other_version(&self) -> Option<&String> {
        self.record.version.as_ref().filter(|version| *version != VERSION && !self.record.revoked)
    }

    pub(super) fn state(&self) -> (NodeState, Option<String>) {
        let record = &self.record;
        match (self.session, self.is_attested) {
            _ if record.revoked => (NodeState::Revoked, None),
            (None, _) if record.version.is_none() => {
                (NodeState::Offline, Some("it has never connected".into()))
            }
            (None, _) => (NodeState::Offline, None),
            (Some(_), false) => (NodeState::Offline, Some("it is connected, and running its canary".into())),
            _ if record.quarantine.is_some() => (NodeState::Quarantined, record.quarantine.clone()),
            _ if let Some(shortage) = &self.shortage => {
                (NodeState::Draining, Some(format!("it is {shortage}")))
            }
            _ if record.draining => (NodeState::Draining, None),
            _ if self.in_use.is_some() => (NodeState::InUse, self.in_use.clone()),
            _ => {
                (NodeState::Ready, record.attested.as_ref().and_then(|attested| attested.no_sandbox.clone()))
            }
        }
    }
}

impl Fleet {
    /// Adds a node, or starts afresh under a revoked one's name.
    pub(crate) fn enrol(&mut self, name: &Name, team: Option<Name>) {
        if self.nodes.get(name).is_none_or(|node| node.record.revoked) {
            let record = NodeRecord { team, ..NodeRecord::default() };
            self.nodes.insert(name.clone(), Node { record, ..Node::default() });
            self.refresh_node(name);
        }
    }

    pub(crate) fn is_enrolled(&self, name: &Name) -> bool {
        self.nodes.get(name).is_some_and(|node| !node.record.revoked)
    }

    pub(super) fn connect(
        &mut self,
        name: &Name,
        session: Session,
        greeting: NodeHello,
        now: Timestamp,
    ) -> bool {
        if !self.is_enrolled(name) {
            return false;
        }
        self.change_node(name, |node| {
            (node.session, node.is_attested) = (Some(session), false);
            let NodeHello { version, labels, offered, secrets, .. } = &greeting;
            node.record = NodeRecord {
                version: Some(version.clone()),
                labels: labels.clone(),
                features: wire::strings(&greeting.features),
                offered: *offered,
                secrets: secrets.clone(),
                ..node.record.clone()
            };
        });
        self.scheduler.set_repositories(name, greeting.repositories, greeting.warm_repositories);
        self.set_lease_end(name, None);
        self.reconcile(name, &greeting.attempts, now);
        self.nodes_to_tell.insert(name.clone());
        true
    }

    pub(crate) fn attest(
        &mut self,
        name: &Name,
        session: Session,
        verdict: Result<Attested, String>,
        now: Timestamp,
    ) {
        if self.is_current(name, session) {
            self.change_node(name, |node| {
                node.is_attested = true;
                node.record.attested_at = Some(now);
                node.record.quarantine = verdict.as_ref().err().cloned();
                if let Some(before) = std::mem::replace(&mut node.record.attested, verdict.ok()) {
                    node.record.last_allow_host = wire::strings(before.allow_host.entries());
                }
            });
        }
    }

    pub(crate) fn disconnect(&mut self, name: &Name, session: Session, now: Timestamp) {
        if self.is_current(name, session) {
            self.change_node(name, |node| node.session = None);
            self.start_lease(name, now);
            self.nodes_to_tell.insert(name.clone());
        }
    }

    pub(crate) fn set_shortage(&mut self, name: &Name, session: Session, shortage: Option<String>) {
        if self.is_current(name, session) {
            self.change_node(name, |node| node.shortage = shortage);
        }
    }

    pub(crate) fn set_draining(&mut self, name: &Name, draining: bool) {
        self.change_node(name, |node| node.record.draining = draining);
        if draining {
            for record in self.jobs_of(name) {
                self.ask_for_checkpoint(&record.job.id);
            }
        } else if !self.long_in_use.contains(name) {
            self.call_off_moves(name);
        }
    }

    /// Returns the jobs that it still has, and whether they are paused for its owner.
    pub(crate) fn drain_to_leave(&mut self, name: &Name) -> (Vec<JobId>, bool) {
        self.change_node(name, |node| node.record.draining = true);
        let is_in_use = self.nodes.get(name).is_some_and(|node| node.in_use.is_some());
        if is_in_use {
            self.move_jobs(name);
        }
        (self.nodes.get(name).into_iter().flat_map(|node| node.jobs.iter().cloned()).collect(), is_in_use)
    }

    pub(crate) fn revoke(&mut self, name: &Name, now: Timestamp) {
        self.abandon_jobs(name, now);
        self.change_node(name, |node| (node.record.revoked, node.session) = (true, None));
        self.set_lease_end(name, None);
        self.nodes_to_tell.insert(name.clone());
    }

    pub(crate) fn set_secrets(&mut self, name: &Name, secrets: BTreeSet<NodeSecret>) {
        self.change_node(name, |node| node.record.secrets = secrets);
    }

    /// Every secret that a node keeps, with that node.
    pub(crate) fn node_secrets(&self) -> Vec<(Name, NodeSecret)> {
        let enrolled = self.nodes.iter().filter(|(_, node)| !node.record.revoked);
        enrolled
            .flat_map(|(name, node)| node.record.secrets.iter().map(|secret| (name.clone(), secret.clone())))
            .collect()
    }

    /// `None` unless the node's attestation stands.
    pub(crate) fn allow_host(&self, name: &Name) -> Option<AllowHost> {
        Some(self.nodes.get(name)?.record.attested.as_ref()?.allow_host.clone())
    }

    /// A node that gives this person a right by name, and the list that does so.
    pub(crate) fn node_that_lists(&self, person: &Name) -> Option<(Name, &'static str)> {
        self.nodes.iter().filter(|(_, node)| !node.record.revoked).find_map(|(name, Node { record, .. })| {
            let allow_host = record.attested.as_ref().map_or_else(
                || record.last_allow_host.clone(),
                |attested| wire::strings(attested.allow_host.entries()),
            );
            if allow_host.contains(&person.to_string()) {
                return Some((name.clone(), "its `allow_host`"));
            }
            record.secrets.iter().any(|secret| secret.owner == *person).then(|| (name.clone(), "its secrets"))
        })
    }

    pub(crate) fn check_feature(&self, name: &Name, feature: Feature) -> Result<(), muster_common::Error> {
        let record = self.nodes.get(name).map(|node| &node.record);
        // A node that has never connected has no version yet.
        if record.is_some_and(|record| {
            record.version.is_some() && !Feature::known(&record.features).contains(&feature)
        }) {
            return Err(muster_common::Error::refused(format!(
                "node {name} {}",
                Obstacle::LacksFeature(feature)
            )));
        }
        Ok(())
    }

    /// Those of which any node has a cache.
    pub(crate) fn warm_repositories(&self) -> BTreeSet<RepositoryId> {
        self.scheduler.warm_nodes().flat_map(|(_, warm)| warm.iter().cloned()).collect()
    }

    pub(crate) fn idle_warm_nodes(&self, repository: &RepositoryId) -> Vec<Name> {
        let is_idle = |name: &Name| {
            self.nodes
                .get(name)
                .is_some_and(|node| node.jobs.is_empty() && node.state().0 == NodeState::Ready)
        };
        self.scheduler
            .warm_nodes()
            .filter(|(name, warm)| warm.contains(repository) && is_idle(name))
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub(crate) fn node_names(&self) -> Vec<Name> {
        self.nodes.keys().cloned().collect()
    }

    /// Those that the reader may know of.
    pub(crate) fn nodes_for(&self, reader: &Principal) -> Vec<Name> {
        self.visible_nodes(reader).map(|(name, _)| name.clone()).collect()
    }

    pub(super) fn visible_nodes(&self, reader: &Principal) -> impl Iterator<Item = (&Name, &Node)> {
        self.nodes.iter().filter(|(_, node)| reader.sees_team(node.record.team.as_ref()))
    }

    pub(crate) fn node_states(&self, reader: &Principal) -> impl Iterator<Item = NodeState> {
        self.visible_nodes(reader).map(|(_, node)| node.state().0)
    }

    /// How many nodes run each version other than the hub's.
    pub(crate) fn version_drift(&self, reader: &Principal) -> BTreeMap<String, u64> {
        let mut counts = BTreeMap::new();
        for version in self.visible_nodes(reader).filter_map(|(_, node)| node.other_version()) {
            *counts.entry(version.clone()).or_default() += 1;
        }
        counts
    }

    pub(crate) fn describe_node(&self, name: &Name) -> Option<proto::Node> {
        let node = self.nodes.get(name)?;
        let (state, reason) = node.state();
        let attested = node.record.attested.as_ref().filter(|_| !node.record.revoked);
        let agents = |programs: Option<&BTreeSet<String>>| {
            let found = self
                .settings
                .agents
                .all()
                .filter(|agent| programs.is_some_and(|all| all.contains(&agent.program)));
            wire::strings(found.map(|agent| &agent.name).collect::<BTreeSet<_>>())
        };
        Some(proto::Node {
            agents: agents(attested.map(|attested| &attested.programs)),
            host_agents: agents(attested.map(|attested| &attested.host_programs)),
            name: name.to_string(),
            state: state.to_string(),
            reason,
            posture: attested.map(|attested| attested.posture.to_string()),
            capabilities: wire::strings(attested.iter().flat_map(|attested| &attested.capabilities)),
            labels: node.record.labels.clone(),
            team: node.record.team.clone().map(String::from),
            features: node.record.features.clone(),
            version: node.record.version.clone(),
            hub_version: node.other_version().map(|_| VERSION.to_owned()),
            offered: Some(node.record.offered.into()),
            used: Some(self.scheduler.used(name).into()),
            allow_host: wire::strings(attested.iter().flat_map(|attested| attested.allow_host.entries())),
            attested_at: node.record.attested_at.map(Timestamp::as_millisecond),
            evidence_json: attested.map(|attested| attested.evidence_json.clone()),
        })
    }

    pub(super) fn is_current(&self, name: &Name, session: Session) -> bool {
        self.nodes.get(name).is_some_and(|node| node.session == Some(session))
    }

    pub(super) fn change_node(&mut self, name: &Name, change: impl FnOnce(&mut Node)) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        let before = node.record.clone();
        change(node);
        if node.record != before {
            self.changed_nodes.insert(name.clone());
        }
        self.refresh_node(name);
        self.move_yielding_jobs();
    }

    /// Tells the scheduler what the node now offers.
    pub(super) fn refresh_node(&mut self, name: &Name) {
        self.announce_node(name);
        let Some(node) = self.nodes.get(name).filter(|node| !node.record.revoked) else {
            return self.scheduler.remove_node(name);
        };
        let record = &node.record;
        let offer = record.attested.as_ref().map(|attested| Offer {
            capabilities: attested.capabilities.clone(),
            allow_host: attested.allow_host.clone(),
            no_sandbox: attested.no_sandbox.clone(),
            labels: record.labels.clone(),
            size: record.offered,
            features: Feature::known(&record.features),
            secrets: record.secrets.clone(),
            programs: attested.programs.clone(),
            host_programs: attested.host_programs.clone(),
        });
        let unavailable = match (&record.quarantine, node.state().0) {
            (Some(reason), _) => Some(Obstacle::Quarantined(reason.clone())),
            (None, _) if offer.is_none() => Some(Obstacle::NotAttested),
            (None, NodeState::Ready) => None,
            (None, NodeState::Draining) => {
                Some(node.shortage.clone().map_or(Obstacle::Draining, Obstacle::Short))
            }
            (None, NodeState::InUse) => node.in_use.clone().map(Obstacle::InUse),
            (None, _) => Some(Obstacle::Offline),
        };
        self.scheduler.set_team_of_node(name, record.team.as_ref());
        self.scheduler.set_node(name, offer, unavailable);
    }
}
