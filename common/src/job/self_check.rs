//! The one job that a node may ask for: it looks for programs, on that node, and runs none of them.

use crate::Error;
use crate::base::ids::Name;
use crate::base::text::quoted;
use crate::fleet::posture::Isolation;
use crate::job::spec::{JobSpec, Step, StepKind};

const MAX_TOOLS: usize = 64;
const TIMEOUT_MS: u64 = 60_000;

/// Prints a line for each tool: its name, and its path if it has one.
const SCRIPT: &str = r#"code=0
for tool do
  if path=$(command -v "$tool") && [ -f "$path" ] && [ -x "$path" ]; then
    echo "$tool $path"
  else
    echo "$tool"
    code=1
  fi
done
exit $code"#;

const COMMAND: [&str; 4] = ["sh", "-c", SCRIPT, "check"];

pub fn tool(text: &str) -> Result<String, Error> {
    crate::require!(
        text.len() <= 64
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.chars().all(|character| character.is_ascii_alphanumeric() || "._+-".contains(character)),
        "{} is not a program's name; give one as it is typed, such as `gh`, without a folder",
        quoted(text)
    );
    Ok(text.to_owned())
}

pub fn spec(node: &Name, tools: &[String]) -> Result<JobSpec, Error> {
    crate::require!(tools.len() <= MAX_TOOLS, "a check looks for at most {MAX_TOOLS} programs");
    let tools = tools.iter().map(|name| tool(name));
    let command =
        COMMAND.into_iter().map(|word| Ok(word.to_owned())).chain(tools).collect::<Result<_, _>>()?;
    Ok(JobSpec {
        steps: vec![Step::command(StepKind::Command, command)],
        isolation: Isolation::Any,
        node: Some(node.clone()),
        timeout_ms: Some(TIMEOUT_MS),
        no_defaults: true,
        ..JobSpec::default()
    })
}

/// Whether a job is that node's check and nothing more. Only then may it run unconfined for somebody who may not.
pub fn is_of(node: &Name, job: &JobSpec) -> bool {
    let tools = job.steps.first().and_then(|step| step.command.get(COMMAND.len()..));
    tools.is_some_and(|tools| spec(node, tools).is_ok_and(|check| check == *job))
}

/// Where the job's output says that it found a tool.
pub fn path_of<'a>(tool: &str, output: &'a str) -> Option<&'a str> {
    output.lines().find_map(|line| line.strip_prefix(tool)?.strip_prefix(' '))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_plain_check_of_that_node_is_recognised() {
        let (node, other): (Name, Name) = ("mac".parse().unwrap(), "other".parse().unwrap());
        let check = spec(&node, &["gh".to_owned(), "g++".to_owned()]).unwrap();
        assert!(is_of(&node, &check) && !is_of(&other, &check));
        let changes: [fn(&mut JobSpec); 4] = [
            |job| job.steps[0].command[2] = "true".to_owned(),
            |job| job.steps[0].command.push("a b".to_owned()),
            |job| job.steps.push(Step::shell(StepKind::Command, "true".to_owned())),
            |job| drop(job.env.insert("ENV".to_owned(), "file".to_owned())),
        ];
        for change in changes {
            let mut job = check.clone();
            change(&mut job);
            assert!(!is_of(&node, &job), "{job:?}");
        }
    }
}
