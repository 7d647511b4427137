//! What Muster tells an agent about its situation.

use crate::base::text::{one_line, shorten};
use crate::base::wire;
use crate::fleet::posture::Isolation;
use crate::job::grant::Grant;
use crate::job::spec::{JobSpec, StepKind};

const MAX_LISTED: usize = 12;

fn list(mut items: Vec<String>) -> String {
    if items.len() > MAX_LISTED {
        let more = items.split_off(MAX_LISTED).len();
        items.push(format!("{more} more"));
    }
    Vec::from_iter(items.iter().map(|item| one_line(&shorten(item, 200)))).join(", ")
}

/// `None` for a job without an agent.
pub fn of(spec: &JobSpec, grant: &Grant) -> Option<String> {
    spec.tasks().next()?;
    let mut lines = vec!["You run unattended, as a job of Muster. Nobody reads along, so work until the task is done, and end with a short summary.".to_owned()];
    if spec.source.is_some() {
        lines.push(
            "Your result is what you leave in this git checkout, committed or not. Do not push.".to_owned(),
        );
    }
    let checks = Vec::from_iter(
        spec.steps
            .iter()
            .filter(|step| step.kind == StepKind::Check)
            .map(|step| format!("`{}`", step.name())),
    );
    let has_checks = !checks.is_empty();
    if has_checks {
        lines.push(format!("Afterwards these checks must pass on a fresh checkout, without ignored files: {}. Do not weaken them.", list(checks)));
    }
    lines.extend(spec.reviewer().map(|_| "Another agent will review your change.".to_owned()));
    if !spec.services.is_empty() {
        let services = spec.services.iter().map(|service| format!("{} ({})", service.name, service.what()));
        lines.push(format!("These services are running on localhost: {}.", list(services.collect())));
    }
    let companions = Vec::from_iter(
        spec.source.iter().flat_map(|source| &source.companions).map(|other| format!("../{}", other.name)),
    );
    lines.extend(
        (!companions.is_empty()).then(|| format!("You can read these repositories: {}.", list(companions))),
    );
    let hosts = match &grant.rules[..] {
        [] => "no host but your model's".to_owned(),
        rules => format!("only your model and {}", list(wire::strings(rules))),
    };
    let downloads = (!grant.setup_rules.is_empty())
        .then(|| format!(" You may also download from {}.", list(wire::strings(&grant.setup_rules))));
    let reach = format!("can reach {hosts}.{}", downloads.unwrap_or_default());
    lines.push(match spec.isolation {
        Isolation::Host => "You are not in a sandbox, and have this machine's network.".to_owned(),
        Isolation::Any => format!("If you are in a sandbox, you {reach}"),
        Isolation::Sandbox | Isolation::Container => format!("You are in a sandbox, and {reach}"),
    });
    lines.push("A question in your last message reaches nobody. Use the tools of the MCP server `muster`, or run them as `$MUSTER_TOOL NAME ARGUMENTS`:".to_owned());
    let tools = [
        (
            true,
            "`ask QUESTION [CHOICE]...` pauses you until a person answers, which may take hours. Use it only where a wrong guess would waste the work.",
        ),
        (
            spec.isolation != Isolation::Host,
            "`ask_for_host HOST REASON` asks a person to let you reach a host.",
        ),
        (has_checks, "`run_checks` runs the checks here and now."),
        (true, "`save_artifact FILE` keeps a screenshot or a report for people to see."),
    ];
    lines.extend(tools.into_iter().filter(|(applies, _)| *applies).map(|(_, tool)| format!("- {tool}")));
    Some(lines.join("\n"))
}
