//! Whatever a job does to its tree, its work comes back, and nothing of it runs on the host.

use crate::lab::{Kind, Lab, assert_has, files_under, text};
use serde_json::json;

on_both_executors!(
    git_works_in_a_job_and_every_commit_is_kept,
    a_jobs_git_directory_has_no_power_over_the_host,
    a_node_that_is_not_root_owns_all_that_a_job_makes_and_git_does_not_mind,
);

/// The image's user is root.
fn a_node_that_is_not_root_owns_all_that_a_job_makes_and_git_does_not_mind(kind: Kind) {
    let lab = Lab::new();
    let machine = lab.machine_of("laptop", crate::lab::components::ordinary_user());
    machine.ok(&[&["up"], &kind.flags()[..]].concat());
    let repo = crate::lab::Repo::new(&machine, "repo");
    let id = repo.detach(&[], "echo x > new; git add new; git commit -qm new; echo exited $?; sleep 300");
    repo.await_log(&id, "exited");
    assert_eq!(repo.ok(&["logs", &id]), "exited 0");
    assert_eq!(machine.shell("find $MUSTER_HOME/node/sandboxes/*/job ! -user $(id -u)"), "");
    repo.ok(&["cancel", &id]);
    assert_eq!(repo.changes(&repo.json(&["show", &id])), ["A new"]);
}

fn git_works_in_a_job_and_every_commit_is_kept(kind: Kind) {
    let lab = Lab::new();
    let (_, _, repo) = lab.fleet(kind, &[]);
    let job = repo.job(
        &[],
        "echo 1 > first; git add .; git commit -qm first; git branch merged
         git checkout -qb try/this; echo 2 > experiment; git add .; git commit -qm experiment; git checkout -q -
         echo 3 >> a.txt; git stash -q; git gc -q
         mkdir build; echo 4 > build/forced; git add -f build; git commit -qm forced; echo 5 > build/ignored",
    );
    assert_eq!(repo.changes(&job), ["A build/forced", "A first"]);
    let branch = text(&job["branch"]);
    assert_eq!(repo.shell(&format!("git log --format=%s trunk..{branch}")), "forced\nfirst");
    assert_eq!(job["side_branches"].as_array().unwrap().len(), 2);
    assert_eq!(
        repo.shell(&format!("git show {branch}-try-this:experiment {branch}-stash:a.txt")),
        "2\none\n3"
    );
}

fn a_jobs_git_directory_has_no_power_over_the_host(kind: Kind) {
    let lab = Lab::new();
    let (hub, _, repo) = lab.fleet(kind, &[]);
    let (marks, outside) = (lab.path("marks"), crate::lab::Repo::new(&hub, "outside"));
    std::fs::create_dir(&marks).unwrap();
    crate::lab::set_mode(&marks, 0o777);
    let foreign = outside.commit("echo confidential > file");
    let (mark, outside) = (format!("touch {}/ran", marks.display()), outside.folder.display());

    let traps = format!(
        r#"mkdir nested; git init -q nested
           for place in . nested; do
               git -C $place config core.fsmonitor '{mark}'; git -C $place config filter.trap.clean '{mark}'
               echo '* filter=trap' > $place/.gitattributes; mkdir -p $place/.git/hooks
               for hook in pre-commit post-commit post-index-change reference-transaction; do
                   printf '#!/bin/sh\n{mark}' > $place/.git/hooks/$hook; chmod +x $place/.git/hooks/$hook
               done
           done
           echo work > nested/file; ln -s {outside}/file link; ln -s {outside} folder; mkfifo pipe docs/.gitignore"#
    );
    let job = repo.job(&[], &traps);
    assert_eq!(
        repo.changes(&job),
        ["A .gitattributes", "A folder", "A link", "A nested/.gitattributes", "A nested/file"]
    );
    assert_eq!(repo.file(&job, "link"), format!("{outside}/file"), "a link comes back as a link");
    assert_eq!(files_under(&marks).len(), 0);

    for lure in [
        format!("echo {outside}/.git/objects >> .git/objects/info/alternates; echo {foreign} > .git/HEAD"),
        format!("rm -rf .git/objects; ln -s {outside}/.git/objects .git/objects; echo {foreign} > .git/HEAD"),
        format!("rm -rf .git; ln -s {outside}/.git .git"),
        format!("rm -rf .git; echo gitdir: {outside}/.git > .git"),
    ] {
        let job = repo.job(&[], &format!("echo work > new; {lure}"));
        assert_eq!(repo.changes(&job), ["A new"], "{lure}");
        assert_eq!(repo.shell(&format!("git cat-file -e {foreign} || echo absent")), "absent");
    }
}

#[test]
fn files_come_back_from_a_wrecked_repository() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (_, _, repo) = lab.fleet(kind, &[]);
    let half_merged = "git checkout -qb other; echo x > a.txt; git commit -qam x; git checkout -q -
                       echo y > a.txt; git commit -qam y; git merge other || :";
    let corrupted =
        "echo x > a.txt; git commit -qam x; for o in .git/objects/??/*; do rm -f $o; echo junk > $o; done";
    for (wreck, expected) in [
        ("rm -rf .git", &["A new"][..]),
        ("rm -rf .git; git init -q", &["A new"]),
        ("git commit -q --amend -m rewritten", &["A new"]),
        (half_merged, &["M a.txt", "A new"]),
        (corrupted, &["M a.txt", "A new"]),
        (
            "rm -r docs a.txt; echo file > docs; mkdir a.txt; echo x > a.txt/in",
            &["D a.txt", "A a.txt/in", "A docs", "D docs/b.txt", "A new"],
        ),
        (
            "cp -p a.txt /tmp/was; echo eno > a.txt; touch -r /tmp/was a.txt; chmod +x docs/b.txt",
            &["M a.txt", "M docs/b.txt", "A new"],
        ),
        (
            "git init -q in; cd in; echo x > f; git add f; git -c user.name=a -c user.email=a@b commit -qm f; cd ..; git add in; git commit -qm in",
            &["A in/f", "A new"],
        ),
        (r"echo x > $(printf 'caf\351')", &[r#"A "caf\351""#, "A new"]),
    ] {
        assert_eq!(repo.changes(&repo.job(&[], &format!("{wreck}; echo work > new"))), expected, "{wreck}");
    }
}

#[test]
fn what_git_cannot_hold_is_named_and_kept_on_the_node() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    repo.run(&[], "mkdir .GIT; echo odd > .GIT/file; echo work > new")
        .exits(0)
        .says("left out of the result: `.GIT/file`");
    let job = hub.json(&["jobs"])[0].clone();
    assert_eq!(repo.changes(&job), ["A new"]);
    let kept = node.state.join(format!("node/kept/{}-1/tree/.GIT/file", text(&job["id"])));
    crate::lab::until("the tree is kept", || kept.exists());
}

#[test]
fn work_that_is_staged_unignored_or_only_tagged_comes_back() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (_, _, repo) = lab.fleet(kind, &[]);
    let job = repo.job(
        &[],
        "mkdir build docs/build; echo '!build/' > docs/.gitignore; touch build/staged build/ignored docs/build/page
         git add -f build/staged",
    );
    assert_eq!(repo.changes(&job), ["A build/staged", "A docs/.gitignore", "A docs/build/page"]);

    let script =
        "git checkout -q --detach; echo 2 > a.txt; git commit -qam 2; git tag -am 2 v2; git checkout -q -";
    let ran = repo.run(&[], script).exits(0).says("left work in 1 other place");
    let id = text(&repo.json(&["jobs"])[0]["id"]).to_owned();
    let side = format!("muster/{id}-tag-v2");
    for ran in [ran, repo.muster(&["diff", &id]).exits(0).says(&side), repo.muster(&["pull", &id]).exits(0)] {
        assert!(!ran.stderr.contains("changed nothing"), "{}", ran.stderr);
    }
    assert_eq!(repo.shell(&format!("git show {side}:a.txt")), "2");
}

#[test]
fn a_lost_job_is_not_said_to_have_changed_nothing() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    let id = repo.detach(&[], "echo work > new; echo started; sleep 300");
    hub.await_log(&id, "started");
    hub.ok(&["node", "revoke", "worker"]);
    hub.await_job(&id, "lost");
    for command in ["pull", "diff"] {
        let ran = repo.muster(&[command, &id]).exits(0).says("is lost: node worker was revoked");
        assert!(!ran.says("may still be on node worker").stderr.contains("changed nothing"));
    }
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_large_diff_is_streamed_and_pull_never_moves_a_branch() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (_, _, repo) = lab.fleet(kind, &[]);
    let job = repo.job(&[], "head -c 7500000 /dev/urandom | base64 > large");
    let id = text(&job["id"]);
    assert!(repo.ok(&["diff", id]).len() > 10_000_000);
    let branch = repo.pull(&job);
    assert_eq!(repo.shell(&format!("git cat-file -s {branch}:large")), "10131579");

    let mine = repo.commit(&format!("git checkout -q {branch}; echo mine > a.txt"));
    repo.ok(&["pull", id]);
    assert_eq!(repo.shell(&format!("git rev-parse {branch}")), mine);
    repo.shell(&format!("git checkout -q trunk; git branch -f {branch} trunk"));
    repo.muster(&["pull", id]).exits(125).says("holds something else");
}

#[test]
fn a_repository_is_closed_to_those_who_only_know_its_url() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    let private = repo.commit("git remote add origin https://example.com/team/app; echo confidential > file");
    let job = repo.job(&[], "echo x > new");
    let stranger = crate::lab::Repo::new(&lab.person(&hub, "stranger", "submitter"), "repo");
    stranger.shell("git remote add origin https://example.com/team/app");
    let theirs = stranger.job(&[], &format!("! git cat-file -e {private}"));
    assert!(theirs["repository"] != job["repository"] && theirs["state"] == json!("succeeded"));
    assert_has(&stranger.muster(&["pull", text(&job["id"])]).exits(125).stderr, "no job has the id");
}
