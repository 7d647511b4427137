//! Copies caches into a fresh tree, and out of one that only trusted steps have run in.
//!
//! Build tools compare the times of sources and outputs, and a checkout makes every source new. So a cache records
//! each source's content and time, and a source that still has that content gets that time back.

use super::copy::{self, Time};
use super::{Worktree, checkout, files, leaks};
use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use git2::{Repository, TreeWalkMode, TreeWalkResult};
use muster_common::base::text::quoted;
use muster_common::describe;
use muster_common::job::cache::CachePath;
use muster_common::job::grant::Secret;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::fs::{self, File};

use std::path::{Path, PathBuf};

const DATES: &str = "dates.json";

/// For each file and folder of a commit, its object's id and the time that it had in the tree.
type Dates = HashMap<String, (String, Time)>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Warm {
    pub paths: Vec<CachePath>,
    /// `None` for an unconfined job, whose home is its user's own.
    pub home: Option<PathBuf>,
}

/// Each cache's name in the store, and its place or why it cannot have one.
fn places(
    worktree: &Worktree,
    warm: &Warm,
    repository: &Repository,
) -> Result<Vec<(String, Result<PathBuf, String>)>> {
    let tracked = repository.head()?.peel_to_tree()?;
    let place = |path: &CachePath| match path.in_home() {
        Some(beneath) => warm.home.as_ref().map(|home| Ok(home.join(beneath))),
        None if tracked.get_path(path.as_str().as_ref()).is_ok() => {
            Some(Err(format!("`{path}` is not cached, because git tracks it")))
        }
        None if repository.is_path_ignored(format!("{path}/")) != Ok(true) => Some(Err(format!(
            "`{path}` is not cached, because it would end up in the result; add it to .gitignore"
        ))),
        None => Some(Ok(worktree.tree.join(path.as_str()))),
    };
    Ok(warm
        .paths
        .iter()
        .enumerate()
        .filter_map(|(index, path)| Some((index.to_string(), place(path)?)))
        .collect())
}

pub(super) fn restore(worktree: &Worktree, warm: &Warm, from: Option<&Path>) -> Result<Vec<String>> {
    let (repository, mut warnings) = (worktree.open()?, Vec::new());
    for (name, place) in places(worktree, warm, &repository)? {
        match (place, from.map(|from| from.join(name)).filter(|saved| saved.exists())) {
            (Err(why), _) => warnings.push(format!("warning: {why}")),
            (Ok(place), Some(saved)) => {
                place.parent().into_iter().try_for_each(fs::create_dir_all)?;
                if let Err(error) = copy::folder(&saved, &place, &mut |_, _, _| Ok(())) {
                    // Half a cache is worse than none.
                    if place.exists() {
                        crate::base::remove::untrusted(&place)?;
                    }
                    warnings.push(format!(
                        "warning: a cache could not be copied, so it starts empty: {why}",
                        why = describe(&error)
                    ));
                }
            }
            (Ok(_), None) => {}
        }
    }
    let earlier =
        from.map(|from| anyhow::Ok(serde_json::from_slice(&fs::read(from.join(DATES))?)?)).transpose()?;
    let dates = backdate(worktree, &repository, &earlier.unwrap_or_default())?;
    fs::write(worktree.git_folder.join(DATES), serde_json::to_vec(&dates)?)?;
    Ok(warnings)
}

fn backdate(worktree: &Worktree, repository: &Repository, earlier: &Dates) -> Result<Dates> {
    let (mut dates, mut index) = (Dates::new(), repository.index()?);
    repository.head()?.peel_to_tree()?.walk(TreeWalkMode::PreOrder, |folder, entry| {
        let (path, id) =
            (format!("{folder}{}", String::from_utf8_lossy(entry.name_bytes())), entry.id().to_string());
        let place = worktree.tree.join(&path);
        if let Some((_, time)) = earlier.get(&path).filter(|(earlier_id, _)| *earlier_id == id) {
            let _ = copy::set_modified(&place, *time);
        } else if !earlier.is_empty() {
            // A spare tree may be older than the cache.
            let _ = copy::touch(&place);
        }
        let Ok(found) = place.symlink_metadata() else { return TreeWalkResult::Skip };
        // Or git would read every file again.
        if let Some(mut indexed) = index.get_path(path.as_ref(), 0) {
            files::note_status(&mut indexed, &found);
            let _ = index.add(&indexed);
        }
        dates.insert(path, (id, copy::modified(&found)));
        TreeWalkResult::Ok
    })?;
    if !earlier.is_empty() {
        index.write()?;
        checkout::date_after_files(&worktree.git_folder.join("index"), &index)?;
        fs::copy(worktree.git_folder.join("index"), worktree.tree.join(".git/index"))?;
    }
    Ok(dates)
}

pub(super) fn save(
    worktree: &Worktree,
    warm: &Warm,
    to: &Path,
    most_bytes: u64,
    secrets: &[Secret],
) -> Result<u64> {
    let repository = worktree.open()?;
    let mut options = git2::DiffOptions::new();
    let changes = repository.diff_index_to_workdir(None, Some(options.ignore_submodules(true)))?;
    if let Some(changed) = changes.deltas().find_map(|change| change.old_file().path()) {
        bail!(
            "a step changed {}, and a cache is made only from the unchanged commit",
            quoted(&changed.to_string_lossy())
        );
    }
    let secrets = secrets.iter().filter(|secret| !secret.value.trim().is_empty());
    let (names, search) = leaks::automaton(secrets)?;
    let mut bytes = 0;
    let mut admit = |path: &Path, metadata: &fs::Metadata, room: u64| {
        bytes += room;
        ensure!(
            bytes <= most_bytes,
            "with it they exceed the node's `cache_size` of {}",
            ByteSize(most_bytes)
        );
        if metadata.is_file()
            && !names.is_empty()
            && let Some(found) = search.stream_find_iter(File::open(path)?).next()
        {
            bail!("it holds the secret {}", names[found?.pattern().as_usize()]);
        }
        Ok(())
    };
    for (name, place) in places(worktree, warm, &repository)? {
        if let Some(place) =
            place.ok().filter(|place| place.symlink_metadata().is_ok_and(|found| found.is_dir()))
        {
            copy::folder(&place, &to.join(name), &mut admit)?;
        }
    }
    let dates = fs::read(worktree.git_folder.join(DATES)).context("the sources' times are not known")?;
    let mut dates: Dates = serde_json::from_slice(&dates)?;
    // A file that a step has written, if only to put it back, may have been built as something else.
    dates.retain(|path, (_, time)| {
        worktree
            .tree
            .join(path)
            .symlink_metadata()
            .is_ok_and(|found| found.is_dir() || copy::modified(&found) == *time)
    });
    fs::write(to.join(DATES), serde_json::to_vec(&dates)?)?;
    write_out(to)?;
    Ok(bytes)
}

#[cfg(target_os = "linux")]
fn write_out(folder: &Path) -> Result<()> {
    Ok(rustix::fs::syncfs(File::open(folder)?)?)
}

#[cfg(not(target_os = "linux"))]
fn write_out(_: &Path) -> Result<()> {
    rustix::fs::sync();
    Ok(())
}
