//! Generated scenarios for the scheduler, leases, parks and budgets. One checker holds the invariants after every step,
//! and sees only what the fleet hands out: the rows that it saves and what it tells nodes.

mod examples;
mod invariants;
mod simulation;

use super::*;
use crate::fleet::attestation::Attested;
use crate::fleet::scheduler::{AgentNeeds, Program};
use jiff::SignedDuration;
use muster_common::agent::usage::{Prices, Tokens, Usage};
use muster_common::base::ids::AttemptId;
use muster_common::fleet::node::Resources;
use muster_common::fleet::posture::{AllowHost, Capability, Isolation, Posture};
use muster_common::job::JobState;
use muster_common::job::progress::{Progress, Run};
use muster_common::job::report::{Ending, Exit, Report, Work};
use muster_common::job::spec::{JobSpec, Labels};
use muster_common::job::step::{AgentTask, Place, Step, StepKind};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

const DAY: i64 = 24 * 3600;
const PEOPLE: [&str; 3] = ["owner", "second", "third"];
const GIB: u64 = 1 << 30;

#[derive(Debug, Clone)]
struct Machine {
    posture: Posture,
    size: Resources,
    has_gpu: bool,
    has_agent: bool,
}

#[derive(Debug, Clone)]
enum Event {
    /// With the job that it follows.
    Submit(&'static str, Box<JobSpec>, Option<Index>),
    /// An agent uses tokens, and may then be parked for so many seconds.
    Work(Index, u64, Option<i64>),
    /// An earlier report of progress arrives again.
    Repeat(Index),
    Cancel(Index),
    /// A report on any attempt that was ever handed out, from its own node or from another.
    Report(Index, Ending, Option<Index>),
    Connect {
        node: Index,
        passes_canary: bool,
        lost_its_disk: bool,
    },
    Disconnect(Index),
    Drain(Index, bool),
    Revoke(Index),
    Wait(i64),
    RestartHub,
}

/// A token costs a dollar.
fn dollars(tokens: u64) -> Money {
    Money(tokens * 1_000_000)
}

fn settings(max_agents: Option<u32>, budget: Option<u64>) -> Settings {
    Settings {
        lease: std::time::Duration::from_secs(60),
        prices: Prices::read(&serde_json::json!({"dear": {"input": 0, "output": 1e6}})).unwrap(),
        daily_budget: budget.map(dollars),
        max_agents,
        ..Settings::default()
    }
}

fn agent_step() -> Step {
    Step::agent(AgentTask { name: "mine".into(), prompt: "work".into(), model: None, endpoint: None })
}

fn has_agent(record: &JobRecord) -> bool {
    record.job.spec.has(StepKind::Agent)
}

fn machines() -> impl Strategy<Value = Vec<Machine>> {
    let postures = select(
        &[
            Posture::LinuxDockerLandlock,
            Posture::LinuxDockerLandlock,
            Posture::LinuxLandlock,
            Posture::MacosHost,
        ][..],
    );
    let machine = (postures, 1..4u32, 1..5u64, 1..5u64, any::<bool>(), prop::bool::weighted(0.9)).prop_map(
        |(posture, slots, cpus, gib, has_gpu, has_agent)| Machine {
            posture,
            size: Resources { slots, millicpus: cpus * 1000, memory_bytes: gib * GIB },
            has_gpu,
            has_agent,
        },
    );
    prop::collection::vec(machine, 1..5)
}

fn gpu_label(wanted: bool) -> Labels {
    wanted.then(|| ("gpu".to_owned(), "yes".to_owned())).into_iter().collect()
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    use Isolation::{Any, Container, Host, Sandbox};
    let amount = || prop::option::weighted(0.3, 1..6u64);
    let spec = (
        select(&[Sandbox, Sandbox, Container, Host, Any][..]),
        amount(),
        amount(),
        0..3,
        0..3u32,
        0..6,
        0..10,
    )
        .prop_map(|(isolation, cpus, gib, priority, retries, gpu, steps)| JobSpec {
            steps: match steps {
                0 => vec![Step { on_host: true, ..Step::shell(StepKind::Command, "true".into()) }],
                1..4 => Vec::new(),
                _ => vec![agent_step()],
            },
            isolation,
            millicpus: cpus.filter(|_| isolation != Host).map(|cpus| cpus * 1000),
            memory_bytes: gib.filter(|_| isolation != Host).map(|gib| gib * GIB),
            priority,
            retries,
            labels: gpu_label(gpu == 0),
            ..JobSpec::default()
        });
    let (index, rarely) = (any::<Index>, || prop::bool::weighted(0.1));
    let ending = select(&[Ending::Exited, Ending::Exited, Ending::NotRun, Ending::Lost][..]);
    let event = prop_oneof![
        30 => (select(&PEOPLE[..]), spec, prop::option::weighted(0.2, index()))
            .prop_map(|(person, spec, after)| Event::Submit(person, spec.into(), after)),
        25 => (index(), 1..4u64, prop::option::of(0..30i64)).prop_map(|(a, b, c)| Event::Work(a, b, c)),
        5 => index().prop_map(Event::Repeat),
        4 => index().prop_map(Event::Cancel),
        18 => (index(), ending, prop::option::weighted(0.1, index())).prop_map(|(a, b, c)| Event::Report(a, b, c)),
        14 => (index(), rarely(), rarely())
            .prop_map(|(node, fails, lost_its_disk)| Event::Connect { node, passes_canary: !fails, lost_its_disk }),
        5 => index().prop_map(Event::Disconnect),
        3 => (index(), any::<bool>()).prop_map(|(node, draining)| Event::Drain(node, draining)),
        1 => index().prop_map(Event::Revoke),
        10 => (1..90i64).prop_map(Event::Wait),
        1 => Just(Event::Wait(DAY)),
        2 => Just(Event::RestartHub),
    ];
    prop::collection::vec(event, 1..120)
}

fn attested(posture: Posture, has_agent: bool) -> Attested {
    use Capability::{Container, CpuLimit, MemoryLimit, Sandbox};
    let capabilities = match posture {
        Posture::LinuxDockerLandlock => [Sandbox, Container, CpuLimit, MemoryLimit].into(),
        Posture::LinuxLandlock => [Sandbox].into(),
        _ => [].into(),
    };
    let allow_host = AllowHost::only(Some(&Name::from_hint("owner")));
    let programs: BTreeSet<_> = has_agent.then(|| "mine".to_owned()).into_iter().collect();
    Attested {
        host_programs: programs.clone(),
        programs,
        posture,
        capabilities,
        allow_host,
        no_sandbox: None,
        evidence_json: String::new(),
    }
}

/// Somebody named `in-TEAM` submits for that team.
fn submission(id: JobId, submitter: Name, spec: JobSpec) -> Submission {
    let program = |_| Program { agent: "mine".into(), name: "mine".into(), on_host: false };
    Submission {
        brief: None,
        cause: None,
        repository_name: None,
        team: submitter.as_str().strip_prefix("in-").map(Name::from_hint),
        team_needs: Default::default(),
        branch_of: id.clone(),
        merged: None,
        sealed_env: None,
        request_sha256: None,
        default_limits: Default::default(),
        request_id: None,
        id,
        submitter,
        submitter_is_admin: false,
        agent_needs: AgentNeeds { programs: spec.tasks().map(program).collect(), ..Default::default() },
        spec,
        manifest: None,
        grant: Default::default(),
        secret_needs: Default::default(),
        retry_of: None,
        resumes: None,
        queue: true,
    }
}

struct SimulatedNode {
    name: Name,
    machine: Machine,
    session: Option<Session>,
    passes_canary: bool,
    draining: bool,
    revoked: bool,
    attempts: BTreeSet<AttemptId>,
}

impl SimulatedNode {
    fn is_sound(&self) -> bool {
        self.session.is_some() && self.passes_canary && !self.revoked
    }

    fn takes_work(&self) -> bool {
        self.is_sound() && !self.draining
    }

    /// The rules again, written from the manual and not from the scheduler.
    fn suits(&self, record: &JobRecord) -> bool {
        let (spec, posture) = (&record.job.spec, self.machine.posture);
        let is_container = posture == Posture::LinuxDockerLandlock;
        let is_owner = record.job.submitter.as_str() == "owner";
        let isolates = match spec.isolation {
            Isolation::Sandbox => posture.is_confined(),
            Isolation::Container => is_container,
            Isolation::Host => is_owner,
            Isolation::Any => posture.is_confined() || is_owner,
        };
        isolates
            && (is_owner || spec.steps.iter().all(|step| !step.on_host))
            && (self.machine.has_agent || !has_agent(record))
            && (is_container || (spec.millicpus.is_none() && spec.memory_bytes.is_none()))
            && (spec.labels.is_empty() || self.machine.has_gpu)
            && self.machine.size.covers(record.needs().demand)
    }

    fn attestation(&self) -> Result<Attested, String> {
        let attested = attested(self.machine.posture, self.machine.has_agent);
        self.passes_canary.then_some(attested).ok_or_else(|| "the canary failed".to_owned())
    }
}

struct World {
    fleet: Fleet,
    now: Timestamp,
    nodes: Vec<SimulatedNode>,
    saved_jobs: BTreeMap<JobId, JobRecord>,
    saved_nodes: BTreeMap<Name, NodeRecord>,
    /// Every attempt that a node was ever told to run.
    runs: Vec<(AttemptId, usize)>,
    /// Every report of progress that was ever sent.
    reports: Vec<(AttemptId, usize, Progress)>,
    tokens_by_day: BTreeMap<i64, u64>,
    tokens_by_job: BTreeMap<JobId, u64>,
    /// The jobs that were submitted before the one that they follow had ended.
    waited: BTreeSet<JobId>,
    settings: Arc<Settings>,
    counter: u64,
}

impl World {
    fn new(machines: Vec<Machine>, settings: Settings) -> Self {
        let nodes: Vec<_> = (machines.into_iter().enumerate())
            .map(|(number, machine)| SimulatedNode {
                name: Name::from_hint(&format!("n{number}")),
                machine,
                session: None,
                passes_canary: true,
                draining: false,
                revoked: false,
                attempts: BTreeSet::new(),
            })
            .collect();
        let saved_nodes: BTreeMap<_, _> =
            nodes.iter().map(|node| (node.name.clone(), NodeRecord::default())).collect();
        let (now, settings) = (Timestamp::UNIX_EPOCH, Arc::new(settings));
        let fleet = Fleet::restore(
            Saved { nodes: saved_nodes.clone().into_iter().collect(), ..Saved::default() },
            settings.clone(),
            now,
        );
        Self {
            fleet,
            now,
            nodes,
            saved_jobs: BTreeMap::new(),
            saved_nodes,
            runs: Vec::new(),
            reports: Vec::new(),
            tokens_by_day: BTreeMap::new(),
            tokens_by_job: BTreeMap::new(),
            waited: BTreeSet::new(),
            settings,
            counter: 0,
        }
    }

    fn apply(&mut self, event: Event) {
        let now = self.now;
        self.counter += 1;
        match event {
            Event::Submit(person, spec, after) => {
                let after = after.filter(|_| !self.saved_jobs.is_empty());
                let earlier =
                    after.and_then(|job| self.saved_jobs.values().nth(job.index(self.saved_jobs.len())));
                let never_began = earlier.is_some_and(|earlier| earlier.is_waiting && !earlier.is_active());
                let spec = JobSpec { after: earlier.map(|earlier| earlier.job.id.clone()), ..*spec };
                assert_eq!(self.submit(person, spec).is_err(), never_began);
            }
            Event::Cancel(job) if !self.saved_jobs.is_empty() => {
                let id = self.saved_jobs.keys().nth(job.index(self.saved_jobs.len())).unwrap();
                self.fleet.cancel(id, &Name::from_hint("owner"), now);
            }
            Event::Report(run, ending, impostor) if !self.runs.is_empty() => {
                let (attempt, node) = run.get(&self.runs).clone();
                self.report(impostor.map_or(node, |other| other.index(self.nodes.len())), attempt, ending);
            }
            Event::Work(run, tokens, park) => {
                let is_at_work = |(attempt, node): &&(AttemptId, usize)| {
                    let record = &self.saved_jobs[&attempt.job];
                    self.nodes[*node].attempts.contains(attempt) && has_agent(record) && !record.is_parked()
                };
                let at_work: Vec<_> = self.runs.iter().filter(is_at_work).cloned().collect();
                if !at_work.is_empty() {
                    self.work(run.get(&at_work).clone(), tokens, park);
                }
            }
            Event::Repeat(report) if !self.reports.is_empty() => {
                let (attempt, node, progress) = report.get(&self.reports).clone();
                let gist = |JobRecord { job, .. }: &JobRecord| {
                    (job.state, job.progress.parks, job.progress.parked_until)
                };
                let before = gist(&self.saved_jobs[&attempt.job]);
                self.fleet.report_progress(&self.nodes[node].name, &attempt, progress, now);
                self.schedule();
                assert_eq!(gist(&self.saved_jobs[&attempt.job]), before, "an old report changed a job");
            }
            Event::Cancel(_) | Event::Report(..) | Event::Repeat(_) => {}
            Event::Connect { node, passes_canary, lost_its_disk } => {
                self.connect(node.index(self.nodes.len()), passes_canary, lost_its_disk);
            }
            Event::Disconnect(node) => {
                let node = node.get_mut(&mut self.nodes);
                node.session
                    .take()
                    .into_iter()
                    .for_each(|session| self.fleet.disconnect(&node.name, session, now));
            }
            Event::Drain(node, draining) => {
                let node = node.get_mut(&mut self.nodes);
                node.draining = draining;
                self.fleet.set_draining(&node.name, draining);
            }
            Event::Revoke(node) => {
                let node = node.get_mut(&mut self.nodes);
                node.revoked = true;
                self.fleet.revoke(&node.name, now);
            }
            Event::Wait(seconds) => self.now += SignedDuration::from_secs(seconds),
            Event::RestartHub => {
                self.nodes.iter_mut().for_each(|node| node.session = None);
                let saved = Saved {
                    nodes: self.saved_nodes.clone().into_iter().collect(),
                    jobs: self.saved_jobs.values().filter(|record| record.is_active()).cloned().collect(),
                    last_sequence: self.saved_jobs.len() as i64,
                    bookings: self
                        .saved_jobs
                        .values()
                        .flat_map(|record| {
                            record
                                .spending
                                .bookings
                                .iter()
                                .map(|booking| (record.job.team.clone(), booking.clone()))
                        })
                        .collect(),
                    teams: Vec::from_iter(self.fleet.team_budgets.iter().map(|(name, budget)| {
                        (name.clone(), TeamLimits { share: 1, daily_budget: Some(*budget) })
                    })),
                };
                self.fleet = Fleet::restore(saved, self.settings.clone(), now);
            }
        }
        self.schedule();
    }

    fn submit(&mut self, person: &str, spec: JobSpec) -> Result<JobId, String> {
        self.counter += 1;
        let submitter = Name::from_hint(person);
        let id = JobId::for_request(&submitter, &self.counter.to_string());
        let earlier = spec.after.as_ref().map(|earlier| &self.saved_jobs[earlier]);
        self.waited.extend(earlier.filter(|earlier| !earlier.job.state.has_ended()).map(|_| id.clone()));
        self.fleet
            .submit(submission(id, submitter, spec), earlier, self.now)
            .map(|job| job.id)
            .map_err(|refusal| refusal.to_string())
    }

    fn work(&mut self, (attempt, node): (AttemptId, usize), tokens: u64, park: Option<i64>) {
        let latest = self.reports.iter().rfind(|(reported, ..)| *reported == attempt);
        let mut progress = latest.map(|(.., progress)| progress.clone()).unwrap_or_default();
        let mut run = progress.runs.pop_if(|run| run.finished_at.is_none()).unwrap_or(Run {
            step: 0,
            round: 0,
            place: Place::Container,
            checked_commit: None,
            started_at: self.now,
            finished_at: None,
            exit_code: None,
            usage: Usage::default(),
            tests: None,
        });
        run.usage.count(Some("dear"), Tokens { output: tokens, ..Tokens::default() });
        progress.runs.push(Run { finished_at: park.map(|_| self.now), ..run });
        progress.parks += u32::from(park.is_some());
        progress.parked_until = park.map(|seconds| self.now + SignedDuration::from_secs(seconds));

        let (name, record) = (&self.nodes[node].name, &self.saved_jobs[&attempt.job]);
        let is_current = record.attempt() == attempt && record.assigned_node() == Some(name);
        assert_eq!(self.fleet.report_progress(name, &attempt, progress.clone(), self.now), is_current);
        if is_current {
            *self.tokens_by_day.entry(self.now.as_second() / DAY).or_default() += tokens;
            *self.tokens_by_job.entry(attempt.job.clone()).or_default() += tokens;
        }
        self.reports.push((attempt, node, progress));
    }

    fn connect(&mut self, node: usize, passes_canary: bool, lost_its_disk: bool) {
        let (node, session) = (&mut self.nodes[node], Session(self.counter));
        node.attempts.retain(|_| !lost_its_disk);
        let greeting = NodeHello {
            warm_repositories: Default::default(),
            features: muster_common::fleet::feature::Feature::all(),
            version: String::new(),
            labels: gpu_label(node.machine.has_gpu),
            offered: node.machine.size,
            repositories: BTreeSet::new(),
            secrets: BTreeSet::new(),
            attempts: node.attempts.iter().cloned().collect(),
        };
        assert_eq!(self.fleet.connect(&node.name, session, greeting, self.now), !node.revoked);
        (node.session, node.passes_canary) = (Some(session), passes_canary);
        self.fleet.attest(&node.name, session, node.attestation(), self.now);
    }

    fn report(&mut self, node: usize, attempt: AttemptId, ending: Ending) {
        let (node, record) = (&mut self.nodes[node], &self.saved_jobs[&attempt.job]);
        let is_current = record.attempt() == attempt && record.assigned_node() == Some(&node.name);
        node.attempts.remove(&attempt);
        let report = Report { attempt, exit: Exit { ending, code: 0, reason: None }, work: Work::default() };
        assert_eq!(
            self.fleet.finish(&node.name, report, None, self.now),
            is_current,
            "only the current attempt counts"
        );
    }

    fn schedule(&mut self) {
        let changes = self.fleet.schedule(self.now);
        self.saved_nodes.extend(changes.nodes);
        let (mut placed, mut woken) = (Vec::new(), Vec::new());
        for super::ChangedJob { record, stored } in changes.jobs {
            let before = self.saved_jobs.insert(record.job.id.clone(), (*record).clone());
            check_stored(stored, before.as_ref(), &record);
            assert!(before.as_ref().is_none_or(JobRecord::is_active), "a job changed after its end");
            if record.job.attempt > before.as_ref().map_or(0, |before| before.job.attempt) {
                placed.push(record);
            } else if record.job.state == JobState::Running {
                woken.extend(before.filter(|before| before.job.state == JobState::Paused).zip(Some(record)));
            }
        }
        for (name, desired) in changes.desired {
            let number = self.nodes.iter().position(|node| node.name == name).unwrap();
            for record in desired.iter().flat_map(|desired| &desired.jobs) {
                assert_eq!(**record, self.saved_jobs[&record.job.id], "a node was told what is not saved");
                if record.assignment == AssignmentState::Assigned
                    && self.nodes[number].attempts.insert(record.attempt())
                {
                    self.runs.push((record.attempt(), number));
                    self.fleet.accept(&name, &record.attempt());
                }
            }
        }
        placed.iter().for_each(|record| self.check_placement(record));
        woken.iter().for_each(|(before, record)| self.check_waking(before, record));
        self.check_books();
        self.check_jobs();
        if !placed.is_empty() {
            self.schedule();
        }
    }

    /// Mends every node and lets every job run. Only those that fit nowhere may be left.
    fn run_to_the_end(&mut self) {
        self.apply(Event::Wait(DAY));
        for number in 0..self.nodes.len() {
            self.counter += 1;
            self.nodes[number].draining = false;
            self.fleet.set_draining(&self.nodes[number].name, false);
            self.connect(number, true, false);
            self.schedule();
        }
        while let Some((number, attempt)) = self
            .nodes
            .iter()
            .enumerate()
            .find_map(|(number, node)| Some((number, node.attempts.first()?.clone())))
        {
            self.report(number, attempt, Ending::Exited);
            self.schedule();
        }
        for record in self.saved_jobs.values().filter(|record| record.is_active() && !record.is_waiting) {
            assert!(!self.nodes.iter().any(|node| !node.revoked && node.suits(record)), "a job was starved");
            assert!(self.fleet.refusal(record).is_some());
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(2), ..Default::default() })]

    #[test]
    fn the_invariants_hold_after_every_step(
        machines in machines(),
        max_agents in prop::option::of(1..4u32),
        budget in prop::option::of(3..30u64),
        events in events(),
    ) {
        let mut world = World::new(machines, settings(max_agents, budget));
        events.into_iter().for_each(|event| world.apply(event));
        world.run_to_the_end();
    }
}

/// The store leaves columns as they are on the word of `stored`.
fn check_stored(stored: Option<super::Stage>, before: Option<&JobRecord>, record: &JobRecord) {
    assert!(stored.is_none() || stored == before.map(JobRecord::stage), "{stored:?} is not on disk");
    assert!(
        stored != Some(record.stage()) || before.is_some_and(|before| before.job.node == record.job.node)
    );
}
