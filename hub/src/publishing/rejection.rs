//! Turning a result down.

use super::{Lineage, Publisher};
use crate::access::Actor;
use crate::fleet::JobRecord;
use crate::repos::forge::PullState;
use muster_common::job::publish::PublicationState;
use muster_common::{Result, refuse_unless};

impl Publisher {
    /// The caller's right has been checked. Returns the URL of the pull request, if this has closed one.
    pub(crate) async fn reject(&self, caller: &Actor, record: JobRecord) -> Result<Option<String>> {
        let lineage = Lineage::of(&self.store, record).await?;
        let job = &lineage.newest.job;
        let Some(source) = &job.spec.source else { return Ok(None) };
        // No push is then under way, and none follows.
        let _one_at_a_time = self.deliveries.lock(&lineage.oldest().job.id).await;
        let row = self.publication(&job.id).await?;
        let state = row.as_ref().map(|row| row.publication.state);
        refuse_unless!(
            state != Some(PublicationState::Pending),
            "job {0} is being published; `muster wait {0}` waits for that",
            job.id
        );
        if let Some(mut row) =
            row.filter(|_| !matches!(state, Some(PublicationState::Published | PublicationState::Skipped)))
        {
            let publication = &mut row.publication;
            (publication.state, publication.retry_at) = (PublicationState::Skipped, None);
            publication.is_rejected = true;
            publication.reason = Some(format!("{} has rejected it", caller.name));
            self.save_publication(&row).await?;
            self.watchers.wake(&job.id);
        }
        let url = lineage.jobs().find_map(|job| job.publication.as_ref()?.url.as_ref());
        let Some(url) = url else { return Ok(None) };
        let Some(row) = self.pull_at(url).await?.filter(|row| row.state == PullState::Open) else {
            return Ok(None);
        };
        let repository = self.repositories.usable_repository(caller, source.repository.as_str()).await?;
        let destination = self.repositories.destination(&repository).await?;
        let Some(mut pull) = self.fetch_pull(&row, &destination).await? else { return Ok(None) };
        refuse_unless!(pull.state != PullState::Merged, "{url} has been merged; revert it on the forge");
        destination.connection.forge.close_pull(&destination.route, pull.number).await?;
        pull.state = PullState::Closed;
        self.note_state(&row, &lineage, &pull).await?;
        Ok(Some(pull.url))
    }
}
