//! The main job: from a checkout, to a node, and back as a branch.

use crate::lab::{Kind, Lab, Repo, assert_has, components, text};
use muster_common::base::home::Daemon;
use serde_json::json;

#[test]
fn a_job_on_this_repository_runs_on_each_executor_and_comes_back_as_a_branch() {
    let (docker, host, project) = (need!(Kind::docker()), need!(Kind::host()), env!("CARGO_MANIFEST_DIR"));
    need!(components::output_of("git", &["-C", project, "rev-parse", "HEAD"]));
    let lab = Lab::new();
    let hub = lab.hub();
    let nodes =
        [("boxed", docker), ("bare", host)].map(|(name, kind)| (name, kind, lab.node(&hub, name, kind, &[])));
    let repo = Repo::made_by(&hub, "muster", &format!("git clone -q --no-local '{project}' muster"));
    let head =
        repo.shell("echo mine >> LICENSE; git add LICENSE; echo untracked > scratch; git rev-parse HEAD");
    let working_state = || {
        repo.shell(
            "git rev-parse HEAD; cat .git/HEAD; sha256sum .git/index LICENSE scratch Cargo.toml; ls -A",
        )
    };

    for (name, kind, node) in nodes {
        let (everything, before) = (repo.fingerprint(), working_state());
        let script = "set -e; test ! -e scratch; git status --porcelain; echo hello > NOTE.md; git add NOTE.md
                      git commit -qm 'Add a note'; echo more >> Cargo.toml; rm clippy.toml; git branch --show-current";
        let ran = repo.run(&["--node", name], script).exits(0).says("uncommitted changes");
        let job = hub.json(&["jobs"])[0].clone();
        let id = text(&job["id"]);
        assert_eq!(ran.stdout, format!("muster/{id}\n"));
        let first_line = hub.muster(&["logs", id]).stderr.lines().next().unwrap().to_owned();
        [&format!("runs on {name}"), "confined by Landlock", kind.posture()]
            .iter()
            .for_each(|part| assert_has(&first_line, part));
        assert_eq!(
            (&job["node"], &job["posture"], &job["base_commit"]),
            (&json!(name), &json!(kind.posture()), &json!(head))
        );
        assert_eq!(repo.fingerprint(), everything, "running a job changed the repository");

        assert_eq!(repo.changes(&job), ["M Cargo.toml", "A NOTE.md", "D clippy.toml"]);
        let history = repo.shell(&format!("git log --format='%an <%ae> %cn: %s' {head}..muster/{id}"));
        let by = "Test Submitter <submitter@example.com> Test Submitter";
        assert!(
            history.starts_with(&format!("{by}: Run set -e; "))
                && history.ends_with(&format!("…\n{by}: Add a note")),
            "{history}"
        );
        assert_eq!(working_state(), before, "pulling changed the checkout");

        std::fs::write(lab.path("patch"), hub.muster(&["diff", &id[..5]]).exits(0).bytes).unwrap();
        let apply = format!(
            "git read-tree {head}; git apply --cached {}; git write-tree",
            lab.path("patch").display()
        );
        let patched = repo.with_env("GIT_INDEX_FILE", lab.path("index").to_str().unwrap()).shell(&apply);
        assert_eq!(patched, repo.shell(&format!("git rev-parse muster/{id}^{{tree}}")));
        assert_has(&hub.ok(&["diff", id, "--stat"]), "3 files changed");
        assert_eq!(
            hub.json(&["diff", id])[1],
            json!({"path": "NOTE.md", "status": "added", "additions": 1, "deletions": 0})
        );
        node.await_clean();
    }
}

#[test]
fn the_first_runs_start_one_hub_between_them_and_down_and_up_lose_nothing() {
    need!(Kind::host());
    let lab = Lab::new();
    let repo = Repo::new(&lab.machine_of("laptop", components::ordinary_user()), "repo");
    let runs = [(); 3].map(|()| repo.begin(&["run", "--", "sh", "-c", "echo hello > NOTE.md"]));
    let said: String = runs.map(|run| run.finish().exits(0).stderr).concat();
    assert_eq!(said.matches("no hub is configured").count(), 1);
    assert_has(&said, "using the host sandbox, because no image is configured");
    let status = repo.json(&["status"]);
    assert_eq!((&status["nodes"], &status["jobs"]), (&json!({"ready": 1}), &json!({"succeeded": 3})));

    repo.muster(&["down"]).exits(0).says("stopped the node and the hub");
    assert_eq!([Daemon::Hub, Daemon::Node].map(|daemon| repo.home().running(daemon)), [None, None]);
    repo.muster(&["jobs"]).exits(0).says("the hub is not running, so this starts it");
    assert_eq!(repo.json(&["up"]), status, "the port, the node and the jobs are the same");
    assert_eq!(repo.file(&repo.json(&["jobs"])[0], "NOTE.md"), "hello");
}

#[test]
fn up_takes_docker_when_an_engine_answers_and_an_image_is_configured() {
    let (image, _) = (need!(components::image()), need!(Kind::host()));
    let lab = Lab::new();
    let machine = lab.machine("laptop");
    let no_engine = machine.with_env("DOCKER_HOST", &format!("unix://{}", lab.path("absent").display()));
    no_engine
        .muster(&["up", "--image", image])
        .exits(0)
        .says("using the host sandbox, because no Docker Engine answers");
    no_engine.muster(&["up", "--image", image, "--executor", "docker"]).exits(125).says("quarantined");
    machine
        .muster(&["up", "--executor", "auto", "--slots", "3"])
        .exits(0)
        .says("using the docker executor, because Docker Engine");
    let nodes = machine.json(&["nodes"]);
    assert_eq!((nodes.as_array().unwrap().len(), &nodes[0]["offered"]["slots"]), (1, &json!(3)));
    assert_eq!(machine.job(&["--no-repo"], "true")["posture"], "linux_docker_landlock");
    let unconfined =
        machine.run(&["--no-repo", "--isolation", "host"], "echo $HOME").exits(0).says("unconfined");
    assert_eq!(unconfined.stdout.trim(), machine.user_home.to_str().unwrap());
}

#[test]
fn up_keeps_the_running_nodes_flags_and_the_node_logs_why_it_chose_its_executor() {
    let (image, _) = (need!(components::image()), need!(Kind::host()));
    let lab = Lab::new();
    let machine = lab.machine("laptop");
    machine.ok(&["up", "--image", image]);
    let log = std::fs::read_to_string(machine.home().log_file(Daemon::Node)).unwrap();
    assert_has(&log, "using the docker executor, because Docker Engine");
    let after = |flags: &[&str]| {
        machine.ok(&[&["up"], flags].concat());
        let node = &machine.json(&["nodes"])[0];
        json!([node["posture"], node["offered"]["slots"], node["labels"]["gpu"]])
    };
    assert_eq!(after(&["--slots", "7"]), json!(["linux_docker_landlock", 7, null]));
    assert_eq!(after(&["--executor", "host"]), json!(["linux_landlock", 7, null]));
    assert_eq!(after(&["--listen", "127.0.0.1:0"]), json!(["linux_landlock", 7, null]));

    machine.kill(Daemon::Node);
    machine.start_node(&["--label", "gpu=yes"]);
    assert_eq!(after(&["--slots", "5"]), json!(["linux_landlock", 5, "yes"]));
}

on_both_executors!(exit_codes_are_the_jobs_own_or_a_shells, output_is_live_and_byte_exact);

fn exit_codes_are_the_jobs_own_or_a_shells(kind: Kind) {
    let lab = Lab::new();
    let (_, _, repo) = lab.fleet(kind, &[]);
    let failed = repo.run(&["--json"], "echo half > done; exit 7").exits(7).json();
    assert_eq!(
        (&failed["state"], &failed["exit_code"], &failed["attempt"]),
        (&json!("failed"), &json!(7), &json!(1))
    );
    assert_eq!(
        failed["usage"],
        json!({"input_tokens": null, "cached_input_tokens": null, "output_tokens": null, "cost_usd": null, "partial": false})
    );
    let times = ["submitted_at", "started_at", "finished_at"]
        .map(|name| text(&failed[name]).parse::<jiff::Timestamp>().unwrap());
    assert!(times.is_sorted());
    assert_eq!(repo.changes(&failed), ["A done"]);
    repo.muster(&["wait", text(&failed["id"])]).exits(7);

    repo.muster(&["run", "--", "no-such-program"]).exits(127).says("`no-such-program`: command not found");
    repo.muster(&["run", "--", "./a.txt"]).exits(126).says("cannot be run");
    repo.run(&[], "kill -9 $$").exits(137).says("killed by signal 9");
    repo.run(&[], "exit 137").exits(137).says("exited with code 137");

    let unchanged = repo.job(&[], "touch a.txt");
    assert!(unchanged["result_commit"].is_null());
    repo.muster(&["pull", text(&unchanged["id"])]).exits(0).says("changed nothing");
    assert_eq!(repo.ok(&["diff", text(&unchanged["id"])]), "");
}

fn output_is_live_and_byte_exact(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, _) = lab.fleet(kind, &[]);
    let script = r"cat; printf 'a\377\rb'; printf warning >&2; until [ -e go ]; do sleep 0.05; done
                   head -c 20000000 /dev/zero; printf END";
    let run = hub.begin(&["run", "--no-repo", "--", "sh", "-c", script]);
    run.await_output("\rb");
    let id = text(&hub.json(&["jobs"])[0]["id"]).to_owned();
    std::fs::write(node.tree_of(&id).join("go"), "").unwrap();
    let expected = [&b"a\xff\rb"[..], &vec![0; 20_000_000], b"END"].concat();
    assert!(run.finish().exits(0).says("warning\nmuster: job").bytes == expected);
    assert!(hub.muster(&["logs", &id]).exits(0).bytes == expected);

    let id = text(&hub.job(&["--no-repo"], "echo out; echo err >&2")["id"]).to_owned();
    let entries = hub.json(&["logs", &id]);
    assert!(
        entries.as_array().unwrap().contains(&json!({"attempt": 1, "stream": "stderr", "text": "err\n"})),
        "{entries}"
    );
}
