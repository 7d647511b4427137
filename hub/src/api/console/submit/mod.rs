//! Submitting a job from a form.

mod form;
mod source;

pub(super) use form::{CLUES, fields, options};
pub(super) use source::{Refresh, settle};

use super::form::Form;
use super::problem::{Page, Problem};
use super::session::Session;
use super::view::fields::hidden;
use super::view::layout::{Frame, heading};
use axum::response::{IntoResponse, Redirect};
use maud::html;
use muster_common::base::ids::{JobId, random_id};
use muster_common::fleet::role::Role;
use muster_proto::v1::{SubmitRequest, jobs_server::Jobs};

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
        Err(problem) => show(session, form.failed(problem.blaming(CLUES))).await,
    }
}

/// Returns the page to go to.
async fn submit(session: &Session, form: &Form) -> Result<String, Problem> {
    let options = options(form)?;
    let (specs, _) = settle(session, form, &options).await?;
    let (key, mut ids) = (form.owned("key").unwrap_or_else(random_id), Vec::new());
    for mut spec in specs {
        spec.group = spec.group.map(|_| JobId::for_request(&session.name, &key).into());
        let request = SubmitRequest {
            spec: Some(spec),
            request_key: format!("{key}-{}", ids.len()),
            queue: options.queue,
        };
        match Jobs::submit(&session.hub, session.ask(request)).await.map_err(Problem::from) {
            Ok(job) => ids.push(job.into_inner().id),
            Err(problem) if ids.is_empty() => return Err(problem),
            Err(problem) => {
                let message = format!(
                    "{}\nThese variants were accepted before that, and go on: {}",
                    problem.message,
                    ids.join(", ")
                );
                return Err(Problem { message, ..problem });
            }
        }
    }
    Ok(match &ids[..] {
        [first, _, ..] => format!("/compare?job={first}"),
        _ => format!("/jobs/{}", ids.concat()),
    })
}
