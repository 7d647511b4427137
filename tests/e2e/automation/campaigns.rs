//! One job file over many repositories.

use super::night::Night;
use crate::fakes::stand_ins::Flavour;
use crate::lab::{assert_has, eventually, text};
use serde_json::{Value, json};

on_each_forge!(twenty_repositories_end_merged, #[ignore = "slow; tests/run --full runs it"]; #[ignore = "slow; tests/run --full runs it"]);

/// Returns their paths. Each is a copy of the first.
fn start(night: &Night, count: usize, flags: &[&str], file: &str) -> Vec<String> {
    let (forge, repo) = (&night.forge, &night.team.repo);
    let paths = Vec::from_iter((0..count).map(|number| forge.add_repository(&format!("service-{number}"))));
    let urls = Vec::from_iter(paths.iter().map(|path| format!("{}/{path}", forge.front().url)));
    repo.shell(&format!(
        "git pull -q origin trunk; for url in {}; do git push -q $url.git trunk; done",
        urls.join(" ")
    ));
    paths.iter().for_each(|path| forge.require_ci(path));
    let named = Vec::from_iter(urls.iter().map(String::as_str));
    repo.muster_with_input(
        &[&["campaign", "start", "bump", "--file", "-"], flags, &["--repo"], &named].concat(),
        file,
    )
    .exits(0);
    paths
}

#[track_caller]
fn await_campaign(night: &Night, what: &str, is_so: impl Fn(&Value) -> bool) -> Value {
    eventually(what, || Some(night.hub().json(&["campaign", "show", "bump"])).filter(&is_so))
}

fn twenty_repositories_end_merged(night: Night) {
    let paths =
        start(&night, 20, &[], "agent = 'scripted'\nprompt = 'spend 1; echo two > a.txt'\nauto_merge = true");
    for (number, path) in paths.iter().enumerate() {
        let mut pull = night.await_pull(path, "it is opened", |_| true);
        if number % 7 == 3 {
            night.kill_the_hub();
            night.forge.report_ci(path, &pull.head, Some("line too long"));
            pull = night.await_pull(path, "it has a fix", |now| now.head != pull.head);
        }
        night.forge.report_ci(path, &pull.head, None);
    }
    paths.iter().for_each(|path| drop(night.await_pull(path, "it is merged", |pull| pull.is_merged)));
    let done = await_campaign(&night, "it is done", |campaign| campaign["state"] == "done");
    assert_eq!(
        (&done["counts"], &done["spent_usd"], night.jobs().len()),
        (&json!({"merged": 20}), &json!(0.23), 23)
    );
    assert!(paths.iter().all(|path| night.forge.pulls(path).len() == 1));
}

#[test]
fn a_campaign_tries_a_few_first_and_keeps_to_its_pace_and_its_budget() {
    try_a_few_first(&need!(Night::on(Flavour::Gitlab)).0);
}

pub(super) fn try_a_few_first(night: &Night) {
    let (hub, repo, earlier) = (night.hub(), &night.team.repo, night.jobs().len());
    let refused =
        ["campaign", "start", "bump", "--file", "-", "--repo", "https://example.com/team/elsewhere"];
    repo.muster_with_input(&refused, "command = 'true'")
        .exits(125)
        .says("example.com/team/elsewhere")
        .says("knows no forge");

    let file = "agent = 'scripted'\nprompt = 'spend 50; test -e ready'\npublish = 'branch'";
    let paths = start(night, 5, &["--first", "1", "--at-once", "1", "--budget", "1", "--pace", "3"], file);
    let paused = await_campaign(night, "it pauses", |campaign| campaign["state"] == "paused");
    assert_eq!(
        (&paused["counts"], text(&paused["repositories"][0]["repository_name"])),
        (&json!({"failed": 1, "waiting": 4}), paths[0].as_str())
    );
    assert_has(text(&paused["reason"]), "1 of 1 job failed");
    let inbox = hub.json(&["inbox"]);
    let [entry] = &inbox.as_array().unwrap()[..] else { panic!("{inbox}") };
    assert_eq!([&entry["id"], &entry["kind"]], ["campaign:bump", "paused"]);
    let page = crate::lab::fetch::Visitor::by_link(&hub.ok(&["console"])).get("/campaigns/bump").body;
    for expected in ["Burndown", "of 5 repositories are left", "4 waiting", "Resume", &paths[4]] {
        assert_has(&page, expected);
    }
    hub.ok(&["dismiss", "campaign:bump"]);
    assert_eq!(hub.json(&["inbox"]), json!([]));

    repo.commit("touch ready");
    paths.iter().for_each(|path| {
        drop(repo.shell(&format!("git push -q {}/{path}.git trunk", night.forge.front().url)))
    });
    hub.ok(&["campaign", "resume", "bump"]);
    await_campaign(night, "it has no money left", |campaign| {
        campaign["spent_usd"] == 1.0 && campaign["state"] == "paused"
    });
    hub.muster(&["campaign", "resume", "bump"]).exits(125).says("larger budget");
    hub.ok(&["campaign", "resume", "bump", "--budget", "10"]);
    await_campaign(night, "it keeps its pace", |campaign| {
        campaign["repositories"][3]["reason"].to_string().contains("3 in an hour")
    });

    hub.muster(&["campaign", "rm", "bump"]).exits(125).says("campaign cancel");
    hub.ok(&["campaign", "cancel", "bump"]);
    await_campaign(night, "the rest are cancelled", |campaign| {
        campaign["repositories"][4]["state"] == "cancelled"
    });
    assert_has(&hub.ok(&["campaign", "show", "bump"]), &paths[4]);
    assert_eq!(
        (night.jobs().len(), hub.json(&["jobs", "--cause", "bump"]).as_array().unwrap().len()),
        (earlier + 3, 3)
    );
}
