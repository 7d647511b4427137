//! A large cache is mounted or recycled, which no job can tell from a fresh copy. Setup is skipped where it can be.

use muster_common::base::home::Daemon;

use crate::lab::gitea::{self, Gitea};
use crate::lab::{Kind, Lab, Machine, Repo, assert_has, components, entries, eventually, text};

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    a_root_node_mounts_it,
    #[ignore = "slow; tests/run --full runs it"]
    an_ordinary_users_node_recycles_its_copies
);

const SETUP: &str = r#"[ -e build/big ] || {
    mkdir -p build/a/deep build/b ~/.tool; head -c 5000000 /dev/zero > build/big; echo tool > ~/.tool/file
    for name in a/one a/deep/two b/one; do echo $name > build/$name; touch -d '1985-10-26 08:15' build/$name; done
    ln build/a/one build/twin; ln -s a/one build/link
}
cmp -s a.txt build/a.txt || { echo compiling; cp a.txt build/a.txt; }
echo generated > docs/made.ignored; echo settings > ~/.toolrc"#;
const LOOK: &str = "cd build; find . ~/.tool -type f | sort | xargs stat -c '%n %a %y'; find . | sort; cat a/one a/deep/two b/one twin link a.txt
    cat ../docs/made.ignored ~/.toolrc ~/.tool/file";
/// Each of these works on a plain copy.
const VANDALISE: &str = "set -e; cd build; echo more >> a/one; grep -q more twin; chmod 600 big; echo spoilt > ~/.tool/file
    mv a c; mv b a; mv c b; ln -s /etc planted; mv a ../moved; cd ..; mv build elsewhere; rm -r elsewhere/b/deep; mv elsewhere build";

fn fleet(lab: &Lab, kind: Kind, user: Option<u32>) -> (Machine, Machine, Repo) {
    let (hub, node) = (lab.hub(), lab.machine_of("worker", user));
    node.ok(&["node", "join", &hub.token(&["--role", "node"]), "--name", "worker"]);
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    let repo = Repo::new(&hub, "repo");
    add_setup(&repo);
    (hub, node, repo)
}

fn add_setup(repo: &Repo) {
    std::fs::write(repo.folder.join("setup.sh"), SETUP).unwrap();
    repo.commit("echo '*.ignored' >> .gitignore; printf 'setup = \"sh setup.sh\"\\ncaches = [\"build\", \"~/.tool\"]\\n' > .muster.toml");
}

/// `is_shared` says whether a running job's cache is the node's saved one, with no copy.
fn nothing_of_one_job_reaches_the_next(kind: Kind, user: Option<u32>, way: &str, is_shared: bool) {
    let lab = Lab::new();
    let (hub, node, repo) = fleet(&lab, kind, user);
    assert_has(&hub.ok(&["doctor", "--node", "worker"]), way);
    let first = repo.run(&[], LOOK).exits(0).stdout;
    let fresh = first.strip_prefix("compiling\n").unwrap();
    for _ in 0..2 {
        let job = repo.job(&["--check", VANDALISE.replace("../moved", "../other").as_str()], VANDALISE);
        assert_eq!(repo.changes(&job), ["A moved/one"]);
        assert_eq!(repo.run(&[], LOOK).exits(0).says("setup is skipped").stdout, fresh);
    }
    let receipt = hub.ok(&["receipt", text(&hub.json(&["jobs"])[0]["id"])]);
    assert_eq!(
        hub.muster_with_input(&["verify", "--json", "-"], &receipt).json()["receipt"]["skipped_setup"],
        true
    );

    // A running job keeps its cache while a later one replaces that, and while the daemon restarts.
    let running = repo.detach(&[], &format!("echo started; until test -e go; do sleep 0.05; done; {LOOK}"));
    hub.await_log(&running, "started");
    assert_eq!(
        entries(&node.state.join("node/sandboxes")).iter().any(|sandbox| sandbox.join("upper").exists()),
        is_shared
    );
    repo.commit("echo changed > a.txt");
    assert_eq!(
        repo.run(&[], "cat build/a.txt").exits(0).says("caches: saved").stdout,
        "compiling\nchanged\n"
    );
    let labels = || {
        Vec::from_iter(
            entries(&node.state.join("node/caches"))
                .iter()
                .filter_map(|cache| std::fs::read_to_string(cache.join("cache.json")).ok()),
        )
    };
    let commit = repo.shell("git rev-parse HEAD");
    crate::lab::until("the new cache is on disk", || labels().concat().contains(&commit));
    node.kill(Daemon::Node);
    node.start_node(&kind.flags());
    node.let_go(&running);
    hub.ended(&running, "succeeded");
    assert_eq!(hub.muster(&["logs", &running]).stdout, format!("started\n{fresh}"));
    assert_eq!(
        repo.run(&[], "cat build/a.txt build/twin").exits(0).says("setup is skipped").stdout,
        "changed\na/one\n"
    );

    // This commit would have the cache in its result.
    repo.commit("echo '*.ignored' > .gitignore; echo > setup.sh");
    assert_eq!(
        repo.run(&[], "ls; cat ~/.tool/file").exits(0).says("add it to .gitignore").stdout,
        "a.txt\ndocs\nsetup.sh\ntool\n"
    );
    node.await_clean();
}

fn a_root_node_mounts_it(kind: Kind) {
    need!(components::root());
    nothing_of_one_job_reaches_the_next(kind, None, "mounted as an overlay", true);
}

fn an_ordinary_users_node_recycles_its_copies(kind: Kind) {
    nothing_of_one_job_reaches_the_next(
        kind,
        components::ordinary_user(),
        "copied ahead, and recycled",
        false,
    );
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_setup_that_a_cache_cannot_stand_in_for_runs_every_time() {
    let lab = Lab::new();
    let (hub, _, repo) = lab.fleet(need!(Kind::host()), &[]);
    hub.muster_with_input(&["secret", "set", "TOKEN"], "a-token-for-a-test").exits(0);
    for (flags, setup, is_skipped) in [
        (&[][..], "git status; echo true > .git/hooks/pre-commit", true),
        (&[], "git config core.hooksPath hooks", false),
        (&[], "git tag built", false),
        (&[], "touch new; git add new", false),
        (&[], "head -c 40000000 /dev/zero > ~/large", false),
        (&["--secret", "TOKEN"], "echo $TOKEN | base64 > ~/.login", false),
    ] {
        let setup = format!("mkdir -p build; {setup}; echo it ran");
        let run = || {
            repo.run(&[flags, &["--cache", "build", "--setup", &setup]].concat(), "ls .git/hooks")
                .exits(0)
                .stdout
        };
        let (first, second) = (run(), run());
        assert_eq!(second.contains("it ran"), !is_skipped, "{setup}");
        assert_eq!(first.contains("pre-commit"), second.contains("pre-commit"));
    }
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn an_idle_node_prepares_the_target_branch_when_that_has_moved() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    add_setup(&team.repo);
    team.repo.shell("git push -q origin trunk");
    team.repo.job(&[], "true");
    team.hub.kill(Daemon::Hub);
    team.hub.with_env("MUSTER_PREPARE_EVERY", "200ms").start_hub();

    let commit = team.push_to("trunk", "echo moved > a.txt");
    let ahead = eventually("a job prepares it", || {
        Some(team.hub.json(&["jobs"])[0].take()).filter(|job| job["base_commit"] == commit)
    });
    team.hub.ended(text(&ahead["id"]), "succeeded");
    let skips =
        || team.repo.run(&["--ref", &commit], "cat build/a.txt").exits(0).says("setup is skipped").stdout;
    assert_eq!((skips(), team.hub.json(&["jobs"]).as_array().unwrap().len()), ("moved\n".to_owned(), 3));
}
