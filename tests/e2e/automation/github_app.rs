//! A GitHub App in the place of a person's token.

use super::night::Night;
use crate::fakes::forge::Forge;
use crate::fakes::stand_ins::{Flavour, TOKEN};
use crate::lab::components::{output_of, system_program};
use crate::lab::{assert_has, eventually, files_containing};

#[test]
fn an_app_is_made_from_a_manifest_and_works_with_narrow_tokens() {
    need!(system_program("openssl"));
    let (night, forge) = need!(Night::on(Flavour::Github));
    let (hub, url) = (night.hub(), forge.front.url.as_str());
    let [key, other] = ["app.pem", "other.pem"].map(|name| night.lab.path(name));
    let _ = [&key, &other].map(|path| {
        output_of("openssl", &["genrsa", "-traditional", "-out", path.to_str().unwrap(), "2048"]).unwrap()
    });
    forge.state().app_key = Some(key.clone());
    let add = |pem: &str| hub.muster_with_input(&["forge", "add", url, "--app-id", "42"], pem);
    add("not a key").exits(2).says("not an App's private key");
    add(&std::fs::read_to_string(other).unwrap()).exits(125).says("401");
    let pem = std::fs::read_to_string(&key).unwrap();
    assert_has(&add(&format!("\u{feff}{}", pem.replace('\n', "\r\n"))).exits(0).stdout, "helper[bot]");

    let making = hub.begin(&["forge", "add", url, "--app", "--owner", "team"]);
    let page =
        eventually("it names its page", || making.stdout_so_far().strip_suffix('\n').map(str::to_owned));
    let fetch = |page: &str| output_of("curl", &["-si", "--noproxy", "*", page]).unwrap();
    let form = fetch(&page);
    assert_has(&form, &format!("action=\"{url}/organizations/team/settings/apps/new?state="));
    assert_has(&form, "&quot;checks&quot;:&quot;write&quot;");
    let state = form.split("?state=").nth(1).unwrap().split('"').next().unwrap();
    assert_has(&fetch(&format!("{page}/done?code=stolen&state=guess")), "404");
    assert_has(
        &fetch(&format!("{page}/done?code=the-code&state={state}")),
        "/github-apps/helper/installations/new",
    );
    assert_has(&making.finish().exits(0).stdout, "install");

    let before = forge.front.server.requests().len();
    night.add_trigger("asked", "mention", &[], "agent = 'scripted'").exits(0);
    let issue = forge.open_issue("writer", "Count", "@helper please\n\necho two > a.txt");
    assert_eq!(night.await_said(issue, "has opened").len(), 1);
    assert_eq!(forge.receipt_holds(&forge.pulls("team/app")[0].head), Some(true));
    assert_eq!(
        (forge.front.count("POST /check-runs"), &forge.state().app_tokens[..]),
        (1, &["app".to_owned()][..])
    );
    assert!(!forge.front.server.headers("authorization")[before..].iter().any(|login| login.contains(TOKEN)));
    assert!(files_containing(&hub.state, pem.lines().nth(2).unwrap().as_bytes()).is_empty());
    night.team.repo.muster(&["repo", "set", "--fork", "bot/app"]).exits(125).says("through a fork");
}
