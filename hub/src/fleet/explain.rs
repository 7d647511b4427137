//! Puts into words why a job waits, or why it would wait for ever.

use super::{Fleet, JobRecord};
use crate::fleet::scheduler::Obstacle;
use jiff::Timestamp;
use muster_common::base::ids::Name;
use muster_common::base::text::{count, one_line, shorten};
use muster_common::fleet::posture::Isolation;
use muster_common::job::JobState;
use muster_common::job::spec::{JobSpec, StepKind};
use muster_common::{Error, Wording, wording};
use muster_proto::v1::{Explanation, NodeVerdict};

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
    let step = "To run it with no sandbox, as the node's user";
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

impl Fleet {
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
                nodes.extend(self.scheduler.explain(&needs).map(|(name, obstacles)| NodeVerdict {
                    node: name.to_string(),
                    could_ever: !obstacles.iter().any(Obstacle::is_lasting),
                    reasons: reasons(&obstacles, with_flags),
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
            Some(until) if until > now && record.job.question().is_some() => {
                format!("it waits for `muster answer {} TEXT`, until {until:.0}", record.job.id)
            }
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
