//! How pages name a repository and a pull request.

use super::icons::Icon;
use maud::{Markup, html};
use muster_common::base::text::{one_line, shorten};

use muster_common::job::Job;

pub(in crate::api) fn shown(name: &str) -> String {
    one_line(&shorten(name, 120))
}

pub(in crate::api) fn name_of_job(job: &Job) -> Option<String> {
    job.repository_name.as_deref().map(shown)
}

pub(in crate::api) fn address(id: impl std::fmt::Display) -> String {
    format!("/repositories/{id}")
}

pub(in crate::api) fn pull_request_url(job: &Job) -> Option<&str> {
    web_address(job.publication.as_ref()?.url.as_deref()?)
}

/// The forge chose the URL, so only a web address is followed.
fn web_address(url: &str) -> Option<&str> {
    (url.starts_with("https://") || url.starts_with("http://")).then_some(url)
}

fn pull_request_name(url: &str) -> String {
    match url.trim_end_matches('/').rsplit('/').next().and_then(|number| number.parse::<u64>().ok()) {
        Some(number) if url.contains("/merge_requests/") => format!("merge request !{number}"),
        Some(number) => format!("pull request #{number}"),
        None => "pull request".to_owned(),
    }
}

pub(in crate::api) fn pull_request(job: &Job) -> Option<Markup> {
    pull_request_at(pull_request_url(job)?)
}

pub(in crate::api) fn pull_request_at(url: &str) -> Option<Markup> {
    let url = web_address(url)?;
    Some(html! { a.pull-request href=(url) rel="noreferrer" { (pull_request_name(url)) } })
}

/// For a row's line of details.
pub(in crate::api) fn labels(job: &Job) -> Markup {
    html! {
        @if let Some(name) = name_of_job(job) { span.repository { (Icon::Repository) (name) } }
        @if let Some(link) = pull_request(job) { (link) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pull_request_is_named_as_its_forge_names_it() {
        for (url, expected) in [
            ("https://git.example.com/team/app/pull/12", "pull request #12"),
            ("https://git.example.com/team/app/-/merge_requests/7/", "merge request !7"),
            ("https://git.example.com/team/app/pulls/<b>", "pull request"),
        ] {
            assert_eq!(pull_request_name(url), expected);
        }
    }
}
