//! A job whose image is described by a file of its repository: what that adds to the job, and whether it may be built.

use super::Submitter;
use muster_common::config::devcontainer::DevContainer;
use muster_common::config::job_file::AppliedDefaults;
use muster_common::config::repository_files::{self, Files};
use muster_common::job::spec::{JobSpec, is_devcontainer};
use muster_common::{Error, Wording};

const MAX_DOCKERFILE: usize = 1024 * 1024;

impl Submitter {
    pub(crate) async fn apply_image(
        &self,
        spec: &mut JobSpec,
        may_build: bool,
        applied: &mut AppliedDefaults,
    ) -> Result<(), Error> {
        let Some(path) = spec.dockerfile().map(str::to_owned) else { return Ok(()) };
        super::require_source(spec, true, &format!("./{path} is read from the job's repository"))?;
        let Some(source) = &spec.source.clone() else { return Ok(()) };
        let absent = || {
            let step = "name it from the top of the repository, and commit it";
            Error::invalid(format!("commit {} has no file {path}", source.base().short()))
                .hint(Wording::new(step, format!("{step} or give --dirty")))
                .in_field("image")
        };
        let mut needs_build = true;
        if is_devcontainer(&path) {
            let fetch = |file: String| async move {
                self.repositories.base_file(source, &file, repository_files::MAX_FILE).await?.transpose()
            };
            let container = Files::read(fetch, |files| DevContainer::read(files, &path))
                .await
                .map_err(|fault| fault.in_field("image"))?;
            container.fill(&path, spec, applied);
            JobSpec::try_from(muster_proto::v1::JobSpec::from(spec.clone()))
                .map_err(|fault| fault.about(&path))?;
            needs_build = container.needs_build();
        }
        if needs_build && !may_build {
            let why = format!(
                "building ./{path} would run the repository's commands as root and with the engine's network, outside the job's confinement"
            );
            let step = Wording::command(
                "an admin can allow that",
                "repo set",
                format!("{} --allow-build", source.repository),
            );
            return Err(Error::refused(why).hint(step).in_field("image"));
        }
        self.repositories.base_file(source, &path, MAX_DOCKERFILE).await?.ok_or_else(absent)??;
        Ok(())
    }
}
