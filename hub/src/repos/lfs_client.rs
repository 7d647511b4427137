//! Downloads and uploads Git LFS objects. git-lfs cannot be kept from the addresses that a server's answer names, so the hub
//! speaks the batch API itself.

use super::addresses::{self, NamedAddresses};
use super::clone::{Login, ScratchClone};
use crate::repos::forge::Forges;
use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use muster_common::base::ids::LfsId;
use muster_common::base::text::{one_line, shorten};
use muster_common::git::lfs::Pointer;
use muster_common::git::transfer::Incoming;
use percent_encoding::percent_decode_str;
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, LOCATION};
use reqwest::{Client, Method, Response, StatusCode, Url};
use serde::Deserialize;
use serde_json::json;
use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;
use tempfile::TempPath;

pub(super) const MAX_BATCH: usize = 100;
const MAX_ANSWER_BYTES: usize = 4 << 20;
const MAX_REDIRECTS: usize = 5;
const MEDIA_TYPE: &str = "application/vnd.git-lfs+json";

/// Requests that go only to public addresses and to named ones.
pub(super) struct Http<'a> {
    forges: &'a Forges,
    pub named: NamedAddresses,
    /// By origin, each held to the addresses that were checked for it.
    clients: tokio::sync::Mutex<HashMap<(String, Duration), Client>>,
}

/// A URL, and the headers to send there.
#[derive(Deserialize)]
pub(super) struct Link {
    href: String,
    #[serde(default)]
    header: Option<HashMap<String, String>>,
}

#[derive(Deserialize)]
struct Batch {
    objects: Vec<Offer>,
}

#[derive(Deserialize)]
struct Offer {
    oid: String,
    actions: Option<Links>,
    error: Option<serde_json::Value>,
}

/// By what each is for: `download`, `upload` or `verify`.
pub(super) type Links = HashMap<String, Link>;

#[derive(Debug, thiserror::Error)]
#[error("its server answered {0}")]
struct Answered(StatusCode);

/// Whether another try may go better.
pub(super) fn is_passing(error: &anyhow::Error) -> bool {
    let is_busy =
        |Answered(status): &Answered| status.is_server_error() || *status == StatusCode::TOO_MANY_REQUESTS;
    error.is::<reqwest::Error>() || error.downcast_ref().is_some_and(is_busy)
}

fn require_success(response: &Response) -> Result<(), Answered> {
    if response.status().is_success() { Ok(()) } else { Err(Answered(response.status())) }
}

impl Link {
    fn parts(&self) -> Result<(Url, HeaderMap)> {
        Ok((
            Url::parse(&self.href).context("its server names an invalid URL")?,
            (&self.header.clone().unwrap_or_default()).try_into()?,
        ))
    }
}

impl<'a> Http<'a> {
    pub(super) fn new(forges: &'a Forges, named: NamedAddresses) -> Self {
        Self { forges, named, clients: Default::default() }
    }

    async fn client_with(&self, url: &Url, read_timeout: Duration) -> Result<Client> {
        let (mut clients, origin) =
            (self.clients.lock().await, (url.origin().ascii_serialization(), read_timeout));
        if let Some(client) = clients.get(&origin) {
            return Ok(client.clone());
        }
        let mut builder = Client::builder()
            .tls_backend_preconfigured(self.forges.git_tls()?)
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(20))
            .read_timeout(read_timeout)
            .user_agent(concat!("git-lfs (muster/", env!("CARGO_PKG_VERSION"), ")"));
        if let allowed @ [_, ..] = &self.named.resolve(url).await?[..] {
            builder = builder.resolve_to_addrs(url.host_str().unwrap_or_default(), allowed);
        }
        Ok(clients.entry(origin).or_insert(builder.build()?).clone())
    }

    /// Follows redirects. A login does not follow one to another origin.
    async fn send(
        &self,
        method: Method,
        mut url: Url,
        mut headers: HeaderMap,
        body: String,
    ) -> Result<Response> {
        for _ in 0..=MAX_REDIRECTS {
            let request = self
                .client_with(&url, Duration::from_secs(60))
                .await?
                .request(method.clone(), url.clone())
                .headers(headers.clone());
            let request = if body.is_empty() { request } else { request.body(body.clone()) };
            // A URL may hold a signature that is as good as a login.
            let response = request.send().await.map_err(reqwest::Error::without_url)?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            let Some(location) = location else { return Ok(response) };
            let next = url.join(location.to_str()?)?;
            ensure!(
                next.scheme() == "https" || url.scheme() == "http",
                "its server redirects from https to plain http"
            );
            if next.origin() != url.origin() {
                headers.remove(AUTHORIZATION);
            }
            url = next;
        }
        bail!("its server redirects too often")
    }

    /// The URL to which a repository has moved.
    pub(super) async fn new_place_of(&self, remote: &str) -> Result<String> {
        const FIRST_REQUEST: &str = "/info/refs?service=git-upload-pack";
        let url = Url::parse(&format!("{}{FIRST_REQUEST}", remote.trim_end_matches('/')))?;
        let response = self.send(Method::GET, url, HeaderMap::new(), String::new()).await?;
        Ok(response
            .url()
            .as_str()
            .strip_suffix(FIRST_REQUEST)
            .context("it redirects to something that is not a repository")?
            .to_owned())
    }

    /// Where each object can be downloaded if the server has it, or uploaded if it has not.
    pub(super) async fn batch(
        &self,
        clone: &ScratchClone<'_>,
        operation: &str,
        pointers: &[Pointer],
    ) -> Result<HashMap<LfsId, Links>> {
        let (server, mut headers) = server_of(clone).await?;
        let url = Url::parse(&format!("{}/objects/batch", server.as_str().trim_end_matches('/')))?;
        headers.extend(
            [ACCEPT, CONTENT_TYPE].map(|name| (name, reqwest::header::HeaderValue::from_static(MEDIA_TYPE))),
        );
        let objects: Vec<_> =
            pointers.iter().map(|pointer| json!({"oid": pointer.object, "size": pointer.size})).collect();
        let body = json!({"operation": operation, "transfers": ["basic"], "objects": objects}).to_string();
        let mut response = self.send(Method::POST, url.clone(), headers.clone(), body.clone()).await?;
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(login) = own_login(clone, &url).await
        {
            headers.insert(AUTHORIZATION, login.parse()?);
            response = self.send(Method::POST, url.clone(), headers.clone(), body).await?;
        }
        let (status, mut answer) = (response.status(), Vec::new());
        while let Some(piece) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            ensure!(answer.len() + piece.len() <= MAX_ANSWER_BYTES, "its server's answer is too long");
            answer.extend(piece);
        }
        if !status.is_success() {
            return Err(anyhow::anyhow!(one_line(&shorten(&String::from_utf8_lossy(&answer), 200)))
                .context(Answered(status)));
        }
        let Batch { objects } =
            serde_json::from_slice(&answer).context("its server's answer cannot be read")?;
        if let Some(error) =
            objects.iter().find_map(|offer| offer.error.as_ref()).filter(|_| operation == "upload")
        {
            bail!("its server refuses one: {}", one_line(&shorten(&error["message"].to_string(), 200)));
        }
        let link = |Offer { oid, actions, .. }| {
            let mut links = actions?;
            for link in links.values_mut() {
                let given = link.header.get_or_insert_default();
                let has_login = given.keys().any(|name| name.eq_ignore_ascii_case("authorization"));
                if !has_login && Url::parse(&link.href).is_ok_and(|href| href.origin() == url.origin()) {
                    given.extend(headers.get(AUTHORIZATION).and_then(|login| {
                        Some((AUTHORIZATION.to_string(), login.to_str().ok()?.to_owned()))
                    }));
                }
            }
            Some((oid.parse().ok()?, links))
        };
        Ok(objects.into_iter().filter_map(link).collect())
    }

    pub(super) async fn upload(
        &self,
        links: &Links,
        pointer: &Pointer,
        content: crate::storage::blobs::Reader,
    ) -> Result<()> {
        let Some(link) = links.get("upload") else { return Ok(()) };
        let (url, mut headers) = link.parts()?;
        headers.remove(reqwest::header::TRANSFER_ENCODING);
        headers.insert(reqwest::header::CONTENT_LENGTH, pointer.size.into());
        headers.entry(CONTENT_TYPE).or_insert("application/octet-stream".parse()?);
        let body =
            reqwest::Body::wrap_stream(tokio_util::io::ReaderStream::with_capacity(content, 256 << 10));
        // The usual limit on waiting for an answer would count the time that the upload takes.
        let request =
            self.client_with(&url, Duration::from_secs(6 * 3600)).await?.put(url).headers(headers).body(body);
        require_success(&request.send().await.map_err(reqwest::Error::without_url)?)?;
        if let Some(link) = links.get("verify") {
            let (url, mut headers) = link.parts()?;
            headers.insert(CONTENT_TYPE, MEDIA_TYPE.parse()?);
            headers.entry(ACCEPT).or_insert(MEDIA_TYPE.parse()?);
            let body = json!({"oid": pointer.object, "size": pointer.size}).to_string();
            require_success(&self.send(Method::POST, url, headers, body).await?)?;
        }
        Ok(())
    }

    /// The caller checks the file's hash.
    pub(super) async fn download(&self, link: &Link, size: u64, folder: &Path) -> Result<TempPath> {
        let (url, headers) = link.parts()?;
        let mut response = self.send(Method::GET, url, headers, String::new()).await?;
        require_success(&response)?;
        let (mut file, mut left) = (Incoming::new(folder)?, size);
        while let Some(piece) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            left = left.checked_sub(piece.len() as u64).context("its server sent something else")?;
            file.append(&piece).await?;
        }
        Ok(file.finish().await?)
    }
}

fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

/// The remote's Git LFS server, with the login for it.
async fn server_of(clone: &ScratchClone<'_>) -> Result<(Url, HeaderMap)> {
    // The hub user's configuration may rewrite the URL.
    let remote = addresses::parse(&clone.run(&["ls-remote", "--get-url", "origin"]).await?)?;
    let (host, path) =
        (remote.host_str().unwrap_or_default(), remote.path().trim_end_matches('/').trim_end_matches(".git"));
    if remote.scheme() == "ssh" {
        return match ask_over_ssh(clone, &remote).await {
            Some(link) => link.parts(),
            None => Ok((Url::parse(&format!("https://{host}{path}.git/info/lfs"))?, HeaderMap::new())),
        };
    }
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy();
    let login = match clone.login {
        Login::Forge(forge) => Some(format!("Basic {}", forge.basic())),
        _ if remote.username().is_empty() => None,
        _ => Some(basic(&decoded(remote.username()), &decoded(remote.password().unwrap_or_default()))),
    };
    let headers = login
        .map(|login| login.parse().map(|login| (AUTHORIZATION, login)))
        .transpose()?
        .into_iter()
        .collect();
    Ok((Url::parse(&format!("{}{path}.git/info/lfs", remote.origin().ascii_serialization()))?, headers))
}

async fn ask_over_ssh(clone: &ScratchClone<'_>, remote: &Url) -> Option<Link> {
    let Login::Own = clone.login else { return None };
    let configured = clone.git.ask(&["config", "--get", "core.sshCommand"]).await.ok()?;
    let ssh = std::env::var("GIT_SSH_COMMAND")
        .ok()
        .or(configured)
        .or_else(|| std::env::var("GIT_SSH").ok())
        .unwrap_or_else(|| "ssh".to_owned());
    let user = Some(remote.username())
        .filter(|user| !user.is_empty())
        .map(|user| format!("{user}@"))
        .unwrap_or_default();
    let path = if clone.url.contains("://") { remote.path() } else { remote.path().strip_prefix('/')? };
    let (destination, port) =
        (format!("{user}{}", remote.host_str()?), remote.port().map(|port| port.to_string()));
    let command = format!("git-lfs-authenticate {} download", shlex::try_quote(path).ok()?);
    // As an alias it gets git's deadline, and has no terminal to prompt on.
    let alias = format!("alias.lfs-login=!{ssh}");
    let mut arguments = vec!["-c", &alias, "lfs-login"];
    arguments.extend(port.iter().flat_map(|port| ["-p", port]).chain([destination.as_str(), &command]));
    serde_json::from_str(&clone.git.ask(&arguments).await.ok()??).ok()
}

/// From the hub user's credential helpers, or their `.netrc`.
async fn own_login(clone: &ScratchClone<'_>, url: &Url) -> Option<String> {
    let Login::Own = clone.login else { return None };
    if let Ok(filled) = clone.git.run_with_input(&["credential", "fill"], &format!("url={url}\n\n")).await {
        let field = |name| filled.lines().find_map(|line| line.strip_prefix(name));
        return Some(basic(field("username=")?, field("password=")?));
    }
    let netrc = std::fs::read_to_string(std::env::home_dir()?.join(".netrc")).ok()?;
    let words: Vec<_> = netrc.split_whitespace().collect();
    let entry =
        words.split(|word| *word == "machine").find(|entry| entry.first().copied() == url.host_str())?;
    let field = |name| entry.windows(2).find(|pair| pair[0] == name).map(|pair| pair[1]);
    Some(basic(field("login")?, field("password")?))
}
