//! GitLab's issues.

use super::{Gitlab, Note, User};
use crate::repos::forge::{Act, Issue, IssueComment, Labelling, Project, Subject, Tracker};
use jiff::Timestamp;
use muster_common::Error;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

/// An issue or a merge request.
#[derive(Deserialize)]
struct Issuable {
    iid: u64,
    web_url: String,
    state: String,
    title: String,
    description: Option<String>,
    labels: Vec<String>,
    author: Option<User>,
    created_at: Timestamp,
    updated_at: Timestamp,
    #[serde(default)]
    confidential: bool,
}

impl Issuable {
    /// A job's prompt and its pull request are for more eyes than a confidential issue.
    fn unless_confidential(self, is_pull: bool) -> Option<Issue> {
        (!self.confidential).then(|| Issue {
            subject: Subject { number: self.iid, is_pull },
            url: self.web_url,
            is_open: self.state == "opened",
            title: self.title,
            text: self.description.unwrap_or_default(),
            labels: self.labels,
            opened: Act { by: self.author.map(Into::into), at: self.created_at },
            updated_at: self.updated_at,
        })
    }
}

#[derive(Deserialize)]
struct LabelEvent {
    id: u64,
    user: Option<User>,
    created_at: Timestamp,
    action: String,
    /// `None` once the label is deleted.
    label: Option<crate::repos::forge::shapes::Label>,
}

fn list_of(is_pull: bool) -> &'static str {
    if is_pull { "merge_requests" } else { "issues" }
}

impl Gitlab {
    fn about(&self, project: &Project, subject: Subject, rest: &str) -> String {
        self.url(&format!("projects/{}/{}/{}{rest}", project.id, list_of(subject.is_pull), subject.number))
    }

    async fn notes(&self, project: &Project, subject: Subject) -> Result<Vec<Note>, Error> {
        self.0.list(&self.about(project, subject, "/notes?order_by=created_at&sort=asc&per_page=100")).await
    }
}

#[async_trait::async_trait]
impl Tracker for Gitlab {
    async fn changed_issues(&self, project: &Project, since: Timestamp) -> Result<Vec<Issue>, Error> {
        let mut issues = Vec::new();
        for is_pull in [false].into_iter().chain(project.takes_pulls.then_some(true)) {
            let query =
                format!("state=all&order_by=updated_at&sort=desc&updated_after={since:.0}&per_page=100");
            let found = self
                .0
                .list::<Issuable>(&self.url(&format!("projects/{}/{}?{query}", project.id, list_of(is_pull))))
                .await?;
            issues.extend(found.into_iter().filter_map(|one| one.unless_confidential(is_pull)));
        }
        Ok(issues)
    }

    async fn issue(&self, project: &Project, subject: Subject) -> Result<Issue, Error> {
        let found: Issuable = self.0.get(&self.about(project, subject, "")).await?;
        found.unless_confidential(subject.is_pull).ok_or_else(|| {
            Error::not_found(format!(
                "{subject} is confidential, and a job's prompt and pull request are not"
            ))
        })
    }

    async fn comments(&self, project: &Project, subject: Subject) -> Result<Vec<IssueComment>, Error> {
        let notes =
            self.notes(project, subject).await?.into_iter().filter(|note| !note.system && !note.internal);
        let comment = |Note { id, body, author, created_at, .. }| IssueComment {
            id,
            written: Act { by: author.map(Into::into), at: created_at },
            text: body,
        };
        Ok(notes.map(comment).collect())
    }

    async fn labellings(&self, project: &Project, number: u64) -> Result<Vec<Labelling>, Error> {
        let url = self.about(project, Subject::issue(number), "/resource_label_events?per_page=100");
        let added = self.0.list::<LabelEvent>(&url).await?.into_iter().filter(|event| event.action == "add");
        let labelling = |LabelEvent { id, user, created_at, label, .. }| {
            Some(Labelling { id, label: label?.name, act: Act { by: user.map(Into::into), at: created_at } })
        };
        let mut all = Vec::from_iter(added.filter_map(labelling));
        all.sort_by_key(|one| one.id);
        Ok(all)
    }

    /// An edit that also ticks a box is noted as no more than that, so every note of the system counts but a link.
    async fn edits(&self, project: &Project, subject: Subject) -> Result<Option<Vec<Act>>, Error> {
        let notes = self.notes(project, subject).await?.into_iter();
        let changes = notes.filter(|note| note.system && !note.body.starts_with("mentioned in "));
        Ok(Some(changes.map(|note| Act { by: note.author.map(Into::into), at: note.created_at }).collect()))
    }

    async fn add_comment(&self, project: &Project, subject: Subject, text: &str) -> Result<u64, Error> {
        Ok(self
            .0
            .send::<Note>(Method::POST, &self.about(project, subject, "/notes"), json!({"body": text}))
            .await?
            .id)
    }

    async fn edit_comment(
        &self,
        project: &Project,
        subject: Subject,
        id: u64,
        text: &str,
    ) -> Result<(), Error> {
        let url = self.about(project, subject, &format!("/notes/{id}"));
        self.0.send::<Value>(Method::PUT, &url, json!({"body": text})).await.map(drop)
    }
}
