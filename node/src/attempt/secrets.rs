//! An attempt's secrets. They stay on the node's disk, encrypted, until its result has been searched for them.

use crate::attempt::folder::AttemptFolder;
use crate::base::mask::Patterns;
use anyhow::{Context, Result};
use muster_common::base::sensitive;
use muster_common::job::grant::Secret;
use std::path::PathBuf;

pub(super) const FILE: &str = "secrets";

impl AttemptFolder {
    pub(super) fn secrets_file(&self) -> PathBuf {
        self.path.join(FILE)
    }

    pub(super) fn purpose(&self) -> String {
        format!("secrets of attempt {}", self.record.attempt)
    }

    /// All of them, those for setup steps too. Only after [`Self::fetch_secrets`], by this daemon or an earlier one.
    pub(super) fn secrets(&self) -> Result<&[Secret]> {
        if let Some(secrets) = self.secrets.get() {
            return Ok(secrets);
        }
        let mut secrets = Vec::new();
        if !self.record.grant.secrets.is_empty() {
            let plain = self.node_secrets.key.unseal(&self.purpose(), &std::fs::read(self.secrets_file())?);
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
