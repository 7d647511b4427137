//! The node's signed statement of how an attempt ran.

use super::outcome::Outcome;
use super::record::Prepared;
use crate::attempt::folder::AttemptFolder;
use muster_common::base::keys::PrivateKey;

use anyhow::Result;
use muster_common::base::keys;
use muster_common::network::Verdict;

use muster_common::job::progress::Run;
use muster_common::job::receipt::{Egress, Receipt, Statement, StepRun, signed_bytes};
use muster_common::job::report::{Ending, Report};
use muster_proto::v1 as proto;

impl AttemptFolder {
    /// A receipt that cannot be made costs the job its receipt, and not its result.
    pub(super) async fn signed_report(&self, key: &PrivateKey, outcome: &Outcome) -> proto::Report {
        let attempt = self.record.attempt.clone();
        let mut report =
            proto::Report::from(Report { attempt, exit: outcome.exit.clone(), work: outcome.work.clone() });
        report.standing =
            outcome.resume_point.as_ref().map(|standing| serde_json::json!(standing).to_string());
        if self.spool.has_started(0) {
            let signed = async {
                let statement = serde_json::to_vec(&Statement::about(self.receipt(key, outcome).await?))?;
                anyhow::Ok((key.sign(&signed_bytes(&statement))?, statement))
            };
            match signed.await {
                Ok(signed) => (report.signature, report.statement) = signed,
                Err(error) => {
                    tracing::warn!("cannot make the receipt: {error:#}")
                }
            }
        }
        report
    }

    async fn receipt(
        &self,
        key: &PrivateKey,
        Outcome { exit, ended_at, work, .. }: &Outcome,
    ) -> Result<Receipt> {
        let (record, source) = (&self.record, self.record.spec.source.as_ref());
        let Prepared { setting, enforcement, .. } = self.prepared()?;
        let progress = self.progress();
        let delivered = self.messages().into_iter().take(progress.delivered as usize);
        Ok(Receipt {
            messages: delivered.map(|message| message.quote(|text| self.masked(text))).collect(),
            review: progress.review,
            job: record.attempt.job.clone(),
            attempt: record.attempt.number,
            branch_of: record.branch_of.clone(),
            submitter: record.submitter.clone(),
            node: self.node_name.clone(),
            node_key_sha256: keys::sha256_hex(key.public_key()),
            spec_sha256: record.spec.sha256(),
            repository: source.map(|source| source.repository.clone()),
            base_commit: record.base().cloned(),
            result_commit: work.commit.clone(),
            side_branches: work.side_branches.clone(),
            secret_found: work.secret_found.clone(),
            ending: exit.ending,
            exit_code: (exit.ending == Ending::Exited).then_some(exit.code),
            posture: record.posture,
            evidence: setting.evidence,
            image_digest: setting.image_digest,
            image_build: setting.image_build,
            policy_digest: setting.policy_digest,
            started_at: setting.started_at,
            enforcement,
            steps: self.step_runs(),
            earlier_attempts: record.resumption.iter().flat_map(|from| from.earlier.clone()).collect(),
            shells: self.sessions.shells()?,
            egress: record.posture.is_confined().then(|| self.egress()).transpose()?,
            secrets: record.grant.secrets.iter().map(|secret| secret.name.clone()).collect(),
            services: self.service_runs(),
            skipped_setup: (0..self.spool.started_runs()).any(|run| self.setup_skipped_mark(run).exists()),
            artifacts: self.artifacts().into_iter().map(|(artifact, _)| artifact).collect(),
            companions: source.iter().flat_map(|source| source.companions.clone()).collect(),
            log: self.digest().await?,
            finished_at: *ended_at,
        })
    }

    pub(super) fn step_runs(&self) -> Vec<StepRun> {
        let step_run = |run: Run| {
            let step = self.record.spec.steps.get(run.step)?;
            let (agent, command) = (step.agent.as_ref().map(|task| task.name.clone()), step.command.clone());
            let Run { place: ran_in, checked_commit, exit_code, .. } = run;
            Some(StepRun {
                step: run.step,
                kind: step.kind,
                command,
                agent,
                ran_in,
                checked_commit,
                exit_code,
            })
        };
        self.progress().runs.into_iter().filter_map(step_run).collect()
    }

    fn egress(&self) -> Result<Egress> {
        let (grant, contacts) = (&self.record.grant, self.state_files.contacts()?);
        let those = |verdict| contacts.iter().filter(|contact| contact.verdict == verdict).cloned().collect();
        Ok(Egress {
            rules: [grant.rules.clone(), self.state_files.added_rules()].concat(),
            setup_rules: grant.setup_rules.clone(),
            download_rules: self
                .record
                .download_rules(&self.reached()?)
                .iter()
                .filter(|_| self.record.sets_up_results)
                .filter_map(|rule| rule.read_only())
                .collect(),
            agent_rules: grant
                .agents
                .iter()
                .flat_map(|agent| agent.rules.clone())
                .chain(grant.server_rules())
                .collect(),
            reached: those(Verdict::Allowed),
            denied: those(Verdict::Denied),
        })
    }
}
