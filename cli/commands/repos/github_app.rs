//! Has a person make a GitHub App in their browser, from a manifest. GitHub then sends the browser back here with a
//! code, for which the hub gets the App's key. So the key never passes through this machine.

use crate::client::Client;
use crate::ui::{browser, output};
use anyhow::{Context, Result};
use muster_common::base::ids::{Name, random_id};
use muster_common::base::keys;
use muster_proto::v1::{AddForgeRequest, Forge};
use serde_json::json;
use std::net::Ipv4Addr;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

/// As long as GitHub's code lasts.
const DEADLINE: Duration = Duration::from_secs(3600);

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('"', "&quot;").replace('<', "&lt;")
}

/// The path and the query. A browser opens connections that it never uses.
async fn requested(browser: &mut TcpStream) -> Option<String> {
    let read = async {
        let mut lines = BufReader::new(browser.take(64 << 10)).lines();
        let first = lines.next_line().await.ok()??;
        while !lines.next_line().await.ok()??.is_empty() {}
        Some(first.split(' ').nth(1)?.to_owned())
    };
    tokio::time::timeout(Duration::from_secs(2), read).await.ok()?
}

async fn answer(browser: &mut TcpStream, status: &str, body: &str) {
    let page = format!("<!doctype html><meta charset=utf-8><title>Muster</title>{body}");
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/html\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        page.len()
    );
    let _ = browser.write_all((head + &page).as_bytes()).await;
}

/// `owner` is the organisation that is to own it. Returns the page at which it is installed, too.
pub(super) async fn make(client: &Client, url: String, owner: Option<Name>) -> Result<(Forge, String)> {
    let site = if url.contains("://") { url.clone() } else { format!("https://{url}") }
        .trim_end_matches('/')
        .to_owned();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let secret = || keys::random_secret::<16>().map(|bytes| keys::sha256_hex(&bytes)[..32].to_owned());
    let (path, state) = (format!("/{}", secret()?), secret()?);
    let page = format!("http://{}{path}", listener.local_addr()?);
    let manifest = json!({
        "name": format!("muster-{}", &random_id()[..6]),
        "url": site,
        "redirect_url": format!("{page}/done"),
        "public": false,
        "default_permissions": {
            "contents": "write", "pull_requests": "write", "issues": "write", "checks": "write", "workflows": "write",
            "statuses": "read", "actions": "read", "metadata": "read",
        },
    });
    let of_owner = owner.map(|owner| format!("/organizations/{owner}")).unwrap_or_default();
    let form = format!(
        r#"<form method="post" action="{}"><input type="hidden" name="manifest" value="{}"><button>Make the App on GitHub</button></form>"#,
        escaped(&format!("{site}{of_owner}/settings/apps/new?state={state}")),
        escaped(&manifest.to_string())
    );
    output::say("open this page in a browser on this machine; GitHub then lets you name the App:");
    output::line(&page)?;
    browser::open(&page);
    let serve = async {
        loop {
            let (mut browser, _) = listener.accept().await?;
            let Some(target) = requested(&mut browser).await else { continue };
            let query = target.strip_prefix(&format!("{path}/done?")).unwrap_or_default();
            let given =
                |name: &str| query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
            match given("code").filter(|_| given("state") == Some(&state)) {
                Some(code) => return anyhow::Ok((browser, code.to_owned())),
                None if target == path => answer(&mut browser, "200 OK", &form).await,
                None => answer(&mut browser, "404 Not Found", "").await,
            }
        }
    };
    let (mut browser, code) = tokio::time::timeout(DEADLINE, serve)
        .await
        .context("no App was made within an hour; run this again")??;
    let request =
        AddForgeRequest { url, kind: "github".to_owned(), app_code: Some(code), ..Default::default() };
    let forge = super::send_forge(client, request).await;
    let Ok(forge) = forge else {
        answer(
            &mut browser,
            "502 Bad Gateway",
            "The hub could not take the App over. The terminal says why.",
        )
        .await;
        return forge.map(|forge| (forge, String::new()));
    };
    let is_cloud = site.ends_with("//github.com") || site.ends_with(".ghe.com");
    let install = format!(
        "{site}/{}/{}/installations/new",
        if is_cloud { "apps" } else { "github-apps" },
        forge.account.trim_end_matches("[bot]")
    );
    answer(
        &mut browser,
        "200 OK",
        &format!(
            r#"The hub has the App. Now <a href="{}">install it on your repositories</a>."#,
            escaped(&install)
        ),
    )
    .await;
    Ok((forge, install))
}
