//! Images that a node builds from a repository's Dockerfile, and logins to private registries.

use crate::fakes::registry::{self, PASSWORD, Registry, USER};
use crate::lab::{
    Kind, Lab, Machine, Repo, assert_has, components, files_containing, set_mode, sleepers, text,
    unique_sleep, until,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

const BUILT: [&str; 2] = ["--image", "./Dockerfile"];
const CAVEAT: &str = "as root and with the engine's network, outside the job's confinement";

/// A fleet whose repository may build.
fn fleet(lab: &Lab, image: &'static str, settings: &str) -> (Machine, Machine, Repo) {
    let hub = lab.hub();
    let node = lab.joined(&hub, "worker");
    node.configure(settings);
    node.start_node(&[&Kind::Docker(image).flags()[..], &["--slots", "4"]].concat());
    hub.await_node("worker", "ready");
    let repo = Repo::new(&hub, "repo");
    repo.ok(&["repo", "set", "--allow-build"]);
    (hub, node, repo)
}

fn commit_dockerfile(repo: &Repo, text: &str) -> String {
    std::fs::write(repo.folder.join("Dockerfile"), text).unwrap();
    repo.commit("true")
}

fn predicate(hub: &Machine, job: &Value) -> Value {
    let envelope: Value = serde_json::from_str(&hub.ok(&["receipt", text(&job["id"])])).unwrap();
    let statement = BASE64_STANDARD.decode(text(&envelope["payload"])).unwrap();
    serde_json::from_slice::<Value>(&statement).unwrap()["predicate"].take()
}

#[test]
fn building_is_only_for_repositories_that_an_admin_allowed_and_is_on_the_record() {
    let (image, lab) = (need!(components::image()), Lab::new());
    let (hub, _, repo) = lab.fleet(Kind::Docker(image), &[]);
    let commit = repo.commit(&format!(
        "mkdir ci; printf 'FROM {image}\\nRUN id -u > /builder\\nENV MADE=here' > ci/agent.Dockerfile
         ln -s ci/agent.Dockerfile Dockerfile; ln -s ci linked; echo 'image = \"./ci/agent.Dockerfile\"' > .muster.toml"
    ));
    let refused = repo.run(&[], "true").exits(125).says("From .muster.toml");
    let id = text(&hub.json(&["repo", "list"])[0]["id"]).to_owned();
    refused.says(&format!("muster repo set {id} --allow-build"));
    let person = lab.person(&hub, "dev", "submitter");
    Repo::new(&person, "own").muster(&["repo", "set", "--allow-build"]).exits(125).says("admin role");
    assert_eq!(hub.json(&["repo", "set", &id, "--allow-build"])["allow_build"], true);

    let ran =
        repo.run(&[], "cat /builder; echo $MADE; [ $(id -u) != 0 ]").exits(0).says(CAVEAT).says("RUN id -u");
    assert_eq!(ran.stdout, "0\nhere\n");
    let job = hub.json(&["jobs"])[0].take();
    assert_eq!(
        predicate(&hub, &job)["image_build"],
        json!({"dockerfile": "ci/agent.Dockerfile", "commit": commit, "confined": false})
    );
    let receipt = hub.ok(&["receipt", text(&job["id"])]);
    assert_has(&hub.muster_with_input(&["verify", "-"], &receipt).exits(0).stdout, CAVEAT);

    repo.run(&BUILT, "true").exits(2).says("is a symbolic link");
    repo.run(&["--image", "./linked/agent.Dockerfile"], "true")
        .exits(2)
        .says("has no file linked/agent.Dockerfile");
    repo.run(&["--image", "./Dockerfile", "--no-repo"], "true").exits(2).says("leave out --no-repo");
    hub.ok(&["repo", "set", &id, "--no-allow-build"]);
    repo.muster(&["retry", text(&job["id"])]).exits(125).says("--allow-build");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn only_a_change_to_what_the_build_reads_makes_a_new_image() {
    let (image, lab) = (need!(components::image()), Lab::new());
    let (hub, _, repo) = fleet(&lab, image, "");
    repo.shell(
        "echo '**/*.log' > .dockerignore; echo x > docs/x.log; echo 'echo ran' > docs/run; chmod +x docs/run",
    );
    commit_dockerfile(&repo, &format!("FROM {image} AS first\nCOPY docs /docs\nFROM first\nENV A=b\n"));
    let look = "ls /docs; cat /docs/b.txt; /docs/run";
    assert_eq!(
        repo.run(&BUILT, look).exits(0).says("building ./Dockerfile").stdout,
        "b.txt\nrun\ntwo\nran\n"
    );

    repo.commit("echo other > a.txt; echo y > docs/x.log");
    repo.run(&BUILT, "true").exits(0).says("is up to date").says(CAVEAT);
    let first = repo.job(&BUILT, "echo agent > docs/b.txt; echo 'RUN false' >> Dockerfile");
    let after =
        hub.run(&["--image", "./Dockerfile", "--after", text(&first["id"])], "cat docs/b.txt /docs/b.txt");
    assert_eq!(after.exits(0).says("is up to date").stdout, "agent\ntwo\n");

    repo.shell("echo three > docs/b.txt");
    let dirty = repo.run(&["--image", "./Dockerfile", "--dirty"], "cat /docs/b.txt");
    assert_eq!(dirty.exits(0).says("building").stdout, "three\n");
    repo.commit("true");
    repo.run(&BUILT, "true").exits(0).says("is up to date");
}

#[test]
fn the_context_is_the_commit_and_a_link_leads_nowhere_else() {
    let (image, lab) = (need!(components::image()), Lab::new());
    let (_, _, repo) = fleet(&lab, image, "");
    std::fs::write(lab.path("outside"), "the node's").unwrap();
    repo.shell(&format!(
        "ln -s docs/b.txt inside; ln -s {} out; echo a.txt > .dockerignore; echo '.*' > Dockerfile.dockerignore
         head -c 3000000 /dev/zero > big",
        lab.path("outside").display()
    ));
    commit_dockerfile(&repo, &format!("FROM {image}\nCOPY . /all\n"));
    let listed = repo.run(&BUILT, "ls -A /all | xargs; wc -c < /all/big; [ -L /all/out ]").exits(0).stdout;
    assert_eq!(listed, "Dockerfile Dockerfile.dockerignore a.txt big docs inside out\n3000000\n");
    commit_dockerfile(&repo, &format!("FROM {image}\nCOPY inside /copy\n"));
    assert_eq!(repo.run(&BUILT, "cat /copy").exits(0).stdout, "two\n");

    commit_dockerfile(&repo, &format!("FROM {image}\nCOPY out /copy\n"));
    repo.run(&BUILT, "cat /copy").exits(125).says("cannot build ./Dockerfile");
}

#[test]
fn a_build_that_fails_shows_why_and_one_that_is_cancelled_or_late_is_stopped() {
    let (image, lab) = (need!(components::image()), Lab::new());
    let (hub, node, repo) = fleet(&lab, image, "");
    commit_dockerfile(
        &repo,
        &format!("FROM {image}\nRUN seq 1000 >&2; echo no such $((6 * 7)) >&2; exit 3\n"),
    );
    repo.run(&BUILT, "true").exits(125).says("build: 1000").says("no such 42").says("exit code: 3");

    let seconds = unique_sleep();
    commit_dockerfile(&repo, &format!("FROM {image}\nRUN sleep {seconds}\n"));
    let id = repo.detach(&BUILT, "true");
    until("the build runs", || sleepers(&seconds) == 1);
    hub.ok(&["cancel", &id]);
    hub.await_job(&id, "cancelled");
    until("the build is gone", || sleepers(&seconds) == 0 && node.containers().is_empty());
    node.await_clean();

    for (settings, expected) in
        [("build_timeout = '1s'", "`build_timeout`"), ("egress_ceiling = []", "`egress_ceiling`")]
    {
        node.kill(muster_common::base::home::Daemon::Node);
        node.configure(settings);
        node.start_node(&Kind::Docker(image).flags());
        repo.run(&BUILT, "true").exits(125).says(expected);
        until("the build is gone", || sleepers(&seconds) == 0 && node.containers().is_empty());
    }
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn jobs_that_start_together_share_one_build_and_repositories_share_nothing() {
    let (image, lab) = (need!(components::image()), Lab::new());
    let (hub, node, repo) = fleet(&lab, image, "");
    let dockerfile = format!("FROM {image}\nRUN cat /proc/sys/kernel/random/uuid > /made\n");
    commit_dockerfile(&repo, &dockerfile);
    hub.ok(&["node", "drain", "worker"]);
    let ids = [(); 3].map(|()| repo.detach(&BUILT, "cat /made"));
    hub.ok(&["node", "resume", "worker"]);
    let jobs = ids.each_ref().map(|id| hub.await_job(id, "succeeded"));
    let logs = ids.map(|id| hub.muster(&["logs", &id]));
    assert_eq!(logs.iter().filter(|log| log.stderr.contains("building ./Dockerfile")).count(), 1);
    assert!(logs.iter().all(|log| log.stdout == logs[0].stdout));

    let other = Repo::made_by(&hub, "other", "git init -q other");
    commit_dockerfile(&other, &dockerfile);
    other.ok(&["repo", "set", "--allow-build"]);
    let (name, digest) = (node.built_images().remove(0), predicate(&hub, &jobs[0])["image_digest"].take());
    assert_ne!(other.run(&BUILT, "cat /made").exits(0).stdout, logs[0].stdout);
    for theirs in [&name, text(&digest)] {
        other.run(&["--image", theirs], "true").exits(125).says("was built from a repository");
        commit_dockerfile(&other, &format!("FROM scratch\nCOPY --from={theirs} /made /made\n"));
        other.run(&BUILT, "true").exits(125).says("was built from a repository");
    }
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn old_images_go_but_not_one_in_use_or_another_nodes() {
    let (image, lab) = (need!(components::image()), Lab::new());
    let (hub, node, repo) = fleet(&lab, image, "built_images = 1");
    let neighbour = lab.node(&hub, "neighbour", Kind::Docker(image), &[]);
    let version = |number: u32| commit_dockerfile(&repo, &format!("FROM {image}\nENV VERSION={number}\n"));
    let on = |node| ["--image", "./Dockerfile", "--node", node];
    version(1);
    repo.job(&on("neighbour"), "true");
    let running = repo.detach(&on("worker"), "echo ready; sleep 300");
    hub.await_log(&running, "ready");
    let in_use = node.built_images();
    for number in [2, 3] {
        version(number);
        repo.job(&on("worker"), "true");
        until("the job is forgotten", || crate::lab::entries(&node.state.join("node/attempts")).len() == 1);
    }
    assert!(node.built_images().len() == 2 && node.built_images().contains(&in_use[0]));

    hub.ok(&["cancel", &running]);
    node.await_clean();
    version(4);
    repo.job(&on("worker"), "true");
    assert_eq!((node.built_images().len(), neighbour.built_images().len()), (1, 1));
    repo.run(&on("worker"), "true").exits(0).says("is up to date");
}

#[test]
fn the_node_users_login_pulls_from_a_private_registry_and_goes_nowhere_else() {
    let (image, program, lab) = (need!(components::image()), need!(registry::program()), Lab::new());
    let registry = Registry::start(&lab, &program);
    let (hub, node, repo) = fleet(&lab, image, "");
    let pull =
        || repo.muster(&["run", "--image", &registry.image, "--", "cat", "a.txt", "/proc/self/environ"]);
    let log_in = format!("docker login {}", registry.address);
    pull().exits(125).says("has no login").says(&log_in);
    let wrong = json!({"auths": {&registry.address: {"auth": BASE64_STANDARD.encode("bot:expired")}}});
    node.shell(&format!("mkdir .docker; echo '{wrong}' > .docker/config.json"));
    pull().exits(125).says("refused the node's login").says(&log_in);

    registry.log_in(&node);
    assert_has(&pull().exits(0).stdout, "one\n");
    registry.forget_image();
    commit_dockerfile(&repo, &format!("ARG BASE={}\nFROM $BASE\nCOPY docs/b.txt /\n", registry.image));
    assert_eq!(repo.ok(&["run", "--image", "./Dockerfile", "--", "cat", "/b.txt"]), "two");
    for secret in [PASSWORD.to_owned(), BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"))] {
        assert_eq!(
            [&hub, &node].map(|machine| files_containing(&machine.state, secret.as_bytes()).len()),
            [0, 0]
        );
    }
}

#[test]
fn a_login_can_come_from_a_helper_that_docker_config_names() {
    let (image, program, lab) = (need!(components::image()), need!(registry::program()), Lab::new());
    let (registry, hub, folder) = (Registry::start(&lab, &program), lab.hub(), lab.path("elsewhere"));
    std::fs::create_dir(&folder).unwrap();
    let login = json!({"Username": USER, "Secret": PASSWORD});
    for (name, code) in [("good", 0), ("broken", 1)] {
        let helper = folder.join(format!("docker-credential-{name}"));
        let script = format!(
            "#!/bin/sh\n[ \"$1 $(cat)\" = 'get {}' ] && echo '{login}'; exit {code}",
            registry.address
        );
        std::fs::write(&helper, script).unwrap();
        set_mode(&helper, 0o755);
    }
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let node = lab
        .joined(&hub, "worker")
        .with_env("DOCKER_CONFIG", folder.to_str().unwrap())
        .with_env("PATH", &path);
    node.start_node(&Kind::Docker(image).flags());
    hub.await_node("worker", "ready");
    let pull = |config: String| {
        std::fs::write(folder.join("config.json"), config).unwrap();
        hub.muster(&["run", "--no-repo", "--image", &registry.image, "--", "cat", "/dev/null"])
    };
    pull("{".to_owned()).exits(125).says("config.json is malformed");
    pull(json!({"credsStore": "absent"}).to_string()).exits(125).says("not on the node's PATH");
    pull(json!({"credsStore": "broken"}).to_string()).exits(125).says("docker-credential-broken fails");
    pull(json!({"credsStore": "good"}).to_string()).exits(0);
    node.await_clean();
    registry.forget_image();
    pull(json!({"credsStore": "broken", "credHelpers": {&registry.address: "good"}}).to_string()).exits(0);
    assert_eq!(
        [&hub, &node].map(|machine| files_containing(&machine.state, PASSWORD.as_bytes()).len()),
        [0, 0]
    );
}
