//! The secrets that the hub keeps. A value is decrypted only for the node that runs a job which was granted it.

use crate::access::people::Principal;
use crate::access::policy::SecretRow;
use crate::automation::schedules::rows::Plan;
use crate::fleet::JobRecord;
use crate::fleet::scheduler::SecretNeeds;
use crate::storage::store::{Store, StoreError, StoreResult};
use base64::prelude::*;
use jiff::Timestamp;
use muster_common::base::ids::{Name, SecretName};
use muster_common::base::sealing::SealingKey;
use muster_common::base::wire;
use muster_common::fleet::posture::AllowHost;
use muster_common::fleet::role::Role;
use muster_common::job::grant::Secret;
use muster_common::job::spec::JobSpec;
use muster_common::network::Rule;
use muster_proto::v1::SecretValue;
use std::collections::BTreeSet;
use std::sync::Arc;
use tonic::Status;

pub(crate) struct Secrets {
    store: Store,
    master_key: Arc<SealingKey>,
}

/// Authenticated with the value, so that editing the database cannot send a secret to another host.
fn purpose(name: &SecretName, hosts: &[Rule]) -> String {
    format!("secret {name} for {}", wire::strings(hosts).join(" "))
}

impl Secrets {
    pub(crate) fn new(store: Store, master_key: Arc<SealingKey>) -> Self {
        Self { store, master_key }
    }

    pub(crate) async fn set(
        &self,
        Secret { name, value, hosts }: Secret,
        users: Vec<Name>,
    ) -> StoreResult<SecretRow> {
        let sealed_value =
            self.master_key.seal(&purpose(&name, &hosts), value.as_bytes()).map_err(StoreError::failed)?;
        let row =
            SecretRow { name, sealed_value, hosts, users, updated_at: Timestamp::now().as_millisecond() };
        self.store.set_secret(&row).await.map(|()| row)
    }

    /// The admins, and those whom they named.
    pub(crate) async fn users_of(&self, secret: &SecretRow) -> StoreResult<BTreeSet<Name>> {
        let people = self.store.people().await?.into_iter().filter(|person| !person.revoked);
        Ok(people
            .filter(|person| person.role == Role::Admin || secret.users.contains(&person.name))
            .map(|person| person.name)
            .collect())
    }

    /// The same, without a caller who is an admin by name and acts in a lesser role, as an API token may.
    pub(crate) async fn users_for(
        &self,
        secret: &SecretRow,
        caller: &Principal,
    ) -> StoreResult<BTreeSet<Name>> {
        let mut users = self.users_of(secret).await?;
        if !caller.is_admin() && !secret.users.contains(&caller.name) {
            users.remove(&caller.name);
        }
        Ok(users)
    }

    /// Checks everything again, since the job may have waited long after it was granted them.
    pub(crate) async fn release(
        &self,
        record: &JobRecord,
        allow_host: &AllowHost,
    ) -> Result<Vec<SecretValue>, Status> {
        let mut values = Vec::new();
        let is_confined = record.job.posture.is_some_and(|posture| posture.is_confined());
        let due = record
            .grant
            .secrets
            .iter()
            .filter(|secret| !secret.on_node && (is_confined || !secret.agent_only));
        for name in due.map(|secret| &secret.name) {
            let refused = |why: String| Status::failed_precondition(format!("the secret {name} {why}"));
            let row = self.store.secret(name).await?.ok_or_else(|| refused("has been removed".to_owned()))?;
            let users = self.users_of(&row).await?;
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
            let value = self
                .master_key
                .unseal(&purpose(name, &row.hosts), &row.sealed_value)
                .and_then(|bytes| String::from_utf8(bytes).ok());
            let value = value.ok_or_else(|| refused("cannot be decrypted; set it again".to_owned()))?;
            values.push(SecretValue { name: name.to_string(), value, hosts: wire::strings(row.hosts) });
        }
        Ok(values)
    }
}

const VARIABLES: &str = "variables of a job";

/// The values that jobs are given with `--env`, which the hub stores only encrypted.
impl Secrets {
    pub(crate) fn seal_variables(&self, spec: &JobSpec) -> StoreResult<Option<String>> {
        if spec.env.is_empty() {
            return Ok(None);
        }
        let sealed = self.master_key.seal(VARIABLES, &serde_json::to_vec(&spec.env)?);
        Ok(Some(BASE64_STANDARD.encode(sealed.map_err(StoreError::failed)?)))
    }

    pub(crate) fn with_variables(&self, spec: &JobSpec, sealed: Option<&String>) -> StoreResult<JobSpec> {
        let Some(sealed) = sealed else { return Ok(spec.clone()) };
        let plain =
            BASE64_STANDARD.decode(sealed).ok().and_then(|sealed| self.master_key.unseal(VARIABLES, &sealed));
        let plain = plain.ok_or_else(|| StoreError::failed("a job's variables cannot be decrypted"))?;
        Ok(JobSpec { env: serde_json::from_slice(&plain)?, ..spec.clone() })
    }

    /// Moves the values out of a schedule's jobs.
    pub(crate) fn seal_plan(&self, plan: &mut Plan) -> StoreResult<()> {
        plan.sealed_env =
            plan.specs.iter().map(|spec| self.seal_variables(spec)).collect::<Result<_, _>>()?;
        plan.specs.iter_mut().flat_map(|spec| spec.env.values_mut()).for_each(String::clear);
        Ok(())
    }

    /// Finishes the migration of a database in which the values were plain text.
    pub(crate) async fn seal_old_variables(&self) -> StoreResult<()> {
        let mut has_changed = false;
        while let records = self.store.unsealed_jobs().await?
            && !records.is_empty()
        {
            let mut sealed = Vec::new();
            for mut record in records {
                record.sealed_env = self.seal_variables(&record.job.spec)?;
                record.job.spec.env.values_mut().for_each(String::clear);
                sealed.push(record);
            }
            self.store.save_sealed_jobs(&sealed).await?;
            has_changed = true;
        }
        for mut row in self.store.schedules().await?.into_iter().filter(|row| row.plan.sealed_env.is_empty())
        {
            self.seal_plan(&mut row.plan)?;
            self.store.save_plan(&row).await?;
            has_changed = true;
        }
        if has_changed { self.store.purge(u64::MAX).await } else { Ok(()) }
    }
}
