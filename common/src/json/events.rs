//! Events: their topics, their JSON, and how to tell of one in a line.

use super::{Container, json_struct};
use crate::base::ids::JobId;
use crate::base::text::shorten;
use crate::base::wire::{self};
use crate::job::{Job, Warning};
use crate::{Error, require};
use muster_proto::v1 as proto;
use muster_proto::v1::event::Status;
use muster_proto::v1::{ContainerPort, ContainerStatus, JobStatus};
use strum::VariantNames;

/// Of [`ContainerStatus`].
pub const CONTAINER_VERSION: u32 = 1;
pub const MAX_REASON: usize = 500;
const MAX_PORTS: usize = 32;
const REMOVED: &str = "removed";

crate::string_enum! {
    pub enum Topic {
        #[serde(rename = "jobs.status")]
        #[strum(serialize = "jobs.status")]
        Jobs,
        #[serde(rename = "nodes.status")]
        #[strum(serialize = "nodes.status")]
        Nodes,
        #[serde(rename = "containers.status")]
        #[strum(serialize = "containers.status")]
        Containers,
        #[serde(rename = "jobs.removed")]
        #[strum(serialize = "jobs.removed")]
        RemovedJobs,
        #[serde(rename = "pull_requests.status")]
        #[strum(serialize = "pull_requests.status")]
        PullRequests,
        #[serde(rename = "triggers.status")]
        #[strum(serialize = "triggers.status")]
        Triggers,
        #[serde(rename = "campaigns.status")]
        #[strum(serialize = "campaigns.status")]
        Campaigns,
        #[serde(rename = "publications.status")]
        #[strum(serialize = "publications.status")]
        Publications,
        #[serde(rename = "teams.status")]
        #[strum(serialize = "teams.status")]
        Teams,
    }
}

crate::string_enum! {
    pub enum TeamState { Created, Changed, Removed }
}

crate::string_enum! {
    /// In the order of a container's life.
    pub enum ContainerState { Created, Running, Paused, Restarting, Exited, Removed }
}

crate::string_enum! {
    pub enum ContainerKind { Job, Workbench }
}

crate::string_enum! {
    pub enum WebhookFormat { Json, Slack }
}

impl Topic {
    pub fn of(status: &Status) -> Self {
        match status {
            Status::Job(_) => Self::Jobs,
            Status::JobRemoved(_) => Self::RemovedJobs,
            Status::Node(_) => Self::Nodes,
            Status::PullRequest(_) => Self::PullRequests,
            Status::Trigger(_) => Self::Triggers,
            Status::Campaign(_) => Self::Campaigns,
            Status::Publication(_) => Self::Publications,
            Status::Team(_) => Self::Teams,
            Status::Container(_) => Self::Containers,
        }
    }

    pub fn parse_all(words: &[String]) -> Result<Vec<Self>, Error> {
        words.iter().map(|word| wire::word(word, "topic")).collect()
    }

    pub fn states(self) -> &'static [&'static str] {
        match self {
            Self::Jobs => crate::job::JobState::VARIANTS,
            Self::Nodes => crate::fleet::node::NodeState::VARIANTS,
            Self::Containers => ContainerState::VARIANTS,
            Self::RemovedJobs => &[REMOVED],
            Self::Publications => crate::job::publish::PublicationState::VARIANTS,
            Self::PullRequests => crate::job::publish::PullState::VARIANTS,
            Self::Triggers | Self::Campaigns => super::AutomationState::VARIANTS,
            Self::Teams => TeamState::VARIANTS,
        }
    }
}

impl From<&Job> for JobStatus {
    fn from(job: &Job) -> Self {
        Self {
            id: job.id.to_string(),
            state: job.state.to_string(),
            reason: job.reason.as_ref().map(|reason| shorten(reason, MAX_REASON)),
            exit_code: job.exit_code,
            attempt: job.attempt,
            node: job.node.as_ref().map(ToString::to_string),
            posture: job.posture.map(|posture| posture.to_string()),
            result_commit: job.work.commit.as_ref().map(ToString::to_string),
            submitter: job.submitter.to_string(),
            warnings: Warning::into_wire(job.warnings()),
            question: job.question().cloned().map(Into::into),
        }
    }
}

pub fn state(status: &Status) -> &str {
    match status {
        Status::Job(job) => &job.state,
        Status::JobRemoved(_) => REMOVED,
        Status::Node(node) => &node.state,
        Status::Team(team) => &team.state,
        Status::PullRequest(pull) => &pull.state,
        Status::Publication(publication) => &publication.state,
        Status::Trigger(automation) | Status::Campaign(automation) => &automation.state,
        Status::Container(container) => &container.state,
    }
}

/// As in "job 7f3k2m9q4xzp failed on build-1: …". It holds other people's text as they wrote it.
pub fn sentence(status: &Status) -> String {
    let after = |word: &str, part: &Option<String>| {
        part.as_ref().map_or(String::new(), |part| format!("{word}{part}"))
    };
    match status {
        Status::Job(JobStatus { id, state, node, reason, submitter, warnings, .. }) => {
            let verb = match state.as_str() {
                "succeeded" | "failed" => state.clone(),
                "timed_out" => "timed out".to_owned(),
                "cancelled" => "was cancelled".to_owned(),
                _ => format!("is {state}"),
            };
            let mut text =
                format!("job {id} of {submitter} {verb}{}{}", after(" on ", node), after(": ", reason));
            for warning in warnings {
                text += "; warning: ";
                text += &warning.message;
            }
            text
        }
        Status::Team(team) => format!("team {} was {}", team.name, team.state),
        Status::JobRemoved(job) => format!("job {} of {} was removed", job.id, job.submitter),
        Status::Publication(one) => {
            format!("the publication of job {} is in the state {}", one.job, one.state)
        }
        Status::Node(node) => format!("node {} is {}{}", node.name, node.state, after(": ", &node.reason)),
        Status::PullRequest(pull) => {
            format!("the pull request {} of job {} is {}", pull.url, pull.job, pull.state)
        }
        Status::Trigger(proto::AutomationStatus { name, state, reason, owner, .. })
        | Status::Campaign(proto::AutomationStatus { name, state, reason, owner, .. }) => {
            let kind = if matches!(status, Status::Trigger(_)) { "trigger" } else { "campaign" };
            format!("{kind} {name} of {owner} is {state}{}", after(": ", reason))
        }
        Status::Container(ContainerStatus { name, state, job, node, person, .. }) => {
            let whose = [after(" of job ", job), after(" of ", person), after(" on ", node)].concat();
            format!("container {name}{whose} is {state}")
        }
    }
}

json_struct! {
    Event(event: &proto::Event) {
        id: u64,
        at: jiff::Timestamp = super::at(event.at),
        topic: Option<Topic> = event.status.as_ref().map(Topic::of),
        data: Option<EventData> = event.status.as_ref().map(|status| match status {
            Status::Job(job) => EventData::Job(JobEvent::of(job)),
            Status::Node(node) => EventData::Node(NodeEvent::of(node)),
            Status::Team(team) => EventData::Team(TeamEvent::of(team)),
            Status::Container(container) => EventData::Container(Container::of(container)),
            Status::JobRemoved(job) => EventData::JobRemoved(JobRemoved::of(job)),
            Status::PullRequest(pull) => EventData::PullRequest(PullRequestEvent::of(pull)),
            Status::Publication(one) => EventData::Publication(PublicationEvent::of(one)),
            Status::Trigger(one) | Status::Campaign(one) => EventData::Automation(AutomationEvent::of(one)),
        }),
    }
}

#[derive(serde::Serialize, schemars::JsonSchema)]
#[serde(untagged)]
pub enum EventData {
    JobRemoved(JobRemoved),
    Job(JobEvent),
    Node(NodeEvent),
    Container(Container),
    PullRequest(PullRequestEvent),
    Automation(AutomationEvent),
    Team(TeamEvent),
    Publication(PublicationEvent),
}

json_struct! {
    #[schemars(rename = "PublicationStatus")]
    PublicationEvent(publication: &proto::PublicationStatus) {
        job: String,
        #[schemars(with = "crate::job::publish::PublicationState")]
        state: String,
    }
}

json_struct! {
    #[schemars(rename = "TeamStatus")]
    TeamEvent(team: &proto::TeamStatus) {
        name: String,
        #[schemars(with = "TeamState")]
        state: String,
    }
}

json_struct! {
    #[schemars(rename = "PullRequestStatus")]
    PullRequestEvent(pull: &proto::PullRequestStatus) {
        job: String,
        url: String,
        #[schemars(with = "crate::job::publish::PullState")]
        state: String,
    }
}

json_struct! {
    #[schemars(rename = "AutomationStatus")]
    AutomationEvent(automation: &proto::AutomationStatus) {
        name: String,
        #[schemars(with = "super::AutomationState")]
        state: String,
        reason: Option<String>,
        owner: String,
        repository: Option<String>,
    }
}

json_struct! {
    #[schemars(rename = "JobStatus")]
    JobEvent(job: &JobStatus) {
        id: String,
        #[schemars(with = "crate::job::JobState")]
        state: String,
        reason: Option<String>,
        warnings: Vec<super::Warning> = job.warnings.iter().map(super::Warning::of).collect(),
        exit_code: Option<i32>,
        attempt: u32,
        node: Option<String>,
        posture: Option<String>,
        result_commit: Option<String>,
        /// What its agent asks, if it is paused for an answer.
        question: Option<String> = job.question.clone().map(|asked| crate::job::message::Question::from(asked).sentence()),
        submitter: String,
    }
}

json_struct! {
    #[schemars(rename = "NodeStatus")]
    NodeEvent(node: &proto::NodeStatus) {
        name: String,
        #[schemars(with = "crate::fleet::node::NodeState")]
        state: String,
        reason: Option<String>,
        posture: Option<String>,
    }
}

json_struct! {
    JobRemoved(job: &proto::JobRemoved) {
        id: String,
        submitter: String,
    }
}

/// Of a report, before the hub keeps it.
pub fn check_container(container: &ContainerStatus) -> Result<(), Error> {
    let ContainerStatus { version, id, image, state, ports, started_at, name, job, .. } = container;
    require!(
        *version == CONTAINER_VERSION,
        "this hub knows version {CONTAINER_VERSION} of a container's status, and this is version {version}"
    );
    let state: ContainerState = wire::word(state, "state of a container")?;
    require!(!name.is_empty() && name.len() <= 255, "a container's name has 1 to 255 bytes");
    require!(
        id.len() <= 64 && image.len() <= 512,
        "a container's id has at most 64 bytes, and its image 512"
    );
    require!(!id.is_empty() || state == ContainerState::Removed, "the container has no id");
    require!(ports.len() <= MAX_PORTS, "a container publishes at most {MAX_PORTS} ports");
    for ContainerPort { host_ip, host_port, container_port, protocol } in ports {
        require!(
            (host_ip.is_empty() || host_ip.parse::<std::net::IpAddr>().is_ok())
                && *host_port.max(container_port) <= u32::from(u16::MAX)
                && ["tcp", "udp", "sctp"].contains(&protocol.as_str()),
            "a port has an IP address, two numbers up to 65535, and tcp, udp or sctp for its protocol"
        );
    }
    started_at.map(wire::timestamp).transpose()?;
    wire::parse_optional::<JobId>(job.clone()).map(drop)
}
