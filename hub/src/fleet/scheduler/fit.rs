//! Whether one job fits one node. Placing a job and explaining why it waits both ask this.

use bytesize::ByteSize;
use muster_common::base::ids::{Name, SecretName};
use muster_common::fleet::feature::{Feature, Features};
use muster_common::fleet::node::{Resources, cpus};
use muster_common::fleet::posture::{ADMINS, AllowHost, Capabilities, Capability, Isolation};
use muster_common::job::grant::NodeSecret;
use muster_common::job::spec::{JobSpec, Labels, StepKind};
use muster_common::job::step::Place;
use std::collections::BTreeSet;
use std::fmt;

/// Everything about a job that decides where and when it may run.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Needs {
    pub priority: i32,
    pub submitter: Name,
    pub is_admin: bool,
    pub team: Option<Name>,
    /// Who may see the work of its team. Whoever can run unconfined on a node can read every job there.
    pub readers: Option<BTreeSet<Name>>,
    pub isolation: Isolation,
    /// Beyond those that the isolation implies.
    pub capabilities: Capabilities,
    pub node: Option<Name>,
    pub labels: Labels,
    pub demand: Resources,
    pub secrets: SecretNeeds,
    pub has_host_step: bool,
    pub has_agent: bool,
    pub has_own_image: bool,
    pub agents: AgentNeeds,
    pub tools: BTreeSet<String>,
    pub features: Features,
}

/// What a job's agents ask of its node.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub(crate) struct AgentNeeds {
    /// What is left of `any`, if they can run in only one way.
    pub isolation: Option<Isolation>,
    pub programs: BTreeSet<Program>,
    /// The keys that they get only in a sandbox.
    pub keys: SecretNeeds,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub(crate) struct Program {
    pub agent: String,
    pub name: String,
    pub on_host: bool,
}

/// What a job's secrets ask of its node.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub(crate) struct SecretNeeds {
    /// The people who may use all of those that the hub keeps, if it has any. Whoever can run unconfined on a
    /// node can read what is sent there.
    pub trusted: Option<BTreeSet<Name>>,
    pub on_node: BTreeSet<SecretName>,
    /// Whether one is bound to a host.
    pub need_proxy: bool,
}

impl SecretNeeds {
    pub(crate) fn trust_only(&mut self, users: BTreeSet<Name>) {
        self.trusted = Some(self.trusted.take().map_or(users.clone(), |trusted| &trusted & &users));
    }

    /// Somebody who may run unconfined on such a node, and may not use the secrets.
    pub(crate) fn stranger_in<'a>(&self, allow_host: &'a AllowHost) -> Option<&'a String> {
        stranger_to(self.trusted.as_ref()?, allow_host)
    }
}

pub(super) fn stranger_to<'a>(trusted: &BTreeSet<Name>, allow_host: &'a AllowHost) -> Option<&'a String> {
    allow_host
        .entries()
        .iter()
        .find(|entry| *entry != ADMINS && !trusted.iter().any(|person| person.as_str() == *entry))
}

impl Needs {
    pub(crate) fn of(
        spec: &JobSpec,
        submitter: &Name,
        is_admin: bool,
        secrets: &SecretNeeds,
        agents: &AgentNeeds,
    ) -> Self {
        let cpus = || spec.services.iter().filter_map(|service| service.millicpus).chain(spec.millicpus);
        let memory =
            || spec.services.iter().filter_map(|service| service.memory_bytes).chain(spec.memory_bytes);
        let wanted = [
            (spec.needs_container() || spec.isolation == Isolation::Container, Capability::Container),
            (!spec.allow.is_empty() || secrets.need_proxy, Capability::NetworkIsolation),
            (cpus().next().is_some(), Capability::CpuLimit),
            (memory().next().is_some(), Capability::MemoryLimit),
        ];
        Self {
            priority: spec.priority,
            submitter: submitter.clone(),
            is_admin,
            team: None,
            readers: None,
            isolation: agents.isolation.unwrap_or(spec.isolation),
            capabilities: wanted
                .into_iter()
                .filter_map(|(wanted, capability)| wanted.then_some(capability))
                .collect(),
            node: spec.node.clone(),
            labels: spec.labels.clone(),
            secrets: secrets.clone(),
            has_host_step: spec.steps.iter().any(|step| step.on_host),
            has_agent: spec.has(StepKind::Agent),
            has_own_image: spec.image.is_some(),
            agents: agents.clone(),
            // No node can look into a job's own image beforehand.
            tools: if spec.image.is_some() { BTreeSet::new() } else { spec.needed_tools() },
            features: Features::new(),
            demand: Resources {
                slots: 1,
                millicpus: cpus().fold(0, u64::saturating_add),
                memory_bytes: memory().fold(0, u64::saturating_add),
            },
        }
    }

    /// A priority counts only within a team.
    pub(super) fn outranks(&self, other: &Self) -> bool {
        self.team == other.team && self.priority > other.priority
    }

    pub(crate) fn runs_confined_on(&self, offer: &Offer) -> bool {
        match self.isolation {
            Isolation::Sandbox | Isolation::Container => true,
            Isolation::Host => false,
            Isolation::Any => offer.capabilities.contains(&Capability::Sandbox),
        }
    }
}

/// What a node has attested and offers.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Offer {
    pub capabilities: Capabilities,
    pub allow_host: AllowHost,
    pub no_sandbox: Option<String>,
    pub labels: Labels,
    pub size: Resources,
    pub features: Features,
    pub secrets: BTreeSet<NodeSecret>,
    pub programs: BTreeSet<String>,
    pub host_programs: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Obstacle {
    NotTheNamedNode,
    OfAnotherTeam,
    OpenToOutsider(String),
    Quarantined(String),
    NoSandbox(Option<String>),
    Lacks(Capability),
    LacksFeature(Feature),
    MayNotRunUnconfined(Name),
    LacksLabel(String, String),
    LacksSecret(SecretName),
    LacksAgent(Program, Place),
    LacksTool(String, Place),
    WouldExposeSecrets(String),
    TooFewCpus {
        has: u64,
    },
    TooLittleMemory {
        has: u64,
    },
    NotAttested,
    Offline,
    Draining,
    /// Of disk, in its own words.
    Short(String),
    /// By its owner, in its own words.
    InUse(String),
    NoFreeSlot {
        has: u32,
    },
    CpusBusy {
        free: u64,
    },
    MemoryBusy {
        free: u64,
    },
    ReservedForLargerJob,
}

impl Obstacle {
    /// Whether it stays until somebody changes the node or the job.
    pub(crate) fn is_lasting(&self) -> bool {
        !matches!(self, Self::NotAttested | Self::Offline | Self::Draining | Self::Short(_) | Self::InUse(_))
            && !self.is_load()
    }

    /// Whether it goes away as running jobs end.
    pub(crate) fn is_load(&self) -> bool {
        matches!(
            self,
            Self::NoFreeSlot { .. }
                | Self::CpusBusy { .. }
                | Self::MemoryBusy { .. }
                | Self::ReservedForLargerJob
        )
    }
}

/// It names flags, and in the alternate form keys.
impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let with_keys = out.alternate();
        let [node, cpus_key, memory, allow, image, allow_host] =
            ["node", "cpus", "memory", "allow", "image", "allow_host"].map(|key| {
                if with_keys { format!("`{key}`") } else { muster_common::base::wording::flag(key) }
            });
        match self {
            Self::NotTheNamedNode => write!(out, "is not the node that {node} names"),
            Self::OfAnotherTeam => write!(out, "is another team's"),
            Self::OpenToOutsider(person) => {
                write!(out, "lets {person} run unconfined, who is not in this job's team")
            }
            Self::Quarantined(reason) => write!(out, "is quarantined: {reason}"),
            Self::NoSandbox(Some(why)) => write!(out, "has no sandbox: {why}"),
            Self::NoSandbox(None) => write!(out, "has no sandbox"),
            Self::Lacks(Capability::Container) => {
                write!(out, "runs no containers; that takes the docker executor")
            }
            Self::Lacks(Capability::CpuLimit) => {
                write!(
                    out,
                    "cannot enforce {cpus_key}; that takes a cgroup that the node may manage, or the docker executor"
                )
            }
            Self::Lacks(Capability::MemoryLimit) => {
                write!(out, "cannot enforce {memory}; that takes a sandbox")
            }
            Self::Lacks(Capability::NetworkIsolation) => {
                write!(out, "cannot enforce {allow}, or keep a secret from a job")
            }
            Self::LacksFeature(feature) => {
                write!(out, "runs a version of Muster that is too old to {}; upgrade it", feature.purpose())
            }
            Self::LacksSecret(name) => write!(out, "does not keep the secret {name}"),
            Self::LacksAgent(Program { agent, name, .. }, place) => {
                let (whose, how) = match place {
                    Place::Container => ("in its image or on its host", format!(", or give {image}")),
                    Place::HostSandbox => ("in its host sandbox", String::new()),
                    Place::Unconfined => ("on its host, for an unconfined job", String::new()),
                };
                write!(
                    out,
                    "has no {agent} {whose}; install `{name}` on its PATH or in ~/.local/bin, and restart the node{how}"
                )
            }
            Self::LacksTool(name, Place::Container) => {
                write!(out, "has no `{name}` in its image; put it there, or give {image}")
            }
            Self::LacksTool(name, place) => write!(
                out,
                "has no `{name}` {}; install it and restart the node, or see `muster doctor`",
                if *place == Place::Unconfined {
                    "on its host, for an unconfined job"
                } else {
                    "in its host sandbox"
                }
            ),
            Self::WouldExposeSecrets(person) => {
                write!(out, "lets {person} run unconfined, who may not use this job's secrets")
            }
            Self::Lacks(capability) => write!(out, "lacks the capability {capability}"),
            Self::MayNotRunUnconfined(person) => {
                write!(
                    out,
                    "does not let {person} run unconfined; its owner can allow that with {allow_host} {person}"
                )
            }
            Self::LacksLabel(key, value) => write!(out, "lacks the label {key}={value}"),
            Self::TooFewCpus { has } => write!(out, "has only {} CPUs in all", cpus(*has)),
            Self::TooLittleMemory { has } => write!(out, "has only {} of memory in all", ByteSize(*has)),
            Self::NotAttested => write!(out, "has not attested yet; start it with `muster node serve`"),
            Self::Offline => write!(out, "is offline"),
            Self::Draining => write!(out, "is draining"),
            Self::InUse(why) => write!(out, "is in use: {why}"),
            Self::Short(shortage) => write!(out, "is {shortage}"),
            Self::NoFreeSlot { has } => write!(out, "has no free slot ({has} in all)"),
            Self::CpusBusy { free } => write!(out, "has only {} CPUs free", cpus(*free)),
            Self::MemoryBusy { free } => write!(out, "has only {} of memory free", ByteSize(*free)),
            Self::ReservedForLargerJob => write!(out, "is keeping its room for a job that has waited longer"),
        }
    }
}

/// The ways in which a node can never suit a job, whatever else it runs.
pub(super) fn mismatches(needs: &Needs, offer: &Offer) -> Vec<Obstacle> {
    let mut found = Vec::new();
    let is_confined = needs.runs_confined_on(offer);
    if is_confined && !offer.capabilities.contains(&Capability::Sandbox) {
        found.push(Obstacle::NoSandbox(offer.no_sandbox.clone()));
    } else {
        found.extend(missing_agents(needs, offer));
        let (place, programs) = programs_of(offer, is_confined);
        found.extend(needs.tools.difference(programs).map(|tool| Obstacle::LacksTool(tool.clone(), place)));
    }
    if (!is_confined || needs.has_host_step) && !offer.allow_host.allows(&needs.submitter, needs.is_admin) {
        found.push(Obstacle::MayNotRunUnconfined(needs.submitter.clone()));
    }
    found.extend(needs.capabilities.difference(&offer.capabilities).map(|missing| Obstacle::Lacks(*missing)));
    found.extend(needs.features.difference(&offer.features).map(|missing| Obstacle::LacksFeature(*missing)));
    for (key, value) in needs.labels.iter().filter(|(key, value)| offer.labels.get(*key) != Some(value)) {
        found.push(Obstacle::LacksLabel(key.clone(), value.clone()));
    }
    let is_kept = |name: &SecretName| {
        offer.secrets.contains(&NodeSecret { owner: needs.submitter.clone(), name: name.clone() })
    };
    let secrets = || [&needs.secrets].into_iter().chain(is_confined.then_some(&needs.agents.keys));
    let on_node = secrets().flat_map(|secrets| &secrets.on_node);
    found.extend(on_node.filter(|name| !is_kept(name)).cloned().map(Obstacle::LacksSecret));
    let stranger = secrets().find_map(|secrets| secrets.stranger_in(&offer.allow_host));
    found.extend(stranger.cloned().map(Obstacle::WouldExposeSecrets));
    if needs.demand.millicpus > offer.size.millicpus {
        found.push(Obstacle::TooFewCpus { has: offer.size.millicpus });
    }
    if needs.demand.memory_bytes > offer.size.memory_bytes {
        found.push(Obstacle::TooLittleMemory { has: offer.size.memory_bytes });
    }
    found
}

/// Where a step runs on that node, and the programs that it finds there.
fn programs_of(offer: &Offer, is_confined: bool) -> (Place, &BTreeSet<String>) {
    match is_confined {
        false => (Place::Unconfined, &offer.host_programs),
        true if offer.capabilities.contains(&Capability::Container) => (Place::Container, &offer.programs),
        true => (Place::HostSandbox, &offer.programs),
    }
}

fn missing_agents<'a>(needs: &'a Needs, offer: &'a Offer) -> impl Iterator<Item = Obstacle> + 'a {
    needs.agents.programs.iter().filter_map(|program| {
        let is_confined = !program.on_host && needs.runs_confined_on(offer);
        let (place, found) = programs_of(offer, is_confined);
        // The job's own image may have the agent.
        let may_be_there = found.contains(&program.name) || (is_confined && needs.has_own_image);
        (!may_be_there).then(|| Obstacle::LacksAgent(program.clone(), place))
    })
}

/// The ways in which a node is too busy for a job. `held` is room that it keeps for another job.
pub(super) fn shortages(
    demand: Resources,
    size: Resources,
    used: Resources,
    reserved: Resources,
) -> Vec<Obstacle> {
    let free = size.minus(used);
    let mut found = Vec::new();
    if demand.slots > free.slots {
        found.push(Obstacle::NoFreeSlot { has: size.slots });
    }
    if demand.millicpus > free.millicpus {
        found.push(Obstacle::CpusBusy { free: free.millicpus });
    }
    if demand.memory_bytes > free.memory_bytes {
        found.push(Obstacle::MemoryBusy { free: free.memory_bytes });
    }
    if found.is_empty() && !free.minus(reserved).covers(demand) {
        found.push(Obstacle::ReservedForLargerJob);
    }
    found
}
