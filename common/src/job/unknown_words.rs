//! Lets a client read a job from a newer hub, whose words it may not all know.

use super::JobState;
use super::publish::{PublicationState, PublishMode};
use super::step::{Place, StepKind};
use crate::base::text::quoted;
use crate::fleet::posture::{Isolation, Posture};
use muster_proto::v1 as proto;
use std::str::FromStr;

/// Puts the known word that claims least in the place of each unknown one, and adds a warning that has the real word.
pub(super) fn replace(job: &mut proto::Job) {
    let mut unknown = UnknownWords::default();
    if unknown.note::<JobState>(&job.state, "state") {
        job.state = if job.finished_at.is_some() { JobState::Failed } else { JobState::Running }.to_string();
    }
    job.posture.take_if(|posture| unknown.note::<Posture>(posture, "posture"));
    job.publication
        .take_if(|publication| unknown.note::<PublicationState>(&publication.state, "state of publishing"));
    for run in job.progress.iter_mut().flat_map(|progress| &mut progress.runs) {
        if unknown.note::<Place>(&run.place, "place") {
            run.place = Place::Unconfined.to_string();
        }
    }
    if let Some(spec) = &mut job.spec {
        if unknown.note::<Isolation>(&spec.isolation, "isolation") {
            spec.isolation = Isolation::Any.to_string();
        }
        spec.publish.take_if(|publish| unknown.note::<PublishMode>(&publish.mode, "way to publish"));
        for step in spec.steps.iter_mut().filter(|step| unknown.note::<StepKind>(&step.kind, "kind of step"))
        {
            step.kind = if step.agent.is_some() { StepKind::Agent } else { StepKind::Command }.to_string();
        }
    }
    if !unknown.0.is_empty() {
        let message = format!("this version of muster does not know {}; upgrade it", unknown.0.join(", or "));
        job.warnings.push(proto::Warning { kind: "unknown_word".to_owned(), message });
    }
}

#[derive(Default)]
struct UnknownWords(Vec<String>);

impl UnknownWords {
    /// Whether the word is unknown. An empty one stands for the default.
    fn note<T: FromStr>(&mut self, word: &str, what: &str) -> bool {
        let is_unknown = !word.is_empty() && word.parse::<T>().is_err();
        let entry = is_unknown.then(|| format!("its {what} {}", quoted(word)));
        self.0.extend(entry.filter(|entry| !self.0.contains(entry)));
        is_unknown
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Job;
    use crate::job::spec::JobSpec;
    use crate::job::step::Step;

    #[test]
    fn a_job_with_words_of_a_newer_hub_is_read_and_never_as_a_success() {
        let steps = vec![Step::shell(StepKind::Command, "true".to_owned())];
        let mut spec = proto::JobSpec::from(JobSpec { steps, ..JobSpec::default() });
        spec.steps[0].kind = "deploy".to_owned();
        let id = crate::base::ids::JobId::for_request(&"ops".parse().unwrap(), "key").to_string();
        let sent = proto::Job {
            id: id.clone(),
            branch_of: id,
            submitter: "ops".to_owned(),
            spec: Some(spec),
            state: "rejected".to_owned(),
            posture: Some("linux_vm".to_owned()),
            ..Default::default()
        };
        assert_eq!(Job::try_from(sent.clone()).unwrap().state, JobState::Running);
        let ended = Job::try_from(proto::Job { finished_at: Some(1), ..sent }).unwrap();
        assert_eq!((ended.state, ended.posture), (JobState::Failed, None));
        let warning = &ended.work.warnings[0].message;
        assert!(["rejected", "linux_vm", "deploy"].iter().all(|word| warning.contains(word)), "{warning}");
    }
}
