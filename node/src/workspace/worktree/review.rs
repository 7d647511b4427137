//! Readies a fresh checkout of a result for a reviewer, whom the change must not configure.

use super::Worktree;
use anyhow::Result;
use git2::{DiffFormat, FileMode};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

/// An argument of a program holds 128 KiB, and some agents take their prompt as one.
const MAX_DIFF: usize = 80 << 10;
/// The files and folders that agents read by themselves, at any depth.
const SETTINGS: [&str; 21] = [
    ".agents",
    ".claude",
    ".codex",
    ".copilot",
    ".cursor",
    ".cursorrules",
    ".env",
    ".gemini",
    ".github",
    ".mcp.json",
    ".opencode",
    ".vibe",
    "agents.md",
    "agents.override.md",
    "claude.local.md",
    "claude.md",
    "gemini.md",
    "opencode.json",
    "opencode.jsonc",
    ".geminiignore",
    ".cursorignore",
];

fn is_setting(path: &Path) -> bool {
    path.iter().any(|part| SETTINGS.iter().any(|name| part.eq_ignore_ascii_case(name)))
}

/// Where a path in the file at `from` leads, from the top of the tree.
fn resolve(from: &Path, target: &Path) -> PathBuf {
    let mut path = from.parent().map(Path::to_owned).unwrap_or_default();
    for part in target.components() {
        match part {
            Component::ParentDir => drop(path.pop()),
            Component::Normal(name) => path.push(name),
            _ => {}
        }
    }
    path
}

/// The paths that the base's settings link to or, with `@`, import.
fn reached_from_settings(repository: &git2::Repository, base: &git2::Tree<'_>) -> Result<Vec<PathBuf>> {
    let mut index = git2::Index::new()?;
    index.read_tree(base)?;
    let path_of = |entry: &git2::IndexEntry| PathBuf::from(OsStr::from_bytes(&entry.path));
    let (mut reached, mut pending) =
        (Vec::new(), Vec::from_iter(index.iter().filter(|entry| is_setting(&path_of(entry)))));
    while let Some(entry) = pending.pop() {
        let (path, is_link) = (path_of(&entry), entry.mode == u32::from(FileMode::Link));
        if !is_link && !path.extension().is_some_and(|end| end.eq_ignore_ascii_case("md")) {
            continue;
        }
        let Ok(blob) = repository.find_blob(entry.id) else { continue };
        let text = String::from_utf8_lossy(blob.content());
        let imports = text
            .split_whitespace()
            .filter_map(|word| Some(word.strip_prefix('@')?.trim_end_matches(['.', ',', ')'])));
        for target in if is_link { vec![&*text] } else { imports.collect() } {
            let target = resolve(&path, Path::new(target));
            if target != Path::new("") && !reached.contains(&target) {
                pending.extend(index.get_path(&target, 0));
                reached.push(target);
            }
        }
    }
    Ok(reached)
}

/// Returns the change as a patch, or the start of it.
pub(super) fn prepare(worktree: &Worktree) -> Result<String> {
    let repository = worktree.open()?;
    let (base, result) =
        (repository.find_commit(worktree.source.base().oid())?.tree()?, repository.head()?.peel_to_tree()?);
    let diff = repository.diff_tree_to_tree(
        Some(&base),
        Some(&result),
        Some(git2::DiffOptions::new().max_size(1 << 20)),
    )?;
    let reached = reached_from_settings(&repository, &base)?;
    let changed = diff.deltas().filter_map(|change| change.new_file().path());
    let settings = Vec::from_iter(
        changed.filter(|path| is_setting(path) || reached.iter().any(|other| path.starts_with(other))),
    );
    if !settings.is_empty() {
        let mut how = git2::build::CheckoutBuilder::new();
        settings
            .iter()
            .fold(how.force().update_index(false).disable_pathspec_match(true), |how, path| how.path(path));
        repository.checkout_tree(base.as_object(), Some(&mut how))?;
    }
    let mut patch = Vec::new();
    let printed = diff.print(DiffFormat::Patch, |_, _, line| {
        patch.extend(matches!(line.origin(), '+' | '-' | ' ').then_some(line.origin() as u8));
        patch.extend(line.content());
        patch.len() <= MAX_DIFF
    });
    if patch.len() > MAX_DIFF {
        patch.truncate(MAX_DIFF);
        patch.extend(b"\n[The change goes on. Read the rest with git.]\n");
    } else {
        printed?;
    }
    Ok(String::from_utf8_lossy(&patch).replace('\0', ""))
}
