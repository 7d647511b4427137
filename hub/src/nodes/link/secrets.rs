//! Gives a node the secrets of a job that it runs.

use super::NodeLinks;
use crate::fleet::JobRecord;
use crate::fleet::scheduler::SecretNeeds;
use muster_common::Error;
use muster_common::base::wire;
use muster_common::fleet::posture::AllowHost;
use muster_proto::v1::SecretValue;

impl NodeLinks {
    /// Checks everything again, since the job may have waited long after it was granted them.
    pub(super) async fn release_secrets(
        &self,
        record: &JobRecord,
        allow_host: &AllowHost,
    ) -> Result<Vec<SecretValue>, Error> {
        let mut values = Vec::new();
        let is_confined = record.job.posture.is_some_and(|posture| posture.is_confined());
        let due = record
            .grant
            .secrets
            .iter()
            .filter(|secret| !secret.on_node && (is_confined || !secret.agent_only));
        for name in due.map(|secret| &secret.name) {
            let refused = |why: String| Error::refused(format!("the secret {name} {why}"));
            let team = record.job.team.as_ref().filter(|_| record.team_needs.secrets.contains(name));
            let row = self
                .secrets
                .secret(team, name)
                .await?
                .ok_or_else(|| refused("has been removed".to_owned()))?;
            let users = self.secrets.users_of(&row).await?;
            if !users.contains(&record.job.submitter) {
                return Err(refused(format!("is no longer for {}", record.job.submitter)));
            }
            if let Some(stranger) =
                (SecretNeeds { trusted: Some(users), ..SecretNeeds::default() }).stranger_in(allow_host)
            {
                return Err(refused(format!("is not for {stranger}, who may run unconfined on this node")));
            }
            if !row.hosts.is_empty() && !is_confined {
                return Err(refused("is bound to a host, so an unconfined job cannot have it".to_owned()));
            }
            let value = self.secrets.value_of(&row);
            let value = value.ok_or_else(|| refused("cannot be decrypted; set it again".to_owned()))?;
            values.push(SecretValue { name: name.to_string(), value, hosts: wire::strings(row.hosts) });
        }
        Ok(values)
    }
}
