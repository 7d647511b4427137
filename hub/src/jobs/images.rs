//! Whether a job may have its image built from a Dockerfile.

use crate::api::grpc::Services;
use muster_common::base::wire::Invalid;
use muster_common::job::spec::JobSpec;
use tonic::Status;

const MAX_DOCKERFILE: usize = 1024 * 1024;

impl Services {
    pub(crate) async fn check_build(&self, spec: &JobSpec, is_allowed: bool) -> Result<(), Status> {
        let Some(path) = spec.dockerfile() else { return Ok(()) };
        let Some(source) = &spec.source else {
            return Err(
                Invalid(format!("./{path} is read from the job's repository; leave out --no-repo")).into()
            );
        };
        if !is_allowed {
            return Err(Status::failed_precondition(format!(
                "building ./{path} would run the repository's commands as root and with the engine's network, outside \
                 the job's confinement; an admin can allow that: muster repo set {} --allow-build",
                source.repository
            )));
        }
        let absent = || {
            Invalid(format!(
                "commit {} has no file {path}; name it from the top of the repository, and commit it or give --dirty",
                source.base().short()
            ))
        };
        self.repositories.base_file(source, path, MAX_DOCKERFILE).await?.ok_or_else(absent)??;
        Ok(())
    }
}
