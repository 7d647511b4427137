//! The programs of toolchains. Each node attests which of them its jobs find, and the hub places jobs by that.

use crate::Error;
use crate::base::text::quoted;
use crate::job::spec::{JobSpec, StepKind};
use std::collections::BTreeSet;

#[rustfmt::skip]
pub const TOOLS: [&str; 28] = [
    "bun", "bundle", "cargo", "cc", "cmake", "composer", "deno", "dotnet", "go", "gradle", "java", "make", "mix", "mvn", "ninja",
    "node", "npm", "php", "pnpm", "poetry", "python", "python3", "ruby", "sbt", "swift", "uv", "xcodebuild", "yarn",
];

pub fn tool(text: &str) -> Result<String, Error> {
    let known = TOOLS.into_iter().find(|tool| tool.eq_ignore_ascii_case(text.trim()));
    known.map(str::to_owned).ok_or_else(|| {
        Error::invalid(format!(
            "{} is not a tool that nodes look for, which are: {}",
            quoted(text),
            TOOLS.join(", ")
        ))
        .hint("for another, give the nodes that have it a label")
    })
}

impl JobSpec {
    /// Its `tools`, and the one that its first setup step begins with, which no earlier step can have installed.
    pub fn needed_tools(&self) -> BTreeSet<String> {
        let may_bring_its_own = self.env.contains_key("PATH");
        let first = self
            .steps
            .first()
            .filter(|step| step.kind == StepKind::Setup && !step.on_host && !may_bring_its_own);
        let line = first.map(|step| step.name()).filter(|line| !line.contains("||")).unwrap_or_default();
        let line = line.split_once("&&").filter(|_| line.starts_with("cd ")).map_or(&*line, |(_, rest)| rest);
        let program = line.split_whitespace().next().filter(|word| TOOLS.contains(word));
        self.tools.iter().cloned().chain(program.map(str::to_owned)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::spec::Step;

    #[test]
    fn only_a_tool_that_nothing_could_have_installed_is_inferred() {
        for (first, expected) in [
            ("cargo fetch", "cargo"),
            ("cd web && pnpm install", "pnpm"),
            ("./install && uv sync", ""),
            ("uv sync || pip install .", ""),
            ("echo cargo", ""),
        ] {
            let steps = [first, "go build"].map(|line| Step::shell(StepKind::Setup, line.to_owned())).into();
            assert_eq!(String::from_iter(JobSpec { steps, ..JobSpec::default() }.needed_tools()), expected);
        }
    }
}
