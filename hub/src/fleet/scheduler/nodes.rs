//! The nodes, and an index that finds the best one for a job without a look at the others.
//!
//! Each node is listed under each of its tags, least busy first. A job is looked up under the rarest of the tags that
//! it needs. That only narrows the search: whether a node will do is for [`Node::obstacles`] alone to say.

use super::fit::{self, Needs, Obstacle, Offer};
use muster_common::base::ids::{Name, RepositoryId, SecretName};
use muster_common::fleet::node::Resources;
use muster_common::fleet::posture::{Capability, Isolation};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Node {
    /// `None` until it has attested.
    pub offer: Option<Offer>,
    /// Why it takes no work, if it takes none.
    pub unavailable: Option<Obstacle>,
    /// Set if it runs the jobs of that team alone.
    pub team: Option<Name>,
    pub used: Resources,
    pub repositories: BTreeSet<RepositoryId>,
    /// Those of which it has a cache, or has been given a job that saves one.
    pub warm: BTreeSet<RepositoryId>,
    /// The lane that it keeps room for, so that a stream of small jobs cannot starve a large one.
    pub reserved_for: Option<Arc<Needs>>,
    /// What parked jobs wait to have back.
    pub claimed: Resources,
    listing: Option<Listing>,
}

impl Node {
    pub(super) fn is_open_to(&self, needs: &Needs) -> bool {
        self.team.is_none() || self.team == needs.team
    }

    pub(super) fn obstacles(&self, name: &Name, needs: &Needs) -> Vec<Obstacle> {
        if !self.is_open_to(needs) {
            return vec![Obstacle::OfAnotherTeam];
        }
        if needs.node.as_ref().is_some_and(|named| named != name) {
            return vec![Obstacle::NotTheNamedNode];
        }
        let Some(offer) = &self.offer else {
            return vec![self.unavailable.clone().unwrap_or(Obstacle::NotAttested)];
        };
        let mut found = fit::mismatches(needs, offer);
        // A team answers for its own nodes.
        let readers = needs.readers.as_ref().filter(|_| self.team.is_none());
        let outsider = readers.and_then(|readers| fit::stranger_to(readers, &offer.allow_host));
        found.extend(outsider.cloned().map(Obstacle::OpenToOutsider));
        found.extend(self.unavailable.clone());
        if !found.is_empty() {
            return found;
        }
        let reserver =
            self.reserved_for.as_deref().filter(|reserver| *reserver != needs && !needs.outranks(reserver));
        fit::shortages(
            needs.demand,
            offer.size,
            self.used,
            reserver.map_or_else(Resources::default, |lane| lane.demand).plus(self.claimed),
        )
    }

    pub(super) fn free(&self) -> Resources {
        self.offer.as_ref().map_or_else(Resources::default, |offer| offer.size.minus(self.used))
    }

    pub(super) fn confines(&self, needs: &Needs) -> bool {
        self.offer.as_ref().is_some_and(|offer| needs.runs_confined_on(offer))
    }

    /// Whether nothing but its other jobs could stand in the way.
    pub(super) fn suits(&self, name: &Name, needs: &Needs) -> bool {
        self.obstacles(name, needs).iter().all(Obstacle::is_load)
    }

    fn tags(&self) -> Vec<Tag> {
        let Some(offer) = &self.offer else { return Vec::new() };
        let has = |capability| offer.capabilities.contains(&capability);
        let mut tags = kinds(
            has(Capability::Sandbox),
            has(Capability::Container),
            !offer.allow_host.entries().is_empty(),
        );
        tags.extend(offer.labels.iter().map(Tag::label));
        tags.extend(self.team.clone().map(Tag::Team));
        tags.extend(
            offer.secrets.iter().map(|secret| Tag::Secret(secret.owner.clone(), secret.name.clone())),
        );
        tags.extend(self.repositories.iter().cloned().map(Tag::Repository));
        tags.extend(self.warm.iter().cloned().map(Tag::Warm));
        tags
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Tag {
    Attested,
    Sandbox,
    Container,
    AllowsHost,
    Team(Name),
    Label(String, String),
    /// With its owner.
    Secret(Name, SecretName),
    Repository(RepositoryId),
    Warm(RepositoryId),
}

impl Tag {
    fn label((key, value): (&String, &String)) -> Self {
        Self::Label(key.clone(), value.clone())
    }
}

fn kinds(sandbox: bool, container: bool, host: bool) -> Vec<Tag> {
    let kinds = [
        (true, Tag::Attested),
        (sandbox, Tag::Sandbox),
        (container, Tag::Container),
        (host, Tag::AllowsHost),
    ];
    kinds.into_iter().filter_map(|(applies, tag)| applies.then_some(tag)).collect()
}

/// What a job would like of its node, beyond its needs.
#[derive(Clone, Copy, Default)]
struct Requirements<'a> {
    sandbox: bool,
    /// Whether it must be a node of the job's own team.
    own: bool,
    repository: Option<&'a RepositoryId>,
    /// Whether it must have a cache of that, too.
    warm: bool,
}

fn needed_tags(needs: &Needs, requirements: Requirements) -> Vec<Tag> {
    let mut tags = kinds(
        requirements.sandbox || matches!(needs.isolation, Isolation::Sandbox | Isolation::Container),
        needs.capabilities.contains(&Capability::Container),
        needs.isolation == Isolation::Host || needs.has_host_step,
    );
    tags.extend(needs.labels.iter().map(Tag::label));
    tags.extend(needs.team.clone().filter(|_| requirements.own).map(Tag::Team));
    tags.extend(needs.secrets.on_node.iter().map(|name| Tag::Secret(needs.submitter.clone(), name.clone())));
    tags.extend(requirements.repository.cloned().map(if requirements.warm {
        Tag::Warm
    } else {
        Tag::Repository
    }));
    tags
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Room {
    FreeSlot,
    NoFreeSlot,
    Unavailable,
}

/// The least is the best.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Listing {
    room: Room,
    used_slots: u32,
    free: Reverse<Resources>,
    name: Arc<Name>,
}

#[derive(Default)]
pub(super) struct Nodes {
    all: BTreeMap<Name, Node>,
    by_tag: HashMap<Tag, BTreeSet<Listing>>,
}

impl Nodes {
    pub(super) fn get(&self, name: &Name) -> Option<&Node> {
        self.all.get(name)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Name, &Node)> {
        self.all.iter()
    }

    pub(super) fn add(&mut self, name: &Name) -> &Node {
        self.all.entry(name.clone()).or_default()
    }

    pub(super) fn remove(&mut self, name: &Name) -> Option<Node> {
        self.change(name, |node| node.offer = None);
        self.all.remove(name)
    }

    /// Every change to a node goes through here, which keeps the index true.
    pub(super) fn change<T>(&mut self, name: &Name, change: impl FnOnce(&mut Node) -> T) -> Option<T> {
        let node = self.all.get_mut(name)?;
        let before = node.listing.take();
        for tag in node.tags() {
            if let Some((listed, listing)) = self.by_tag.get_mut(&tag).zip(before.as_ref())
                && listed.remove(listing)
                && listed.is_empty()
            {
                self.by_tag.remove(&tag);
            }
        }
        let answer = change(node);
        let room = match (&node.unavailable, node.free().slots) {
            (Some(_), _) => Room::Unavailable,
            (None, 0) => Room::NoFreeSlot,
            (None, _) => Room::FreeSlot,
        };
        let name = before.map_or_else(|| Arc::new(name.clone()), |listing| listing.name);
        let listing = Listing { room, used_slots: node.used.slots, free: Reverse(node.free()), name };
        for tag in node.tags() {
            self.by_tag.entry(tag).or_default().insert(listing.clone());
        }
        node.listing = Some(listing);
        Some(answer)
    }

    /// Prefers a node that confines the job, then one of its team, then one that has its caches,
    /// then one that has its repository, then the least busy.
    pub(super) fn best(
        &self,
        needs: &Needs,
        repository: Option<&RepositoryId>,
        has_caches: bool,
    ) -> Option<(&Name, &Node)> {
        let sandboxes = (needs.isolation == Isolation::Any).then_some(true).into_iter().chain([false]);
        let repositories = || {
            let at_best = repository.filter(|_| has_caches).map(|id| (Some(id), true));
            at_best.into_iter().chain(repository.map(|id| (Some(id), false))).chain([(None, false)])
        };
        let owners = |sandbox| needs.team.iter().map(|_| true).chain([false]).map(move |own| (sandbox, own));
        let mut wishes = sandboxes.flat_map(owners).flat_map(|(sandbox, own)| {
            repositories().map(move |(repository, warm)| Requirements { sandbox, own, repository, warm })
        });
        wishes.find_map(|requirements| {
            let roomy = self
                .listed(needs, requirements, Room::FreeSlot)
                .filter(|listing| listing.free.0.covers(needs.demand));
            roomy.filter_map(|listing| self.node_of(listing)).find(|(name, node)| {
                (!requirements.sandbox || node.confines(needs))
                    && (!requirements.own || node.team.is_some())
                    && requirements.repository.is_none_or(|id| {
                        if requirements.warm { &node.warm } else { &node.repositories }.contains(id)
                    })
                    && node.obstacles(name, needs).is_empty()
            })
        })
    }

    /// Of the nodes that lack only room for the job and keep none for its equal, the one that lacks the least.
    pub(super) fn nearest(&self, needs: &Needs) -> Option<&Name> {
        let mut nearest: Option<(Resources, &Name)> = None;
        for listing in self.listed(needs, Requirements::default(), Room::NoFreeSlot) {
            let shortfall = Resources { slots: 0, ..needs.demand.minus(listing.free.0) };
            if shortfall != Resources::default()
                && nearest.is_none_or(|nearest| (shortfall, &*listing.name) < nearest)
                && let Some((name, node)) = self.node_of(listing)
                && node.reserved_for.as_ref().is_none_or(|reserver| needs.outranks(reserver))
                && node.suits(name, needs)
            {
                nearest = Some((shortfall, name));
            }
        }
        nearest.map(|(_, name)| name)
    }

    pub(super) fn any_suits(&self, needs: &Needs) -> bool {
        let working = self.listed(needs, Requirements::default(), Room::NoFreeSlot);
        working.filter_map(|listing| self.node_of(listing)).any(|(name, node)| node.suits(name, needs))
    }

    /// Whether a node that has attested could take the job some day.
    pub(super) fn any_could_ever(&self, needs: &Needs) -> bool {
        let mut attested = self
            .listed(needs, Requirements::default(), Room::Unavailable)
            .filter_map(|listing| self.node_of(listing));
        attested.any(|(name, node)| !node.obstacles(name, needs).iter().any(Obstacle::is_lasting))
    }

    /// Best first, and down to `worst`. Every node that has the job's tags is among them.
    fn listed<'a>(
        &'a self,
        needs: &Needs,
        requirements: Requirements,
        worst: Room,
    ) -> impl Iterator<Item = &'a Listing> + use<'a> {
        let named = needs.node.as_ref().and_then(|name| self.all.get(name)?.listing.as_ref());
        let tags = if needs.node.is_none() { needed_tags(needs, requirements) } else { Vec::new() };
        let rarest =
            tags.iter().map(|tag| self.by_tag.get(tag)).min_by_key(|listed| listed.map(BTreeSet::len));
        let listings = named.into_iter().chain(rarest.flatten().into_iter().flatten());
        listings.take_while(move |listing| listing.room <= worst)
    }

    fn node_of(&self, listing: &Listing) -> Option<(&Name, &Node)> {
        self.all.get_key_value(&*listing.name)
    }
}
