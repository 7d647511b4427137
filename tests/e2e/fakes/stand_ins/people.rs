//! What people and a CI do on a stand-in.

use super::{Check, FIRST_ISSUE, Issue, StandIn};
use crate::fakes::forge::{Forge, Front, SeenPull};

impl StandIn {
    fn change(&self, number: u64, how: impl FnOnce(&mut Issue)) {
        let mut state = self.state();
        let issue = state.issue(number).unwrap();
        issue.updated_at = self.site.now();
        how(issue);
    }
}

impl Forge for StandIn {
    fn front(&self) -> &Front {
        &self.front
    }

    fn repository(&self) -> &'static str {
        self.site.flavour.projects()[0]
    }

    fn add_repository(&self, name: &str) -> String {
        let path = format!("team/{name}");
        self.site.add_project(&path);
        path
    }

    fn require_ci(&self, _: &str) {}

    fn open_issue(&self, by: &str, title: &str, text: &str) -> u64 {
        let (mut state, now) = (self.state(), self.site.now());
        let (author, title, text) = (by.to_owned(), title.to_owned(), text.to_owned());
        state.issues.push(Issue {
            author,
            title,
            text,
            is_open: true,
            created_at: now,
            updated_at: now,
            labellings: Vec::new(),
            edits: Vec::new(),
        });
        FIRST_ISSUE + state.issues.len() as u64 - 1
    }

    fn label(&self, by: &str, issue: u64, is_on: bool) {
        self.change(issue, |issue| {
            issue.labellings.push(("Agent".to_owned(), is_on, by.to_owned(), issue.updated_at))
        });
    }

    fn edit(&self, by: &str, issue: u64, text: &str) {
        self.change(issue, |issue| {
            issue.text = text.to_owned();
            issue.edits.push((by.to_owned(), issue.updated_at));
        });
    }

    fn close(&self, issue: u64) {
        self.change(issue, |issue| issue.is_open = false);
    }

    fn is_open(&self, issue: u64) -> bool {
        self.state().issue(issue).unwrap().is_open
    }

    fn comment(&self, by: &str, on: u64, text: &str) {
        self.site.add_note(&mut self.state(), on, by, text, None);
    }

    fn said_by_the_hub_in(&self, _: &str, on: u64) -> Vec<String> {
        self.state()
            .notes_on(on)
            .filter(|(_, note)| note.author.contains("bot"))
            .map(|(_, note)| note.text.clone())
            .collect()
    }

    fn pulls(&self, repository: &str) -> Vec<SeenPull> {
        let state = self.state();
        let own = state
            .pulls
            .iter()
            .zip(1..)
            .filter(|(pull, _)| state.projects[pull.project as usize - 1] == repository);
        let seen = own.map(|(pull, number)| SeenPull {
            number,
            head: self.site.tip(&state, pull.source, &pull.branch).unwrap(),
            title: pull.title.clone(),
            description: pull.description.clone(),
            is_merged: pull.is_merged,
            is_draft: pull.is_draft,
            labels: pull.labels.clone(),
            reviewers: pull.reviewers.clone(),
        });
        seen.collect()
    }

    fn review(&self, by: &str, _: &str, pull: u64, text: &str) {
        let mut state = self.state();
        let id = state.notes.len() as u64 + 100;
        self.site.add_note(&mut state, pull, by, text, Some(id));
    }

    fn report_ci(&self, _: &str, commit: &str, failure: Option<&str>) {
        let mut state = self.state();
        let log = Some(format!(
            "2030-01-01T00:00:00.0000000Z \x1b[31merror\x1b[0m: {}\n",
            failure.unwrap_or_default()
        ));
        state.checks.push(Check {
            commit: commit.to_owned(),
            name: "ci".to_owned(),
            has_passed: failure.is_none(),
            log,
        });
        for index in 0..state.pulls.len() {
            if state.pulls[index].auto_merge
                && !state.pulls[index].is_merged
                && self.site.is_ready(&state, &state.pulls[index])
            {
                self.site.merge(&mut state, index);
            }
        }
    }

    fn receipt_holds(&self, commit: &str) -> Option<bool> {
        self.state()
            .checks_of(commit)
            .iter()
            .find(|(_, check)| check.name == "muster/receipt")
            .map(|(_, check)| check.has_passed)
    }
}
