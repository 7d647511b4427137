//! What a job has tried to reach, and letting it reach more while it runs.

use crate::access::Action;
use crate::api::grpc::{Caller, Services};
use crate::fleet::JobRecord;
use muster_common::base::wire;
use muster_common::job::JobState;
use muster_common::network::Rule;
use muster_common::require;
use muster_proto::v1::{AllowEgressRequest, Egress};
use std::collections::BTreeSet;
use std::time::Duration;
use tonic::Status;

const MAX_ADDED_RULES: usize = 256;
/// How long to wait for the node to say that new rules are in effect.
const TIMEOUT: Duration = Duration::from_secs(10);

impl Services {
    pub(crate) async fn egress(&self, record: &JobRecord) -> Result<Egress, Status> {
        if record.job.posture.is_some_and(|posture| !posture.is_confined()) {
            let id = &record.job.id;
            return Err(Status::failed_precondition(format!(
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

    pub(crate) async fn allow(&self, caller: &Caller, request: AllowEgressRequest) -> Result<Egress, Status> {
        let record = self.job_for(caller, Action::AllowEgress, &request.id).await?;
        self.egress(&record).await?;
        let rules = self
            .store
            .egress_policy()
            .await?
            .pick_all(&wire::parse_all(&request.allow)?, caller.is_admin())?;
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
            return Err(Status::failed_precondition(format!(
                "job {id} has ended; run it again with --allow"
            )));
        }
        let deadline = tokio::time::Instant::now() + TIMEOUT;
        loop {
            let record = self.stored_job(&id).await?;
            let egress = self.egress(&record).await?;
            let is_settled = egress.in_effect || record.job.state != JobState::Running;
            if is_settled || tokio::time::timeout_at(deadline, watcher.changed()).await.is_err() {
                return Ok(egress);
            }
        }
    }
}
