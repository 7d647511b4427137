//! Gives a job the defaults in its repository's `.muster.toml`.

use crate::access::people::Principal;
use crate::api::grpc::Services;
use muster_common::base::wire::Invalid;
use muster_common::config::job_file::{AppliedDefaults, DEFAULTS_FILE};
use muster_common::job::spec::{JobSpec, StepKind};
use muster_common::require;
use tonic::Status;

impl Services {
    /// The file is that of the source's base, which for a follow-up is the first job's: never one that a job wrote.
    pub(crate) async fn fill_defaults(
        &self,
        caller: &Principal,
        spec: &mut JobSpec,
    ) -> Result<AppliedDefaults, Status> {
        let mut filled = AppliedDefaults::default();
        if let Some(source) = spec.source.clone().filter(|_| !spec.no_defaults) {
            // First, because a mistake in the file quotes from it.
            let granted = self.usable_repository(caller, source.repository.as_str()).await?.defaults;
            let secrets = granted.map(|granted| [granted.secrets, granted.setup_secrets].concat());
            if let Some(defaults) = self.repositories.defaults_of(&source, &self.settings.agents).await? {
                let defaults = defaults.map_err(|fault| {
                    Invalid(format!(
                        "{fault}\nThe file is read from commit {}. Commit a mended one, or give --no-defaults.",
                        source.base().short()
                    ))
                })?;
                filled = defaults.fill(spec, &secrets.unwrap_or_default());
                // No node or client could read a spec that has grown beyond the bounds of the wire.
                JobSpec::try_from(muster_proto::v1::JobSpec::from(spec.clone()))
                    .map_err(|fault| explain_refusal(&filled, fault.into()))?;
            }
        }
        require!(
            spec.fix.unwrap_or(0) == 0 || spec.has(StepKind::Check),
            "--fix hands a failed check to the agent, and the job has no check; give one with --check"
        );
        Ok(filled)
    }
}

/// The submitter may not know that the job asks for what it is refused.
pub(crate) fn explain_refusal(filled: &AppliedDefaults, refusal: Status) -> Status {
    if filled.keys.is_empty() {
        return refusal;
    }
    let (why, keys) = (refusal.message(), filled.keys.join(", "));
    let message =
        format!("{why}\nFrom {DEFAULTS_FILE} the job has: {keys}. --no-defaults leaves that file out.");
    Status::new(refusal.code(), message)
}
