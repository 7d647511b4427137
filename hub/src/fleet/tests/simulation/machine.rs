//! A node's machine: a daemon that can die, supervisors that outlive it, and a disk that outlives both.

use super::*;
use muster_common::fleet::lease::Lease;

#[derive(Clone)]
pub(super) enum Call {
    /// `life` tells one daemon's calls from the next one's.
    Renew {
        attempt: AttemptId,
        asked_at: Uptime,
        life: u32,
    },
    Checkpoint(AttemptId, Work),
    Finish(Report),
}

#[derive(Clone)]
pub(super) enum Answer {
    Renewed { attempt: AttemptId, asked_at: Uptime, life: u32 },
    Reported(AttemptId),
}

pub(super) struct Host {
    pub name: Name,
    pub stream: Option<usize>,
    pub daemon_down_until: u64,
    pub asleep_until: u64,
    pub cut_off_until: u64,
    /// Its clock's milliseconds in a second of the hub's.
    pace: u64,
    life: u32,
    assigned: BTreeMap<AttemptId, Assigned>,
}

#[derive(Default)]
struct Assigned {
    /// On disk.
    lease_length: Option<Duration>,
    steps_left: u32,
    has_run: bool,
    ending: Option<Ending>,
    /// In the daemon's memory.
    lease: Option<Lease>,
    order: Option<Ending>,
    supervisor: Option<Supervisor>,
}

struct Supervisor {
    lease: Option<Lease>,
    ticks_left: u32,
    stopping: Option<Ending>,
}

impl Host {
    pub(super) fn new(number: usize, random: &mut Rng) -> Self {
        Self {
            name: Name::from_hint(&format!("n{number}")),
            stream: None,
            daemon_down_until: 0,
            asleep_until: 0,
            cut_off_until: 0,
            pace: random.u64(950..1050),
            life: 0,
            assigned: BTreeMap::new(),
        }
    }

    pub(super) fn greeting(&self, attempts: Vec<AttemptId>) -> NodeHello {
        let (labels, repositories, secrets) = Default::default();
        let offered = Resources { slots: 2, millicpus: 2000, memory_bytes: GIB };
        NodeHello {
            warm_repositories: Default::default(),
            features: muster_common::fleet::feature::Feature::all(),
            version: String::new(),
            labels,
            offered,
            repositories,
            attempts,
            secrets,
        }
    }

    pub(super) fn attestation(&self) -> Result<Attested, String> {
        Ok(attested(Posture::LinuxLandlock, true))
    }

    pub(super) fn attempts(&self) -> Vec<AttemptId> {
        self.assigned.keys().cloned().collect()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.assigned.is_empty()
    }

    /// The attempts that have a process which is not asleep.
    pub(super) fn running(&self, tick: u64) -> impl Iterator<Item = &AttemptId> {
        let is_awake = self.asleep_until <= tick;
        self.assigned
            .iter()
            .filter(move |(_, assigned)| is_awake && assigned.supervisor.is_some())
            .map(|(attempt, _)| attempt)
    }

    pub(super) fn kill_daemon(&mut self, until: u64) {
        (self.daemon_down_until, self.stream, self.life) = (until, None, self.life + 1);
        self.assigned.values_mut().for_each(|assigned| (assigned.lease, assigned.order) = (None, None));
    }

    pub(super) fn reboot(&mut self, until: u64) {
        self.kill_daemon(until);
        for assigned in self.assigned.values_mut() {
            assigned.ending = assigned.ending.or(assigned.supervisor.take().map(|_| Ending::Lost));
        }
    }

    pub(super) fn mend(&mut self, tick: u64) {
        for until in [&mut self.daemon_down_until, &mut self.asleep_until, &mut self.cut_off_until] {
            *until = tick.min(*until);
        }
    }

    /// Returns the attempts that it has accepted.
    pub(super) fn reconcile(
        &mut self,
        desired: &[Arc<JobRecord>],
        is_new: impl Fn(&JobRecord) -> bool,
        random: &mut Rng,
    ) -> Vec<AttemptId> {
        let mut accepted = Vec::new();
        for record in desired.iter().filter(|record| is_new(record)) {
            self.assigned.entry(record.attempt()).or_insert_with(|| {
                accepted.push(record.attempt());
                Assigned {
                    lease_length: record.leases.length,
                    steps_left: random.u32(1..4),
                    ..Assigned::default()
                }
            });
        }
        for (attempt, assigned) in &mut self.assigned {
            assigned.order = match desired.iter().find(|record| record.attempt() == *attempt) {
                Some(record)
                    if record.cancelled_by.is_none() && assigned.order != Some(Ending::Cancelled) =>
                {
                    record.checkpoints.is_leaving.then_some(Ending::Moved)
                }
                _ => Some(Ending::Cancelled),
            };
        }
        accepted
    }

    pub(super) fn hear(&mut self, answer: &Answer) {
        match answer {
            Answer::Reported(attempt) => drop(self.assigned.remove(attempt)),
            Answer::Renewed { attempt, asked_at, life } => {
                let Some(assigned) = self.assigned.get_mut(attempt).filter(|_| *life == self.life) else {
                    return;
                };
                assigned.lease = assigned.lease_length.map(|length| Lease { length, asked_at: *asked_at });
                let supervisors = assigned.supervisor.iter_mut().flat_map(|supervisor| &mut supervisor.lease);
                supervisors.for_each(|lease| lease.renew(*asked_at));
            }
        }
    }

    fn uptime(&self, tick: u64) -> Uptime {
        Uptime { milliseconds: tick * self.pace }
    }

    /// A step may ignore TERM for as long as it likes.
    pub(super) fn supervise(&mut self, tick: u64, random: &mut Rng) {
        let now = self.uptime(tick);
        for assigned in self.assigned.values_mut() {
            let Some(supervisor) = &mut assigned.supervisor else { continue };
            let has_lapsed = supervisor.lease.is_some_and(|lease| !lease.is_valid(now));
            supervisor.stopping = supervisor.stopping.or(has_lapsed.then_some(Ending::Lost));
            supervisor.ticks_left = supervisor.ticks_left.saturating_sub(1);
            let is_killed = supervisor.lease.is_some_and(|lease| lease.grace_left(now).is_zero());
            match supervisor.stopping {
                Some(ending) if is_killed || random.u8(..5) == 0 => assigned.ending = Some(ending),
                None if supervisor.ticks_left == 0 => {
                    assigned.ending = (assigned.steps_left == 0).then_some(Ending::Exited)
                }
                _ => continue,
            }
            assigned.supervisor = None;
        }
    }

    pub(super) fn run_daemon(&mut self, tick: u64, random: &mut Rng, referee: &mut Referee) -> Vec<Call> {
        let (now, life, mut calls) = (self.uptime(tick), self.life, Vec::new());
        for (attempt, assigned) in &mut self.assigned {
            let work = |commit: Option<_>| Work { commit, ..Work::default() };
            if let Some(ending) = assigned.ending {
                let work = work(assigned.has_run.then(|| referee.final_commit(attempt, ending)));
                calls.push(Call::Finish(Report {
                    attempt: attempt.clone(),
                    exit: Exit { ending, code: 0, reason: None },
                    work,
                }));
                continue;
            }
            let interval = assigned.lease_length.map(|length| Lease::renewal_interval(length).as_secs());
            if interval.is_some_and(|interval| tick.is_multiple_of(interval)) {
                calls.push(Call::Renew { attempt: attempt.clone(), asked_at: now, life });
            }
            if let Some(supervisor) = &mut assigned.supervisor {
                if supervisor.stopping == Some(Ending::Lost) {
                    referee.seen.insert("stopped by its lease");
                }
                supervisor.stopping = supervisor.stopping.or(assigned.order);
                if random.u8(..12) == 0 {
                    calls.push(Call::Checkpoint(attempt.clone(), work(Some(referee.new_commit()))));
                }
            } else if assigned.order.is_some() {
                assigned.ending = assigned.order;
            } else if assigned.lease_length.is_none()
                || assigned.lease.is_some_and(|lease| lease.is_valid(now))
            {
                assigned.supervisor =
                    Some(Supervisor { lease: assigned.lease, ticks_left: random.u32(1..25), stopping: None });
                assigned.steps_left -= 1;
                if !std::mem::replace(&mut assigned.has_run, true) {
                    referee.note_run(attempt);
                }
            }
        }
        calls
    }
}
