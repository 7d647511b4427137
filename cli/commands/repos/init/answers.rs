//! The admin's answer to each host: from flags, or else from standard input.

use crate::client::Client;
use crate::ui::output;
use anyhow::{Context, Result};
use muster_common::base::text::one_line;
use muster_common::base::wire;
use muster_common::job::receipt::ImageBuild;
use muster_common::network::{Question, Rule, Selector};
use muster_proto::v1::GetPolicyRequest;
use std::io::{IsTerminal, Write};
use std::time::Duration;

pub(super) struct Answers {
    /// Each `--allow`, with the rules that it stands for.
    given: Vec<(Selector, Vec<Rule>)>,
    says_yes: bool,
    /// How long a pipe may take over an answer.
    patience: Duration,
    has_input: bool,
}

impl Answers {
    pub(super) async fn new(
        client: &Client,
        allow: &[Selector],
        says_yes: bool,
        patience: Duration,
    ) -> Result<Self> {
        let groups = client.policy().get_policy(GetPolicyRequest {}).await?.into_inner().groups;
        let expand = |selector: &Selector| {
            let rules = match selector {
                Selector::Rule(rule) => vec![rule.clone()],
                Selector::Group(name) => {
                    let missing =
                        || format!("there is no host group @{name}; `muster policy show` lists them");
                    wire::parse_all(&groups.get(name.as_str()).with_context(missing)?.words)?
                }
            };
            Ok((selector.clone(), rules))
        };
        Ok(Self {
            given: allow.iter().map(expand).collect::<Result<_>>()?,
            says_yes,
            patience,
            has_input: true,
        })
    }

    /// What to allow, or `None` for no.
    pub(super) async fn to(&mut self, question: &Question) -> Option<Selector> {
        let reaches = |rules: &[Rule]| rules.iter().any(|rule| rule.reaches_all_of(&question.rule));
        if let Some((selector, _)) = self.given.iter().find(|(_, rules)| reaches(rules)) {
            return Some(selector.clone());
        }
        // A build script must not get to the node's own network because nobody looked.
        let is_approved =
            (self.says_yes && !question.rule.names_private_address()) || self.prompt(question).await;
        is_approved.then(|| Selector::Rule(question.rule.clone()))
    }

    async fn prompt(&mut self, Question { rule, name, is_setup_only }: &Question) -> bool {
        let who = if *is_setup_only { "setup" } else { "a check" };
        let wish = match name {
            Some(name) => format!("{} leads to the private address {rule}", one_line(name)),
            None if rule.names_private_address() => {
                format!("{who} wants to reach the private address {rule}")
            }
            None => format!("{who} wants to reach {rule}"),
        };
        self.ask(&wish, "--allow RULE").await
    }

    pub(super) async fn may_build(&mut self, image: &str) -> bool {
        self.says_yes
            || self
                .ask(&format!("the node would build {} {}", one_line(image), ImageBuild::CAVEAT), "--yes")
                .await
    }

    /// `flag` is the one that answers beforehand.
    async fn ask(&mut self, wish: &str, flag: &str) -> bool {
        let is_terminal = std::io::stdin().is_terminal();
        if is_terminal {
            // What was typed before the question is not an answer to it.
            let _ = rustix::termios::tcflush(std::io::stdin(), rustix::termios::QueueSelector::IFlush);
        }
        let _ = write!(std::io::stderr(), "muster: {wish}. Allow it for this repository's jobs? [y/N] ");
        let line = if self.has_input { self.read_line(is_terminal).await } else { None };
        self.has_input = line.is_some();
        if !is_terminal || line.is_none() {
            let _ = writeln!(std::io::stderr());
        }
        if line.is_none() {
            output::say(&format!("there is no answer, which means no; {flag} answers beforehand"));
        }
        line.is_some_and(|line| ["y", "yes"].contains(&line.trim().to_lowercase().as_str()))
    }

    /// `None` at the end of the input, and after Ctrl-C.
    async fn read_line(&self, is_terminal: bool) -> Option<String> {
        let line = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()?.ok());
        tokio::select! {
            line = line => line.ok()?,
            _ = tokio::signal::ctrl_c() => None,
            () = tokio::time::sleep(self.patience), if !is_terminal => None,
        }
    }
}
