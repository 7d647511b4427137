//! The folder in which an agent finds its brief, skills, attachments and tools. It is made anew for each run.

use crate::base::file_worker::{self, Reach};
use crate::base::sandbox_dir::SandboxDir;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// claude names skills after its last part.
const FOLDER: &str = ".muster-context/muster";

#[derive(Serialize, Deserialize)]
pub(crate) struct ContextFile {
    /// In the folder.
    pub path: String,
    pub content: Content,
    pub is_executable: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Content {
    Text(String),
    /// It must be where a file worker reaches it.
    CopyOf(PathBuf),
}

impl SandboxDir {
    /// The folder that the job cannot replace, and that holds the context folder.
    pub(crate) fn context_parent(&self) -> PathBuf {
        if self.posture.is_confined() { self.home().0 } else { self.job_folder() }
    }

    /// On the host, and as the job sees it.
    pub(crate) fn context_folder(&self) -> (PathBuf, PathBuf) {
        let seen = if self.posture.is_confined() { self.home().1 } else { self.job_folder() };
        (self.context_parent().join(FOLDER), seen.join(FOLDER))
    }

    /// Where the node keeps the job's attachments and the files of its skills, out of the job's reach.
    pub(crate) fn fetched_files(&self) -> PathBuf {
        self.git_folder().join("attachments")
    }
}

/// `fetched` holds the files that are copied.
pub(crate) async fn provide(sandbox: &SandboxDir, fetched: &Path, files: Vec<ContextFile>) -> Result<()> {
    let read = Vec::from_iter(fetched.exists().then(|| fetched.to_owned()));
    let reach = Reach {
        user: sandbox.user,
        is_confined: sandbox.posture.is_confined(),
        read,
        write: vec![sandbox.context_parent()],
    };
    file_worker::run("context", reach, &(sandbox.context_folder().0, files))
        .await
        .context("cannot give the agent its brief")
}

pub(crate) fn serve() -> Result<()> {
    file_worker::serve(|(folder, files): (PathBuf, Vec<ContextFile>)| {
        if let Some(earlier) = folder.parent().filter(|parent| parent.symlink_metadata().is_ok()) {
            crate::base::remove::untrusted(earlier)?;
        }
        for ContextFile { path, content, is_executable } in files {
            let file = folder.join(path);
            file.parent().map_or(Ok(()), fs::create_dir_all)?;
            match content {
                Content::Text(text) => fs::write(&file, text)?,
                Content::CopyOf(original) => drop(fs::copy(original, &file)?),
            }
            fs::set_permissions(file, fs::Permissions::from_mode(if is_executable { 0o755 } else { 0o644 }))?;
        }
        Ok(serde_json::Value::Null)
    })
}
