//! Names what a job has left that its result does not show.

use super::history;
use super::job_git::Staged;

use muster_common::base::text::quoted;
use muster_common::job::{Warning, WarningKind};
use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MAX_NAMED: usize = 5;

fn some_of(names: &[String]) -> String {
    let shown: Vec<_> = names.iter().take(MAX_NAMED).map(|name| quoted(name)).collect();
    format!("{}{}", shown.join(", "), if names.len() > MAX_NAMED { " and more" } else { "" })
}

pub(super) fn open_conflict(git_dir: Option<&Path>, staged: Option<&Staged>) -> Option<Warning> {
    let has = |name: &str| git_dir.is_some_and(|git_dir| history::without_links(git_dir, name).is_some());
    let operation = [
        ("rebase-merge", "a rebase"),
        ("rebase-apply", "a rebase"),
        ("MERGE_HEAD", "a merge"),
        ("CHERRY_PICK_HEAD", "a cherry-pick"),
        ("REVERT_HEAD", "a revert"),
    ];
    let operation = operation.into_iter().find(|(name, _)| has(name)).map(|(_, operation)| operation);
    let message = match (operation, staged.map(|staged| &staged.conflicts[..])) {
        (_, Some(conflicts @ [_, ..])) => {
            format!(
                "{} stopped at a conflict in {}, so the result may hold conflict markers",
                operation.unwrap_or("git"),
                some_of(conflicts)
            )
        }
        // A merge whose conflicts are resolved only lacks its commit.
        (Some("a merge"), Some([])) | (None, _) => return None,
        (Some(operation), _) => {
            format!("{operation} is not finished, so the result may lack commits or hold conflict markers")
        }
    };
    Some(Warning::new(WarningKind::ConflictOpen, message))
}

/// For a tree with no change, in which every file that `tracked` lacks is an ignored one.
pub(super) fn only_ignored_files(
    tree: &Path,
    tracked: &history::Names,
    request: &super::Request,
) -> Option<Warning> {
    let since = request.work_began_at.map(|since| (since.as_second(), i64::from(since.subsec_nanosecond())));
    let (mut written, mut pending) = (BTreeSet::new(), vec![PathBuf::new()]);
    while let Some(folder) = pending.pop().filter(|_| written.len() <= MAX_NAMED) {
        for entry in std::fs::read_dir(tree.join(&folder)).into_iter().flatten().flatten() {
            let path = folder.join(entry.file_name());
            if entry.file_name() == ".git" || tracked.contains(path.as_os_str().as_bytes()) {
                continue;
            }
            let Ok(found) = entry.metadata() else { continue };
            if found.is_dir() {
                // A cache may hold any number of files, so only its folders that have gained or lost one are read.
                let is_cached = request.caches.iter().any(|cache| path.starts_with(cache.as_str()));
                pending.extend(
                    (!is_cached || Some((found.ctime(), found.ctime_nsec())) >= since).then_some(path),
                );
            } else if (found.is_file() || found.is_symlink())
                && Some((found.ctime(), found.ctime_nsec())) >= since
                && !crate::workspace::artifacts::takes(&request.artifacts, &path.to_string_lossy())
            {
                written.insert(path.to_string_lossy().into_owned());
            }
        }
    }
    let message = format!(
        "it wrote only files that git ignores, which do not come back: {}",
        some_of(&Vec::from_iter(written.clone()))
    );
    (!written.is_empty()).then(|| Warning::new(WarningKind::WorkLeftBehind, message))
}
