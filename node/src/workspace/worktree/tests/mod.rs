//! The helper's tasks, run in this process and compared with what the `git` program does.

#[cfg(target_os = "linux")]
mod recycling;

use super::*;
use muster_common::base::ids::{PackId, RepositoryId};
use muster_common::git::objects;
use muster_common::job::spec::{GitIdentity, Snapshot};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use std::fs;
use std::os::unix::fs::MetadataExt;

/// A repository that serves as the mirror, and a place for trees.
struct Bench {
    folder: tempfile::TempDir,
    source: Source,
}

#[track_caller]
fn shell(folder: &Path, script: &str) -> String {
    let mut command = std::process::Command::new("sh");
    command
        .args(["-ec", script])
        .current_dir(folder)
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap());
    let output = command.env("GIT_CONFIG_NOSYSTEM", "1").output().unwrap();
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

impl Bench {
    /// The base holds `a.txt`, a `.gitignore` for `build/`, and what the script makes.
    fn new(script: &str) -> Self {
        static CONFIGURED: std::sync::Once = std::sync::Once::new();
        CONFIGURED.call_once(|| objects::ignore_machine_configuration().unwrap());
        let folder = tempfile::tempdir().unwrap();
        let script = format!(
            "git init -q origin; cd origin; git config user.name Test; git config user.email test@example.com
             echo one > a.txt; echo build/ > .gitignore; git add .; {script}; git commit -qm base; git rev-parse HEAD"
        );
        let source = Source {
            refs: Default::default(),
            repository: RepositoryId::random(),
            commit: shell(folder.path(), &script).parse().unwrap(),
            snapshot: None,
            companions: Vec::new(),
            omit: Vec::new(),
            author: GitIdentity { name: "Test".to_owned(), email: "test@example.com".to_owned() },
        };
        Self { folder, source }
    }

    fn empty(&self, name: &str) -> Worktree {
        let [tree, git_folder] = ["tree", "git"].map(|part| self.folder.path().join(name).join(part));
        [&tree, &git_folder].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        Worktree {
            base_is_work: false,
            borrows_from: None,
            job: JobId::for_request(&"dev".parse().unwrap(), "key"),
            source: self.source.clone(),
            branch: JobId::for_request(&"dev".parse().unwrap(), "key").branch(),
            base: self.source.base().clone(),
            manifest: SourceManifest { pack: PackId::random(), shallow: Vec::new() },
            tree,
            git_folder,
            mirror_objects: self.folder.path().join("origin/.git/objects"),
            lfs_objects: self.folder.path().join("lfs"),
            objects_in_sandbox: None,
            user: User::current(),
            is_confined: false,
        }
    }

    #[track_caller]
    fn job(&self, script: &str) -> Worktree {
        let worktree = self.empty(&muster_common::base::ids::random_id());
        checkout::run(&worktree, &worktree, self.source.base(), None).unwrap();
        shell(&worktree.tree, script);
        worktree
    }

    /// A fresh tree at the job's result.
    #[track_caller]
    fn result(&self, job: &Worktree, work: &Work) -> PathBuf {
        let fresh = self.empty(&muster_common::base::ids::random_id());
        checkout::run(&fresh, job, work.commit.as_ref().unwrap_or(self.source.base()), None).unwrap();
        fresh.tree
    }

    #[track_caller]
    fn assert_agrees_with_git(&self, job: &Worktree) {
        let ours = shell(&self.result(job, &whole_work(job)), "git ls-tree -r HEAD");
        let gits = shell(&job.tree, "git add -A; git ls-tree -r $(git write-tree)");
        let [ours, gits] = [&ours, &gits].map(|list| list.lines().collect::<std::collections::BTreeSet<_>>());
        assert!(ours == gits, "only ours: {:#?}\nonly git's: {:#?}", &ours - &gits, &gits - &ours);
    }
}

#[track_caller]
fn whole_work(job: &Worktree) -> Work {
    let Collected { work, left_out } = collect_without_git(job);
    assert_eq!(left_out, [""; 0]);
    work
}

#[test]
fn a_tree_moves_to_an_inherited_result_and_keeps_what_setup_made() {
    let bench = Bench::new("echo old > gone.txt; git add .");
    let first = bench.job("git rm -q gone.txt; echo two > a.txt; mkdir s; echo new > s/new.txt");
    let inherited = whole_work(&first).commit.unwrap();

    let second = Worktree {
        base: inherited.clone(),
        ..bench.job("mkdir build; echo warm > build/cache; echo x >> a.txt")
    };
    fs::copy(first.result_pack(), second.inherited_pack()).unwrap();
    checkout::run(&second, &second, &inherited, None).unwrap();
    assert_eq!(
        shell(&second.tree, "git status --short; cat a.txt s/new.txt build/cache; ls"),
        "two\nnew\nwarm\na.txt\nbuild\ns"
    );
    assert!(whole_work(&second).is_empty());

    // Its pack is enough by itself, even if the job wrecks its own git directory.
    shell(&second.tree, "rm -rf .git; echo three > a.txt");
    let result = bench.result(&second, &whole_work(&second));
    assert_eq!(
        shell(&result, "git rev-parse HEAD^; cat a.txt s/new.txt"),
        format!("{inherited}\nthree\nnew")
    );
}

#[test]
fn a_shared_branch_moves_forward_even_if_the_job_amends_it() {
    let bench = Bench::new("true");
    let job = Worktree {
        branch: "muster/first".to_owned(),
        ..bench.job("echo two > a.txt; git commit -qa --amend -m other")
    };
    let script = format!("git merge-base --is-ancestor {} HEAD; cat a.txt", bench.source.commit);
    assert_eq!(shell(&bench.result(&job, &whole_work(&job)), &script), "two");
}

#[test]
#[cfg_attr(target_os = "macos", ignore = "its file systems take only names in UTF-8")]
fn the_result_is_what_git_would_add() {
    let bench = Bench::new("mkdir build; echo x > build/old; echo x > build/dropped; git add -f build");
    for script in [
        "echo '*.json' >> .gitignore; mkdir -p s/build; printf '!new.json\\n!build/\\n' > s/.gitignore
         touch new.json s/new.json s/other.json s/build/kept build/new; echo '!*' > build/.gitignore",
        r"printf '\357\273\277bom\r\ncrlf\r\ncaf\351*\n\\#a\n\\!b\n$c\nd\\ \ne  \n{f,g}\n[\nlast\r' > .gitignore
          touch bom crlf $(printf 'caf\351s caf\350') '#a' '!b' '$c' c 'd ' d e 'e ' f '{f,g}' '[' last",
        "mkdir s t t/.gitignore; echo '*' > all; ln -s ../all s/.gitignore; touch s/file t/.gitignore/file
         echo '* text' > rules; ln -s ../rules s/.gitattributes; printf 'a\\r\\n' > s/crlf; ln -s /dev/null .gitattributes",
        "mkdir build/deep; touch build/deep/staged build/deep/other; git add -f build/deep/staged
         echo y > build/old; git rm -q --cached build/dropped; git update-index --index-version 4",
        "mkdir s; echo '*.txt text' > s/.gitattributes; printf 'a\\r\\n' | tee s/b.txt s/c.bin > d.txt; chmod +x a.txt",
    ] {
        bench.assert_agrees_with_git(&bench.job(script));
    }
}

#[test]
fn generated_ignore_rules_are_read_as_git_reads_them() {
    let bench = Bench::new("true");
    let job = bench.job("true");
    let pattern = r"!?/?((a|b|\*|\*\*|\?|\[ab\]|\[!a\])/){0,2}(a|b|x|y\.o|\*|\*\*|\*\.o|\?|\[a-x\])/? ?";
    let rules = prop::collection::vec(pattern, 0..4);
    let mut runner = proptest::test_runner::TestRunner::deterministic();
    for case in 0..100 {
        for folder in ["", "a", "b", "a/b", "a/b/a"] {
            let folder = job.tree.join(case.to_string()).join(folder);
            fs::create_dir_all(&folder).unwrap();
            let text = rules.new_tree(&mut runner).unwrap().current().join("\n");
            [".gitignore", "x", "y.o"].iter().for_each(|name| fs::write(folder.join(name), &text).unwrap());
        }
    }
    bench.assert_agrees_with_git(&job);
}

#[test]
fn an_unreadable_index_is_reported_only_if_it_could_have_hidden_something() {
    let bench = Bench::new("true");
    assert!(whole_work(&bench.job("echo junk > .git/index; touch new")).commit.is_some());
    let job = bench.job("mkdir build; touch build/x; git add -f build; echo junk > .git/index");
    let left_out = collect_without_git(&job).left_out.concat();
    assert!(left_out.contains("its index cannot be read") && !left_out.contains("class="), "{left_out}");
}

#[test]
fn commits_that_only_a_tag_reaches_become_side_branches() {
    let bench = Bench::new("true");
    let job = bench.job(
        "commit() { git commit -q --allow-empty -m $1; }; git tag -am base at-base; commit main; git tag on-main
         git checkout -qb side; commit 1; git tag on-side; commit 2
         git checkout -q --detach; commit 3; git tag -am note packed; git gc -q
         git checkout -q --detach side; commit 4; git tag v1.0; git checkout -q on-main",
    );
    let sides: Vec<_> =
        whole_work(&job).side_branches.iter().map(|side| format!("{} {}", side.name, side.commit)).collect();
    let expected = "echo side $(git rev-parse side); echo tag-packed $(git rev-parse packed^0); echo tag-v1-0 $(git rev-parse v1.0)";
    assert_eq!(sides.join("\n"), shell(&job.tree, expected));
}

#[test]
fn a_job_that_changes_nothing_returns_nothing_though_line_endings_are_not_as_declared() {
    let bench = Bench::new(
        r"printf 'a\r\n' > z.txt; git add .; echo '*.txt text' > .gitattributes; git add .gitattributes",
    );
    for _ in 0..20 {
        let job = bench.job("true");
        let (index, file) =
            (job.git_folder.join("index").metadata().unwrap(), job.tree.join("z.txt").metadata().unwrap());
        assert!((index.mtime(), index.mtime_nsec()) > (file.ctime(), file.ctime_nsec()));
        assert_eq!(whole_work(&job), Work::default());
    }
    let job = bench.job("git commit -q --allow-empty -m own");
    assert_eq!(whole_work(&job).commit.unwrap().as_str(), shell(&job.tree, "git rev-parse HEAD"));
}

#[test]
fn collecting_leaves_the_tree_as_it_was_and_the_job_can_go_on() {
    let bench = Bench::new("true");
    let job = bench.job(
        "echo 1 > first; git add .; git commit -qm first; echo 2 > staged; git add staged; echo 3 > loose
         mkdir odd; mkfifo odd/.gitignore odd/.gitattributes; echo 4 > odd/shut; chmod 200 odd/shut; chmod 500 odd; chmod 700 .",
    );
    let state = || {
        shell(&job.tree, "ls -ld . odd odd/* odd/.git*; find . -type f ! -name shut -exec cksum {} + | sort")
    };
    let (before, first) = (state(), whole_work(&job));
    assert_eq!((state(), whole_work(&job)), (before, first.clone()));
    assert_eq!(shell(&bench.result(&job, &first), "cat first staged loose odd/shut"), "1\n2\n3\n4");

    shell(
        &job.tree,
        "chmod 700 odd; rm -r odd loose; git commit -qm second; git gc -q --prune=now; git fsck; echo 5 > first",
    );
    bench.assert_agrees_with_git(&job);
    shell(&job.tree, &format!("git reset -q --hard {}", bench.source.commit));
    assert!(whole_work(&job).is_empty() && !job.result_pack().exists());
}

#[test]
fn a_result_on_top_of_a_snapshot_is_checked_out_with_a_working_git_directory() {
    let mut bench = Bench::new("true");
    let script = "git clone -q origin dirty; cd dirty; echo dirty > b.txt; git add .
                  git -c user.name=Test -c user.email=test@example.com commit -qm snapshot
                  printf 'HEAD\\n^HEAD~\\n' | git pack-objects -q --revs --thin --stdout > ../pack; git rev-parse HEAD";
    let commit = shell(bench.folder.path(), script).parse().unwrap();
    bench.source.snapshot = Some(Snapshot { pack: PackId::random(), commit });
    let job = bench.empty("job");
    fs::rename(bench.folder.path().join("pack"), job.snapshot_pack()).unwrap();
    checkout::run(&job, &job, bench.source.base(), None).unwrap();
    let look = "git fsck --full; git status --porcelain; git log --format=%s | cut -c-8; cat *.txt; git commit -q --allow-empty -m more";
    assert_eq!(shell(&bench.result(&job, &Work::default()), look), "snapshot\nbase\none\ndirty");

    shell(&job.tree, "git rm -q a.txt; git commit -qm own; echo new > c.txt; mkdir build; touch build/junk");
    let fresh = bench.result(&job, &whole_work(&job));
    assert_eq!(shell(&fresh, look), "Work\nown\nsnapshot\nbase\ndirty\nnew");
    assert!(!fresh.join("build").exists());
}

#[test]
fn a_secret_is_found_wherever_the_work_would_carry_it() {
    let bench = Bench::new("echo already-public > old; git add old");
    let secrets = [
        ("KEY", " sk.one/two\n"),
        ("PART", "one/tw"),
        ("PEM", "line \"1\"\nline 2\n"),
        ("OLD", "already-public"),
        ("EMPTY", " \n"),
    ]
    .map(|(name, value)| Secret::new(name.parse().unwrap(), value.to_owned(), &[]).unwrap());
    let commit = "git commit -q --allow-empty";
    for (script, expected) in [
        ("echo harmless > new; mv old moved; mkdir build; echo sk.one/two > build/ignored".to_owned(), ""),
        (r"printf '\0\377sk.one/two' > binary".to_owned(), "KEY PART"),
        (
            format!("echo sk.one/two > f; git add f; {commit} -m 1; git rm -q f; {commit} -m 2; git gc -q"),
            "KEY PART",
        ),
        ("mkdir sk.one; touch sk.one/two".to_owned(), "KEY PART"),
        (format!("{commit} -m 'use sk.one/two'"), "KEY PART"),
        (format!("{commit} -m 1 --author 'a <one/tw@example.com>'"), "PART"),
        ("echo one/tw > a.txt; git stash -q".to_owned(), "PART"),
        (format!("git checkout -qb sk.one/two; {commit} -m 1; git checkout -q -"), "KEY PART"),
        (r#"printf 'line "1"\nline 2' > f"#.to_owned(), "PEM"),
        (r#"printf 'line "1"\r\nline 2\r\n' > f"#.to_owned(), "PEM"),
        (r#"printf %s '{"key": "line \"1\"\nline 2\n"}' > f"#.to_owned(), "PEM"),
        ("echo more >> old".to_owned(), "OLD"),
    ] {
        let job = bench.job(&script);
        let found = leaks::find(&job, &whole_work(&job), &secrets).unwrap();
        assert_eq!(found.iter().map(SecretName::as_str).collect::<Vec<_>>().join(" "), expected, "{script}");
    }
}

#[test]
fn files_that_came_back_without_their_history_are_searched_too() {
    let bench = Bench::new("true");
    let job = bench.job("echo hunter2 > f; git add f; git commit -qm 1; for o in .git/objects/??/*; do rm -f $o; echo junk > $o; done");
    let Collected { work, left_out } = collect_without_git(&job);
    assert!(left_out.concat().contains("the job's own commits"), "{left_out:?}");
    let secrets = [Secret::new("KEY".parse().unwrap(), "hunter2".to_owned(), &[]).unwrap()];
    assert_eq!(leaks::find(&job, &work, &secrets).unwrap(), [secrets[0].name.clone()]);
}

fn collect_without_git(job: &Worktree) -> Collected {
    let request = super::Request {
        at: Timestamp::UNIX_EPOCH,
        message: "Work\n".to_owned(),
        work_began_at: None,
        caches: Vec::new(),
        artifacts: Vec::new(),
        job_git: super::JobGit::Failed,
    };
    collect::run(job, &request).unwrap().unwrap()
}
