//! Reading events, and taking reports about containers.

use crate::access::ownership::Scope;
use crate::access::people::Principal;
use crate::access::{Action, Actor, Items, Resource, authorize, scope};
use crate::background::to_completion;
use crate::fleet::JobStore;
use crate::storage::Db;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Value, sql};
use crate::storage::events::{EventLog, Read, Subscription};
use muster_common::base::ids::Name;
use muster_common::base::keyed_lock::KeyedLock;
use muster_common::base::wire;
use muster_common::fleet::role::Role;
use muster_common::json::events::{self, ContainerKind, ContainerState, Topic};
use muster_common::{Error, require};
use muster_proto::v1::{self as proto, ContainerStatus, EventPage, event};
use prost::Message;
use std::sync::Arc;

const MAX_ON_A_NODE: usize = 8192;
const MAX_WORKBENCHES: usize = 64;

fn freed(after: u64, through: u64) -> Error {
    Error::out_of_range(format!(
        "the events from {} to {through} have been freed for their age (`keep_events`)",
        after + 1
    ))
    .hint(format!(
        "read the present state \
         afresh, and go on after {through}"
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

pub(crate) struct Events {
    db: Db,
    log: EventLog,
    store: JobStore,
    /// Each node or person reports in turn.
    reporting: KeyedLock<Name>,
}

impl Events {
    pub(crate) fn new(db: Db, log: EventLog, store: JobStore) -> Self {
        Self { db, log, store, reporting: KeyedLock::default() }
    }

    /// It changes whenever there is a new event, and tells nothing of which.
    pub(crate) fn watch(&self) -> tokio::sync::watch::Receiver<()> {
        self.log.watch()
    }

    pub(crate) async fn newest(&self) -> Result<u64, Error> {
        Ok(self.log.newest().await?)
    }

    /// `kind` is `node` or `person`. With no owner, those of everybody who is not revoked.
    async fn containers(&self, owner: Option<(&str, &Name)>) -> StoreResult<Vec<ContainerStatus>> {
        let all = sql("SELECT list FROM containers JOIN principals USING (kind, name) WHERE NOT revoked");
        let query = match owner {
            Some((kind, name)) => all.then("AND kind = $1 AND name = $2").text(kind).text(name),
            None => all.then("ORDER BY kind, name"),
        };
        let lists = self
            .db
            .all(query, |row| {
                crate::storage::events::decode::<proto::ListContainersResponse>(&row.get::<Vec<u8>>(0)?)
            })
            .await?;
        Ok(lists.into_iter().flat_map(|list| list.containers).collect())
    }

    async fn save_containers(
        &self,
        (kind, name): (&str, &Name),
        containers: Vec<ContainerStatus>,
        news: Vec<event::Status>,
    ) -> StoreResult<()> {
        let upsert = sql("INSERT INTO containers (kind, name, list) VALUES ($1, $2, $3)
             ON CONFLICT (kind, name) DO UPDATE SET list = excluded.list");
        let list = proto::ListContainersResponse { containers }.encode_to_vec();
        let upsert = upsert.text(kind).text(name).value(Value::Bytes(Some(list)));
        self.log.write(vec![upsert], news).await
    }

    /// For a team's webhook, which hears of nothing that teams share.
    pub(crate) async fn is_of_team(&self, status: &event::Status, team: &Name) -> StoreResult<bool> {
        let is_named = |name: Option<&String>| Ok(name.is_some_and(|name| name == team.as_str()));
        let job = match status {
            event::Status::Job(job) => &job.id,
            event::Status::JobRemoved(job) => &job.id,
            event::Status::PullRequest(pull) => &pull.job,
            event::Status::Publication(publication) => &publication.job,
            event::Status::Container(ContainerStatus { job: Some(job), .. }) => job,
            event::Status::Trigger(one) | event::Status::Campaign(one) => return is_named(one.team.as_ref()),
            event::Status::Node(node) => return is_named(node.team.as_ref()),
            event::Status::Team(changed) => return is_named(Some(&changed.name)),
            event::Status::Container(_) => return Ok(false),
        };
        let Ok(id) = job.parse() else { return Ok(false) };
        Ok(self.store.ownership(&id).await?.is_some_and(|whose| whose.team.as_ref() == Some(team)))
    }

    pub(crate) async fn may_see(&self, reader: &Principal, status: &event::Status) -> Result<bool, Error> {
        let job = match status {
            _ if scope(reader) == Scope::All => return Ok(true),
            event::Status::Job(job) => &job.id,
            event::Status::JobRemoved(job) => &job.id,
            event::Status::PullRequest(pull) => &pull.job,
            event::Status::Publication(publication) => &publication.job,
            event::Status::Trigger(one) | event::Status::Campaign(one) => {
                let repository = wire::parse_optional(one.repository.clone())?;
                let whose = crate::access::ownership::Ownership {
                    owner: one.owner.parse()?,
                    repository,
                    since: one.created_at,
                    team: wire::parse_optional(one.team.clone())?,
                };
                return Ok(
                    reader.may(Action::ReadAutomation, Resource::Automation(&one.name.parse()?, whose))
                );
            }
            event::Status::Container(ContainerStatus { job: Some(job), .. }) => job,
            // A container whose job is not known yet may already show the job's image.
            event::Status::Container(container) => {
                return Ok(container.person.as_deref() == Some(reader.name.as_str()));
            }
            event::Status::Node(node) => {
                return Ok(reader.sees_team(wire::parse_optional(node.team.clone())?.as_ref()));
            }
            event::Status::Team(team) => return Ok(reader.sees_team(Some(&team.name.parse()?))),
        };
        let id = job.parse()?;
        Ok(self
            .store
            .ownership(&id)
            .await?
            .is_some_and(|whose| reader.may(Action::ReadJob, Resource::Job(&id, whose))))
    }

    /// The reader's rights are read afresh, since their first job in a repository may have added one.
    async fn visible_part(&self, reader: &Actor, page: EventPage) -> Result<EventPage, Error> {
        let (reader, mut events) = (reader.refreshed().await?, Vec::new());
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
    pub(crate) async fn forget_containers(self: &Arc<Self>, node: &Name) -> Result<(), Error> {
        self.take_containers((node, Role::Node), Vec::new(), true).await
    }

    async fn take_containers(
        self: &Arc<Self>,
        (reporter, role): (&Name, Role),
        mut reported: Vec<ContainerStatus>,
        is_complete: bool,
    ) -> Result<(), Error> {
        let (this, name) = (self.clone(), reporter.clone());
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
            let _reporting = this.reporting.lock(&name).await;
            let mut known = this.containers(Some((owner, &name))).await?;
            let changes = apply_report(&mut known, reported, is_complete);
            require!(known.len() <= most, "the hub keeps track of at most {most} containers for {name}");
            if !changes.is_empty() {
                let news = changes.into_iter().map(event::Status::Container).collect();
                this.save_containers((owner, &name), known, news).await?;
            }
            Ok(())
        })
        .await
    }

    pub(crate) async fn read(
        self: &Arc<Self>,
        caller: &Actor,
        request: proto::ReadEventsRequest,
    ) -> Result<Items<EventPage>, Error> {
        authorize(caller, Action::ReadJob, Resource::Hub)?;
        require!(request.after.is_none() || request.last.is_none(), "give `after` or `last`, and not both");
        let (topics, newest) = (Topic::parse_all(&request.topics)?, self.log.newest().await?);
        let start = request.after.unwrap_or(newest.saturating_sub(request.last.unwrap_or(newest)));
        if start > newest {
            return Err(Error::out_of_range(format!(
                "the newest event is {newest}, so {start} is from another hub or from before a restore"
            ))
            .hint(format!(
                "read the \
                 present state afresh, and go on after {newest}"
            )));
        }
        let mut subscription = Subscription::new(&self.log, start, topics);
        let first = loop {
            match subscription.read().await? {
                Read::Gap(_) if request.after.is_some() => return Err(freed(start, subscription.cursor)),
                Read::Gap(_) => {}
                Read::Page(page) => break page,
                Read::End => break EventPage { events: Vec::new(), cursor: subscription.cursor },
            }
        };
        let (this, reader) = (self.clone(), caller.clone());
        caller.stream(async_stream::try_stream! {
            yield this.visible_part(&reader, first).await?;
            while request.follow || subscription.cursor < newest {
                match subscription.read().await? {
                    Read::Page(page) => yield this.visible_part(&reader, page).await?,
                    Read::Gap(count) => Err(freed(subscription.cursor - count, subscription.cursor))?,
                    Read::End => subscription.wait().await,
                }
            }
        })
    }

    pub(crate) async fn list_containers(
        &self,
        caller: &Actor,
        node: Option<String>,
    ) -> Result<Vec<ContainerStatus>, Error> {
        authorize(caller, Action::ReadJob, Resource::Hub)?;
        let node: Option<Name> = wire::parse_optional(node)?;
        let mut containers = Vec::new();
        for container in self.containers(node.as_ref().map(|name| ("node", name))).await? {
            if self.may_see(caller, &event::Status::Container(container.clone())).await? {
                containers.push(container);
            }
        }
        Ok(containers)
    }

    pub(crate) async fn report_containers(
        self: &Arc<Self>,
        caller: &Actor,
        report: proto::ReportContainersRequest,
    ) -> Result<(), Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        self.take_containers((&caller.name, caller.role), report.containers, report.complete).await
    }

    pub(crate) async fn report_workbench(
        self: &Arc<Self>,
        caller: &Actor,
        workbench: ContainerStatus,
    ) -> Result<(), Error> {
        authorize(caller, Action::ReportWorkbench, Resource::Hub)?;
        self.take_containers((&caller.name, caller.role), vec![workbench], false).await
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
