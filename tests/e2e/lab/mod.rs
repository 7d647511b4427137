//! A throwaway fleet for one test. Dropping it stops whatever the test started.

pub(crate) mod agents;
pub(crate) mod api;
pub(crate) mod booted;
mod cgroups;
pub(crate) mod chromium;
pub(crate) mod components;
pub(crate) mod disk;
mod engine;
pub(crate) mod fetch;
pub(crate) mod gitea;
pub(crate) mod grpc;
mod machine;
pub(crate) mod release;
mod repo;
mod running;
pub(crate) mod shared;
pub(crate) mod terminal;

pub(crate) use machine::{Blocked, Machine};
pub(crate) use repo::Repo;
pub(crate) use running::{Ran, Running};

use serde_json::Value;
use std::cell::RefCell;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Only a test that is failing ever waits this long.
const TIMEOUT: Duration = Duration::from_secs(90);

/// Takes the value of a component that the test needs, or ends the test as skipped.
macro_rules! need {
    ($component:expr) => {
        match $component {
            Ok(component) => component,
            Err(why) => return $crate::lab::components::skip(&why),
        }
    };
}

/// Makes one test for each confined executor out of a function that takes a [`Kind`]. An attribute is for Docker's.
macro_rules! on_both_executors {
    (slow: $($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            #[test]
            #[ignore = "slow; tests/run --full runs it"]
            fn docker() {
                super::$scenario($crate::lab::Kind::Docker(need!($crate::lab::components::debian_image())));
            }

            #[test]
            #[ignore = "slow; tests/run --full runs it"]
            fn host() {
                super::$scenario(need!($crate::lab::Kind::host()));
            }
        }
    )+};

    ($($(#[$in_docker:meta])? $scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            #[test]
            $(#[$in_docker])?
            fn docker() {
                super::$scenario(need!($crate::lab::Kind::docker()));
            }

            #[test]
            fn host() {
                super::$scenario(need!($crate::lab::Kind::host()));
            }
        }
    )+};
}

/// Which executor a node has.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Docker(&'static str),
    Host,
}

impl Kind {
    pub(crate) fn docker() -> Result<Self, String> {
        components::image().map(Self::Docker)
    }

    pub(crate) fn host() -> Result<Self, String> {
        components::host_sandbox().map(|()| Self::Host)
    }

    pub(crate) fn flags(self) -> Vec<&'static str> {
        match self {
            Self::Docker(image) => vec!["--executor", "docker", "--image", image],
            Self::Host => vec!["--executor", "host"],
        }
    }

    pub(crate) fn posture(self) -> &'static str {
        if self == Self::Host { "linux_landlock" } else { "linux_docker_landlock" }
    }
}

pub(crate) struct Lab {
    folder: tempfile::TempDir,
    machines: RefCell<Vec<Machine>>,
}

impl Lab {
    pub(crate) fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("muster-test-").tempdir_in("/tmp").unwrap();
        set_mode(folder.path(), 0o755);
        Self { folder, machines: RefCell::default() }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A user's home and a `MUSTER_HOME`, both empty.
    pub(crate) fn machine(&self, name: &str) -> Machine {
        self.machine_of(name, None)
    }

    pub(crate) fn machine_of(&self, name: &str, uid: Option<u32>) -> Machine {
        let machine = Machine::new(&self.path(name), uid);
        self.machines.borrow_mut().push(machine.clone());
        machine
    }

    /// A hub, whose machine is logged in as its admin. `TEST_SHARED_STORES` puts it on PostgreSQL and S3.
    pub(crate) fn hub(&self) -> Machine {
        let hub = match std::env::var_os("TEST_SHARED_STORES") {
            Some(_) => {
                shared::Shared::new().unwrap().machine(self, "hub").with_env("MUSTER_LEADER_LEASE", "")
            }
            None => self.machine("hub"),
        };
        hub.start_hub();
        hub
    }

    /// An enrolled node that is not running yet.
    pub(crate) fn joined(&self, hub: &Machine, name: &str) -> Machine {
        let node = self.machine(name);
        node.ok(&["node", "join", &hub.token(&["--role", "node"]), "--name", name]);
        node
    }

    pub(crate) fn node(&self, hub: &Machine, name: &str, kind: Kind, flags: &[&str]) -> Machine {
        let node = self.joined(hub, name);
        node.start_node(&[&kind.flags(), flags].concat());
        node.await_attested();
        hub.await_node(name, "ready");
        node
    }

    pub(crate) fn person(&self, hub: &Machine, name: &str, role: &str) -> Machine {
        let person = self.machine(name);
        person.ok(&["login", &hub.token(&["--role", role, "--name", name])]);
        person
    }

    /// A person who was granted `--all-repositories`.
    pub(crate) fn reader(&self, hub: &Machine, name: &str, role: &str) -> Machine {
        let person = self.machine(name);
        person.ok(&["login", &hub.token(&["--role", role, "--name", name, "--all-repositories"])]);
        person
    }

    /// A hub, a node named `worker`, and a repository on the hub's machine.
    pub(crate) fn fleet(&self, kind: Kind, flags: &[&str]) -> (Machine, Machine, Repo) {
        let hub = self.hub();
        let (node, repo) = (self.node(&hub, "worker", kind, flags), Repo::new(&hub, "repo"));
        (hub, node, repo)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.machines.borrow().iter().rev().for_each(Machine::tear_down);
    }
}

/// Puts a program where any user can run it. A link saves copying a hundred megabytes.
pub(crate) fn install_program(from: &Path, to: &Path) {
    let is_open = from.symlink_metadata().unwrap().permissions().mode() & 0o777 == 0o755;
    if !is_open || std::fs::hard_link(from, to).is_err() {
        components::output_of("install", &[from.to_str().unwrap(), to.to_str().unwrap()]).unwrap();
    }
}

/// Waits for a condition, never for a time.
#[track_caller]
pub(crate) fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        let asked = Instant::now();
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < TIMEOUT, "gave up waiting until {what}");
        // Most probes start a program, which takes the processor from the work that they wait for.
        let pause = (asked.elapsed() * 4).min(began.elapsed() / 2);
        std::thread::sleep(pause.clamp(Duration::from_millis(10), Duration::from_millis(500)));
    }
}

#[track_caller]
pub(crate) fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

#[track_caller]
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

#[track_caller]
pub(crate) fn assert_has(found: &str, expected: &str) {
    assert!(found.contains(expected), "expected {expected:?} in:\n{found}");
}

/// The kinds of a job's warnings.
pub(crate) fn warnings(job: &Value) -> Vec<&str> {
    job["warnings"].as_array().unwrap().iter().map(|warning| text(&warning["kind"])).collect()
}

pub(crate) fn set_mode(path: &Path, mode: u32) {
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode)).unwrap();
}

pub(crate) fn entries(folder: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

pub(crate) fn files_under(folder: &Path) -> Vec<PathBuf> {
    let inside =
        |path: PathBuf| if path.is_dir() && !path.is_symlink() { files_under(&path) } else { vec![path] };
    entries(folder).into_iter().flat_map(inside).collect()
}

/// The files beneath a folder that hold these bytes.
pub(crate) fn files_containing(folder: &Path, needle: &[u8]) -> Vec<PathBuf> {
    let holds = |file: &PathBuf| {
        file.is_file()
            && std::fs::read(file).is_ok_and(|bytes| memchr::memmem::find(&bytes, needle).is_some())
    };
    files_under(folder)
        .into_iter()
        .filter(|file| !file.components().any(|part| part.as_os_str() == "runtimes"))
        .filter(holds)
        .collect()
}

/// A number of seconds that no other test sleeps for, by which to recognise a job's processes.
pub(crate) fn unique_sleep() -> String {
    static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(100);
    format!("300.{}{}", NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed), std::process::id())
}

/// How many processes have `sleep SECONDS` for their command line.
pub(crate) fn sleepers(seconds: &str) -> usize {
    let wanted = format!("sleep\0{seconds}\0");
    let command_lines = entries("/proc".as_ref())
        .into_iter()
        .filter_map(|process| std::fs::read(process.join("cmdline")).ok());
    command_lines.filter(|line| line == wanted.as_bytes()).count()
}
