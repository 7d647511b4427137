//! A job's change for the console's pages, for the same readers as `ReadDiff`.

use crate::access::Action;
use crate::api::grpc::{Services, to_completion};
use crate::jobs::service::readable_packs;
use crate::repos::Review;
use muster_proto::v1::JobRequest;
use std::sync::Arc;
use tonic::{Request, Status};

impl Services {
    /// `None` if the job has no commit. The work goes on if the caller stops waiting, and is kept for the next.
    pub(crate) async fn review(&self, request: Request<JobRequest>) -> Result<Option<Arc<Review>>, Status> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        let services = self.clone();
        to_completion(async move {
            loop {
                let record = services.job_with_readable_result(&caller, &request.id).await?;
                let job = &record.job;
                let (Some(source), Some(base), Some(result)) =
                    (&job.spec.source, job.base(), job.latest_commit())
                else {
                    return Ok(None);
                };
                let make = async {
                    let objects = services.repositories.job_objects(source, &readable_packs(&record)).await?;
                    objects.review(base.clone(), result.clone()).await
                };
                match services.reviews.get_or_make((job.id.clone(), result.clone()), make).await {
                    // A newer checkpoint has replaced this one.
                    Err(_)
                        if services.stored_job(&job.id).await?.checkpoints.pack
                            != record.checkpoints.pack => {}
                    made => return made.map(Some),
                }
            }
        })
        .await
    }
}
