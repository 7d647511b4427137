//! `muster artifacts`

use crate::Context;
use crate::client::Client;
use crate::commands::JobArg;
use crate::ui::output;
use anyhow::{Context as _, Result, bail, ensure};
use bytesize::ByteSize;
use muster_common::base::text::{count, one_line};
use muster_common::job::Job;
use muster_common::job::artifact::Artifact;
use muster_proto::v1::ReadArtifactRequest;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Fetch the files that a job's `artifacts` matched
///
/// Each keeps its path from the top of the tree. A file of yours is never replaced by one that differs from it.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster artifacts 7f3k
  muster artifacts 7f3k --to /tmp/results")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
    /// Put them in this folder [default: muster-artifacts/ID]
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let job = client.job(&self.job.name.id_to_read(&client).await?).await?;
        let (is_ours, mut fetched) = (self.to.is_none(), Vec::new());
        let folder = self.to.unwrap_or_else(|| Path::new("muster-artifacts").join(job.id.as_str()));
        if is_ours && job.files().next().is_some() {
            std::fs::create_dir_all(&folder)?;
            // So that they land in no commit and in no --dirty snapshot.
            std::fs::write(folder.join(".gitignore"), "*\n")?;
        }
        for artifact in job.files() {
            let file = folder.join(&artifact.path);
            save(&client, &job, artifact, &folder, is_ours)
                .await
                .with_context(|| format!("cannot write {}", one_line(&file.to_string_lossy())))?;
            fetched.push((artifact, file));
        }
        if context.json {
            let entry = |(artifact, file): &(&Artifact, PathBuf)| serde_json::json!({"path": artifact.path, "size": artifact.size, "sha256": artifact.sha256, "file": file.to_string_lossy()});
            return output::json(&fetched.iter().map(entry).collect()).map(|()| 0);
        }
        output::table(
            fetched.iter().map(|(artifact, file)| {
                vec![file.display().to_string(), ByteSize(artifact.size).to_string()]
            }),
        )?;
        let so_far = if job.state.has_ended() { "" } else { " so far" };
        output::say(&match &job.spec.artifacts[..] {
            [] => format!("job {} asked for no artifacts; `muster run --artifact GLOB` does", job.id),
            patterns if fetched.is_empty() => {
                format!("no file of job {} has matched {}{so_far}", job.id, one_line(&patterns.join(" or ")))
            }
            _ => format!(
                "job {} has {}{so_far}{}",
                job.id,
                count(fetched.len(), "artifact"),
                job.tests().map(|tests| format!("; its tests: {tests}")).unwrap_or_default()
            ),
        });
        Ok(0)
    }
}

/// Gives `write` the artifact's bytes.
pub(super) async fn read(
    client: &Client,
    job: &Job,
    artifact: &Artifact,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let request = ReadArtifactRequest { id: job.id.to_string(), sha256: artifact.sha256.clone() };
    let (mut chunks, mut size) = (client.jobs().read_artifact(request).await?.into_inner(), 0);
    while let Some(chunk) = chunks.message().await? {
        size += chunk.data.len() as u64;
        write(&chunk.data)?;
    }
    ensure!(size == artifact.size, "it did not arrive whole; try again");
    Ok(())
}

/// A job chose the path, so no link on the way is followed.
async fn save(
    client: &Client,
    job: &Job,
    artifact: &Artifact,
    folder: &Path,
    may_replace: bool,
) -> Result<()> {
    let file = folder.join(&artifact.path);
    if let Some(link) = file.ancestors().take_while(|above| *above != folder).find(|above| above.is_symlink())
    {
        bail!("{} is a symbolic link; give --to another folder", link.display());
    }
    if !may_replace && file.exists() {
        let is_same = file.metadata()?.len() == artifact.size
            && muster_common::base::keys::sha256_hex(&std::fs::read(&file)?) == artifact.sha256;
        ensure!(is_same, "another file is there; give --to an empty folder");
        return Ok(());
    }
    let above = file.parent().unwrap_or(folder);
    std::fs::create_dir_all(above)?;
    let mut new =
        tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(above)?;
    read(client, job, artifact, |bytes| Ok(new.write_all(bytes)?)).await?;
    Ok(new.persist(file).map(drop)?)
}
