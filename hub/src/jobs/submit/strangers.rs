//! A job on a commit from somebody who cannot write to the repository. That code runs, so the job holds nothing of value.

use super::Submitter;
use crate::repos::Defaults;
use muster_common::fleet::posture::Isolation;
use muster_common::job::spec::{JobSpec, Snapshot};
use muster_common::{Error, refuse_unless};

/// The agent's own key stays, which only the proxy holds.
pub(super) fn withhold(spec: &mut JobSpec, defaults: &mut Defaults) -> Result<(), Error> {
    refuse_unless!(
        matches!(spec.isolation, Isolation::Sandbox | Isolation::Container)
            && spec.steps.iter().all(|step| !step.on_host),
        "the job works on a stranger's commit, so every step of it must be confined"
    );
    (spec.secrets, spec.env, spec.caches) = Default::default();
    spec.source.iter_mut().for_each(|source| source.companions.clear());
    (defaults.secrets, defaults.setup_secrets) = Default::default();
    Ok(())
}

impl Submitter {
    /// The job inherits the commit, so its setup and its `.muster.toml` remain those of its source.
    pub(super) async fn strangers_start(&self, spec: &JobSpec) -> Result<Option<Snapshot>, Error> {
        let (Some(source), Some(commit), None) = (&spec.source, &spec.strangers_commit, &spec.after) else {
            return Ok(None);
        };
        let is_known =
            !self.repositories.find_commits(&source.repository, vec![commit.clone()]).await?.is_empty();
        refuse_unless!(is_known, "the hub lacks commit {commit}");
        let objects = self.repositories.job_objects(source, &[]).await?;
        self.repositories.keep(source, objects, commit.clone()).await.map(Some)
    }
}
