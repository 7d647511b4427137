//! Offers to publish to the forge of the remote `origin`.

use super::super::{add_forge, kind_by_name};
use crate::checkout::{Checkout, repository};
use crate::client::Client;
use crate::ui::{failure, output, terminal};
use anyhow::Result;
use muster_common::base::wire;
use muster_common::config::settings::values;
use muster_common::fleet::role::Role;
use muster_common::git::url;
use muster_common::job::publish::ForgeKind;
use muster_proto::v1::{ListForgesRequest, SetRepositoryRequest};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Forge {
    pub url: String,
    /// Whether the hub can open this repository's pull requests.
    pub ready: bool,
    /// The commands that would make it so.
    #[serde(skip)]
    pub commands: String,
}

/// The repository's address on the web without its scheme, and whether the hub can tell that from `origin`.
fn web_address(origin: &str) -> Option<(String, bool)> {
    let secured = origin.strip_prefix("http://").map(|rest| format!("https://{rest}"));
    let canonical = url::check_fetchable(secured.as_deref().unwrap_or(origin)).ok()?;
    let (host, path) = canonical.split_once('/')?;
    // The port of an ssh server is not that of its web pages.
    Some(match host.rsplit_once(':').filter(|_| origin.starts_with("ssh://") && !host.ends_with(']')) {
        Some((name, _)) => (format!("{name}/{path}"), false),
        None => (canonical, true),
    })
}

/// `None` if `origin` is on no forge, or the caller is no admin and so cannot see the forges.
pub(super) async fn set_up(client: &Client, checkout: &Checkout, may_ask: bool) -> Result<Option<Forge>> {
    let origin = checkout.git.ask(&["config", "--get", "remote.origin.url"]).await?;
    let address = origin.as_deref().and_then(web_address).filter(|_| client.login.role == Role::Admin);
    let Some((address, is_plain)) = address else { return Ok(None) };
    let id = repository::open(client, None).await?;
    let known = super::repository(client, &id).await?;
    let upstream = (!is_plain && known.upstream.is_none()).then(|| format!("https://{address}"));
    let address = known.upstream.map_or(address, |set| set.trim_start_matches("https://").to_owned());

    let forges = client.publishing().list_forges(ListForgesRequest {}).await?.into_inner().forges;
    let is_on = |forge: &str| {
        forge.split_once("://").is_some_and(|(_, site)| address.starts_with(&format!("{site}/")))
    };
    let (found, host) =
        (forges.into_iter().find(|forge| is_on(&forge.url)), address.split('/').next().unwrap_or_default());
    // The hub sends a token over plain http only within its own machine.
    let plain = format!("http://{host}");
    let is_local =
        origin.is_some_and(|origin| origin.starts_with("http://")) && values::secure_url(&plain).is_ok();
    let site = if is_local { plain } else { format!("https://{host}") };
    let (has_token, url) = (found.is_some(), found.map_or(site, |forge| forge.url));
    let kind = kind_by_name(&url);
    let mut ready = has_token && known.added && upstream.is_none();
    if !ready
        && may_ask
        && terminal::confirm(&format!("Have the hub open this repository's pull requests on {url}?")).await?
        && (has_token || ask_for_token(client, &url, kind).await?)
    {
        let request = SetRepositoryRequest { id, upstream: upstream.clone(), ..Default::default() };
        ready = client.policy().set_repository(request).await?.into_inner().added;
    }
    let quoted = |word: &String| output::command_line(std::slice::from_ref(word));
    let kind = if kind.is_some() { "" } else { " --kind KIND" };
    let add = if has_token { String::new() } else { format!("muster forge add {}{kind} && ", quoted(&url)) };
    let set = upstream.map_or("add".to_owned(), |upstream| format!("set --upstream {}", quoted(&upstream)));
    Ok(Some(Forge { url, ready, commands: format!("{add}muster repo {set}") }))
}

/// Returns whether the hub has one now.
async fn ask_for_token(client: &Client, url: &str, mut kind: Option<ForgeKind>) -> Result<bool> {
    let kind = loop {
        if let Some(kind) = kind {
            break kind;
        }
        let word = terminal::ask("Is it github, gitlab, gitea or forgejo? Press Enter to skip:").await?;
        if word.is_empty() {
            return Ok(false);
        }
        let read = wire::word::<ForgeKind>(&word.to_lowercase(), "kind of forge");
        kind = read.inspect_err(|fault| output::say(&fault.to_string())).ok();
    };
    let (scopes, page) = match kind {
        ForgeKind::Github => ("the scope `repo`", "settings/tokens"),
        ForgeKind::Gitlab => ("the scope `api`", "-/user_settings/personal_access_tokens"),
        ForgeKind::Gitea | ForgeKind::Forgejo => {
            ("the scopes `write:repository`, `write:issue` and `read:user`", "user/settings/applications")
        }
    };
    output::say(&format!(
        "make a token with {scopes}, at {url}/{page}. The hub keeps it, and no job gets it"
    ));
    loop {
        let token = terminal::ask_hidden("Paste the token, or press Enter to skip:").await?;
        if token.is_empty() {
            return Ok(false);
        }
        match add_forge(client, url.to_owned(), kind.to_string(), &token).await {
            Ok(forge) => {
                output::say(&format!("the hub publishes to {} as {}", forge.url, forge.account));
                return Ok(true);
            }
            Err(error) => output::say(&format!("it was not stored: {}", failure::describe(&error))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_web_address_has_no_login_and_no_port_of_ssh() {
        for (origin, expected) in [
            ("git@GitHub.com:team/app.git", Some(("github.com/team/app", true))),
            ("https://me:hush@example.com:3000/team/app", Some(("example.com:3000/team/app", true))),
            ("ssh://git@example.com:2222/team/app.git", Some(("example.com/team/app", false))),
            ("/srv/app.git", None),
            ("http://127.0.0.1:3000/team/app", Some(("127.0.0.1:3000/team/app", true))),
            ("git://example.com/team/app", None),
        ] {
            assert_eq!(
                web_address(origin),
                expected.map(|(address, is_plain)| (address.to_owned(), is_plain))
            );
        }
    }
}
