//! Stores a follow-up's result as what it adds to an earlier one. Readers get the two as one pack.
//!
//! The base is always a whole pack, so a read never follows a chain.

use super::clone::{Login, git_for};
use super::{JobObjects, Repositories, blocking};
use crate::storage::blobs::{Key, LocalFile};
use crate::storage::db::StoreError;
use crate::storage::db::engine::sql;
use git2::{ObjectType, Oid};
use muster_common::Error;
use muster_common::base::ids::PackId;
use muster_common::git::export::Missing;
use muster_common::git::objects::{self, Additions};
use muster_common::git::pack_file::Appender;
use muster_common::job::spec::Source;
use std::collections::HashSet;
use std::fs::File;
use std::path::Path;
use tempfile::{NamedTempFile, TempPath};

/// A smaller pack is not worth the work.
const MIN_SIZE: u64 = 16 << 10;
/// Once a result adds more than this part to its base, it is stored whole, and is the base of the next.
const MAX_SHARE: u64 = 8;

fn joined(base: &Path, rest: &Path, folder: &Path) -> anyhow::Result<TempPath> {
    let (mut file, path) = NamedTempFile::new_in(folder)?.into_parts();
    std::io::copy(&mut File::open(base)?, &mut file)?;
    let mut pack = Appender::to(&file)?;
    pack.add_pack(File::open(rest)?).and_then(|()| pack.finish()).map(|()| path)
}

impl Repositories {
    async fn base_of(&self, pack: &PackId) -> Result<Option<PackId>, StoreError> {
        self.db
            .one(sql("SELECT base FROM private_packs WHERE id = $1 AND base IS NOT NULL").text(pack), |row| {
                row.parsed(0)
            })
            .await
    }

    /// A snapshot or a result, whole.
    pub(crate) async fn private_pack(&self, pack: &PackId) -> Result<LocalFile, Error> {
        let own = self.blobs.local_file(&Key::pack(pack)).await?;
        let Some(base) = self.base_of(pack).await? else { return Ok(own) };
        let (base, folder) = (self.blobs.local_file(&Key::pack(&base)).await?, self.scratch.clone());
        blocking(move || joined(base.as_ref(), own.as_ref(), &folder)).await.map(LocalFile::Fetched)
    }

    /// `objects` has the result, whose pack has that size. Returns a much smaller pack with its base, if there is one.
    pub(super) async fn thin_result(
        &self,
        source: &Source,
        objects: &JobObjects,
        size: u64,
        tips: &[Oid],
        inherited: &PackId,
    ) -> Result<Option<(TempPath, PackId)>, Error> {
        if size < MIN_SIZE {
            return Ok(None);
        }
        let base = self.base_of(inherited).await?.unwrap_or_else(|| inherited.clone());
        let (earlier, all, wanted) =
            (self.job_objects(source, std::slice::from_ref(&base)).await?, objects.clone(), tips.to_vec());
        let missing = blocking(move || {
            let (all, known) = (all.open()?, earlier.open()?);
            let (odb, additions) = (all.odb()?, Additions::find(&all, &known, &wanted, &[])?);
            // A submodule's commits are among them, and git would not follow a tree to those.
            let is_commit = |id: &Oid| odb.read_header(*id).is_ok_and(|(_, kind)| kind == ObjectType::Commit);
            let commits =
                HashSet::<Oid>::from_iter(additions.objects.into_iter().map(|(id, _)| id).filter(is_commit));
            let parents = commits
                .iter()
                .map(|commit| Ok(objects::links_of(&odb, *commit)?.1))
                .collect::<anyhow::Result<Vec<_>>>()?;
            let edge =
                Vec::from_iter(parents.into_iter().flatten().filter(|parent| !commits.contains(parent)));
            Ok(Missing::between(&Vec::from_iter(commits), &edge))
        });
        // libgit2 makes no delta against an object outside the pack.
        let (file, thin) =
            NamedTempFile::new_in(self.blobs.incoming()).map_err(StoreError::from)?.into_parts();
        missing
            .await?
            .write_pack(&git_for(objects.folder(), "", Login::Anonymous), file)
            .await
            .map_err(StoreError::failed)?;
        if thin.metadata().map_err(StoreError::from)?.len() > size / MAX_SHARE {
            return Ok(None);
        }
        let (base_file, reader, tips) = (
            self.blobs.local_file(&Key::pack(&base)).await?,
            self.job_objects(source, &[]).await?,
            tips.to_vec(),
        );
        blocking(move || {
            reader.add_whole(&joined(base_file.as_ref(), &thin, reader.folder())?, &tips)?;
            Ok(Some((thin, base)))
        })
        .await
    }
}
