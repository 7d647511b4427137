//! Gitea's issues.

use super::Gitea;
use crate::repos::forge::shapes::{Entry, IssueShape};
use crate::repos::forge::{Act, Issue, IssueComment, Labelling, Project, Subject, Tracker};
use jiff::Timestamp;
use muster_common::Error;
use reqwest::Method;
use serde_json::{Value, json};

#[async_trait::async_trait]
impl Tracker for Gitea {
    async fn changed_issues(&self, project: &Project, since: Timestamp) -> Result<Vec<Issue>, Error> {
        let url = self.url(&project.path, &format!("/issues?state=all&since={since:.0}&limit=50"))?;
        Ok(self.0.list::<IssueShape>(&url).await?.into_iter().map(Into::into).collect())
    }

    async fn issue(&self, project: &Project, subject: Subject) -> Result<Issue, Error> {
        Ok(self
            .0
            .get::<IssueShape>(&self.url(&project.path, &format!("/issues/{}", subject.number))?)
            .await?
            .into())
    }

    /// This list comes whole.
    async fn comments(&self, project: &Project, subject: Subject) -> Result<Vec<IssueComment>, Error> {
        let url = self.url(&project.path, &format!("/issues/{}/comments", subject.number))?;
        Ok(self.0.get::<Vec<Entry>>(&url).await?.into_iter().map(Into::into).collect())
    }

    /// It comes whole unless a page is asked for, and a page does not tell whether there is another.
    async fn labellings(&self, project: &Project, number: u64) -> Result<Vec<Labelling>, Error> {
        let url = self.url(&project.path, &format!("/issues/{number}/timeline"))?;
        let entries = self.0.get::<Option<Vec<Option<Entry>>>>(&url).await?.into_iter().flatten().flatten();
        // The body is `1` where a label was put on, and empty where one was taken off.
        let added = entries
            .filter(|entry| entry.r#type.as_deref() == Some("label") && entry.body.as_deref() == Some("1"));
        Ok(added.filter_map(Entry::into_labelling).collect())
    }

    async fn edits(&self, _: &Project, _: Subject) -> Result<Option<Vec<Act>>, Error> {
        Ok(None)
    }

    async fn add_comment(&self, project: &Project, subject: Subject, text: &str) -> Result<u64, Error> {
        let url = self.url(&project.path, &format!("/issues/{}/comments", subject.number))?;
        Ok(self.0.send::<Entry>(Method::POST, &url, json!({"body": text})).await?.id)
    }

    async fn edit_comment(&self, project: &Project, _: Subject, id: u64, text: &str) -> Result<(), Error> {
        let url = self.url(&project.path, &format!("/issues/comments/{id}"))?;
        self.0.send::<Value>(Method::PATCH, &url, json!({"body": text})).await.map(drop)
    }
}
