//! What a hub and a node store grows with what changed, and not with the number of jobs.

use muster_common::base::disk::size_of;
use muster_common::base::home::Daemon;
use serde_json::json;

use crate::lab::{Kind, Lab, Machine, Repo, entries, files_under, text, until};

const ALL: [&str; 3] = ["gc", "--older-than", "1ms"];

fn packs_in(folder: &std::path::Path) -> usize {
    files_under(folder)
        .iter()
        .filter(|file| file.extension().is_some_and(|extension| extension == "pack"))
        .count()
}

fn blobs(hub: &Machine, kind: &str) -> Vec<std::path::PathBuf> {
    files_under(&hub.state.join("hub/blobs").join(kind))
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn packs_are_merged_under_a_running_job_and_every_commit_stays() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &["--slots", "2"]);
    let early = repo.job(&[], "echo work > new");
    let running = repo
        .detach(&[], "until test -e go; do git log -p > /dev/null || exit; sleep 0.1; done; echo late > new");
    for number in 0..30 {
        repo.commit(&format!("echo {number} >> a.txt"));
        repo.run(&[], "true").exits(0);
    }
    let (cache, mirrors) = (hub.state.join("hub/cache"), node.state.join("node/mirrors"));
    until("the packs are few", || {
        blobs(&hub, "packs").len() <= 13 && packs_in(&cache) <= 13 && packs_in(&mirrors) <= 24
    });
    node.let_go(&running);
    assert_eq!(repo.file(&hub.ended(&running, "succeeded"), "new"), "late");

    // A new node and a hub with no cache have only the merged packs to go by.
    hub.kill(Daemon::Hub);
    std::fs::remove_dir_all(&cache).unwrap();
    hub.start_hub();
    lab.node(&hub, "new", kind, &[]);
    let history = "git fsck --no-dangling >&2; git rev-list --count HEAD";
    for (reference, count) in [("HEAD~20", "11\n"), ("HEAD", "31\n")] {
        assert_eq!(repo.run(&["--node", "new", "--ref", reference], history).exits(0).stdout, count);
    }
    assert_eq!(repo.file(&repo.json(&["retry", text(&early["id"])]), "new"), "work");
    hub.ok(&["repo", "rm", text(&early["repository"])]);
    assert_eq!(blobs(&hub, "packs").len(), 0);
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn follow_ups_store_what_they_add_and_go_once_the_last_is_pulled() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _node, repo) = lab.scripted_fleet(kind, "", &[]);
    let mut jobs = vec![hub.ended(
        &repo.ask("scripted", &[], "spend 1; head -c 700000 /dev/urandom | base64 > data"),
        "succeeded",
    )];
    let one = size_of(&hub.state.join("hub/blobs/packs"));
    for number in 0..5 {
        let prompt = format!("spend 1; echo {number} >> data");
        jobs.push(repo.json(&["continue", text(&jobs[number]["id"]), "--check", "test -s data", &prompt]));
    }
    assert!(size_of(&hub.state.join("hub/blobs/packs")) < one + one / 4);
    let beside =
        hub.run(&["--json", "--after", text(&jobs[3]["id"])], "tail -n 3 data > end").exits(0).json();

    // The first result is the base of the one that has not been pulled.
    assert!(repo.file(&jobs[5], "data").ends_with("0\n1\n2\n3\n4"));
    assert_eq!(hub.json(&ALL)[0]["kept"]["uncollected_results"]["count"], 1);
    assert_eq!(repo.file(&beside, "end"), "0\n1\n2");
    assert_eq!((&hub.json(&ALL)[0]["kept"], blobs(&hub, "packs").len()), (&json!({}), 1));
}

#[test]
fn what_a_refused_submit_sent_counts_towards_the_limit_until_it_is_freed() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    need!(crate::lab::components::output_of("git", &["lfs", "version"]));
    let hub = lab.machine("hub");
    hub.configure("max_repository_size = '1MB'");
    hub.start_hub();
    let (_node, repo) = (lab.node(&hub, "worker", kind, &[]), Repo::new(&hub, "repo"));
    repo.commit("git lfs install --local; git lfs track '*.bin'; echo committed > kept.bin; git tag first");
    let unpulled = repo.job(&[], "echo result > result.bin");
    let refused = |why| {
        repo.shell("head -c 400000 /dev/urandom | tee refused.bin > data");
        repo.run(&["--dirty", "--label", "no=node"], "true").exits(125).says(why);
    };
    ["no enrolled node", "no enrolled node", "max_repository_size"].into_iter().for_each(refused);

    hub.muster(&["gc"]).exits(0).says("nothing is old enough");
    let freed = hub.json(&ALL)[0]["freed"].take();
    assert_eq!([&freed["snapshots"]["count"], &freed["lfs_objects"]["count"]], [2, 2]);
    refused("no enrolled node");
    lab.node(&hub, "new", kind, &[]);
    let look = hub.run(&["--after", text(&unpulled["id"]), "--node", "new"], "cat *.bin; git tag");
    assert_eq!(look.exits(0).stdout, "committed\nresult\nfirst\n");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_large_file_goes_through_a_job_its_checks_and_a_pull() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    hub.muster_with_input(&["secret", "set", "KEY"], "a-key-for-a-test").exits(0);
    repo.commit(r"head -c 17M /dev/zero > large; chmod +x large; yes | head -c 17M > lines; printf '* text=auto\nlines eol=crlf' > .gitattributes");
    let check = r#"test -x large; test -z "$(git status --porcelain)"; wc -c < large; wc -c < lines"#;
    let ran = repo.run(&["--check", check], "echo more >> large").exits(0);
    assert_eq!(ran.stdout, format!("{}\n{}\n", (17 << 20) + 5, (17 * 3) << 19));
    let job = hub.json(&["jobs"])[0].take();
    assert_eq!(
        (repo.changes(&job), repo.shell(&format!("git show {}:large | tail -c 5", text(&job["branch"])))),
        (vec!["M large".to_owned()], "more".to_owned())
    );
    assert_eq!(repo.job(&["--secret", "KEY"], "echo $KEY >> large")["held"], "it holds the secret KEY");
    node.await_clean();
    assert_eq!(entries(&node.state.join("node/kept")).len(), 0);
}
