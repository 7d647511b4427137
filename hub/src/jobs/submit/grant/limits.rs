//! The limits of an agent job: its defaults, and the refusal of one that could not be enforced.

use crate::fleet::DefaultLimits;
use muster_common::config::settings::Settings;
use muster_common::fleet::posture::Isolation;
use muster_common::job::grant::GrantedAgent;
use muster_common::job::spec::{AgentTask, JobSpec, MAX_TIMEOUT_MS};
use muster_common::{Error, wording};

/// This sees only the limits that the job asks for. A default holds as far as it can.
pub(super) fn check(
    settings: &Settings,
    has_team_budget: bool,
    spec: &JobSpec,
    task: &AgentTask,
    granted: &GrantedAgent,
    is_confined: bool,
) -> Result<(), Error> {
    let on_cost = match spec.max_cost {
        Some(_) => Some(wording!([max_cost], "{max_cost}")),
        None if has_team_budget => Some("the team's daily budget".into()),
        None => settings.daily_budget.map(|_| "the hub's daily_budget".into()),
    };
    let on_tokens = spec.max_tokens.map(|_| wording!([max_tokens], "{max_tokens}"));
    let Some(limit) = on_cost.clone().or(on_tokens) else { return Ok(()) };
    let refuse =
        |why: String| Err(Error::refused(limit.map(|limit| format!("{limit} cannot be enforced: {why}"))));
    let name = &task.name;
    if !granted.is_counted_live(is_confined, task.endpoint.as_deref()) {
        let mend = match granted.is_counted_at_proxy(true, Some("http://")) {
            true => "run it in a sandbox with a key, so that the proxy counts them",
            false => "use another agent",
        };
        return refuse(format!("{name} does not report its tokens as it goes; {mend}"));
    }
    match (on_cost, &task.model) {
        (Some(_), Some(model)) if settings.prices.price(model).is_none() => refuse(format!(
            "the model {model} has no price; set input and output, in dollars for a \
             million tokens, under [prices.\"{model}\"] in the hub's muster.toml"
        )),
        _ => Ok(()),
    }
}

impl DefaultLimits {
    /// Gives an agent job the limits that it lacks.
    pub(crate) fn apply(settings: &Settings, spec: &mut JobSpec, agents: &[GrantedAgent]) -> Self {
        let timeout = !agents.is_empty() && spec.timeout_ms.is_none();
        if timeout {
            spec.timeout_ms =
                settings.agent_timeout.map(|timeout| timeout.as_millis().min(MAX_TIMEOUT_MS.into()) as u64);
        }
        let tasks = || spec.agents().map(|(_, task)| task);
        let is_confined = spec.isolation != Isolation::Host;
        let is_counted = tasks()
            .zip(agents)
            .any(|(task, agent)| agent.is_counted_live(is_confined, task.endpoint.as_deref()));
        let has_no_price = tasks()
            .all(|task| task.model.as_ref().is_some_and(|model| settings.prices.price(model).is_none()));
        let spending = is_counted && spec.max_cost.is_none() && spec.max_tokens.is_none();
        match (spending, has_no_price) {
            (true, true) => spec.max_tokens = settings.agent_max_tokens,
            (true, false) => spec.max_cost = settings.agent_max_cost,
            (false, _) => {}
        }
        Self { spending, timeout }
    }

    pub(crate) fn remove_from(self, spec: &mut JobSpec) {
        if self.spending {
            (spec.max_cost, spec.max_tokens) = (None, None);
        }
        spec.timeout_ms = spec.timeout_ms.filter(|_| !self.timeout);
    }
}
