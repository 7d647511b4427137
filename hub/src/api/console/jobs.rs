//! The list of jobs, with its filters.

use super::form::Form;
use super::live;
use super::problem::{Page, Problem};
use super::session::Session;
use super::view::icons::Icon;
use super::view::layout::{Frame, heading};
use super::view::{self, fields, rows};
use crate::fleet::rows::summaries::{Cursor, JobFilter, repository_key};
use maud::{Markup, html};
use muster_common::base::wire;
use muster_common::fleet::role::Role;
use muster_common::job::JobState;

const PAGE: usize = 50;
const MAX_WORDS: usize = 8;
const FILTERS: [&str; 8] = ["q", "state", "node", "by", "repository", "agent", "cause", "review"];
const FIELDS: [(&str, &str); 5] = [
    ("repository", "Repository"),
    ("by", "Submitter"),
    ("agent", "Agent"),
    ("cause", "Cause"),
    ("node", "Node"),
];
/// Each with its `state` and `review`.
const VIEWS: [(&str, &str, &str); 8] = [
    ("All", "", ""),
    ("Running", "running,paused", ""),
    ("Queued", "queued", ""),
    ("To review", "", "1"),
    ("Held", "", "held"),
    ("Failed", FAILED, ""),
    ("Succeeded", "succeeded", ""),
    ("Cancelled", "cancelled", ""),
];
const FAILED: &str = "failed,timed_out,lost";

fn filter(query: &Form) -> Result<JobFilter, Problem> {
    let states = query.raw("state").split(',').filter(|state| !state.is_empty()).take(16);
    let words = query.raw("q").split_whitespace().take(MAX_WORDS);
    Ok(JobFilter {
        states: states.map(|state| wire::word::<JobState>(state, "job state")).collect::<Result<_, _>>()?,
        node: query.owned("node"),
        submitter: query.owned("by"),
        repositories: Vec::from_iter(query.text("repository").map(repository_key)),
        agent: query.owned("agent"),
        cause: query.owned("cause"),
        group: None,
        words: words.map(|word| word.chars().take(240).collect()).collect(),
        is_unreviewed: query.has("review") && query.raw("review") != "held",
        has_secret: query.raw("review") == "held",
    })
}

pub(super) fn new_job_button(session: &Session) -> Markup {
    html! { @if session.is(Role::Submitter) { a.button.primary href="/jobs/new" { (Icon::Plus) "New job" } } }
}

pub(super) async fn list(session: Session, query: Form) -> Page {
    let cursor = match query.number("after") {
        Some(sequence) => Cursor::After(sequence),
        None => Cursor::Before(query.number("before").unwrap_or(i64::MAX)),
    };
    let mut jobs = session.jobs()?.search_jobs(&filter(&query)?, cursor, PAGE + 1).await?;
    let has_more = jobs.len() > PAGE;
    let (has_newer, has_older) = match cursor {
        Cursor::Before(sequence) => (sequence != i64::MAX, has_more),
        Cursor::After(_) => (has_more, true),
    };
    jobs.drain(..usize::from(has_more && matches!(cursor, Cursor::After(_))));
    jobs.truncate(PAGE);
    let beyond = |side: &str, sequence: i64| query.link("/jobs", &FILTERS, &[(side, &sequence.to_string())]);
    let newer = jobs.first().filter(|_| has_newer).map(|job| beyond("after", job.sequence));
    let older = jobs.last().filter(|_| has_older).map(|job| beyond("before", job.sequence));
    let is_narrowed = has_newer || FILTERS.iter().any(|name| query.has(name));

    Ok(Frame::new(&session, "/jobs", "Jobs").live(live::of_fleet()).around(html! {
        (heading("Jobs", "", html! {
            form #compare action="/compare" { button { (Icon::Columns) "Compare" } }
            (new_job_button(&session))
        }))
        nav.tabs aria-label="States" {
            @for (label, state, review) in VIEWS {
                a href=(query.link("/jobs", &FILTERS, &[("state", state), ("review", review)]))
                    aria-current=[((query.raw("state"), query.raw("review")) == (state, review)).then_some("page")] { (label) }
            }
        }
        form.filters action="/jobs" role="search" {
            @for name in ["state", "review"] { @if query.has(name) { (fields::hidden(name, query.raw(name))) } }
            (fields::search("q", "Search prompts, commands and ids", &query))
            @for (name, label) in FIELDS { input name=(name) value=(query.raw(name)) placeholder=(label) aria-label=(label) autocapitalize="off"; }
            button { "Filter" }
        }
        section.card {
            @if !jobs.is_empty() { (rows::job_list(&jobs, true)) }
            @else if is_narrowed {
                (view::empty(Icon::Search, "No job matches", "A search looks at ids, and at the first 240 characters of what each job runs.", None))
            } @else {
                (view::empty(Icon::List, "No jobs yet", "Run one from any git checkout.", Some("muster run -- sh -c 'echo hello > NOTE.md'")))
            }
        }
        (view::pager([("Newer", newer), ("Older", older)], ""))
    }))
}
