//! Gives a job the defaults in its repository's `.muster.toml`.

use crate::access::people::Principal;
use crate::jobs::Submitter;
use muster_common::config::job_file::{AppliedDefaults, DEFAULTS_FILE};
use muster_common::job::spec::{JobSpec, StepKind};
use muster_common::{Error, require, wording};

impl Submitter {
    /// The file is that of the source's base, which for a follow-up is the first job's: never one that a job wrote.
    pub(crate) async fn fill_defaults(
        &self,
        caller: &Principal,
        spec: &mut JobSpec,
    ) -> Result<AppliedDefaults, Error> {
        let mut filled = AppliedDefaults::default();
        if let Some(source) = spec.source.clone().filter(|_| !spec.no_defaults) {
            // First, because a mistake in the file quotes from it.
            let granted =
                self.repositories.usable_repository(caller, source.repository.as_str()).await?.defaults;
            let secrets = granted.map(|granted| [granted.secrets, granted.setup_secrets].concat());
            if let Some(defaults) = self.repositories.defaults_of(&source, &self.settings.agents).await? {
                let defaults = defaults.map_err(|fault| {
                    fault.hint_below(wording!(
                        [no_defaults],
                        "The file is read from commit {}. Commit a mended one, or give {no_defaults}.",
                        source.base().short()
                    ))
                })?;
                filled = defaults.fill(spec, &secrets.unwrap_or_default());
                // No node or client could read a spec that has grown beyond the bounds of the wire.
                JobSpec::try_from(muster_proto::v1::JobSpec::from(spec.clone()))
                    .map_err(|fault| explain_refusal(&filled, fault))?;
            }
        }
        require!(
            spec.fix.unwrap_or(0) == 0 || spec.has(StepKind::Check) || spec.has(StepKind::Review),
            [fix, checks],
            "{fix} hands a failed check to the agent, and the job has no check; give one with {checks}"
        );
        Ok(filled)
    }
}

/// The submitter may not know that the job asks for what it is refused.
pub(crate) fn explain_refusal(filled: &AppliedDefaults, refusal: Error) -> Error {
    if filled.keys.is_empty() {
        return refusal;
    }
    let keys = filled.keys.join(", ");
    refusal.hint_below(wording!(
        [no_defaults],
        "From {DEFAULTS_FILE} the job has: {keys}. {no_defaults} leaves that file out."
    ))
}
