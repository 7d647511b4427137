//! Tells from a failed job's last words whether its sandbox is the cause.
//!
//! Those words are the job's own. Nothing of them is repeated but the name of a program on the daemon's `PATH`, and
//! they can ask nothing else about the host.

use super::tools::{self, Tool};
use crate::sandbox::executor::HomeToolchains;
use muster_common::config::settings::Settings;
use muster_common::fleet::posture::Posture;
use muster_common::job::report::{Ending, Exit};
use std::path::{Path, PathBuf};

const MAX_LINES: usize = 200;
const SHELLS: [&str; 6] = ["sh", "ash", "bash", "dash", "ksh", "zsh"];

/// What programs say, in lower case, when they try the network directly.
const NO_NETWORK: [&str; 12] = [
    "could not resolve host",
    "temporary failure in name resolution",
    "temporary failure resolving",
    "name or service not known",
    "failed to lookup address",
    "bad address '",
    "getaddrinfo eai_again",
    "getaddrinfo enotfound",
    "dial tcp: lookup",
    "unknownhostexception",
    "network is unreachable",
    "enetunreach",
];
const NO_LOGIN: [&str; 9] = [
    "could not read username",
    "could not read password",
    "permission denied (publickey",
    "gh auth login",
    "unable to locate credentials",
    "eneedauth",
    "please run /login",
    "missing api key",
    "_api_key is not set",
];
const READ_ONLY: [&str; 1] = ["read-only file system"];
const IN_A_CACHE: [&str; 6] = ["cache", "cargo", "rustup", "/.npm", "/pkg/mod", "/.gradle"];
const NOT_ROOT: [&str; 3] = ["are you root?", "requires superuser privilege", "must be run as root"];
const VERSION_MANAGERS: [&str; 3] = ["error: toolchain '", "for the toolchain '", "pyenv: version"];
const NO_RUST_TOOLCHAIN: [&str; 1] = ["rustup could not choose a version"];

/// One sentence on why a confined job failed, if a difference from the host is the likely cause.
pub(crate) fn explain(
    settings: &Settings,
    posture: Posture,
    exit: &Exit,
    stderr_tail: &str,
) -> Option<String> {
    let toolchains = [settings.toolchains.clone(), HomeToolchains::of(settings).shown].concat();
    Surroundings { posture, path: &tools::search_path(), toolchains: &toolchains }.explain(exit, stderr_tail)
}

struct Surroundings<'a> {
    posture: Posture,
    /// The daemon's.
    path: &'a [PathBuf],
    toolchains: &'a [PathBuf],
}

impl Surroundings<'_> {
    fn explain(&self, exit: &Exit, stderr_tail: &str) -> Option<String> {
        if !self.posture.is_confined() || exit.ending != Ending::Exited || exit.code == 0 {
            return None;
        }
        if let Some(reason) = exit.reason.as_ref().filter(|reason| !reason.starts_with("exited with")) {
            // The supervisor knows better than the job's output does, as when it ran out of memory.
            return self.about_program(reason.strip_prefix('`')?.split_once("`: command not found")?.0);
        }
        stderr_tail.lines().rev().take(MAX_LINES).find_map(|line| match missing_program(line.trim()) {
            Some(program) => self.about_program(program),
            None => self.about_words(&line.to_lowercase()).map(str::to_owned),
        })
    }

    fn about_program(&self, program: &str) -> Option<String> {
        let (folder, name) =
            program.rsplit_once('/').map_or((None, program), |(folder, name)| (Some(folder), name));
        let is_plain = |character: char| character.is_ascii_alphanumeric() || "._+-".contains(character);
        let is_meant = |listed: &&PathBuf| folder.is_none_or(|folder| *listed == Path::new(folder));
        let folders: Vec<_> = self.path.iter().filter(is_meant).cloned().collect();
        let tool = Tool::find(Some(name).filter(|name| name.chars().all(is_plain))?, &folders)?;
        let place = match self.posture {
            Posture::LinuxDockerLandlock => "this image",
            _ if tool.is_shown(self.toolchains) => return None,
            _ => "the sandbox",
        };
        let shown =
            if folder.is_some() { muster_common::base::text::one_line(&tool.path) } else { name.to_owned() };
        Some(format!("`{shown}` is on the host but not in {place}; {}", tool.way_in(self.posture)))
    }

    fn about_words(&self, line: &str) -> Option<&'static str> {
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| line.contains(phrase));
        // The proxy's own answers, which a program may print, tell of the node's network.
        Some(if says(&NO_NETWORK) && !line.contains("muster") {
            "a program seems to have ignored HTTPS_PROXY, and a sandbox has no other way out and no DNS; make it use \
             that proxy, and give its host with --allow"
        } else if says(&READ_ONLY) && says(&IN_A_CACHE) {
            "a package cache seems to be in a folder that is read-only in the sandbox; move it under /job/home with \
             --env, as in --env CARGO_HOME=/job/home/cargo"
        } else if says(&READ_ONLY) {
            "a program tried to write to a folder that is read-only in the sandbox; a job can write only to its tree, \
             its home and /tmp"
        } else if says(&NOT_ROOT) {
            "a program wants to be root, which a confined job never is; install system packages beforehand"
        } else if says(&NO_LOGIN) {
            "a program seems to lack a login, and a sandbox has none of the host's; store one with `muster secret set`, \
             and give it with --secret"
        } else if says(&NO_RUST_TOOLCHAIN) && self.posture == Posture::LinuxLandlock {
            "rustup has no default toolchain in the sandbox; run `rustup default stable` as the node's user, and see that \
             `home_toolchains` is on and that the daemon has RUSTUP_HOME if you have moved it"
        } else if self.posture == Posture::LinuxLandlock
            && says(&VERSION_MANAGERS)
            && line.contains("is not installed")
        {
            "a version or component of a toolchain is missing, and a job cannot install one; install it with rustup or \
             pyenv as the node's user"
        } else {
            return None;
        })
    }
}

/// The program that a shell, `env` or `make` says that it cannot find.
fn missing_program(line: &str) -> Option<&str> {
    let parts: Vec<&str> = line.split(": ").collect();
    let speaker = parts.first()?.rsplit('/').next()?.trim_start_matches('-').split(['[', ':']).next()?;
    let is_line_number = |part: &&str| part.trim_start_matches("line ").parse::<u32>().is_ok();
    // In a script, a shell speaks under the script's name.
    let is_shell = SHELLS.contains(&speaker) || parts.iter().any(is_line_number);
    let program = match parts[..] {
        [_, .., "command not found", program] if is_shell => program,
        [_, .., program, "not found" | "command not found"] if is_shell => program,
        [_, .., program, "No such file or directory"] if is_shell && program.starts_with('/') => program,
        [_, program, "No such file or directory" | "Command not found"]
            if ["env", "make"].contains(&speaker) =>
        {
            program
        }
        _ => return None,
    };
    Some(program.trim_start_matches("can't execute ").trim_matches(['\'', '‘', '’']))
}

#[cfg(test)]
mod tests {
    use super::*;
    use Posture::{LinuxDockerLandlock, LinuxHost, LinuxLandlock};
    use proptest::prelude::*;
    use std::os::unix::fs::PermissionsExt;

    const FAILED: Exit = Exit { ending: Ending::Exited, code: 1, reason: None };

    /// A host with `bin/cargo` on its `PATH`, and `private/key` off it.
    struct Host(tempfile::TempDir);

    impl Host {
        fn new() -> Self {
            let host = Self(tempfile::tempdir().unwrap());
            for file in ["bin/cargo", "private/key"].map(|file| host.0.path().join(file)) {
                std::fs::create_dir(file.parent().unwrap()).unwrap();
                std::fs::write(&file, "").unwrap();
                std::fs::set_permissions(&file, std::fs::Permissions::from_mode(0o755)).unwrap();
            }
            host
        }

        fn bin(&self) -> PathBuf {
            self.0.path().join("bin")
        }

        fn explain(&self, posture: Posture, exit: &Exit, tail: &str) -> Option<String> {
            Surroundings { posture, path: &[self.bin()], toolchains: &[] }.explain(exit, tail)
        }
    }

    #[test]
    fn each_way_of_saying_not_found_names_the_hosts_program() {
        let host = Host::new();
        for line in [
            "sh: 1: cargo: not found",
            "/bin/sh: cargo: not found",
            "sh: 1: exec: cargo: not found",
            "./build.sh: 12: cargo: not found",
            "./build.sh: line 3: cargo: command not found\r",
            "-bash: cargo: command not found",
            "zsh:1: command not found: cargo",
            "env: ‘cargo’: No such file or directory",
            "/usr/bin/env: 'cargo': No such file or directory",
            "env: can't execute 'cargo': No such file or directory",
            "make: cargo: No such file or directory",
            "make[2]: cargo: Command not found",
        ] {
            let why = host.explain(LinuxDockerLandlock, &FAILED, &format!("building\n{line}\nError 127\n"));
            assert!(
                why.is_some_and(|why| why.starts_with("`cargo` is on the host but not in this image; ")),
                "{line}"
            );
        }
        let exit =
            Exit { reason: Some("`cargo`: command not found in the job's PATH, /bin".into()), ..FAILED };
        let why = host.explain(LinuxLandlock, &exit, "").unwrap();
        assert!(why.contains(&format!("not in the sandbox; add {}", host.bin().display())), "{why}");
        let by_path = format!("bash: line 1: {}/cargo: No such file or directory", host.bin().display());
        assert!(host.explain(LinuxLandlock, &FAILED, &by_path).is_some());
    }

    #[test]
    fn other_failures_are_not_blamed_on_the_sandbox() {
        let (host, missing) = (Host::new(), "sh: 1: cargo: not found");
        for line in
            ["sh: 1: go: not found", "cat: cargo: No such file or directory", "error: cargo: not found", ""]
        {
            assert_eq!(host.explain(LinuxDockerLandlock, &FAILED, line), None, "{line}");
        }
        for exit in [
            Exit { code: 0, ..FAILED },
            Exit { ending: Ending::TimedOut, ..FAILED },
            Exit { reason: Some("it ran out of memory".into()), ..FAILED },
        ] {
            assert_eq!(host.explain(LinuxDockerLandlock, &exit, missing), None, "{exit:?}");
        }
        assert_eq!(host.explain(LinuxHost, &FAILED, missing), None);
        let listed =
            Surroundings { posture: LinuxLandlock, path: &[host.bin()], toolchains: &[host.0.path().into()] };
        assert_eq!(listed.explain(&FAILED, missing), None);
    }

    #[test]
    fn a_job_cannot_ask_about_files_off_the_path() {
        let host = Host::new();
        let (root, bin) = (host.0.path().display(), host.bin());
        for name in [
            format!("{root}/private/key"),
            format!("{}/../private/key", bin.display()),
            "../private/key".into(),
        ] {
            assert_eq!(
                host.explain(LinuxLandlock, &FAILED, &format!("sh: 1: {name}: not found")),
                None,
                "{name}"
            );
        }
    }

    #[test]
    fn the_network_read_only_folders_and_logins_are_recognised() {
        let host = Host::new();
        for (line, expected) in [
            ("ssh: Could not resolve hostname example.com: Try again", "ignored HTTPS_PROXY"),
            ("OSError: [Errno 101] Network is unreachable", "ignored HTTPS_PROXY"),
            ("Error: getaddrinfo EAI_AGAIN example.com", "ignored HTTPS_PROXY"),
            (
                "mkdir: cannot create directory '/usr/local/cargo/registry': Read-only file system",
                "package cache",
            ),
            ("touch: /etc/motd: Read-only file system", "only to its tree"),
            ("E: Unable to acquire the dpkg frontend lock, are you root?", "never is"),
            ("fatal: could not read Username for 'https://example.com': No such device", "--secret"),
            ("error: rustup could not choose a version of cargo to run", "RUSTUP_HOME"),
            (
                "pyenv: version `3.4' is not installed (set by /job/tree/.python-version)",
                "as the node's user",
            ),
        ] {
            let why = host.explain(LinuxLandlock, &FAILED, line);
            assert!(why.as_ref().is_some_and(|why| why.contains(expected)), "{line}: {why:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_output_gets_its_own_text_into_the_sentence(tail in "(sh|env|: |1|cargo|not found|/|\n|\u{1b}|‘|§|\0){0,12}") {
            let why = Host::new().explain(LinuxDockerLandlock, &FAILED, &format!("sh: {tail}: not found"));
            prop_assert!(why.is_none_or(|why| why.starts_with("`cargo` is on the host")));
        }
    }
}
