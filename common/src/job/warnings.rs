//! The warnings that follow from a job as a whole.

use super::Job;
use crate::base::warning::{Warning, WarningKind};
use crate::job::JobState;
use crate::job::step::StepKind;

impl Job {
    /// All of the job's warnings, each once: those that follow from its state, from its steps and from its result.
    pub fn warnings(&self) -> Vec<Warning> {
        let mut all = Vec::new();
        if self.is_meant_to_change_files() && self.changed_nothing() {
            all.push(Warning::new(WarningKind::ChangedNothing, "the job changed nothing"));
        }
        let open_review = self.open_review().filter(|_| self.state == JobState::Succeeded);
        all.extend(open_review.map(|why| Warning::new(WarningKind::ReviewOpen, why)));
        for warning in
            self.progress.warnings.iter().chain(&self.work.warnings).chain(&self.warnings_about_tests())
        {
            if !all.contains(warning) {
                all.push(warning.clone());
            }
        }
        all
    }

    /// A green step can hide what its test report says.
    fn warnings_about_tests(&self) -> Vec<Warning> {
        let Some(tests) = self.tests().filter(|_| self.state == JobState::Succeeded) else {
            return Vec::new();
        };
        let found = [
            (tests.skipped > tests.passed, WarningKind::TestsSkipped, "most of its tests were skipped"),
            (
                tests.failed > 0,
                WarningKind::TestsFailed,
                "its steps succeeded, but its test report has failures",
            ),
        ];
        let found = found.into_iter().filter(|(is_so, ..)| *is_so);
        found.map(|(_, kind, what)| Warning::new(kind, format!("{what}: {tests}"))).collect()
    }

    /// A command that is not published may only run tests, so it is normal for it to change nothing.
    fn is_meant_to_change_files(&self) -> bool {
        let has_agent = self.spec.steps.iter().any(|step| step.kind == StepKind::Agent);
        self.spec.source.is_some() && (has_agent || self.spec.publish.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use muster_proto::v1 as proto;

    #[test]
    fn an_unknown_kind_survives_the_wire_and_storage() {
        let sent = ["host_denied", "from_the_future"]
            .map(|kind| proto::Warning { kind: kind.to_owned(), message: "why".to_owned() });
        let read = Warning::from_wire(sent.to_vec());
        assert_eq!(read[0].kind, WarningKind::HostDenied);
        let stored = serde_json::to_value(&read).unwrap();
        assert_eq!([&stored[0]["kind"], &stored[1]["kind"]], ["host_denied", "from_the_future"]);
        assert_eq!(serde_json::from_value::<Vec<Warning>>(stored).unwrap(), read);
        assert_eq!(Warning::into_wire(read), sent);
    }
}
