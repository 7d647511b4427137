//! The pages for repositories, policy and webhooks do what their commands do, for those who may.

use super::{between, visitor};
use crate::fakes::web::Server;
use crate::lab::{Lab, Repo, assert_has, text};
use serde_json::json;

#[test]
fn an_admin_sets_policy_repositories_and_webhooks_and_nobody_else_does() {
    let (lab, server) = (Lab::new(), Server::plain("127.0.0.1", None));
    let hub = lab.hub();
    let (admin, dev) = (visitor(&hub), lab.person(&hub, "dev", "submitter"));
    let own = Repo::new(&dev, "own");
    let own = text(&own.json(&["show", &own.detach(&["--queue", "--cache", "build"], "true")])["repository"])
        .to_owned();
    let dev = visitor(&dev);

    let group = [("do", "group"), ("name", "mirrors"), ("rules", "a.example.com\r\nGET b.example.com/x")];
    let ceiling = [("do", "ceiling"), ("limit", "rules"), ("ceiling", "@mirrors")];
    let refused =
        admin.post("/policy", &[("do", "group"), ("name", "mirrors"), ("rules", "no/host?")]).has(422).body;
    assert!(refused.contains("no/host?</textarea>") && refused.contains("Rules: "), "{refused}");
    admin.post("/policy", &ceiling[..2]).has(422);
    for form in [group, ceiling] {
        dev.post("/policy", &form).has(403);
        admin.post("/policy", &form).has(303);
    }
    let policy = hub.json(&["policy", "show"]);
    assert_eq!(policy["groups"]["mirrors"], json!(["a.example.com", "GET b.example.com/x"]));
    assert_eq!(policy["ceiling"], json!(["@mirrors"]));
    assert!(dev.page("/policy").contains("GET b.example.com/x") && !dev.page("/policy").contains("Set the"));

    let url = [("url", "https://git.example.com/team/app.git")];
    dev.post("/repositories", &url).has(403);
    let page = admin.post("/repositories", &url).has(303).header("location").to_owned();
    assert!(!dev.page("/repositories").contains("team/app"));
    dev.get(&page).has(403);
    let outside = admin.post(&page, &[("users", "dev"), ("allow", "c.example.com")]).has(409).body;
    assert!(
        outside.contains("c.example.com</textarea>") && outside.contains("outside the ceiling"),
        "{outside}"
    );
    admin.post(&page, &[("users", "dev"), ("allow", "@mirrors"), ("allow_build", "on")]).has(303);
    assert_has(&dev.page(&page), "@mirrors");
    for form in [("allow", ""), ("do", "remove")] {
        dev.post(&page, &[form]).has(403);
    }
    let listed = hub.json(&["repo", "list"]);
    let added = listed.as_array().unwrap().iter().find(|known| page.ends_with(text(&known["id"]))).unwrap();
    assert_eq!((&added["allow"], &added["allow_build"]), (&json!(["@mirrors"]), &json!(true)));
    assert_has(between(&dev.page(&format!("/repositories/{own}")), "id=\"caches\"", "</dl>")[0], "build");
    admin.post(&page, &[("do", "remove")]).has(303);
    assert_eq!(hub.json(&["repo", "list"]).as_array().unwrap().len(), 1);

    let address = format!("http://{}/key?hidden-4711", server.host);
    let webhook = [("name", "chat"), ("url", &address), ("format", "json"), ("topics", "nodes.status")];
    let [test, remove] = ["test", "remove"].map(|action| [("do", action), ("webhook", "chat")]);
    dev.post("/webhooks", &webhook).has(403);
    let secret =
        between(&admin.post("/webhooks", &webhook).has(200).body, "id=\"secret\">", "<")[0].to_owned();
    let listed = admin.page("/webhooks");
    assert!(
        listed.contains(&server.host) && !listed.contains(&secret) && !listed.contains("hidden-4711"),
        "{listed}"
    );
    for form in [test, remove] {
        dev.post("/webhooks", &form).has(404);
        admin.post("/webhooks", &form).has(200);
    }
    assert_eq!((server.requests().len(), hub.json(&["webhook", "list"])), (1, json!([])));
    dev.get("/forges").has(403);
    dev.post("/forges", &[("url", address.as_str()), ("kind", "gitea"), ("token", "x")]).has(403);
}
