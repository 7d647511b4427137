//! A job in the JSON of the command line. Its field names are a contract.

use super::{Check, Job};
use crate::agent::usage::Money;
use crate::job::checkpoint::Checkpoint;
use crate::job::progress::Run;
use crate::job::publish::Publication;
use crate::job::spec::Step;
use crate::json::usage_json;
use serde_json::{Value, json};

impl Job {
    pub fn to_json(&self) -> Value {
        let (spec, source) = (&self.spec, self.spec.source.as_ref());
        let side_branches: Value = self
            .side_branches()
            .map(|(branch, commit)| json!({"branch": branch, "commit": commit}))
            .collect();
        let seconds = |milliseconds: Option<u64>| milliseconds.map(|count| count as f64 / 1000.0);
        let limits = json!({
            "fix": spec.fix.unwrap_or(0),
            "max_cost_usd": spec.max_cost.map(Money::dollars),
            "max_tokens": spec.max_tokens,
            "stall_seconds": seconds(spec.stall_ms),
            "timeout_seconds": seconds(spec.timeout_ms),
        });
        let mut usage = usage_json(&self.usage);
        usage["cost_usd"] = json!(self.cost.map(Money::dollars));
        json!({
            "id": self.id,
            "state": self.state,
            "reason": self.reason,
            "warnings": self.warnings(),
            "exit_code": self.exit_code,
            "attempt": self.attempt,
            "node": self.node,
            "posture": self.posture,
            "repository": source.map(|source| &source.repository),
            "base_commit": self.base(),
            "result_commit": self.work.commit,
            "branch": source.map(|_| self.branch()),
            "side_branches": side_branches,
            "held": self.work.held,
            "checkpoint": self.checkpoint.as_ref().map(checkpoint_json),
            "publish": spec.publish.as_ref().map(|publish| publish.mode),
            "publication": self.publication.as_ref().map(Publication::to_json),
            "usage": usage,
            "submitter": self.submitter,
            "steps": spec.steps.iter().map(|step| self.step_json(step)).collect::<Value>(),
            "runs": self.progress.runs.iter().map(|run| self.run_json(run)).collect::<Value>(),
            "checks": self.checks().map(check_json).collect::<Value>(),
            "summary": self.progress.summary,
            "limits": limits,
            "isolation": spec.isolation,
            "image": spec.image,
            "priority": spec.priority,
            "allow": spec.allow,
            "secrets": spec.secrets,
            "spec_sha256": self.spec_sha256,
            "retry_of": self.retry_of,
            "after": spec.after,
            "group": spec.group,
            "paused_until": self.paused_until(),
            "submitted_at": self.submitted_at,
            "started_at": self.started_at,
            "finished_at": self.finished_at,
        })
    }

    fn step_json(&self, step: &Step) -> Value {
        let task = step.agent.as_ref();
        json!({
            "kind": step.kind,
            "command": task.is_none().then_some(&step.command),
            "agent": task.map(|task| &task.name),
            "prompt": task.map(|task| &task.prompt),
            "model": task.map(|task| &task.model),
            "endpoint": task.map(|task| &task.endpoint),
            "runs_in": self.place_of(step),
        })
    }

    fn run_json(&self, run: &Run) -> Value {
        json!({
            "step": run.step,
            "kind": self.spec.steps.get(run.step).map(|step| step.kind),
            "round": run.round,
            "runs_in": run.place,
            "checked_commit": run.checked_commit,
            "exit_code": run.exit_code,
            "usage": usage_json(&run.usage),
            "started_at": run.started_at,
            "finished_at": run.finished_at,
        })
    }
}

fn checkpoint_json(Checkpoint { attempt, taken_at, work }: &Checkpoint) -> Value {
    json!({"attempt": attempt, "taken_at": taken_at, "commit": work.commit, "held": work.held})
}

fn check_json(check: Check) -> Value {
    json!({
        "step": check.index,
        "name": check.step.name(),
        "passed": check.passed(),
        "exit_code": check.run.map(|run| run.exit_code),
        "commit": check.run.map(|run| &run.checked_commit),
        "runs_in": check.run.map(|run| run.place),
    })
}
