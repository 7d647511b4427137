//! Gitea's statuses and Actions.

use super::Gitea;
use crate::repos::forge::http::{escaped, unless};
use crate::repos::forge::shapes::CombinedStatus;
use crate::repos::forge::{Ci, CiOf, FailedStatus, Project, ReceiptStatus, Route, Statuses};
use muster_common::Error;
use muster_common::base::ids::{BranchName, CommitId};
use muster_common::base::wire;
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

#[derive(Deserialize)]
struct Jobs {
    jobs: Vec<Job>,
}

#[derive(Deserialize)]
struct Job {
    id: u64,
    html_url: String,
}

#[async_trait::async_trait]
impl Ci for Gitea {
    async fn tip(&self, project: &Project, branch: &BranchName) -> Result<CommitId, Error> {
        let found: Value =
            self.0.get(&self.url(&project.path, &format!("/branches/{}", escaped(branch.as_str())))?).await?;
        wire::required(found["commit"]["id"].as_str(), "commit")?.parse()
    }

    async fn statuses(&self, route: &Route, _: CiOf<'_>, commit: &CommitId) -> Result<Statuses, Error> {
        let url = self.url(&route.target.path, &format!("/commits/{commit}/status?limit=50"))?;
        Ok(Statuses::of_commit(self.0.pages(&url, CombinedStatus::statuses, |_| false).await?))
    }

    /// A status links to a job's page, whose numbers are not the API's.
    async fn log(&self, route: &Route, failed: &FailedStatus) -> Result<Option<String>, Error> {
        let Some(page) = failed.url.as_ref().filter(|url| url.contains("/actions/runs/")) else {
            return Ok(None);
        };
        let list = self.url(&route.target.path, "/actions/jobs?status=failure&limit=50")?;
        let is_it = |job: &Job| job.html_url.ends_with(page);
        let jobs = unless(&[403, 404], self.0.pages(&list, |page: Jobs| page.jobs, is_it).await)?;
        let Some(job) = jobs.into_iter().flatten().find(is_it) else { return Ok(None) };
        self.0.log(&self.url(&route.target.path, &format!("/actions/jobs/{}/logs", job.id))?).await
    }

    async fn set_status(&self, route: &Route, status: &ReceiptStatus<'_>) -> Result<(), Error> {
        let url = self.url(&route.target.path, &format!("/statuses/{}", status.commit))?;
        self.0.send::<Value>(Method::POST, &url, status.to_json("failure")).await.map(drop)
    }
}
