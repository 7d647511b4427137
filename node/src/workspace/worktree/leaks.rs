//! Looks for secrets in all that a job's work would add to a repository.

use super::{Worktree, lfs_transfer};
use crate::base::mask;
use aho_corasick::{AhoCorasick, AhoCorasickKind};
use anyhow::Result;
use git2::{ObjectType, Oid, Repository};
use muster_common::base::ids::SecretName;
use muster_common::git::large;
use muster_common::git::objects::{self, Additions};
use muster_common::git::transfer::PIECE;
use muster_common::job::grant::Secret;
use muster_common::job::report::{SideBranch, Work};
use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::Read;

struct Search<'a> {
    spellings: AhoCorasick,
    /// Whose each spelling is.
    names: Vec<&'a SecretName>,
    found: BTreeSet<&'a SecretName>,
}

pub(super) fn find(worktree: &Worktree, work: &Work, secrets: &[Secret]) -> Result<Vec<SecretName>> {
    let secrets: Vec<_> = secrets.iter().filter(|secret| !secret.value.trim().is_empty()).collect();
    let mut search = Search::new(&secrets)?;
    for secret in secrets {
        // A branch's name has been made safe, and that hides little of a secret.
        let as_name = SideBranch::safe_name(secret.value.trim());
        if work.side_branches.iter().any(|side| side.name.contains(&as_name)) {
            search.found.insert(&secret.name);
        }
    }

    let repository = worktree.open()?;
    worktree.borrow_staged_objects(&repository)?;
    let known = objects::view(&[&worktree.mirror_objects, &worktree.snapshot_objects()])?;
    let (odb, mut new_trees, mut roots) = (repository.odb()?, HashSet::new(), Vec::new());
    // Finding the additions reads only a blob's header, and lists each object once.
    for (id, _) in Additions::find(&repository, &known, &work.tips(), &[])?.objects {
        if large::is_large(&odb, id) {
            search.look_in_file(large::read(&odb, &worktree.object_folders(&repository), id)?)?;
            continue;
        }
        let object = odb.read(id)?;
        if object.kind() == ObjectType::Tree {
            new_trees.insert(id);
            continue;
        } else if object.kind() == ObjectType::Commit {
            roots.push(repository.find_commit(id)?.tree_id());
        }
        search.look_in(object.data());
    }
    search.look_in_paths(&repository, roots, new_trees)?;
    for object in crate::base::folders::entries(&lfs_transfer::beside(&worktree.result_pack()))? {
        search.look_in_file(File::open(object)?)?;
    }
    Ok(search.found.into_iter().cloned().collect())
}

/// The ways in which a value is likely to be written to a file.
fn spellings(value: &str) -> BTreeSet<String> {
    let value = value.trim();
    let with_lf = value.replace("\r\n", "\n");
    let in_json = |text: &str| {
        let quoted = serde_json::Value::from(text).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    };
    let plain = [with_lf.replace('\n', "\r\n"), with_lf, value.to_owned()];
    plain.into_iter().flat_map(|text| [in_json(&text), text]).chain([mask::in_a_url(value)]).collect()
}

/// With the name of the secret behind each of its patterns.
pub(super) fn automaton<'a>(
    secrets: impl Iterator<Item = &'a Secret>,
) -> Result<(Vec<&'a SecretName>, AhoCorasick)> {
    let named =
        |secret: &'a Secret| spellings(&secret.value).into_iter().map(|spelling| (&secret.name, spelling));
    let (names, spellings): (Vec<_>, Vec<_>) = secrets.flat_map(named).unzip();
    // The default for a few patterns takes a kilobyte for each of their bytes.
    Ok((names, AhoCorasick::builder().kind(Some(AhoCorasickKind::ContiguousNFA)).build(spellings)?))
}

impl<'a> Search<'a> {
    fn new(secrets: &[&'a Secret]) -> Result<Self> {
        let (names, spellings) = automaton(secrets.iter().copied())?;
        Ok(Self { spellings, names, found: BTreeSet::new() })
    }

    fn look_in(&mut self, bytes: &[u8]) {
        // One secret may be a part of another.
        for place in self.spellings.find_overlapping_iter(bytes) {
            self.found.extend(self.names.get(place.pattern().as_usize()));
        }
    }

    /// In pieces that overlap by as much as the longest spelling.
    fn look_in_file(&mut self, mut file: impl Read) -> Result<()> {
        let mut window = Vec::new();
        while file.by_ref().take(PIECE as u64).read_to_end(&mut window)? > 0 {
            self.look_in(&window);
            window.drain(..window.len().saturating_sub(self.spellings.max_pattern_len()));
        }
        Ok(())
    }

    /// Whole paths, because a value with a slash in it becomes the names of several entries.
    fn look_in_paths(
        &mut self,
        repository: &Repository,
        roots: Vec<Oid>,
        mut unread: HashSet<Oid>,
    ) -> Result<()> {
        let mut pending: Vec<_> = roots.into_iter().map(|root| (root, Vec::new())).collect();
        while let Some((tree, folder)) = pending.pop() {
            if !unread.remove(&tree) {
                continue;
            }
            let near_end = &folder[folder.len().saturating_sub(self.spellings.max_pattern_len())..];
            for entry in &repository.find_tree(tree)? {
                let path = [near_end, b"/", entry.name_bytes()].concat();
                self.look_in(&path);
                if entry.kind() == Some(ObjectType::Tree) {
                    pending.push((entry.id(), path));
                }
            }
        }
        Ok(())
    }
}
