//! Examples of each rule. The generated scenarios are in `fleet/tests`, where they cover leases too.

use super::*;
use muster_common::fleet::posture::{AllowHost, Capability, Isolation};
use muster_common::job::grant::NodeSecret;
use muster_common::job::spec::{JobSpec, Labels};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Default)]
struct Bench {
    scheduler: Scheduler,
    labels: BTreeMap<JobId, String>,
}

fn needs(submitter: &str, spec: JobSpec) -> Needs {
    Needs::of(&spec, &Name::from_hint(submitter), false, &SecretNeeds::default(), &AgentNeeds::default())
}

fn with_cpus(cpus: u64) -> JobSpec {
    JobSpec { millicpus: Some(cpus * 1000), ..JobSpec::default() }
}

impl Bench {
    fn node(&mut self, name: &str, slots: u32, cpus: u64) {
        let offer = Offer {
            capabilities: [Capability::Sandbox, Capability::CpuLimit].into(),
            size: Resources { slots, millicpus: cpus * 1000, memory_bytes: 0 },
            ..Offer::default()
        };
        self.scheduler.set_node(&Name::from_hint(name), Some(offer), None);
    }

    fn submit(&mut self, label: &str, needs: Needs, repository: Option<RepositoryId>) {
        let job = JobId::for_request(&needs.submitter, label);
        self.labels.insert(job.clone(), label.to_owned());
        self.scheduler.enqueue(
            needs,
            self.labels.len() as i64,
            Waiting { job, has_caches: label.ends_with("cached"), repository },
        );
    }

    fn finish(&mut self, node: &str, cpus: u64) {
        self.scheduler
            .vacate(&Name::from_hint(node), Resources { slots: 1, millicpus: cpus * 1000, memory_bytes: 0 });
    }

    /// Each as `job@node`.
    fn place(&mut self) -> Vec<String> {
        self.scheduler
            .place()
            .iter()
            .map(|placed| format!("{}@{}", self.labels[&placed.job], placed.node))
            .collect()
    }
}

#[test]
fn priority_comes_first_and_then_submitters_take_turns() {
    let mut bench = Bench::default();
    for label in ["a1", "a2", "a3", "b1", "b2"] {
        bench.submit(label, needs(&label[..1], JobSpec::default()), None);
    }
    bench.submit("urgent", needs("c", JobSpec { priority: 1, ..JobSpec::default() }), None);
    bench.node("n", 1, 1);
    for expected in ["urgent@n", "a1@n", "b1@n", "a2@n", "b2@n", "a3@n"] {
        assert_eq!(bench.place(), [expected]);
        bench.finish("n", 0);
    }
}

#[test]
fn a_node_that_has_the_repository_is_preferred_while_it_has_room() {
    let mut bench = Bench::default();
    let repository = RepositoryId::random();
    bench.node("cold", 2, 1);
    bench.node("warm", 2, 1);
    bench.scheduler.set_repositories(&Name::from_hint("warm"), [repository.clone()].into(), [].into());
    for label in ["1", "2", "3"] {
        bench.submit(label, needs("a", JobSpec::default()), Some(repository.clone()));
    }
    assert_eq!(bench.place(), ["1@warm", "2@warm", "3@cold"]);
}

#[test]
fn a_job_with_caches_prefers_a_node_that_has_them_to_a_less_busy_one() {
    let (mut bench, repository) = (Bench::default(), RepositoryId::random());
    for (name, slots, is_warm) in [("large", 9, false), ("warm", 1, true)] {
        bench.node(name, slots, 1);
        let warm = is_warm.then(|| repository.clone()).into_iter().collect();
        bench.scheduler.set_repositories(&Name::from_hint(name), [repository.clone()].into(), warm);
    }
    for label in ["plain", "cached", "next-cached"] {
        bench.submit(label, needs("a", JobSpec::default()), Some(repository.clone()));
    }
    assert_eq!(bench.place(), ["plain@large", "cached@warm", "next-cached@large"]);
}

#[test]
fn small_jobs_do_not_starve_a_large_one_and_one_that_fits_nowhere_blocks_nothing() {
    let mut bench = Bench::default();
    bench.node("n", 8, 2);
    bench.submit("impossible", needs("a", JobSpec { priority: 9, ..with_cpus(64) }), None);
    bench.submit("s1", needs("b", with_cpus(1)), None);
    bench.submit("s2", needs("b", with_cpus(1)), None);
    assert_eq!(bench.place(), ["s1@n", "s2@n"]);

    bench.submit("large", needs("a", with_cpus(2)), None);
    assert!(bench.place().is_empty());
    bench.submit("s3", needs("c", with_cpus(1)), None);
    bench.submit("weightless", needs("a", JobSpec::default()), None);
    bench.finish("n", 1);
    assert_eq!(bench.place(), ["weightless@n"]);
    let small = needs("c", with_cpus(1));
    assert_eq!(bench.scheduler.explain(&small).next().unwrap().1, [Obstacle::ReservedForLargerJob]);

    bench.finish("n", 1);
    assert_eq!(bench.place(), ["large@n"]);
    bench.finish("n", 2);
    assert_eq!(bench.place(), ["s3@n"]);
}

#[test]
fn any_isolation_takes_a_sandbox_when_there_is_one() {
    let mut bench = Bench::default();
    let person = Name::from_hint("a");
    let plain = Offer {
        allow_host: AllowHost::only(Some(&person)),
        size: Resources { slots: 9, ..Resources::default() },
        ..Offer::default()
    };
    bench.scheduler.set_node(&Name::from_hint("plain"), Some(plain), None);
    bench.node("safe", 1, 1);
    for label in ["1", "2"] {
        bench.submit(label, needs("a", JobSpec { isolation: Isolation::Any, ..JobSpec::default() }), None);
    }
    bench.submit("stranger", needs("b", JobSpec { isolation: Isolation::Any, ..JobSpec::default() }), None);
    assert_eq!(bench.place(), ["1@safe", "2@plain"]);
}

#[test]
fn a_job_that_no_node_suits_starts_once_one_does() {
    let mut bench = Bench::default();
    bench.node("small", 1, 1);
    bench.submit("large", needs("a", with_cpus(4)), None);
    assert!(bench.place().is_empty());
    bench.node("small", 1, 4);
    assert_eq!(bench.place(), ["large@small"]);
}

/// Each bit of `traits` says whether it has one thing that a job may need or like.
fn set_varied_node(scheduler: &mut Scheduler, name: &Name, traits: u16, repository: &RepositoryId) {
    let (has, person) = (|bit: u16| traits >> bit & 1 == 1, Name::from_hint("a"));
    let capabilities = [Capability::Sandbox, Capability::Container, Capability::CpuLimit];
    let secret = NodeSecret { owner: person.clone(), name: "KEY".parse().unwrap() };
    let offer = Offer {
        capabilities: (0..).zip(capabilities).filter(|(bit, _)| has(*bit)).map(|(_, shown)| shown).collect(),
        allow_host: if has(3) { AllowHost::only(Some(&person)) } else { AllowHost::default() },
        labels: gpu(has(4)),
        secrets: has(5).then_some(secret).into_iter().collect(),
        size: Resources { slots: 2, millicpus: if has(6) { 4000 } else { 1000 }, memory_bytes: 0 },
        ..Offer::default()
    };
    scheduler.set_node(
        name,
        (has(7) || has(8)).then_some(offer),
        (has(9) && has(10)).then_some(Obstacle::Offline),
    );
    scheduler.set_repositories(name, has(11).then(|| repository.clone()).into_iter().collect(), [].into());
    if has(12) {
        scheduler.occupy(name, Resources { slots: 1, millicpus: 500, memory_bytes: 0 });
    }
    if has(13) && has(14) && has(15) {
        scheduler.remove_node(name);
    }
}

fn gpu(wanted: bool) -> Labels {
    wanted.then(|| ("gpu".to_owned(), "yes".to_owned())).into_iter().collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(7), ..Default::default() })]

    #[test]
    fn the_index_finds_what_a_look_at_every_node_would(
        changes in prop::collection::vec((0..12u8, any::<u16>()), 0..40),
        isolation in prop::sample::select(&[Isolation::Sandbox, Isolation::Container, Isolation::Host, Isolation::Any][..]),
        [wants_gpu, wants_key, wants_cpus, names_node] in prop::array::uniform4(prop::bool::weighted(0.25)),
        has_repository in any::<bool>(),
    ) {
        let (mut scheduler, repository) = (Scheduler::default(), RepositoryId::random());
        for (number, traits) in changes {
            set_varied_node(&mut scheduler, &Name::from_hint(&format!("n{number}")), traits, &repository);
        }
        let (node, millicpus) = (names_node.then(|| Name::from_hint("n1")), wants_cpus.then_some(1000));
        let mut needs = needs("a", JobSpec { isolation, labels: gpu(wants_gpu), node, millicpus, ..JobSpec::default() });
        needs.secrets.on_node.extend(wants_key.then(|| "KEY".parse().unwrap()));

        let nodes = &scheduler.nodes;
        let fitting = nodes.iter().filter(|(name, node)| node.obstacles(name, &needs).is_empty());
        let best = fitting.min_by_key(|(_, node)| {
            let is_warm = has_repository && node.repositories.contains(&repository);
            (!node.confines(&needs), !is_warm, node.used.slots, Reverse(node.free()))
        });
        let found = nodes.best(&needs, has_repository.then_some(&repository), false);
        prop_assert_eq!(found.map(|(name, _)| name), best.map(|(name, _)| name));
        prop_assert_eq!(nodes.any_suits(&needs), nodes.iter().any(|(name, node)| node.suits(name, &needs)));
        let could_ever = scheduler.explain(&needs).any(|(_, obstacles)| !obstacles.iter().any(Obstacle::is_lasting));
        prop_assert!(could_ever || !scheduler.could_ever_place(&needs));
    }
}

fn of_team(team: &str, priority: i32) -> Needs {
    Needs { team: Some(Name::from_hint(team)), ..needs(team, JobSpec { priority, ..JobSpec::default() }) }
}

/// How many of the placements went to the team `a`, and how many to `b`.
fn split(placed: &[String]) -> [usize; 2] {
    ['a', 'b'].map(|team| placed.iter().filter(|job| job.starts_with(team)).count())
}

#[test]
fn teams_get_slots_by_their_shares_whatever_their_priorities_and_numbers() {
    let mut bench = Bench::default();
    bench.scheduler.set_share(&Name::from_hint("b"), 3);
    for number in 0..40 {
        let crowd = Needs { submitter: Name::from_hint(&format!("a{number}")), ..of_team("a", 9) };
        bench.submit(&format!("a{number}"), crowd, None);
        bench.submit(&format!("b{number}"), of_team("b", 0), None);
    }
    bench.node("n", 8, 1);
    assert_eq!(split(&bench.place()), [2, 6]);

    // With one slot free at a time, they take turns in the same proportion.
    let mut one_by_one = Vec::new();
    for _ in 0..20 {
        bench.finish("n", 0);
        one_by_one.extend(bench.place());
    }
    assert_eq!(split(&one_by_one), [5, 15]);

    // What still runs counts first.
    bench.scheduler.count_running(&Some(Name::from_hint("b")), 7);
    (0..2).for_each(|_| bench.finish("n", 0));
    assert_eq!(split(&bench.place()), [2, 0]);
}

#[test]
fn a_team_fills_its_own_node_first_and_no_other_team_learns_of_it() {
    let mut bench = Bench::default();
    bench.scheduler.set_team_of_node(&Name::from_hint("own"), Some(&Name::from_hint("a")));
    bench.node("own", 2, 1);
    bench.node("common", 3, 1);
    bench.submit("a1", of_team("a", 0), None);
    assert_eq!(bench.place(), ["a1@own"]);
    (1..5).for_each(|number| bench.submit(&format!("b{number}"), of_team("b", 0), None));
    bench.submit("nobodys", needs("c", JobSpec::default()), None);
    assert_eq!(bench.place(), ["nobodys@common", "b1@common", "b2@common"]);
    let other = of_team("b", 0);
    assert_eq!(Vec::from_iter(bench.scheduler.explain(&other).map(|(node, _)| node.as_str())), ["common"]);
}

#[test]
fn a_teams_job_keeps_off_a_shared_node_where_an_outsider_runs_unconfined() {
    let (mut scheduler, node) = (Scheduler::default(), Name::from_hint("n"));
    let offer = Offer {
        capabilities: [Capability::Sandbox].into(),
        allow_host: AllowHost::only(Some(&Name::from_hint("outsider"))),
        size: Resources { slots: 1, ..Resources::default() },
        ..Offer::default()
    };
    scheduler.set_node(&node, Some(offer), None);
    let read_by = |person| Needs { readers: Some([Name::from_hint(person)].into()), ..of_team("a", 0) };
    let job = read_by("member");
    assert_eq!(scheduler.explain(&job).next().unwrap().1, [Obstacle::OpenToOutsider("outsider".into())]);
    assert!(scheduler.could_ever_place(&read_by("outsider")));
}
