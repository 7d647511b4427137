//! An HTTPS server for the repositories in a folder: git's "dumb" protocol, and Git LFS's batch API.

use crate::fakes::http;
use crate::lab::{Kind, Lab, Machine, text};
use serde_json::{Value, json};

/// The login in [`hub_with_remotes`]'s `.netrc`.
const LOGIN: &str = "Basic Ym90Omh1bnRlcjI=";

/// A hub with a node, and the URL beneath which `NAME.git` is the repository `NAME` in the hub user's home. One whose
/// name starts with `private` needs that user's login. Run `git update-server-info` after each commit.
pub(crate) fn hub_with_remotes(lab: &Lab, kind: Kind) -> (Machine, String) {
    let (tls, authority) = (http::Tls::new(), lab.path("authority.pem"));
    std::fs::write(&authority, &tls.authority_pem).unwrap();
    let hub = lab.machine("hub").with_env("GIT_SSL_CAINFO", authority.to_str().unwrap());
    hub.start_hub();
    lab.node(&hub, "worker", kind, &[]);
    hub.shell("echo machine 127.0.0.1 login bot password hunter2 > .netrc");
    let home = hub.user_home.clone();
    let port = http::serve(Some(&tls), move |request, mut out| {
        let (name, path) = request.path()[1..].split_once(".git/").unwrap();
        if name.starts_with("private") && request.header("authorization") != Some(LOGIN) {
            return http::respond(&mut out, "401 Unauthorized", &["WWW-Authenticate: Basic"], b"");
        } else if path != "info/lfs/objects/batch" {
            return http::send_file(&mut out, &home.join(name).join(".git"), path);
        }
        let mut batch: Value = serde_json::from_slice(&request.body).unwrap();
        for object in batch["objects"].as_array_mut().unwrap() {
            let place = muster_common::git::lfs::place(&text(&object["oid"]).parse().unwrap());
            let href =
                format!("https://{}/{name}.git/lfs/{}", request.header("host").unwrap(), place.display());
            match home.join(name).join(".git/lfs").join(&place).exists() {
                true => object["actions"] = json!({ "download": { "href": href } }),
                false => object["error"] = json!({ "code": 404, "message": "no such object" }),
            }
        }
        let answer = json!({ "objects": batch["objects"] }).to_string();
        http::respond(&mut out, "200 OK", &["Content-Type: application/vnd.git-lfs+json"], answer.as_bytes());
    });
    hub.ok(&["policy", "group", "remotes", &format!("127.0.0.1:{port}")]);
    (hub, format!("https://127.0.0.1:{port}"))
}
