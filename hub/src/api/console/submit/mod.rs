//! Submitting a job from a form.

mod form;
mod keys;
mod source;

pub(super) use form::fields;
pub(super) use source::{in_form, task};

use super::form::Form;
use super::problem::{Page, Problem};
use super::session::Session;
use super::view::fields::hidden;
use super::view::layout::{Frame, heading};
use axum::response::{IntoResponse, Redirect};
use maud::html;
use muster_common::base::ids::random_id;
use muster_common::fleet::role::Role;

pub(super) async fn show(session: Session, form: Form) -> Page {
    session.require(Role::Submitter)?;
    let fields = fields(&session, &form, "Run the job").await?;
    Ok(Frame::new(&session, "/jobs", "New job").status(form.status()).around(html! {
        (heading("New job", "It gets the repository's `.muster.toml`, as with `muster run`.", html! {}))
        form.stack.narrow method="post" action="/jobs/new" {
            (form.general_problem())
            // A form that is sent twice makes one job.
            (hidden("key", &random_id()))
            (fields)
        }
    }))
}

pub(super) async fn send(session: Session, form: Form) -> Page {
    match submit(&session, &form).await {
        Ok(page) => Ok(Redirect::to(&page).into_response()),
        Err(problem) => show(session, form.failed(problem)).await,
    }
}

/// Returns the page to go to.
async fn submit(session: &Session, form: &Form) -> Result<String, Problem> {
    let submitted =
        session.hub.submitter.submit_task(session, task(session, form).await?, form.raw("key")).await;
    Ok(match &submitted.map_err(|fault| in_form(form, fault))?[..] {
        [first, _, ..] => format!("/compare?job={}", first.id),
        jobs => jobs.iter().map(|job| format!("/jobs/{}", job.id)).collect(),
    })
}
