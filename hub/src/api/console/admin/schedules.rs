//! Listing, adding and removing schedules.

use crate::api::console::form::Form;
use crate::api::console::live;
use crate::api::console::problem::{Page, Problem};
use crate::api::console::session::Session;
use crate::api::console::submit::{self};
use crate::api::console::view::fields::confirmed;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::layout::{Frame, heading};
use crate::api::console::view::{self, badges, rows};
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use muster_common::base::ids::Name;
use muster_common::base::text::{count, shorten};
use muster_common::config::settings::values;
use muster_common::fleet::role::Role;
use muster_common::job::Job;
use muster_proto::v1::{self as proto, Schedule};

pub(in crate::api) async fn list(session: Session) -> Page {
    let mut schedules = Vec::new();
    for schedule in session.hub.schedules.list(&session).await? {
        let last = match schedule.last_jobs.first() {
            Some(id) => session.hub.jobs.get(&session, id).await.ok(),
            None => None,
        };
        schedules.push((schedule, last));
    }
    Ok(Frame::new(&session, "/schedules", "Schedules").live(live::of_fleet()).around(html! {
        (heading("Schedules", "Jobs that the hub submits by the clock.", html! {
            @if session.is(Role::Submitter) { a.button.primary href="/schedules/new" { (Icon::Plus) "New schedule" } }
        }))
        section.card {
            @if schedules.is_empty() {
                (view::empty(Icon::Clock, "No schedules yet", "Have a job file run every night.",
                    Some("muster schedule add nightly --cron '30 2 * * *' --file job.toml")))
            }
            ul.rows { @for (schedule, last) in &schedules { (row(&session, schedule, last.as_ref())) } }
        }
    }))
}

fn row(session: &Session, schedule: &Schedule, last: Option<&Job>) -> Markup {
    let may_remove =
        session.is(Role::Admin) || (session.is(Role::Submitter) && schedule.owner == session.name.as_str());
    html! {
        li id={ "schedule-" (schedule.name) } {
            div.what {
                div.named {
                    strong { (schedule.name) } span.chip { (view::text(&schedule.cron)) }
                    @if schedule.next_run.is_none() { (badges::pill("bad", "stopped")) }
                }
                div.meta {
                    @if let Some(job) = last { (view::repository::labels(job)) }
                    span { (view::text(&schedule.time_zone)) }
                    span { (Icon::People) (schedule.owner) }
                    @if schedule.next_run.is_some() { span { "next " (view::when_ms(schedule.next_run)) } }
                    @if schedule.last_run.is_some() { span { "last " (view::when_ms(schedule.last_run)) } }
                    @for job in schedule.last_jobs.iter().take(4) { (rows::job_link(job)) }
                    @if schedule.skipped > 0 { span { (count(schedule.skipped as usize, "run")) " skipped" } }
                    @if let Some(commit) = &schedule.pinned_commit { span { "always from " code { (commit.get(..10).unwrap_or(commit)) } } }
                }
                @if let Some(error) = &schedule.last_error { p.fault { (view::sentence(&shorten(error, 600))) } }
            }
            @if may_remove {
                (confirmed("Remove", "/schedules", "It submits no more jobs. One that it has started goes on.", &[("name", &schedule.name)]))
            }
        }
    }
}

pub(in crate::api) async fn remove(session: Session, form: Form) -> Page {
    session.hub.schedules.remove(&session, form.raw("name")).await?;
    Ok(Redirect::to("/schedules").into_response())
}

pub(in crate::api) async fn show_form(session: Session, form: Form) -> Page {
    session.require(Role::Submitter)?;
    let job = submit::fields(&session, &form, "Add the schedule").await?;
    Ok(Frame::new(&session, "/schedules", "New schedule").status(form.status()).around(html! {
        (heading("New schedule", "A run is skipped while the last one's job has not ended.", html! {}))
        form.stack.narrow method="post" action="/schedules/new" {
            (form.general_problem())
            section.card.body {
                div.trio {
                    (form.field("name", "Name").example("nightly").line())
                    (form.field("cron", "Cron expression").example("30 2 * * *").line())
                    (form.field("time_zone", "Time zone").example("UTC").line())
                }
            }
            (job)
        }
    }))
}

async fn try_to_add(session: &Session, form: &Form) -> Result<(), Problem> {
    let request = proto::AddScheduleRequest {
        name: form.required("name", str::parse::<Name>)?.into(),
        cron: form.required("cron", values::any_text)?,
        time_zone: form.text("time_zone").unwrap_or("UTC").to_owned(),

        ..Default::default()
    };
    let added = session.hub.schedules.add_task(session, request, submit::task(session, form).await?).await;
    added.map(drop).map_err(|fault| submit::in_form(form, fault))
}

pub(in crate::api) async fn add(session: Session, form: Form) -> Page {
    match try_to_add(&session, &form).await {
        Ok(()) => Ok(Redirect::to("/schedules").into_response()),
        Err(problem) => show_form(session, form.failed(problem)).await,
    }
}
