//! The files that come back from a job beside its result, and the test reports among them.

use serde_json::json;

use crate::lab::api::Api;
use crate::lab::fetch::Visitor;
use crate::lab::{Kind, Lab, assert_has, files_containing, text, warnings};

on_both_executors!(they_come_back_masked_from_steps_and_failed_checks);

const REPORT: &str =
    "<testsuite><testcase/><testcase><skipped/></testcase><testcase><skipped/></testcase></testsuite>";

fn they_come_back_masked_from_steps_and_failed_checks(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(kind, &[]);
    hub.muster_with_input(&["secret", "set", "KEY"], "real-key-4711").exits(0);
    let check =
        format!("mkdir build; echo '{REPORT}' > build/junit.xml; echo '<script>' > build/page.svg; exit 3");
    let work = "mkdir -p build/deep; echo key $KEY > 'build/deep/a b.txt'; ln -s /etc/passwd build/link; mkfifo build/pipe";
    repo.run(&["--secret", "KEY", "--artifact", "build/**", "--check", &check], work).exits(3);
    let job = hub.json(&["show", text(&hub.json(&["jobs"])[0]["id"])]);
    let (id, listed) = (text(&job["id"]), job["artifacts"].as_array().unwrap());
    assert_eq!(
        Vec::from_iter(listed.iter().map(|file| text(&file["path"]))),
        ["build/deep/a b.txt", "build/junit.xml", "build/page.svg"]
    );
    assert_eq!(job["tests"], json!({"passed": 1, "failed": 0, "skipped": 2}));

    repo.muster(&["artifacts", id]).exits(0).says("1 passed, 0 failed, 2 skipped");
    assert_eq!(
        repo.shell(&format!("git status --porcelain; cat muster-artifacts/{id}/build/deep/*")),
        "key *************"
    );
    repo.shell("mkdir -p ../out/build; echo mine > ../out/build/junit.xml");
    repo.muster(&["artifacts", id, "--to", "../out"]).exits(125).says("another file is there");
    assert_eq!(files_containing(&hub.state, b"real-key-4711").len(), 0);

    let api = Api::of(&hub, "admin");
    assert_eq!(api.fetch(&format!("/api/v1/jobs/{id}/artifact?path=build/page.svg"), &[]).body, "<script>\n");
    let page = format!("/jobs/{id}/artifacts/{}?path=build/page.svg", text(&listed[2]["sha256"]));
    let answer = Visitor::by_link(&hub.ok(&["console"])).get(&page);
    assert_eq!((answer.status, answer.header("content-type")), (200, "application/octet-stream"));
    assert_has(answer.header("content-security-policy"), "sandbox");
    assert_eq!(
        Visitor::by_link(&lab.person(&hub, "stranger", "submitter").ok(&["console"])).get(&page).status,
        404
    );

    node.await_clean();
    assert_eq!(files_containing(&hub.state.join("hub/blobs"), b"<script>").len(), 1);
    hub.ok(&["rm", id]);
    crate::lab::until("the files are gone", || {
        files_containing(&hub.state.join("hub/blobs"), b"<script>").is_empty()
    });
}

#[test]
fn a_green_check_that_skips_most_tests_and_a_file_beyond_the_limits_are_warnings() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (_, _, repo) = lab.fleet(kind, &[]);
    let job = repo
        .job(&["--artifact", "**/*.xml", "--check", &format!("echo '{REPORT}' > junit.xml")], "touch new");
    assert_eq!(warnings(&job), ["tests_skipped"]);
    let job = repo
        .job(&["--artifact", "build"], "mkdir build; truncate -s 1T build/huge; echo small > build/small");
    assert_eq!((warnings(&job), job["artifacts"].as_array().unwrap().len()), (vec!["artifact_left_out"], 1));
    repo.run(&["--artifact", "../outside"], "true").exits(2).says("not a pattern of files in the tree");
}
