//! How pages name a repository and a pull request.

use super::icons::Icon;
use maud::{Markup, html};
use muster_common::base::text::{one_line, shorten};
use muster_common::git::url;
use muster_common::job::Job;

/// A repository with no address is known only by its id.
fn name(id: &str, address: Option<&str>) -> String {
    address.map_or_else(|| format!("local {id}"), |address| one_line(&shorten(address, 120)))
}

/// Every page gets the name of a job's repository here.
pub(in crate::api) fn name_of_job(job: &Job) -> Option<String> {
    let source = job.spec.source.as_ref()?;
    let address = job.repository_name.clone().or_else(|| source.refs.url.as_deref().and_then(url::canonical));
    Some(name(source.repository.as_str(), address.as_deref()))
}

/// The same, where there is no job.
pub(in crate::api) fn name_of(id: &str, origin: &str) -> String {
    name(id, origin.strip_prefix("url:"))
}

pub(in crate::api) fn address(id: impl std::fmt::Display) -> String {
    format!("/repositories/{id}")
}

/// The forge chose the URL, so only a web address is followed.
pub(in crate::api) fn pull_request_url(job: &Job) -> Option<&str> {
    let url = job.publication.as_ref()?.url.as_deref()?;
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
    let url = pull_request_url(job)?;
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
