//! What the console's pages and forms do with many jobs, long logs, large changes and bad input.

use super::{between, visitor};
use crate::lab::fetch::Visitor;
use crate::lab::gitea::{self, Gitea};
use crate::lab::{Kind, Lab, assert_has, text};

/// The page, and each that its links of this relation lead on to.
pub(super) fn follow(visitor: &Visitor, first: &str, relation: &str) -> Vec<String> {
    let next = |page: &String| {
        let (before, _) = page.split_once(&format!("\" rel=\"{relation}\""))?;
        let is_hidden = relation == "prev" && page.contains("class=\"beyond\" hidden");
        (!is_hidden).then(|| visitor.page(&before.rsplit('"').next().unwrap().replace("&amp;", "&")))
    };
    std::iter::successors(Some(visitor.page(first)), next).collect()
}

#[test]
fn jobs_are_filtered_searched_and_paged() {
    let lab = Lab::new();
    let admin = visitor(&lab.hub());
    let submit = |number: usize| {
        let command =
            format!("echo {} n{number}x", if number.is_multiple_of(2) { "Even_100%" } else { "odd" });
        let answer =
            admin.post("/jobs/new", &[("command", &command), ("queue", "on"), ("key", &number.to_string())]);
        answer.has(303).header("location").rsplit('/').next().unwrap().to_owned()
    };
    let mut ids: Vec<_> = (0..110).map(submit).collect();
    assert_eq!(submit(7), ids[7], "a form that is sent twice makes one job");
    admin.post(&format!("/jobs/{}/cancel", ids[3]), &[]).has(303);
    let listed = |pages: Vec<String>| -> Vec<String> {
        pages.iter().flat_map(|page| between(page, "id=\"job-", "\"")).map(str::to_owned).collect()
    };
    let found = |query: &str| listed(follow(&admin, &format!("/jobs?{query}"), "next"));
    assert_eq!(found("state=cancelled"), [ids[3].clone()]);
    assert_eq!(found("q=N42X+even"), [ids[42].clone()]);
    assert_eq!(found(&format!("q={}", &ids[9][..8])), [ids[9].clone()]);
    assert_eq!([found("q=%25").len(), found("q=n_x").len(), found("by=nobody").len()], [55, 0, 0]);
    ids.reverse();
    assert_eq!(found(""), ids);
    let backwards = follow(&admin, "/jobs?after=0", "prev").into_iter().rev().collect();
    assert_eq!(listed(backwards), ids);
    assert_has(&admin.get("/jobs?state=nonsense").has(422).body, "is not a known job state");
    assert_has(&admin.page("/"), "109 queued");
}

#[test]
fn a_long_log_and_a_large_change_are_shown_whole_a_page_at_a_time() {
    let lab = Lab::new();
    let (hub, _node, repo) = lab.fleet(need!(Kind::host()), &[]);
    let script =
        "seq -f 'L%g of a log that is rather long, and goes on and on' 8000; seq -f 'row %g' 4500 > long.txt
        for n in $(seq 120); do echo $n > f$n.txt; done; git mv docs/b.txt docs/c.txt; chmod +x a.txt";
    let (admin, id) = (visitor(&hub), text(&repo.job(&[], script)["id"]).to_owned());
    let numbers = |pages: &[String], start: &str, end: &str| -> Vec<usize> {
        pages
            .iter()
            .flat_map(|page| between(page, start, end))
            .filter_map(|number| number.parse().ok())
            .collect()
    };
    let log = format!("/jobs/{id}/log");
    let forwards = follow(&admin, &format!("{log}?from=0"), "next");
    let backwards: Vec<_> = follow(&admin, &log, "prev").into_iter().rev().collect();
    for pages in [forwards, backwards] {
        assert!(pages.len() > 3);
        assert_eq!(numbers(&pages, "</a>L", " "), Vec::from_iter(1..=8000));
    }
    let last_page = admin.page(&log);
    let link = between(&last_page, "class=\"at\" href=\"", "#")[0].replace("&amp;", "&");
    let [linked, above] = [last_page, admin.page(&link)].map(|page| numbers(&[page], "</a>L", " ")[0]);
    assert_eq!(above + 20, linked);
    let found = follow(&admin, &format!("{log}?q=7+OF+a"), "next");
    assert_eq!(numbers(&found, "\">L", " "), Vec::from_iter((7..8000).step_by(10)));
    assert_has(&admin.page(&format!("{log}.txt")), "L1 of a log");
    for odd in [
        "from=99999999999",
        "to=0",
        "from=-1&attempt=9",
        "at=18446744073709551615",
        "q=x&from=18446744073709551615",
    ] {
        admin.page(&format!("{log}?{odd}"));
    }

    let pages = follow(&admin, &format!("/jobs/{id}/changes?wait=1"), "next");
    let whole = pages.concat();
    assert_eq!((pages.len(), whole.matches("class=\"file\"").count()), (3, 123));
    for shown in ["docs/b.txt → ", "executable", "with 4,001 more lines"] {
        assert_has(&whole, shown);
    }
    let long =
        follow(&admin, &format!("/jobs/{id}/changes?file={}", between(&whole, "?file=", "\"")[0]), "next");
    assert_eq!(numbers(&long, ">row ", "<"), Vec::from_iter(1..=4500));
    assert_eq!(admin.page(&format!("/jobs/{id}/changes?path=F11")).matches("class=\"file\"").count(), 11);
    assert_has(&admin.page(&format!("/jobs/{id}/change.patch")), "diff --git a/a.txt");

    assert_has(&admin.page("/jobs?review=1"), &id);
    repo.ok(&["pull", &id]);
    assert!(!admin.page("/jobs?review=1").contains(&id));
}

#[test]
fn variants_are_compared_continued_and_retried_and_a_held_result_stays_private() {
    let lab = Lab::new();
    let (hub, _node, repo) = lab.scripted_fleet(need!(Kind::host()), "", &[]);
    let (admin, first) = (visitor(&hub), repo.job(&["--env", "PLAIN=value-4711"], "true"));
    assert!(!admin.page(&format!("/jobs/{}/details", text(&first["id"]))).contains("value-4711"));
    let (source, prompt) = (
        format!("job:{}", text(&first["id"])),
        "spend 25; echo \"by $MUSTER_JOB_ID\" > a.txt; touch shot.png",
    );
    assert_has(&admin.page("/jobs/new"), &source);
    let form = [
        ("kind", "agent"),
        ("agent", "scripted"),
        ("prompt", prompt),
        ("variants", "2"),
        ("artifacts", "*.png"),
        ("omit", "docs"),
        ("checks", "test -s a.txt"),
        ("source", source.as_str()),
    ];
    let compare = admin.post("/jobs/new", &form).has(303).header("location").to_owned();
    let ids = [0, 1].map(|index| text(&hub.json(&["jobs"])[index]["id"]).to_owned());
    let page =
        ids.each_ref().map(|id| hub.ended(id, "succeeded")).map(|_| admin.page(&format!("{compare}&wait=1")));
    for id in &ids {
        assert_has(&page[1], &format!("by {id}"));
    }
    assert_eq!([page[1].matches("1 of 1 passed").count(), page[1].matches("$0.25").count()], [2, 2]);
    assert_has(&admin.page("/overview"), "$0.50");
    assert_eq!(between(&page[1], "class=\"pictures\"", "</tr>")[0].matches("<img").count(), 2);

    let next = |action: &str, fields: &[(&str, &str)]| {
        let answer = admin.post(&format!("/jobs/{}/{action}", ids[0]), fields).has(303);
        hub.ended(answer.header("location").rsplit('/').next().unwrap(), "succeeded")
    };
    assert_eq!(next("retry", &[])["retry_of"], ids[0]);
    assert_eq!(next("continue", &[("prompt", "echo more > more.txt")])["after"], ids[0]);
    let refused = admin
        .post(&format!("/jobs/{}/continue", ids[0]), &[("prompt", "kept words"), ("max_cost", "lots")])
        .has(422);
    assert!(
        refused.body.contains("kept words</textarea>") && refused.body.contains("Cost limit: "),
        "{}",
        refused.body
    );
    assert_has(&admin.post(&format!("/jobs/{}/publish", ids[0]), &[]).has(409).body, "muster repo add");

    admin.post("/secrets", &[("name", "KEY"), ("value", "secret-value-4711\r\n")]).has(303);
    let leak =
        repo.muster(&["run", "--json", "--secret", "KEY", "--", "sh", "-c", "echo $KEY > leak"]).json();
    let (changes, viewer) = (
        format!("/jobs/{}/changes?wait=1", text(&leak["id"])),
        visitor(&lab.reader(&hub, "reader", "submitter")),
    );
    assert_has(&admin.page(&changes), "secret-value-4711");
    let page = viewer.page(&changes);
    assert!(page.contains("only they or an admin") && !page.contains("secret-value-4711"), "{page}");
    viewer.get(&format!("/jobs/{}/change.patch", text(&leak["id"]))).has(403);
}

#[test]
fn an_admin_invites_a_node_and_a_person_and_keeps_secrets_and_schedules() {
    let lab = Lab::new();
    let hub = lab.hub();
    let admin = visitor(&hub);
    let page = admin.post("/add-node", &[("name", "new-box")]).has(200).body;
    lab.machine("box").ok(&["node", "join", between(&page, "muster node join ", " ")[0]]);
    assert_has(&admin.page("/nodes/new-box"), "it has never connected");
    admin.post("/nodes/new-box/revoke", &[]).has(303);
    assert_eq!(hub.json(&["node", "show", "new-box"])["state"], "revoked");

    let (page, person) =
        (admin.post("/people", &[("name", "dev"), ("role", "submitter")]).has(200).body, lab.machine("dev"));
    person.ok(&["login", between(&page, "muster login ", "<")[0]]);
    admin.post("/people", &[("do", "revoke-person"), ("who", "dev")]).has(303);
    person.muster(&["status"]).exits(125).says("revoked");

    let refused = admin
        .post("/secrets", &[("name", "KEY"), ("value", "value-4711"), ("hosts", "no/host?")])
        .has(422)
        .body;
    assert!(
        refused.contains("value=\"no/host?\"")
            && refused.contains("Hosts: ")
            && !refused.contains("value-4711"),
        "{refused}"
    );
    admin
        .post("/secrets", &[("name", "KEY"), ("value", "value-4711"), ("hosts", "api.example.com")])
        .has(303);
    assert_has(&admin.page("/secrets"), "api.example.com");
    assert!(!(admin.page("/secrets") + &admin.page("/audit")).contains("value-4711"));
    admin.post("/secrets", &[("do", "remove"), ("name", "KEY")]).has(303);
    assert_has(&admin.page("/secrets"), "No secrets yet");

    let schedule = |cron| {
        admin
            .post("/schedules/new", &[("name", "leap"), ("cron", cron), ("command", "true"), ("queue", "on")])
    };
    assert_has(&schedule("often").has(422).body, "Cron expression: ");
    schedule("0 0 29 2 *").has(303);
    assert_has(&admin.page("/schedules"), "0 0 29 2 *");
    admin.post("/schedules", &[("name", "leap")]).has(303);
    assert_has(&admin.page("/audit?action=schedule"), "leap");
    assert_has(&admin.get("/jobs/zzzz").has(404).body, "no job has the id");
}

#[test]
fn a_result_is_published_and_only_the_commit_that_was_shown_is_approved() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    let job = team.repo.job(&[], "mkdir -p .gitea/workflows; echo step > .gitea/workflows/ci.yml");
    let (admin, id) = (visitor(&team.hub), text(&job["id"]));
    let send = |action: &str, fields: &[(&str, &str)]| admin.post(&format!("/jobs/{id}/{action}"), fields);
    let settled = || team.hub.muster(&["wait", "--json", id]).json()["publication"].take();
    assert_has(&send("publish", &[("base", "absent")]).body, "Target branch: ");
    send("publish", &[("mode", "pr")]).has(303);
    assert_eq!(settled()["state"], "held");
    assert_has(&admin.page("/"), "it awaits approval");

    assert!(!admin.page(&format!("/jobs/{id}")).contains("name=\"commit\""));
    let page = admin.page(&format!("/jobs/{id}/approval"));
    for covered in [
        "owner/app",
        "<code>trunk</code>",
        "what is protected",
        "<code>.gitea/workflows/ci.yml</code>",
        ">step<",
    ] {
        assert_has(&page, covered);
    }
    assert_has(&send("approve", &[("commit", text(&job["base_commit"]))]).body, "the commit that is held is");
    assert_eq!(settled()["state"], "held");
    send("approve", &[("commit", between(&page, "name=\"commit\" value=\"", "\"")[0])]).has(303);
    let link = format!("href=\"{}\"", text(&settled()["url"]));
    for path in [&format!("/jobs/{id}/log"), "/jobs"] {
        assert_has(&admin.page(path), &format!("{link} rel=\"noreferrer\">pull request #1<"));
    }
    assert!(!admin.page("/").contains("it awaits approval"));

    // What the target has gained since is no part of the task's change.
    team.push_to("trunk", "echo theirs > theirs.txt");
    let merged = format!("/jobs/{}/changes?wait=1", text(&team.go_on(&job, &["--update"])["id"]));
    assert_eq!(between(&admin.page(&merged), "data-path=\"", "\""), [".gitea/workflows/ci.yml"]);
    assert_has(&visitor(&lab.reader(&team.hub, "reader", "viewer")).page(&merged), "may use no repository");

    let forge = |token: &str| {
        admin.post("/forges", &[("url", &gitea.front.url), ("kind", "gitea"), ("token", token)])
    };
    let refused = forge("wrong-4711");
    assert!(
        refused.status >= 400
            && refused.body.contains("Paste it again")
            && !refused.body.contains("wrong-4711")
    );
    admin.post("/forges", &[("do", "remove"), ("url", &gitea.front.url)]).has(303);
    assert_has(&admin.page("/forges"), "No forges yet");
    assert!(forge(&gitea.token("bot", "console", &["all"])).status < 400);
    assert_has(&admin.page("/forges"), "as bot");
}
