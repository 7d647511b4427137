//! `muster gc`, on the hub and on its nodes.

use super::Retention;
use crate::access::audit::AuditTarget;
use crate::access::{Action, Actor, Items};
use crate::background::to_completion;
use muster_common::Error;
use muster_common::base::ids::{Name, random_id};
use muster_common::base::wire;
use muster_common::fleet::role::Role;
use muster_common::job::need::Need;
use muster_proto::v1::hub_message::Message;
use muster_proto::v1::{self as proto, Sweep, SweepRequest};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;

const NODE_DEADLINE: Duration = Duration::from_secs(600);

impl Retention {
    async fn sweep_node(self: Arc<Self>, node: Name, request: SweepRequest) -> Sweep {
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

    pub(crate) async fn collect_garbage(
        self: &Arc<Self>,
        caller: &Actor,
        request: SweepRequest,
    ) -> Result<Items<Sweep>, Error> {
        let target = AuditTarget::default()
            .with("dry_run", request.dry_run.then_some(true))
            .with("older_than_ms", request.older_than_ms);
        caller
            .audited(Action::CollectGarbage, target, async move {
                let (mut sweeps, mut nodes) = (JoinSet::new(), vec![caller.name.clone()]);
                if caller.role != Role::Node {
                    let enrolled = self.fleet.apply(|fleet, _| {
                        fleet.node_names().into_iter().filter(|name| fleet.is_enrolled(name)).collect()
                    });
                    nodes = enrolled.await?;
                    let retention = self.clone();
                    sweeps.spawn(to_completion(
                        async move { Ok(super::sweep::sweep(&retention, request).await) },
                    ));
                }
                for node in nodes {
                    let sweep = self.clone().sweep_node(node, request);
                    sweeps.spawn(async { Ok(sweep.await) });
                }
                caller.stream(async_stream::stream! {
                    while let Some(sweep) = sweeps.join_next().await {
                        yield sweep.unwrap_or_else(|error| Err(Error::internal(error.to_string())));
                    }
                })
            })
            .await
    }

    /// Notes that a result is safe elsewhere, so that it may be freed.
    pub(crate) async fn mark_pulled(
        &self,
        caller: &Actor,
        id: &str,
        commits: &[String],
    ) -> Result<(), Error> {
        caller
            .audited(Action::PullJob, self.store.audit_target(caller, id).await, async {
                let job = self.store.job_for(caller, Action::PullJob, id).await?.job;
                let has_all = wire::strings(job.work.tips()).iter().all(|tip| commits.contains(tip));
                if has_all && caller.may(Action::ReleaseResult, &job) {
                    self.store.mark_collected(&job.id, &job.work, crate::clock::now()).await?;
                }
                // Whoever has pulled it has it before them, but that neither approves nor merges it.
                if has_all && caller.may(Action::DismissJob, &job) {
                    self.store
                        .clear_task(&job.id, &[Need::Approval, Need::Secret, Need::PullRequest])
                        .await?;
                }
                Ok(())
            })
            .await
    }
}
