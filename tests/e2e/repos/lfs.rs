//! Git LFS files, made and read with the real git-lfs. The host sandbox has that program, and the image does not.

use crate::fakes::remotes::hub_with_remotes;
use crate::lab::components::system_program;
use crate::lab::{Kind, Lab, Machine, Repo, files_under, text};

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    lfs_files_have_their_content_and_come_back_as_pointers_with_objects
);

const IS_CLEAN: &str = r#"test -z "$(git status --porcelain)""#;

/// Commits `data/large.bin` and `data/small.bin` as pointers. Returns the first one's hash.
fn add_lfs_files(repo: &Repo) -> String {
    repo.commit(
        "git lfs install --skip-repo; mkdir data; cd data; git lfs track '*.bin'
         head -c 700000 /dev/urandom > large.bin; chmod +x large.bin; echo small > small.bin; cd ..",
    );
    repo.shell("git show HEAD:data/large.bin | sed -n 's/oid sha256://p' | grep .")
}

fn stored(hub: &Machine) -> usize {
    files_under(&hub.state.join("hub/blobs/lfs")).len()
}

fn lfs_files_have_their_content_and_come_back_as_pointers_with_objects(kind: Kind) {
    need!(system_program("git-lfs"));
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let hash = add_lfs_files(&repo);
    let is_real = format!("sha256sum data/large.bin | grep {hash}; test -x data/large.bin");
    let script = format!(
        "{is_real}; git diff-files --quiet; touch data/*; {IS_CLEAN}; rm data/large.bin; git checkout -q data; {is_real}
         echo first > data/new.bin; git add .; git commit -qm first; git show HEAD:data/new.bin | grep sha256:
         echo second > data/new.bin; echo changed > data/small.bin; touch data/empty.bin"
    );
    let check =
        format!("set -e; {is_real}; {IS_CLEAN}; grep -x second data/new.bin; grep -x changed data/small.bin");
    let job =
        repo.job(&["--setup", "grep -x -e small -e changed data/small.bin", "--check", &check], &script);
    assert_eq!(repo.changes(&job), ["A data/empty.bin", "A data/new.bin", "M data/small.bin"]);
    let branch = text(&job["branch"]);
    let read = format!(
        "git checkout -q {branch}^; cat data/new.bin; git checkout -q {branch}; cat data/new.bin data/small.bin
         {IS_CLEAN}; git lfs fsck >&2; git checkout -q trunk"
    );
    assert_eq!(repo.shell(&read), "first\nsecond\nchanged");

    let next =
        repo.job(&["--after", text(&job["id"])], &format!("{is_real}; {IS_CLEAN}; cp data/new.bin seen"));
    assert_eq!(repo.file(&next, "seen"), "second");
    assert_eq!(stored(&hub), 5, "each object is stored once");
    node.await_clean();
}

#[test]
fn lfs_works_with_dirty_in_a_submodule_and_without_the_jobs_git_directory() {
    let (kind, lab, _) = (need!(Kind::host()), Lab::new(), need!(system_program("git-lfs")));
    let (hub, _, repo) = lab.fleet(kind, &[]);
    add_lfs_files(&Repo::new(&hub, "lib"));
    repo.commit("git -c protocol.file.allow=always submodule -q add ../lib lib");
    repo.shell("echo dirty > lib/data/new.bin");
    let job = repo
        .job(&["--dirty"], "cd lib/data; git lfs fsck; cat small.bin new.bin > both.bin; rm -rf ../../.git");
    let branch = repo.pull(&job);
    assert_eq!(
        repo.shell(&format!("cd lib; git show {branch}:data/both.bin | git lfs smudge | cat")),
        "small\ndirty"
    );
    assert_eq!(repo.shell(&format!("git -C lib show {branch}:data/both.bin | tail -1")), "size 12");
}

#[test]
fn what_a_checkout_lacks_is_fetched_and_what_cannot_be_is_refused() {
    let (kind, lab, _) = (need!(Kind::host()), Lab::new(), need!(system_program("git-lfs")));
    let (hub, _, origin) = lab.fleet(kind, &[]);
    let hash = add_lfs_files(&origin);
    let repo = Repo::made_by(&hub, "clone", "GIT_LFS_SKIP_SMUDGE=1 git clone -q file://$PWD/repo clone");
    origin.shell("mv .git/lfs .git/away");
    repo.run(&[], "true")
        .exits(125)
        .says("lacks the content of the Git LFS file `data/")
        .says("--omit data/");
    let ran = repo.run(&["--omit", "."], &format!("grep -c {hash} data/large.bin; {IS_CLEAN}")).exits(0);
    assert_eq!(ran.says("as --omit asks").stdout, "1\n");

    origin.shell("rm -rf .git/lfs; mv .git/away .git/lfs");
    repo.job(&["--omit", "data/large.bin"], "grep -x small data/small.bin");
    assert_eq!((stored(&hub), files_under(&repo.folder.join(".git/lfs/objects")).len()), (1, 1));
    repo.shell(&format!("git lfs fetch; file=$(find .git/lfs -name {hash}); rm $file; echo rotten > $file"));
    repo.run(&[], "true").exits(125).says("is damaged").says("git lfs fsck");
    repo.shell("git lfs fsck || true");
    repo.job(&[], &format!("sha256sum data/large.bin | grep {hash}"));
}

#[test]
fn the_hub_fetches_lfs_objects_from_the_remote_itself() {
    let (kind, lab, _) = (need!(Kind::host()), Lab::new(), need!(system_program("git-lfs")));
    let (hub, remotes) = hub_with_remotes(&lab, kind);
    let hash = add_lfs_files(&Repo::new(&hub, "lib"));
    let origin = Repo::new(&hub, "app");
    origin.commit("git -c protocol.file.allow=always submodule -q add ../lib lib; git config -f .gitmodules submodule.lib.url ../lib.git");
    origin.commit(
        "git lfs track '*.bin'; echo top > top.bin; git config -f .lfsconfig lfs.url file://$HOME/outside",
    );
    hub.shell("cp -r app outside; cp -r app private; for name in app lib private; do git -C $name update-server-info; done");

    let (person, [app, private]) = (
        lab.person(&hub, "dev", "submitter"),
        ["app", "private"].map(|name| format!("{remotes}/{name}.git")),
    );
    let script = format!("grep -x top top.bin; sha256sum lib/data/large.bin | grep {hash}");
    // The folder that `.lfsconfig` names has the object, and is not the submitter's to read.
    origin.shell("mv .git/lfs .git/away");
    person.run(&["--repo", &app], "true").exits(125).says("cannot fetch the Git LFS file `top.bin`");
    origin.shell("mv .git/away .git/lfs");
    person.job(&["--repo", &app], &script);
    hub.job(&["--repo", &private], &script);
}

#[test]
fn a_secret_in_an_lfs_object_or_a_submodule_holds_the_result_back() {
    let (kind, lab, _) = (need!(Kind::host()), Lab::new(), need!(system_program("git-lfs")));
    let (hub, _, repo) = lab.fleet(kind, &[]);
    add_lfs_files(&repo);
    Repo::new(&hub, "lib");
    repo.commit("git -c protocol.file.allow=always submodule -q add ../lib lib");
    hub.muster_with_input(&["secret", "set", "TOKEN"], "a-value-to-keep-secret").exits(0);
    for (script, is_held) in [
        // Across the end of the first piece that is searched.
        ("(head -c 262140 /dev/zero; echo $TOKEN) > data/new.bin", true),
        ("echo $TOKEN > data/new.bin; git add .; git commit -qm new; git rm -q data/new.bin", true),
        ("echo $TOKEN > lib/new", true),
        ("echo harmless | tee data/new.bin > lib/new", false),
    ] {
        assert_eq!(repo.job(&["--secret", "TOKEN"], script)["held"].is_string(), is_held, "{script}");
    }
}

#[test]
fn a_moved_job_keeps_its_lfs_files_and_its_work_in_a_submodule() {
    let (kind, lab, _) = (need!(Kind::host()), Lab::new(), need!(system_program("git-lfs")));
    let (hub, node, repo) = lab.fleet(kind, &[]);
    Repo::new(&hub, "lib");
    add_lfs_files(&repo);
    repo.commit("git -c protocol.file.allow=always submodule -q add ../lib lib");
    let script =
        "if [ $MUSTER_ATTEMPT = 1 ]; then echo half | tee data/new.bin > lib/a.txt; echo ready; sleep 300; fi
                  cat data/new.bin lib/a.txt > seen";
    let id = repo.detach(&["--retries", "1"], script);
    hub.await_log(&id, "ready");
    let so_far = hub.ok(&["diff", &id, "--stat"]);
    assert!(so_far.contains("data/new.bin") && so_far.contains("lib/a.txt"), "{so_far}");
    lab.node(&hub, "spare", kind, &[]);
    hub.ok(&["node", "drain", "worker", "--move"]);
    assert_eq!(repo.file(&hub.ended(&id, "succeeded"), "seen"), "half\nhalf");
    node.await_clean();
}
