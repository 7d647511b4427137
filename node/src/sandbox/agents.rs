//! The agents that are installed on the node, for jobs in any image.
//!
//! Every sandbox mounts one folder, which holds a copy of each agent and a `bin` that leads to them. They are copies
//! because an installer may replace an agent while a job runs it, and because an engine may not see the node's files.

use super::executor::SYSTEM_FOLDERS;
use crate::base::folders::{self, Folders};
use crate::base::sandbox_dir::AGENTS;
use anyhow::{Result, ensure};
use muster_common::base::keys::sha256_hex;
use muster_common::config::settings::{ExecutorChoice, Settings};
use muster_common::job::tools::TOOLS;
use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Where installers put a program in the user's home. A service manager has none of these on its PATH.
#[rustfmt::skip]
const INSTALL_FOLDERS: [&str; 9] = [
    ".local/bin", ".claude/local/node_modules/.bin", ".npm-global/bin", ".npm/bin", ".bun/bin", ".opencode/bin", ".cargo/bin",
    ".local/share/pnpm", ".volta/bin",
];
const MAX_FILES: usize = 200_000;

#[derive(Clone)]
pub(crate) struct NodeAgents {
    folders: Folders,
    /// Whether sandboxes may have programs from the user's home.
    uses_home: bool,
    sees_system_folders: bool,
    refreshing: Arc<parking_lot::Mutex<()>>,
}

/// The node's agents come last, so that an image's own is the one that runs.
pub(crate) fn add_to_path(path: &mut String) {
    if !path.contains(AGENTS) {
        *path += &format!(":{AGENTS}/bin");
    }
}

fn can_run(file: &Path) -> bool {
    file.metadata().is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
}

/// Where the program of that name is installed, on the node's PATH or else where installers put it.
pub fn find(name: &str) -> Option<PathBuf> {
    let (path, home) = (std::env::var_os("PATH").unwrap_or_default(), std::env::home_dir());
    let in_home = home.iter().flat_map(|home| {
        let mut of_nvm = folders::entries(&home.join(".nvm/versions/node")).unwrap_or_default();
        of_nvm.sort_by_key(|version| {
            std::cmp::Reverse(version.join("bin").join(name).symlink_metadata().map(|link| link.mtime()).ok())
        });
        INSTALL_FOLDERS
            .map(|folder| home.join(folder))
            .into_iter()
            .chain(of_nvm.into_iter().map(|version| version.join("bin")))
    });
    let folders = std::env::split_paths(&path).filter(|folder| folder.is_absolute()).chain(in_home);
    folders.map(|folder| folder.join(name)).find(|file| !name.contains('/') && can_run(file))
}

/// The file or folder that holds all of a program, and nothing of its user's.
fn package_of(program: &Path) -> &Path {
    let is_named = |path: Option<&Path>, names: &[&str]| {
        path.and_then(Path::file_name).is_some_and(|name| names.iter().any(|one| name == *one))
    };
    if let Some(modules) = program.ancestors().filter(|folder| folder.ends_with("node_modules")).last() {
        let is_scoped =
            program.strip_prefix(modules).is_ok_and(|rest| rest.to_string_lossy().starts_with('@'));
        // npm keeps what a global package needs inside it. Other installers put that beside it.
        let depth = if is_named(modules.parent(), &["lib"]) { 1 + usize::from(is_scoped) } else { 0 };
        return program
            .ancestors()
            .find(|folder| folder.ancestors().nth(depth) == Some(modules))
            .unwrap_or(modules);
    }
    let is_a_version = |folder: &&Path| is_named(folder.parent(), &["versions", "releases"]);
    program.ancestors().take(3).find(is_a_version).unwrap_or(program)
}

fn is_for_node(program: &Path) -> bool {
    let mut start = Vec::new();
    let _ = fs::File::open(program).and_then(|file| file.take(200).read_to_end(&mut start));
    let first_line = String::from_utf8_lossy(&start).lines().next().unwrap_or_default().to_owned();
    first_line.starts_with("#!") && first_line.split([' ', '/']).any(|word| word == "node")
}

impl NodeAgents {
    pub(super) fn new(folders: &Folders, settings: &Settings) -> Self {
        let sees_system_folders = settings.executor != ExecutorChoice::Docker;
        Self {
            folders: folders.clone(),
            uses_home: settings.home_toolchains,
            sees_system_folders,
            refreshing: Arc::default(),
        }
    }

    /// Those of the hub's agents that an unconfined step finds.
    pub(crate) fn installed(&self, programs: &[String]) -> BTreeSet<String> {
        programs
            .iter()
            .filter(|name| !TOOLS.contains(&name.as_str()) && find(name).is_some())
            .cloned()
            .collect()
    }

    /// For an agent that could not be started in a container.
    pub(crate) fn why_not_in_image(&self, program: &str) -> String {
        match self.folders.agents.join("bin").join(program).symlink_metadata() {
            Ok(_) if !program.contains('/') => format!(
                "the node's {program} cannot run in this image, which lacks its C library or its interpreter, as Alpine does; \
                 use an image with a recent glibc, or put {program} in the image"
            ),
            _ => format!("neither the image nor its node has a {program} that runs; install it on the node"),
        }
    }

    /// Brings the copies of these programs up to date. One that cannot be copied is one that sandboxes lack.
    pub(crate) async fn refresh(&self, programs: Vec<String>) {
        let agents = self.clone();
        let refreshed = crate::base::blocking(move || {
            let _alone = agents.refreshing.lock();
            for folder in [agents.folders.agents.clone(), agents.folders.agents.join("bin")] {
                folders::create_open(&folder)?;
            }
            let is_an_agent = |name: &&String| {
                !TOOLS.contains(&name.as_str()) && !name.contains('/') && !name.starts_with('.')
            };
            for name in programs.iter().filter(is_an_agent) {
                if let Err(error) = agents.refresh_one(name) {
                    tracing::warn!("cannot give sandboxes the agent {name}: {error:#}");
                }
            }
            agents.remove_unused()
        });
        if let Err(error) = refreshed.await {
            tracing::warn!("cannot give sandboxes the node's agents: {error:#}");
        }
    }

    /// `None` if it is missing, if sandboxes see it anyway, or if the node's owner keeps it from them.
    fn to_copy(&self, name: &str) -> Option<(PathBuf, PathBuf)> {
        let (link, home) = (find(name)?, std::env::home_dir().and_then(|home| home.canonicalize().ok()));
        let program = link.canonicalize().ok()?;
        let is_in_home =
            |path: &Path| home.as_ref().is_some_and(|home| home.parent().is_some() && path.starts_with(home));
        let is_of_system =
            |path: &Path| SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder)) && !is_in_home(path);
        let is_seen = self.sees_system_folders && is_of_system(&link) && is_of_system(&program);
        (!is_seen && (self.uses_home || !is_in_home(&program))).then_some((link, program))
    }

    fn refresh_one(&self, name: &str) -> Result<()> {
        let entry = self.folders.agents.join("bin").join(name);
        let Some((link, program)) = self.to_copy(name) else {
            let _ = fs::remove_file(entry);
            return Ok(());
        };
        let copy = self.copy(&program, package_of(&program))?;
        let draft = self.folders.scratch.join(muster_common::base::ids::random_id());
        let node = Some(link.with_file_name("node")).filter(|node| can_run(node)).or_else(|| find("node"));
        if let Some(node) = node.filter(|_| is_for_node(&program)) {
            let node = node.canonicalize()?;
            let (node, copy) =
                (shlex::try_quote(&self.copy(&node, &node)?)?.into_owned(), shlex::try_quote(&copy)?);
            // The project's own version of Node may be too old for the agent, so it is the second choice.
            fs::write(
                &draft,
                format!(
                    "#!/bin/sh\nnode={node}\n\"$node\" --version >/dev/null 2>&1 || node=node\nexec \"$node\" {copy} \"$@\"\n"
                ),
            )?;
            folders::set_mode(&draft, 0o755)?;
        } else {
            symlink(copy, &draft)?;
        }
        Ok(fs::rename(draft, entry)?)
    }

    /// Copies the package, unless that has been done. Returns the program's path in a sandbox.
    fn copy(&self, program: &Path, package: &Path) -> Result<String> {
        let stamp = |path: &Path| {
            path.metadata().map(|file| (file.ino(), file.size(), file.mtime(), file.mtime_nsec()))
        };
        let version =
            &sha256_hex(format!("{:?}", (program, stamp(program)?, stamp(package)?)).as_bytes())[..16];
        let (folder, above) = (self.folders.agents.join(version), package.parent().unwrap_or(package));
        if !folder.exists() {
            let staging = tempfile::tempdir_in(&self.folders.scratch)?;
            copy_all(package, &staging.path().join(package.strip_prefix(above)?))?;
            folders::set_mode(staging.path(), 0o755)?;
            fs::rename(staging.keep(), &folder)?;
        }
        Ok(format!("{AGENTS}/{version}/{}", program.strip_prefix(above)?.display()))
    }

    /// A job may still run a copy that `bin` has moved on from, so this waits for a moment when there is none.
    fn remove_unused(&self) -> Result<()> {
        let leads_to = |entry: &PathBuf| {
            fs::read_link(entry).map(|to| to.display().to_string()).or_else(|_| fs::read_to_string(entry))
        };
        let bin = self.folders.agents.join("bin");
        let used = folders::entries(&bin)?.iter().map(leads_to).collect::<std::io::Result<String>>()?;
        let is_idle = folders::entries(&self.folders.attempts)?.is_empty();
        for copy in folders::entries(&self.folders.agents)?.into_iter().filter(|copy| is_idle && *copy != bin)
        {
            if !copy.file_name().is_some_and(|version| used.contains(&*version.to_string_lossy())) {
                self.folders.discard(&copy);
            }
        }
        Ok(())
    }
}

/// Links stay links. A file that everyone may read costs no room, if it is on the same disk.
fn copy_all(from: &Path, to: &Path) -> Result<()> {
    let (mut pending, mut files) = (vec![(from.to_owned(), to.to_owned())], 0);
    while let Some((from, to)) = pending.pop() {
        let found = from.symlink_metadata()?;
        let mode = if found.mode() & 0o100 == 0 { 0o444 } else { 0o555 };
        files += 1;
        ensure!(files <= MAX_FILES, "its package has more than {MAX_FILES} files");
        if found.is_dir() {
            folders::create_open(&to)?;
            let inner = fs::read_dir(&from)?
                .map(|entry| entry.map(|entry| entry.file_name()))
                .collect::<Result<Vec<_>, _>>()?;
            // These may hold a registry's token.
            let inner = inner.into_iter().filter(|name| name != ".npmrc" && name != "npmrc");
            pending.extend(inner.map(|name| (from.join(&name), to.join(&name))));
        } else if found.is_symlink() {
            symlink(fs::read_link(&from)?, to)?;
        } else if found.is_file() && (found.mode() & mode != mode || fs::hard_link(&from, &to).is_err()) {
            fs::copy(&from, &to)?;
            folders::set_mode(&to, mode)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agents_package_is_its_own_files_and_never_the_folder_of_its_login() {
        for (program, package) in [
            ("/h/.local/share/claude/versions/2.1.0", "/h/.local/share/claude/versions/2.1.0"),
            (
                "/h/.local/share/cursor-agent/versions/9/cursor-agent",
                "/h/.local/share/cursor-agent/versions/9",
            ),
            ("/h/.codex/packages/releases/1/bin/codex", "/h/.codex/packages/releases/1"),
            ("/usr/lib/node_modules/@scope/agent/bin/cli.js", "/usr/lib/node_modules/@scope/agent"),
            (
                "/h/.nvm/versions/node/v22/lib/node_modules/agent/cli.js",
                "/h/.nvm/versions/node/v22/lib/node_modules/agent",
            ),
            ("/h/.bun/install/global/node_modules/agent/cli.js", "/h/.bun/install/global/node_modules"),
            ("/h/.opencode/bin/opencode", "/h/.opencode/bin/opencode"),
        ] {
            assert_eq!(package_of(Path::new(program)), Path::new(package));
        }
    }
}
