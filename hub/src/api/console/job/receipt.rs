//! A job's receipt, whose signatures are checked each time that it is shown.

use crate::api::console::log::attachment;
use crate::api::console::problem::{Page, Problem};
use crate::api::console::session::Session;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{self, badges, card, chips, code, facts, notice, rows, text};
use axum::extract::Path;
use maud::{Markup, html};
use muster_common::job::Job;
use muster_common::job::receipt::{Authority, ImageBuild, Receipt, printed};
use muster_common::job::step::Place;
use muster_common::network::Contact;
use std::collections::BTreeSet;

pub(in crate::api) async fn download(session: Session, Path(id): Path<String>) -> Page {
    let job = super::fetch(&session, &id).await?;
    let receipt = session.hub.jobs.receipt(&session, job.id.as_str()).await?;
    Ok(attachment(&format!("{}.receipt.json", job.id), printed(&receipt)?.into()))
}

pub(super) async fn tab(session: &Session, job: &Job) -> Result<Markup, Problem> {
    let envelope = match session.hub.jobs.receipt(session, job.id.as_str()).await {
        Err(why) if why.kind() == muster_common::Kind::Refused => {
            return Ok(
                html! { section.card { (view::empty(Icon::Shield, "No receipt", &why.to_string(), None)) } },
            );
        }
        envelope => envelope?,
    };
    let verified = Authority::from_pem(session.hub.authority.pem().as_bytes())?.verify(envelope.as_bytes());
    let receipt = match verified {
        Ok(receipt) if receipt.job == job.id => receipt,
        other => {
            let why = other
                .map_or_else(|error| format!("{error:#}"), |receipt| format!("it is job {}'s", receipt.job));
            return Ok(notice(
                "bad",
                Icon::Alert,
                html! { strong { "The receipt is rejected: " } (view::sentence(&why)) },
            ));
        }
    };
    Ok(html! {
        (notice("good", Icon::Shield, html! {
            div.split {
                span { strong { "Verified. " } "Node " (rows::node_link(&receipt.node)) " and this hub have both signed it." }
                a.button.small href={ (rows::address(job)) "/receipt.json" } download { (Icon::Download) "Download" }
            }
        }))
        (card("What it says", statement(&receipt)))
        (card("Check it yourself", html! { div.body { (view::command(&format!("muster receipt {} | muster verify -", job.id))) } }))
    })
}

fn hosts(contacts: &[Contact]) -> Markup {
    let hosts: BTreeSet<_> = contacts.iter().map(|to| format!("{}:{}", to.host, to.port)).collect();
    chips(hosts).unwrap_or_else(|| text("nothing"))
}

fn list(items: Vec<Markup>) -> Option<Markup> {
    (!items.is_empty()).then(|| html! { ul.plain { @for item in items { li { (item) } } } })
}

fn statement(receipt: &Receipt) -> Markup {
    let steps = receipt.steps.iter().map(|step| {
        let what = step.agent.clone().unwrap_or_else(|| {
            muster_common::job::spec::Step::command(step.kind, step.command.clone()).name()
        });
        html! { (badges::place(step.ran_in)) " " (step.kind) " " (code(what)) }
    });
    let shells = receipt.shells.iter().map(|shell| {
        html! { @if !shell.confined { (badges::place(Place::Unconfined)) " " } (shell.by) ", " (view::when(shell.opened_at)) @if let Some(port) = shell.port { ", to port " (port) } }
    });
    let earlier = receipt.earlier_attempts.iter().map(|earlier| {
        html! {
            (badges::place(Place::of(earlier.posture))) " attempt " (earlier.attempt) " of " (rows::job_link(&earlier.job))
            " on " (earlier.node)
            @if earlier.account.steps.iter().any(|step| step.ran_in == Place::Unconfined) { ", with unconfined steps" }
            @if !earlier.account.shells.is_empty() { ", with a shell" }
        }
    });
    let built = |build: &ImageBuild| {
        text(format!("from ./{} at {}, {}", build.dockerfile, build.commit.short(), ImageBuild::CAVEAT))
    };
    let probes = receipt.enforcement.iter().flatten().map(|(probe, outcome)| format!("{probe}: {outcome}"));
    let (egress, exit) =
        (receipt.egress.as_ref(), receipt.exit_code.map(|code| format!(" with {code}")).unwrap_or_default());
    facts([
        ("Ending", Some(html! { (receipt.ending) (exit) ", " (view::when(receipt.finished_at)) })),
        ("Attempt", Some(html! { (receipt.attempt) ", for " (receipt.submitter) })),
        ("Posture", Some(html! { (badges::place(Place::of(receipt.posture))) " " (code(receipt.posture)) })),
        ("Steps", list(steps.collect())),
        ("Shells", list(shells.collect())),
        ("Goes on from", list(earlier.collect())),
        ("Its own probes", chips(probes)),
        (
            "Reached",
            Some(
                egress.map_or_else(|| text("not seen: the job was unconfined"), |seen| hosts(&seen.reached)),
            ),
        ),
        ("Denied", egress.map(|seen| hosts(&seen.denied))),
        ("Secrets", chips(&receipt.secrets)),
        ("Held", receipt.secret_found.as_deref().map(view::sentence)),
        ("Base", receipt.base_commit.as_ref().map(code)),
        ("Result", receipt.result_commit.as_ref().map(code)),
        ("Image", receipt.image_digest.as_ref().map(code)),
        ("Built", receipt.image_build.as_ref().map(built)),
        ("Log's SHA-256", Some(code(&receipt.log.sha256))),
    ])
}
