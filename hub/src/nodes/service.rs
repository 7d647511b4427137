//! Looking at nodes, and managing them.

use crate::access::Action;
use crate::access::{Resource, authorize, scope};
use crate::api::grpc::{Answer, Items, Services, to_completion};
use crate::storage::store::StoreError;
use muster_common::base::ids::Name;
use muster_common::fleet::doctor::Topic;
use muster_common::fleet::node::NodeState;
use muster_common::fleet::role::Role;
use muster_proto::v1::{self as proto, Node, NodeRequest, fleet_server};
use std::collections::BTreeMap;
use tonic::{Request, Response, Status};

impl Services {
    async fn node(&self, name: &Name) -> Result<Node, Status> {
        let wanted = name.clone();
        let node = self.fleet.apply(move |fleet, _| fleet.describe_node(&wanted)).await?;
        node.ok_or_else(|| Status::not_found(format!("no node is named {name}; `muster nodes` lists them")))
    }

    pub(crate) async fn revoke(&self, name: &Name, by: &Name) -> Result<(), Status> {
        // Nothing may stand in the way of a revocation.
        let _ = self.forget_containers(name).await;
        self.store.revoke_node(name).await?;
        self.revocations.send_replace(());
        tracing::info!(node = %name, %by, "revoked");
        let revoked = name.clone();
        self.fleet.apply(move |fleet, now| fleet.revoke(&revoked, now)).await?;
        Ok(())
    }

    async fn set_draining(&self, request: NodeRequest, draining: bool) -> Answer<Node> {
        let name: Name = request.name.try_into()?;
        let changed = name.clone();
        let is_enrolled = self.fleet.apply(move |fleet, _| {
            fleet.set_draining(&changed, draining);
            fleet.is_enrolled(&changed)
        });
        match (is_enrolled.await?, self.node(&name).await?) {
            (true, node) => Ok(Response::new(node)),
            (false, _) => Err(Status::failed_precondition(format!(
                "{name} is revoked; it must join again with a new token"
            ))),
        }
    }
}

#[tonic::async_trait]
impl fleet_server::Fleet for Services {
    type ListNodesStream = Items<Node>;

    async fn get_status(
        &self,
        request: Request<proto::GetStatusRequest>,
    ) -> Answer<proto::GetStatusResponse> {
        let (caller, _) = self.admit(request, Action::ReadFleet).await?;
        let count_nodes = self.fleet.apply(|fleet, _| {
            let mut counts = BTreeMap::new();
            fleet.node_states().for_each(|state| *counts.entry(state.to_string()).or_default() += 1);
            counts
        });
        Ok(Response::new(proto::GetStatusResponse {
            version: muster_common::VERSION.to_owned(),
            addresses: self.addresses(),
            console_url: self.console.url.clone(),
            caller_name: caller.name.to_string(),
            caller_role: caller.role.to_string(),
            nodes_by_state: count_nodes.await?,
            version_drift: self.fleet.apply(|fleet, _| fleet.version_drift()).await?,
            jobs_by_state: self.store.job_counts(&scope(&caller)).await?,
        }))
    }

    async fn list_nodes(&self, request: Request<proto::ListNodesRequest>) -> Answer<Items<Node>> {
        let (caller, _) = self.admit(request, Action::ReadFleet).await?;
        let nodes: Vec<Node> = self
            .fleet
            .apply(|fleet, _| {
                fleet.node_names().iter().filter_map(|name| fleet.describe_node(name)).collect()
            })
            .await?;
        self.streamed(caller, tokio_stream::iter(nodes.into_iter().map(Ok)))
    }

    async fn get_node(&self, request: Request<NodeRequest>) -> Answer<Node> {
        let (caller, request) = self.identify(request).await?;
        authorize(&caller, Action::ReadFleet, Resource::Node(&request.name))?;
        self.node(&request.name.try_into()?).await.map(Response::new)
    }

    async fn diagnose(&self, request: Request<NodeRequest>) -> Answer<proto::Diagnosis> {
        let (caller, request) = self.identify(request).await?;
        authorize(&caller, Action::DiagnoseNode, Resource::Node(&request.name))?;
        let is_itself = caller.role == Role::Node;
        let name: Name = request.name.try_into()?;
        let node = self.node(&name).await?;
        let mut diagnosis = self.doctors.ask(&name).await?;
        if node.state == NodeState::Quarantined.to_string() {
            diagnosis.problems.insert(0, format!("it is quarantined: {}", node.reason()));
        }
        if !is_itself && !caller.is_admin() && !node.allow_host.contains(&caller.name.to_string()) {
            diagnosis.rows.retain(|row| row.topic != Topic::Credential);
        }
        Ok(Response::new(proto::Diagnosis {
            json: serde_json::to_string(&diagnosis).map_err(StoreError::from)?,
        }))
    }

    async fn drain_node(&self, request: Request<NodeRequest>) -> Answer<Node> {
        self.audited(Action::DrainNode, request, |_, request| self.set_draining(request, true)).await
    }

    async fn move_jobs(&self, request: Request<NodeRequest>) -> Answer<proto::MoveJobsResponse> {
        self.audited(Action::MoveJobs, request, |_, request| async move {
            let node = self.set_draining(request, true).await?.into_inner();
            let name: Name = node.name.clone().try_into()?;
            let mut answer = proto::MoveJobsResponse { node: Some(node), ..Default::default() };
            for (job, why_not) in self.fleet.apply(move |fleet, _| fleet.move_jobs(&name)).await? {
                match why_not {
                    None => answer.moving.push(job.into()),
                    Some(why) => drop(answer.staying.insert(job.into(), why.to_owned())),
                }
            }
            Ok(Response::new(answer))
        })
        .await
    }

    async fn resume_node(&self, request: Request<NodeRequest>) -> Answer<Node> {
        self.audited(Action::ResumeNode, request, |_, request| self.set_draining(request, false)).await
    }

    async fn revoke_node(&self, request: Request<NodeRequest>) -> Answer<Node> {
        self.audited(Action::RevokeNode, request, |caller, request| async move {
            let (services, name): (_, Name) = (self.clone(), request.name.try_into()?);
            self.node(&name).await?;
            to_completion(async move {
                services.revoke(&name, &caller.name).await?;
                services.node(&name).await.map(Response::new)
            })
            .await
        })
        .await
    }

    async fn check_self(
        &self,
        request: Request<proto::CheckSelfRequest>,
    ) -> Answer<proto::CheckSelfResponse> {
        self.audited(Action::CheckNode, request, |caller, request| {
            let services = self.clone();
            to_completion(
                async move { services.run_self_check(&caller, &request.tools).await.map(Response::new) },
            )
        })
        .await
    }

    async fn leave(&self, request: Request<proto::LeaveRequest>) -> Answer<proto::LeaveResponse> {
        self.audited(Action::LeaveFleet, request, |caller, request| {
            let (services, name) = (self.clone(), caller.name.clone());
            to_completion(async move { services.let_leave(name, request.force).await.map(Response::new) })
        })
        .await
    }
}
