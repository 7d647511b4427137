//! Turns a job's own commits, and whatever it left uncommitted, into a pack. The job's tree stays as it was.
//!
//! A submodule is collected as the superproject is, and first, so that the superproject's commit can point to its own.

use super::history::{self, Refs};
use super::job_git::{Staged, Staging};
use super::module::{self, Module};
use super::rights::{LentRights, READ_FOLDER};
use super::{Collected, JobGit, Request, Worktree, files, git_dir, leftovers, lfs, lfs_transfer};
use anyhow::{Context, Result};
use git2::{Commit, Index, ObjectType, Oid, Repository, Signature, Time};
use muster_common::base::text::quoted;
use muster_common::describe;
use muster_common::git::contents::{self, SUBMODULE_MODE};
use muster_common::git::gitmodules;
use muster_common::git::objects::{self, Additions};
use muster_common::job::report::{MAX_SIDE_BRANCHES, SideBranch, Work};
use muster_common::job::{Warning, WarningKind};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

struct Collection<'a> {
    worktree: &'a Worktree,
    request: &'a Request,
    staging: Option<&'a Staging>,
    is_as_given: bool,
    needs_git: bool,
    may_have_ignored_files: bool,
    warnings: Vec<Warning>,
    /// Whether the job's git directories are read.
    has_history: bool,
    /// Those whose objects have been staged.
    git_dirs: Vec<PathBuf>,
    known: Repository,
    submodules: usize,
    left_out: Vec<String>,
}

/// A module's work: one commit, and those that it does not reach.
type Taken = (Oid, Vec<SideBranch>);

pub(super) fn run(worktree: &Worktree, request: &Request) -> Result<Option<Collected>> {
    let tree = &worktree.tree;
    anyhow::ensure!(
        tree.symlink_metadata().is_ok_and(|found| found.is_dir()),
        "the job removed its own folder"
    );
    let mut rights = LentRights::default();
    rights.lend(tree, READ_FOLDER)?;
    let is_as_given = git_dir::is_as_given(worktree);
    if !is_as_given && matches!(request.job_git, JobGit::NotAsked) {
        return Ok(None);
    }
    let staging = match &request.job_git {
        JobGit::Staged(staging) => Some(staging),
        JobGit::NotAsked | JobGit::Failed => None,
    };
    let attempt = |staging, has_history| collect(worktree, request, staging, is_as_given, has_history);
    // The job's git directories may be in any state. Its files come back even if its history cannot.
    let with_history = attempt(staging, true)
        .or_else(|error| if staging.is_some() { attempt(None, true) } else { Err(error) });
    with_history.or_else(|error| {
        let mut collected = attempt(None, false)?;
        collected.iter_mut().for_each(|collected| {
            collected.left_out.push(format!("the job's own commits ({})", describe(&error)))
        });
        Ok(collected)
    })
}

fn collect(
    worktree: &Worktree,
    request: &Request,
    staging: Option<&Staging>,
    is_as_given: bool,
    has_history: bool,
) -> Result<Option<Collected>> {
    // Nothing of an earlier collection may pass for a part of this one.
    let (pack, lfs_objects) = (worktree.result_pack(), lfs_transfer::beside(&worktree.result_pack()));
    [&worktree.staged_objects(), &lfs_objects]
        .into_iter()
        .try_for_each(|folder| super::empty_folder(folder))?;
    if pack.exists() {
        fs::remove_file(&pack)?;
    }
    let known = objects::view(&[&worktree.mirror_objects, &worktree.snapshot_objects()])?;
    let mut collection = Collection {
        worktree,
        request,
        staging,
        is_as_given,
        needs_git: false,
        may_have_ignored_files: staging.is_some(),
        warnings: Vec::new(),
        has_history,
        git_dirs: Vec::new(),
        known,
        submodules: 0,
        left_out: Vec::new(),
    };
    let (top, base) = (Module::top(worktree), worktree.base.oid());
    let (result, mut side_branches) = collection.take(&top, Some(base))?;
    if collection.needs_git && matches!(request.job_git, JobGit::NotAsked) {
        return Ok(None);
    }
    collection.take_worktrees(&top, result, &mut side_branches)?;
    if result == base
        && side_branches.is_empty()
        && collection.left_out.is_empty()
        && collection.may_have_ignored_files
        && worktree.borrows_from.is_none()
    {
        let tracked = history::names_in(&collection.open(&top)?.index()?);
        collection.warnings.extend(leftovers::only_ignored_files(&worktree.tree, &tracked, request));
    }
    if side_branches.len() > MAX_SIDE_BRANCHES {
        collection
            .left_out
            .push(format!("{} more branches", side_branches.split_off(MAX_SIDE_BRANCHES).len()));
    }
    let work = Work {
        size: None,
        commit: (result != base || worktree.base_is_work).then(|| result.into()),
        side_branches,
        secret_found: None,
        warnings: std::mem::take(&mut collection.warnings),
    };
    if !work.is_empty() {
        // The job's commits may point into a submodule that it has since removed.
        for place in module::given_git_dirs(worktree).iter().filter(|_| has_history) {
            history::without_links(&worktree.tree, place)
                .iter()
                .try_for_each(|found| collection.stage(found))?;
        }
        let repository = collection.open(&top)?;
        let additions = Additions::find(&repository, &collection.known, &work.tips(), &[])?;
        let file = File::options().read(true).write(true).create_new(true).open(pack)?;
        additions.write_pack(&repository, &worktree.object_folders(&repository), &file)?;
        collection.left_out.extend(lfs::keep_committed(
            &repository,
            &additions,
            &collection.git_dirs,
            &lfs_objects,
        )?);
    }
    Ok(Some(Collected { work, left_out: collection.left_out }))
}

impl Collection<'_> {
    fn git_dir(&self, module: &Module) -> Option<PathBuf> {
        history::git_dir(&self.worktree.tree, &module.path).filter(|_| self.has_history)
    }

    fn stage(&mut self, git_dir: &Path) -> Result<()> {
        if !self.git_dirs.iter().any(|staged| staged == git_dir) {
            history::stage_objects(git_dir, &self.worktree.staged_objects())?;
            self.git_dirs.push(git_dir.to_owned());
        }
        Ok(())
    }

    fn open(&self, module: &Module) -> Result<Repository> {
        let repository = module.open(self.worktree)?;
        self.worktree.borrow_staged_objects(&repository)?;
        Ok(repository)
    }

    /// `base` is `None` for a submodule that the job has added or moved.
    fn take(&mut self, module: &Module, base: Option<Oid>) -> Result<Taken> {
        let git_dir = self.git_dir(module);
        let mut refs = git_dir.as_deref().map(history::read_refs).unwrap_or_default();
        let staged = self.staging.and_then(|staging| staging.modules.get(module.path.to_str()?));
        let merge_heads =
            git_dir.as_deref().map(|git_dir| history::read_text(git_dir, "MERGE_HEAD")).unwrap_or_default();
        self.warnings.extend(leftovers::open_conflict(git_dir.as_deref(), staged));
        // If HEAD is unborn or unreadable, the job's branch is the best guess.
        refs.head = staged
            .and_then(|staged| Some(staged.head.as_ref()?.oid()))
            .or(refs.head)
            .or_else(|| refs.others.get(&self.worktree.branch).copied());
        refs.others.retain(|_, tip| Some(*tip) != base && Some(*tip) != refs.head);
        if staged.is_some()
            || !merge_heads.is_empty()
            || refs.head.is_some_and(|head| Some(head) != base)
            || !refs.others.is_empty()
            || !refs.tags.is_empty()
        {
            git_dir.iter().try_for_each(|git_dir| self.stage(git_dir))?;
        }
        let repository = self.open(module)?;
        let head = repository.find_commit(refs.head.or(base).context("a submodule has no commit")?)?;
        // The node's own index, from the checkout. It is never written, so collecting can be repeated.
        let mut index = repository.index()?;
        if module.checked_out() != Some(head.id()) {
            index.read_tree(&head.tree()?)?;
        }
        let mut inner_sides = Vec::new();
        let submodules = match staged {
            Some(staged) => self.read_staged(module, &repository, &mut index, staged)?,
            None => self.add_files(module, &repository, &mut index, &refs)?,
        };
        for path in submodules {
            self.submodules += 1;
            contents::check_count(self.submodules)?;
            let inner = module.inner(&path);
            let (commit, sides) = self.take(&inner, inner.checked_out())?;
            index.add(&contents::index_entry(&path, SUBMODULE_MODE, commit))?;
            inner_sides.extend(sides.into_iter().map(|side| (path.clone(), side)));
        }
        // A follow-up shares its branch, which only moves forward, even if the job has amended or reset it.
        let is_shared = module.is_top() && self.worktree.branch != self.worktree.job.branch();
        let former = match base.filter(|base| is_shared && *base != head.id()) {
            Some(base) if !repository.graph_descendant_of(head.id(), base)? => {
                Some(repository.find_commit(base)?)
            }
            _ => None,
        };
        let merged = merge_heads
            .lines()
            .filter_map(history::full_id)
            .map(|id| repository.find_commit(id))
            .collect::<Result<Vec<_>, _>>()?;
        let parents: Vec<_> = former.iter().chain([&head]).chain(&merged).collect();
        let result = self.commit(&repository, &mut index, &parents)?;

        let mut sides = side_branches(&repository, &self.known, &refs, result, &mut self.left_out)?;
        // A submodule's side branch becomes one of this module, which differs from the result only in pointing to it.
        let parent = repository.find_commit(result)?;
        for (path, side) in inner_sides {
            index.read_tree(&parent.tree()?)?;
            index.add(&contents::index_entry(&path, SUBMODULE_MODE, side.commit.oid()))?;
            let name = format!("{}-{}", path.display(), side.name);
            add_side(&mut sides, &name, self.commit(&repository, &mut index, &[&parent])?);
        }
        Ok((result, sides))
    }

    /// The only parent itself, if the index holds the same.
    fn commit(&self, repository: &Repository, index: &mut Index, parents: &[&Commit<'_>]) -> Result<Oid> {
        let tree = repository.find_tree(index.write_tree_to(repository)?)?;
        if let [parent] = parents
            && tree.id() == parent.tree_id()
        {
            return Ok(parent.id());
        }
        let author = &self.worktree.source.author;
        let signature =
            Signature::new(&author.name, &author.email, &Time::new(self.request.at.as_second(), 0))?;
        Ok(repository.commit(None, &signature, &signature, &self.request.message, &tree, parents)?)
    }

    /// As [`Self::add_files`], from the tree that the job's git has written.
    fn read_staged(
        &mut self,
        module: &Module,
        repository: &Repository,
        index: &mut Index,
        staged: &Staged,
    ) -> Result<Vec<PathBuf>> {
        index.read_tree(&repository.find_tree(staged.tree.parse()?)?)?;
        self.left_out.extend(staged.complaint.iter().map(|said| format!("what git could not add ({said})")));
        let (declared, mut submodules) =
            (gitmodules::parse(&history::read_text(&module.tree, ".gitmodules")), Vec::new());
        for entry in index.iter().filter(|entry| entry.mode == SUBMODULE_MODE) {
            let path = Path::new(std::ffi::OsStr::from_bytes(&entry.path));
            let folder =
                history::without_links(&module.tree, path).and_then(|folder| fs::read_dir(folder).ok());
            if folder.is_none_or(|mut entries| entries.next().is_none()) {
                continue;
            }
            match self.judge(module, path, true, declared.contains_key(path)) {
                files::Folder::Submodule => submodules.push(path.to_owned()),
                _ => self.left_out.push(format!(
                    "{} (it is a submodule that the job was not given)",
                    quoted(&module.path.join(path).to_string_lossy())
                )),
            }
        }
        Ok(submodules)
    }

    /// The work in each other worktree becomes a side branch.
    fn take_worktrees(&mut self, top: &Module, result: Oid, sides: &mut Vec<SideBranch>) -> Result<()> {
        let Some(staging) = self.staging else {
            let has_any =
                self.git_dir(top).and_then(|git_dir| history::without_links(&git_dir, "worktrees")).is_some();
            self.left_out
                .extend(has_any.then(|| "whatever is uncommitted in its other worktrees".to_owned()));
            return Ok(());
        };
        for (folder, staged) in &staging.worktrees {
            self.left_out.extend(
                staged
                    .complaint
                    .iter()
                    .map(|said| format!("files of the worktree {} ({said})", quoted(folder))),
            );
            let Some(head) = &staged.head else { continue };
            let (repository, mut index) = (self.open(top)?, Index::new()?);
            index.read_tree(&repository.find_tree(staged.tree.parse()?)?)?;
            let tip = self.commit(&repository, &mut index, &[&repository.find_commit(head.oid())?])?;
            if tip == result
                || objects::contains(&self.known.odb()?, tip)
                || repository.graph_descendant_of(result, tip)?
            {
                continue;
            }
            // The worktree's own branch is a part of this one.
            let own =
                sides.iter().position(|side| side.commit == *head).map(|place| sides.remove(place).name);
            let name =
                own.unwrap_or_else(|| format!("worktree-{}", folder.rsplit('/').next().unwrap_or_default()));
            add_side(sides, &name, tip);
            let name = sides.last().map_or("", |side| &side.name);
            let message = format!(
                "its work in the worktree {} is not in the result; it is on the side branch {}-{name}",
                quoted(folder),
                self.worktree.job.branch()
            );
            self.warnings.push(Warning::new(WarningKind::WorkLeftBehind, message));
        }
        Ok(())
    }

    fn judge(&self, module: &Module, path: &Path, is_linked: bool, is_declared: bool) -> files::Folder {
        let inner = module.inner(path);
        let has_head = || self.git_dir(&inner).is_some_and(|found| history::read_refs(&found).head.is_some());
        let is_omitted = is_linked && contents::is_omitted(&self.worktree.source.omit, &inner.path);
        match (inner.checked_out().is_some(), is_declared) {
            (true, is_declared) if is_linked || is_declared => files::Folder::Submodule,
            (false, true) if !is_omitted && has_head() => files::Folder::Submodule,
            (false, true) if is_linked => files::Folder::AbsentSubmodule,
            _ if !self.is_as_given
                && history::read_text(&module.tree, path.join(".git")).contains("/worktrees/") =>
            {
                files::Folder::Worktree
            }
            _ => files::Folder::Plain,
        }
    }

    /// Returns the submodules, which have yet to be added.
    fn add_files(
        &mut self,
        module: &Module,
        repository: &Repository,
        index: &mut Index,
        refs: &Refs,
    ) -> Result<Vec<PathBuf>> {
        // Only the paths in the job's index are believed, and one that is as it was given has those of this one.
        let is_given = self.is_as_given && refs.head.is_some() && refs.head == module.checked_out();
        let staged = history::git_dir(&self.worktree.tree, &module.path).filter(|_| !is_given).map_or(
            Ok(None),
            |git_dir| {
                Ok::<_, anyhow::Error>(
                    history::read_index(&git_dir, &module.git_folder.join("job-index"))?
                        .as_ref()
                        .map(history::names_in),
                )
            },
        );
        let (tracked, fault) = match staged {
            Ok(Some(staged)) if refs.head.is_some() => (staged, None),
            // An index that does not go with this history says nothing about what it lacks.
            Ok(staged) => {
                (history::names_in(index).into_iter().chain(staged.into_iter().flatten()).collect(), None)
            }
            Err(error) => (history::names_in(index), Some(describe(&error))),
        };
        let declared = gitmodules::parse(&history::read_text(&module.tree, ".gitmodules"));
        let judge =
            |path: &Path, is_linked: bool| self.judge(module, path, is_linked, declared.contains_key(path));
        let git_dir = history::git_dir(&self.worktree.tree, &module.path);
        let is_sparse =
            git_dir.is_some_and(|git_dir| history::without_links(&git_dir, "info/sparse-checkout").is_some());
        let settings =
            if self.is_as_given { files::Settings::AsGiven } else { files::Settings::Changed { is_sparse } };
        let lfs_objects = lfs_transfer::beside(&self.worktree.result_pack());
        let added = files::add_all(repository, index, module, &tracked, &judge, settings, &lfs_objects)?;
        self.needs_git |= added.needs_git;
        self.may_have_ignored_files |= added.has_ignored_any;
        self.left_out.extend(added.left_out);
        if let Some(fault) = fault.filter(|_| added.has_ignored_any) {
            self.left_out
                .push(format!("any ignored files that the job staged (its index cannot be read: {fault})"));
        }
        Ok(added.submodules)
    }
}

/// The branches and stashes that hold commits which the result does not, and then the tags that hold yet others.
fn side_branches(
    repository: &Repository,
    known: &Repository,
    refs: &Refs,
    result: Oid,
    left_out: &mut Vec<String>,
) -> Result<Vec<SideBranch>> {
    let known = known.odb()?;
    let reaches = |from: Oid, commit: Oid| {
        Ok::<_, git2::Error>(from == commit || repository.graph_descendant_of(from, commit)?)
    };
    let is_beside = |tip: Oid| anyhow::Ok(!objects::contains(&known, tip) && !reaches(result, tip)?);
    let mut sides: Vec<SideBranch> = Vec::new();
    for (name, tip) in &refs.others {
        repository.find_commit(*tip)?;
        if is_beside(*tip)? {
            add_side(&mut sides, name, *tip);
        }
    }
    for (name, target) in refs.tags.iter().filter(|(_, target)| !objects::contains(&known, **target)) {
        let commit = match repository.find_object(*target, None).and_then(|tag| tag.peel(ObjectType::Commit))
        {
            Ok(commit) => commit.id(),
            Err(_) => {
                left_out.push(format!("the tag {} (it leads to no commit)", quoted(name)));
                continue;
            }
        };
        let mut is_needed = is_beside(commit)?;
        for side in sides.iter().take(MAX_SIDE_BRANCHES) {
            is_needed = is_needed && !reaches(side.commit.oid(), commit)?;
        }
        if is_needed {
            add_side(&mut sides, &format!("tag-{name}"), commit);
        }
    }
    Ok(sides)
}

fn add_side(sides: &mut Vec<SideBranch>, name: &str, tip: Oid) {
    let mut name = SideBranch::safe_name(name);
    // A file system may not tell upper from lower case.
    if sides.iter().any(|side| side.name.eq_ignore_ascii_case(&name)) {
        name = SideBranch::safe_name(&format!("{}-{name}", sides.len()));
    }
    sides.push(SideBranch { name, commit: tip.into() });
}
