//! Reading events, and taking reports about containers.

use crate::access::Action;
use crate::access::ownership::Scope;
use crate::access::people::Principal;
use crate::access::tls::PeerKey;
use crate::access::{Resource, scope};
use crate::api::grpc::{Answer, Items, Services, to_completion};
use crate::storage::events::{Read, Subscription};
use muster_common::base::ids::Name;
use muster_common::base::wire;
use muster_common::fleet::role::Role;
use muster_common::json::events::{self, ContainerKind, ContainerState, Topic};
use muster_common::require;
use muster_proto::v1::events_server::Events;
use muster_proto::v1::{self as proto, ContainerStatus, EventPage, event};
use tonic::{Request, Response, Status};

const MAX_ON_A_NODE: usize = 8192;
const MAX_WORKBENCHES: usize = 64;

fn freed(after: u64, through: u64) -> Status {
    Status::out_of_range(format!(
        "the events from {} to {through} have been freed for their age (`keep_events`); read the present state \
         afresh, and go on after {through}",
        after + 1
    ))
}

/// Brings `known` up to date, and returns what has changed.
fn apply_report(
    known: &mut Vec<ContainerStatus>,
    reported: Vec<ContainerStatus>,
    is_complete: bool,
) -> Vec<ContainerStatus> {
    let removed = ContainerState::Removed.to_string();
    let gone = |container: ContainerStatus| ContainerStatus { state: removed.clone(), ..container };
    let is_unlisted = |old: &mut ContainerStatus| is_complete && !reported.iter().any(|new| new.id == old.id);
    let mut changes: Vec<_> = known.extract_if(.., is_unlisted).map(gone).collect();
    for new in reported {
        let old = known.iter().position(|old| old.name == new.name).map(|place| known.remove(place));
        if new.state == removed {
            changes.extend(old.map(gone));
            continue;
        }
        if old.as_ref() != Some(&new) {
            changes.extend(old.filter(|old| old.id != new.id).map(gone));
            changes.push(new.clone());
        }
        known.push(new);
    }
    changes
}

impl Services {
    async fn may_see(&self, reader: &Principal, status: &event::Status) -> Result<bool, Status> {
        let job = match status {
            _ if scope(reader) == Scope::All => return Ok(true),
            event::Status::Job(job) => &job.id,
            event::Status::JobRemoved(job) => &job.id,
            event::Status::Container(ContainerStatus { job: Some(job), .. }) => job,
            // A container whose job is not known yet may already show the job's image.
            event::Status::Container(container) => {
                return Ok(container.person.as_deref() == Some(reader.name.as_str()));
            }
            event::Status::Node(_) => return Ok(true),
        };
        let id = job.parse()?;
        Ok(self
            .store
            .ownership(&id)
            .await?
            .is_some_and(|whose| reader.may(Action::ReadJob, Resource::Job(&id, whose))))
    }

    /// The reader's rights are read afresh, since their first job in a repository may have added one.
    async fn visible_part(&self, key: &PeerKey, page: EventPage) -> Result<EventPage, Status> {
        let (reader, mut events) = (self.holder_of(key).await?, Vec::new());
        for event in page.events {
            if let Some(status) = &event.status
                && self.may_see(&reader, status).await?
            {
                events.push(event);
            }
        }
        Ok(EventPage { events, ..page })
    }

    /// Nobody will report a node's containers again once it is revoked.
    pub(crate) async fn forget_containers(&self, node: &Name) -> Answer<proto::ReportContainersResponse> {
        self.take_containers((node, Role::Node), Vec::new(), true).await
    }

    async fn take_containers(
        &self,
        (reporter, role): (&Name, Role),
        mut reported: Vec<ContainerStatus>,
        is_complete: bool,
    ) -> Answer<proto::ReportContainersResponse> {
        let (services, name) = (self.clone(), reporter.clone());
        let (owner, kind, most) = match role {
            Role::Node => ("node", ContainerKind::Job, MAX_ON_A_NODE),
            _ => ("person", ContainerKind::Workbench, MAX_WORKBENCHES),
        };
        require!(reported.len() <= MAX_ON_A_NODE, "a report holds at most {MAX_ON_A_NODE} containers");
        for container in &mut reported {
            events::check_container(container)?;
            container.kind = kind.to_string();
            container.node = (kind == ContainerKind::Job).then(|| name.to_string());
            container.person = (kind == ContainerKind::Workbench).then(|| name.to_string());
            container.job = container.job.take().filter(|_| kind == ContainerKind::Job);
        }
        to_completion(async move {
            let _reporting = services.container_reports.lock(&name).await;
            let mut known = services.store.containers(Some((owner, &name))).await?;
            let changes = apply_report(&mut known, reported, is_complete);
            require!(known.len() <= most, "the hub keeps track of at most {most} containers for {name}");
            if !changes.is_empty() {
                let news = changes.into_iter().map(event::Status::Container).collect();
                services.store.save_containers((owner, &name), known, news).await?;
            }
            Ok(Response::new(proto::ReportContainersResponse {}))
        })
        .await
    }
}

#[tonic::async_trait]
impl Events for Services {
    type ReadStream = Items<EventPage>;

    async fn read(&self, request: Request<proto::ReadEventsRequest>) -> Answer<Items<EventPage>> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        require!(request.after.is_none() || request.last.is_none(), "give `after` or `last`, and not both");
        let (topics, newest) = (Topic::parse_all(&request.topics)?, self.store.newest_event().await?);
        let start = request.after.unwrap_or(newest.saturating_sub(request.last.unwrap_or(newest)));
        if start > newest {
            return Err(Status::out_of_range(format!(
                "the newest event is {newest}, so {start} is from another hub or from before a restore; read the \
                 present state afresh, and go on after {newest}"
            )));
        }
        let mut subscription = Subscription::new(&self.store, start, topics);
        let first = loop {
            match subscription.read().await? {
                Read::Gap(_) if request.after.is_some() => return Err(freed(start, subscription.cursor)),
                Read::Gap(_) => {}
                Read::Page(page) => break page,
                Read::End => break EventPage { events: Vec::new(), cursor: subscription.cursor },
            }
        };
        let (services, key) = (self.clone(), caller.key.clone());
        self.streamed(
            caller,
            async_stream::try_stream! {
                yield services.visible_part(&key, first).await?;
                while request.follow || subscription.cursor < newest {
                    match subscription.read().await? {
                        Read::Page(page) => yield services.visible_part(&key, page).await?,
                        Read::Gap(count) => Err(freed(subscription.cursor - count, subscription.cursor))?,
                        Read::End => subscription.wait().await,
                    }
                }
            },
        )
    }

    async fn list_containers(
        &self,
        request: Request<proto::ListContainersRequest>,
    ) -> Answer<proto::ListContainersResponse> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        let node: Option<Name> = wire::parse_optional(request.node)?;
        let mut containers = Vec::new();
        for container in self.store.containers(node.as_ref().map(|name| ("node", name))).await? {
            if self.may_see(&caller, &event::Status::Container(container.clone())).await? {
                containers.push(container);
            }
        }
        Ok(Response::new(proto::ListContainersResponse { containers }))
    }

    async fn report_containers(
        &self,
        request: Request<proto::ReportContainersRequest>,
    ) -> Answer<proto::ReportContainersResponse> {
        let (node, report) = self.admit(request, Action::RunAttempts).await?;
        self.take_containers((&node.name, node.role), report.containers, report.complete).await
    }

    async fn report_workbench(
        &self,
        request: Request<ContainerStatus>,
    ) -> Answer<proto::ReportContainersResponse> {
        let (person, workbench) = self.admit(request, Action::ReportWorkbench).await?;
        self.take_containers((&person.name, person.role), vec![workbench], false).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each container is `NAME ID STATE`.
    fn report(known: &mut Vec<ContainerStatus>, containers: &[&str], is_complete: bool) -> Vec<String> {
        let container = |text: &&str| {
            let [name, id, state] = [0, 1, 2].map(|place| text.split(' ').nth(place).unwrap().to_owned());
            ContainerStatus { name, id, state, ..Default::default() }
        };
        let changes = apply_report(known, containers.iter().map(container).collect(), is_complete);
        changes.iter().map(|it| format!("{} {} {}", it.name, it.id, it.state)).collect()
    }

    #[test]
    fn only_changes_are_events_and_whatever_vanishes_is_removed() {
        let known = &mut Vec::new();
        let started = ["a 1 created", "a 1 running", "b 2 running"];
        assert_eq!(report(known, &started, false), started);
        assert_eq!(report(known, &["a 1 running", "c 9 removed"], false), [""; 0]);
        assert_eq!(report(known, &["a 3 running"], false), ["a 1 removed", "a 3 running"]);
        assert_eq!(report(known, &["a 3 running"], true), ["b 2 removed"]);
        assert_eq!(report(known, &["a  removed"], false), ["a 3 removed"]);
        assert!(known.is_empty());
    }
}
