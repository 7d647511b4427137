//! The entries for triggers, campaigns, schedules and nodes.

use super::{Entry, Inbox, Subject};
use crate::access::{Action, Actor, Resource};
use muster_common::Result;
use muster_common::base::ids::Name;
use muster_common::job::need::Need;
use muster_common::json;
use muster_proto::v1::{Campaign, Node, Schedule, Trigger};

fn of_trigger(one: Trigger) -> Option<Entry> {
    let (name, latest) = (&one.name, one.runs.first());
    let subject = Subject::Trigger(name.clone());
    let unstarted = one.runs.iter().find(|run| run.state == "failed" && run.job.is_none());
    let entry = match (one.state.as_str(), &one.last_error, unstarted) {
        ("paused", ..) => {
            let message = format!("it is paused: {}", one.reason());
            Entry::new(subject, Need::Paused, &message, format!("muster trigger resume {name}"))
        }
        ("active", Some(error), _) => Entry::new(
            subject,
            Need::Failure,
            &format!("it cannot read the forge: {error}"),
            "muster trigger list".to_owned(),
        ),
        ("active", _, Some(run)) => {
            let message = format!("it could not start a job: {}", run.reason());
            Entry::new(subject, Need::Failure, &message, "muster trigger list".to_owned())
        }
        _ => return None,
    };
    let mark = (
        entry.message.clone(),
        latest.filter(|_| entry.need == Need::Paused).map(|run| &run.job),
        unstarted.map(|run| run.settled_at),
    );
    Some(Entry { repository_name: Some(one.repository_name.clone()), ..entry.marked(mark) })
}

fn of_campaign(one: &Campaign) -> Option<Entry> {
    if one.state != "paused" && one.unstarted > 0 {
        let message = format!("it could not start a job in {} of its repositories", one.unstarted);
        let next = format!("muster campaign show {}", one.name);
        return Some(
            Entry::new(Subject::Campaign(one.name.clone()), Need::Failure, &message, next)
                .marked((one.started_at, one.unstarted)),
        );
    }
    let (subject, next) =
        (Subject::Campaign(one.name.clone()), format!("muster campaign resume {}", one.name));
    let entry = Entry::new(subject, Need::Paused, &format!("it is paused: {}", one.reason()), next);
    (one.state == "paused").then(|| entry.marked((one.started_at, one.reason(), one.counts.get("waiting"))))
}

fn of_schedule(one: Schedule) -> Option<Entry> {
    let message =
        format!("it could not start a job: {}", one.last_error.as_ref().filter(|_| one.next_run.is_some())?);
    let entry =
        Entry::new(Subject::Schedule(one.name), Need::Failure, &message, "muster schedule list".to_owned());
    Some(Entry { since: one.last_run.and_then(json::time), ..entry.marked((one.last_run, message)) })
}

fn of_node(node: Node) -> Option<Entry> {
    let (name, why) = (&node.name, node.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default());
    let is_in_trouble = ["quarantined", "offline"].contains(&node.state.as_str());
    let entry = || {
        Entry::new(
            Subject::Node(name.clone()),
            Need::Node,
            &format!("it is {}{why}", node.state),
            format!("muster node show {name}"),
        )
    };
    is_in_trouble.then(|| entry().marked((&node.state, why.clone())))
}

impl Inbox {
    /// With `all`, also those of teams that the caller is not in.
    pub(super) async fn of_the_fleet(
        &self,
        caller: &Actor,
        campaigns: &[Campaign],
        all: bool,
    ) -> Result<Vec<Entry>> {
        let nodes = async {
            if caller.is_admin() || caller.is_any_admin() {
                self.nodes.list(caller).await
            } else {
                Ok(Vec::new())
            }
        };
        let (mut triggers, mut schedules, mut nodes) =
            tokio::try_join!(self.automations.triggers(caller), self.schedules.list(caller), nodes)?;
        let team_of = |team: &Option<String>| team.as_ref().and_then(|team| team.parse::<Name>().ok());
        let concerns = |team: &Option<String>, owner: &str| {
            all || owner == caller.name.as_str()
                || team_of(team).is_none_or(|team| caller.role_in(&team).is_some())
        };
        triggers.retain(|one| concerns(&one.team, &one.owner));
        schedules.retain(|one| concerns(&one.team, &one.owner));
        nodes.retain(|node| caller.may(Action::ResumeNode, Resource::Team(team_of(&node.team).as_ref())));
        let campaigns =
            campaigns.iter().filter(|one| concerns(&one.team, &one.owner)).filter_map(of_campaign);
        let entries = triggers.into_iter().filter_map(of_trigger).chain(campaigns);
        Ok(entries
            .chain(schedules.into_iter().filter_map(of_schedule))
            .chain(nodes.into_iter().filter_map(of_node))
            .collect())
    }
}
