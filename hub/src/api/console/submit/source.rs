//! Where a job starts when there is no checkout: at a commit that the hub has, or at one that it fetches.

use crate::api::console::form::Form;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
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
        let Some(usable) = repositories.iter().find(|known| known.id == source.repository.as_str()) else {
            continue;
        };
        let name = usable
            .origin
            .strip_prefix("url:")
            .map_or(format!("Checkout {}", usable.id), |url| one_line(&shorten(url, 80)));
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
        [("none", "No repository"), ("url:", "Another repository's URL")]
            .map(|(value, label)| (value.to_owned(), label.to_owned())),
    );
    Ok(choices)
}

/// The job that the form asks for.
pub(in crate::api) fn task(form: &Form) -> Result<Task, Problem> {
    let mut options = super::form::options(form)?;
    let source = form.raw("source").split_once(':');
    if let Some(("url", known)) = source {
        let typed = || form.required("url", |url| url::check_fetchable(url).map(|_| url.to_owned()));
        options.repo = Some(if known.is_empty() { typed()? } else { known.to_owned() });
        options.r#ref = form.owned("ref");
    }
    let task = Task::new(options).map_err(|fault| in_form(form, fault))?;
    Ok(match source {
        Some(("job", id)) => Task { start: Start::Like(id.to_owned()), ..task },
        _ => task,
    })
}

/// The form has two fields for the key `repo`.
pub(in crate::api) fn in_form(form: &Form, fault: Error) -> Problem {
    match (fault.field(), form.raw("source")) {
        (Some("repo"), "url:") => fault.in_field("url").into(),
        (Some("repo"), _) => fault.in_field("source").into(),
        _ => fault.into(),
    }
}
