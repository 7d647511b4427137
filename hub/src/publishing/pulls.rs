//! What the hub knows of each pull request that it has published to.

use super::{Lineage, Publisher};
use crate::fleet::rows::needs;
use crate::repos::Destination;
use crate::repos::forge::{Pull, PullState};
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Row, Statement, sql};
use muster_common::Error;
use muster_common::base::ids::JobId;
use muster_common::job::need::Need;
use muster_common::job::publish::Publication;
use muster_proto::v1::PullRequestStatus;
use muster_proto::v1::event::Status;

pub(crate) struct PullRow {
    /// The job whose id names its branch.
    pub branch_of: JobId,
    /// The latest that was published to it.
    pub job: JobId,
    /// It is empty for one of an earlier release, until the first look.
    pub url: String,
    pub state: PullState,
}

impl PullRow {
    pub(crate) fn read(row: &Row) -> StoreResult<Self> {
        Ok(Self {
            branch_of: row.parsed("branch_of")?,
            job: row.parsed("job")?,
            url: row.get("url")?,
            state: row.parsed("state")?,
        })
    }

    pub(crate) fn look_at_once(url: &str) -> Statement {
        sql("UPDATE pull_requests SET due_at = 0 WHERE LOWER(url) = LOWER($1)").text(url)
    }
}

fn event(job: &JobId, pull: &Pull) -> Status {
    Status::PullRequest(PullRequestStatus {
        job: job.to_string(),
        url: pull.url.clone(),
        state: pull.state.to_string(),
    })
}

impl Publisher {
    pub(crate) async fn pull_at(&self, url: &str) -> StoreResult<Option<PullRow>> {
        self.db
            .one(sql("SELECT * FROM pull_requests WHERE LOWER(url) = LOWER($1)").text(url), PullRow::read)
            .await
    }

    /// As the forge has it now. `None` if the branch has lost it.
    pub(crate) async fn fetch_pull(
        &self,
        row: &PullRow,
        destination: &Destination,
    ) -> Result<Option<Pull>, Error> {
        let Some(number) = self.published_branch(&row.branch_of).await?.and_then(|branch| branch.pull) else {
            return Ok(None);
        };
        destination.connection.forge.pull(&destination.route, number).await.map(Some)
    }

    pub(super) async fn note_published(
        &self,
        branch_of: &JobId,
        job: &JobId,
        pull: &Pull,
    ) -> StoreResult<()> {
        let is_new = self.pull_at(&pull.url).await?.is_none();
        let upsert = sql("INSERT INTO pull_requests (branch_of, job, url, state, due_at, record) VALUES ($1, $2, $3, 'open', $4, '{}')
             ON CONFLICT (branch_of) DO UPDATE SET job = excluded.job, url = excluded.url, due_at = excluded.due_at");
        let due = crate::clock::now().checked_add(self.settings.poll_every).unwrap_or(jiff::Timestamp::MAX);
        let upsert = upsert.text(branch_of).text(job).text(&pull.url).integer(due.as_millisecond());
        self.events.write(vec![upsert], Vec::from_iter(is_new.then(|| event(job, pull)))).await
    }

    /// Tells each of its jobs, and then everybody, what has become of it.
    pub(crate) async fn note_state(&self, row: &PullRow, lineage: &Lineage, pull: &Pull) -> StoreResult<()> {
        if (row.state, &row.url) == (pull.state, &pull.url) {
            return Ok(());
        }
        for job in lineage.jobs().filter(|job| job.publication.as_ref().is_some_and(|own| own.url.is_some()))
        {
            let is_its = |publication: &Publication| publication.branch == Some(row.branch_of.branch());
            self.amend(&job.id, |own| {
                own.pull_request = if is_its(own) { Some(pull.state) } else { own.pull_request }
            })
            .await?;
        }
        let update =
            sql("UPDATE pull_requests SET state = $2, url = $3 WHERE branch_of = $1").text(&row.branch_of);
        let is_news = row.state != pull.state && !row.url.is_empty();
        let settled = lineage.jobs().filter(|_| pull.state != PullState::Open);
        let settled = settled.flat_map(|job| {
            // A merge decides among the task's variants. Closing one leaves the others.
            let others = (pull.state == PullState::Merged)
                .then(|| needs::clear_task(&job.id, &[Need::Secret, Need::PullRequest]));
            others.into_iter().chain(job.secret_found().is_none().then(|| needs::clear_one(&job.id)))
        });
        self.events
            .write(
                settled.chain([update.text(pull.state).text(&pull.url)]).collect(),
                Vec::from_iter(is_news.then(|| event(&row.job, pull))),
            )
            .await
    }

    pub(crate) async fn amend(&self, job: &JobId, change: impl FnOnce(&mut Publication)) -> StoreResult<()> {
        if let Some(mut row) = self.publication(job).await? {
            change(&mut row.publication);
            self.save_publication(&row).await?;
            self.watchers.wake(job);
        }
        Ok(())
    }
}
