//! A git repository on a machine. Commands on it run inside it.

use crate::lab::{Machine, text};
use serde_json::Value;

pub(crate) struct Repo(Machine);

impl std::ops::Deref for Repo {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

impl crate::lab::Lab {
    /// A submitter whom an admin's repository lists, in a clone of it.
    pub(crate) fn teammate(&self, repo: &Repo, name: &str) -> Repo {
        let person = self.person(repo, name, "submitter");
        let users = repo.json(&["repo", "add"])["users"].as_array().unwrap().clone();
        let flags = users.iter().map(text).chain([name]).flat_map(|user| ["--user", user]);
        repo.ok(&["repo", "set"].into_iter().chain(flags).collect::<Vec<_>>());
        let origin = repo.shell("git config remote.origin.url || true");
        let remote =
            if origin.is_empty() { "remove origin".to_owned() } else { format!("set-url origin {origin}") };
        Repo::made_by(
            &person,
            "clone",
            &format!("git clone -q {:?} clone; git -C clone remote {remote}", repo.folder),
        )
    }
}

impl Repo {
    /// One commit on `trunk`, with `a.txt`, `docs/b.txt`, and a `.gitignore` for `build/`.
    pub(crate) fn new(machine: &Machine, name: &str) -> Self {
        let repo = Self::made_by(machine, name, &format!("git init -q -b trunk {name}"));
        repo.commit("echo one > a.txt; mkdir docs; echo two > docs/b.txt; echo build/ > .gitignore");
        repo
    }

    /// The repository that a script makes at `name`, in the user's home.
    pub(crate) fn made_by(machine: &Machine, name: &str, script: &str) -> Self {
        let at_home = machine.in_folder(&machine.user_home);
        at_home.shell(
            "git config --global user.name 'Test Submitter'; git config --global user.email submitter@example.com
             git config --global maintenance.auto false",
        );
        at_home.shell(script);
        Self(machine.in_folder(&machine.user_home.join(name)))
    }

    /// Runs a script, commits what it changed, and returns the commit.
    pub(crate) fn commit(&self, script: &str) -> String {
        self.shell(&format!("{script}; git add -A; git commit -qm change; git rev-parse HEAD"))
    }

    /// Pulls a job's branch, checks the repository, and returns the branch's name.
    #[track_caller]
    pub(crate) fn pull(&self, job: &Value) -> String {
        self.ok(&["pull", text(&job["id"])]);
        let branch = text(&job["branch"]).to_owned();
        assert_eq!(
            self.shell(&format!("git fsck --no-dangling >&2; git rev-parse {branch}")),
            job["result_commit"]
        );
        branch
    }

    /// Pulls a job's branch, and lists what it changed as `A name`, `M name` or `D name`.
    #[track_caller]
    pub(crate) fn changes(&self, job: &Value) -> Vec<String> {
        let (branch, base) = (self.pull(job), text(&job["base_commit"]));
        let listed = self.shell(&format!("git diff --no-renames --name-status {base} {branch}"));
        listed.lines().map(|line| line.replace('\t', " ")).collect()
    }

    #[track_caller]
    pub(crate) fn file(&self, job: &Value, path: &str) -> String {
        self.shell(&format!("git show {}:{path}", self.pull(job)))
    }

    /// Every file and its content, in the git directory too.
    pub(crate) fn fingerprint(&self) -> String {
        self.shell("find . -type f -print0 | sort -z | xargs -0 sha256sum")
    }
}
