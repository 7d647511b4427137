//! Where a job's steps run, what lies beside its tree, and the programs that its node brings.

use crate::lab::{Kind, Lab, Repo, assert_has, components, text};

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    steps_start_in_the_workdir_and_read_other_repositories_beside_the_tree
);

fn steps_start_in_the_workdir_and_read_other_repositories_beside_the_tree(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let library = Repo::made_by(&hub, "library", "git init -q library");
    let pinned = library.commit("echo first > version");
    library.commit("echo second > version");
    let old = format!("old=../library#{pinned}");
    let flags = [
        "--workdir",
        "docs",
        "--with",
        "../library",
        "--with",
        &old,
        "--check",
        "cat b.txt ../../library/version",
    ];
    let ran = repo
        .run(&flags, "cat ../../library/version ../../old/version; touch new; ! touch ../../library/planted")
        .exits(0);
    assert_eq!(ran.stdout, "second\nfirst\ntwo\nsecond\n");
    let job = hub.json(&["jobs"])[0].take();
    assert_eq!(repo.changes(&job), ["A docs/new"]);
    assert_has(
        &hub.muster_with_input(&["verify", "--json", "-"], &hub.ok(&["receipt", text(&job["id"])])).stdout,
        &pinned,
    );

    // The job would show a teammate a repository that is not theirs to read.
    lab.teammate(&repo, "dev").muster(&["retry", text(&job["id"])]).exits(125);
    repo.run(&["--workdir", "../other"], "true").exits(2);
    assert_has(&repo.run(&["--workdir", "absent"], "true").stderr, "absent");
    node.await_clean();
}

#[test]
fn a_job_goes_only_to_a_node_that_has_its_tools() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    repo.run(&["--tool", "mix"], "true").exits(125).says("worker has no `mix`");
    let id = repo.detach(&["--queue", "--setup", "mix deps.get"], "true");
    assert_has(&hub.ok(&["why", &id]), "mix");
    let node = lab.joined(&hub, "elixir");
    node.shell("mkdir -p tools/bin; printf '#!/bin/sh\\n' > tools/bin/mix; chmod -R a+rx tools");
    node.configure("toolchains = ['~/tools']");
    node.with_env("PATH", &format!("{}/tools/bin:/usr/bin:/bin", node.user_home.display()))
        .start_node(&kind.flags());
    assert_eq!(hub.ended(&id, "succeeded")["node"], "elixir");
}

#[test]
fn an_agent_in_the_node_users_home_runs_in_any_image_that_can_run_it() {
    let (image, lab) = (need!(components::image().and_then(|image| Kind::host().map(|_| image))), Lab::new());
    let hub = lab.machine("hub");
    hub.configure("[agents.helper]\nprogram = 'helper'\n[agents.absent]\nprogram = 'no-such-agent'");
    hub.start_hub();
    let repo = Repo::new(&hub, "repo");
    for (name, kind) in [("containers", Kind::Docker(image)), ("sandbox", Kind::Host)] {
        let node = lab.joined(&hub, name);
        node.shell(
            "mkdir -p .local/bin .local/share/helper/versions; at=$PWD/.local/share/helper/versions/1.0; echo private > .local/share/key
            printf '#!/bin/sh\\necho helped > new; ! cat %s' $PWD/.local/share/key > $at; chmod +x $at; ln -s $at .local/bin/helper",
        );
        node.start_node(&kind.flags());
        hub.await_node(name, "ready");
        assert_eq!(
            repo.file(&repo.ended(&repo.ask("helper", &["--node", name], "help"), "succeeded"), "new"),
            "helped"
        );
    }
    let ran = repo.muster(&["run", "--agent", "helper", "--image", &format!("{image}-empty"), "help"]);
    ran.says("the node's helper cannot run in this image");
}
