//! Puts into words why a job waits, or why it would wait for ever.

use super::{Fleet, JobRecord};
use crate::fleet::scheduler::{Needs, Obstacle};
use jiff::Timestamp;
use muster_common::base::ids::Name;
use muster_common::base::text::{count, one_line, shorten};
use muster_common::base::wire;
use muster_common::fleet::posture::Isolation;
use muster_common::job::JobState;
use muster_proto::v1::{Explanation, NodeVerdict};

/// A refusal travels in a header, which has little room.
const NODES_IN_A_REFUSAL: usize = 4;

impl Fleet {
    /// Why no enrolled node could ever take such a job, if none could.
    pub(super) fn refusal(&self, needs: &Needs) -> Option<String> {
        if self.scheduler.could_ever_place(needs) {
            return None;
        }
        let mut lines = Vec::new();
        let mut lacks_only_a_sandbox = false;
        for (name, mut obstacles) in self.scheduler.explain(needs) {
            obstacles.retain(Obstacle::is_lasting);
            match &obstacles[..] {
                [] => return None,
                [Obstacle::NotTheNamedNode] => continue,
                [Obstacle::NoSandbox(_)] => lacks_only_a_sandbox = needs.isolation == Isolation::Sandbox,
                _ => {}
            }
            lines.push(format!("  {name} {}", shorten(&one_line(&wire::strings(obstacles).join("; ")), 700)));
        }
        let mut text = match (&needs.node, lines.len()) {
            (Some(name), 0) => format!("no node is named {name}; `muster nodes` lists them"),
            (None, 0) => "no node is enrolled; `muster up` starts one here, and `muster token create --role node` invites another machine".to_owned(),
            (_, all) => {
                if all > NODES_IN_A_REFUSAL {
                    lines.truncate(NODES_IN_A_REFUSAL);
                    lines.push(format!("  and {} more", all - NODES_IN_A_REFUSAL));
                }
                format!("no enrolled node could take this job:\n{}", lines.join("\n"))
            }
        };
        if lacks_only_a_sandbox && needs.has_agent {
            text +=
                "\nTo run it with no sandbox, as the node's user and with their login, add --isolation host.";
        } else if lacks_only_a_sandbox {
            text += "\nTo run it with no sandbox, as the node's user: muster run --isolation host -- COMMAND";
        }
        Some(text + "\nTo let it wait for a node that suits it, add --queue.")
    }

    pub(crate) fn explain(&self, record: &JobRecord, now: Timestamp) -> Explanation {
        let job = &record.job;
        let mut nodes = Vec::new();
        let summary = match (job.state, &job.node) {
            (JobState::Queued, _) if let Some(awaited) = record.awaited() => {
                format!("it waits for job {awaited} to succeed; `muster why {awaited}` says how that stands")
            }
            (JobState::Queued, _) => {
                let needs = record.needs();
                nodes.extend(self.scheduler.explain(&needs).map(|(name, obstacles)| NodeVerdict {
                    node: name.to_string(),
                    could_ever: !obstacles.iter().any(Obstacle::is_lasting),
                    reasons: wire::strings(obstacles),
                }));
                let waits = match nodes.iter().filter(|node| node.could_ever).count() {
                    0 => "it waits for a node that suits it; none is enrolled".to_owned(),
                    _ if needs.has_agent
                        && let Some(limit) = self.agent_limit(now) =>
                    {
                        format!("it waits because {limit}")
                    }
                    suitable => format!("it waits for room on {}", count(suitable, "suitable node")),
                };
                match self.scheduler.ahead_of(&needs, record.sequence) {
                    0 => waits,
                    ahead => format!("{waits}, behind {} like it", count(ahead, "job")),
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

    fn explain_park(&self, record: &JobRecord, node: &Name, now: Timestamp) -> String {
        let why = match record.wakes_at() {
            None => "it is being cancelled".to_owned(),
            Some(until) if until > now => format!("a provider's rate limit lasts until {until:.0}"),
            Some(_) if !self.can_go_on(node) => "that node is offline, quarantined or in use".to_owned(),
            Some(_) => self.agent_limit(now).unwrap_or_else(|| "that node has no room for it yet".to_owned()),
        };
        format!("it is parked on {node}: {why}")
    }

    /// Which of the hub's limits lets no more agents start, if one does.
    fn agent_limit(&self, now: Timestamp) -> Option<String> {
        let most = self.settings.max_agents.filter(|_| self.scheduler.is_closed_to_agents());
        let crowded =
            |most| format!("the hub runs at most {} at once (max_agents)", count(most as usize, "agent job"));
        self.budget_stop(now).or(most.map(crowded))
    }
}
