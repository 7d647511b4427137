//! Files that come back from a job's steps beside its result, and what the test reports among them say.

use crate::base::files::is_safe_path;
use crate::base::text::quoted;
use crate::base::wire;
use crate::job::Job;
use crate::{Error, require};
use muster_proto::v1 as proto;
use quick_xml::events::Event;
use serde::{Deserialize, Serialize};

/// These two are for one job's files together. The logs of its services come on top.
pub const MAX_ARTIFACTS: usize = 500;
pub const MAX_ARTIFACT_BYTES: u64 = 256 << 20;
pub const MAX_SERVICE_LOG: usize = 1 << 20;
pub const MAX_PATTERNS: usize = 64;

crate::string_enum! {
    pub enum ArtifactKind { File, ServiceLog, ServiceLogOfChecks }
}

/// This is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Artifact {
    /// From the top of the tree. For a service's log, it is the service's name.
    pub path: String,
    pub size: u64,
    pub sha256: String,
    pub kind: ArtifactKind,
}

/// A pattern of `artifacts`, in its plain spelling.
pub fn pattern(text: &str) -> Result<String, Error> {
    let pattern = text.trim().trim_start_matches("./").trim_end_matches('/');
    require!(
        is_safe_path(pattern) && !pattern.starts_with('~'),
        "{} is not a pattern of files in the tree; write it from the top, with `/`, as in `test-results/**`",
        quoted(text)
    );
    Ok(pattern.to_owned())
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct TestCounts {
    pub passed: u32,
    pub failed: u32,
    pub skipped: u32,
}

impl TestCounts {
    /// `None` unless the bytes are a whole JUnit report. The cases are counted, since writers disagree about the totals.
    pub fn of_junit(bytes: &[u8]) -> Option<Self> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let mut reader = quick_xml::Reader::from_str(&text);
        reader.config_mut().expand_empty_elements = true;
        let (mut counts, mut case, mut depth) = (Self::default(), Self::default(), 0_usize);
        loop {
            match reader.read_event().ok()? {
                Event::Start(element) => {
                    let is_not_run = || {
                        let status = element.try_get_attribute("status").ok().flatten();
                        status.is_some_and(|status| matches!(&*status.value, b"notrun" | b"disabled"))
                    };
                    match element.local_name().as_ref() {
                        b"testsuites" | b"testsuite" => {}
                        _ if depth == 0 => return None,
                        b"testcase" if is_not_run() => case = Self { skipped: 1, ..Self::default() },
                        b"testcase" => case = Self { passed: 1, ..Self::default() },
                        b"failure" | b"error" => case = Self { failed: 1, ..Self::default() },
                        b"skipped" if case.failed == 0 => case = Self { skipped: 1, ..Self::default() },
                        _ => {}
                    }
                    depth += 1;
                }
                Event::End(element) => {
                    if element.local_name().as_ref() == b"testcase" {
                        counts = counts.plus(case);
                    }
                    depth = depth.checked_sub(1)?;
                    if depth == 0 {
                        return Some(counts);
                    }
                }
                Event::Eof => return None,
                _ => {}
            }
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            passed: self.passed.saturating_add(other.passed),
            failed: self.failed.saturating_add(other.failed),
            skipped: self.skipped.saturating_add(other.skipped),
        }
    }
}

impl std::fmt::Display for TestCounts {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

impl Job {
    /// Its artifacts, without the logs of its services.
    pub fn files(&self) -> impl Iterator<Item = &Artifact> {
        self.artifacts.iter().filter(|artifact| artifact.kind == ArtifactKind::File)
    }

    /// Of the latest round of checks. Only a job without checks is judged by the reports of its other steps.
    pub fn tests(&self) -> Option<TestCounts> {
        let runs: Vec<_> = match self.checks().next() {
            Some(_) => self.checks().filter_map(|check| check.run).collect(),
            None => self.progress.runs.iter().collect(),
        };
        runs.into_iter().filter_map(|run| run.tests).reduce(TestCounts::plus)
    }
}

impl From<Artifact> for proto::Artifact {
    fn from(Artifact { path, size, sha256, kind }: Artifact) -> Self {
        Self { path, size, sha256, kind: kind.to_string() }
    }
}

impl TryFrom<proto::Artifact> for Artifact {
    type Error = Error;

    fn try_from(proto::Artifact { path, size, sha256, kind }: proto::Artifact) -> Result<Self, Error> {
        require!(is_safe_path(&path), "{} is not a path for an artifact", quoted(&path));
        require!(hex::decode(&sha256).is_ok_and(|digest| digest.len() == 32), "an artifact has no SHA-256");
        Ok(Self { path, size, sha256, kind: wire::word(&kind, "kind of artifact")? })
    }
}

impl From<TestCounts> for proto::TestCounts {
    fn from(TestCounts { passed, failed, skipped }: TestCounts) -> Self {
        Self { passed, failed, skipped }
    }
}

impl From<proto::TestCounts> for TestCounts {
    fn from(proto::TestCounts { passed, failed, skipped }: proto::TestCounts) -> Self {
        Self { passed, failed, skipped }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cases_of_a_report_are_counted_and_other_files_are_not_reports() {
        let report = r#"<?xml version="1.0"?><testsuites tests="99"><testsuite><testcase/><testcase><system-out/></testcase>
            <testcase><error/><skipped/></testcase><testcase><skipped/></testcase><testcase status="notrun"/>
            <testcase><flakyFailure/></testcase><error>of the suite</error><testcase/></testsuite></testsuites>"#;
        let utf_16: Vec<u8> =
            "\u{feff}".encode_utf16().chain(report.encode_utf16()).flat_map(u16::to_le_bytes).collect();
        for bytes in
            [report.as_bytes(), format!("\u{feff}{}", report.replace('\n', "\r\n")).as_bytes(), &utf_16]
        {
            assert_eq!(TestCounts::of_junit(bytes), Some(TestCounts { passed: 4, failed: 1, skipped: 2 }));
        }
        for other in ["", "<project><testcase/></project>", &report[..200], "not xml"] {
            assert_eq!(TestCounts::of_junit(other.as_bytes()), None, "{other}");
        }
    }

    #[test]
    fn a_pattern_stays_in_the_tree() {
        assert_eq!(pattern(" ./out/ ").unwrap(), "out");
        for outside in ["/tmp/x", "../x", "a/../b", "~/x", "", "out\\*.png", ".git/config"] {
            assert!(pattern(outside).is_err(), "{outside}");
        }
    }
}
