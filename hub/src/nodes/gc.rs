//! `muster gc`, on the hub and on its nodes.

use crate::access::Action;
use crate::access::audit::AuditedRequest;
use crate::access::{Resource, authorize};
use crate::api::grpc::{Answer, Items, Services, to_completion};
use crate::fleet::JobRecord;
use crate::jobs::retention::{self, check_kept};
use crate::nodes::node_requests::NodeRequests;
use crate::storage::blobs::Key;
use jiff::Timestamp;
use muster_common::base::ids::{JobId, Name, random_id};
use muster_common::base::wire;
use muster_common::fleet::role::Role;
use muster_common::job::spec::JobSpec;
use muster_proto::v1::{self as proto, Sweep, SweepRequest, hub_message::Message, upkeep_server::Upkeep};
use std::time::Duration;
use tokio::task::JoinSet;
use tonic::{Request, Response, Status};

const NODE_DEADLINE: Duration = Duration::from_secs(600);

pub(crate) type Sweepers = NodeRequests<Sweep>;

impl Services {
    async fn sweep_node(self, node: Name, request: SweepRequest) -> Sweep {
        let silent =
            || Sweep { failure: Some("it is offline, or did not answer".to_owned()), ..Sweep::default() };
        let ticket = random_id();
        let order = Message::Sweep(proto::SweepOrder {
            ticket: ticket.clone(),
            request: Some(request),
            ..Default::default()
        });
        let sweep = self.sweepers.ask(&node, ticket, order, NODE_DEADLINE).await.unwrap_or_else(silent);
        Sweep { node: Some(node.into()), ..sweep }
    }

    /// Fails if something that the job would start from has been freed.
    pub(crate) async fn check_start_is_kept(
        &self,
        spec: &JobSpec,
        earlier: Option<&JobRecord>,
    ) -> Result<(), Status> {
        if let Some(snapshot) = spec.source.as_ref().and_then(|source| source.snapshot.as_ref()) {
            check_kept(&self.store, &Key::pack(&snapshot.pack), "the --dirty snapshot").await?;
        }
        let Some(JobRecord { job, result_packs, conversation, continued, .. }) = earlier else {
            return Ok(());
        };
        let own = result_packs.last().filter(|_| job.work.commit.is_some());
        if let Some(pack) = own.or(job.inherited.as_ref().map(|inherited| &inherited.pack)) {
            check_kept(&self.store, &Key::pack(pack), &format!("the result of job {}", job.id)).await?;
        }
        if let Some(key) = conversation.clone().or(continued.clone()).filter(|_| spec.continues) {
            check_kept(&self.store, &Key(key), &format!("the conversation of job {}", job.id)).await?;
        }
        Ok(())
    }

    pub(crate) async fn check_log_is_kept(&self, job: &JobId) -> Result<(), Status> {
        let Some(at) = self.store.log_freed_at(job).await? else { return Ok(()) };
        Err(Status::failed_precondition(format!(
            "the hub freed the log of job {job} at {at:.0}, for its age (`keep_logs`)"
        )))
    }
}

#[tonic::async_trait]
impl Upkeep for Services {
    type CollectGarbageStream = Items<Sweep>;

    async fn collect_garbage(&self, request: Request<SweepRequest>) -> Answer<Items<Sweep>> {
        let (caller, request) = self.identify(request).await?;
        let entry = self
            .entry(&caller, caller.via.into(), Action::CollectGarbage.name(), request.subject(&caller.name))
            .await;
        if let Err(denial) = authorize(&caller, Action::CollectGarbage, Resource::Node(caller.name.as_str()))
        {
            return Err(self.denied(entry, denial));
        }
        self.recorded(entry, async move {
            let (mut sweeps, mut nodes) = (JoinSet::new(), vec![caller.name.clone()]);
            if caller.role != Role::Node {
                let enrolled = self.fleet.apply(|fleet, _| {
                    fleet.node_names().into_iter().filter(|name| fleet.is_enrolled(name)).collect()
                });
                nodes = enrolled.await?;
                let hub = self.clone();
                sweeps.spawn(to_completion(async move { Ok(retention::sweep(&hub, request).await) }));
            }
            for node in nodes {
                let sweep = self.clone().sweep_node(node, request);
                sweeps.spawn(async { Ok(sweep.await) });
            }
            self.streamed(
                caller,
                async_stream::stream! {
                    while let Some(sweep) = sweeps.join_next().await {
                        yield sweep.unwrap_or_else(|error| Err(Status::internal(error.to_string())));
                    }
                },
            )
        })
        .await
    }

    async fn mark_pulled(
        &self,
        request: Request<proto::MarkPulledRequest>,
    ) -> Answer<proto::MarkPulledResponse> {
        self.audited(Action::PullJob, request, |caller, request| async move {
            let job = self.job_for(&caller, Action::PullJob, &request.id).await?.job;
            let has_all = wire::strings(job.work.tips()).iter().all(|tip| request.commits.contains(tip));
            if has_all && caller.may(Action::ReleaseResult, &job) {
                self.store.mark_collected(&job.id, &job.work, Timestamp::now()).await?;
            }
            Ok(Response::new(proto::MarkPulledResponse {}))
        })
        .await
    }
}
