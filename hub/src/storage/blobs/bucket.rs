//! Blobs in an S3 bucket.

use super::Key;
use crate::storage::db::{StoreError, StoreResult};
use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, Error, ObjectStore, ObjectStoreExt, RetryConfig};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio_util::io::StreamReader;

/// Short, since every caller tries again by itself, and a person should hear of an outage soon.
const RETRIES: usize = 2;
const TIMEOUT: Duration = Duration::from_secs(10);
/// An upload holds this many parts of this size in memory. S3 takes 10,000 parts.
const PARTS_AT_ONCE: usize = 2;
const PART: usize = 8 << 20;

#[derive(Clone)]
pub(super) struct Bucket(Arc<dyn ObjectStore>);

impl Bucket {
    /// `url` is `s3://BUCKET/PREFIX`.
    pub(super) fn at(url: &str, builder: AmazonS3Builder) -> anyhow::Result<Self> {
        let place = url.strip_prefix("s3://").unwrap_or(url);
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        let _ = (*muster_common::base::keys::crypto_provider()).clone().install_default();
        let retry = RetryConfig { max_retries: RETRIES, retry_timeout: TIMEOUT, ..RetryConfig::default() };
        // No limit on a whole request, since a node may read a large pack slowly.
        let limits = [(ClientConfigKey::Timeout, "24h"), (ClientConfigKey::ReadTimeout, "60s")];
        let builder = limits.into_iter().fold(builder, |builder, (key, limit)| {
            builder.with_config(AmazonS3ConfigKey::Client(key), limit)
        });
        let store = builder.with_bucket_name(bucket).with_retry(retry).build();
        let store = store.with_context(|| format!("cannot use {url}; check the AWS_* variables"))?;
        Ok(Self(Arc::new(PrefixStore::new(store, Path::parse(prefix)?))))
    }

    pub(super) async fn put(&self, key: &Key, bytes: bytes::Bytes) -> StoreResult<()> {
        Ok(self.0.put(&path(key), bytes.into()).await.map(drop)?)
    }

    pub(super) async fn put_file(&self, key: &Key, file: &std::path::Path) -> StoreResult<()> {
        let mut file = tokio::io::BufReader::with_capacity(256 << 10, tokio::fs::File::open(file).await?);
        let mut upload =
            BufWriter::with_capacity(self.0.clone(), path(key), PART).with_max_concurrency(PARTS_AT_ONCE);
        if let Err(error) = tokio::io::copy_buf(&mut file, &mut upload).await {
            let _ = upload.abort().await;
            return Err(from_io(error));
        }
        upload.shutdown().await.map_err(from_io)
    }

    /// `None` for a blob that is not there, here and below.
    pub(super) async fn reader(
        &self,
        key: &Key,
    ) -> StoreResult<Option<impl AsyncRead + Send + Unpin + use<>>> {
        let found = if_present(self.0.get(&path(key)).await)?;
        Ok(found.map(|found| StreamReader::new(found.into_stream().map_err(std::io::Error::other))))
    }

    pub(super) async fn size(&self, key: &Key) -> StoreResult<Option<u64>> {
        Ok(if_present(self.0.head(&path(key)).await)?.map(|found| found.size))
    }

    pub(super) async fn remove(&self, keys: &[Key]) -> StoreResult<()> {
        let paths: Vec<_> = keys.iter().map(|key| Ok(path(key))).collect();
        let mut outcomes = self.0.delete_stream(futures_util::stream::iter(paths).boxed());
        while let Some(outcome) = outcomes.next().await {
            if_present(outcome)?;
        }
        Ok(())
    }
}

fn path(key: &Key) -> Path {
    key.0.as_str().into()
}

fn if_present<T>(outcome: Result<T, Error>) -> StoreResult<Option<T>> {
    match outcome {
        Err(Error::NotFound { .. }) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

fn from_io(error: std::io::Error) -> StoreError {
    error.downcast::<Error>().map_or_else(StoreError::from, StoreError::from)
}

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        let cause = anyhow::Chain::new(&error).last().map(ToString::to_string).unwrap_or_default();
        // The server's answer may repeat the request, with the id of the key.
        let code =
            cause.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map(|(code, _)| code);
        let cause = muster_common::base::text::shorten(code.unwrap_or(&cause), 200);
        match error {
            Error::NotFound { .. } => {
                Self::Refused(format!("the bucket does not exist ({cause}); make it first"))
            }
            Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => Self::Refused(format!(
                "the bucket refuses the hub ({cause}); check the AWS_* variables and the key's rights, which must include s3:ListBucket: without it, S3 says this of a missing file too"
            )),
            _ if cause.contains("scheme is not allowed") => Self::Refused(
                "the bucket's endpoint has no TLS; use https, or set AWS_ALLOW_HTTP=true".to_owned(),
            ),
            _ => Self::failed(format!("the bucket does not answer ({cause})")),
        }
    }
}
