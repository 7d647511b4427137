//! The inbox's entries for what lasts, and whose they are.

use super::{TestHub, text};
use muster_common::fleet::role::Role;
use serde_json::json;

#[tokio::test]
async fn variants_that_no_node_can_take_are_one_entry_which_only_their_people_see_and_dismiss() {
    let (hub, _, api) = TestHub::with_admin().await;
    let other = hub.api(&hub.person("other", Role::Submitter).await, Role::Submitter).await;
    api.ok("POST /jobs", json!({"command": "true", "queue": true, "variants": 3})).await;
    let entries = api.get("/inbox").await;
    let [entry] = &entries.as_array().unwrap()[..] else { panic!("{entries}") };
    let id = text(&entry["id"]);
    assert_eq!(
        (&entry["kind"], &entry["jobs"], &entry["next"]),
        (&json!("stuck"), &json!(3), &json!(format!("muster why {id}")))
    );

    assert_eq!(other.get("/inbox").await, json!([]));
    for call in [
        format!("POST /inbox/{id}/dismiss"),
        format!("POST /jobs/{id}/reject"),
        "POST /inbox/node:none/dismiss".to_owned(),
    ] {
        assert_eq!(other.call(&call, "").await.0, 404, "{call}");
    }
    assert!(api.call(&format!("POST /jobs/{id}/reject"), "").await.1.to_string().contains("is still queued"));
    api.ok(&format!("POST /inbox/{}/dismiss", &id[..6]), "").await;
    assert_eq!(api.get("/inbox").await, json!([]));
    assert_eq!(api.get("/audit?action=inbox.dismiss&outcome=ok").await[0]["target"], id);
}
