//! A hub whose people sign in through a real Gitea, with the teams `web` and `shop`.
//!
//! In Gitea `owner` has the organisation `web`, which `writer` is in, and `reader` has `shop`. `bot` is in none.

use crate::fakes::forge::Team;
use crate::lab::fetch::{Answer, Visitor, fetch};
use crate::lab::gitea::Gitea;
use crate::lab::{Kind, Lab, Machine, assert_has, eventually, text};
use muster_common::base::home::Daemon;
use serde_json::{Value, json};

pub(super) struct Company {
    pub gitea: Gitea,
    /// The hub, and its admin's checkout of `owner/app`.
    pub ops: Team,
    /// The console's address.
    pub site: String,
    /// The call that puts `writer` into `web`.
    pub hiring: String,
}

impl Company {
    pub(super) fn start(lab: &Lab, kind: Kind, gitea: Gitea, settings: &str) -> Self {
        let ops = gitea.team(lab, kind);
        gitea.call("owner", "POST /orgs", json!({"username": "web"}));
        gitea.call("reader", "POST /orgs", json!({"username": "shop"}));
        let staff = json!({"name": "staff", "permission": "read", "units": ["repo.code"]});
        let hiring =
            format!("PUT /teams/{}/members/writer", gitea.call("owner", "POST /orgs/web/teams", staff)["id"]);
        gitea.call("owner", &hiring, Value::Null);

        let site = text(&ops.hub.json(&["status"])["console"]["url"]).to_owned();
        let application = json!({"name": "Muster", "redirect_uris": [format!("{site}/oidc/callback")], "confidential_client": true});
        let application = gitea.call("owner", "POST /user/applications/oauth2", application);
        let earlier = std::fs::read_to_string(ops.hub.state.join("muster.toml")).unwrap();
        ops.hub.configure(&format!(
            "oidc_issuer = '{}'\noidc_client_id = {}\noidc_client_secret = {}
             oidc_scopes = ['profile', 'groups', 'read:user']\n{settings}\n{earlier}",
            gitea.front.url, application["client_id"], application["client_secret"]
        ));
        let company = Self { gitea, ops, site, hiring };
        company.restart();
        for team in ["web", "shop"] {
            company.ops.hub.ok(&[
                "team",
                "create",
                team,
                "--submitter-group",
                team,
                "--admin-group",
                &format!("{team}:owners"),
            ]);
        }
        company
    }

    pub(super) fn restart(&self) {
        self.ops.hub.kill(Daemon::Hub);
        self.ops.hub.start_hub();
    }

    /// Goes from the console to Gitea as that person. Returns the link back, and the cookie that belongs to it.
    pub(super) fn visit_provider(&self, person: &str) -> (String, String) {
        let sent = fetch("GET", &format!("{}/oidc/start?page=/usage", self.site), &[], "").unwrap();
        assert_eq!(sent.status, 303, "{}", sent.body);
        (self.gitea.authorize(person, sent.header("location")), cookie_of(&sent))
    }

    pub(super) fn try_to_sign_in(&self, person: &str) -> Answer {
        let (back, cookie) = self.visit_provider(person);
        fetch("GET", &back, &[("Cookie", &cookie)], "").unwrap()
    }

    pub(super) fn sign_in(&self, person: &str) -> Visitor {
        let answer = self.try_to_sign_in(person);
        assert_eq!((answer.status, answer.header("location")), (303, "/usage"), "{}", answer.body);
        Visitor { site: self.site.clone(), cookie: cookie_of(&answer) }
    }

    /// Runs `muster login URL`, and gives that answer to its code in the browser. Returns what it has printed.
    pub(super) fn answer_code(&self, machine: &Machine, browser: &Visitor, answer: &str) -> String {
        let login = machine
            .program("sh", &["-c", "\"$0\" login \"$1\" 2>&1", env!("CARGO_BIN_EXE_muster"), &self.site]);
        let login = crate::lab::Running::start(login);
        let code = eventually("it shows a code", || {
            Some(login.stdout_so_far().split_once("the code ")?.1.split_once('\n')?.0.to_owned())
        });
        assert_has(
            &browser.get(&format!("/device?code={}", code.to_lowercase().replace('-', ""))).body,
            &code,
        );
        assert_eq!(post(browser, "/device", &format!("code={code}&do={answer}")).status, 200);
        login.finish().stdout
    }

    /// A person's browser and their terminal, both signed in.
    pub(super) fn person(&self, lab: &Lab, name: &str) -> (Visitor, Machine) {
        let (browser, machine) = (self.sign_in(name), lab.machine(name));
        assert_has(
            &self.answer_code(&machine, &browser, "confirm"),
            &format!("logged in as {name} (submitter)"),
        );
        (browser, machine)
    }
}

fn cookie_of(answer: &Answer) -> String {
    answer.header("set-cookie").split(';').next().unwrap().to_owned()
}

pub(super) fn post(browser: &Visitor, path: &str, form: &str) -> Answer {
    let headers = [("Cookie", browser.cookie.as_str()), ("Origin", &browser.site)];
    fetch("POST", &format!("{}{path}", browser.site), &headers, form).unwrap()
}
