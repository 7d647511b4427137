//! A fleet that watches a forge, with nobody at a terminal.

use crate::fakes::forge::{Forge, SeenPull, Team};
use crate::fakes::http::Tls;
use crate::fakes::model::{Model, Reply};
use crate::fakes::stand_ins::{Flavour, StandIn};
use crate::lab::gitea::{self, Gitea};
use crate::lab::{Kind, Lab, Machine, Ran, agents, eventually};
use muster_common::base::home::Daemon;
use serde_json::Value;
use std::rc::Rc;

/// What the scripted agent does in a follow-up, by its prompt. Its last words answer the first point.
const FOLLOW_UP: &str = r#"prompt=$(cat)
case $prompt in *"has conflicts"*) echo both > a.txt ;; *"as a digit"*) echo 2 > a.txt ;; esac
case $prompt in *"line too long"*) echo x >> linted ;; *"asked again"*) touch again ;; *"has answered"*) echo "$prompt" > answer ;; esac
type spend > /dev/null 2>&1 && spend 1
printf '%s\n' '{"type": "result", "is_error": false, "result": "Done.\n[1] Did as asked, @writer.\n[2] Did as asked, @writer."}'
"#;

pub(super) struct Night {
    pub team: Team,
    pub forge: Rc<dyn Forge>,
    pub lab: Lab,
}

impl Night {
    pub(super) fn on_gitea() -> Result<Self, String> {
        let (kind, lab) = (Kind::host()?, Lab::new());
        let gitea = Gitea::start(&lab, &gitea::program()?);
        Ok(Self::new(gitea.team(&lab, kind), Rc::new(gitea), lab))
    }

    pub(super) fn on(flavour: Flavour) -> Result<(Self, Rc<StandIn>), String> {
        let (kind, lab) = (Kind::host()?, Lab::new());
        let (forge, team) = crate::publishing::forges::team(&lab, kind, flavour);
        let forge = Rc::new(forge);
        Ok((Self::new(team, forge.clone(), lab), forge))
    }

    fn new(team: Team, forge: Rc<dyn Forge>, lab: Lab) -> Self {
        team.push_to("trunk", &format!("cat > fix.sh <<'END'\n{FOLLOW_UP}END\ntrue"));
        team.poll_often();
        Self { team, forge, lab }
    }

    /// Gives the work to a node with the real claude, whose model runs the last line of a task. Returns that model, and
    /// the lines of a job file that use it.
    pub(super) fn with_claude(&self) -> Result<(Model, String), String> {
        let (programs, tls) = (agents::programs()?, Tls::new());
        let model = Model::start_at("127.0.0.2", Some(&tls), |asked| {
            match (&asked.prompts[..], asked.results.is_empty()) {
                ([task], true) => Reply::run(task.lines().last().unwrap()),
                ([.., feedback], true) => Reply::Run(format!("sh fix.sh <<'PROMPT'\n{feedback}\nPROMPT")),
                _ => Reply::say("Done.\n[1] Did as asked, @writer.\n[2] Did as asked, @writer."),
            }
        });
        let (hub, authority) = (self.hub(), self.lab.path("model.pem"));
        std::fs::write(&authority, &tls.authority_pem).unwrap();
        hub.ok(&["node", "drain", "worker"]);
        let path = format!("{}:/usr/bin:/bin", programs.display());
        let node = self.lab.joined(hub, "with-agents").with_env("PATH", &path);
        node.configure(&format!("extra_ca = [{authority:?}]\ntoolchains = [{programs:?}]"));
        node.start_node(&Kind::host()?.flags());
        hub.await_node("with-agents", "ready");
        let host = model.url.trim_start_matches("https://");
        hub.muster_with_input(
            &["secret", "set", "ANTHROPIC_API_KEY", "--host", host],
            "dummy-key-for-a-test",
        )
        .exits(0);
        let lines = format!("agent = 'claude'\nmodel = 'cent'\nendpoint = '{}'", model.url);
        Ok((model, lines))
    }

    pub(super) fn move_to(&mut self, shared: &crate::lab::shared::Shared) {
        self.hub().kill(Daemon::Hub);
        self.team.hub = shared.reached_from(self.hub()).with_env("MUSTER_LEADER_LEASE", "5s");
        self.hub().ok(&["hub", "migrate"]);
        self.hub().start_hub();
    }

    pub(super) fn hub(&self) -> &Machine {
        &self.team.hub
    }

    pub(super) fn add_trigger(&self, name: &str, on: &str, flags: &[&str], file: &str) -> Ran {
        self.team
            .repo
            .muster_with_input(&[&["trigger", "add", name, "--on", on, "--file", "-"], flags].concat(), file)
    }

    pub(super) fn kill_the_hub(&self) {
        self.hub().kill(Daemon::Hub);
        self.hub().start_hub();
        // On PostgreSQL it waits for the lease of the one that was killed.
        crate::lab::until("it leads", || self.hub().muster(&["status"]).code == 0);
    }

    /// Oldest first.
    pub(super) fn jobs(&self) -> Vec<Value> {
        self.hub().json(&["jobs"]).as_array().unwrap().iter().rev().cloned().collect()
    }

    /// Waits until the hub has said that there, and returns all that it has said.
    #[track_caller]
    pub(super) fn await_said(&self, on: u64, words: &str) -> Vec<String> {
        eventually(words, || {
            Some(self.forge.said_by_the_hub(on)).filter(|said| said.iter().any(|one| one.contains(words)))
        })
    }

    #[track_caller]
    pub(super) fn await_pull(
        &self,
        repository: &str,
        what: &str,
        is_so: impl Fn(&SeenPull) -> bool,
    ) -> SeenPull {
        eventually(&format!("{what} in {repository}"), || {
            self.forge.pulls(repository).into_iter().find(&is_so)
        })
    }

    /// Waits until each trigger has begun and ended a poll from now on. It relies on there being that many triggers.
    pub(super) fn await_polls(&self, triggers: usize) {
        let (front, is_poll) = (self.forge.front(), |request: &&crate::fakes::http::Request| {
            request.path().ends_with("/issues") && request.target.ends_with("page=1")
        });
        let count = || front.server.requests().iter().filter(is_poll).count();
        let before = count();
        crate::lab::until("the hub has polled", || count() >= before + 3 * triggers);
    }
}
