//! Small labels: what state something is in, and where it runs.

use super::icons::Icon;
use maud::{Markup, html};
use muster_common::fleet::node::has;
use muster_common::fleet::posture::{Capability, Isolation};
use muster_common::job::step::{Place, Step};
use muster_common::job::{Job, JobState};
use muster_proto::v1::Node;

/// A tone is `good`, `warn`, `bad`, `info` or `idle`.
pub(in crate::api) fn pill(tone: &str, words: &str) -> Markup {
    html! { span class={ "pill " (tone) } { (words.replace('_', " ")) } }
}

pub(in crate::api) fn look(state: JobState) -> (&'static str, Icon) {
    match state {
        JobState::Queued => ("idle", Icon::Clock),
        JobState::Running => ("info", Icon::Running),
        JobState::Paused => ("warn", Icon::Pause),
        JobState::Succeeded => ("good", Icon::Check),
        JobState::Failed => ("bad", Icon::Cross),
        JobState::Cancelled => ("idle", Icon::Minus),
        JobState::TimedOut => ("bad", Icon::Clock),
        JobState::Lost => ("bad", Icon::Alert),
    }
}

/// A state as an icon alone.
pub(in crate::api) fn mark(state: JobState) -> Markup {
    let ((tone, icon), words) = (look(state), state.to_string().replace('_', " "));
    html! {
        span class={ "mark " (tone) } data-state=(state) role="img" aria-label=(words) title=(words) { (icon) }
    }
}

pub(in crate::api) fn job_state(state: JobState) -> Markup {
    pill(look(state).0, &state.to_string())
}

pub(in crate::api) fn warnings(job: &Job) -> Markup {
    html! { @if let Some(warnings) = muster_common::job::summary::warnings(job) { (pill("warn", &warnings)) } }
}

pub(in crate::api) fn node_state(node: &Node) -> Markup {
    let tone = match node.state.as_str() {
        "ready" => "good",
        "quarantined" => "bad",
        "draining" | "in_use" => "warn",
        _ => "idle",
    };
    pill(tone, &node.state)
}

fn location(kind: &str, icon: Icon, words: &str, explanation: &str) -> Markup {
    html! { span.place data-place=(kind) title=(explanation) { (icon) (words) } }
}

pub(in crate::api) fn place(place: Place) -> Markup {
    let (icon, explanation) = match place {
        Place::Container => {
            (Icon::Container, "In a Docker container, under Landlock, with no network but the proxy")
        }
        Place::HostSandbox => {
            (Icon::Shield, "Under Landlock and in namespaces, with no network but the proxy")
        }
        Place::Unconfined => {
            (Icon::Unlocked, "No sandbox: it has the files, logins and network of the node's user")
        }
    };
    location(&place.to_string(), icon, place.label(), explanation)
}

/// Where something will run that no node has taken yet.
pub(in crate::api) fn asked(isolation: Isolation) -> Markup {
    match isolation {
        Isolation::Container => place(Place::Container),
        Isolation::Host => place(Place::Unconfined),
        Isolation::Sandbox => location(
            "sandbox",
            Icon::Shield,
            "in a sandbox",
            "In a container or the host sandbox, as its node has",
        ),
        Isolation::Any => location(
            "any",
            Icon::Unlocked,
            "may be unconfined",
            "In the strongest way that its node has, which may be none",
        ),
    }
}

pub(in crate::api) fn on_hub() -> Markup {
    location("hub", Icon::Hub, "on the hub", "The hub does this itself, and runs none of the job's code")
}

/// A job's own place, and that of any step that leaves it.
pub(in crate::api) fn job_place(job: &Job) -> Markup {
    with_host_steps(job, job.posture.map(Place::of))
}

/// For a retry or follow-up, which may go to another node.
pub(in crate::api) fn next_place(job: &Job) -> Markup {
    with_host_steps(job, None)
}

fn with_host_steps(job: &Job, known: Option<Place>) -> Markup {
    let is_unconfined = known == Some(Place::Unconfined) || job.spec.isolation == Isolation::Host;
    html! {
        (known.map_or_else(|| asked(job.spec.isolation), place))
        @if !is_unconfined && job.spec.steps.iter().any(|step| step.on_host) {
            (location("unconfined", Icon::Unlocked, "with host steps", "Some steps run on the host, unconfined"))
        }
    }
}

pub(in crate::api) fn step_place(job: &Job, step: &Step) -> Markup {
    job.place_of(step).map_or_else(|| asked(job.spec.isolation), place)
}

/// Where a node's jobs run, told from what it has shown that it enforces.
pub(in crate::api) fn node_place(node: &Node) -> Markup {
    match (has(node, Capability::Sandbox), has(node, Capability::Container)) {
        _ if node.posture.is_none() => {
            location("unknown", Icon::Minus, "nothing attested", "It takes no jobs")
        }
        (true, true) => place(Place::Container),
        (true, false) => place(Place::HostSandbox),
        (false, _) => place(Place::Unconfined),
    }
}
