//! The real fleet and the real lease rules, with a network that drops, delays and repeats, and with crashes on both
//! sides. A seed decides everything. `SIMULATION_SEEDS=17..18` runs other seeds than the usual ones.

mod machine;
mod referee;

use super::*;
use fastrand::Rng;
use machine::{Answer, Call, Host};
use muster_common::fleet::lease::Uptime;
use referee::Referee;
use std::collections::VecDeque;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::time::Duration;

const SEEDS: std::ops::Range<u64> = 0..2000;
/// A tick is a second.
const STORMY_TICKS: u64 = 90;
const LAST_TICK: u64 = 600;

/// One stream of a node. What it carries arrives in order, or not at all.
#[derive(Default)]
struct Stream {
    node: usize,
    to_hub: VecDeque<(u64, ToHub)>,
    to_node: VecDeque<(u64, Vec<Arc<JobRecord>>)>,
    /// Each end learns of a break in its own time.
    is_broken: bool,
    is_known_to_hub: bool,
    is_closed_by_hub: bool,
    /// The attempts whose assignments have gone out on it.
    sent: BTreeSet<AttemptId>,
}

enum ToHub {
    Hello(Vec<AttemptId>),
    Accepted(AttemptId),
}

struct Simulation {
    random: Rng,
    tick: u64,
    /// `None` while the hub is down.
    fleet: Option<Fleet>,
    saved_jobs: BTreeMap<JobId, Arc<JobRecord>>,
    saved_nodes: BTreeMap<Name, NodeRecord>,
    hosts: Vec<Host>,
    /// By session.
    streams: Vec<Stream>,
    calls: Vec<(u64, usize, Call)>,
    answers: Vec<(u64, usize, Answer)>,
    referee: Referee,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let hosts: Vec<_> = (0..random.usize(2..4)).map(|number| Host::new(number, &mut random)).collect();
        Self {
            saved_nodes: hosts.iter().map(|host| (host.name.clone(), NodeRecord::default())).collect(),
            random,
            hosts,
            tick: 0,
            fleet: None,
            saved_jobs: BTreeMap::new(),
            streams: Vec::new(),
            calls: Vec::new(),
            answers: Vec::new(),
            referee: Referee::default(),
        }
    }

    fn run(mut self) -> Referee {
        self.start_hub();
        while self.tick < STORMY_TICKS || !self.is_at_rest() {
            self.tick += 1;
            assert!(self.tick < LAST_TICK, "a job never ended, though every fault was mended");
            self.suffer();
            self.run_hub();
            self.run_hosts();
            self.referee.watch(&self.hosts, self.tick);
        }
        self.referee.judge_the_end(&self.saved_jobs);
        self.referee
    }

    fn is_at_rest(&self) -> bool {
        self.hosts.iter().all(Host::is_idle) && self.saved_jobs.values().all(|record| !record.is_active())
    }

    fn now(&self) -> Timestamp {
        Timestamp::from_second(self.tick as i64).unwrap()
    }

    fn once_in(&mut self, ticks: u32) -> bool {
        self.tick < STORMY_TICKS && self.random.u32(..ticks) == 0
    }

    /// When a message that is sent now arrives.
    fn arrival(&mut self) -> u64 {
        self.tick + if self.once_in(8) { self.random.u64(..30) } else { self.random.u64(..2) }
    }

    /// None, one or two.
    fn arrivals(&mut self) -> Vec<u64> {
        let copies = usize::from(!self.once_in(8)) + usize::from(self.once_in(8));
        (0..copies).map(|_| self.arrival()).collect()
    }

    /// Each start may bring another `lease`.
    fn start_hub(&mut self) {
        let saved = Saved {
            nodes: self.saved_nodes.clone().into_iter().collect(),
            jobs: self
                .saved_jobs
                .values()
                .filter(|record| record.is_active())
                .map(|record| (**record).clone())
                .collect(),
            last_sequence: self.saved_jobs.len() as i64,
            ..Saved::default()
        };
        thread_local!(static SETTINGS: [Arc<Settings>; 2] =
            [10, 20].map(|seconds| Arc::new(Settings { lease: Duration::from_secs(seconds), ..Settings::default() })));
        let settings = SETTINGS.with(|settings| settings[self.random.usize(..2)].clone());
        self.fleet = Some(Fleet::restore(saved, settings, self.now()));
    }

    fn kill_hub(&mut self) {
        self.fleet = None;
        self.streams.iter_mut().for_each(|stream| (stream.is_broken, stream.is_known_to_hub) = (true, false));
    }

    fn suffer(&mut self) {
        if self.fleet.is_none() && !self.once_in(2) && !self.once_in(2) {
            self.start_hub();
        }
        let calm = self.tick >= STORMY_TICKS;
        for number in 0..self.hosts.len() {
            let fault = self.once_in(25).then(|| self.random.u8(..5));
            let until = self.tick + self.random.u64(1..45);
            let host = &mut self.hosts[number];
            let stream = host.stream;
            match fault {
                Some(0) => host.kill_daemon(until),
                Some(1) => host.reboot(until),
                Some(2) => host.asleep_until = until,
                Some(3) => host.cut_off_until = until,
                _ if calm => host.mend(self.tick),
                _ => {}
            }
            stream
                .filter(|_| fault.is_some())
                .into_iter()
                .for_each(|stream| self.streams[stream].is_broken = true);
        }
    }

    /// As the dispatcher does: apply what has come, save, and only then answer.
    fn run_hub(&mut self) {
        let tick = self.tick;
        let due: Vec<_> = self.calls.extract_if(.., |(at, ..)| *at <= tick).collect();
        let Some(mut fleet) = self.fleet.take() else { return };
        self.obey_people(&mut fleet);
        self.read_streams(&mut fleet);
        let answers: Vec<_> = due
            .into_iter()
            .filter_map(|(_, node, call)| Some((node, self.serve(&mut fleet, node, call)?)))
            .collect();
        let changes = fleet.schedule(self.now());
        if self.once_in(80) {
            return self.kill_hub();
        }
        self.saved_nodes.extend(changes.nodes);
        for crate::fleet::ChangedJob { record, stored } in changes.jobs {
            let before = self.saved_jobs.insert(record.job.id.clone(), record.clone());
            super::check_stored(stored, before.as_deref(), &record);
            self.referee.judge_change(before.as_deref(), &record);
        }
        self.referee.judge_garbage(changes.garbage, &self.saved_jobs);
        if self.once_in(80) {
            return self.kill_hub();
        }
        for (name, desired) in changes.desired {
            let (Some(desired), Some(Session(session))) = (desired, fleet.nodes[&name].session) else {
                continue;
            };
            let at = self.arrival();
            self.streams[session as usize].to_node.push_back((at, desired.jobs));
        }
        for (node, answer) in answers {
            for at in self.arrivals() {
                self.answers.push((at, node, answer.clone()));
            }
        }
        self.fleet = Some(fleet);
    }

    fn obey_people(&mut self, fleet: &mut Fleet) {
        let (owner, now) = (Name::from_hint("owner"), self.now());
        if self.once_in(12) {
            // A key may come again, as when a submit is repeated. The service looks in the store first.
            let id = JobId::for_request(&owner, &self.random.u8(..8).to_string());
            let steps = vec![if self.random.bool() {
                agent_step()
            } else {
                Step::shell(StepKind::Command, "work".into())
            }];
            let spec = JobSpec {
                steps,
                retries: self.random.u32(..3),
                source: Some(referee::source()),
                ..JobSpec::default()
            };
            if !self.saved_jobs.contains_key(&id) {
                fleet.submit(submission(id, owner.clone(), spec), None, now).unwrap();
            }
        }
        if self.once_in(60)
            && let Some(id) = self.random.choice(self.saved_jobs.keys())
        {
            fleet.cancel(id, &owner, now);
        }
        let name = self.hosts[self.random.usize(..self.hosts.len())].name.clone();
        if self.once_in(20) {
            fleet.set_draining(&name, true);
            fleet.move_jobs(&name);
        } else if fleet.nodes[&name].record.draining && self.random.u8(..4) == 0 {
            fleet.set_draining(&name, false);
        }
    }

    fn read_streams(&mut self, fleet: &mut Fleet) {
        let (tick, now) = (self.tick, self.now());
        for (number, stream) in self.streams.iter_mut().enumerate() {
            let (session, host) = (Session(number as u64), &self.hosts[stream.node]);
            while !stream.is_broken
                && let Some((_, message)) = stream.to_hub.pop_front_if(|(at, _)| *at <= tick)
            {
                match message {
                    ToHub::Hello(attempts) => {
                        stream.is_known_to_hub =
                            fleet.connect(&host.name, session, host.greeting(attempts), now);
                        fleet.attest(&host.name, session, host.attestation(), now);
                    }
                    ToHub::Accepted(attempt) => fleet.accept(&host.name, &attempt),
                }
            }
            if stream.is_broken && stream.is_known_to_hub && !stream.is_closed_by_hub && self.random.bool() {
                fleet.disconnect(&host.name, session, now);
                stream.is_closed_by_hub = true;
            }
        }
    }

    fn serve(&mut self, fleet: &mut Fleet, node: usize, call: Call) -> Option<Answer> {
        let (name, now) = (&self.hosts[node].name, self.now());
        match call {
            Call::Renew { attempt, asked_at, life } => {
                fleet.renew_lease(name, &attempt, now).then_some(Answer::Renewed { attempt, asked_at, life })
            }
            Call::Checkpoint(attempt, work) => {
                let upload = Upload {
                    resume_point: Default::default(),
                    work,
                    pack: Some(referee::pack()),
                    conversation: None,
                };
                fleet.put_checkpoint(name, &attempt, 0, Ok(Some(upload)), now);
                None
            }
            Call::Finish(report) => {
                let (attempt, pack) =
                    (report.attempt.clone(), report.work.commit.is_some().then(referee::pack));
                let late = Late::Report(report.work.clone(), pack.clone().map(|(pack, _)| pack));
                let is_taken = match pack {
                    Some(_) => fleet.finish_with_tree(name, report, pack, Default::default(), now),
                    None => fleet.finish(name, report, None, now),
                };
                let stored = (*self.saved_jobs[&attempt.job]).clone();
                (is_taken || fleet.take_late(stored, attempt.number, late, now))
                    .then_some(Answer::Reported(attempt))
            }
        }
    }

    fn run_hosts(&mut self) {
        let tick = self.tick;
        let answers: Vec<_> = self.answers.extract_if(.., |(at, ..)| *at <= tick).collect();
        for number in 0..self.hosts.len() {
            if self.hosts[number].asleep_until > tick {
                continue;
            }
            self.hosts[number].supervise(tick, &mut self.random);
            if self.hosts[number].daemon_down_until > tick {
                continue;
            }
            let is_reachable = self.hosts[number].cut_off_until <= tick;
            if is_reachable {
                self.tend_stream(number);
                let own = answers.iter().filter(|(_, node, _)| *node == number);
                own.for_each(|(.., answer)| self.hosts[number].hear(answer));
            }
            let calls = self.hosts[number].run_daemon(tick, &mut self.random, &mut self.referee);
            for call in calls.into_iter().filter(|_| is_reachable) {
                for at in self.arrivals() {
                    self.calls.push((at, number, call.clone()));
                }
            }
        }
    }

    fn tend_stream(&mut self, node: usize) {
        let (tick, at) = (self.tick, self.arrival());
        let host = &mut self.hosts[node];
        let Some(stream) = host.stream.map(|number| &mut self.streams[number]) else {
            host.stream = Some(self.streams.len());
            let to_hub = [(at, ToHub::Hello(host.attempts()))].into();
            return self.streams.push(Stream {
                node,
                to_hub,
                is_broken: self.fleet.is_none(),
                ..Stream::default()
            });
        };
        // What was on its way when the stream broke may still arrive.
        while let Some((_, jobs)) = stream.to_node.pop_front_if(|(at, _)| *at <= tick) {
            let is_new = |record: &JobRecord| {
                record.assignment == AssignmentState::Assigned && !stream.sent.contains(&record.attempt())
            };
            let accepted = host.reconcile(&jobs, is_new, &mut self.random);
            stream.to_hub.extend(accepted.into_iter().map(|attempt| (at, ToHub::Accepted(attempt))));
            stream.sent = jobs.iter().map(|record| record.attempt()).collect();
        }
        if stream.is_broken && self.random.bool() {
            host.stream = None;
        }
    }
}

#[test]
fn no_fault_gives_a_job_two_ends_two_results_or_a_run_that_was_not_allowed() {
    let chosen = std::env::var("SIMULATION_SEEDS").ok().map(|range| {
        let (first, end) = range.split_once("..").expect("SIMULATION_SEEDS is a range, as in 17..18");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let seeds: std::ops::Range<u64> = chosen.clone().unwrap_or(SEEDS);
    let (threads, seen) = (4, Mutex::new(BTreeSet::<&str>::new()));
    std::thread::scope(|scope| {
        for first in 0..threads {
            let (share, seen) = (seeds.clone().skip(first).step_by(threads), &seen);
            scope.spawn(move || {
                for seed in share {
                    match catch_unwind(|| Simulation::new(seed).run()) {
                        Ok(mut referee) => seen.lock().unwrap().append(&mut referee.seen),
                        Err(_) => {
                            panic!("seed {seed} fails; SIMULATION_SEEDS={seed}..{} runs it alone", seed + 1)
                        }
                    }
                }
            });
        }
    });
    let seen = seen.into_inner().unwrap();
    // Invariants that nothing has put to the test would hold too.
    let all =
        ["back from lost", "late work", "moved", "replaced checkpoint", "resumed", "stopped by its lease"];
    assert!(chosen.is_some() || seen == BTreeSet::from(all), "only these happened: {seen:?}");
}
