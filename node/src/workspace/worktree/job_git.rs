//! Runs the job's own git, in a sandbox like the job's. The job decides what that git does, so nothing that this
//! prints is trusted.

use anyhow::{Context, Result, bail, ensure};
use muster_common::base::ids::CommitId;
use muster_common::base::text::shorten;
use muster_common::describe;
use muster_common::git::contents;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

const MAX_LISTED: usize = 20;
const EMPTY_BLOB: &str = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391";

/// What `git add --all` has made of each of the job's trees.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Staging {
    /// The superproject and the submodules, by their paths from the top.
    pub(super) modules: BTreeMap<String, Staged>,
    /// Those of `git worktree add`, by their paths in the sandbox.
    pub(super) worktrees: BTreeMap<String, Staged>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Staged {
    pub head: Option<CommitId>,
    pub tree: String,
    pub conflicts: Vec<String>,
    /// What git said of the files that it could not add.
    pub complaint: Option<String>,
}

struct Git {
    folder: PathBuf,
    /// A copy, so that the job's index stays as the job left it.
    index: Option<PathBuf>,
}

impl Git {
    fn run(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let mut command = Command::new("git");
        command.args([
            "-c",
            "core.fsmonitor=false",
            "-c",
            "core.splitIndex=false",
            "-c",
            "core.hooksPath=/dev/null",
        ]);
        command.args(arguments).current_dir(&self.folder).env("LC_ALL", "C");
        command.envs(self.index.iter().map(|index| ("GIT_INDEX_FILE", index)));
        // A job that has removed its `.git` must not be taken for a part of a repository around it.
        command.envs(self.folder.parent().map(|parent| ("GIT_CEILING_DIRECTORIES", parent)));
        if !input.is_empty() {
            let mut file = tempfile::tempfile()?;
            file.write_all(input).and_then(|()| file.rewind())?;
            command.stdin(file);
        }
        let output = command.output().context("cannot run git")?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            let lines: Vec<_> = said.lines().filter(|line| !line.starts_with("hint:")).collect();
            bail!("{}", shorten(&lines.join(" "), 300));
        }
        Ok(output.stdout)
    }

    fn line(&self, arguments: &[&str]) -> Result<String> {
        Ok(String::from_utf8(self.run(arguments, b"")?)?.trim_end_matches('\n').to_owned())
    }

    /// The entries of the index that are submodules, and the paths that have a conflict.
    fn links_and_conflicts(&self) -> Result<(Vec<PathBuf>, BTreeSet<String>)> {
        let (mut links, mut conflicts) = (Vec::new(), BTreeSet::new());
        for entry in fields(&self.run(&["ls-files", "-z", "--stage"], b"")?) {
            let Some(tab) = entry.iter().position(|byte| *byte == b'\t') else { continue };
            let (about, path) = (&entry[..tab], &entry[tab + 1..]);
            links.extend(about.starts_with(b"160000").then(|| as_path(path).to_owned()));
            conflicts.extend((!about.ends_with(b" 0")).then(|| String::from_utf8_lossy(path).into_owned()));
        }
        Ok((links, conflicts))
    }
}

fn fields(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|byte| *byte == 0).filter(|field| !field.is_empty())
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub(crate) fn print_staging() -> Result<()> {
    let top = std::env::current_dir()?;
    std::thread::spawn({
        let top = top.clone();
        move || close_pipes(top)
    });
    let mut staging = Staging::default();
    let mut pending = vec![PathBuf::new()];
    while let Some(path) = pending.pop() {
        contents::check_count(staging.modules.len())?;
        match stage(&top.join(&path)) {
            Ok((staged, submodules)) => {
                pending.extend(submodules.iter().map(|inner| path.join(inner)));
                staging.modules.insert(path.to_string_lossy().into_owned(), staged);
            }
            Err(error) if path.as_os_str().is_empty() => return Err(error),
            // The worker collects this submodule by itself.
            Err(_) => {}
        }
    }
    if top.join(".git/worktrees").exists() {
        let listing = Git { folder: top, index: None }.line(&["worktree", "list", "--porcelain"])?;
        let folders = listing.lines().filter_map(|line| line.strip_prefix("worktree ")).skip(1);
        for folder in folders.filter(|folder| Path::new(folder).exists()).take(MAX_LISTED) {
            let failed = |error| Staged {
                head: None,
                tree: String::new(),
                conflicts: Vec::new(),
                complaint: Some(describe(&error)),
            };
            staging
                .worktrees
                .insert(folder.to_owned(), stage(folder.as_ref()).map_or_else(failed, |(staged, _)| staged));
        }
    }
    Ok(serde_json::to_writer(std::io::stdout(), &staging)?)
}

/// git waits for ever on a named pipe in the place of a `.gitignore` or the like. This makes each read as empty.
fn close_pipes(top: PathBuf) {
    // Most trees are staged before this has cost anything.
    std::thread::sleep(Duration::from_millis(500));
    let (mut pipes, mut pending) = (Vec::new(), vec![top]);
    while let Some(folder) = pending.pop() {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => pending.push(entry.path()),
                Ok(kind)
                    if kind.is_fifo()
                        && entry.path().iter().any(|part| part.as_bytes().starts_with(b".git")) =>
                {
                    pipes.push(entry.path())
                }
                _ => {}
            }
        }
    }
    while !pipes.is_empty() {
        for pipe in &pipes {
            let _ = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(pipe);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// git refuses a pipe or a socket in the place of a tracked file, which is gone all the same.
fn drop_special_files(git: &Git) -> Result<()> {
    let is_special = |path: &&[u8]| {
        git.folder
            .join(as_path(path))
            .symlink_metadata()
            .is_ok_and(|found| !(found.is_file() || found.is_dir() || found.is_symlink()))
    };
    let tracked = git.run(&["ls-files", "-z"], b"")?;
    let input: Vec<_> = fields(&tracked).filter(is_special).flat_map(|path| [path, b"\0"].concat()).collect();
    if !input.is_empty() {
        git.run(&["update-index", "-z", "--force-remove", "--stdin"], &input)?;
    }
    Ok(())
}

/// Also returns the submodules that are checked out.
fn stage(folder: &Path) -> Result<(Staged, Vec<PathBuf>)> {
    let own = Git { folder: folder.to_owned(), index: None };
    let places = own.line(&["rev-parse", "--show-toplevel", "--absolute-git-dir"])?;
    let (top, git_dir) = places.split_once('\n').context("git names no git directory")?;
    ensure!(Path::new(top) == folder.canonicalize()?, "git takes another folder for the tree");
    let scratch = tempfile::tempdir()?;
    let (index, copy) = (Path::new(git_dir).join("index"), scratch.path().join("index"));
    if index.exists() {
        std::fs::copy(&index, &copy)?;
        // Its date says which files git may take as untouched.
        File::options().write(true).open(&copy)?.set_modified(index.metadata()?.modified()?)?;
    }
    let git = Git { index: Some(copy), ..own };
    let head =
        git.line(&["rev-parse", "--quiet", "--verify", "HEAD"]).ok().and_then(|head| head.parse().ok());
    let (links, conflicts) = git.links_and_conflicts()?;
    drop_special_files(&git)?;
    let (submodules, worktrees) = sort_repositories(&git, links)?;
    let exclusions =
        worktrees.iter().map(|path| format!(":(exclude,literal){}", path.display())).collect::<Vec<_>>();
    let add = |options: &[&str]| {
        let paths = ["--", "."].into_iter().chain(exclusions.iter().map(String::as_str));
        git.run(
            &["add", "--all", "--ignore-errors"]
                .into_iter()
                .chain(options.iter().copied())
                .chain(paths)
                .collect::<Vec<_>>(),
            b"",
        )
    };
    // New files outside a sparse checkout take an option that an old git lacks.
    let complaint = add(&[]).err().filter(|_| add(&["--sparse"]).is_err()).map(|error| describe(&error));
    let conflicts = conflicts.into_iter().take(MAX_LISTED).collect();
    Ok((Staged { head, tree: git.line(&["write-tree"])?, conflicts, complaint }, submodules))
}

/// Returns the submodules, and the worktrees that lie in the tree. Of any other repository in it git would add only
/// a pointer that leads nowhere, so this makes git take its files.
fn sort_repositories(git: &Git, links: Vec<PathBuf>) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let declared =
        muster_common::git::gitmodules::parse(&super::history::read_text(&git.folder, ".gitmodules"));
    let (mut submodules, mut worktrees, mut seen) = (Vec::new(), Vec::new(), BTreeSet::new());
    let mut found: Vec<_> = links.into_iter().map(|path| (path, true)).collect();
    loop {
        let untracked = git.run(&["ls-files", "-z", "--others", "--exclude-standard"], b"")?;
        found.extend(
            fields(&untracked).filter_map(|path| Some((as_path(path.strip_suffix(b"/")?).to_owned(), false))),
        );
        let mut changes = Vec::new();
        for (path, is_linked) in found.drain(..).filter(|(path, _)| seen.insert(path.clone())) {
            let (link, name) =
                (super::history::read_text(&git.folder, path.join(".git")), path.as_os_str().as_bytes());
            let removal = [b"0 ", EMPTY_BLOB.as_bytes(), b"\t", name, b"\0"].concat();
            if !git.folder.join(&path).join(".git").exists() {
                continue;
            } else if link.contains("/worktrees/") {
                changes.extend(removal);
                worktrees.push(path);
            } else if declared.contains_key(&path) || (is_linked && link.contains("/modules/")) {
                submodules.push(path);
            } else {
                // git looks into a folder of which the index has a file, and then drops the file that is not there.
                changes.extend(
                    [&removal, &b"100644 "[..], EMPTY_BLOB.as_bytes(), b"\t", name, b"/.muster-absent\0"]
                        .concat(),
                );
            }
        }
        if changes.is_empty() {
            return Ok((submodules, worktrees));
        }
        git.run(&["update-index", "-z", "--index-info"], &changes)?;
    }
}

/// Checks the files that have an encoding or a filter out again, since the worker applies neither.
pub(crate) fn convert_files() -> Result<()> {
    let mut pending = vec![std::env::current_dir()?];
    while let Some(folder) = pending.pop() {
        let git = Git { folder, index: None };
        let (links, _) = git.links_and_conflicts()?;
        let attributes = git.run(
            &["check-attr", "-z", "--stdin", "filter", "working-tree-encoding"],
            &git.run(&["ls-files", "-z"], b"")?,
        )?;
        let attributes: Vec<_> = attributes.split(|byte| *byte == 0).collect();
        let applies = |value: &[u8]| ![&b"unspecified"[..], b"unset", b"lfs"].contains(&value);
        let paths: BTreeSet<_> =
            attributes.chunks_exact(3).filter(|entry| applies(entry[2])).map(|entry| entry[0]).collect();
        let mut input = Vec::new();
        for path in paths.into_iter().filter(|path| {
            git.folder.join(as_path(path)).symlink_metadata().is_ok_and(|found| found.is_file())
        }) {
            // git leaves a file alone that looks untouched. Removing it would lose it if git then failed.
            File::open(git.folder.join(as_path(path)))?.set_modified(std::time::UNIX_EPOCH)?;
            input.extend([path, b"\0"].concat());
        }
        git.run(&["checkout-index", "--force", "--index", "-z", "--stdin"], &input)?;
        pending.extend(
            links.iter().map(|link| git.folder.join(link)).filter(|inner| inner.join(".git").exists()),
        );
    }
    Ok(())
}
