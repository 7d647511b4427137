//! Countersigns a node's receipt, if it agrees with all that the hub knows for itself.

use crate::access::PeerKey;
use crate::access::authority::Authority;
use crate::fleet::JobRecord;
use anyhow::{Result, bail, ensure};
use muster_common::base::keys;
use muster_common::fleet::posture::Posture;
use muster_common::job::receipt::{Envelope, Receipt, Statement, StepRun, signed_bytes};
use muster_common::job::report::{Ending, Report};
use muster_common::job::spec::JobSpec;
use muster_common::job::step::Place;

/// Two of them, and the node's certificate.
const ROOM_FOR_SIGNATURES: usize = 1536;

pub(crate) struct ReceiptCheck<'a> {
    pub record: &'a JobRecord,
    pub report: &'a Report,
    /// Of the connection that the report came on, so its certificate is valid now.
    pub key: &'a PeerKey,
    pub log_length: u64,
}

impl ReceiptCheck<'_> {
    /// Returns the envelope as JSON.
    pub(crate) fn countersign(
        &self,
        authority: &Authority,
        statement: &[u8],
        signature: &[u8],
    ) -> Result<String> {
        let message = signed_bytes(statement);
        ensure!(
            keys::verify(&self.key.public_key, &message, signature),
            "the node's signature does not match"
        );
        if let Some(what) = self.disagreement(&Statement::parse(statement)?.predicate) {
            bail!("it disagrees with the hub's own record of the job's {what}");
        }
        let mut envelope = Envelope::new(statement);
        envelope.add_signature(
            &self.key.public_key,
            signature,
            Some(keys::certificate_pem(&self.key.certificate)),
        );
        let (key, countersignature) = authority.sign(&message)?;
        envelope.add_signature(key, &countersignature, None);
        // Thousands wait for one write, so none should have twice the room that it needs.
        let mut json = Vec::with_capacity(statement.len() * 4 / 3 + ROOM_FOR_SIGNATURES);
        serde_json::to_writer_pretty(&mut json, &envelope)?;
        Ok(String::from_utf8(json)?)
    }

    fn disagreement(&self, receipt: &Receipt) -> Option<&'static str> {
        let (job, Report { exit, work, .. }, evidence) = (&self.record.job, self.report, &receipt.evidence);
        let (source, place) = (job.spec.source.as_ref(), Place::of(receipt.posture));
        let granted = self.record.grant.secrets.iter().map(|secret| &secret.name);
        let steps_agree = steps_agree(&job.spec, receipt.posture, &receipt.steps);
        let checks = [
            (
                "id",
                (&receipt.job, receipt.attempt, &receipt.submitter) == (&job.id, job.attempt, &job.submitter),
            ),
            (
                "node",
                Some(&receipt.node) == job.node.as_ref()
                    && evidence.node == receipt.node
                    && receipt.node_key_sha256 == self.key.sha256,
            ),
            ("spec", receipt.spec_sha256 == job.spec_sha256 && steps_agree),
            ("repository", receipt.repository.as_ref() == source.map(|source| &source.repository)),
            ("base", receipt.base_commit.as_ref() == job.base() && receipt.branch_of == job.branch_of),
            (
                "result",
                (&receipt.result_commit, &receipt.side_branches, &receipt.secret_found)
                    == (&work.commit, &work.side_branches, &work.secret_found),
            ),
            (
                "ending",
                receipt.ending == exit.ending
                    && receipt.exit_code == (exit.ending == Ending::Exited).then_some(exit.code),
            ),
            (
                "posture",
                Some(receipt.posture) == job.posture
                    && (place == Place::Unconfined || evidence.posture == receipt.posture),
            ),
            ("earlier attempts", receipt.earlier_attempts == self.record.checkpoints.earlier),
            ("secrets", receipt.secrets.iter().eq(granted)),
            (
                "messages",
                receipt.messages.len() <= job.messages.len()
                    && receipt.messages.iter().zip(&job.messages).all(|(quoted, sent)| {
                        quoted.by == sent.by && quoted.sha256 == keys::sha256_hex(sent.text.as_bytes())
                    }),
            ),
            ("log", receipt.log.bytes == self.log_length),
        ];
        checks.into_iter().find(|(_, agrees)| !agrees).map(|(what, _)| what)
    }
}

/// Whether each run is of a step of the spec, and in the place where that step runs.
pub(crate) fn steps_agree(spec: &JobSpec, posture: Posture, runs: &[StepRun]) -> bool {
    runs.iter().all(|ran| {
        spec.steps.get(ran.step).is_some_and(|step| {
            (ran.kind, &ran.command, ran.ran_in)
                == (step.kind, &step.command, Place::of(step.posture(posture)))
                && ran.agent.as_ref() == step.agent.as_ref().map(|task| &task.name)
        })
    })
}
