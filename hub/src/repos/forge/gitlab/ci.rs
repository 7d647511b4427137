//! GitLab's pipelines.

use super::{Gitlab, MergeRequest, Pipeline};
use crate::repos::forge::ci::Outcome;
use crate::repos::forge::http::{escaped, unless};
use crate::repos::forge::{Ci, CiOf, FailedStatus, Project, ReceiptStatus, Route, Statuses};
use muster_common::Error;
use muster_common::base::ids::{BranchName, CommitId};
use muster_common::base::wire;
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

/// It has the id of its job.
#[derive(Deserialize)]
struct Status {
    id: u64,
    name: String,
    status: String,
    allow_failure: Option<bool>,
    description: Option<String>,
    target_url: Option<String>,
    pipeline_id: Option<u64>,
}

impl Gitlab {
    /// A status on a commit that has no pipeline yet makes one, which then counts as having succeeded. In a project
    /// that runs pipelines, the receipt must not stand in for them.
    pub(super) async fn awaits_own_pipeline(
        &self,
        route: &Route,
        number: u64,
        head: &CommitId,
    ) -> Result<bool, Error> {
        let is_own = |pipeline: &Pipeline| pipeline.source.as_deref() != Some("external");
        if self.latest_pipeline(route, CiOf::Pull(number), head).await?.as_ref().is_some_and(is_own) {
            return Ok(false);
        }
        let url =
            self.url(&format!("projects/{}/pipelines?order_by=id&sort=desc&per_page=100", route.target.id));
        Ok(unless(&[403, 404], self.0.get::<Vec<Pipeline>>(&url).await)?.iter().flatten().any(is_own))
    }

    async fn latest_pipeline(
        &self,
        route: &Route,
        of: CiOf<'_>,
        commit: &CommitId,
    ) -> Result<Option<Pipeline>, Error> {
        match of {
            CiOf::Pull(number) => Ok(self
                .0
                .get::<MergeRequest>(&self.merge_requests(&route.target, &format!("/{number}")))
                .await?
                .head_pipeline
                // Just after a push it is still that of the earlier commit. That of a merged result has a commit of its own.
                .filter(|pipeline| {
                    pipeline.sha == *commit
                        || ["/merge", "/train"].iter().any(|end| pipeline.r#ref.ends_with(end))
                })),
            CiOf::Branch(branch) => {
                let query =
                    format!("sha={commit}&ref={}&order_by=id&sort=desc&per_page=1", escaped(branch.as_str()));
                let url = self.url(&format!("projects/{}/pipelines?{query}", route.target.id));
                Ok(self.0.get::<Vec<Pipeline>>(&url).await?.into_iter().next())
            }
        }
    }
}

#[async_trait::async_trait]
impl Ci for Gitlab {
    async fn tip(&self, project: &Project, branch: &BranchName) -> Result<CommitId, Error> {
        let url =
            self.url(&format!("projects/{}/repository/branches/{}", project.id, escaped(branch.as_str())));
        wire::required(self.0.get::<Value>(&url).await?["commit"]["id"].as_str(), "commit")?.parse()
    }

    /// A fork's pipeline runs in the fork, unless a member starts it in the target.
    async fn statuses(&self, route: &Route, of: CiOf<'_>, commit: &CommitId) -> Result<Statuses, Error> {
        // A commit has the statuses of all its pipelines, and a pipeline of the merged result has another commit.
        let lists = match self.latest_pipeline(route, of, commit).await? {
            Some(Pipeline { id, project_id, sha, .. }) => vec![(project_id, sha, Some(id))],
            None => {
                let projects =
                    [&route.target].into_iter().chain(route.is_via_fork().then_some(&route.source));
                projects.map(|project| (project.id, commit.clone(), None)).collect()
            }
        };
        let mut statuses = Statuses::default();
        for (project, commit, pipeline) in lists {
            let filter = pipeline.map(|id| format!("&pipeline_id={id}")).unwrap_or_default();
            let url = self.url(&format!(
                "projects/{project}/repository/commits/{commit}/statuses?per_page=100{filter}"
            ));
            for status in unless(&[404], self.0.list::<Status>(&url).await)?.unwrap_or_default() {
                let outcome = match status.status.as_str() {
                    // An older GitLab does not know the filter.
                    _ if pipeline.zip(status.pipeline_id).is_some_and(|(wanted, its)| wanted != its) => {
                        continue;
                    }
                    "failed" if status.allow_failure != Some(true) => Outcome::Failed,
                    "pending" | "running" | "preparing" | "waiting_for_resource" => Outcome::Running,
                    "success" | "failed" => Outcome::Passed,
                    // It was cancelled or skipped, or waits for a person.
                    _ => continue,
                };
                let Status { id, name, description, target_url: url, .. } = status;
                statuses.add(
                    outcome,
                    FailedStatus {
                        name,
                        description,
                        url,
                        job: Some(format!("projects/{project}/jobs/{id}")),
                    },
                );
            }
        }
        Ok(statuses)
    }

    async fn log(&self, _: &Route, failed: &FailedStatus) -> Result<Option<String>, Error> {
        let Some(job) = &failed.job else { return Ok(None) };
        self.0.log(&self.url(&format!("{job}/trace"))).await
    }

    async fn set_status(&self, route: &Route, status: &ReceiptStatus<'_>) -> Result<(), Error> {
        let mut body = status.to_json("failed");
        body["ref"] = status.branch.into();
        let url = self.url(&format!("projects/{}/statuses/{}", route.source.id, status.commit));
        // GitLab answers 409 while another status of the commit is being written.
        self.0.send::<Value>(Method::POST, &url, body).await.map(drop).map_err(|fault| {
            match crate::repos::forge::http_status(&fault) {
                Some(409) => fault.with_kind(muster_common::Kind::Upstream),
                _ => fault,
            }
        })
    }
}
