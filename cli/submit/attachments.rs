//! Sends the hub the files that go with a prompt or a skill.

use crate::client::Client;
use anyhow::{Context, Result};
use muster_common::agent::context::{self, Attachment, MAX_BYTES};
use muster_common::require;
use muster_proto::v1::AttachmentChunk;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tokio_stream::StreamExt;

/// A file that has been found, and not sent yet.
pub(crate) struct Local {
    path: PathBuf,
    pub described: Attachment,
}

impl Local {
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn at(path: &Path, name: String) -> Result<Self> {
        let status = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        require!(status.is_file(), "{} is not a file; name each file by itself", path.display());
        require!(
            status.len() <= MAX_BYTES,
            "{} has more than {} MiB; put it in the repository",
            path.display(),
            MAX_BYTES >> 20
        );
        let is_executable = status.permissions().mode() & 0o100 != 0;
        let described = Attachment {
            name,
            size: status.len(),
            sha256: String::new(),
            blob: String::new(),
            is_executable,
        };
        Ok(Self { path: path.to_owned(), described })
    }
}

/// Those of `--attach`. A mistake is found before any is sent.
pub(crate) fn find(paths: &[String]) -> Result<Vec<Local>> {
    let local =
        |path: &Path| Local::at(path, path.file_name().unwrap_or_default().to_string_lossy().into_owned());
    let files = paths.iter().map(|path| local(Path::new(path))).collect::<Result<Vec<_>>>()?;
    context::check_attachments(&Vec::from_iter(files.iter().map(|file| file.described.clone())))?;
    Ok(files)
}

pub(crate) async fn send(client: &Client, files: Vec<Local>) -> Result<Vec<Attachment>> {
    let mut sent = Vec::new();
    for Local { path, described } in files {
        let upload = || async {
            let file = tokio::fs::File::open(&path)
                .await
                .with_context(|| format!("cannot read {}", path.display()))?;
            let chunks = muster_common::git::transfer::outgoing(file).map(|data| AttachmentChunk { data });
            Ok(client.context().upload(chunks).await?.into_inner())
        };
        let stored = client.patiently(upload).await?;
        require!(stored.size == described.size, "{} changed while it was sent; try again", path.display());
        sent.push(Attachment { sha256: stored.sha256, blob: stored.blob, ..described });
    }
    Ok(sent)
}
