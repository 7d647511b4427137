//! Merges commits from a forge into a result, and leaves the conflicts in the files for an agent.

use super::history::MAX_TEXT;
use super::{JobObjects, Repositories, blocking};
use crate::storage::db::StoreError;
use anyhow::Result;
use git2::{FileMode, Index, IndexConflict, IndexEntry, MergeFileOptions, Oid, Repository, Signature};
use muster_common::base::ids::CommitId;
use muster_common::base::text::one_line;
use muster_common::git::objects::{self, Additions};
use muster_common::job::publish::Merge;
use muster_common::job::spec::{GitIdentity, Snapshot, Source};
use muster_common::{Error, describe};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use tempfile::NamedTempFile;

/// The bits of an index entry's flags that say which side of a conflict it is.
const STAGE: u16 = 0x3000;

pub(crate) struct Merged {
    pub commit: CommitId,
    /// One line for each file.
    pub conflicts: Vec<String>,
}

impl JobObjects {
    pub(crate) async fn merge(
        &self,
        into: &CommitId,
        merges: &[Merge],
        author: &GitIdentity,
    ) -> Result<Merged, Error> {
        let (objects, mut tip, merges, author) = (self.clone(), into.oid(), merges.to_vec(), author.clone());
        let merged = tokio::task::spawn_blocking(move || {
            let (repository, mut conflicts) = (objects.open()?, Vec::new());
            for merge in &merges {
                tip = merge_one(&repository, tip, merge, &author, &mut conflicts)?;
            }
            anyhow::Ok(Merged { commit: tip.into(), conflicts })
        });
        merged.await.map_err(StoreError::failed)?.map_err(|error| {
            Error::refused(format!(
                "the hub cannot make the merge ({why}); make it by hand, and push it",
                why = describe(&error)
            ))
        })
    }
}

impl Repositories {
    /// Stores a commit that was made among these objects, for a job to inherit.
    pub(crate) async fn keep(
        &self,
        source: &Source,
        made: JobObjects,
        commit: CommitId,
    ) -> Result<Snapshot, Error> {
        let (incoming, tips) = (self.blobs.incoming(), [commit.oid()]);
        let file = blocking(move || {
            let (all, (file, path)) = (made.open()?, NamedTempFile::new_in(incoming)?.into_parts());
            Additions::find(&all, &objects::view(&[made.shared()])?, &tips, &[])?.write_pack(
                &all,
                &muster_common::git::large::folders_of(&all),
                &file,
            )?;
            Ok(path)
        });
        let (file, objects) = (file.await?, self.job_objects(source, &[]).await?);
        let pack = self
            .add_private(
                &source.repository,
                objects,
                file,
                tips.into(),
                super::results::Private::Result(None),
            )
            .await?;
        Ok(Snapshot { pack, commit })
    }
}

fn merge_one(
    repository: &Repository,
    tip: Oid,
    Merge { branch, commit }: &Merge,
    author: &GitIdentity,
    conflicts: &mut Vec<String>,
) -> Result<Oid> {
    let (ours, theirs) = (repository.find_commit(tip)?, repository.find_commit(commit.oid())?);
    match repository.merge_base(tip, theirs.id())? {
        base if base == theirs.id() => return Ok(tip),
        base if base == tip => return Ok(theirs.id()),
        _ => {}
    }
    let mut index = repository.merge_commits(&ours, &theirs, None)?;
    let mut found = Vec::new();
    let all = index.conflicts()?.collect::<Result<Vec<_>, _>>()?;
    for side in all.iter().flat_map(|conflict| [&conflict.ancestor, &conflict.our, &conflict.their]).flatten()
    {
        // Each of a conflict's sides has the same path, so it may be gone already.
        let _ = index.conflict_remove(OsStr::from_bytes(&side.path).as_ref());
    }
    for conflict in all {
        found.extend(resolve(repository, &mut index, conflict, branch.as_str())?);
    }
    let mut message = format!("Merge branch '{branch}'\n");
    if !found.is_empty() {
        message += &format!("\nConflicts, which a later commit resolves:\n  {}\n", found.join("\n  "));
    }
    conflicts.extend(found);
    // Not the clock's, so that a retry gets the same commit, on which a checkpoint may build.
    let time = git2::Time::new(ours.time().seconds().max(theirs.time().seconds()), 0);
    let (tree, signature) = (
        repository.find_tree(index.write_tree_to(repository)?)?,
        Signature::new(&author.name, &author.email, &time)?,
    );
    Ok(repository.commit(None, &signature, &signature, &message, &tree, &[&ours, &theirs])?)
}

/// Puts one version of the file in the index, and says what that is.
fn resolve(
    repository: &Repository,
    index: &mut Index,
    conflict: IndexConflict,
    other: &str,
) -> Result<Option<String>> {
    let (mut entry, how) = match (conflict.our, conflict.their) {
        (Some(ours), Some(theirs)) if is_text(repository, &ours)? && is_text(repository, &theirs)? => {
            let ancestor = match conflict.ancestor {
                Some(ancestor) if is_text(repository, &ancestor)? => ancestor,
                _ => IndexEntry { id: repository.blob(b"")?, path: ours.path.clone(), ..ours },
            };
            let mut options = MergeFileOptions::new();
            options.our_label("HEAD").their_label(other);
            let merged = repository.merge_file_from_index(&ancestor, &ours, &theirs, Some(&mut options))?;
            let mode = if ours.mode == ancestor.mode { theirs.mode } else { ours.mode };
            (
                IndexEntry { id: repository.blob(merged.content())?, mode, ..ours },
                "it has conflict markers".to_owned(),
            )
        }
        (Some(ours), Some(_)) => {
            (ours, format!("it cannot be merged by lines, and lacks the change from {other}"))
        }
        (Some(ours), None) => {
            (ours, format!("{other} has deleted or moved it, and this branch's version is kept"))
        }
        (None, Some(theirs)) => {
            (theirs, format!("this branch has deleted or moved it, and the version of {other} is kept"))
        }
        (None, None) => return Ok(None),
    };
    // The other side may have a folder of that name, which the file would replace.
    if index.find_prefix([&entry.path[..], b"/"].concat()).is_ok() {
        entry.path.extend(b"~conflict");
    }
    entry.flags &= !STAGE;
    index.add(&entry)?;
    Ok(Some(format!("{}: {how}", one_line(&String::from_utf8_lossy(&entry.path)))))
}

fn is_text(repository: &Repository, entry: &IndexEntry) -> Result<bool> {
    Ok([FileMode::Blob, FileMode::BlobExecutable].map(u32::from).contains(&entry.mode)
        && repository.odb()?.read_header(entry.id)?.0 <= MAX_TEXT
        && !repository.find_blob(entry.id)?.is_binary())
}
