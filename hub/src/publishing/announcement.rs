//! What follows a push: the commit's status, and a pull request's labels and reviewers. A forge may refuse any of
//! them, and the result is published all the same.

use super::{Lineage, Publisher};
use crate::repos::Destination;
use crate::repos::forge::{RECEIPT_STATUS, ReceiptStatus};
use muster_common::Error;
use muster_common::base::ids::CommitId;
use muster_common::base::keys;
use muster_common::base::text::{one_line, shorten};
use muster_common::job::publish::{Publication, PublicationState, PullOptions};
use muster_common::job::step::Place;
use muster_common::job::{Job, JobState};

/// Whether the receipt holds, and why. The hub has countersigned it only if it agrees with the job.
fn verdict(job: &Job, receipt: Option<&str>) -> (bool, String) {
    let (id, place) = (&job.id, job.posture.map_or("nowhere", |posture| Place::of(posture).label()));
    match receipt {
        None => (false, format!("Job {id} has no receipt")),
        Some(_) if job.state != JobState::Succeeded => {
            (false, one_line(&shorten(&format!("Job {id} {}", job.ending()), 130)))
        }
        Some(digest) => (true, format!("Job {id} succeeded ({place}); receipt sha256:{}", &digest[..16])),
    }
}

impl Publisher {
    /// Of the newest job's receipt, as `muster receipt` prints it.
    pub(super) async fn receipt_digest(&self, lineage: &Lineage) -> Result<Option<String>, Error> {
        let receipt = self.store.receipt(&lineage.newest.attempt()).await?.and_then(Result::ok);
        let printed = receipt.and_then(|json| muster_common::job::receipt::printed(&json).ok());
        Ok(printed.map(|printed| keys::sha256_hex(printed.as_bytes())))
    }

    pub(super) async fn announce(
        &self,
        Destination { connection, route, .. }: &Destination,
        lineage: &Lineage,
        (commit, pull): (&CommitId, Option<u64>),
        publication: &mut Publication,
    ) -> Result<(), Error> {
        let (forge, job) = (&connection.forge, &lineage.newest.job);
        let mut notes = Vec::new();
        let mut note = |what: &str, outcome: Result<(), Error>| match outcome {
            Err(fault) if fault.is_transient() => Err(fault),
            outcome => {
                notes.extend(outcome.err().map(|refusal| format!("{what}: {refusal}")));
                Ok(())
            }
        };
        let (holds, description) = verdict(job, self.receipt_digest(lineage).await?.as_deref());
        let (branch, url) = (publication.branch.as_deref().unwrap_or_default(), &self.link_to(&job.id));
        let status = ReceiptStatus { commit, branch, holds, description: &description, url };
        note(&format!("the status {RECEIPT_STATUS} is not set"), forge.set_status(route, &status).await)?;

        // People may have taken away since what an earlier job asked for.
        let earlier = lineage.jobs().skip(1).filter_map(|job| job.publication.as_ref());
        let done = Vec::from_iter(
            earlier.filter(|own| own.state == PublicationState::Published && own.url == publication.url),
        );
        let new = |list: fn(&PullOptions) -> &Vec<String>| {
            let is_new =
                |name: &&String| !done.iter().any(|own| list(&own.request.pull_request).contains(name));
            Some(Vec::from_iter(list(&publication.request.pull_request).iter().filter(is_new).cloned()))
                .filter(|new| !new.is_empty())
        };
        if let Some((number, labels)) = pull.zip(new(|options| &options.labels)) {
            note("a label is not added", forge.add_labels(route, number, &labels).await)?;
        }
        if let Some((number, logins)) = pull.zip(new(|options| &options.reviewers)) {
            note("a review is not requested", forge.request_reviews(route, number, &logins).await)?;
        }
        publication.notes = notes;
        Ok(())
    }
}
