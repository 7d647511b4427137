//! Immutable blobs: packs, Git LFS objects, conversations and large log chunks. Only this module and backups know
//! whether they are in a folder or a bucket.

mod bucket;
mod folder;
#[cfg(test)]
mod tests;

pub(crate) use folder::Folder;

use crate::storage::db::{StoreError, StoreResult};
use bucket::Bucket;
use futures_util::{StreamExt, TryStreamExt};
use muster_common::base::ids::{JobId, PackId, random_id};
use object_store::aws::AmazonS3Builder;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use tempfile::{NamedTempFile, TempPath};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

/// Holds the SHA-256 of the authority whose blobs these are.
const OWNER: &str = "owner";
const UPLOADS_AT_ONCE: usize = 8;

/// A blob's name. Each is new, so no blob is ever replaced.
pub(crate) struct Key(pub String);

impl Key {
    pub(crate) fn pack(id: &PackId) -> Self {
        Self::spread("packs", id.as_str())
    }

    /// A job's chunks share a folder, which then needs making only once.
    pub(crate) fn new_log_chunk(job: &JobId) -> Self {
        Self(format!("logs/{}/{}", &job.as_str()[..2], random_id()))
    }

    pub(crate) fn new_conversation() -> Self {
        Self::spread("conversations", &random_id())
    }

    pub(crate) fn new_artifact() -> Self {
        Self::spread("artifacts", &random_id())
    }

    pub(crate) fn new_attachment() -> Self {
        Self::spread("attachments", &random_id())
    }

    pub(crate) fn new_lfs_object() -> Self {
        Self::spread("lfs", &random_id())
    }

    /// If the text is a pack's id, or looks like a key.
    pub(crate) fn named_by(text: &str) -> Option<Self> {
        let id = text.rsplit('/').next()?.parse::<PackId>().ok()?;
        Some(if id.as_str() == text { Self::pack(&id) } else { Self(text.to_owned()) })
    }

    fn spread(kind: &str, id: &str) -> Self {
        Self(format!("{kind}/{}/{id}", &id[..2]))
    }
}

#[derive(Clone)]
pub(crate) struct Blobs {
    /// With a bucket, it holds only files that are on their way.
    folder: Folder,
    bucket: Option<Bucket>,
}

pub(crate) type Reader = Box<dyn AsyncRead + Send + Unpin>;

impl Blobs {
    pub(crate) fn open(folder: &Path, bucket: Option<&str>) -> anyhow::Result<Self> {
        let bucket = bucket.map(|url| Bucket::at(url, AmazonS3Builder::from_env())).transpose()?;
        Ok(Self { folder: Folder::open(folder)?, bucket })
    }

    /// The folder in which to make a file for [`Self::put_file`].
    pub(crate) fn incoming(&self) -> PathBuf {
        self.folder.incoming()
    }

    /// Returns once the blob is on disk.
    pub(crate) async fn put(&self, key: &Key, bytes: impl Into<bytes::Bytes>) -> StoreResult<()> {
        match &self.bucket {
            Some(bucket) => bucket.put(key, bytes.into()).await,
            None => self.folder.put(key, bytes.into()).await,
        }
    }

    pub(crate) async fn put_file(&self, key: &Key, file: TempPath) -> StoreResult<()> {
        match &self.bucket {
            Some(bucket) => bucket.put_file(key, &file).await,
            None => self.folder.put_file(key, file).await,
        }
    }

    pub(crate) async fn read(&self, key: &Key) -> StoreResult<Vec<u8>> {
        if self.bucket.is_none() {
            return Ok(tokio::fs::read(self.folder.path_of(key)).await?);
        }
        let mut bytes = Vec::new();
        self.reader(key).await?.read_to_end(&mut bytes).await?;
        Ok(bytes)
    }

    pub(crate) async fn reader(&self, key: &Key) -> StoreResult<Reader> {
        self.find(key).await?.ok_or_else(|| StoreError::failed(format!("the blob {} is missing", key.0)))
    }

    async fn find(&self, key: &Key) -> StoreResult<Option<Reader>> {
        if let Some(bucket) = &self.bucket {
            return Ok(bucket.reader(key).await?.map(|reader| Box::new(reader) as Reader));
        }
        match tokio::fs::File::open(self.folder.path_of(key)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => Ok(Some(Box::new(file?))),
        }
    }

    /// 0 for a blob that is not there.
    pub(crate) async fn size(&self, key: &Key) -> StoreResult<u64> {
        if let Some(bucket) = &self.bucket {
            return Ok(bucket.size(key).await?.unwrap_or(0));
        }
        match tokio::fs::metadata(self.folder.path_of(key)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
            found => Ok(found?.len()),
        }
    }

    /// Returns false, and removes nothing, while a backup has a [`Folder::pin`].
    pub(crate) async fn remove_unless_pinned(&self, keys: &[Key]) -> StoreResult<bool> {
        match &self.bucket {
            Some(bucket) => bucket.remove(keys).await.map(|()| true),
            None => self.folder.remove_unless_pinned(keys).await,
        }
    }

    /// A local file with the blob's content, good for as long as the returned value lives.
    pub(crate) async fn local_file(&self, key: &Key) -> StoreResult<LocalFile> {
        if self.bucket.is_none() {
            return Ok(LocalFile::InPlace(self.folder.path_of(key)));
        }
        let (file, path) = NamedTempFile::new_in(self.incoming())?.into_parts();
        let mut file = tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::from_std(file));
        tokio::io::copy(&mut self.reader(key).await?, &mut file).await?;
        file.flush().await?;
        Ok(LocalFile::Fetched(path))
    }

    /// Returns whether the place has an owner, which is then this authority.
    pub(crate) async fn check_owner(&self, authority_sha256: &str) -> StoreResult<bool> {
        let (Some(reader), mut owner) = (self.find(&Key(OWNER.into())).await?, Vec::new()) else {
            return Ok(false);
        };
        reader.take(1024).read_to_end(&mut owner).await?;
        (owner == authority_sha256.as_bytes()).then_some(true).ok_or_else(|| {
            StoreError::Refused(format!(
                "{} holds another hub's blobs; give --blobs a prefix of its own",
                self.name()
            ))
        })
    }

    /// Makes sure that the database and the blobs belong together. A hub that `has_place` may not begin another.
    pub(crate) async fn claim(&self, authority_sha256: &str, has_place: bool) -> StoreResult<()> {
        match (self.check_owner(authority_sha256).await?, has_place) {
            (true, _) => Ok(()),
            (false, false) => self.put(&Key(OWNER.into()), authority_sha256.to_owned()).await,
            (false, true) => Err(StoreError::Refused(format!(
                "{} lacks this hub's blobs; give --blobs the place that has them, or move them with `muster hub migrate`",
                self.name()
            ))),
        }
    }

    fn name(&self) -> &'static str {
        if self.bucket.is_some() { "the bucket" } else { "the hub's folder" }
    }

    /// Copies to the bucket what it lacks of the folder. Returns how many blobs that has, and their bytes.
    pub(crate) async fn upload_folder(&self) -> StoreResult<(u64, u64)> {
        let (Some(bucket), blobs) = (&self.bucket, self.folder.list()?) else { return Ok((0, 0)) };
        let upload = async |(key, size): &(Key, u64)| {
            if bucket.size(key).await? == Some(*size) {
                return Ok(());
            }
            bucket.put_file(key, &self.folder.path_of(key)).await?;
            let has_arrived = bucket.size(key).await? == Some(*size);
            has_arrived
                .then_some(())
                .ok_or_else(|| StoreError::failed(format!("{} did not arrive whole", key.0)))
        };
        let blobs: Vec<_> = blobs.into_iter().filter(|(key, _)| key.0 != OWNER).collect();
        futures_util::stream::iter(&blobs)
            .map(upload)
            .buffer_unordered(UPLOADS_AT_ONCE)
            .try_collect::<()>()
            .await?;
        Ok((blobs.len() as u64, blobs.iter().map(|(_, size)| size).sum()))
    }
}

pub(crate) enum LocalFile {
    InPlace(PathBuf),
    Fetched(TempPath),
}

impl AsRef<Path> for LocalFile {
    fn as_ref(&self) -> &Path {
        match self {
            Self::InPlace(path) => path,
            Self::Fetched(path) => path,
        }
    }
}
