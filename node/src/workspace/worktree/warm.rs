//! Gives a fresh tree its caches, and saves those of one that only trusted steps have run in.
//!
//! Build tools compare the times of sources and outputs, and a checkout makes every source new. So a cache records
//! each source's content and time, and a source that still has that content gets that time back.

use super::{Worktree, checkout, files, history, leaks, setup_files};
use crate::workspace::caches::{self, CopyPlace, Recorded, Recording};
use crate::workspace::copy::{self, Time};
use anyhow::{Context, Result, bail};
use git2::{Repository, TreeWalkMode, TreeWalkResult};
use muster_common::base::text::quoted;
use muster_common::describe;
use muster_common::job::cache::CachePath;
use muster_common::job::grant::Secret;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

const DATES: &str = "dates.json";

/// For each file and folder of a commit, its object's id and the time that it had in the tree.
type Dates = HashMap<String, (String, Time)>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Warm {
    pub paths: Vec<CachePath>,
    /// An unconfined job has none: its home is its user's own.
    pub has_home: bool,
    pub sandbox: PathBuf,
    pub copy: CopyPlace,
}

impl Warm {
    /// Those beside the tree in which a step can write.
    pub(super) fn other_folders(&self) -> impl Iterator<Item = PathBuf> {
        let names =
            crate::base::sandbox_dir::SCRATCH_FOLDERS.map(|(name, _)| name).into_iter().chain(["job/home"]);
        names.filter(|_| self.has_home).map(|name| self.sandbox.join(name))
    }
}

/// The cache that a tree starts with.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Restoring {
    pub of_commit: PathBuf,
    pub files: PathBuf,
    pub way: Way,
    /// Whether setup is skipped, so that the tree must have all that it would leave.
    pub replaces_setup: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Way {
    Mounted,
    /// It is a copy of these very files.
    Spare(CopyPlace),
    /// With a copy of other files, of which most may be the same.
    Copy(Option<CopyPlace>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Saving {
    pub of_commit: PathBuf,
    pub files: Recording,
    pub secrets: Vec<Secret>,
    /// Whether to keep what setup left outside the cached folders, too.
    pub wants_all_of_setup: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SaveOutcome {
    pub files: Recorded,
    /// How many more files that took, if it could be done.
    pub rest_of_setup: Option<usize>,
}

/// The cached folders, from the job's folder, and why each of the others cannot be cached.
fn roots(warm: &Warm, repository: &Repository) -> Result<(Vec<PathBuf>, Vec<String>)> {
    let (tracked, mut roots, mut refusals) = (repository.head()?.peel_to_tree()?, Vec::new(), Vec::new());
    for path in &warm.paths {
        match path.in_home() {
            Some(beneath) => roots.extend(warm.has_home.then(|| Path::new("home").join(beneath))),
            None if tracked.get_path(path.as_str().as_ref()).is_ok() => {
                refusals.push(format!("`{path}` is not cached, because git tracks it"))
            }
            None if repository.is_path_ignored(format!("{path}/")) != Ok(true) => refusals.push(format!(
                "`{path}` is not cached, because it would end up in the result; add it to .gitignore"
            )),
            None => roots.push(Path::new("tree").join(path.as_str())),
        }
    }
    roots.sort();
    roots.dedup_by(|inner, outer| inner.starts_with(outer));
    Ok((roots, refusals))
}

/// Returns warnings. `None` means that a mount shows other folders than this commit may have, so it takes a copy.
pub(super) fn restore(
    worktree: &Worktree,
    warm: &Warm,
    from: Option<&Restoring>,
) -> Result<Option<Vec<String>>> {
    let repository = worktree.open()?;
    let ((roots, refusals), mut earlier) = (roots(warm, &repository)?, Dates::new());
    let mut warnings = Vec::from_iter(refusals.iter().map(|why| format!("warning: {why}")));
    if let Some(Restoring { of_commit, files, way, replaces_setup }) = from {
        let is_hidden = |root: &PathBuf| {
            caches::files_of(files).join(root).exists()
                && history::without_links(&warm.copy.job, root).is_none()
        };
        let copied = match way {
            Way::Mounted if !refusals.is_empty() || roots.iter().any(is_hidden) => return Ok(None),
            Way::Mounted => Ok(()),
            Way::Spare(spare) => caches::move_in(spare, &roots, &warm.copy),
            Way::Copy(used) => caches::fill(files, Some(&roots), &warm.copy, used.as_ref()),
        };
        if *replaces_setup {
            copied
                .and_then(|()| setup_files::restore(of_commit, &warm.sandbox))
                .context("cannot copy what its setup left in an earlier job")?;
        } else if let Err(error) = copied {
            // Half a cache is worse than none.
            let mut places = roots.iter().map(|root| warm.copy.job.join(root)).filter(|place| place.exists());
            places.try_for_each(|place| crate::base::remove::untrusted(&place))?;
            warnings.push(format!(
                "warning: a cache could not be copied, so it starts empty: {}",
                describe(&error)
            ));
        }
        earlier = serde_json::from_slice(&fs::read(of_commit.join(DATES))?)?;
    }
    let dates = backdate(worktree, &repository, &earlier)?;
    fs::write(worktree.git_folder.join(DATES), serde_json::to_vec(&dates)?)?;
    setup_files::note_start(worktree)?;
    Ok(Some(warnings))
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

pub(super) fn save(worktree: &Worktree, warm: &Warm, saving: &Saving) -> Result<SaveOutcome> {
    let (repository, mut options) = (worktree.open()?, git2::DiffOptions::new());
    let changes = repository.diff_index_to_workdir(None, Some(options.ignore_submodules(true)))?;
    if let Some(changed) = changes.deltas().find_map(|change| change.old_file().path()) {
        bail!(
            "a step changed {}, and a cache is made only from the unchanged commit",
            quoted(&changed.to_string_lossy())
        );
    }
    let (names, search) =
        leaks::automaton(saving.secrets.iter().filter(|secret| !secret.value.trim().is_empty()))?;
    let admit = |path: &Path| {
        if !names.is_empty()
            && let Some(found) = search.stream_find_iter(File::open(path)?).next()
        {
            bail!("it holds the secret {}", names[found?.pattern().as_usize()]);
        }
        Ok(())
    };
    let (roots, _) = roots(warm, &repository)?;
    let files = saving.files.run(&warm.copy.job, &roots, admit)?;
    let save_rest =
        || setup_files::save(worktree, &repository.index()?, &warm.sandbox, &roots, &saving.of_commit);
    let rest_of_setup = saving.wants_all_of_setup.then(save_rest).and_then(Result::ok);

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
    let mut file = File::create(saving.of_commit.join(DATES))?;
    file.write_all(&serde_json::to_vec(&dates)?).and_then(|()| file.sync_all())?;
    File::open(&saving.of_commit)?.sync_all()?;
    Ok(SaveOutcome { files, rest_of_setup })
}
