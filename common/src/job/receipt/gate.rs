//! What somebody may demand of a genuine receipt before they merge its result.

use super::Receipt;
use crate::base::ids::CommitId;
use crate::fleet::posture::Isolation;
use crate::job::report::Ending;
use crate::job::step::Place;
use std::collections::BTreeSet;

pub struct Gate {
    pub isolation: Option<Isolation>,
    pub commit: Option<CommitId>,
    pub success: bool,
}

impl Gate {
    /// Each demand that the receipt fails, in words.
    pub fn objections(&self, receipt: &Receipt) -> Vec<String> {
        let mut objections = Vec::new();
        if let Some(isolation) = self.isolation {
            // The posture counts too, so that a job in which no step ran does not pass for want of one.
            let earlier = || receipt.earlier_attempts.iter();
            let postures = earlier().map(|attempt| attempt.posture).chain([receipt.posture]);
            let steps = receipt.steps.iter().chain(earlier().flat_map(|attempt| &attempt.account.steps));
            let mut places = steps.map(|step| step.ran_in).chain(postures.map(Place::of));
            if let Some(place) = places.find(|place| !place.meets(isolation)) {
                let how = if place == Place::Unconfined { "unconfined" } else { "in the host sandbox" };
                objections.push(format!("the job ran {how}, and {isolation} isolation is required"));
            }
            let shells = receipt.shells.iter().chain(earlier().flat_map(|attempt| &attempt.account.shells));
            let people: BTreeSet<_> = shells.filter(|shell| !shell.confined).map(|shell| &shell.by).collect();
            objections.extend(people.into_iter().map(|person| {
                format!("{person} had an unconfined shell in the job's tree, and {isolation} isolation is required")
            }));
        }
        if let Some(wanted) = &self.commit {
            match receipt.final_commit() {
                Some(commit) if commit == wanted => {}
                Some(commit) => objections.push(format!("the job ended at commit {commit}, not at {wanted}")),
                None => objections.push(format!("the job had no repository, so it did not end at {wanted}")),
            }
            objections.extend(
                receipt.secret_found.iter().map(|why| format!("the job's result is held back: {why}")),
            );
        }
        match (receipt.ending, receipt.exit_code) {
            _ if !self.success => {}
            (Ending::Exited, Some(0)) => {}
            (Ending::Exited, Some(code)) => {
                objections.push(format!("the job did not succeed: it exited with {code}"))
            }
            (ending, _) => objections.push(format!("the job did not succeed: its ending is {ending}")),
        }
        objections
    }
}
