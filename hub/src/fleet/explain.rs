//! Puts into words why a job waits, why it would wait for ever, and what an agent's job needs.

use super::{Fleet, JobRecord};
use crate::fleet::scheduler::Obstacle;
use jiff::Timestamp;
use muster_common::agent::Agent;
use muster_common::base::ids::Name;
use muster_common::base::text::{count, one_line, shorten};
use muster_common::base::wire;
use muster_common::fleet::posture::Isolation;
use muster_common::job::JobState;
use muster_common::job::spec::{JobSpec, StepKind};
use muster_common::{Error, Wording, wording};
use muster_proto::v1::{self as proto, Explanation, NodeVerdict};

/// A refusal travels in a header, which has little room.
const NODES_IN_A_REFUSAL: usize = 4;

fn reasons(obstacles: &[Obstacle], with_flags: bool) -> Vec<String> {
    let reason = |obstacle| if with_flags { format!("{obstacle}") } else { format!("{obstacle:#}") };
    obstacles.iter().map(reason).collect()
}

fn list_nodes(unfit: &[(&Name, Vec<Obstacle>)], with_flags: bool) -> String {
    let mut text = "no enrolled node could take this job:".to_owned();
    for (name, obstacles) in unfit.iter().take(NODES_IN_A_REFUSAL) {
        text +=
            &format!("\n  {name} {}", shorten(&one_line(&reasons(obstacles, with_flags).join("; ")), 700));
    }
    if unfit.len() > NODES_IN_A_REFUSAL {
        text += &format!("\n  and {} more", unfit.len() - NODES_IN_A_REFUSAL);
    }
    text
}

fn how_to_run_unconfined(spec: &JobSpec) -> Wording {
    let step = "To run it unconfined, as the node's user";
    if spec.has(StepKind::Agent) {
        return wording!([isolation], "{step} and with their login, add {isolation} host.");
    }
    let commands: Vec<_> = spec.steps.iter().filter(|step| step.kind == StepKind::Command).collect();
    let line = match commands[..] {
        [only] => {
            shlex::try_join(only.command.iter().map(String::as_str)).ok().filter(|line| line.len() <= 500)
        }
        _ => None,
    };
    let work = line.map_or("...".to_owned(), |line| format!("-- {line}"));
    Wording::new(
        format!("{step}, add `isolation` host."),
        format!("{step}: muster run --isolation host {work}"),
    )
}

fn wait_for_nodes(verdicts: &[(&Name, Vec<Obstacle>)]) -> String {
    let suitable = verdicts.iter().filter(|(_, obstacles)| !obstacles.iter().any(Obstacle::is_lasting));
    let takes_no_work = |(name, obstacles): &'_ (&Name, Vec<Obstacle>)| {
        Some(((*name).clone(), obstacles.iter().find(|obstacle| !obstacle.is_load())?.clone()))
    };
    let away: Vec<_> = suitable.clone().filter_map(takes_no_work).collect();
    let list = || {
        let named = away.iter().take(NODES_IN_A_REFUSAL).map(|(name, why)| format!("{name} {why}"));
        let rest = away.len().checked_sub(NODES_IN_A_REFUSAL).filter(|rest| *rest > 0);
        named.chain(rest.map(|rest| format!("and {rest} more"))).collect::<Vec<_>>().join(", ")
    };
    match (suitable.count() - away.len(), &away[..]) {
        (0, []) => "it waits for a node that suits it; none is enrolled".to_owned(),
        (0, [(name, why)]) => {
            let step = match why {
                Obstacle::Offline => "; start it on its machine, with its service or `muster up`".to_owned(),
                Obstacle::Draining => format!("; `muster node resume {name}` gives it jobs again"),
                _ => String::new(),
            };
            format!("it waits because the only node that suits it, {name}, {why}{step}")
        }
        (0, _) => format!("it waits because no node that suits it takes work: {}", list()),
        (busy, []) => format!("it waits for room on {}", count(busy, "suitable node")),
        (busy, _) => format!("it waits for room on {}, while {}", count(busy, "suitable node"), list()),
    }
}

impl Fleet {
    /// What each agent needs of a node and of its submitter.
    pub(crate) fn describe_agents(&self) -> Vec<proto::Agent> {
        let agents = &self.settings.agents;
        let describe = |agent: &Agent| proto::Agent {
            name: agent.name.clone(),
            program: agent.program.clone(),
            runs_unconfined: agent.host_arguments.is_some(),
            keys: Vec::from_iter(agent.keys.iter().map(|key| proto::AgentKey {
                name: key.name.clone(),
                subscription: agents.is_subscription_key(&key.name),
                hosts: wire::strings(agent.hosts_of(key)),
            })),
        };
        agents.all().map(describe).collect()
    }

    /// Why no enrolled node could ever take such a job, if none could.
    pub(super) fn refusal(&self, record: &JobRecord) -> Option<Error> {
        let needs = &record.needs();
        if self.scheduler.could_ever_place(needs) {
            return None;
        }
        let mut unfit = Vec::new();
        for (name, mut obstacles) in self.scheduler.explain(needs) {
            obstacles.retain(Obstacle::is_lasting);
            match &obstacles[..] {
                [] => return None,
                [Obstacle::NotTheNamedNode] => {}
                _ => unfit.push((name, obstacles)),
            }
        }
        let mut refusal = match (&needs.node, &unfit[..]) {
            (Some(name), []) => Error::refused(format!("no node is named {name}"))
                .hint("`muster nodes` lists them")
                .in_field("node"),
            (None, []) => Error::refused("no node is enrolled").hint(Wording::new(
                "`muster up` starts one, and a token for the role `node` invites another machine",
                "`muster up` starts one here, and `muster token create --role node` invites another machine",
            )),
            _ => Error::refused(Wording::new(list_nodes(&unfit, false), list_nodes(&unfit, true))),
        };
        let lacks_only_a_sandbox =
            unfit.iter().any(|(_, obstacles)| matches!(obstacles[..], [Obstacle::NoSandbox(_)]));
        if lacks_only_a_sandbox && needs.isolation == Isolation::Sandbox {
            refusal = refusal.hint_below(how_to_run_unconfined(&record.job.spec)).in_field("isolation");
        }
        Some(refusal.hint_below(wording!([queue], "To let it wait for a node that suits it, add {queue}.")))
    }

    pub(crate) fn explain(&self, record: &JobRecord, now: Timestamp, with_flags: bool) -> Explanation {
        let job = &record.job;
        let mut nodes = Vec::new();
        let summary = match (job.state, &job.node) {
            (JobState::Queued, _) if let Some(awaited) = record.awaited() => {
                format!("it waits for job {awaited} to succeed; `muster why {awaited}` says how that stands")
            }
            (JobState::Queued, _) => {
                let needs = record.needs();
                let verdicts: Vec<_> = self.scheduler.explain(&needs).collect();
                nodes.extend(verdicts.iter().map(|(name, obstacles)| NodeVerdict {
                    node: name.to_string(),
                    could_ever: !obstacles.iter().any(Obstacle::is_lasting),
                    reasons: reasons(obstacles, with_flags),
                }));
                let is_placeable_agent = needs.has_agent && nodes.iter().any(|node| node.could_ever);
                let waits = match self.agent_limit(record, now).filter(|_| is_placeable_agent) {
                    Some(limit) => format!("it waits because {limit}"),
                    None => wait_for_nodes(&verdicts),
                };
                match self.scheduler.ahead_of(&needs, record.sequence) {
                    0 => waits,
                    ahead => format!("{waits}. It is behind {} like it", count(ahead, "job")),
                }
            }
            (JobState::Running, Some(name))
                if self.nodes.get(name).is_some_and(|node| node.session.is_none()) =>
            {
                format!("it is running on {name}, which is offline")
            }
            (JobState::Running, Some(name)) => format!("it is not waiting: it is running on {name}"),
            (JobState::Paused, Some(name)) if !record.is_parked() => self.explain_yielding(record, name),
            (JobState::Paused, Some(name)) => self.explain_park(record, name, now),
            (state, _) => format!("it is not waiting: its state is {state}"),
        };
        Explanation { job: Some(job.clone().into()), summary, nodes }
    }

    /// Why no node would take a queued job even with room, for each job of which that is so.
    pub(crate) fn why_stuck(&self, queued: Vec<JobRecord>) -> Vec<(JobRecord, String)> {
        let mut known = std::collections::BTreeMap::new();
        let why = |needs: &crate::fleet::scheduler::Needs| {
            let verdicts: Vec<_> = self.scheduler.explain(needs).collect();
            let could_ever =
                |(_, obstacles): &(_, Vec<Obstacle>)| !obstacles.iter().any(Obstacle::is_lasting);
            match verdicts
                .iter()
                .find(|(_, obstacles)| !matches!(obstacles[..], [Obstacle::NotTheNamedNode, ..]))
            {
                Some((name, obstacles)) if !verdicts.iter().any(could_ever) => {
                    format!("no enrolled node could take it: {name} {}", reasons(obstacles, true).join("; "))
                }
                _ => wait_for_nodes(&verdicts),
            }
        };
        let stuck = queued.into_iter().filter(|record| record.awaited().is_none()).filter_map(|record| {
            let found = known
                .entry(record.needs())
                .or_insert_with_key(|needs| (!self.scheduler.any_suits(needs)).then(|| why(needs)));
            Some((record, found.clone()?))
        });
        stuck.collect()
    }

    fn explain_park(&self, record: &JobRecord, node: &Name, now: Timestamp) -> String {
        let why = match record.wakes_at() {
            None => "it is being cancelled".to_owned(),
            Some(until) if until > now && record.job.question().is_some() => {
                format!("it waits for `muster answer {} TEXT`, until {until:.0}", record.job.id)
            }
            Some(until) if until > now => format!("a provider's rate limit lasts until {until:.0}"),
            Some(_) if !self.can_go_on(node) => "that node is offline, quarantined or in use".to_owned(),
            Some(_) => {
                self.agent_limit(record, now).unwrap_or_else(|| "that node has no room for it yet".to_owned())
            }
        };
        format!("it is parked on {node}: {why}")
    }

    /// Which limit of the hub or of the job's team lets no more agents start, if one does.
    fn agent_limit(&self, record: &JobRecord, now: Timestamp) -> Option<String> {
        let most = self.settings.max_agents.filter(|_| self.scheduler.is_closed_to_agents());
        let crowded =
            |most| format!("the hub runs at most {} at once (max_agents)", count(most as usize, "agent job"));
        self.budget_stop(record.job.team.as_ref(), now).or(most.map(crowded))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Obstacle::{Draining, NoFreeSlot, NotTheNamedNode, Offline};

    #[test]
    fn a_wait_is_put_down_to_room_only_where_a_node_takes_work() {
        let names = ["a", "b", "c", "d", "e"].map(Name::from_hint);
        let unfit = || vec![NotTheNamedNode, Offline];
        let full = || vec![NoFreeSlot { has: 1 }];
        for (nodes, expected) in [
            (vec![unfit()], "none is enrolled"),
            (vec![unfit(), vec![Offline]], "the only node that suits it, b, is offline; start it"),
            (vec![vec![Draining]], "a, is draining; `muster node resume a`"),
            (vec![vec![Offline], vec![Draining]], "takes work: a is offline, b is draining"),
            (vec![vec![Offline]; 5], "d is offline, and 1 more"),
            (vec![full(), full(), unfit()], "room on 2 suitable nodes"),
            (vec![full(), vec![Offline]], "room on 1 suitable node, while b is offline"),
        ] {
            let said = wait_for_nodes(&names.iter().zip(nodes).collect::<Vec<_>>());
            assert!(said.contains(expected), "{said}");
        }
    }
}
