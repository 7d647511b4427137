//! GitHub's statuses, check runs and Actions.

use super::Github;
use crate::repos::forge::ci::Outcome;
use crate::repos::forge::http::{escaped, unless};
use crate::repos::forge::shapes::CombinedStatus;
use crate::repos::forge::{Ci, CiOf, FailedStatus, Project, RECEIPT_STATUS, ReceiptStatus, Route, Statuses};
use muster_common::Error;
use muster_common::base::ids::{BranchName, CommitId};
use muster_common::base::wire;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

/// A page of check runs, of workflow runs, or of the jobs of one.
#[derive(Deserialize)]
struct Runs {
    #[serde(alias = "workflow_runs", alias = "jobs")]
    check_runs: Vec<Run>,
}

#[derive(Deserialize)]
struct Run {
    id: u64,
    name: Option<String>,
    conclusion: Option<String>,
    html_url: Option<String>,
    #[serde(default)]
    output: Output,
}

#[derive(Default, Deserialize)]
struct Output {
    title: Option<String>,
    summary: Option<String>,
}

impl Run {
    fn outcome(&self) -> Outcome {
        match self.conclusion.as_deref() {
            None => Outcome::Running,
            Some("failure" | "timed_out" | "startup_failure") => Outcome::Failed,
            Some(_) => Outcome::Passed,
        }
    }
}

impl Github {
    /// `None` if the token may not read them.
    async fn runs(&self, route: &Route, list: &str) -> Result<Option<Vec<Run>>, Error> {
        let url = self.url(&route.target.path, list)?;
        unless(&[403], self.api.pages(&url, |page: Runs| page.check_runs, |_| false).await)
    }

    /// A fine-grained token cannot read check runs, but it can read those of Actions. The newest of each workflow counts.
    async fn workflow_runs(&self, route: &Route, commit: &CommitId) -> Result<Vec<Run>, Error> {
        let mut runs = self
            .runs(route, &format!("/actions/runs?head_sha={commit}&per_page=100"))
            .await?
            .ok_or_else(|| {
                Error::refused("the hub's token cannot read the results of CI")
                    .hint("give it the right to read Actions")
            })?;
        let mut seen = std::collections::HashSet::new();
        runs.retain(|run| seen.insert(run.name.clone()));
        Ok(runs)
    }
}

#[async_trait::async_trait]
impl Ci for Github {
    async fn tip(&self, project: &Project, branch: &BranchName) -> Result<CommitId, Error> {
        let found: Value = self
            .api
            .get(&self.url(&project.path, &format!("/branches/{}", escaped(branch.as_str())))?)
            .await?;
        wire::required(found["commit"]["sha"].as_str(), "commit")?.parse()
    }

    async fn statuses(&self, route: &Route, _: CiOf<'_>, commit: &CommitId) -> Result<Statuses, Error> {
        let url = self.url(&route.target.path, &format!("/commits/{commit}/status?per_page=100"))?;
        let mut statuses =
            Statuses::of_commit(self.api.pages(&url, CombinedStatus::statuses, |_| false).await?);
        // A check run of Actions has the id of its job.
        let (kind, runs) =
            match self.runs(route, &format!("/commits/{commit}/check-runs?per_page=100")).await? {
                Some(runs) => ("jobs", runs),
                None => ("runs", self.workflow_runs(route, commit).await?),
            };
        for run in runs {
            let (outcome, Run { id, name, html_url: url, output, .. }) = (run.outcome(), run);
            let description = Some(Vec::from_iter(output.title.into_iter().chain(output.summary)).join("\n"));
            let job = url.iter().any(|url| url.contains("/actions/runs/")).then(|| format!("{kind}/{id}"));
            statuses.add(outcome, FailedStatus { name: name.unwrap_or_default(), description, url, job });
        }
        Ok(statuses)
    }

    async fn log(&self, route: &Route, failed: &FailedStatus) -> Result<Option<String>, Error> {
        let job = match &failed.job {
            Some(run) if run.starts_with("runs/") => {
                let jobs =
                    self.runs(route, &format!("/actions/{run}/jobs?per_page=100")).await?.unwrap_or_default();
                jobs.iter()
                    .find(|job| matches!(job.outcome(), Outcome::Failed))
                    .map(|job| format!("jobs/{}", job.id))
            }
            job => job.clone(),
        };
        let Some(job) = job else { return Ok(None) };
        self.api.log(&self.url(&route.target.path, &format!("/actions/{job}/logs"))?).await
    }

    /// Only an App makes check runs, and a branch rule can demand that this very App has made it.
    async fn set_status(&self, route: &Route, status: &ReceiptStatus<'_>) -> Result<(), Error> {
        let (path, body) = match self.is_app {
            false => (format!("/statuses/{}", status.commit), status.to_json("failure")),
            true => {
                let run = json!({
                    "name": RECEIPT_STATUS,
                    "head_sha": status.commit,
                    "status": "completed",
                    "conclusion": if status.holds { "success" } else { "failure" },
                    "details_url": status.url,
                    "output": {"title": status.description, "summary": status.description},
                });
                ("/check-runs".to_owned(), run)
            }
        };
        self.write::<Value>(Method::POST, &self.url(&route.target.path, &path)?, body).await.map(drop)
    }
}
