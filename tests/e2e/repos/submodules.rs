//! Submodules reach a job through the hub, and what it does in them comes back.

use crate::fakes::remotes::hub_with_remotes;
use crate::lab::{Kind, Lab, Machine, Repo, assert_has, text};

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    nested_submodules_are_there_and_work_in_them_comes_back
);

const IS_CLEAN: &str = r#"test -z "$(git status --porcelain)""#;

/// Gives `repo` the submodule `lib`, which has the submodule `vendor/deep`. Their URLs are relative.
fn add_submodules(machine: &Machine, repo: &Repo, deep: &str) {
    machine.shell("git config --global protocol.file.allow always");
    Repo::new(machine, deep).commit("echo deep > a.txt");
    Repo::new(machine, "lib")
        .commit(&format!("echo lib > a.txt; git submodule -q add ../{deep} vendor/deep"));
    repo.commit("git submodule -q add ../lib lib; git submodule -q update --init --recursive");
}

fn nested_submodules_are_there_and_work_in_them_comes_back(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(kind, &[]);
    add_submodules(&hub, &repo, "deep");
    repo.commit("cd lib; echo unpushed > a.txt; git commit -qam unpushed; cd ..");
    let (before, pinned) = (repo.fingerprint(), repo.shell("git rev-parse HEAD:lib"));
    let script = format!(
        "test $(cat lib/a.txt)-$(cat lib/vendor/deep/a.txt) = unpushed-deep; {IS_CLEAN}
         cd lib; git fsck; test $(git rev-parse HEAD) = {pinned}
         echo stashed > a.txt; git stash -q; echo 1 > own; git add own; git commit -qm own
         git -C .. commit -qam moved; git commit -q --amend -m amended; git gc -q
         echo uncommitted > vendor/deep/new"
    );
    let check = format!("set -e; {IS_CLEAN}; test -f lib/own; git -C lib/vendor/deep show HEAD:new");
    let job = repo.job(&["--check", &check], &script);
    assert_eq!(repo.fingerprint(), before);
    assert_has(&repo.ok(&["diff", text(&job["id"])]), "+++ b/lib/vendor/deep/new");

    assert_eq!(repo.changes(&job), ["M lib"]);
    let branch = text(&job["branch"]);
    assert_eq!(repo.shell(&format!("git -C lib show {branch}-lib-stash:a.txt")), "stashed");
    let rewritten = format!(
        "git -C lib gc -q --prune=now; git -C lib show -s --format=%s $(git rev-parse {branch}^:lib)"
    );
    assert_eq!(repo.shell(&rewritten), "own");
    let switch = format!("git checkout -q {branch}; git submodule -q update --no-fetch --recursive");
    assert_eq!(repo.shell(&format!("{switch}; cat lib/own lib/vendor/deep/new")), "1\nuncommitted");

    let next =
        repo.job(&["--after", text(&job["id"])], &format!("{IS_CLEAN}; echo more >> lib/vendor/deep/new"));
    let branch = repo.pull(&next);
    assert_eq!(repo.shell(&format!("git -C lib/vendor/deep show {branch}:new")), "uncommitted\nmore");
    node.await_clean();
}

#[test]
fn dirty_takes_what_is_uncommitted_in_submodules_and_keeps_it_from_other_jobs() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    add_submodules(&hub, &repo, "deep");
    repo.shell("cd lib; echo moved > a.txt; git commit -qam moved; echo edited > vendor/deep/a.txt");
    let before = repo.fingerprint();
    let script =
        format!("{IS_CLEAN}; cat lib/a.txt lib/vendor/deep/a.txt > seen; echo job >> lib/vendor/deep/a.txt");
    let job = repo.job(&["--dirty"], &script);
    assert_eq!(repo.fingerprint(), before);
    assert_eq!(repo.file(&job, "seen"), "moved\nedited");
    assert_eq!(
        repo.shell(&format!("git -C lib/vendor/deep show {}:a.txt", text(&job["branch"]))),
        "edited\njob"
    );

    let look = "cat lib/a.txt; git cat-file -e $(echo edited | git hash-object --stdin) || echo hidden";
    assert_eq!(repo.run(&[], look).exits(0).stdout, "lib\nhidden\n");
}

#[test]
fn a_submodule_that_cannot_be_had_is_refused_unless_it_is_omitted() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, origin) = lab.fleet(kind, &[]);
    add_submodules(&hub, &origin, "deep");
    let repo = Repo::made_by(&hub, "clone", "git clone -q repo clone");
    repo.run(&[], "true").exits(125).says("git submodule update --init --recursive").says("--omit lib");
    repo.run(&["--omit", "../lib"], "true").exits(2).says("not a path from the top");
    let ran = repo.run(&["--omit", "lib/"], "ls -A lib; echo x > lib/new; echo x > new").exits(0);
    assert_eq!(ran.says("as --omit asks").says("left out of the result: `lib`").stdout, "");
    assert_eq!(repo.changes(&hub.json(&["jobs"])[0]), ["A new"]);

    // Its repository stays behind, and it has no other commit than the pinned one.
    repo.shell("git config submodule.lib.url file://$HOME/lib; git submodule -q update --depth 1 lib; git submodule -q deinit lib");
    repo.run(&[], "true").exits(125).says("submodule `lib/vendor/deep`");
    let job = repo.job(&["--omit", "lib/vendor"], "git -C lib log; echo changed > lib/a.txt");
    let other = Repo::made_by(&hub, "other", "git clone -q repo other");
    other.muster(&["pull", text(&job["id"])]).exits(125).says("submodule `lib` is still on the hub");
    other.shell("git submodule -q update --init");
    assert_eq!(other.shell(&format!("git -C lib show {}:a.txt", other.pull(&job))), "changed");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn files_come_back_from_a_submodule_that_is_wrecked_moved_or_dissolved() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    add_submodules(&hub, &repo, "deep");
    let outside = Repo::new(&hub, "outside").folder.join(".git");
    for (wreck, file) in [
        ("rm -rf .git", "lib/new"),
        ("rm lib/.git", "lib/new"),
        (&format!("echo gitdir: {} > lib/.git", outside.display()), "lib/new"),
        ("git -C lib add .; git -C lib commit -qm new; rm -rf .git/modules/lib/objects", "lib/new"),
        ("git -C lib submodule -q deinit --all; git mv lib moved", "moved/new"),
        ("git rm -q --cached lib; rm -r lib/.git lib/vendor .gitmodules; git add -A", "lib/new"),
        (
            "git clone -q lib /tmp/x; git -c protocol.file.allow=always submodule -q add /tmp/x added; mv lib/new added",
            "added/new",
        ),
    ] {
        // The checks' tree is first at the base, and then moves.
        let check = format!("grep -x work {file} && {IS_CLEAN}");
        repo.job(&["--setup", "true", "--check", &check], &format!("echo work > lib/new; {wreck}"));
    }
    repo.job(&["--setup", "true", "--check", "test ! -e lib"], "git rm -q lib");
}

#[test]
fn a_name_in_gitmodules_leads_nowhere() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    add_submodules(&hub, &repo, "deep");
    repo.commit(r#"sed -i 's|submodule "lib"|submodule "a/.git/hooks"|' .gitmodules"#);
    let script = "git -C lib rev-parse --git-dir | grep -E '/.git/modules/[0-9a-f]+$'; echo x > lib/new";
    assert_has(&repo.ok(&["diff", text(&repo.job(&[], script)["id"])]), "+++ b/lib/new");
    repo.commit("sed -i 's|a/.git/hooks|../../out|' .gitmodules");
    assert_has(&repo.ok(&["diff", text(&repo.job(&[], script)["id"])]), "+++ b/lib/new");
}

#[test]
fn the_hub_fetches_submodules_with_its_credentials_only_for_those_who_may_use_them() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, remotes) = hub_with_remotes(&lab, kind);
    let origin = Repo::new(&hub, "app");
    add_submodules(&hub, &origin, "private");
    // The pinned commit is not the newest.
    Repo::made_by(&hub, "lib", "true").commit("sed -i 's|^\turl = .*|&.git|' .gitmodules");
    origin.commit("git -C lib pull -q origin trunk; sed -i 's|^\turl = .*|&.git|' .gitmodules");
    Repo::made_by(&hub, "lib", "true").commit("echo newer > a.txt");
    let publish = || hub.shell("for name in app lib private; do git -C $name update-server-info; done");
    publish();

    let (person, app) = (lab.person(&hub, "dev", "submitter"), format!("{remotes}/app.git"));
    let cat = |machine: &Machine| machine.run(&["--repo", &app], "cat lib/a.txt lib/vendor/deep/a.txt");
    assert_eq!(cat(&hub).exits(0).stdout, "lib\ndeep\n");
    cat(&person).exits(125).says("submodule `lib/vendor/deep`").says("muster repo set");
    person.job(&["--repo", &app, "--omit", "lib/vendor/deep"], "test -s lib/a.txt");
    hub.ok(&["repo", "set", &format!("{remotes}/private.git"), "--user", "dev"]);
    assert_eq!(cat(&person).exits(0).stdout, "lib\ndeep\n");

    let unknown = Repo::new(&hub, "outside").commit("echo confidential > a.txt");
    for (url, refusal) in [
        (hub.user_home.join("outside").to_str().unwrap(), "only https and ssh"),
        ("ext::true", "only https and ssh"),
        ("../../outside", "leads to no repository"),
    ] {
        origin.shell(&format!(
            "git config -f .gitmodules submodule.lib.url {url}; git add .gitmodules
             git update-index --cacheinfo 160000,{unknown},lib; git commit -qm lure"
        ));
        publish();
        cat(&hub).exits(125).says(refusal);
    }
}
