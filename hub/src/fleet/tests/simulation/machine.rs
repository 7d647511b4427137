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
    Settled(AttemptId),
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
    held: BTreeMap<AttemptId, Held>,
}

#[derive(Default)]
struct Held {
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
            held: BTreeMap::new(),
        }
    }

    pub(super) fn greeting(&self, attempts: Vec<AttemptId>) -> NodeHello {
        let (labels, repositories, secrets) = Default::default();
        let offered = Resources { slots: 2, millicpus: 2000, memory_bytes: GIB };
        NodeHello {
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
        self.held.keys().cloned().collect()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.held.is_empty()
    }

    /// The attempts that have a process which is not asleep.
    pub(super) fn running(&self, tick: u64) -> impl Iterator<Item = &AttemptId> {
        let is_awake = self.asleep_until <= tick;
        self.held
            .iter()
            .filter(move |(_, held)| is_awake && held.supervisor.is_some())
            .map(|(attempt, _)| attempt)
    }

    pub(super) fn kill_daemon(&mut self, until: u64) {
        (self.daemon_down_until, self.stream, self.life) = (until, None, self.life + 1);
        self.held.values_mut().for_each(|held| (held.lease, held.order) = (None, None));
    }

    pub(super) fn reboot(&mut self, until: u64) {
        self.kill_daemon(until);
        for held in self.held.values_mut() {
            held.ending = held.ending.or(held.supervisor.take().map(|_| Ending::Lost));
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
            self.held.entry(record.attempt()).or_insert_with(|| {
                accepted.push(record.attempt());
                Held { lease_length: record.leases.length, steps_left: random.u32(1..4), ..Held::default() }
            });
        }
        for (attempt, held) in &mut self.held {
            held.order = match desired.iter().find(|record| record.attempt() == *attempt) {
                Some(record) if record.cancelled_by.is_none() && held.order != Some(Ending::Cancelled) => {
                    record.checkpoints.is_leaving.then_some(Ending::Moved)
                }
                _ => Some(Ending::Cancelled),
            };
        }
        accepted
    }

    pub(super) fn hear(&mut self, answer: &Answer) {
        match answer {
            Answer::Settled(attempt) => drop(self.held.remove(attempt)),
            Answer::Renewed { attempt, asked_at, life } => {
                let Some(held) = self.held.get_mut(attempt).filter(|_| *life == self.life) else { return };
                held.lease = held.lease_length.map(|length| Lease { length, asked_at: *asked_at });
                let supervisors = held.supervisor.iter_mut().flat_map(|supervisor| &mut supervisor.lease);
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
        for held in self.held.values_mut() {
            let Some(supervisor) = &mut held.supervisor else { continue };
            let has_lapsed = supervisor.lease.is_some_and(|lease| !lease.holds(now));
            supervisor.stopping = supervisor.stopping.or(has_lapsed.then_some(Ending::Lost));
            supervisor.ticks_left = supervisor.ticks_left.saturating_sub(1);
            let is_killed = supervisor.lease.is_some_and(|lease| lease.grace_left(now).is_zero());
            match supervisor.stopping {
                Some(ending) if is_killed || random.u8(..5) == 0 => held.ending = Some(ending),
                None if supervisor.ticks_left == 0 => {
                    held.ending = (held.steps_left == 0).then_some(Ending::Exited)
                }
                _ => continue,
            }
            held.supervisor = None;
        }
    }

    pub(super) fn run_daemon(&mut self, tick: u64, random: &mut Rng, referee: &mut Referee) -> Vec<Call> {
        let (now, life, mut calls) = (self.uptime(tick), self.life, Vec::new());
        for (attempt, held) in &mut self.held {
            let work = |commit: Option<_>| Work { commit, ..Work::default() };
            if let Some(ending) = held.ending {
                let work = work(held.has_run.then(|| referee.final_commit(attempt, ending)));
                calls.push(Call::Finish(Report {
                    attempt: attempt.clone(),
                    exit: Exit { ending, code: 0, reason: None },
                    work,
                }));
                continue;
            }
            let interval = held.lease_length.map(|length| Lease::renewal_interval(length).as_secs());
            if interval.is_some_and(|interval| tick.is_multiple_of(interval)) {
                calls.push(Call::Renew { attempt: attempt.clone(), asked_at: now, life });
            }
            if let Some(supervisor) = &mut held.supervisor {
                if supervisor.stopping == Some(Ending::Lost) {
                    referee.seen.insert("stopped by its lease");
                }
                supervisor.stopping = supervisor.stopping.or(held.order);
                if random.u8(..12) == 0 {
                    calls.push(Call::Checkpoint(attempt.clone(), work(Some(referee.new_commit()))));
                }
            } else if held.order.is_some() {
                held.ending = held.order;
            } else if held.lease_length.is_none() || held.lease.is_some_and(|lease| lease.holds(now)) {
                held.supervisor =
                    Some(Supervisor { lease: held.lease, ticks_left: random.u32(1..25), stopping: None });
                held.steps_left -= 1;
                if !std::mem::replace(&mut held.has_run, true) {
                    referee.note_run(attempt);
                }
            }
        }
        calls
    }
}
