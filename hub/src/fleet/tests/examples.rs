//! Cases whose exact figures or words matter, in the world of the generated scenarios.

use super::*;
use muster_common::base::ids::{CommitId, PackId};
use muster_common::job::spec::{Snapshot, SourceManifest};

fn one_node(slots: u32, settings: Settings) -> World {
    let size = Resources { slots, millicpus: 2000, memory_bytes: GIB };
    let machine = Machine { posture: Posture::LinuxDockerLandlock, size, has_gpu: false, has_agent: true };
    let mut world = World::new(vec![machine], settings);
    world.connect(0, true, false);
    world
}

fn agent_job() -> JobSpec {
    JobSpec { steps: vec![agent_step()], ..JobSpec::default() }
}

impl World {
    fn start(&mut self, person: &str, spec: JobSpec) -> JobId {
        let id = self.submit(person, spec).unwrap();
        self.schedule();
        id
    }

    fn spend(&mut self, id: &JobId, tokens: u64, park: Option<i64>) {
        self.work((self.saved_jobs[id].attempt(), 0), tokens, park);
        self.schedule();
    }

    fn end(&mut self, id: &JobId, ending: Ending) {
        self.report(0, self.saved_jobs[id].attempt(), ending);
        self.schedule();
    }

    fn why(&self, id: &JobId) -> String {
        self.fleet.explain(&self.saved_jobs[id], self.now, true).summary
    }
}

#[test]
fn an_attempt_gets_what_is_left_and_none_follows_once_nothing_is() {
    let mut world = one_node(1, settings(None, Some(100)));
    let spec = JobSpec { max_cost: Some(dollars(10)), max_tokens: Some(50), retries: 9, ..agent_job() };
    let id = world.start("owner", spec);
    world.spend(&id, 4, None);
    world.end(&id, Ending::Lost);
    let JobRecord { job, spending, .. } = &world.saved_jobs[&id];
    assert_eq!((job.attempt, spending.max_cost, spending.max_tokens), (2, Some(dollars(6)), Some(46)));
    assert!(job.usage.is_partial() && job.progress.runs.is_empty());
    world.spend(&id, 6, None);
    world.end(&id, Ending::Lost);
    assert_eq!(world.saved_jobs[&id].job.state, JobState::Lost);

    let unlimited = world.start("owner", agent_job());
    assert_eq!(world.saved_jobs[&unlimited].spending.max_cost, Some(dollars(90)));
}

#[test]
fn a_spent_budget_holds_agents_until_midnight_and_across_a_restart() {
    let mut world = one_node(3, settings(None, Some(5)));
    let first = world.start("owner", agent_job());
    world.spend(&first, 5, None);
    assert!(world.saved_jobs[&first].spending.halt.as_ref().unwrap().contains("$5.00"));
    world.apply(Event::RestartHub);
    world.connect(0, true, false);
    let (second, command) = (world.start("owner", agent_job()), world.start("owner", JobSpec::default()));
    assert!(world.why(&second).contains("daily budget") && world.why(&command).contains("running"));
    assert_eq!(world.fleet.next_deadline(), Timestamp::from_second(DAY).ok());

    world.apply(Event::Wait(DAY));
    world.spend(&first, 2, None);
    let bookings = world.saved_jobs[&first].spending.bookings.iter();
    let costs: Vec<_> = bookings.map(|booking| (booking.day.day(), booking.cost.unwrap())).collect();
    assert_eq!(costs, [(1, dollars(5)), (2, dollars(2))]);
    assert_eq!(world.saved_jobs[&second].job.state, JobState::Running);
}

#[test]
fn a_teams_budget_holds_only_its_own_agents_and_across_a_restart() {
    let (mut world, web) = (one_node(4, settings(None, None)), Name::from_hint("web"));
    let limits = |budget| Some(TeamLimits { share: 1, daily_budget: Some(dollars(budget)) });
    world.fleet.set_team(&web, limits(5));
    let (first, others) = (world.start("in-web", agent_job()), world.start("in-api", agent_job()));
    assert_eq!([&first, &others].map(|id| world.saved_jobs[id].spending.max_cost), [Some(dollars(5)), None]);
    world.spend(&others, 50, None);
    world.spend(&first, 5, None);
    assert!(
        world.saved_jobs[&first]
            .spending
            .halt
            .as_ref()
            .unwrap()
            .contains("the team web's daily budget of $5.00")
    );
    assert_eq!(world.saved_jobs[&others].spending.halt, None);

    world.apply(Event::RestartHub);
    world.connect(0, true, false);
    let (second, third) = (world.start("in-web", agent_job()), world.start("in-api", agent_job()));
    assert!(world.why(&second).contains("team web's daily budget") && world.why(&third).contains("running"));
    assert_eq!(world.fleet.next_deadline(), Timestamp::from_second(DAY).ok());
    world.fleet.set_team(&web, limits(7));
    world.schedule();
    assert_eq!(world.saved_jobs[&second].spending.max_cost, Some(dollars(2)));
    assert_eq!(world.saved_jobs[&first].spending.halt, None);
}

#[test]
fn a_slot_goes_to_the_team_that_runs_least() {
    let mut world = one_node(3, settings(None, None));
    let long = [(); 4].map(|()| world.start("in-web", JobSpec::default()));
    let short = [(); 2].map(|()| world.start("in-api", JobSpec::default()));
    world.end(&long[0], Ending::Exited);
    world.end(&short[0], Ending::Exited);
    assert_eq!(
        [&short[1], &long[3]].map(|id| world.saved_jobs[id].job.state),
        [JobState::Running, JobState::Queued]
    );
}

#[test]
fn small_jobs_do_not_starve_a_large_one_that_was_parked() {
    let mut world = one_node(4, settings(None, None));
    let with_cpus = |cpus: u64, spec| JobSpec { millicpus: Some(cpus * 1000), ..spec };
    let large = world.start("owner", with_cpus(2, agent_job()));
    let small = [(); 3].map(|()| world.start("second", with_cpus(1, JobSpec::default())));
    world.spend(&large, 1, Some(30));
    assert!(world.why(&large).ends_with("lasts until 1970-01-01T00:00:30Z"));
    world.apply(Event::Wait(30));
    world.end(&small[0], Ending::Exited);
    assert!(world.why(&large).contains("no room"));
    assert_eq!(world.saved_jobs[&small[2]].job.state, JobState::Queued);
    world.end(&small[1], Ending::Exited);
    assert_eq!(world.saved_jobs[&large].job.state, JobState::Running);
}

#[test]
fn a_held_result_passes_only_to_its_owner_and_stays_held() {
    let mut world = one_node(1, settings(None, None));
    let first = world.start("owner", JobSpec::default());
    let after = |id: &JobId| JobSpec { after: Some(id.clone()), ..JobSpec::default() };
    let (own, strangers) = (world.start("owner", after(&first)), world.start("second", after(&first)));
    let result = Snapshot { pack: PackId::random(), commit: "a".repeat(40).parse::<CommitId>().unwrap() };
    let manifest = SourceManifest { pack: PackId::random(), shallow: Vec::new() };
    let report = Report {
        attempt: world.saved_jobs[&first].attempt(),
        exit: Exit { ending: Ending::Exited, code: 0, reason: None },
        work: Work {
            commit: Some(result.commit.clone()),
            secret_found: Some("a key".into()),
            ..Work::default()
        },
    };
    world.fleet.finish(
        &world.nodes[0].name,
        report,
        Some((result.pack.clone(), manifest.clone())),
        world.now,
    );
    world.schedule();
    assert!(world.saved_jobs[&strangers].job.reason.as_ref().unwrap().contains("only owner or an admin"));

    // It changes nothing, so it passes on what it inherited.
    world.end(&own, Ending::Exited);
    assert!(world.submit("second", after(&own)).unwrap_err().contains("held back"));
    let third = world.start("owner", after(&own));
    let JobRecord { job, manifest: needed, .. } = &world.saved_jobs[&third];
    assert_eq!(
        (&job.inherited, needed, job.work.secret_found.as_deref()),
        (&Some(result), &Some(manifest), Some("a key"))
    );
}
