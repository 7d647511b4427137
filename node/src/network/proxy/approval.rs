//! Holds a connection that no rule allows while a person is asked about it. The gate still decides afterwards.

use super::Proxy;
use muster_common::network::{Destination, Host, MAX_QUESTIONS, Question, Rule, is_public};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

const ANSWER_POLL: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
pub(crate) struct Asking {
    pub timeout: Duration,
    /// The hub's, outside which no answer could allow anything.
    pub ceiling: Option<Vec<Rule>>,
    pub is_setup: bool,
}

/// For each rule that this step has asked for, until when its connections wait.
#[derive(Default)]
pub(super) struct Deadlines(Mutex<BTreeMap<Rule, Instant>>);

fn any_reaches(rules: &[Rule], destination: &Destination) -> bool {
    rules.iter().any(|rule| rule.reaches(destination))
}

impl Proxy {
    /// Returns once there is an answer, or none can be had. `name` is the host that led to this address.
    pub(super) async fn ask(&self, destination: &Destination, name: Option<&Host>) {
        let Some(deadline) = self.put_question(destination, name) else { return };
        while !self.is_answered(destination) && Instant::now() < deadline {
            tokio::time::sleep(ANSWER_POLL).await;
        }
    }

    /// One address is enough to get through, so there is one question, and none if one is public.
    pub(super) async fn ask_about_addresses(&self, destination: &Destination, found: &[IpAddr]) {
        if self.config.asking.is_none() || found.iter().any(|address| is_public(*address)) {
            return;
        }
        let behind = |address: &IpAddr| Destination { host: Host::Address(*address), port: destination.port };
        if found.iter().any(|address| any_reaches(&self.config.rules, &behind(address))) {
            return;
        }
        let added = self.config.state_files.added_rules();
        let open = found.iter().filter(|address| self.may_ask(&behind(address)));
        if let Some(address) = open.min_by_key(|address| (!any_reaches(&added, &behind(address)), **address))
        {
            self.ask(&behind(address), Some(&destination.host)).await;
        }
    }

    pub(super) fn would_ask(&self, destination: &Destination) -> bool {
        self.may_ask(destination) && !any_reaches(&self.config.state_files.declined_rules(), destination)
    }

    fn may_ask(&self, destination: &Destination) -> bool {
        let (config, rule) = (&self.config, Rule::only(destination));
        let is_within = |ceiling: &Vec<Rule>| ceiling.iter().any(|upper| upper.covers(&rule));
        config.asking.as_ref().is_some_and(|asking| asking.ceiling.as_ref().is_none_or(is_within))
            && config.ceiling.as_ref().is_none_or(|ceiling| any_reaches(ceiling, destination))
            && !any_reaches(&config.rules, destination)
            && !config.downloads.iter().any(|downloads| any_reaches(&downloads.rules, destination))
    }

    fn is_answered(&self, destination: &Destination) -> bool {
        let state_files = &self.config.state_files;
        any_reaches(&state_files.added_rules(), destination)
            || any_reaches(&state_files.declined_rules(), destination)
    }

    /// A question that has its answer is recorded too, since it matters which steps need a host.
    fn put_question(&self, destination: &Destination, name: Option<&Host>) -> Option<Instant> {
        let asking = self.config.asking.as_ref().filter(|_| self.may_ask(destination))?;
        let (rule, state_files) = (Rule::only(destination), &self.config.state_files);
        let mut deadlines = self.deadlines.0.lock();
        if let Some(deadline) = deadlines.get(&rule) {
            return Some(*deadline);
        }
        // A host's name may hold a secret, and the rule must reach the hub as it is.
        let text = self.connection_log.safe(&rule.to_string());
        text.parse::<Rule>().ok().filter(|read| *read == rule)?;
        let mut questions = state_files.questions();
        match questions.iter().position(|question| question.rule == rule) {
            Some(index) => questions[index].is_setup_only &= asking.is_setup,
            None if questions.len() >= MAX_QUESTIONS => return None,
            None => questions.push(Question {
                rule: rule.clone(),
                name: name.map(|name| self.connection_log.safe(&name.to_string())),
                is_setup_only: asking.is_setup,
            }),
        }
        state_files.set_questions(&questions).ok()?;
        if !self.is_answered(destination) {
            self.connection_log.note(&format!("egress held: {text} waits for an admin's answer"));
        }
        Some(*deadlines.entry(rule).or_insert(Instant::now() + asking.timeout))
    }
}
