//! Reviewing a task: its thread, its log, its whole change, and comments on that.

use super::browser::Browser;
use super::{between, visitor};
use crate::lab::{Kind, Lab, assert_has, eventually, text};
use serde_json::json;

/// It passes the change once `a.txt` is right.
const JUDGE: &str = r#"agents.judge = { program = 'sh', events = 'claude', arguments = ['-c', '''cat > /dev/null
    verdict='\"fail\", \"findings\": [{\"path\": \"a.txt\", \"message\": \"Off by one.\"}]'; grep -q right a.txt && verdict='\"pass\"'
    printf '{"type": "result", "result": "{\\"verdict\\": %s}"}\n' "$verdict"'''] }"#;

/// A script that writes an image of this width.
fn gif(width: u8) -> String {
    format!(r"printf 'GIF89a\{width:03o}\0\1\0\200\0\0\0\200\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;'")
}

#[test]
fn a_thread_has_every_round_and_its_log_folds() {
    let lab = Lab::new();
    let (hub, _node, repo) = lab.scripted_fleet(need!(Kind::host()), JUDGE, &[]);
    repo.commit("echo 'spend 1; if grep -q nearly a.txt; then echo right; else echo nearly; fi > next; mv next a.txt' > fix.sh");
    let check = "echo \"it has $(cat a.txt)\" >&2; ! grep -q wrong a.txt";
    let flags = ["--check", check, "--review", "judge", "--fix", "2"];
    let id = repo.ask("scripted", &flags, "**Add** it up\n\nspend 5; echo wrong > a.txt");
    hub.ended(&id, "succeeded");
    let admin = visitor(&hub);

    let thread = admin.page(&format!("/jobs/{id}?wait=1"));
    assert_has(&thread, "<strong>Add</strong> it up");
    let failed = between(&thread, "output failed", "</li>");
    assert!(
        failed.len() == 1 && failed[0].contains("it has wrong") && !failed[0].contains("<details"),
        "{thread}"
    );
    assert_has(between(&thread, "<summary>Output", "</li>")[0], "it has nearly");
    let verdicts = between(&thread, "said verdict", "</li>");
    assert!(
        verdicts.len() == 2 && verdicts[0].contains("a.txt: Off by one.") && verdicts[1].contains("passed"),
        "{thread}"
    );
    assert_has(between(&thread, "id=\"whole-change\"", "</section>")[0], "a.txt");

    let is_open = |page: &str| {
        Vec::from_iter(
            between(page, "<details class=\"section", ">").iter().map(|tag| tag.ends_with(" open")),
        )
    };
    // The agent, the failed check, and then twice a fix, the check and the review.
    assert_eq!(
        is_open(&admin.page(&format!("/jobs/{id}/log"))),
        [false, true, false, false, false, false, false, true]
    );
    let link = between(failed[0], "href=\"", "\"")[0].replace("&amp;", "&");
    let (path, line) = link.split_once('#').unwrap();
    let log = admin.page(path);
    assert_has(between(&log, &format!("id=\"{line}\" open>"), "</details>")[0], "it has wrong");
    assert_eq!(between(&log, "data-time=\"", "\"").len(), log.matches("class=\"at\"").count());

    let usage = admin.page("/usage");
    let name = ">repo<".to_owned();
    for (table, row) in [("repository", name.as_str()), ("agent", "scripted"), ("person", &hub.user_name())] {
        let cells = between(between(&usage, &format!("id=\"by-{table}\""), "</table>")[0], row, "</tr>")[0];
        assert!(cells.contains("<td>1</td><td>7</td>") && cells.contains("$0.07"), "{table}: {cells}");
    }
    for path in ["/", "/jobs", "/nodes/worker", "/repositories", &format!("/jobs/{id}/log")] {
        assert_has(&admin.page(path), &name);
    }
    let stranger = visitor(&lab.person(&hub, "stranger", "submitter"));
    assert_has(&stranger.page("/usage"), "No agent has run");

    let next = admin.post(&format!("/jobs/{id}/continue"), &[("prompt", "More")]).has(303);
    let rounds = admin.page(next.header("location"));
    let rounds = between(&rounds, "class=\"round\"", "</li>");
    assert_eq!(
        Vec::from_iter(rounds.iter().map(|round| round.contains("data-state=\"failed\""))),
        [true, true, false]
    );

    let flags = ["--check", "echo it bro''ke; false", "--check", "true"];
    let long = repo.ask("mute", &flags, "seq 500; touch new");
    hub.ended(&long, "failed");
    let pages = super::pages::follow(&admin, &format!("/jobs/{long}"), "next");
    assert_has(between(&pages[0], "id=\"failures\"", "</ol>")[0], "it broke");
    assert_has(between(&pages[1], "output failed", "</li>")[0], "it broke");
}

#[test]
fn in_chromium_comments_on_lines_go_to_the_agent_as_one_follow_up() {
    let (kind, mut browser, lab) = (need!(Kind::host()), need!(Browser::start()), Lab::new());
    let (hub, _node, repo) = lab.scripted_fleet(kind, "", &[]);
    repo.commit(&format!(
        "{} | tee logo.gif > private.gif; echo 'spend 1; echo mended > mended.txt' > fix.sh",
        gif(2)
    ));
    let first = repo.ask(
        "scripted",
        &[],
        &format!("spend 1; echo uno > a.txt; echo dos >> docs/b.txt; {} > logo.gif", gif(3)),
    );
    hub.ended(&first, "succeeded");
    browser.sign_in(&hub);

    browser.open(&format!("/jobs/{first}/log"));
    let shown = "[...document.querySelectorAll('#log .json')].map(line => line.checkVisibility())";
    assert_eq!(browser.value(shown), json!([false, false, false]));
    browser.click("label", "Raw events");
    assert_eq!(browser.value(shown), json!([true, true, true]));

    browser.open(&format!("/jobs/{first}/changes?wait=1"));
    let widths = "[...document.querySelectorAll('.images img')].map(image => (image.scrollIntoView(), image.naturalWidth))";
    eventually("both images show", || (browser.value(widths) == json!([2, 3])).then_some(()));
    browser.click("[data-path='a.txt'] .removed i", "1");
    browser.press("Keep");
    browser.open(&format!("/jobs/{first}/changes?path=docs&wait=1"));
    browser.sees(".elsewhere code", "a.txt:-1");
    browser.click(".added i", "2");
    browser.press("Why?");
    browser.sees("[data-count]", "2 on lines");
    browser.value("document.querySelector('[name=overall]').value = 'x'.repeat(70000)");
    browser.click("button", "Send to the agent");
    browser.sees(".fault", "more than 64 KiB");
    assert_eq!(
        browser.value("[...document.querySelectorAll('.diff textarea')].map(box => box.value)"),
        json!(["Keep", "Why?"])
    );
    browser.fill("overall", "Nearly.");
    browser.click("button", "Send to the agent");

    browser.sees(".crumbs", "turn 2 of 2");
    let jobs = hub.json(&["jobs"]);
    let second = text(&jobs[0]["id"]);
    assert_eq!((jobs.as_array().unwrap().len(), text(&jobs[0]["after"])), (2, first.as_str()));
    assert_has(
        text(&jobs[0]["steps"][0]["prompt"]),
        "Nearly.\n\n`a.txt`, the removed line 1:\n\n    one\n\nKeep\n\n`docs/b.txt`, line 2:\n\n    dos\n\nWhy?",
    );
    browser.sees(&format!("#turn-{first} .prompt"), "echo uno");
    browser.sees("#whole-change", "4 files");
    assert_eq!(browser.value("localStorage.length"), 0);
    browser.assert_no_errors();

    let (admin, reader) = (visitor(&hub), visitor(&lab.reader(&hub, "reader", "submitter")));
    let files = |path: String| between(&admin.page(&path), "data-path=\"", "\"").join(" ");
    assert_eq!(files(format!("/jobs/{second}/changes?wait=1")), "a.txt docs/b.txt logo.gif mended.txt");
    assert_eq!(files(format!("/jobs/{second}/changes?wait=1&of=turn")), "mended.txt");
    assert_eq!(admin.page(&format!("/jobs/{second}/change.patch")).matches("diff --git").count(), 4);
    let late = admin.post(&format!("/jobs/{first}/comment"), &[("overall", "kept words")]).has(409).body;
    assert!(late.contains("kept words</textarea>") && late.contains("has gone on from"), "{late}");
    assert!(!reader.page(&format!("/jobs/{second}/changes")).contains("id=\"comments\""));
    reader.post(&format!("/jobs/{second}/comment"), &[("overall", "More.")]).has(403);
    let image = |path: &str| reader.get(&format!("/jobs/{second}/image?path={path}"));
    assert_has(image("logo.gif").has(200).header("content-security-policy"), "sandbox");
    image("private.gif").has(404);
    image("a.txt").has(404);
    visitor(&lab.person(&hub, "stranger", "submitter"))
        .get(&format!("/jobs/{second}/image?path=logo.gif"))
        .has(404);
}
