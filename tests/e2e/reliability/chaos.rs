//! Jobs on three nodes, while the hub and the nodes are killed and their links are frozen and cut.

use crate::fakes::relay::Relay;
use crate::fakes::web::Server;
use crate::lab::{Kind, Lab, Machine, Repo, components, grpc, text};
use muster_common::base::home::Daemon;
use muster_proto::v1::jobs_client::JobsClient;
use muster_proto::v1::{JobRequest, JobSpec, SubmitRequest};
use std::time::{Duration, Instant};

const LINES: usize = 3000;

struct Worker {
    machine: Machine,
    flags: Vec<&'static str>,
    link: Relay,
}

/// It calls the counter once, and spreads its output over a second.
fn script(counter: &Server, number: usize) -> String {
    format!(
        "set -e; curl -fsS -o /dev/null http://{}/{number}; echo {number} > number
         for part in 1 2 3 4; do seq {LINES} | sed \"s/^/{number}.$part./\"; sleep 0.25; done
         exit {}",
        counter.host,
        number % 3
    )
}

fn output(number: usize) -> String {
    (1..=4).flat_map(|part| (1..=LINES).map(move |line| format!("{number}.{part}.{line}\n"))).collect()
}

/// As a program would: it asks again, with the same key, until the hub answers.
fn submit(hub: &Machine, spec: JobSpec, number: usize) -> String {
    grpc::block_on(async {
        let mut client = JobsClient::new(grpc::channel(&grpc::login(hub)));
        let request = SubmitRequest { spec: Some(spec), request_key: number.to_string(), queue: true };
        loop {
            match client.submit(request.clone()).await {
                Ok(job) => return job.into_inner().id,
                Err(status) => assert!(muster_common::client::connect::is_transient(&status), "{status}"),
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    })
}

/// The delays are the input here.
fn do_harm(random: &mut fastrand::Rng, turn: usize, hub: &Machine, workers: &[Worker]) {
    let Worker { machine, flags, link } = &workers[random.usize(..workers.len())];
    let outage = Duration::from_millis(random.u64(..1500));
    match turn % 4 {
        0 => {
            hub.kill(Daemon::Hub);
            std::thread::sleep(outage);
            hub.start_hub();
        }
        1 => {
            machine.kill(Daemon::Node);
            std::thread::sleep(outage);
            machine.start_node(flags);
        }
        2 => {
            link.freeze();
            // Now and then for long enough that both ends give up on the connection.
            std::thread::sleep(if turn % 40 == 22 { Duration::from_secs(16) } else { outage });
            link.heal();
        }
        _ => {
            link.cut();
            std::thread::sleep(outage);
            link.heal();
        }
    }
    std::thread::sleep(Duration::from_millis(random.u64(200..2000)));
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn no_job_is_lost_or_runs_twice_and_every_log_is_exact() {
    let kinds = [need!(Kind::docker()), need!(Kind::host()), Kind::Host];
    let jobs = if components::is_full_run() { 300 } else { 36 };
    let seed = std::env::var("CHAOS_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (lab, counter) = (Lab::new(), Server::plain("127.0.0.2", None));
    let hub = lab.hub();
    let repo = Repo::new(&hub, "repo");
    let workers = [0, 1, 2].map(|index| {
        let (name, flags) =
            (format!("node-{index}"), [&kinds[index].flags()[..], &["--slots", "2"]].concat());
        let (machine, link) = lab.joined_through_relay(&hub, &name);
        machine.start_node(&flags);
        hub.await_node(&name, "ready");
        Worker { machine, flags, link }
    });
    let first = text(&repo.job(&["--allow", &counter.host], "true")["id"]).to_owned();
    let model = grpc::block_on(async {
        let mut client = JobsClient::new(grpc::channel(&grpc::login(&hub)));
        client.get(JobRequest { id: first }).await.unwrap().into_inner().spec.unwrap()
    });

    let (mut random, began, mut turn) = (fastrand::Rng::with_seed(seed), Instant::now(), 0);
    let ids: Vec<String> = std::thread::scope(|scope| {
        let submitter = scope.spawn(|| {
            let one = |number| {
                let mut spec = model.clone();
                spec.steps[0].command[2] = script(&counter, number);
                std::thread::sleep(Duration::from_millis(200));
                submit(&hub, spec, number)
            };
            (0..jobs).map(one).collect()
        });
        while !submitter.is_finished() || counter.requests().len() < jobs || turn < 8 {
            assert!(
                began.elapsed() < Duration::from_secs(10 * jobs as u64),
                "the fleet is stuck: {}",
                hub.ok(&["jobs"])
            );
            do_harm(&mut random, turn, &hub, &workers);
            turn += 1;
            let ended = hub.json(&["status"])["jobs"].take();
            if submitter.is_finished() && ended["queued"].is_null() && turn >= 8 {
                break;
            }
        }
        submitter.join().unwrap()
    });

    for (number, id) in ids.iter().enumerate() {
        let job = hub.muster(&["wait", "--json", id]).exits(number as i32 % 3).json();
        assert!(hub.muster(&["logs", id]).exits(0).stdout == output(number), "the log of {id} is not exact");
        assert_eq!(repo.file(&job, "number"), number.to_string());
    }
    let mut counted: Vec<usize> =
        counter.requests().iter().map(|request| request.path()[1..].parse().unwrap()).collect();
    counted.sort();
    assert_eq!(counted, Vec::from_iter(0..jobs));
    assert_eq!(hub.json(&["jobs"]).as_array().unwrap().len(), jobs + 1);
    workers.iter().for_each(|worker| worker.machine.await_clean());
}
