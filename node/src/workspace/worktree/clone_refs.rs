//! Gives a job's repository the refs of a clone: the tags, the target branch, and the remote `origin`.

use super::Worktree;
use anyhow::{Context, Result};
use git2::{Config, ObjectType, Oid};
use muster_common::git::{objects, refs};
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// Results reach the forge through the hub, which holds back what needs approval.
const NO_PUSH: &str = "/muster-publishes-the-result";

/// It does nothing the second time, since the job's setup may have changed them.
pub(super) fn write(worktree: &Worktree, git_dir: &Path, config: &mut Config) -> Result<()> {
    if git_dir.join("packed-refs").exists() {
        return Ok(());
    }
    let refs::SourceRefs { target, tags, url } = &worktree.source.refs;
    let known = objects::view(&[&worktree.mirror_objects])?;
    let mut packed = BTreeMap::<String, Oid>::new();
    if let Some(tags) = tags {
        let list = fs::read(worktree.lfs_objects.join(tags.as_str()))
            .context("the hub lacks the list of the source's tags")?;
        // The job's own directory borrows by a path that leads nowhere from here, so the objects are written beside it.
        let scratch = worktree.git_folder.join("tags");
        objects::create_borrowing_repository(
            &scratch,
            &[&worktree.mirror_objects],
            &worktree.manifest.shallow,
        )?;
        let repository = objects::open_repository(&scratch)?;
        let (odb, mut pack) = (repository.odb()?, objects::pack_builder(&repository)?);
        odb.add_new_mempack_backend(1000)?;
        let tags: Vec<_> = refs::read_tags(&list).collect();
        for tag in tags.iter().filter(|tag| !tag.object.is_empty()) {
            odb.write(ObjectType::Tag, tag.object)?;
        }
        for tag in tags.iter().filter(|tag| {
            repository.find_object(tag.id, None).and_then(|found| found.peel_to_commit()).is_ok()
        }) {
            packed.insert(format!("refs/tags/{}", tag.name), tag.id);
            if !tag.object.is_empty() {
                pack.insert_object(tag.id, None)?;
            }
        }
        if pack.object_count() > 0 {
            pack.write(&git_dir.join("objects/pack"), 0o444)?;
        }
    }
    // A branch named `muster` would be in the way of the job's own.
    let target = target
        .as_ref()
        .filter(|(branch, tip)| branch.as_str() != "muster" && known.find_commit(tip.oid()).is_ok());
    if let Some((branch, tip)) = target {
        packed.extend(["heads", "remotes/origin"].map(|kind| (format!("refs/{kind}/{branch}"), tip.oid())));
        fs::create_dir_all(git_dir.join("refs/remotes/origin"))?;
        fs::write(git_dir.join("refs/remotes/origin/HEAD"), format!("ref: refs/remotes/origin/{branch}\n"))?;
        for (key, value) in [
            ("remote.origin.url".to_owned(), url.clone().unwrap_or_else(|| ".".to_owned())),
            ("remote.origin.pushurl".to_owned(), NO_PUSH.to_owned()),
            ("remote.origin.fetch".to_owned(), "+refs/heads/*:refs/remotes/origin/*".to_owned()),
            (format!("branch.{branch}.remote"), "origin".to_owned()),
            (format!("branch.{branch}.merge"), format!("refs/heads/{branch}")),
        ] {
            config.set_str(&key, &value)?;
        }
    }
    Ok(fs::write(
        git_dir.join("packed-refs"),
        packed.iter().map(|(name, id)| format!("{id} {name}\n")).collect::<String>(),
    )?)
}
