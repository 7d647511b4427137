//! What a simulated node signs and reports. It is made up, and has the size and form of a Docker node's.

use anyhow::{Context, Result};
use jiff::Timestamp;
use muster_common::base::ids::{AttemptId, JobId, Name};
use muster_common::base::keys::{PrivateKey, sha256_hex};
use muster_common::fleet::attestation::{EVIDENCE_FORMAT, Evidence, Outcome, Probe, Probes};
use muster_common::fleet::posture::{AllowHost, Posture};
use muster_common::job::log::{self, LogStream};
use muster_common::job::progress::{self, Heading, Progress};
use muster_common::job::receipt::{Egress, LogDigest, Receipt, Statement, StepRun, signed_bytes};
use muster_common::job::report::{Ending, Exit, Report, Work};
use muster_common::job::spec::JobSpec;
use muster_common::job::step::{Place, Step};
use muster_proto::v1 as proto;

const POSTURE: Posture = Posture::LinuxDockerLandlock;
const OUTPUT: &[u8] = b"a line of output\n";

fn probes() -> Probes {
    use Probe::*;
    let access = [Read, Write, Truncate, UnixSocket, HostFiles, Connect, Route, Privileges];
    let denied = access.into_iter().chain([ExceedCpu, ExceedMemory, ExceedProcesses]);
    denied.map(|probe| (probe, Outcome::Denied)).chain([(OwnFiles, Outcome::Allowed)]).collect()
}

pub(super) fn evidence(node: &Name, challenge: proto::Challenge) -> Evidence {
    Evidence {
        limited_by: None,
        format: EVIDENCE_FORMAT,
        node: node.clone(),
        nonce: challenge.nonce,
        posture: POSTURE,
        probes: probes(),
        failure: None,
        no_sandbox: None,
        allow_host: AllowHost::default(),
        version: muster_common::VERSION.to_owned(),
        os: "linux".to_owned(),
        arch: "x86_64".to_owned(),
        kernel: "simulated".to_owned(),
        landlock_abi: Some(9),
        engine: Some("a simulated engine".to_owned()),
        image: Some("example.com/simulated:latest".to_owned()),
        image_digest: Some(format!("sha256:{}", sha256_hex(b"image"))),
        policy_digest: Some(sha256_hex(b"policy")),
        programs: challenge.programs.into_iter().take(2).collect(),
        host_programs: Default::default(),
    }
}

/// A job's one step, which succeeds.
pub(super) struct Run {
    attempt: AttemptId,
    submitter: Name,
    branch_of: JobId,
    spec_sha256: String,
    step: Step,
    started_at: Timestamp,
}

impl Run {
    pub(super) fn new(attempt: AttemptId, assignment: proto::Assignment) -> Result<Self> {
        let mut spec: JobSpec = assignment.spec.context("the assignment has no spec")?.try_into()?;
        Ok(Self {
            attempt,
            submitter: assignment.submitter.try_into()?,
            branch_of: assignment.branch_of.try_into()?,
            spec_sha256: spec.sha256(),
            step: spec.steps.pop().context("the job has no step")?,
            started_at: Timestamp::now(),
        })
    }

    pub(super) fn command(&self) -> &[String] {
        &self.step.command
    }

    pub(super) fn log(&self) -> Vec<u8> {
        let heading = Heading { title: self.step.name(), place: Place::of(POSTURE), events: None };
        let heading = serde_json::json!(heading).to_string();
        [log::encode(LogStream::Step, heading.as_bytes()), log::encode(LogStream::Stdout, OUTPUT)].concat()
    }

    pub(super) fn progress(&self, has_ended: bool) -> proto::ReportProgressRequest {
        let run = progress::Run {
            tests: None,
            step: 0,
            round: 0,
            place: Place::of(POSTURE),
            checked_commit: None,
            started_at: self.started_at,
            finished_at: has_ended.then(Timestamp::now),
            exit_code: has_ended.then_some(0),
            usage: Default::default(),
        };
        proto::ReportProgressRequest {
            attempt: Some((&self.attempt).into()),
            progress: Some(Progress { runs: vec![run], ..Default::default() }.into()),
            sent_at: Some(Timestamp::now().as_millisecond()),
        }
    }

    pub(super) fn signed_report(&self, evidence: Evidence, key: &PrivateKey) -> Result<proto::Report> {
        let statement = serde_json::to_vec(&Statement::about(self.receipt(evidence, key)))?;
        let exit = Exit { ending: Ending::Exited, code: 0, reason: None };
        let report = Report { attempt: self.attempt.clone(), exit, work: Work::default() };
        Ok(proto::Report { signature: key.sign(&signed_bytes(&statement))?, statement, ..report.into() })
    }

    fn receipt(&self, evidence: Evidence, key: &PrivateKey) -> Receipt {
        let log = self.log();
        Receipt {
            messages: Vec::new(),
            review: None,
            artifacts: Vec::new(),
            companions: Vec::new(),
            skipped_setup: false,
            services: Vec::new(),
            job: self.attempt.job.clone(),
            attempt: self.attempt.number,
            submitter: self.submitter.clone(),
            node: evidence.node.clone(),
            node_key_sha256: sha256_hex(key.public_key()),
            spec_sha256: self.spec_sha256.clone(),
            repository: None,
            branch_of: self.branch_of.clone(),
            base_commit: None,
            result_commit: None,
            side_branches: Vec::new(),
            secret_found: None,
            ending: Ending::Exited,
            exit_code: Some(0),
            posture: POSTURE,
            image_digest: evidence.image_digest.clone(),
            image_build: None,
            policy_digest: evidence.policy_digest.clone(),
            started_at: self.started_at,
            evidence,
            enforcement: Some(probes()),
            steps: vec![StepRun {
                step: 0,
                kind: self.step.kind,
                command: self.step.command.clone(),
                agent: None,
                ran_in: Place::of(POSTURE),
                checked_commit: None,
                exit_code: Some(0),
            }],
            shells: Vec::new(),
            earlier_attempts: Vec::new(),
            egress: Some(Egress {
                download_rules: Vec::new(),
                rules: Vec::new(),
                setup_rules: Vec::new(),
                agent_rules: Vec::new(),
                reached: Vec::new(),
                denied: Vec::new(),
            }),
            secrets: Vec::new(),
            log: LogDigest {
                bytes: log.len() as u64,
                sha256: sha256_hex(&log),
                stdout_sha256: sha256_hex(OUTPUT),
                stderr_sha256: sha256_hex(b""),
            },
            finished_at: Timestamp::now(),
        }
    }
}
