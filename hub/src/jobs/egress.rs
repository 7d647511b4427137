//! What a job has tried to reach, and letting it reach more while it runs.

use super::Jobs;
use crate::access::audit::valid_list;
use crate::access::{Action, Actor};
use crate::fleet::JobRecord;
use muster_common::base::wire;
use muster_common::job::JobState;
use muster_common::network::{Rule, Selector};
use muster_common::{Error, require, wording};
use muster_proto::v1::{AllowEgressRequest, Egress};
use std::collections::BTreeSet;
use std::time::Duration;

const MAX_ADDED_RULES: usize = 256;
/// How long to wait for the node to say that new rules are in effect.
const TIMEOUT: Duration = Duration::from_secs(10);

impl Jobs {
    pub(crate) async fn egress(&self, caller: &Actor, id: &str) -> Result<Egress, Error> {
        self.egress_of(&self.store.job_for(caller, Action::ReadJob, id).await?).await
    }

    pub(crate) async fn allow_egress(
        &self,
        caller: &Actor,
        request: AllowEgressRequest,
    ) -> Result<Egress, Error> {
        let target = (self.store.audit_target(caller, &request.id).await)
            .with("allow", valid_list::<Selector>(&request.allow))
            .with("decline", valid_list::<Selector>(&request.decline));
        caller.audited(Action::AllowEgress, target, self.allow(caller, request)).await
    }

    async fn egress_of(&self, record: &JobRecord) -> Result<Egress, Error> {
        if record.job.posture.is_some_and(|posture| !posture.is_confined()) {
            let id = &record.job.id;
            return Err(Error::refused(format!(
                "job {id} is unconfined, so Muster neither limits nor sees its traffic"
            )));
        }
        let (applied, contacts, questions) = self.store.egress(&record.attempt()).await?;
        Ok(Egress {
            rules: wire::strings(record.grant.rules.iter().chain(&record.added_rules)),
            setup_rules: wire::strings(&record.grant.setup_rules),
            agent_rules: wire::strings(
                record.grant.agents.iter().flat_map(|agent| &agent.rules).collect::<BTreeSet<_>>(),
            ),
            in_effect: applied as usize >= record.added_rules.len(),
            questions: questions.into_iter().map(Into::into).collect(),
            contacts: contacts.into_iter().map(Into::into).collect(),
        })
    }

    async fn allow(&self, caller: &Actor, request: AllowEgressRequest) -> Result<Egress, Error> {
        let record = self.store.job_for(caller, Action::AllowEgress, &request.id).await?;
        self.egress_of(&record).await?;
        let rules =
            self.policy.current().await?.pick_all(&wire::parse_all(&request.allow)?, caller.is_admin())?;
        require!(
            record.added_rules.len() + rules.len() <= MAX_ADDED_RULES,
            "at most {MAX_ADDED_RULES} rules can be added to a job"
        );
        let declined: Vec<Rule> = wire::parse_all(&request.decline)?;
        require!(
            record.declined_rules.len() + declined.len() <= MAX_ADDED_RULES,
            "at most {MAX_ADDED_RULES} rules can be declined for a job"
        );
        let (id, changed) = (record.job.id.clone(), record.job.id);
        let mut watcher = self.fleet.watchers.watch(&id);
        if !self.fleet.apply(move |fleet, _| fleet.add_rules(&changed, rules, declined)).await? {
            return Err(Error::refused(format!("job {id} has ended"))
                .hint(wording!([allow], "run it again with {allow}")));
        }
        let deadline = tokio::time::Instant::now() + TIMEOUT;
        loop {
            let record = self.store.get(&id).await?;
            let egress = self.egress_of(&record).await?;
            let is_final = egress.in_effect || record.job.state != JobState::Running;
            if is_final || tokio::time::timeout_at(deadline, watcher.changed()).await.is_err() {
                return Ok(egress);
            }
        }
    }
}
