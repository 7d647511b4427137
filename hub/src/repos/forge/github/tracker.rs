//! GitHub's issues.

use super::Github;
use crate::repos::forge::shapes::{Entry, IssueShape, User};
use crate::repos::forge::{Act, Issue, IssueComment, Labelling, Project, Subject, Tracker};
use jiff::Timestamp;
use muster_common::Error;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

/// Only GraphQL tells who has edited a text.
const LAST_EDIT: &str = "query($owner: String!, $name: String!, $number: Int!) {
  repository(owner: $owner, name: $name) { issueOrPullRequest(number: $number) {
    ... on Comment { lastEditedAt editor { __typename login } }
  } }
}";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LastEdit {
    last_edited_at: Option<Timestamp>,
    editor: Option<User>,
}

impl Github {
    async fn events(&self, project: &Project, number: u64, kind: &str) -> Result<Vec<Entry>, Error> {
        let url = self.url(&project.path, &format!("/issues/{number}/events?per_page=100"))?;
        let mut events = self.api.list::<Entry>(&url).await?;
        events.retain(|event| event.r#type.as_deref() == Some(kind));
        Ok(events)
    }
}

#[async_trait::async_trait]
impl Tracker for Github {
    /// Newest first, so that one which changes between two pages pushes no other out of sight.
    async fn changed_issues(&self, project: &Project, since: Timestamp) -> Result<Vec<Issue>, Error> {
        let query = format!("/issues?state=all&sort=updated&direction=desc&since={since:.0}&per_page=100");
        Ok(self
            .api
            .list::<IssueShape>(&self.url(&project.path, &query)?)
            .await?
            .into_iter()
            .map(Into::into)
            .collect())
    }

    async fn issue(&self, project: &Project, subject: Subject) -> Result<Issue, Error> {
        Ok(self
            .api
            .get::<IssueShape>(&self.url(&project.path, &format!("/issues/{}", subject.number))?)
            .await?
            .into())
    }

    async fn comments(&self, project: &Project, subject: Subject) -> Result<Vec<IssueComment>, Error> {
        let mut comments = Vec::new();
        for list in ["issues"].into_iter().chain(subject.is_pull.then_some("pulls")) {
            let url =
                self.url(&project.path, &format!("/{list}/{}/comments?per_page=100", subject.number))?;
            comments.extend(self.api.list::<Entry>(&url).await?.into_iter().map(IssueComment::from));
        }
        comments.sort_by_key(|comment| comment.written.at);
        Ok(comments)
    }

    async fn labellings(&self, project: &Project, number: u64) -> Result<Vec<Labelling>, Error> {
        Ok(self
            .events(project, number, "labeled")
            .await?
            .into_iter()
            .filter_map(Entry::into_labelling)
            .collect())
    }

    /// Whoever edited the text last has seen all of it.
    async fn edits(&self, project: &Project, subject: Subject) -> Result<Option<Vec<Act>>, Error> {
        let (owner, name) = project.path.owner_and_name()?;
        let variables = json!({"owner": owner, "name": name, "number": subject.number});
        let LastEdit { last_edited_at, editor } = self
            .graphql(LAST_EDIT, variables, "/repository/issueOrPullRequest", "tell who has edited it")
            .await?;
        let renamed =
            self.events(project, subject.number, "renamed").await?.pop().map(|mut event| event.take_act());
        Ok(Some(
            last_edited_at
                .map(|at| Act { by: editor.map(Into::into), at })
                .into_iter()
                .chain(renamed)
                .collect(),
        ))
    }

    async fn add_comment(&self, project: &Project, subject: Subject, text: &str) -> Result<u64, Error> {
        let url = self.url(&project.path, &format!("/issues/{}/comments", subject.number))?;
        Ok(self.write::<Entry>(Method::POST, &url, json!({"body": text})).await?.id)
    }

    async fn edit_comment(&self, project: &Project, _: Subject, id: u64, text: &str) -> Result<(), Error> {
        let url = self.url(&project.path, &format!("/issues/comments/{id}"))?;
        self.write::<Value>(Method::PATCH, &url, json!({"body": text})).await.map(drop)
    }
}
