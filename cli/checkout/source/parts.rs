//! Sends the hub the submodules and Git LFS objects that it lacks of a source, from the checkout.

use super::Sender;
use crate::checkout::Checkout;
use crate::checkout::snapshot::Layer;
use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use muster_common::base::ids::{CommitId, LfsId};
use muster_common::base::text::{quoted, shorten};
use muster_common::git::program::Git;
use muster_common::git::{contents, export, lfs};
use muster_common::job::spec::Source;
use muster_proto::v1::{FindMissingRequest, Part, PushLfsRequest};
use std::path::Path;
use tokio_stream::StreamExt;

impl Sender<'_> {
    pub(super) async fn send_parts(
        &self,
        checkout: &Checkout,
        source: &Source,
        layers: &[Layer],
    ) -> Result<()> {
        let request = FindMissingRequest {
            repository: self.repository.clone(),
            commit: source.base().to_string(),
            snapshot_pack: source.snapshot.as_ref().map(|snapshot| snapshot.pack.to_string()),
            omit: source.omit.clone(),
        };
        let mut sent = Vec::new();
        loop {
            let missing = self.client.repositories().find_missing(request.clone()).await?.into_inner();
            let missing: Vec<Part> = missing.collect::<Result<_, _>>().await?;
            if missing.is_empty() {
                return Ok(());
            }
            ensure!(
                missing != sent,
                "the hub still lacks the submodules and Git LFS objects that it was sent"
            );
            for parts in missing.chunk_by(|one, next| one.submodule == next.submodule) {
                let commit: CommitId = parts[0].commit.parse()?;
                let (git, commit) = match layers.iter().find(|layer| layer.commit == commit) {
                    Some(layer) => (layer.git.clone(), layer.parent.clone()),
                    None => (repository_with(checkout, &parts[0], &commit).await?, commit),
                };
                match parts[0].lfs_object {
                    Some(_) => self.send_lfs(&git, &commit, parts, &source.omit).await?,
                    None => self.send_commit(&git, &commit).await?,
                }
            }
            sent = missing;
        }
    }

    /// `parts` are all of one repository.
    async fn send_lfs(&self, git: &Git, commit: &CommitId, parts: &[Part], omit: &[String]) -> Result<()> {
        let (store, mut files) = (lfs::store_of(git).await?, Vec::new());
        for part in parts {
            let object: LfsId = part.lfs_object.as_deref().unwrap_or_default().parse()?;
            files.push((object.clone(), store.join(lfs::place(&object))));
        }
        let lacking = || files.iter().zip(parts).find(|((_, file), _)| !file.exists()).map(|(_, part)| part);
        if let Some(part) = lacking() {
            self.spinner.set("fetching Git LFS objects");
            let remotes = git.run(&["remote"]).await?;
            let remote = remotes.lines().find(|remote| *remote == "origin").or(remotes.lines().next());
            let except = contents::omitted_in(omit, Path::new(&part.submodule));
            let failure = match remote {
                Some(remote) => {
                    lfs::fetch(git, &[], remote, commit, &except).await.err().map(|error| error.to_string())
                }
                None => Some("it has no remote".to_owned()),
            };
            if let Some(part) = lacking() {
                bail!(
                    "the checkout lacks the content of the Git LFS file {}, and cannot fetch it: {}\n\
                     Get it with `git lfs fetch REMOTE {commit}`{}, or leave it a pointer with `--omit {}`.",
                    quoted(&part.file),
                    shorten(failure.as_deref().unwrap_or("its server sent nothing"), 600),
                    if part.submodule.is_empty() {
                        String::new()
                    } else {
                        format!(" in {}", quoted(&part.submodule))
                    },
                    as_argument(&part.file),
                );
            }
        }
        let total = files.iter().map(|(_, file)| Ok(file.metadata()?.len())).sum::<Result<u64>>()?;
        let (total, mut sent, progress) = (ByteSize(total), ByteSize(0), self.spinner.handle());
        let chunks = lfs::outgoing(files).map(move |chunk| {
            sent += ByteSize(chunk.data.len() as u64);
            progress.set_message(format!("sending {sent} of {total} in Git LFS objects"));
            PushLfsRequest { repository: String::new(), chunk: Some(chunk) }
        });
        let first = tokio_stream::once(PushLfsRequest { repository: self.repository.clone(), chunk: None });
        match self.client.repositories().push_lfs(first.chain(chunks)).await {
            Err(status) if status.code() == tonic::Code::InvalidArgument => {
                bail!(
                    "{} in {}; `git lfs fsck` sets it aside, to be fetched again",
                    status.message(),
                    store.display()
                )
            }
            pushed => Ok(pushed.map(drop)?),
        }
    }
}

async fn repository_with(checkout: &Checkout, part: &Part, commit: &CommitId) -> Result<Git> {
    if part.submodule.is_empty() {
        return Ok(checkout.git.clone());
    }
    for git in checkout.submodule_repositories(&part.submodule, part.name.as_deref()).await? {
        if export::present(&git, std::slice::from_ref(commit)).await.is_ok_and(|found| !found.is_empty()) {
            return Ok(git);
        }
    }
    bail!(
        "the checkout lacks commit {} of the submodule {}\n\
         Get it with `git submodule update --init --recursive` where the job's commit is checked out, or leave the \
         folder empty with `--omit {}`.",
        commit.short(),
        quoted(&part.submodule),
        as_argument(&part.submodule),
    )
}

fn as_argument(path: &str) -> String {
    crate::ui::output::command_line(&[path.to_owned()])
}
