//! Where a job starts when there is no checkout: at a commit that the hub has, or at one that it fetches.

use crate::api::console::form::Form;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::repository;
use crate::fleet::JobRecord;
use crate::jobs::{Start, Task};
use muster_common::Error;
use muster_common::base::text::{one_line, shorten};
use muster_common::git::url;

const MAX_CHOICES: usize = 50;

/// Values of the field `source`, with their labels.
pub(super) async fn choices(session: &Session) -> Result<Vec<(String, String)>, Problem> {
    let repositories = session.hub.repositories.list(session).await?;
    let mut choices = Vec::new();
    for JobRecord { job, .. } in session.jobs()?.last_jobs_of_repositories(MAX_CHOICES).await? {
        let Some(source) = &job.spec.source else { continue };
        let is_usable = repositories.iter().any(|known| known.id == source.repository.as_str());
        let Some(name) = repository::name_of_job(&job).filter(|_| is_usable) else { continue };
        choices.push((
            format!("job:{}", job.id),
            format!("{name} at {}, like its last job", source.commit.short()),
        ));
    }
    for url in repositories.iter().filter_map(|known| known.origin.strip_prefix("url:")).take(MAX_CHOICES) {
        choices
            .push((format!("url:https://{url}"), format!("{}, fetched afresh", one_line(&shorten(url, 80)))));
    }
    choices.extend(
        [("none", "No repository"), ("url:", "Another repository's URL"), ("after", "Another job's result")]
            .map(|(value, label)| (value.to_owned(), label.to_owned())),
    );
    Ok(choices)
}

/// The job that the form asks for.
pub(in crate::api) async fn task(session: &Session, form: &Form) -> Result<Task, Problem> {
    let (mut options, mut like) = (super::form::options(form)?, None);
    match form.raw("source").split_once(':').unwrap_or((form.raw("source"), "")) {
        ("url", known) => {
            let typed = || form.required("url", |url| url::check_fetchable(url).map(|_| url.to_owned()));
            options.repo = Some(if known.is_empty() { typed()? } else { known.to_owned() });
            options.r#ref = form.owned("ref");
        }
        ("job", id) if options.omit.is_empty() && options.with.is_empty() => like = Some(id.to_owned()),
        // Those two keys take the place of what the earlier job had.
        ("job", id) => {
            let earlier = session.hub.jobs.get(session, id).await?;
            let source = earlier.source()?;
            (options.repo, options.r#ref) =
                (Some(source.repository.to_string()), Some(source.commit.to_string()));
        }
        ("after", _) if options.after.is_none() => return Err(Problem::in_field("after", "give a job's id")),
        (other, _) => options.no_repo = other == "none",
    }
    let task = Task::new(options).map_err(|fault| in_form(form, fault))?;
    Ok(match like {
        Some(id) => Task { start: Start::Like(id), ..task },
        None => task,
    })
}

/// The form has other fields for the keys that say where a job starts.
pub(in crate::api) fn in_form(form: &Form, fault: Error) -> Problem {
    match (fault.field(), form.raw("source")) {
        (Some("repo"), "url:") => fault.in_field("url").into(),
        (Some("repo" | "no_repo"), _) => fault.in_field("source").into(),
        (Some("agent"), _) if form.raw("kind") == "steps" => fault.in_field("steps").into(),
        (Some("agent"), _) if fault.value().is_none() && !form.has("prompt") => {
            Problem::in_field("prompt", "say what the agent should do")
        }
        _ => fault.into(),
    }
}
