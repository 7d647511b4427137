//! Whether a job may have its image built from a Dockerfile.

use crate::jobs::Submitter;
use muster_common::Error;
use muster_common::Wording;
use muster_common::job::spec::JobSpec;

const MAX_DOCKERFILE: usize = 1024 * 1024;

impl Submitter {
    pub(crate) async fn check_build(&self, spec: &JobSpec, is_allowed: bool) -> Result<(), Error> {
        let Some(path) = spec.dockerfile() else { return Ok(()) };
        super::require_source(spec, true, &format!("./{path} is read from the job's repository"))?;
        let Some(source) = &spec.source else { return Ok(()) };
        if !is_allowed {
            let why = format!(
                "building ./{path} would run the repository's commands as root and with the engine's network, outside \
                 the job's confinement"
            );
            let step = Wording::command(
                "an admin can allow that",
                "repo set",
                format!("{} --allow-build", source.repository),
            );
            return Err(Error::refused(why).hint(step).in_field("image"));
        }
        let absent = || {
            let step = "name it from the top of the repository, and commit it";
            Error::invalid(format!("commit {} has no file {path}", source.base().short()))
                .hint(Wording::new(step, format!("{step} or give --dirty")))
                .in_field("image")
        };
        self.repositories.base_file(source, path, MAX_DOCKERFILE).await?.ok_or_else(absent)??;
        Ok(())
    }
}
