//! One file of the commit that a job starts from.

use super::{Repositories, blocking};
use git2::FileMode;
use muster_common::Error;
use muster_common::config::job_file::{DEFAULTS_FILE, RepositoryDefaults};
use muster_common::job::spec::Source;

const MAX_DEFAULTS_BYTES: usize = 64 * 1024;

impl Repositories {
    /// `None` if the commit that the job starts from has no such file.
    pub(crate) async fn defaults_of(
        &self,
        source: &Source,
        agents: &muster_common::agent::Agents,
    ) -> Result<Option<Result<RepositoryDefaults, Error>>, Error> {
        let file = self.base_file(source, DEFAULTS_FILE, MAX_DEFAULTS_BYTES).await?;
        Ok(file.map(|file| file.and_then(|bytes| RepositoryDefaults::read(&bytes, agents))))
    }

    /// A file of the source's base by its path, or `None` if there is nothing of that name.
    pub(crate) async fn base_file(
        &self,
        source: &Source,
        name: &str,
        most_bytes: usize,
    ) -> Result<Option<Result<Vec<u8>, Error>>, Error> {
        // The caller may have named a commit or a snapshot that is not this repository's.
        self.manifest(source).await?;
        let (objects, base) = (self.job_objects(source, &[]).await?, source.base().oid());
        let name = name.to_owned();
        blocking(move || {
            let repository = objects.open()?;
            let tree = repository.find_commit(base)?.tree()?;
            let entry = match tree.get_path(name.as_ref()) {
                Err(error) if error.code() == git2::ErrorCode::NotFound => return Ok(None),
                entry => entry?,
            };
            let fault = if entry.filemode() == i32::from(FileMode::Link) {
                "is a symbolic link; commit the file itself".to_owned()
            } else if entry.kind() != Some(git2::ObjectType::Blob) {
                "is a folder, and must be a file".to_owned()
            } else if repository.odb()?.read_header(entry.id())?.0 > most_bytes {
                format!("is larger than {} KiB", most_bytes / 1024)
            } else {
                return Ok(Some(Ok(repository.find_blob(entry.id())?.content().to_vec())));
            };
            Ok(Some(Err(Error::invalid(format!("{name} {fault}")))))
        })
        .await
    }
}
