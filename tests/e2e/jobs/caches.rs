//! Caches: what a job finds in them, and what may never get into them.

use crate::lab::{self, Kind, Lab, Machine, Repo};
use muster_common::base::home::Daemon;

/// As `make` would: it compiles each source that is newer than its output, and says so.
const BUILD: &str = r#"mkdir -p build ~/.tool; echo fetched >> ~/.tool/log
for source in a.txt docs/b.txt; do
  output=build/$(basename $source)
  [ "$(find $output -newer $source 2>/dev/null)" ] || { echo "compiling $source"; sleep 1; cp $source $output; }
done"#;

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    a_second_build_is_incremental_and_private
);

fn with_caches(repo: &Repo) {
    std::fs::write(repo.folder.join("build.sh"), BUILD).unwrap();
    repo.commit("printf 'setup = \"sh build.sh\"\\ncaches = [\"build\", \"~/.tool\"]\\n' > .muster.toml");
}

fn stored(node: &Machine) -> usize {
    lab::entries(&node.state.join("node/caches"))
        .iter()
        .filter(|folder| folder.join("cache.json").exists())
        .count()
}

fn a_second_build_is_incremental_and_private(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &["--allow-host", "@admins"]);
    with_caches(&repo);
    let (both, spoil) = (
        "compiling a.txt\ncompiling docs/b.txt\n",
        "echo spoilt | tee build/a.txt build/extra >> ~/.tool/log",
    );
    assert_eq!(repo.run(&[], spoil).exits(0).says("caches: saved").stdout, both);
    let check = "test ! -e build/extra && test \"$(cat build/a.txt)\" = one && ! grep spoilt ~/.tool/log";
    repo.ended(&repo.ask("scripted", &["--check", check], spoil), "succeeded");

    node.kill(Daemon::Node);
    hub.await_node("worker", "offline");
    node.start_node(&[&kind.flags()[..], &["--allow-host", "@admins"]].concat());
    let look = "git status --short; cat build/* ~/.tool/log";
    assert_eq!(repo.run(&[], look).exits(0).stdout, "one\ntwo\nfetched\n");

    // Only what differs is built, on a newer commit and on an older one.
    repo.commit("echo three > docs/b.txt");
    assert_eq!(repo.run(&[], "cat build/*").exits(0).stdout, "compiling docs/b.txt\none\nthree\n");
    assert_eq!(
        repo.run(&["--ref", "HEAD^"], "cat build/*").exits(0).stdout,
        "compiling docs/b.txt\none\ntwo\n"
    );
    assert_eq!(stored(&node), 1);

    assert_eq!(repo.run(&["--isolation", "host"], "true").exits(0).stdout, both);
    let other = Repo::made_by(
        &hub,
        "other",
        "git init -q other; cp -r repo/* repo/.gitignore other; cd other; echo x > x",
    );
    with_caches(&other);
    assert_eq!(other.run(&[], "true").exits(0).stdout, both);
}

#[test]
fn nothing_is_saved_from_a_changed_tree_a_snapshot_an_agents_result_or_with_a_secret_in_it() {
    let lab = Lab::new();
    let (hub, node, repo) = lab.scripted_fleet(need!(Kind::host()), "", &[]);
    hub.muster_with_input(&["secret", "set", "TOKEN"], "a-token-for-a-test").exits(0);
    let with_setup = |flags: &[&str], setup: &str| {
        repo.run(
            &[flags, &["--cache", "build", "--setup", &format!("mkdir -p build; {setup}")]].concat(),
            "true",
        )
        .exits(0)
    };
    with_setup(&[], "echo x >> a.txt").says("a step changed `a.txt`");
    with_setup(&["--secret", "TOKEN"], "echo $TOKEN > build/login").says("it holds the secret TOKEN");
    repo.shell("echo x >> a.txt");
    with_setup(&["--dirty"], "touch build/x");
    repo.run(&["--cache", "build"], "mkdir build; touch build/x").exits(0);
    repo.run(&["--cache", "build", "--setup", "mkdir build; false"], "true").exits(1);
    repo.ended(
        &repo.ask("scripted", &["--cache", "build", "--check", "mkdir build"], "touch new"),
        "succeeded",
    );
    assert_eq!(stored(&node), 0);

    // A follow-up's setup never sees the earlier result.
    let earlier = repo.ask("scripted", &[], "echo spoilt > a.txt");
    let flags = ["--after", &earlier, "--cache", "build", "--setup", "mkdir -p build; cp -n a.txt build"];
    assert_eq!(repo.run(&flags, "cat a.txt build/a.txt").exits(0).stdout, "spoilt\none\n");
    assert_eq!(repo.run(&flags[2..], "cat build/a.txt").exits(0).says("from commit").stdout, "one\n");

    repo.run(&["--cache", "docs", "--cache", "out"], "true")
        .exits(0)
        .says("git tracks it")
        .says("add it to .gitignore");
    repo.run(&["--cache", "../up"], "true").exits(2).says("not a folder to cache");
}

#[test]
fn caches_keep_links_and_modes_and_stay_within_their_size() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let hub = lab.hub();
    let (node, repo) = (lab.joined(&hub, "worker"), Repo::new(&hub, "repo"));
    node.configure("cache_size = '3MB'");
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    let run = |name: &str, kilobytes: u32, command: &str| {
        let setup = format!(
        "[ ! -d ~/{name} ] || exit 0; mkdir -p ~/{name}/closed; cd ~/{name}; head -c {kilobytes}000 /dev/zero > closed/big
        ln closed/big twin; ln -s /etc/passwd link; mkfifo pipe; chmod 555 closed; chmod 750 twin"
    );
        repo.run(&["--cache", &format!("~/{name}"), "--setup", &setup], &format!("cd ~/{name}; {command}"))
            .exits(0)
    };
    let look = |name: &str| run(name, 1200, "stat -c '%n %a %h' closed twin link");
    run("huge", 4000, "").says("exceed the node's `cache_size`");
    look("first");
    look("second");
    assert_eq!(look("first").says("from commit").stdout, "closed 555 2\ntwin 750 2\nlink 777 1\n");
    look("third");
    ["first", "third"].into_iter().for_each(|name| drop(look(name).says("from commit")));
    assert_eq!(stored(&node), 2);
    look("second").says("none is saved");
}

#[test]
fn what_was_built_from_a_passing_patch_or_with_other_variables_is_built_again() {
    let lab = Lab::new();
    let (_, _, repo) = lab.fleet(need!(Kind::host()), &[]);
    with_caches(&repo);
    let patching = [
        "--setup",
        "[ -e build/patched ] || { echo patched > a.txt; sh build.sh; git checkout -q a.txt; touch build/patched; }",
    ];
    repo.run(&patching, "true").says("caches: saved");
    repo.commit("touch other");
    assert_eq!(repo.run(&patching, "cat build/a.txt").exits(0).stdout, "compiling a.txt\none\n");
    repo.run(&["--env", "CFLAGS=-O3"], "true").says("none is saved");
    repo.run(&["--omit", "docs"], "true").says("none is saved");
}

#[test]
fn another_persons_steps_turn_no_check_green() {
    let lab = Lab::new();
    let (hub, _, repo) = lab.fleet(need!(Kind::host()), &[]);
    repo.commit("printf 'setup = \"mkdir -p build\"\\ncaches = \"build\"\\n' > .muster.toml");
    let theirs = lab.teammate(&repo, "dev");
    theirs.run(&["--setup", "touch build/ok"], "true").exits(0).says("caches: saved");
    theirs.shell("echo \"checks = 'touch build/ok'\" >> .muster.toml");
    theirs.muster(&["init"]).exits(0).says("caches: saved");
    repo.run(&["--check", "test -e build/ok"], "touch new").exits(1);
    assert_eq!(hub.json(&["repo", "list"]).as_array().unwrap().len(), 1);
}
