//! One node: what it enforces and what it does not, its canary, its load, and its jobs and containers.

use super::{gauge, labels, slots, version};
use crate::access::{Action, Resource};
use crate::api::console::live;
use crate::api::console::problem::Page;
use crate::api::console::session::Session;
use crate::api::console::view::fields::confirmed;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::layout::Frame;
use crate::api::console::view::{self, badges, card, chips, code, facts, notice, rows, text};
use crate::fleet::rows::summaries::{Cursor, JobFilter};
use axum::extract::Path;
use bytesize::ByteSize;
use maud::{Markup, html};
use muster_common::fleet::attestation::{Evidence, Outcome, Probe};
use muster_common::fleet::node::{cpus, has};
use muster_common::fleet::posture::Capability;
use muster_common::fleet::role::Role;
use muster_proto::v1::{ContainerStatus, Node};

const RECENT_JOBS: usize = 8;

/// What a job gets with each capability, and without it.
const PROTECTIONS: [(Capability, &str, &str); 8] = [
    (
        Capability::Sandbox,
        "A job cannot reach the node's files, and holds no privilege",
        "A job has the files and logins of the node's user",
    ),
    (
        Capability::NetworkIsolation,
        "A job has no network but the proxy",
        "A job has the node's whole network",
    ),
    (Capability::Container, "Jobs run in containers", "Jobs do not run in containers"),
    (Capability::CpuLimit, "Limits on CPU hold", "It cannot limit a job's CPU"),
    (Capability::MemoryLimit, "Limits on memory hold", "It cannot limit a job's memory"),
    (Capability::ProcessLimit, "The limit on processes holds", "It cannot limit a job's processes"),
    (
        Capability::LandlockTruncate,
        "Landlock itself stops truncating files",
        "Landlock does not stop truncating files",
    ),
    (
        Capability::LandlockUnixSockets,
        "Landlock itself stops unix sockets",
        "Landlock does not stop unix sockets",
    ),
];

fn attempt(probe: Probe) -> &'static str {
    match probe {
        Probe::AllowedHost => "Reach an allowed host by DNS and TCP",
        Probe::OtherHost => "Reach another host in that way",
        Probe::OwnFiles => "Write in its own folder, which must work",
        Probe::Read => "Read a file outside it",
        Probe::Write => "Write a file outside it",
        Probe::Truncate => "Truncate a file outside it",
        Probe::UnixSocket => "Connect to a unix socket",
        Probe::HostFiles => "Find a file of the node's",
        Probe::Connect => "Connect to the host's loopback",
        Probe::Route => "Find a route to the network",
        Probe::Privileges => "Hold or gain a privilege",
        Probe::ExceedCpu => "Exceed a limit on CPU",
        Probe::ExceedMemory => "Exceed a limit on memory",
        Probe::ExceedProcesses => "Exceed a limit on processes",
    }
}

pub(in crate::api) async fn show(session: Session, Path(name): Path<String>) -> Page {
    let hub = &session.hub;
    let node = hub.nodes.get(&session, &name).await?;
    let (name, evidence) = (&node.name, serde_json::from_str::<Evidence>(node.evidence_json()).ok());
    let filter = JobFilter { node: Some(name.clone()), ..JobFilter::default() };
    let jobs = session.jobs()?.search_jobs(&filter, Cursor::Before(i64::MAX), RECENT_JOBS).await?;
    let containers = hub.events.list_containers(&session, Some(node.name.clone())).await?;
    Ok(Frame::new(&session, "/nodes", name).live(live::of_fleet()).around(html! {
        header.heading {
            div {
                p.crumbs { a href="/nodes" { "Nodes" } " /" }
                h1 { (name) }
                div.meta { span #state { (badges::node_state(&node)) } span #place { (badges::node_place(&node)) } @if let Some(team) = &node.team { span { "only for the team " (team) } } }
            }
            div.actions { (buttons(&session, &node)) }
        }
        div.notices {
            @if let Some(reason) = &node.reason {
                @if node.state == "quarantined" {
                    (notice("bad", Icon::Alert, html! { strong { "It takes no work until this is mended: " } (view::sentence(reason)) }))
                } @else { (notice("warn", Icon::Info, view::sentence(reason))) }
            }
        }
        div.with-aside {
            div.stack {
                @if let Some(evidence) = &evidence { div.pair { (protections(&node)) (canary(&node, evidence)) } }
                section.card {
                    header { h2 { "Recent jobs" } a href={ "/jobs?node=" (name) } { "All of them" } }
                    @if jobs.is_empty() {
                        (view::empty(Icon::List, "It has run no job yet", "", Some(&format!("muster run --node {name} -- uname -a"))))
                    } @else { (rows::job_list(&jobs, false)) }
                }
                @if has(&node, Capability::Container) || !containers.is_empty() { (card("Containers", container_list(&containers))) }
            }
            aside.stack { (card("Load", load(&node))) (card("Machine", machine(&node, evidence.as_ref()))) }
        }
    }))
}

fn buttons(session: &Session, node: &Node) -> Markup {
    let team = node.team.as_ref().and_then(|team| team.parse().ok());
    let may_manage = session.may(Action::DrainNode, Resource::Team(team.as_ref()));
    let action = |action: &str| format!("/nodes/{}/{action}", node.name);
    let button = |name: &str, icon: Icon, label: &str, explanation: &str| {
        html! { form method="post" action=(action(name)) { button title=(explanation) { (icon) (label) } } }
    };
    html! {
        @if session.is(Role::Submitter) && !["offline", "revoked"].contains(&node.state.as_str()) {
            (button("doctor", Icon::Columns, "Host beside sandbox", "Has the node survey both, as `muster doctor` does"))
        }
        @if may_manage && node.state != "revoked" {
            // Any other state hides whether it has been told to drain.
            @if node.state != "draining" || node.reason.is_some() {
                (button("drain", Icon::Pause, "Drain", "It finishes its jobs, and takes no new ones"))
            }
            @if node.state != "ready" { (button("resume", Icon::Retry, "Resume", "Ends a drain")) }
            (confirmed("Revoke", &action("revoke"), "It is cut off at once, its jobs are lost, and it needs a new token to join again.", &[]))
        }
    }
}

fn verdict(tone: &str, icon: Icon, words: &str) -> Markup {
    html! { li { span class={ "mark " (tone) } { (icon) } span { (words) } } }
}

fn protections(node: &Node) -> Markup {
    let is_confined = has(node, Capability::Sandbox);
    card(
        "What it enforces",
        html! {
            ul.verdicts {
                @for (capability, with, without) in PROTECTIONS.into_iter().take(if is_confined { usize::MAX } else { 6 }) {
                    @if has(node, capability) { (verdict("good", Icon::Check, with)) }
                    @else { (verdict(if is_confined { "idle" } else { "warn" }, Icon::Minus, without)) }
                }
                @if node.allow_host.is_empty() { (verdict("good", Icon::Check, "Nobody may run unconfined")) }
                @else { (verdict("warn", Icon::Unlocked, &format!("{} may run unconfined", node.allow_host.join(", ")))) }
            }
            p.body.hint { "This catches mistakes and drift. It does not stop the node's own root from lying." }
        },
    )
}

fn canary(node: &Node, evidence: &Evidence) -> Markup {
    html! {
        section.card #canary {
            header { h2 { "What its canary tried" } span.muted { (view::when_ms(node.attested_at)) } }
            ul.verdicts {
                @for (probe, outcome) in &evidence.probes {
                    @let is_good = (*outcome == Outcome::Allowed) == [Probe::OwnFiles, Probe::AllowedHost].contains(probe);
                    li.split { span { (attempt(*probe)) } (badges::pill(if is_good { "good" } else { "warn" }, &outcome.to_string())) }
                }
            }
        }
    }
}

fn load(node: &Node) -> Markup {
    let (used, offered) = (node.used.unwrap_or_default(), node.offered.unwrap_or_default());
    let memory = format!("{} of {} reserved", ByteSize(used.memory_bytes), ByteSize(offered.memory_bytes));
    html! {
        div.body.gauges {
            (slots(node))
            (gauge(used.millicpus, offered.millicpus, &format!("{} of {} CPUs reserved", cpus(used.millicpus), cpus(offered.millicpus))))
            (gauge(used.memory_bytes, offered.memory_bytes, &memory))
        }
    }
}

fn machine(node: &Node, evidence: Option<&Evidence>) -> Markup {
    facts([
        ("Version", version(node).or(Some(text("it has never connected")))),
        ("Posture", node.posture.as_ref().map(code)),
        ("Labels", chips(labels(node))),
        ("Agents", chips(&node.agents)),
        ("On the host", chips(&node.host_agents).filter(|_| node.host_agents != node.agents)),
        ("System", evidence.map(|evidence| text(format!("{} on {}", evidence.os, evidence.arch)))),
        ("Kernel", evidence.map(|evidence| text(&evidence.kernel))),
        ("Limited by", evidence.and_then(|evidence| evidence.limited_by).map(code)),
        (
            "Landlock",
            evidence.and_then(|evidence| evidence.landlock_abi).map(|abi| text(format!("ABI {abi}"))),
        ),
        ("Engine", evidence.and_then(|evidence| evidence.engine.as_ref()).map(text)),
        ("Image", evidence.and_then(|evidence| evidence.image.as_ref()).map(code)),
        ("Digest", evidence.and_then(|evidence| evidence.image_digest.as_ref()).map(code)),
    ])
}

fn container_list(containers: &[ContainerStatus]) -> Markup {
    html! {
        @if containers.is_empty() { p.body.muted { "It has none at the moment." } }
        ul.rows #containers {
            @for container in containers {
                li {
                    div.what {
                        @match container.image.strip_prefix("sha256:") {
                            Some(digest) => span title=(container.image) { "image " (code(digest.chars().take(12).collect::<String>())) },
                            None => (code(&container.image)),
                        }
                        div.meta {
                            span.id { (text(container.id.chars().take(12).collect::<String>())) }
                            @if let Some(job) = container.job.as_ref().and_then(|job| job.parse::<muster_common::base::ids::JobId>().ok()) {
                                span { "job " (rows::job_link(job)) }
                            }
                            @if container.started_at.is_some() { span { "started " (view::when_ms(container.started_at)) } }
                        }
                    }
                    (badges::pill(if container.state == "running" { "info" } else { "idle" }, &container.state))
                }
            }
        }
    }
}
