//! A job's git is a clone's, and its result is what that git would commit.

use crate::lab::components::system_program;
use crate::lab::{Kind, Lab, Repo, assert_has, text, warnings};
use serde_json::{Value, json};

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    a_job_gives_what_git_gives,
    a_job_has_the_tags_and_the_target_branch_of_a_clone,
    #[ignore = "slow; tests/run --full runs it"]
    work_in_another_worktree_comes_back_and_is_named,
);

/// `@` is a path, `%` a number that no other operation has, and `^` one of two branches.
#[rustfmt::skip]
const OPERATIONS: &[&str] = &[
    "mkdir -p $(dirname @); echo % > @", "mkdir -p $(dirname @); echo % > @", "echo % >> @", "rm -r @", "chmod +x @",
    "rm -rf @; ln -s a.txt @", "rm -rf @; mkdir -p @; echo % > @/inner", "printf 'one\\r\\n%\\r\\n' > @",
    "echo @ >> .gitignore", "echo @ >> .git/info/exclude", "mkdir -p ~/.config/git; echo @ >> ~/.config/git/ignore",
    "git add @", "git add -A", "git add -f @", "git add -N @", "git rm -r --cached @", "git mv @ moved%",
    "git commit -m %", "git commit -am %", "git commit -am %", "git commit --amend -m %",
    "git stash", "git stash -u", "git stash pop", "git checkout -b ^", "git checkout ^", "git checkout $start",
    "git checkout --detach", "git merge -m % ^", "git merge -m % other", "git merge --no-commit --no-ff other",
    "git rebase other", "git cherry-pick other", "git revert --no-edit HEAD",
    "git reset --soft HEAD~", "git reset HEAD~", "git reset --hard",
    "git sparse-checkout set docs", "git sparse-checkout disable",
    "git update-index --assume-unchanged @", "git update-index --skip-worktree @", "git update-index --chmod=+x @",
    "git config core.autocrlf true", "git config core.fileMode false", "echo '* text=auto' >> .gitattributes",
    "echo '@ filter=loud' >> .gitattributes; git config filter.loud.clean 'tr a-z A-Z'",
    "echo '@ working-tree-encoding=UTF-16LE' >> .gitattributes; printf 'h\\0i\\0' > @",
];

/// With fixed dates, the same commits have the same ids in the job and at the desk.
const PROLOGUE: &str =
    "export GIT_AUTHOR_DATE='2030-01-01T00:00:00Z' GIT_COMMITTER_DATE='2030-01-01T00:00:00Z' GIT_EDITOR=true
    start=$(git symbolic-ref --short HEAD); git branch -q other refs/remotes/origin/trunk";

fn random_script(seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let operation = |number: usize| {
        let path = ["a.txt", "docs/b.txt", "docs/c.txt", "src/d.txt", "build/e.txt"][random.usize(..5)];
        let line =
            OPERATIONS[random.usize(..OPERATIONS.len())].replace('@', path).replace('%', &number.to_string());
        // Whether git looks into a file that was written in the same second as its index would depend on timing.
        let redate =
            format!("find . -name .git -prune -o -type f -exec touch -t 2001010100{number:02} {{}} +");
        format!("{redate}; ({}) >/dev/null 2>&1\n", line.replace('^', ["left", "right"][random.usize(..2)]))
    };
    format!(
        "{PROLOGUE}\n{}find . -name .git -prune -o -type f -exec touch -t 200201010000 {{}} +",
        (0..12).map(operation).collect::<String>()
    )
}

/// `GIT_SEEDS=N` tries more.
fn a_job_gives_what_git_gives(kind: Kind) {
    let lab = Lab::new();
    let (hub, _, repo) = lab.fleet(kind, &[]);
    let base = repo.commit("mkdir src; echo three > src/d.txt");
    repo.commit("echo later > a.txt; echo later > docs/c.txt");
    let first = if kind == Kind::Host { 0 } else { 1_000_000 };
    let usual = if std::env::var_os("FULL_TESTS").is_some() { 25 } else { 6 };
    for seed in first..first + std::env::var("GIT_SEEDS").map_or(usual, |count| count.parse().unwrap()) {
        let script = random_script(seed);
        let id = repo.detach(&["--ref", &base], &script);
        let desk = Repo::made_by(
            &lab.machine(&format!("desk{seed}")),
            "clone",
            &format!("git clone -q {:?} clone", repo.folder),
        );
        // New files outside a sparse checkout are work too, though git takes them only when it is told to.
        let expected = desk.with_env("SCRIPT", &script).shell(&format!(
            "git checkout -qb work {base}; sh -c \"$SCRIPT\"; git add --all --ignore-errors || git add --all --ignore-errors --sparse || true
            git commit -qm last >&2 || true; git log -1 --format='%T %P'"
        ));
        let job = hub.ended(&id, "succeeded");
        let result = if job["result_commit"].is_null() { base.clone() } else { repo.pull(&job) };
        assert_eq!(
            repo.shell(&format!("git log -1 --format='%T %P' {result}")),
            expected,
            "seed {seed}:\n{script}\n{}",
            job["warnings"]
        );
    }
}

fn a_job_has_the_tags_and_the_target_branch_of_a_clone(kind: Kind) {
    let lab = Lab::new();
    let (hub, _, origin) = lab.fleet(kind, &[]);
    origin.commit("git tag -am one v1.0; git tag light; touch second");
    let repo = Repo::made_by(&hub, "clone", "git clone -q repo clone; git -C clone checkout -qb feature");
    repo.commit("touch feature");
    let look =
        "git describe; git tag; git diff --name-only origin/trunk...HEAD; git rev-parse origin/HEAD trunk";
    let job = repo.job(&["--check", look], look);
    assert_eq!(hub.ok(&["logs", text(&job["id"])]), [repo.shell(look), repo.shell(look)].join("\n"));
    assert_eq!((&job["result_commit"], &job["side_branches"]), (&Value::Null, &json!([])));
}

fn work_in_another_worktree_comes_back_and_is_named(kind: Kind) {
    let lab = Lab::new();
    let (_, _, repo) = lab.fleet(kind, &[]);
    for place in ["build/tree", "trees/one", "/tmp/tree"] {
        let job = repo.job(&[], &format!("git worktree add -q -b side {place}; echo work > {place}/a.txt"));
        assert_eq!(
            (&job["result_commit"], warnings(&job)),
            (&Value::Null, vec!["work_left_behind"]),
            "{place}"
        );
        repo.ok(&["pull", text(&job["id"])]);
        let found = repo.shell(&format!("for ref in $(git for-each-ref --format='%(refname)' 'refs/heads/{}*'); do git show $ref:a.txt; done", text(&job["branch"])));
        assert_has(&found, "work");
    }
}

#[test]
fn files_that_git_crypt_has_unlocked_stay_encrypted() {
    let (kind, lab, _) = (need!(Kind::host()), Lab::new(), need!(system_program("git-crypt")));
    let (hub, _, repo) = lab.fleet(kind, &[]);
    repo.commit("git-crypt init; echo '*.enc filter=git-crypt diff=git-crypt' > .gitattributes; echo confidential > one.enc");
    hub.muster_with_input(&["secret", "set", "UNLOCK"], &repo.shell("git-crypt export-key - | base64 -w0"))
        .exits(0);
    let flags = ["--secret", "UNLOCK", "--setup", "echo $UNLOCK | base64 -d | git-crypt unlock -"];
    assert_eq!(repo.job(&flags, "grep confidential one.enc")["result_commit"], Value::Null);
    let job = repo.job(&flags, "echo more > two.enc; git add .; git commit -qm own; echo more > three.enc");
    assert_eq!(repo.changes(&job), ["A three.enc", "A two.enc"]);
    assert_has(&repo.file(&job, "three.enc"), "GITCRYPT");
}

#[test]
fn a_sparse_checkout_an_encoding_and_a_binary_file_come_back_as_they_are() {
    let lab = Lab::new();
    let (_, _, repo) = lab.fleet(need!(Kind::host()), &[]);
    repo.commit("mkdir src; touch src/c; echo '*.rc working-tree-encoding=UTF-16LE' > .gitattributes; printf 'h\\0i\\0' > app.rc");
    assert_eq!(
        repo.changes(&repo.job(&[], "git sparse-checkout set docs; echo new > docs/b.txt")),
        ["M docs/b.txt"]
    );
    assert_eq!(
        repo.changes(&repo.job(&[], "test $(wc -c < app.rc) = 4; echo x > a.txt; git stash; touch new")),
        ["A new"]
    );

    let job = repo.job(&[], "head -c 5000 /dev/urandom > a.txt; printf '\\0' > new");
    std::fs::write(lab.path("patch"), repo.muster(&["diff", text(&job["id"])]).bytes).unwrap();
    repo.shell(&format!(
        "git apply --index {:?}; git diff --cached --exit-code {}",
        lab.path("patch"),
        repo.pull(&job)
    ));
    repo.shell(&format!(
        "git apply --index --reverse {:?}; git diff --cached --exit-code",
        lab.path("patch")
    ));
}

#[test]
fn what_the_branch_does_not_show_is_a_warning_wherever_the_state_is() {
    let lab = Lab::new();
    let (hub, _, repo) = lab.scripted_fleet(need!(Kind::host()), "", &[]);
    let diverge = "git branch side; echo ours > a.txt; git commit -qam ours; git switch -q side; echo theirs > a.txt; git commit -qam theirs; git switch -q -";
    for (script, kinds, said) in [
        (
            format!("{diverge}; git merge side || true"),
            &["conflict_open"][..],
            "a merge stopped at a conflict in `a.txt`",
        ),
        (format!("{diverge}; git rebase side || true"), &["conflict_open"], "a rebase stopped"),
        ("mkdir build; touch build/report".to_owned(), &["work_left_behind"], "`build/report`"),
        ("curl -s http://127.0.0.2:9/; touch new".to_owned(), &["host_denied"], "127.0.0.2"),
    ] {
        let job = repo.job(&[], &script);
        let id = text(&job["id"]);
        assert_eq!(warnings(&job), kinds, "{script}");
        assert_has(&hub.ok(&["show", id]), said);
        hub.muster(&["wait", id]).says(said);
        assert_has(&hub.ok(&["jobs", "--limit", "1"]), "succeeded (1 warning)");
        assert_has(&hub.ok(&["compare", id]), "1 warning");
    }
    let console = crate::lab::fetch::Visitor::by_link(&hub.ok(&["console"]));
    assert_eq!(console.get("/jobs").body.matches("1 warning").count(), 4);
}

#[test]
fn the_added_commit_says_what_was_asked_and_done() {
    let lab = Lab::new();
    let (_, _, repo) = lab.scripted_fleet(need!(Kind::host()), "", &[]);
    let said =
        json!({"type": "assistant", "message": {"content": [{"type": "text", "text": "I added the file."}]}});
    let id = repo.ask("scripted", &[], &format!("Add a file\ntouch new; echo '{said}'"));
    let message = repo.shell(&format!("git log -1 --format=%B {}", repo.pull(&repo.ended(&id, "succeeded"))));
    assert_eq!(
        message,
        format!("Add a file\n\nI added the file.\n\nMuster-Agent: scripted\nMuster-Job: {id}")
    );
}

#[test]
fn a_repository_that_git_can_clone_is_a_source() {
    let lab = Lab::new();
    let (hub, _, _) = lab.fleet(need!(Kind::host()), &[]);
    let commit = |header: &str| {
        format!(
            "git update-ref HEAD $(printf 'tree %s\\nparent %s\\n{header}\\n\\nodd\\n' $(git write-tree) $(git rev-parse HEAD) | git hash-object -t commit -w --literally --stdin); git commit --allow-empty -qm later"
        )
    };
    for (number, oddity) in [
        commit("author A <a@example.com> 1 +051800\\ncommitter A <a@example.com> 1 +051800"),
        commit("author <> 1 +0000\\ncommitter <> 1 +0000"),
        commit("author A a@example.com 1 +0000\\ncommitter A a@example.com 1 +0000"),
        "touch \"$(printf 'caf\\351')\" 'back\\slash' aux.c 'dot.' A.TXT 'new\nline'; git add -A; git commit -qm names".to_owned(),
        "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD | tr 0-9a-f 1-9a-f0),lost; git commit -qm link".to_owned(),
        "git commit --allow-empty -qm new; git update-ref HEAD $(git commit-tree -p HEAD -m mode $({ printf '040000 padded\\0'; git rev-parse HEAD:docs | tr a-f A-F | basenc --base16 -d; } | git hash-object -t tree -w --literally --stdin)); git reset -q --hard".to_owned(),
"git config i18n.commitEncoding latin1; git commit --allow-empty -qm \"$(printf 'caf\\351')\"; git branch -m \"$(printf 'caf\\351')\"".to_owned(),
"git rm -qr .; git commit -qm empty".to_owned(),
"git tag blob HEAD:a.txt; git tag -am tree tree HEAD^{tree}; git tag -am one one; git tag -am nested nested one".to_owned(),
    ].iter().enumerate() {
        let repo = Repo::new(&hub, &format!("odd{number}"));
        repo.shell(&format!("git remote add origin https://example.com/odd{number}; {oddity}; git clone -q --no-local . ../clone{number}"));
        let job = repo.job(&[], "git log >/dev/null; test -z \"$(git status --porcelain)\"; touch new");
        repo.ok(&["pull", text(&job["id"])]);
        assert_eq!(repo.shell(&format!("git diff --name-status HEAD {}", text(&job["branch"]))), "A\tnew", "{oddity}");
    }
}
