//! One user on one machine: a home, a `MUSTER_HOME`, and the programs that run from them.

use crate::lab::components::{is_full_run, output_of};
use crate::lab::{Ran, Running, cgroups, engine, entries, eventually, text, until};
use muster_common::base::home::{Daemon, Home};
use muster_common::base::keys::{PrivateKey, sha256_hex};
use rustix::process::{Pid, Signal, kill_process};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};
use serde_json::Value;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// What a seccomp filter denies to a machine's programs.
#[derive(Clone, Copy)]
pub(crate) enum Blocked {
    Landlock,
    UserNamespaces,
}

#[derive(Clone)]
pub(crate) struct Machine {
    pub user_home: PathBuf,
    pub state: PathBuf,
    pub folder: PathBuf,
    pub env: Vec<(String, String)>,
    pub blocked: Option<Blocked>,
    pub binary: PathBuf,
    uid: Option<u32>,
}

impl Machine {
    pub(crate) fn new(root: &Path, uid: Option<u32>) -> Self {
        let (user_home, mut binary) = (root.join("home"), PathBuf::from(env!("CARGO_BIN_EXE_muster")));
        fs::create_dir_all(&user_home).unwrap();
        if uid.is_some() {
            [root, &user_home].iter().for_each(|folder| std::os::unix::fs::chown(folder, uid, uid).unwrap());
            // The build folder may be closed to that user.
            let copy = root.join("muster");
            super::install_program(&binary, &copy);
            binary = copy;
        }
        Self {
            folder: user_home.clone(),
            user_home,
            state: root.join("state"),
            env: Vec::from_iter((!is_full_run()).then(|| few_authorities(root))),
            blocked: None,
            uid,
            binary,
        }
    }

    pub(crate) fn in_folder(&self, folder: &Path) -> Self {
        Self { folder: folder.to_owned(), ..self.clone() }
    }

    pub(crate) fn with_env(&self, name: &str, value: &str) -> Self {
        Self { env: [self.env.clone(), vec![(name.to_owned(), value.to_owned())]].concat(), ..self.clone() }
    }

    /// With a shell script in the place of a system's program. All such scripts of this user's are then on its `PATH`.
    pub(crate) fn with_program(&self, name: &str, script: &str) -> Self {
        // Written by a child, since a file that this process holds open while it forks cannot be run.
        let write = format!(r#"cd; printf '#!/bin/sh\n%s\n' "$SCRIPT" > {name}; chmod +x {name}"#);
        self.with_env("SCRIPT", script).shell(&write);
        self.with_env("PATH", &format!("{}:{}", self.user_home.display(), std::env::var("PATH").unwrap()))
    }

    /// With a copy of the binary at `path`, which differs from every other.
    pub(crate) fn with_own_build(&self, path: &Path) -> Self {
        let install = r#"rm -f "$2"; cp "$1" "$2"; echo $$ >> "$2""#;
        output_of("sh", &["-ec", install, "sh", env!("CARGO_BIN_EXE_muster"), path.to_str().unwrap()])
            .unwrap();
        self.with_binary(path)
    }

    pub(crate) fn with_binary(&self, path: &Path) -> Self {
        Self { binary: path.to_owned(), ..self.clone() }
    }

    /// Any program, as this user, with nothing of the tests' own environment but the way to find programs.
    pub(crate) fn program(&self, program: impl AsRef<OsStr>, arguments: &[&str]) -> Command {
        let mut command = self.launcher(program.as_ref());
        command.args(arguments).current_dir(&self.folder).stdin(Stdio::null()).env_clear();
        command.envs(std::env::vars().filter(|(name, _)| ["PATH", "DOCKER_HOST"].contains(&name.as_str())));
        command.env("HOME", &self.user_home).env("MUSTER_HOME", &self.state).env("GIT_CONFIG_NOSYSTEM", "1");
        // Each fetch would otherwise read all of the system's authorities, of which the lab's servers use none.
        command.env("GIT_SSL_CAPATH", "/var/empty");
        command.env("GIT_CEILING_DIRECTORIES", "/tmp").envs(self.env.clone());
        if let Some(filter) = self.blocked.map(filter) {
            let apply =
                move || seccompiler::apply_filter(&filter).map_err(|_| std::io::ErrorKind::Other.into());
            // SAFETY: the closure only makes system calls, with pointers to its own values.
            unsafe { command.pre_exec(apply) };
        }
        command
    }

    /// To change the user or to search another `PATH` itself, `Command` would fork, and so copy the memory of all tests.
    fn launcher(&self, program: &OsStr) -> Command {
        let mut command;
        if let Some(uid) = self.uid {
            let docker = fs::metadata("/var/run/docker.sock").map_or(65_534, |socket| socket.gid());
            command = Command::new("/usr/bin/setpriv");
            command.args([format!("--reuid={uid}"), format!("--regid={uid}"), format!("--groups={docker}")]);
        } else if Path::new(program).is_absolute() {
            return Command::new(program);
        } else {
            command = Command::new("/usr/bin/env");
        }
        command.arg(program);
        command
    }

    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        self.program(&self.binary, arguments)
    }

    pub(crate) fn begin(&self, arguments: &[&str]) -> Running {
        Running::start(self.command(arguments))
    }

    #[track_caller]
    pub(crate) fn muster(&self, arguments: &[&str]) -> Ran {
        self.begin(arguments).finish()
    }

    #[track_caller]
    pub(crate) fn muster_with_input(&self, arguments: &[&str], input: &str) -> Ran {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(input.as_bytes()).unwrap();
        drop(writer);
        let mut command = self.command(arguments);
        command.stdin(reader);
        Running::start(command).finish()
    }

    /// Standard output, trimmed, of a command that must succeed.
    #[track_caller]
    pub(crate) fn ok(&self, arguments: &[&str]) -> String {
        self.muster(arguments).exits(0).stdout.trim().to_owned()
    }

    #[track_caller]
    pub(crate) fn json(&self, arguments: &[&str]) -> Value {
        self.muster(&[&["--json"], arguments].concat()).exits(0).json()
    }

    #[track_caller]
    pub(crate) fn shell(&self, script: &str) -> String {
        Running::start(self.program("/bin/sh", &["-ec", script])).finish().exits(0).stdout.trim().to_owned()
    }

    /// Runs a shell script as a job.
    #[track_caller]
    pub(crate) fn run(&self, flags: &[&str], script: &str) -> Ran {
        self.muster(&[&["run"], flags, &["--", "sh", "-c", script]].concat())
    }

    /// Runs a script that must succeed, and returns the finished job.
    #[track_caller]
    pub(crate) fn job(&self, flags: &[&str], script: &str) -> Value {
        let id = self.detach(flags, &format!("set -e; {script}"));
        let job = self.muster(&["wait", "--json", &id]).json();
        assert_eq!(job["state"], "succeeded", "{job}\n{}", self.muster(&["logs", &id]).stderr);
        job
    }

    #[track_caller]
    pub(crate) fn detach(&self, flags: &[&str], script: &str) -> String {
        self.run(&[&["--detach"], flags].concat(), script).exits(0).stdout.trim().to_owned()
    }

    #[track_caller]
    pub(crate) fn await_log(&self, id: &str, expected: &str) {
        until(&format!("job {id} prints {expected}"), || {
            self.muster(&["logs", id]).stdout.contains(expected)
        });
    }

    #[track_caller]
    pub(crate) fn await_job(&self, id: &str, state: &str) -> Value {
        eventually(&format!("job {id} is {state}"), || {
            Some(self.json(&["show", id])).filter(|job| job["state"] == state)
        })
    }

    #[track_caller]
    pub(crate) fn await_node(&self, name: &str, state: &str) -> Value {
        eventually(&format!("{name} is {state}"), || {
            // It may not have enrolled yet.
            let shown = self.muster(&["node", "show", "--json", name]);
            (!shown.stderr.contains("no node is named"))
                .then(|| shown.exits(0).json())
                .filter(|node| node["state"] == state)
        })
    }

    /// For a node's first start. Reading its log is much cheaper than asking the hub again and again.
    pub(super) fn await_attested(&self) {
        let log = self.home().log_file(Daemon::Node);
        until("the node has attested", || fs::read_to_string(&log).unwrap().contains("attestation"));
    }

    pub(crate) fn token(&self, flags: &[&str]) -> String {
        self.ok(&[&["token", "create"], flags].concat())
    }

    pub(crate) fn user_name(&self) -> String {
        text(&self.json(&["status"])["user"]["name"]).to_owned()
    }

    pub(crate) fn home(&self) -> Home {
        Home::at(&self.state).unwrap()
    }

    pub(crate) fn configure(&self, toml: &str) {
        self.make_state();
        fs::write(self.state.join("muster.toml"), toml).unwrap();
    }

    fn make_state(&self) {
        if !self.state.exists() {
            fs::create_dir_all(&self.state).unwrap();
            std::os::unix::fs::chown(&self.state, self.uid, self.uid).unwrap();
        }
    }

    fn start_daemon(&self, daemon: Daemon, flags: &[&str]) -> u32 {
        self.make_state();
        let log = File::options().create(true).append(true).open(self.home().log_file(daemon)).unwrap();
        let mut command = self.command(&[&[&daemon.to_string(), "serve"], flags].concat());
        let mut child = command.stdout(Stdio::null()).stderr(log).spawn().unwrap();
        let pid = child.id();
        std::thread::spawn(move || child.wait());
        until(&format!("the {daemon} runs"), || self.home().running(daemon) == Some(pid));
        pid
    }

    pub(crate) fn start_hub(&self) {
        let pid = self.start_daemon(Daemon::Hub, &["--listen", "127.0.0.1:0"]);
        until("the hub listens", || {
            muster_hub::Listening::of(&self.home()).is_some_and(|hub| hub.pid == Some(pid))
        });
    }

    pub(crate) fn start_node(&self, flags: &[&str]) {
        let runtimes = self.state.join("node/runtimes");
        if let Some(shared) = self
            .shared_runtimes()
            .filter(|shared| shared.exists() && !runtimes.exists() && self.state.join("node").exists())
        {
            link_folder(&shared, &runtimes);
        }
        self.start_daemon(Daemon::Node, flags);
    }

    /// A node copies its program for its sandboxes, which takes longer than the rest of its start. So nodes get links
    /// to the copy that an earlier one made.
    fn shared_runtimes(&self) -> Option<PathBuf> {
        let built =
            self.binary.metadata().ok().filter(|_| self.binary == Path::new(env!("CARGO_BIN_EXE_muster")))?;
        Some(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!(
            "runtimes/{}-{}",
            built.ino(),
            built.mtime()
        )))
    }

    /// As `kill -9` does.
    pub(crate) fn kill(&self, daemon: Daemon) {
        if let Some(pid) = self.home().running(daemon) {
            let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL);
            until("the daemon is gone", || self.home().running(daemon).is_none());
        }
    }

    /// Where a running job's tree is on this node.
    pub(crate) fn tree_of(&self, id: &str) -> PathBuf {
        let is_its = |sandbox: &PathBuf| {
            fs::read_to_string(sandbox.join("used")).is_ok_and(|attempt| attempt.starts_with(id))
        };
        eventually("the job has a tree", || {
            entries(&self.state.join("node/sandboxes")).into_iter().find(is_its)
        })
        .join("job/tree")
    }

    /// What marks a container as this node's.
    pub(crate) fn container_label(&self) -> Option<String> {
        self.node_label().map(|label| format!("muster.node={label}"))
    }

    fn node_label(&self) -> Option<String> {
        let identity = muster_node::Identity::load(&self.home()).ok()??;
        let key = sha256_hex(PrivateKey::from_pem(&identity.credentials.key_pem).unwrap().public_key());
        Some(key[..16].to_owned())
    }

    /// Ends a running job's wait for the file `go`.
    pub(crate) fn let_go(&self, id: &str) {
        fs::write(self.tree_of(id).join("go"), "").unwrap();
    }

    /// Those of the engine's containers or images that have this node's label.
    fn labelled(&self, list: fn(&str) -> Vec<Value>) -> Vec<Value> {
        self.container_label().map(|label| list(&label)).unwrap_or_default()
    }

    /// Each container that has this node's label, with its sandbox, if any.
    pub(crate) fn all_containers(&self) -> Vec<(String, String)> {
        let with_sandbox = |container: &Value| {
            let sandbox = container["Labels"]["muster.sandbox"].as_str().unwrap_or_default();
            (text(&container["Id"])[..12].to_owned(), sandbox.to_owned())
        };
        self.labelled(engine::containers).iter().map(with_sandbox).collect()
    }

    /// The folders of the sandboxes and trees that are ready for a job, or being made.
    pub(crate) fn spares(&self) -> Vec<PathBuf> {
        entries(&self.state.join("node/spares"))
    }

    /// Those that are not spares. A job's goes a moment after the job has ended.
    pub(crate) fn containers(&self) -> Vec<String> {
        let (before, containers, after) = (self.spares(), self.all_containers(), self.spares());
        let is_spare = |sandbox: &str| before.iter().chain(&after).any(|spare| spare.ends_with(sandbox));
        containers.into_iter().filter(|(_, sandbox)| !is_spare(sandbox)).map(|(id, _)| id).collect()
    }

    pub(crate) fn built_images(&self) -> Vec<String> {
        let images = self.labelled(engine::images);
        let tags = images.iter().filter_map(|image| image["RepoTags"].as_array()).flatten().map(text);
        tags.filter(|tag| *tag != "<none>:<none>").map(str::to_owned).collect()
    }

    #[track_caller]
    pub(crate) fn await_clean(&self) {
        let is_empty = |name: &str| entries(&self.state.join("node").join(name)).is_empty();
        until("the node has cleaned up", || {
            ["attempts", "sandboxes", "scratch", "kept"].into_iter().all(is_empty)
                && self.containers().is_empty()
        });
    }

    pub(crate) fn tear_down(&self) {
        self.kill(Daemon::Node);
        self.kill(Daemon::Hub);
        let runtimes = self.state.join("node/runtimes");
        if let Some(shared) =
            self.shared_runtimes().filter(|shared| !shared.exists() && entries(&runtimes).len() == 1)
        {
            entries(shared.parent().unwrap())
                .iter()
                .filter(|old| **old != shared)
                .for_each(|old| drop(fs::remove_dir_all(old)));
            link_folder(&runtimes, &shared);
        }
        // Jobs outlive their daemon, so each is told to stop as the daemon would tell it.
        for attempt in entries(&self.state.join("node/attempts")) {
            if let Ok(mut supervisor) = std::os::unix::net::UnixStream::connect(attempt.join("control")) {
                let stop = br#"{"Stop":"Cancelled"}"#;
                let frame = [&(stop.len() as u32).to_be_bytes()[..], stop].concat();
                let _ = supervisor.write_all(&frame).and_then(|()| supervisor.read_to_end(&mut Vec::new()));
            }
        }
        self.all_containers()
            .iter()
            .for_each(|(container, _)| drop(output_of("docker", &["rm", "--force", container])));
        for sandbox in entries(&self.state.join("node/sandboxes"))
            .iter()
            .filter(|sandbox| sandbox.join("upper").exists())
        {
            let _ = output_of("umount", &["--lazy", sandbox.join("job").to_str().unwrap()]);
        }
        for image in self.labelled(engine::images) {
            let _ = output_of("docker", &["image", "rm", text(&image["Id"])]);
        }
        self.node_label().iter().for_each(|label| cgroups::remove(label));
        for log in [Daemon::Hub, Daemon::Node].map(|daemon| self.home().log_file(daemon)) {
            let lines = fs::read_to_string(&log).unwrap_or_default();
            if std::thread::panicking() && !lines.is_empty() {
                #[allow(clippy::print_stderr, reason = "the test runner shows this beside the failure")]
                let () = eprintln!("--- {}\n{lines}", log.display());
            } else {
                assert!(!lines.contains("panicked"), "{lines}");
            }
        }
    }
}

/// A hub hands git all of the system's authorities for each fetch, and reading them takes longer than the fetch. The
/// lab's servers use none of them, so one stands for all, except in a full run.
fn few_authorities(root: &Path) -> (String, String) {
    static AUTHORITY: LazyLock<String> =
        LazyLock::new(|| rcgen::generate_simple_self_signed(["example.com".to_owned()]).unwrap().cert.pem());
    let file = root.join("system-authorities.pem");
    fs::write(&file, &*AUTHORITY).unwrap();
    ("SSL_CERT_FILE".to_owned(), file.display().to_string())
}

fn filter(blocked: Blocked) -> BpfProgram {
    let new_user = libc::CLONE_NEWUSER as u64;
    let asks_for_one =
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(new_user), new_user)
            .unwrap();
    let rule = match blocked {
        Blocked::Landlock => (libc::SYS_landlock_create_ruleset, Vec::new()),
        Blocked::UserNamespaces => (libc::SYS_unshare, vec![SeccompRule::new(vec![asks_for_one]).unwrap()]),
    };
    let (denial, arch) =
        (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH.try_into().unwrap());
    SeccompFilter::new([rule].into(), SeccompAction::Allow, denial, arch).unwrap().try_into().unwrap()
}

/// It makes nothing, or the whole folder. It makes nothing on another file system.
fn link_folder(from: &Path, to: &Path) {
    let script = r#"mkdir -p "${2%/*}"; trap 'rm -rf "$2.$$"' EXIT; cp -al "$1" "$2.$$"; mv -T "$2.$$" "$2""#;
    let _ = output_of("sh", &["-ec", script, "sh", from.to_str().unwrap(), to.to_str().unwrap()]);
}
