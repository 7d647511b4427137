//! What somebody who opens a job must know first.

use super::network;
use crate::access::Action;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{self, notice, rows, sentence};
use crate::jobs::Denial;
use maud::{Markup, html};
use muster_common::base::text::one_line;
use muster_common::job::publish::{Publication, PublicationState};
use muster_common::job::step::Place;
use muster_common::job::{Job, JobState};

const MAX_NODES: usize = 8;
const MAX_DENIALS: usize = 3;

pub(super) async fn all(
    session: &Session,
    job: &Job,
    tab: &str,
    denials: &[Denial],
) -> Result<Markup, Problem> {
    let waits = matches!(job.state, JobState::Queued | JobState::Paused) && job.question().is_none();
    Ok(html! {
        @if job.posture.map(Place::of) == Some(Place::Unconfined) {
            (notice("warn unconfined", Icon::Unlocked, html! {
                strong { "No sandbox. " }
                "This job " @if job.state.has_ended() { "had" } @else { "has" }
                " the files, logins and network of its node's user, and Muster does not see its traffic."
            }))
        }
        (super::talk::question(session, job))
        @if waits { (why_it_waits(session, job).await?) }
        (super::talk::review(job))
        @if let Some(reason) = job.reason.as_ref().filter(|_| job.state.has_ended()) {
            @let tone = match job.state { JobState::Succeeded => "warn", JobState::Cancelled => "idle", _ => "bad" };
            (notice(tone, Icon::Alert, sentence(&capitalised(reason))))
        }
        @for warning in job.warnings() { (notice("warn", Icon::Alert, sentence(&capitalised(&warning.message)))) }
        @if let Some(why) = job.secret_found() {
            (notice("bad", Icon::Key, html! { strong { "This result is held back from publishing: " } (sentence(why)) }))
        }
        @if !denials.is_empty() && !job.state.has_ended() {
            (notice("warn", Icon::Globe, html! {
                @for denial in denials.iter().take(MAX_DENIALS) {
                    div.split { span { "It was denied " (view::code(&denial.target)) } (network::allow_button(session, job, denial)) }
                }
            }))
        }
        @if let Some(publication) = job.publication.as_ref().filter(|_| tab != "approval" || super::approval::held(job).is_none()) {
            (publishing(session, job, publication))
        }
    })
}

fn capitalised(text: &str) -> String {
    let mut characters = text.chars();
    characters.next().into_iter().map(|first| first.to_ascii_uppercase()).chain(characters).collect()
}

async fn why_it_waits(session: &Session, job: &Job) -> Result<Markup, Problem> {
    let mut why = session.hub.jobs.explain(session, job.id.as_str()).await?;
    why.nodes.sort_by_key(|verdict| !verdict.could_ever);
    Ok(notice(
        "info",
        Icon::Clock,
        html! {
            strong #why { (sentence(&capitalised(&why.summary))) }
            ul {
                @for verdict in why.nodes.iter().filter(|verdict| !verdict.reasons.is_empty()).take(MAX_NODES) {
                    li { (rows::node_link(&verdict.node)) " " (sentence(&verdict.reasons.join("; "))) }
                }
                @if why.nodes.len() > MAX_NODES { li { (sentence(&format!("`muster why {}` lists every node.", job.id))) } }
            }
        },
    ))
}

fn publishing(session: &Session, job: &Job, publication: &Publication) -> Markup {
    let why = sentence(publication.reason.as_deref().unwrap_or_default());
    let link = view::repository::pull_request_url(job);
    let (tone, content) = match publication.state {
        PublicationState::Pending => ("info", html! { "The hub is publishing this result." }),
        PublicationState::Retrying => {
            ("warn", html! { strong { "Not published yet, and the hub keeps trying: " } (why) })
        }
        PublicationState::Failed => ("bad", html! { strong { "Not published: " } (why) }),
        PublicationState::Skipped => ("idle", html! { strong { "Not published: " } (why) }),
        PublicationState::AwaitingApproval => ("warn", awaiting_approval(session, job, publication)),
        PublicationState::Published => (
            "good",
            html! {
                strong { "Published " }
                @if let Some(link) = link { "in " a href=(link) rel="noreferrer" { (one_line(link)) } }
                @else { "as " (view::code(publication.branch.as_deref().unwrap_or_default())) }
            },
        ),
    };
    notice(
        tone,
        Icon::Branch,
        html! {
            (content)
            @if let Some(state) = publication.pull_request { p.muted { "The pull request is " (state) "." } }
            @for note in &publication.notes { p { (sentence(note)) } }
            @if let Some(approval) = &publication.approval {
                p.muted { (approval.by) " approved " code { (approval.commit.short()) } " " (view::when(approval.at)) "." }
            }
            @if let Some(tests) = view::chips(&publication.changed_tests) { p { "It changes tests: " (tests) } }
        },
    )
}

fn awaiting_approval(session: &Session, job: &Job, publication: &Publication) -> Markup {
    html! {
        strong { "Publishing waits for approval. The forge's CI will run this result." }
        ul { @for reason in &publication.holds { li { (sentence(reason)) } } }
        div {
            a.button.primary href={ (rows::address(job)) "/approval" } {
                @if session.may(Action::ApproveJob, job) { "Review and approve…" } @else { "See what waits" }
            }
        }
    }
}
