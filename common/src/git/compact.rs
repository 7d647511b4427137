//! Merges small packs, since every lookup goes through all packs and each holds its own copy of its deltas' bases.

use super::objects::{self, Additions};
use super::pack_file::{self, PackIndex};
use anyhow::Result;
use git2::{ObjectType, Oid};
use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const MAX_PACKS: usize = 12;
/// Merging a larger one would take more time and memory than it saves.
const MAX_SIZE: u64 = 256 << 20;
/// A reader that was listing the packs while the merged one arrived may have missed it. Any other finds it when one of
/// the old ones is gone.
const GRACE: Duration = Duration::from_secs(1);

/// How many of these packs to merge, from the first on. Each that is left is much larger than all before it, so an object
/// is written again only a few times however many follow it.
pub fn how_many_to_merge(sizes: &[u64]) -> usize {
    let sizes = &sizes[..sizes.iter().take_while(|size| **size <= MAX_SIZE).count()];
    if sizes.len() <= MAX_PACKS {
        return 0;
    }
    let (mut sum, mut count) = (0, 0);
    while let Some(size) =
        sizes.get(count).filter(|size| sizes.len() - count > MAX_PACKS / 2 || **size <= 2 * sum)
    {
        (sum, count) = (sum + size, count + 1);
    }
    count
}

/// Those of the packs in an `objects` folder.
pub fn ids_in(indexes: &[PathBuf]) -> Result<BTreeSet<Oid>> {
    Ok(indexes
        .iter()
        .map(|index| PackIndex::open(index)?.ids())
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .flatten()
        .collect())
}

/// Writes a pack with these of the folder's objects. `scratch` is an empty folder.
pub fn write_pack(objects: &Path, ids: BTreeSet<Oid>, scratch: &Path, file: &File) -> Result<()> {
    objects::create_borrowing_repository(scratch, &[objects], &[])?;
    let repository = objects::open_repository(scratch)?;
    // Versions of one file are found by its name, and only they make good deltas.
    let (odb, mut names) = (repository.odb()?, HashMap::new());
    for id in &ids {
        if odb.read_header(*id)?.1 == ObjectType::Tree {
            let tree = repository.find_tree(*id)?;
            let inner = tree.iter().filter(|entry| ids.contains(&entry.id()));
            names.extend(inner.filter_map(|entry| Some((entry.id(), entry.name()?.to_owned()))));
        }
    }
    let objects_with_names = ids.into_iter().map(|id| (id, names.remove(&id))).collect();
    Additions { objects: objects_with_names, ..Additions::default() }.write_pack(
        &repository,
        &[objects.to_owned()],
        file,
    )
}

pub fn is_due(objects: &Path) -> bool {
    pack_file::indexes_in(objects).len() > MAX_PACKS
}

/// Merges packs of an `objects` folder, which others may read and add to meanwhile. Only one may do this at a time.
pub fn folder(objects: &Path, scratch: &Path) -> Result<()> {
    let sized = |index: PathBuf| Some((index.with_extension("pack").metadata().ok()?.len(), index));
    let mut packs = Vec::from_iter(pack_file::indexes_in(objects).into_iter().filter_map(sized));
    packs.sort();
    let (sizes, mut indexes): (Vec<_>, Vec<_>) = packs.into_iter().unzip();
    indexes.truncate(how_many_to_merge(&sizes));
    if indexes.is_empty() {
        return Ok(());
    }
    let (work, file) = (tempfile::tempdir_in(scratch)?, tempfile::NamedTempFile::new_in(scratch)?);
    write_pack(objects, ids_in(&indexes)?, &work.path().join("git"), file.as_file())?;
    objects::index_pack(file.path(), work.path(), &[])?;
    // It has the name of an old one if it holds the same.
    let merged = pack_file::indexes_in(work.path());
    indexes.retain(|index| merged.iter().all(|merged| merged.file_name() != index.file_name()));
    objects::move_packs(work.path(), objects)?;
    std::thread::sleep(GRACE);
    Ok(indexes.iter().try_for_each(|index| {
        fs::remove_file(index).and_then(|()| fs::remove_file(index.with_extension("pack")))
    })?)
}

#[cfg(test)]
mod tests {
    use super::how_many_to_merge;

    #[test]
    fn packs_stay_few_and_each_byte_is_merged_only_a_few_times() {
        let (mut packs, mut merged, added) = (vec![1 << 30], 0, 20_000);
        for _ in 0..added {
            packs.insert(0, 1);
            let sum = packs.drain(..how_many_to_merge(&packs)).sum();
            packs.splice(..0, (sum > 0).then_some(sum));
            merged += sum;
            assert!(packs.len() <= 13 && packs.last() == Some(&(1 << 30)));
        }
        assert!(merged < 15 * added, "{merged}");
    }
}
