//! An attempt's secrets. They stay on the node's disk, encrypted, until its result has been searched for them.

use super::prepare::retry_while_unavailable;
use super::run::Attempt;
use crate::base::mask::Patterns;
use anyhow::{Context, Result, ensure};
use muster_common::base::files;
use muster_common::base::sensitive;
use muster_common::job::grant::{NodeSecret, Secret};
use std::path::PathBuf;

pub(super) const FILE: &str = "secrets";

impl Attempt {
    fn secrets_file(&self) -> PathBuf {
        self.folder.join(FILE)
    }

    fn purpose(&self) -> String {
        format!("secrets of attempt {}", self.record.attempt)
    }

    pub(super) async fn fetch_secrets(&self) -> Result<()> {
        let (record, granted) = (&self.record, &self.record.grant.secrets);
        if granted.is_empty() {
            return Ok(());
        }
        // An unconfined agent has its user's own login.
        let granted: Vec<_> =
            granted.iter().filter(|secret| record.posture.is_confined() || !secret.agent_only).collect();
        let mut secrets = Vec::new();
        if granted.iter().any(|secret| !secret.on_node) {
            let fetch = || async {
                Ok(self.node.hub().fetch_secrets(muster_proto::v1::Attempt::from(&record.attempt)).await?)
            };
            for sent in retry_while_unavailable(fetch).await?.into_inner().secrets {
                secrets.push(Secret::new(sent.name.try_into()?, sent.value, &sent.hosts)?);
            }
        }
        for name in granted.iter().filter(|secret| secret.on_node).map(|secret| &secret.name) {
            let kept =
                self.node.secrets.get(&NodeSecret { owner: record.submitter.clone(), name: name.clone() })?;
            secrets.push(kept.with_context(|| format!("the node no longer keeps the secret {name}"))?);
        }
        for Secret { name, hosts, .. } in &secrets {
            ensure!(
                hosts.is_empty() || record.posture.is_confined(),
                "the secret {name} is bound to a host, so an unconfined job cannot have it"
            );
        }
        let (file, sealed) = (
            self.secrets_file(),
            self.node.secrets.key.seal(&self.purpose(), &serde_json::to_vec(&secrets)?)?,
        );
        crate::blocking(move || files::write_durably(&file, &sealed)).await
    }

    /// All of them, those for setup steps too. Only after [`Self::fetch_secrets`], by this daemon or an earlier one.
    pub(super) fn secrets(&self) -> Result<&[Secret]> {
        if let Some(secrets) = self.secrets.get() {
            return Ok(secrets);
        }
        let mut secrets = Vec::new();
        if !self.record.grant.secrets.is_empty() {
            let plain = self.node.secrets.key.unseal(&self.purpose(), &std::fs::read(self.secrets_file())?);
            secrets = serde_json::from_slice(&plain.context("the job's secrets cannot be decrypted")?)?;
        }
        // These are masked and searched for as secrets are. They reach the job as the variables that they are.
        for (name, value) in
            self.record.spec.env.iter().filter(|(name, value)| sensitive::is_credential_variable(name, value))
        {
            let value = sensitive::password_in_url(value).unwrap_or(value).to_owned();
            secrets.push(Secret {
                name: name.parse().or_else(|_| "VARIABLE".parse())?,
                value,
                hosts: Vec::new(),
            });
        }
        Ok(self.secrets.get_or_init(|| secrets))
    }

    /// For Muster's own words, which may quote a name that the job chose.
    pub(super) fn masked(&self, text: &str) -> String {
        Patterns::for_log(self.secrets().unwrap_or_default()).mask_text(text)
    }

    pub(super) fn forget_secrets(&self) {
        let _ = std::fs::remove_file(self.secrets_file());
    }
}
