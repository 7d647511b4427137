//! Each limit, and what is said to whoever goes past it.

use crate::lab::{Kind, Lab, Repo, assert_has, components, entries, eventually, grpc, text, until};
use muster_common::base::home::Daemon;
use muster_common::client::connect;
use muster_proto::v1::enrolment_client::EnrolmentClient;
use muster_proto::v1::fleet_client::FleetClient;
use muster_proto::v1::jobs_client::JobsClient;
use muster_proto::v1::repositories_client::RepositoriesClient;
use muster_proto::v1::{self as proto};
use std::io::Read;
use std::process::Stdio;
use tonic::Code;

#[test]
fn a_spec_that_is_too_large_is_refused_by_the_command_line_and_by_the_hub() {
    let lab = Lab::new();
    let (hub, word) = (lab.hub(), "x".repeat(100_000));
    let arguments = [&["run", "--no-repo", "--queue", "--", "echo"][..], &[word.as_str(); 11]].concat();
    hub.muster(&arguments).exits(2).says("exceed 1 MiB");
    let spec = proto::JobSpec { env: [("LARGE".into(), word.repeat(11))].into(), ..Default::default() };
    let refusal = grpc::block_on(async {
        let request = proto::SubmitRequest { spec: Some(spec), ..Default::default() };
        JobsClient::new(grpc::channel(&grpc::login(&hub))).submit(request).await.unwrap_err()
    });
    assert_has(refusal.message(), "exceed 1 MiB");
}

on_both_executors!(past_its_log_limit_a_job_runs_on_and_its_log_keeps_both_ends);

fn past_its_log_limit_a_job_runs_on_and_its_log_keeps_both_ends(kind: Kind) {
    let lab = Lab::new();
    lab.machine("hub").configure("max_log_size = '1MiB'");
    let (hub, _node, repo) = lab.fleet(kind, &[]);
    let job =
        repo.job(&["--check", "echo checked"], "echo first; head -c 5000000 /dev/zero; echo last; touch new");
    assert_eq!(repo.changes(&job), ["A new"]);
    let log = hub.muster(&["logs", text(&job["id"])]).exits(0).says("`max_log_size` of 1.0 MiB");
    assert!(log.stdout.starts_with("first\n\0") && log.stdout.ends_with("\0last\nchecked\n"));
    assert!(log.stdout.len() <= (1 << 20) + (65 << 10));
    let left_out = "first\nlast\nchecked\n".len() + 5_000_000 - log.stdout.len();
    log.says(&format!("{left_out} bytes of output are left out"));
    hub.ok(&["receipt", text(&job["id"])]);
}

#[test]
fn a_result_that_is_too_large_stays_on_its_node_though_the_next_daemon_must_see_to_that() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    lab.machine("hub").configure("max_result_size = '1MiB'");
    let (hub, node, repo) = lab.fleet(kind, &[]);
    node.shell("cd $MUSTER_HOME/node; rmdir kept; touch kept");
    let job = hub.ended(&repo.detach(&[], "head -c 8000000 /dev/urandom > large"), "failed");
    let kept = node.state.join(format!("node/kept/{}-1/tree", text(&job["id"])));
    assert_has(text(&job["reason"]), "it takes 7.6 MiB, and the hub's `max_result_size` is 1.0 MiB");
    assert_has(text(&job["reason"]), kept.to_str().unwrap());
    node.kill(muster_common::base::home::Daemon::Node);
    node.shell("rm $MUSTER_HOME/node/kept");
    node.start_node(&kind.flags());
    until("the file is kept", || kept.join("large").metadata().is_ok_and(|file| file.len() == 8_000_000));
}

#[test]
fn a_repository_cannot_grow_past_its_limit_whatever_the_sender_announces() {
    let lab = Lab::new();
    lab.machine("hub").configure("max_repository_size = '2MiB'");
    let hub = lab.hub();
    let repo = Repo::new(&hub, "repo");
    repo.commit("head -c 1500000 /dev/urandom > one");
    repo.detach(&["--queue"], "true");
    repo.shell("head -c 1500000 /dev/urandom > two");
    let refusal = "1.4 MiB more would take the repository past the hub's `max_repository_size` of 2.0 MiB";
    repo.run(&["--queue", "--dirty"], "true").exits(125).says(refusal);
    let commit = repo.commit("true");
    repo.run(&["--queue"], "true").exits(125).says(refusal);

    let repository =
        entries(&hub.state.join("hub/cache"))[0].file_name().unwrap().to_str().unwrap().to_owned();
    let header = Some(proto::PackHeader { repository, commit, size: 1, ..Default::default() });
    let endless = std::iter::repeat(proto::PushPackRequest { header, data: vec![0; 100_000] });
    let refusal = grpc::block_on(async {
        let mut client = RepositoriesClient::new(grpc::channel(&grpc::login(&hub)));
        client.push_pack(tokio_stream::iter(endless)).await.unwrap_err()
    });
    assert_has(refusal.message(), "max_repository_size");
    until("nothing of it is left", || entries(&hub.state.join("hub/blobs/incoming")).is_empty());
}

#[test]
fn a_full_queue_refuses_a_job_until_one_has_left_it() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    lab.machine("hub").configure("max_queued_jobs = 2");
    let (hub, _node, repo) = lab.fleet(kind, &["--slots", "1"]);
    hub.await_job(&repo.detach(&[], "sleep 300"), "running");
    let [queued, _] = [(); 2].map(|()| repo.detach(&[], "true"));
    repo.run(&["--detach"], "true").exits(125).says("the queue is full, at the hub's `max_queued_jobs` of 2");
    hub.ok(&["cancel", &queued]);
    repo.detach(&[], "true");
}

#[test]
fn a_caller_who_asks_too_often_is_refused_and_nobody_else_is() {
    let lab = Lab::new();
    lab.machine("hub").configure("max_request_rate = 2");
    let hub = lab.hub();
    let viewer = lab.person(&hub, "auditor", "viewer");
    let (answered, refusal) = grpc::block_on(async {
        let (mut client, mut answered) = (FleetClient::new(grpc::channel(&grpc::login(&viewer))), 0);
        loop {
            match client.get_status(proto::GetStatusRequest {}).await {
                Ok(_) => answered += 1,
                Err(refusal) => break (answered, refusal),
            }
        }
    });
    assert!(answered >= 15 && refusal.code() == Code::ResourceExhausted, "{answered}: {refusal}");
    assert_has(refusal.message(), "2 a second from each caller");
    hub.ok(&["jobs"]);
    until("the caller is served again", || viewer.muster(&["jobs"]).code == 0);
}

#[test]
fn an_address_that_guesses_tokens_must_wait() {
    let lab = Lab::new();
    let hub = lab.hub();
    let token = hub.token(&["--role", "viewer"]);
    let (guesses, refusal) = grpc::block_on(async {
        let mut client = EnrolmentClient::new(connect::anonymous(&grpc::login(&hub).hub).unwrap());
        for guesses in 0.. {
            let request = proto::EnrolRequest { secret: vec![0; 16], ..Default::default() };
            let refusal = client.enrol(request).await.unwrap_err();
            if refusal.code() != Code::Unauthenticated {
                return (guesses, refusal);
            }
        }
        unreachable!()
    });
    assert!(guesses >= 20 && refusal.code() == Code::ResourceExhausted, "{guesses}: {refusal}");
    assert_has(refusal.message(), "too many bad tokens have come from 127.0.0.1");
    hub.ok(&["jobs"]);
    let person = lab.machine("person");
    until("a good token is taken", || person.muster(&["login", &token]).code == 0);
}

#[test]
fn a_reader_that_reads_nothing_does_not_hold_up_the_job() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _node, repo) = lab.fleet(kind, &[]);
    let mut command = repo.command(&["run", "--", "head", "-c", "40000000", "/dev/zero"]);
    let mut run = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let id = eventually("there is a job", || hub.json(&["jobs"])[0]["id"].as_str().map(str::to_owned));
    hub.ended(&id, "succeeded");
    assert!(run.try_wait().unwrap().is_none());
    assert_eq!(run.stdout.take().unwrap().read_to_end(&mut Vec::new()).unwrap(), 40_000_000);
    assert!(run.wait().unwrap().success());
}

/// Submitting this many would take minutes, so the one job that there is gets copied.
const COPY_THE_JOB: &str = "
import json, sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.row_factory = sqlite3.Row
row = dict(database.execute('SELECT * FROM jobs').fetchone())
record = json.loads(row['record'])
for number in range(2, int(sys.argv[2]) + 1):
    row['id'] = record['job']['id'] = f'{number:012}'
    row['sequence'] = record['sequence'] = number
    row['record'] = json.dumps(record)
    database.execute(f'INSERT INTO jobs VALUES ({\", \".join(\"?\" * len(row))})', list(row.values()))
database.commit()
";

#[test]
fn a_list_of_jobs_is_longer_than_any_message() {
    let (python, lab) = (need!(components::system_program("python3")), Lab::new());
    let (jobs, padding) = if components::is_full_run() { (50_000, 10) } else { (1000, 10_000) };
    let hub = lab.hub();
    hub.ok(&["cancel", &hub.detach(&["--no-repo", "--queue"], &"x".repeat(padding))]);
    hub.kill(Daemon::Hub);
    let database = hub.state.join("hub/hub.db");
    components::output_of(&python, &["-c", COPY_THE_JOB, database.to_str().unwrap(), &jobs.to_string()])
        .unwrap();
    hub.start_hub();
    // Unoptimised, and with its share of two busy cores, a list of 50,000 takes minutes.
    let list = |words: &[&str]| hub.begin(words).finish_within(std::time::Duration::from_mins(10)).exits(0);
    assert_eq!(list(&["jobs"]).stdout.lines().count(), 1 + jobs);
    let listed = list(&["jobs", "--json"]);
    assert!(listed.bytes.len() > 8 << 20);
    assert_eq!(listed.json().as_array().unwrap().len(), jobs);
}
