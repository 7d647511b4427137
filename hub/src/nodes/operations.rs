//! Looking at nodes, and managing them.

use super::{Events, Requests};
use crate::access::audit::AuditTarget;
use crate::access::people::{People, Principal};
use crate::access::{Access, Action, Actor, Resource, authorize};
use crate::background::to_completion;
use crate::fleet::node_requests::silent;
use crate::fleet::{Dispatcher, JobStore};
use crate::jobs::Logs;
use crate::repos::Repositories;
use muster_common::Error;
use muster_common::base::ids::Name;
use muster_common::fleet::doctor::{Diagnosis, Topic};
use muster_common::fleet::node::NodeState;
use muster_common::fleet::role::Role;
use muster_proto::v1::{self as proto, Node};
use std::collections::BTreeMap;
use std::sync::Arc;

const DIAGNOSIS_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(120);

pub(crate) struct Nodes {
    pub(super) access: Arc<Access>,
    pub(super) fleet: Dispatcher,
    pub(super) store: JobStore,
    pub(super) logs: Arc<Logs>,
    pub(super) repositories: Arc<Repositories>,
    people: People,
    events: Arc<Events>,
    requests: Arc<Requests>,
}

impl Nodes {
    #[expect(clippy::too_many_arguments, reason = "each is a handle of another type")]
    pub(crate) fn new(
        access: Arc<Access>,
        people: People,
        fleet: Dispatcher,
        store: JobStore,
        logs: Arc<Logs>,
        repositories: Arc<Repositories>,
        events: Arc<Events>,
        requests: Arc<Requests>,
    ) -> Self {
        Self { access, fleet, store, logs, repositories, people, events, requests }
    }

    pub(crate) async fn drain(&self, caller: &Actor, name: &str) -> Result<Node, Error> {
        caller
            .audited(
                Action::DrainNode,
                AuditTarget::valid::<Name>(name),
                self.set_draining(caller, name, true),
            )
            .await
    }

    pub(crate) async fn resume(&self, caller: &Actor, name: &str) -> Result<Node, Error> {
        caller
            .audited(
                Action::ResumeNode,
                AuditTarget::valid::<Name>(name),
                self.set_draining(caller, name, false),
            )
            .await
    }

    /// Drains the node, and has the jobs that can move go on elsewhere.
    pub(crate) async fn move_jobs(
        &self,
        caller: &Actor,
        name: &str,
    ) -> Result<proto::MoveJobsResponse, Error> {
        caller
            .audited(Action::MoveJobs, AuditTarget::valid::<Name>(name), async {
                let mut answer = proto::MoveJobsResponse {
                    node: Some(self.set_draining(caller, name, true).await?),
                    ..Default::default()
                };
                let name: Name = name.parse()?;
                for (job, why_not) in self.fleet.apply(move |fleet, _| fleet.move_jobs(&name)).await? {
                    match why_not {
                        None => answer.moving.push(job.into()),
                        Some(why) => drop(answer.staying.insert(job.into(), why.to_owned())),
                    }
                }
                Ok(answer)
            })
            .await
    }

    pub(crate) async fn revoke(self: &Arc<Self>, caller: &Actor, name: &str) -> Result<Node, Error> {
        caller
            .audited(Action::RevokeNode, AuditTarget::valid::<Name>(name), async {
                let (nodes, name, by): (_, Name, _) = (self.clone(), name.parse()?, caller.name.clone());
                self.node_to_manage(caller, Action::RevokeNode, &name).await?;
                let caller = caller.clone();
                to_completion(async move {
                    nodes.cut_off(&name, &by).await?;
                    nodes.node(&caller, &name).await
                })
                .await
            })
            .await
    }

    /// The names of the secrets that nodes keep for their people.
    pub(crate) async fn secrets(&self, caller: &Actor) -> Result<Vec<proto::Secret>, Error> {
        authorize(caller, Action::ReadFleet, Resource::Hub)?;
        let reader = Principal::clone(caller);
        let kept = self.fleet.apply(move |fleet, _| {
            let mut kept = fleet.node_secrets();
            kept.retain(|(node, _)| reader.sees_team(fleet.team_of_node(node)));
            kept
        });
        let (mut kept, people) = (kept.await?, self.people.people().await?);
        let is_hidden = |owner: &Principal| {
            let teams = owner.team_names();
            !teams.is_empty() && !teams.iter().any(|team| caller.sees_team(Some(team)))
        };
        kept.retain(|(_, secret)| !people.iter().any(|owner| owner.name == secret.owner && is_hidden(owner)));
        let listed = kept.into_iter().map(|(node, secret)| proto::Secret {
            name: secret.name.into(),
            users: vec![secret.owner.into()],
            node: Some(node.into()),
            ..Default::default()
        });
        Ok(listed.collect())
    }

    pub(crate) async fn figures(&self, caller: &Actor) -> Result<crate::fleet::Figures, Error> {
        authorize(caller, Action::ReadFleet, Resource::Hub)?;
        let reader = Principal::clone(caller);
        Ok(self.fleet.apply(move |fleet, now| fleet.figures(&reader, now)).await?)
    }

    /// Returns once the scheduler has answered.
    pub(crate) async fn ping(&self) -> Result<(), Error> {
        Ok(self.fleet.apply(|_, _| ()).await?)
    }

    async fn node_to_manage(&self, caller: &Actor, action: Action, name: &Name) -> Result<(), Error> {
        let team = self.node(caller, name).await?.team.map(Name::try_from).transpose()?;
        authorize(caller, action, Resource::Team(team.as_ref()))
    }

    /// Another team's node is as if it did not exist.
    async fn node(&self, caller: &Principal, name: &Name) -> Result<Node, Error> {
        let (wanted, reader) = (name.clone(), caller.clone());
        let node = self.fleet.apply(move |fleet, _| {
            let is_itself = reader.role == Role::Node && reader.name == wanted;
            fleet
                .describe_node(&wanted)
                .filter(|_| is_itself || reader.sees_team(fleet.team_of_node(&wanted)))
        });
        let node = node.await?;
        node.ok_or_else(|| {
            Error::not_found(format!("no node is named {name}")).hint("`muster nodes` lists them")
        })
    }

    pub(super) async fn cut_off(&self, name: &Name, by: &Name) -> Result<(), Error> {
        // Nothing may stand in the way of a revocation.
        let _ = self.events.forget_containers(name).await;
        self.people.revoke_node(name).await?;
        self.people.announce_revocation();
        tracing::info!(node = %name, %by, "revoked");
        let revoked = name.clone();
        self.fleet.apply(move |fleet, now| fleet.revoke(&revoked, now)).await?;
        Ok(())
    }

    async fn set_draining(&self, caller: &Actor, name: &str, draining: bool) -> Result<Node, Error> {
        let name: Name = name.parse()?;
        self.node_to_manage(caller, Action::DrainNode, &name).await?;
        let changed = name.clone();
        let is_enrolled = self.fleet.apply(move |fleet, _| {
            fleet.set_draining(&changed, draining);
            fleet.is_enrolled(&changed)
        });
        match (is_enrolled.await?, self.node(caller, &name).await?) {
            (true, node) => Ok(node),
            (false, _) => {
                Err(Error::refused(format!("{name} is revoked")).hint("it must join again with a new token"))
            }
        }
    }

    /// Where the hub can be reached is left for the caller to fill in.
    pub(crate) async fn status(&self, caller: &Actor) -> Result<proto::GetStatusResponse, Error> {
        authorize(caller, Action::ReadFleet, Resource::Hub)?;
        let reader = Principal::clone(caller);
        let count_nodes = self.fleet.apply(move |fleet, _| {
            let mut counts = BTreeMap::new();
            fleet.node_states(&reader).for_each(|state| *counts.entry(state.to_string()).or_default() += 1);
            (counts, fleet.version_drift(&reader))
        });
        let (nodes_by_state, version_drift) = count_nodes.await?;
        Ok(proto::GetStatusResponse {
            version: muster_common::VERSION.to_owned(),
            addresses: Vec::new(),
            console_url: String::new(),
            caller_name: caller.name.to_string(),
            caller_role: caller.role.to_string(),
            nodes_by_state,
            version_drift,
            agents: self.fleet.apply(|fleet, _| fleet.describe_agents()).await?,
            jobs_by_state: self.store.visible_to(caller)?.job_counts().await?,
        })
    }

    pub(crate) async fn list(&self, caller: &Actor) -> Result<Vec<Node>, Error> {
        authorize(caller, Action::ReadFleet, Resource::Hub)?;
        let reader = Principal::clone(caller);
        let all = self.fleet.apply(move |fleet, _| {
            fleet.nodes_for(&reader).iter().filter_map(|name| fleet.describe_node(name)).collect()
        });
        Ok(all.await?)
    }

    pub(crate) async fn get(&self, caller: &Actor, name: &str) -> Result<Node, Error> {
        authorize(caller, Action::ReadFleet, Resource::Node(name))?;
        self.node(caller, &name.parse()?).await
    }

    pub(crate) async fn diagnose(&self, caller: &Actor, name: &str) -> Result<Diagnosis, Error> {
        authorize(caller, Action::DiagnoseNode, Resource::Node(name))?;
        let is_itself = caller.role == Role::Node;
        let name: Name = name.parse()?;
        let node = self.node(caller, &name).await?;
        let question = proto::hub_message::Message::DiagnosisRequest(proto::DiagnosisRequest {});
        let answer = self.requests.diagnoses.ask_together(&name, question, DIAGNOSIS_TIMEOUT).await;
        let mut diagnosis: Diagnosis = serde_json::from_str(&answer.ok_or_else(|| silent(&name))?)
            .map_err(|error| Error::internal(format!("its answer is unreadable: {error}")))?;
        if node.state == NodeState::Quarantined.to_string() {
            diagnosis.problems.insert(0, format!("it is quarantined: {}", node.reason()));
        }
        if !is_itself && !caller.is_admin() && !node.allow_host.contains(&caller.name.to_string()) {
            diagnosis.rows.retain(|row| row.topic != Topic::Credential);
        }
        Ok(diagnosis)
    }
}
