//! Sandboxes that are started ahead and trees that are recycled: a job cannot tell them from fresh ones.

use crate::lab::{Kind, Lab, Machine, Repo, components, eventually, text, until};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// Enough files for a tree to be worth recycling.
const MANY_FILES: &str = "mkdir many; for n in $(seq 200); do echo $n > many/$n; done
    echo 'echo hi' > tool; chmod +x tool; ln -s a.txt link";
/// All that a job can see of its files, but for inode numbers and times.
const SURVEY: &str =
    "find . /tmp ~ ! -path './.git/refs/heads/muster/*' | sort | xargs stat -c '%n %a %u %h %F'
    find . -type f ! -path './.git/*' | sort | xargs sha256sum
    cat .git/config; git status --porcelain --ignored; git stash list";

on_both_executors!(
    a_sandbox_that_is_started_ahead_serves_one_job,
    a_recycled_tree_has_nothing_of_the_job_before,
    a_recycled_tree_is_newer_than_the_cache_that_it_gets,
);

fn spare_with(node: &Machine, file: &str) -> PathBuf {
    eventually("there is a spare", || node.spares().into_iter().find(|spare| spare.join(file).exists()))
}

/// Runs jobs until one gets a spare, which it does once one has started. Returns that job.
fn job_in_a_spare(node: &Machine, submitter: &Machine, flags: &[&str], script: &str) -> serde_json::Value {
    eventually("a job gets a spare", || {
        for spare in node.spares() {
            let _ = std::fs::write(spare.join("tmp/was-spare"), "");
        }
        let job = submitter.job(flags, &format!("if test -e /tmp/was-spare; then echo spare; {script}; fi"));
        submitter.ok(&["logs", text(&job["id"])]).starts_with("spare").then_some(job)
    })
}

fn a_sandbox_that_is_started_ahead_serves_one_job(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let script =
        "test ! -e /tmp/left; test ! -e /dev/shm/left; test ! -e ~/left; touch /tmp/left /dev/shm/left ~/left
        git log --format=%s";
    for _ in 0..2 {
        let job = job_in_a_spare(&node, &repo, &[], script);
        assert_eq!(hub.ok(&["logs", text(&job["id"])]), "spare\nchange");
    }
    // A spare has its repository's objects in sight.
    Repo::new(&hub, "other").commit("echo other > other.txt");
    hub.in_folder(&hub.user_home.join("other")).job(&[], "test ! -e /tmp/was-spare; git show HEAD:other.txt");
    node.await_clean();

    spare_with(&node, "tmp");
    node.ok(&["down"]);
    assert_eq!(node.all_containers(), []);
}

#[test]
fn spares_are_few_and_go_when_they_are_not_wanted() {
    let (kind, lab) = (need!(Kind::docker()), Lab::new());
    let hub = lab.hub();
    let node = lab.joined(&hub, "worker").with_env("MUSTER_SPARES", "2");
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    for memory in ["64MiB", "65MiB", "66MiB", "67MiB"] {
        hub.job(&["--no-repo", "--memory", memory], "true");
    }
    node.await_clean();
    until("two are left", || node.spares().len() == 2 && node.all_containers().len() == 2);
    until("gc has freed them", || {
        hub.ok(&["gc"]);
        node.spares().is_empty() && node.all_containers().is_empty()
    });
}

#[test]
fn a_spare_that_is_dead_or_of_an_older_image_is_not_used() {
    let (image, lab) = (need!(components::image()), Lab::new());
    let (hub, node, _) = lab.fleet(Kind::Docker(image), &[]);
    let tag = format!("muster-test:spare-{}", std::process::id());
    let flags = ["--no-repo", "--image", &tag];
    components::output_of("docker", &["tag", image, &tag]).unwrap();
    job_in_a_spare(&node, &hub, &flags, "test ! -e /usr/bin/python3");

    node.await_clean();
    let kill = |(id, _): &(String, String)| components::output_of("docker", &["kill", id]).is_ok();
    until("a spare has been killed", || node.all_containers().iter().filter(|spare| kill(spare)).count() > 0);
    assert_eq!(hub.job(&flags, "true")["attempt"], 1);

    components::output_of("docker", &["tag", &format!("{image}-languages"), &tag]).unwrap();
    job_in_a_spare(&node, &hub, &flags, "test -e /usr/bin/python3");
    components::output_of("docker", &["rmi", &tag]).unwrap();
    node.await_clean();
}

fn a_recycled_tree_has_nothing_of_the_job_before(kind: Kind) {
    let lab = Lab::new();
    let (_, node, repo) = lab.fleet(kind, &[]);
    repo.commit(MANY_FILES);
    let fresh = repo.run(&[], SURVEY).exits(0).stdout;
    let vandal = "mkdir build; echo ignored > build/out; echo new > docs/new
        echo 'echo hooked' > .git/hooks/post-checkout; git config core.pager cat; git stash -qu
        git init -q docs/nested; git init -q many
        cp -p many/1 /tmp/dated; echo 9 > many/1; touch -r /tmp/dated many/1
        chmod 600 many/2; chmod -x tool; chmod 700 docs; ln many/3 build/same; rm link; ln -s tool link
        mv docs moved; ln -s moved docs; rm many/4; mkfifo many/4";
    repo.job(&[], vandal);
    node.await_clean();

    let inode = spare_with(&node, "job/tree/many/100").join("job/tree/many/100").metadata().unwrap().ino();
    let recycled =
        repo.run(&[], &format!("stat -c %i many/100 >&2; {SURVEY}")).exits(0).says(&inode.to_string());
    assert_eq!(recycled.stdout, fresh);

    repo.commit("git rm -qr docs; echo changed > many/5; mkdir -p new/deep; echo new > new/deep/file");
    let job = repo.job(&[], "test ! -e docs; grep changed many/5; git diff --exit-code; echo edit >> many/6");
    assert_eq!(repo.changes(&job), ["M many/6"]);
    node.await_clean();
}

fn a_recycled_tree_is_newer_than_the_cache_that_it_gets(kind: Kind) {
    let lab = Lab::new();
    let (_, node, repo) = lab.fleet(kind, &["--slots", "2"]);
    let build = "mkdir -p build; [ \"$(find build/a -newer a.txt)\" ] || { sleep 1; cp a.txt build/a; }";
    std::fs::write(repo.folder.join("build.sh"), build).unwrap();
    let old = repo.commit(&format!(
        "{MANY_FILES}; printf 'setup = \"sh build.sh\"\\ncaches = [\"build\"]\\n' > .muster.toml"
    ));
    repo.commit("echo newer > a.txt");
    // The cache is made from the newer commit, after a tree of the older one has been put by.
    let building =
        repo.detach(&["--setup", "until test -e go; do sleep 0.05; done; rm go; sh build.sh"], "sleep 300");
    until("it has its tree", || node.tree_of(&building).join("a.txt").exists());
    repo.job(&["--ref", &old, "--no-defaults"], "true");
    spare_with(&node, "job/tree/many/99");
    node.let_go(&building);
    until("the cache is saved", || repo.muster(&["logs", &building]).stderr.contains("caches: saved"));
    assert_eq!(repo.ok(&["run", "--ref", &old, "--", "cat", "build/a"]), "one");
}
