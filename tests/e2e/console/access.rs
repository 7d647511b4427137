//! Who gets into the console, from where, and what they may do there.

use super::visitor;
use crate::lab::fetch::{Visitor, fetch, split};
use crate::lab::{Lab, assert_has, components, text};
use muster_common::base::home::Daemon;

#[test]
fn a_link_works_once_and_a_session_lasts_until_sign_out_or_revocation() {
    let lab = Lab::new();
    let hub = lab.hub();
    let (person, site) =
        (lab.person(&hub, "dev", "submitter"), text(&hub.json(&["status"])["console"]["url"]).to_owned());
    assert_has(&fetch("GET", &format!("{site}/jobs"), &[], "").unwrap().has(401).body, "muster console");

    let link = person.ok(&["console"]);
    assert!(link.starts_with(&site), "{link}");
    let answer = fetch("GET", &link, &[], "").unwrap().has(303);
    let cookie = answer.header("set-cookie");
    assert!(cookie.contains("; HttpOnly") && cookie.contains("; SameSite=Lax"), "{cookie}");
    assert_has(&fetch("GET", &link, &[], "").unwrap().has(401).body, "has been used");
    let first = Visitor { site: site.clone(), cookie: cookie.split(';').next().unwrap().to_owned() };
    let policy = first.get("/").has(200).header("content-security-policy").to_owned();
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"), "{policy}");

    // A link's secret is not a cookie, and a cookie's is not a link.
    let (unused, (name, secret)) = (person.ok(&["console"]), first.cookie.split_once('=').unwrap());
    Visitor { site: site.clone(), cookie: format!("{name}={}", unused.rsplit('/').next().unwrap()) }
        .get("/")
        .has(401);
    fetch("GET", &format!("{site}/sign-in/{secret}"), &[], "").unwrap().has(401);

    let second = visitor(&person);
    second.post("/sign-out", &[]).has(303);
    second.get("/").has(401);

    hub.kill(Daemon::Hub);
    hub.start_hub();
    // Another test may have taken the port meanwhile.
    let site = text(&hub.json(&["status"])["console"]["url"]).to_owned();
    let as_before =
        || fetch("GET", &site, &[("Host", split(&first.site).0), ("Cookie", &first.cookie)], "").unwrap();
    as_before().has(200);
    hub.ok(&["user", "revoke", "dev"]);
    as_before().has(401);
    lab.machine("again").ok(&["login", &hub.token(&["--role", "admin", "--name", "dev"])]);
    as_before().has(401);
    fetch("GET", &format!("{site}{}", split(&unused).1), &[], "").unwrap().has(401);
}

#[test]
fn another_site_can_neither_read_a_page_nor_send_a_form() {
    let lab = Lab::new();
    let hub = lab.hub();
    let (admin, id) = (visitor(&hub), hub.detach(&["--no-repo", "--queue"], "true"));
    let send = |method, path: &str, headers: &[(&str, &str)]| {
        fetch(
            method,
            &format!("{}{path}", admin.site),
            &[&[("Cookie", admin.cookie.as_str())], headers].concat(),
            "",
        )
        .unwrap()
    };
    assert_has(&send("GET", "/", &[("Host", "rebound.example.com")]).has(403).body, "console_url");
    let cancel = format!("/jobs/{id}/cancel");
    for origin in ["https://example.com", "http://127.0.0.1:1", "null"] {
        send("POST", &cancel, &[("Origin", origin)]).has(403);
    }
    send("POST", &cancel, &[]).has(403);
    send("GET", &cancel, &[]).has(404);
    assert_eq!(hub.json(&["show", &id])["state"], "queued");
    admin.post(&cancel, &[]).has(303);
    assert_eq!(hub.json(&["show", &id])["state"], "cancelled");
}

#[test]
fn a_viewer_can_change_nothing_and_a_submitter_only_their_own() {
    let lab = Lab::new();
    let hub = lab.hub();
    lab.joined(&hub, "worker");
    let [viewer, submitter] = ["viewer", "submitter"].map(|role| visitor(&lab.reader(&hub, role, role)));
    let (admin, id) = (visitor(&hub), hub.detach(&["--no-repo", "--queue"], "true"));
    let job = [("command", "true"), ("queue", "on"), ("name", "nightly"), ("cron", "0 0 29 2 *")];
    admin.post("/schedules/new", &job).has(303);
    admin.post("/secrets", &[("name", "KEPT"), ("value", "value-4711")]).has(303);
    hub.token(&["--role", "viewer"]);
    let token = text(&hub.json(&["token", "list"])[0]["id"]).to_owned();
    let state = || {
        [
            &["jobs"][..],
            &["nodes"],
            &["user", "list"],
            &["token", "list"],
            &["secret", "list"],
            &["schedule", "list"],
        ]
        .map(|command| hub.json(command))
    };
    let before = state();

    let fields = [("prompt", "more"), ("rule", "example.com"), ("commit", "0123456789")];
    let of_job = ["cancel", "retry", "continue", "publish", "approve", "allow", "remove"]
        .map(|action| format!("/jobs/{id}/{action}"));
    let of_node = ["drain", "resume", "revoke"].map(|action| format!("/nodes/worker/{action}"));
    for person in [&viewer, &submitter] {
        for path in of_job.iter().chain(&of_node) {
            person.post(path, &fields).has(403);
        }
        person.post("/add-node", &[]).has(403);
        person.post("/schedules", &[("name", "nightly")]).has(403);
        person.post("/secrets", &[("name", "KEPT"), ("value", "other")]).has(403);
        person.post("/secrets", &[("do", "remove"), ("name", "KEPT")]).has(403);
        person.post("/people", &[("role", "admin")]).has(403);
        person.post("/people", &[("do", "revoke-person"), ("who", "viewer")]).has(403);
        person.post("/people", &[("do", "revoke-token"), ("id", &token)]).has(403);
        for path in ["/people", "/audit", "/add-node"] {
            person.get(path).has(403);
        }
    }
    for path in ["/jobs/new", "/schedules/new", "/nodes/worker/doctor"] {
        viewer.post(path, &job).has(403);
    }
    assert_eq!(state(), before);
    let own = submitter.post("/jobs/new", &job).has(303).header("location").to_owned();
    submitter.post(&format!("{own}/cancel"), &[]).has(303);
}

#[test]
fn beyond_loopback_the_console_needs_tls_or_a_declared_proxy() {
    let (curl, lab) = (need!(components::system_program("curl")), Lab::new());
    let hub = lab.machine("hub");
    // It is refused before anything listens there.
    let serve = ["hub", "serve", "--listen", "127.0.0.1:0", "--console", "0.0.0.0:0"];
    hub.muster(&serve).exits(125).says("without TLS").says("console_url");

    hub.configure("console_url = 'https://Console.example.com/'");
    hub.start_hub();
    let bound = || muster_hub::Listening::of(&hub.home()).unwrap().console.unwrap().bound;
    let link = hub.ok(&["console"]).replace("https://console.example.com", &format!("http://{}", bound()));
    let answer = fetch("GET", &link, &[("Host", "console.example.com")], "").unwrap().has(303);
    let cookie = answer.header("set-cookie");
    assert!(cookie.starts_with("__Host-") && cookie.contains("; Secure"), "{cookie}");
    let sign_out = |origin| {
        let headers = [
            ("Host", "console.example.com"),
            ("Cookie", cookie.split(';').next().unwrap()),
            ("Origin", origin),
        ];
        fetch("POST", &format!("http://{}/sign-out", bound()), &headers, "").unwrap()
    };
    sign_out("http://console.example.com").has(403);
    sign_out("https://console.example.com").has(303);

    hub.kill(Daemon::Hub);
    let (certificate, key) = (lab.path("certificate.pem"), lab.path("key.pem"));
    let renew = || {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
        std::fs::write(&certificate, made.cert.pem()).unwrap();
    };
    renew();
    hub.configure(&format!(
        "console_url = 'https://localhost'\nconsole_certificate = {certificate:?}\nconsole_key = {key:?}"
    ));
    hub.start_hub();
    for _ in 0..2 {
        let (link, to) = (hub.ok(&["console"]), bound());
        let page = hub.shell(&format!(
            "{curl} -sSfL -b '' --cacert {certificate:?} --connect-to localhost:443:{to} {link}"
        ));
        assert_has(&page, "<h1>Inbox</h1>");
        renew();
    }
}
