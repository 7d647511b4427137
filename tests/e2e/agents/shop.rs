//! A fleet that runs a real agent program against a scripted model.

use crate::fakes::http::{self, Tls};
use crate::fakes::model::{Asked, Model, Reply, TOKENS};
use crate::lab::{self, Kind, Lab, Machine, Repo, agents, components, text};
use serde_json::{Value, json};

pub(super) const KEY: &str = "dummy-key-for-a-test";
/// At these prices, every answer costs a dollar.
pub(super) const MODEL: &str = "test-model";
pub(super) const PRICES: &str = "[prices.test-model]\ninput = 0\noutput = 5000";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Container,
    HostSandbox,
    PlainHost,
}

macro_rules! cases {
    (slow $scenario:ident: $($name:ident = $agent:literal $place:ident),+) => {
        mod $scenario {$(
            #[test]
            #[ignore = "slow; tests/run --full runs it"]
            fn $name() {
                super::$scenario(need!(crate::agents::shop::Shop::new($agent, crate::agents::shop::Place::$place)));
            }
        )+}
    };
    ($scenario:ident: $($name:ident = $agent:literal $place:ident),+) => {
        mod $scenario {$(
            #[test]
            fn $name() {
                super::$scenario(need!(crate::agents::shop::Shop::new($agent, crate::agents::shop::Place::$place)));
            }
        )+}
    };
}

pub(super) struct Shop {
    pub agent: &'static str,
    pub place: Place,
    pub kind: Kind,
    pub programs: &'static std::path::Path,
    pub tls: Tls,
    pub hub: Machine,
    pub repo: Repo,
    pub lab: Lab,
}

impl Shop {
    pub(super) fn new(agent: &'static str, place: Place) -> Result<Self, String> {
        let kind = match place {
            Place::Container => Kind::Docker(agents::image()?),
            _ => components::host_sandbox().map(|()| Kind::Host)?,
        };
        if place == Place::PlainHost {
            components::leave_other_tests_mounts();
        }
        let (programs, lab, tls) = (agents::programs()?, Lab::new(), Tls::new());
        std::fs::write(lab.path("authority.pem"), &tls.authority_pem).unwrap();
        let hub = lab.machine("hub");
        hub.configure(PRICES);
        hub.start_hub();
        Ok(Self { agent, place, kind, programs, tls, repo: Repo::new(&hub, "repo"), hub, lab })
    }

    pub(super) fn key_name(&self) -> &'static str {
        if self.agent == "claude" { "ANTHROPIC_API_KEY" } else { "CODEX_API_KEY" }
    }

    /// With one slot. Its `PATH` has no agent but the tests' own, and its user's login is the dummy key.
    pub(super) fn node(&self, name: &str) -> Machine {
        let mut node = self.lab.joined(&self.hub, name);
        node.configure(&format!(
            "extra_ca = [{:?}]\ntoolchains = [{:?}]",
            self.lab.path("authority.pem"),
            self.programs
        ));
        node = node.with_env("PATH", &format!("{}:/usr/bin:/bin", self.programs.display()));
        if self.place == Place::PlainHost {
            node.shell("mkdir .claude .codex");
            let settings = json!({"permissions": {"allow": ["Bash"]}, "env": {"ANTHROPIC_API_KEY": KEY}});
            std::fs::write(node.user_home.join(".claude/settings.json"), settings.to_string()).unwrap();
        }
        self.start(&node, name);
        node
    }

    pub(super) fn start(&self, node: &Machine, name: &str) {
        node.start_node(&[&self.kind.flags()[..], &["--slots", "1", "--allow-host", "@admins"]].concat());
        self.hub.await_node(name, "ready");
    }

    /// A sandbox gets its key from the hub, and speaks TLS.
    pub(super) fn model(&self, script: impl Fn(&Asked) -> Reply + Send + Sync + 'static) -> Model {
        if self.place == Place::PlainHost {
            return Model::start(script);
        }
        let model = Model::start_at("127.0.0.2", Some(&self.tls), script);
        let host = model.url.trim_start_matches("https://");
        self.hub.muster_with_input(&["secret", "set", self.key_name(), "--host", host], KEY).exits(0);
        model
    }

    pub(super) fn arguments(&self, endpoint: &str, flags: &[&str], prompt: &str) -> Vec<String> {
        let mut all = vec!["run", "--agent", self.agent, "--model", MODEL, "--endpoint", endpoint];
        // Nothing else would keep an unconfined agent from the internet.
        let refuser = http::serve(None, |_, out| http::respond(out, "403 Forbidden", &[], b""));
        let proxies =
            ["HTTPS_PROXY", "HTTP_PROXY"].map(|name| format!("--env={name}=http://127.0.0.1:{refuser}"));
        if self.place == Place::PlainHost {
            all.extend(["--isolation", "host", "--env=NO_PROXY=127.0.0.2", &proxies[0], &proxies[1]]);
        }
        [&all[..], flags, &[prompt]].concat().into_iter().map(str::to_owned).collect()
    }

    #[track_caller]
    pub(super) fn run(&self, model: &Model, flags: &[&str], prompt: &str) -> lab::Ran {
        let arguments = self.arguments(&model.url, flags, prompt);
        self.repo.muster(&arguments.iter().map(String::as_str).collect::<Vec<_>>())
    }

    #[track_caller]
    pub(super) fn detach(&self, model: &Model, flags: &[&str], prompt: &str) -> String {
        self.run(model, &[flags, &["--detach"]].concat(), prompt).exits(0).stdout.trim().to_owned()
    }

    pub(super) fn latest_job(&self) -> Value {
        self.hub.json(&["show", text(&self.hub.json(&["jobs"])[0]["id"])])
    }
}

/// Runs the last prompt as a command, and then says that it is done.
pub(super) fn obey(asked: &Asked) -> Reply {
    match asked.results.is_empty() {
        true => Reply::run(asked.prompts.last().unwrap().lines().last().unwrap()),
        false => Reply::say("All done."),
    }
}

#[track_caller]
pub(super) fn assert_paid_for(job: &Value, answers: u64) {
    let usage = &job["usage"];
    assert_eq!(
        (&usage["input_tokens"], &usage["output_tokens"], &usage["cost_usd"]),
        (&json!(answers * TOKENS.all_input()), &json!(answers * TOKENS.output), &json!(answers as f64)),
        "{job}"
    );
}

pub(super) fn carries_key(model: &Model) -> bool {
    let requests: Vec<_> = model.requests().into_iter().filter(|request| request.method == "POST").collect();
    !requests.is_empty()
        && requests.iter().all(|request| request.headers.iter().any(|(_, value)| value.ends_with(KEY)))
}
