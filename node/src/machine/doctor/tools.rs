//! Finding programs and their versions, and how to get one of the host's into the sandbox.

use muster_common::base::text::one_line;
use muster_common::fleet::posture::Posture;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const TOOLS: [&str; 25] = [
    "git", "git-lfs", "gh", "ssh", "curl", "wget", "bash", "make", "cmake", "cc", "gcc", "clang", "cargo",
    "rustc", "go", "java", "node", "npm", "pnpm", "yarn", "python3", "python", "pip", "uv", "docker",
];

/// These are never started: one may log in, update itself or spend money.
const AGENTS: [&str; 6] = ["claude", "codex", "gemini", "opencode", "copilot", "cursor-agent"];

/// Some tools are launchers, which would download the real one or look for an update.
const STAY_OFFLINE: [(&str, &str); 6] = [
    ("RUSTUP_AUTO_INSTALL", "0"),
    ("GOTOOLCHAIN", "local"),
    ("COREPACK_ENABLE_NETWORK", "0"),
    ("GH_NO_UPDATE_NOTIFIER", "1"),
    ("npm_config_update_notifier", "false"),
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
];

const TIME_FOR_ONE: Duration = Duration::from_secs(8);
/// Within the time that a helper job has.
const TIME_FOR_ALL: Duration = Duration::from_secs(22);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Tool {
    pub path: String,
    /// With links followed.
    pub real_path: String,
    pub version: Version,
}

#[derive(Clone, PartialEq, Debug, Serialize, Deserialize)]
pub(super) enum Version {
    Number(String),
    /// It was not asked, gave no number, or took too long.
    Unknown,
    /// It is there and does not work, like a launcher without its toolchain.
    Fails,
}

impl Tool {
    pub(super) fn find(name: &str, path: &[PathBuf]) -> Option<Self> {
        let can_run = |file: &PathBuf| {
            file.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
        };
        let file = path
            .iter()
            .filter(|folder| folder.is_absolute())
            .map(|folder| folder.join(name))
            .find(can_run)?;
        let real_path = file.canonicalize().ok()?.display().to_string();
        Some(Self { path: file.display().to_string(), real_path, version: Version::Unknown })
    }

    /// What would give confined jobs this tool of the host's.
    pub(super) fn way_in(&self, posture: Posture) -> String {
        if posture == Posture::LinuxDockerLandlock {
            return "install it in the image, or give --image one that has it".to_owned();
        }
        let folder =
            |file: &str| one_line(&Path::new(file).parent().unwrap_or(Path::new("/")).to_string_lossy());
        let (mut folders, real) = (folder(&self.path), folder(&self.real_path));
        if is_in_a_system_folder(Path::new(&self.path)) {
            folders = real;
        } else if real != folders && !is_in_a_system_folder(Path::new(&self.real_path)) {
            folders = format!("{folders} and {real}");
        }
        format!(
            "add {folders} to the node's `toolchains` setting, with any folder that it needs, and restart the node"
        )
    }

    /// Whether the host sandbox shows it.
    pub(super) fn is_shown(&self, toolchains: &[PathBuf]) -> bool {
        let is_listed = |file: &Path| {
            let holds = |folder: &PathBuf| {
                file.starts_with(folder) || folder.canonicalize().is_ok_and(|real| file.starts_with(real))
            };
            toolchains.iter().any(holds)
        };
        [&self.path, &self.real_path]
            .map(Path::new)
            .iter()
            .all(|file| is_in_a_system_folder(file) || is_listed(file))
    }
}

fn is_in_a_system_folder(file: &Path) -> bool {
    crate::sandbox::executor::SYSTEM_FOLDERS.iter().any(|folder| file.starts_with(folder))
}

/// This process's `PATH`.
pub(super) fn search_path() -> Vec<PathBuf> {
    std::env::var_os("PATH").map(|path| std::env::split_paths(&path).collect()).unwrap_or_default()
}

/// Those of the programs that this process finds. None is started.
pub(crate) fn on_path(programs: &[String]) -> BTreeSet<String> {
    let path = search_path();
    programs.iter().filter(|program| Tool::find(program, &path).is_some()).cloned().collect()
}

pub(super) fn survey(path: &[PathBuf]) -> BTreeMap<String, Tool> {
    let end = Instant::now() + TIME_FOR_ALL;
    let with_version = |name: &str| {
        let tool = Tool::find(name, path)?;
        let version = ask_version(name, &tool.path, end.min(Instant::now() + TIME_FOR_ONE));
        Some((name.to_owned(), Tool { version: version.unwrap_or(Version::Fails), ..tool }))
    };
    let agents = AGENTS.into_iter().filter_map(|name| Some((name.to_owned(), Tool::find(name, path)?)));
    TOOLS.into_iter().filter_map(with_version).chain(agents).collect()
}

fn ask_version(name: &str, program: &str, deadline: Instant) -> std::io::Result<Version> {
    let flag = match name {
        "go" => "version",
        "java" => "-version",
        "ssh" => "-V",
        _ => "--version",
    };
    let (mut reader, writer) = std::io::pipe()?;
    let mut command = Command::new(program);
    command.arg(flag).envs(STAY_OFFLINE).stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let mut child = command.spawn()?;
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
            None => return child.kill().and_then(|()| child.wait()).map(|_| Version::Unknown),
        }
    };
    // Whatever it left running may hold the pipe open.
    rustix::io::ioctl_fionbio(&reader, true)?;
    let mut said = [0; 4096];
    let length = reader.read(&mut said).unwrap_or(0);
    let said = String::from_utf8_lossy(&said[..length]);
    Ok(match (status.success(), version_number(&said)) {
        (true, Some(number)) => Version::Number(number.to_owned()),
        // BusyBox's programs know no such flag, and work.
        (false, _) if !said.contains("BusyBox") => Version::Fails,
        _ => Version::Unknown,
    })
}

/// Nothing else of a tool's output is kept, since a wrapper may print anything.
fn version_number(said: &str) -> Option<&str> {
    let runs = said.split(|character: char| !character.is_ascii_digit() && character != '.');
    runs.map(|run| run.trim_matches('.')).find(|run| run.contains('.') && run.len() <= 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_number_is_taken_from_what_a_tool_says() {
        for (said, number) in [
            ("git version 2.39.5\n", Some("2.39.5")),
            ("go version go1.22.1 linux/amd64", Some("1.22.1")),
            ("v20.11.0", Some("20.11.0")),
            ("OpenSSH_9.2p1, OpenSSL 3.0.15", Some("9.2")),
            ("using token abc123. Tool 4.1.", Some("4.1")),
            ("no number here...", None),
        ] {
            assert_eq!(version_number(said), number, "{said}");
        }
    }

    #[test]
    fn a_tool_that_never_answers_is_given_up_on() {
        // Given `version`, as `go` is, `yes` repeats it until the pipe is full.
        let yes = Tool::find("yes", &search_path()).unwrap();
        assert_eq!(ask_version("go", &yes.path, Instant::now()).unwrap(), Version::Unknown);
    }
}
