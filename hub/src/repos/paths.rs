//! Which paths are protected, and which are tests.

use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};
use muster_common::base::text::quoted;
use muster_common::{Error, require};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// What the forges' CI runs with the repository's secrets, what later jobs and agents run, and who must review.
#[rustfmt::skip]
const PROTECTED: &[&str] = &[
    "/.muster.toml", "/.github/workflows", "/.github/actions", "/.gitea/workflows", "/.gitea/actions",
    "/.forgejo/workflows", "/.forgejo/actions", "/.gitlab-ci.yml", "/.gitlab/ci", "*.gitlab-ci.yml", ".claude", ".codex", ".gemini", ".cursor", ".opencode", "opencode.json*", ".mcp.json",
    "/.agents", "/.github/hooks", "/.devcontainer", "/.devcontainer.json", "CODEOWNERS",
];

#[rustfmt::skip]
const TESTS: &[&str] = &[
    "test", "tests", "spec", "__tests__", "__snapshots__", "testdata", "e2e", "test.*", "tests.*", "test_*", "*_test.*",
    "*_tests.*", "*.test.*", "*.spec.*", "*_spec.*", "*Test.*", "*Tests.*", "*.Tests", "*.snap", "conftest.py",
];

/// One line of a `.gitignore`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PathPattern(String);

impl FromStr for PathPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        require!(
            text.len() <= 256
                && !text.contains(char::is_control)
                && !text.trim_start_matches('!').starts_with("./")
                && parse(text).is_some(),
            "{} is not a pattern for paths; write it as in a .gitignore, such as /deploy or *.pem",
            quoted(text)
        );
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

fn parse(line: &str) -> Option<Pattern> {
    gix_ignore::parse(line.as_bytes(), false).next().map(|(pattern, ..)| pattern)
}

pub(crate) struct Paths(Vec<Pattern>, Case);

impl Paths {
    /// Whatever their case, since some file systems ignore it.
    pub(crate) fn protected(more: &[PathPattern]) -> Self {
        let lines = PROTECTED.iter().copied().chain(more.iter().map(|pattern| pattern.0.as_str()));
        Self(lines.filter_map(parse).collect(), Case::Fold)
    }

    pub(crate) fn tests() -> Self {
        Self::of(TESTS.iter().copied())
    }

    pub(crate) fn of<'a>(lines: impl Iterator<Item = &'a str>) -> Self {
        Self(lines.filter_map(parse).collect(), Case::Sensitive)
    }

    /// The last pattern that matches the file, or a folder above it, decides.
    pub(crate) fn contains(&self, path: &str) -> bool {
        let matches = |pattern: &&Pattern| {
            let folders = path.match_indices('/').map(|(end, _)| (&path[..end], true));
            folders.chain([(path, false)]).any(|(path, is_folder)| {
                let (name_start, mode) =
                    (path.rfind('/').map(|slash| slash + 1), wildmatch::Mode::NO_MATCH_SLASH_LITERAL);
                pattern.matches_repo_relative_path(path.into(), name_start, Some(is_folder), self.1, mode)
            })
        };
        self.0.iter().rev().find(matches).is_some_and(|pattern| !pattern.is_negative())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repository_adds_to_the_protected_paths_and_takes_from_them() {
        let paths = Paths::protected(
            &["deploy/", "*.pem", "!/.github/workflows/docs.yml"].map(|line| line.parse().unwrap()),
        );
        for path in [
            ".GitHub/Workflows/a.yml",
            ".forgejo/workflows/a/b",
            ".gitlab-ci.yml",
            ".muster.toml",
            "a/deploy/b",
            "a/k.pem",
        ] {
            assert!(paths.contains(path), "{path}");
        }
        for path in [".github/workflows/docs.yml", ".github/README.md", "docs/.muster.toml", "deploy", "pem"]
        {
            assert!(!paths.contains(path), "{path}");
        }
        for bad in ["", "# note", "./deploy", "a\nb"] {
            assert!(bad.parse::<PathPattern>().is_err(), "{bad}");
        }
    }

    #[test]
    fn tests_are_known_by_their_names() {
        for path in [
            "tests/a.rs",
            "src/fleet/tests.rs",
            "a/b_test.go",
            "web/a.spec.ts",
            "src/ParserTest.java",
            "test_a.py",
        ] {
            assert!(Paths::tests().contains(path), "{path}");
        }
        for path in ["src/latest.rs", "contest/a.py", "docs/testing.md"] {
            assert!(!Paths::tests().contains(path), "{path}");
        }
    }
}
