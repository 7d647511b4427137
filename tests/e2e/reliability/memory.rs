//! A slow suite: how much heap each process takes for a gibibyte of log or of repository.

use crate::lab::{Kind, Lab, Machine, Repo, entries, text};
use muster_common::base::home::Daemon;
use std::collections::BTreeMap;
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

const GIB: u64 = 1 << 30;
const MAX_KIB: u32 = 200 * 1024;

/// Every 10 ms, looks at the daemons, one command, and all of Muster and git that they have started.
struct Gauge {
    daemons: [(u32, &'static str); 2],
    /// In KiB of `RssAnon`.
    peaks: BTreeMap<String, u32>,
}

impl Gauge {
    fn new(hub: &Machine, node: &Machine) -> Self {
        let (hub, node) =
            (hub.home().running(Daemon::Hub).unwrap(), node.home().running(Daemon::Node).unwrap());
        Self { daemons: [(hub, "hub"), (node, "node")], peaks: BTreeMap::new() }
    }

    /// Returns how many bytes the command printed.
    fn watch(&mut self, machine: &Machine, arguments: &[&str]) -> u64 {
        let mut command =
            machine.command(arguments).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut output = command.stdout.take().unwrap();
        let printed = std::thread::spawn(move || std::io::copy(&mut output, &mut std::io::sink()).unwrap());
        while command.try_wait().unwrap().is_none() {
            self.sample((command.id(), arguments[0]));
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(command.wait().unwrap().success(), "{arguments:?}: {}", machine.ok(&["jobs", "--json"]));
        printed.join().unwrap()
    }

    fn sample(&mut self, command: (u32, &str)) {
        let read =
            |pid: u32, file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let field = |pid: u32, name: &str| -> Option<u32> {
            read(pid, "status")
                .lines()
                .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
        };
        let pids =
            entries("/proc".as_ref()).into_iter().filter_map(|path| path.file_name()?.to_str()?.parse().ok());
        let parents: Vec<(u32, _)> = pids.map(|pid| (pid, field(pid, "PPid:"))).collect();
        for (root, name) in self.daemons.into_iter().chain([command]) {
            let mut family = vec![root];
            while let Some(pid) = family.pop() {
                family.extend(
                    parents.iter().filter(|(_, parent)| *parent == Some(pid)).map(|(child, _)| child),
                );
                let label = match read(pid, "cmdline").split('\0').collect::<Vec<_>>()[..] {
                    _ if pid == root => name.to_owned(),
                    [_, "internal", helper, ..] => format!("{name}: {helper}"),
                    ["git", ..] => format!("{name}: git"),
                    _ => continue,
                };
                let peak = self.peaks.entry(label).or_default();
                *peak = field(pid, "RssAnon:").unwrap_or(0).max(*peak);
            }
        }
    }

    fn judge(self, case: &str, must_have_seen: &[&str]) {
        let in_mib: BTreeMap<_, _> =
            self.peaks.iter().map(|(name, peak)| (name, peak.div_ceil(1024))).collect();
        // Written directly, since the test runner hides what a passing test prints.
        let _ = writeln!(std::io::stderr(), "MiB of heap for {case}: {in_mib:?}");
        assert!(must_have_seen.iter().all(|name| self.peaks.get(*name) > Some(&0)), "{in_mib:?}");
        assert!(self.peaks.values().all(|peak| *peak < MAX_KIB), "{in_mib:?}");
    }
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_job_that_prints_a_gibibyte() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    hub.muster_with_input(&["secret", "set", "KEY"], "something-to-mask").exits(0);
    let mut gauge = Gauge::new(&hub, &node);
    let print = ["run", "--secret", "KEY", "--", "head", "-c", &GIB.to_string(), "/dev/zero"];
    assert_eq!(gauge.watch(&repo, &print), GIB);
    assert_eq!(gauge.watch(&repo, &["logs", text(&hub.json(&["jobs"])[0]["id"])]), GIB);
    gauge.judge("a log of 1 GiB", &["hub", "node", "node: supervise", "node: proxy", "run", "logs"]);
}

/// 1 GiB that does not compress: 50,000 files of 8 KiB, 400 of 1 MiB, and 3 of 80 MiB.
const MAKE_REPOSITORY: &str = "
git init -q large; cd large; git config core.compression 0; git config gc.auto 0
for folder in $(seq 50); do mkdir $folder; head -c 8192000 /dev/urandom | split -a 3 -b 8192 - $folder/; done
head -c 400M /dev/urandom | split -b 1M - medium-
head -c 240M /dev/urandom | split -b 80M - large-
git -c core.bigFileThreshold=1 add -A; git commit -qm large";

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_repository_of_a_gibibyte() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, _) = lab.fleet(kind, &[]);
    assert!(hub.program("sh", &["-ec", MAKE_REPOSITORY]).status().unwrap().success());
    let (repo, empty) =
        (hub.in_folder(&hub.user_home.join("large")), Repo::made_by(&hub, "empty", "git init -q empty"));
    let mut gauge = Gauge::new(&hub, &node);
    gauge.watch(&repo, &["run", "--", "sh", "-c", "echo more | tee -a large-aa medium-a? 1/*"]);
    let job = &hub.json(&["jobs"])[0];
    assert!(gauge.watch(&repo, &["diff", text(&job["id"])]) > 0);
    gauge.watch(&empty, &["pull", text(&job["id"])]);
    assert_eq!(empty.shell(&format!("git rev-parse {}", text(&job["branch"]))), job["result_commit"]);
    assert!(muster_common::base::disk::size_of(&empty.folder) > GIB);
    gauge.judge("a repository of 1 GiB", &["hub", "node", "node: worktree", "run", "run: git", "pull"]);
}
