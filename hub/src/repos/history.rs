//! What a result would add to a forge.

use super::diff::{path_of, status_of};
use super::{JobObjects, blocking};
use anyhow::Result;
use git2::{Diff, DiffDelta, ErrorCode, Oid, Patch, Repository};
use muster_common::Error;
use muster_common::base::ids::CommitId;
use muster_common::base::sensitive;
use std::collections::{BTreeMap, BTreeSet};

/// A larger file is not searched for conflict markers, and the hub writes none into one.
pub(super) const MAX_TEXT: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct UnpublishedChanges {
    /// The paths that the commits which the forge lacks change, even if a later one changes them back.
    pub touched: BTreeSet<String>,
    /// What merging it would do to the target: `added`, `modified` or `deleted`, by path.
    pub changes: BTreeMap<String, &'static str>,
    /// The files to which it adds conflict markers.
    pub marked: Vec<String>,
    /// The files in which it lacks a merged branch's change, which could not be merged by lines.
    pub unmerged: BTreeSet<String>,
    /// The commits that the forge lacks, newest first, with their messages.
    pub commits: Vec<(CommitId, String)>,
    /// The kind of each credential that they add, by where it is.
    pub credentials: BTreeMap<String, &'static str>,
}

impl JobObjects {
    /// Whether `commit` is `tip` or one of its ancestors.
    pub(crate) async fn reaches(&self, tip: &CommitId, commit: &CommitId) -> Result<bool, Error> {
        let (objects, tip, commit) = (self.clone(), tip.oid(), commit.oid());
        blocking(move || Ok(tip == commit || objects.open()?.graph_descendant_of(tip, commit)?)).await
    }

    /// `published` is where the result's branch is on the forge.
    pub(crate) async fn unpublished(
        &self,
        result: &CommitId,
        target: &CommitId,
        published: Option<&CommitId>,
    ) -> Result<UnpublishedChanges, Error> {
        let (objects, result, target, published) =
            (self.clone(), result.oid(), target.oid(), published.map(CommitId::oid));
        blocking(move || unpublished(&objects.open()?, result, target, published)).await
    }
}

fn unpublished(
    repository: &Repository,
    result: Oid,
    target: Oid,
    published: Option<Oid>,
) -> Result<UnpublishedChanges> {
    let mut unpublished = UnpublishedChanges::default();
    let known: Vec<_> = [target].into_iter().chain(published).collect();
    for commit in muster_common::git::objects::commits_between(repository, &known, &[result])? {
        let commit = repository.find_commit(commit)?;
        let (changed, message) = (own_changes(repository, commit.id())?, commit.message_bytes());
        for delta in diff(repository, commit.parent_ids().next(), commit.id())?.deltas() {
            let path = path_of(delta.new_file());
            if changed.contains(&path) {
                unpublished
                    .credentials
                    .extend(added_credential(repository, &delta)?.map(|kind| (path, kind)));
            }
        }
        unpublished.credentials.extend(
            sensitive::find(message).next().map(|found| ("a commit's message".to_owned(), found.kind)),
        );
        unpublished.touched.extend(changed);
        unpublished.unmerged.extend(unmerged(repository, &commit, result)?);
        unpublished.commits.push((commit.id().into(), String::from_utf8_lossy(message).into_owned()));
    }

    // A merge can undo one side's change while it differs in nothing from its other side.
    let outcome = |delta: &DiffDelta<'_>| {
        (path_of(delta.new_file()), delta.new_file().id(), i32::from(delta.new_file().mode()))
    };
    let before = published.map(|published| against_target(repository, published, target)).transpose()?;
    let before: BTreeSet<_> = before.iter().flat_map(Diff::deltas).map(|delta| outcome(&delta)).collect();
    let (diff, adds_commits) = (
        against_target(repository, result, target)?,
        match published {
            Some(published) => published != result && !repository.graph_descendant_of(published, result)?,
            None => true,
        },
    );
    for (index, delta) in diff.deltas().enumerate() {
        unpublished.changes.insert(path_of(delta.new_file()), status_of(delta.status()));
        if adds_commits && !before.contains(&outcome(&delta)) {
            unpublished.touched.insert(path_of(delta.new_file()));
            if adds_markers(&diff, index)? {
                unpublished.marked.push(path_of(delta.new_file()));
            }
        }
    }
    Ok(unpublished)
}

/// A rename shows as both of its paths.
fn diff(repository: &Repository, from: Option<Oid>, to: Oid) -> Result<Diff<'_>> {
    let tree = |commit| repository.find_commit(commit)?.tree();
    let mut options = git2::DiffOptions::new();
    options.max_size(2 * MAX_TEXT as i64).context_lines(0);
    Ok(repository.diff_tree_to_tree(
        from.map(tree).transpose()?.as_ref(),
        Some(&tree(to)?),
        Some(&mut options),
    )?)
}

/// The paths in which a commit differs from each of its parents.
fn own_changes(repository: &Repository, commit: Oid) -> Result<BTreeSet<String>> {
    let paths = |parent| {
        anyhow::Ok(
            diff(repository, parent, commit)?.deltas().map(|delta| path_of(delta.new_file())).collect(),
        )
    };
    let parents: Vec<_> = repository.find_commit(commit)?.parent_ids().collect();
    let mut changed: BTreeSet<_> = paths(parents.first().copied())?;
    for other in parents.into_iter().skip(1) {
        changed = &changed & &paths(Some(other))?;
    }
    Ok(changed)
}

/// The binary files that both sides of a merge changed, and of which the result still has the first side's version.
fn unmerged(repository: &Repository, merge: &git2::Commit<'_>, result: Oid) -> Result<Vec<String>> {
    let [ours, theirs] = merge.parent_ids().collect::<Vec<_>>()[..] else { return Ok(Vec::new()) };
    let base = repository.merge_base(ours, theirs).ok();
    // A lookup in a tree reads each folder on the way again, and one in an index does not.
    let index_of = |commit| {
        let mut index = git2::Index::new()?;
        index.read_tree(&repository.find_commit(commit)?.tree()?).map(|()| index)
    };
    let (our_tree, result_tree) = (index_of(ours)?, index_of(result)?);
    let mut paths = Vec::new();
    for delta in diff(repository, base, theirs)?.deltas().filter(|delta| delta.new_file().exists()) {
        let version = |tree: &git2::Index| Some(tree.get_path(delta.new_file().path()?, 0)?.id);
        let Some(kept) = version(&our_tree) else { continue };
        let is_conflict = ![delta.old_file().id(), delta.new_file().id()].contains(&kept);
        let has_no_lines =
            || repository.find_blob(kept).is_ok_and(|blob| blob.is_binary() || blob.size() > MAX_TEXT);
        if is_conflict && version(&result_tree) == Some(kept) && has_no_lines() {
            paths.push(path_of(delta.new_file()));
        }
    }
    Ok(paths)
}

fn added_credential(repository: &Repository, delta: &DiffDelta<'_>) -> Result<Option<&'static str>> {
    let odb = repository.odb()?;
    let blob = |id| {
        odb.read_header(id)
            .ok()
            .filter(|(size, _)| *size <= 4 * MAX_TEXT)
            .and_then(|_| repository.find_blob(id).ok())
    };
    let Some(new) = blob(delta.new_file().id()) else { return Ok(None) };
    let old = blob(delta.old_file().id());
    let known: BTreeSet<_> =
        old.iter().flat_map(|old| sensitive::find(old.content())).map(|found| found.text).collect();
    Ok(match sensitive::find(new.content()).find(|found| !known.contains(found.text)) {
        // This also reads UTF-16.
        None if known.is_empty() && new.is_binary() => sensitive::find_in_file(new.content())?,
        found => found.map(|found| found.kind),
    })
}

fn against_target(repository: &Repository, tip: Oid, target: Oid) -> Result<Diff<'_>> {
    match repository.merge_base(tip, target) {
        Err(error) if error.code() == ErrorCode::NotFound => diff(repository, Some(target), tip),
        base => diff(repository, Some(base?), tip),
    }
}

fn adds_markers(diff: &Diff<'_>, index: usize) -> Result<bool> {
    let Some(patch) = Patch::from_diff(diff, index)? else { return Ok(false) };
    for hunk in 0..patch.num_hunks() {
        for line in 0..patch.num_lines_in_hunk(hunk)? {
            let line = patch.line_in_hunk(hunk, line)?;
            if line.origin() == '+'
                && [b"<<<<<<< ", b">>>>>>> "].iter().any(|mark| line.content().starts_with(*mark))
            {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
