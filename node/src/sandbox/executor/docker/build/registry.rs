//! Downloads a devcontainer's feature, from an OCI registry or as an archive at a URL.

use super::context::{Content, EXECUTABLE, Entry, FILE, FOLDER, LINK};
use crate::sandbox::executor::docker::login::Login;
use anyhow::{Context, Result, bail, ensure};
use muster_common::base::keys;
use muster_common::base::text::quoted;
use reqwest::header::{ACCEPT, WWW_AUTHENTICATE};
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use serde_json::Value;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, PathBuf};
use std::time::Duration;

const MAX_ARCHIVE: usize = 32 << 20;
const MAX_ANSWER: usize = 1 << 20;
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

pub(super) async fn download(reference: &str, extra_ca: &[PathBuf]) -> Result<Vec<Entry>> {
    let roots =
        keys::read_extra_ca(extra_ca)?.into_iter().chain(rustls_native_certs::load_native_certs().certs);
    let client = Client::builder()
        .tls_backend_preconfigured(keys::client_config(roots)?)
        .timeout(Duration::from_secs(120));
    if reference.starts_with("https://") {
        return unpack(
            &body(client.https_only(true).build()?.get(reference).send().await?, MAX_ARCHIVE).await?,
        );
    }
    muster_common::job::spec::check_image(reference)?;
    let (registry, rest) = reference
        .split_once('/')
        .context("write it with its registry, as in example.com/team/features/tool:1")?;
    let (name, version) = rest.split_once('@').or_else(|| rest.rsplit_once(':')).unwrap_or((rest, "latest"));
    // The engine too takes a registry on its own machine to have no TLS.
    let is_local = muster_common::network::is_loopback(registry.split(':').next().unwrap_or(registry));
    let (client, scheme) =
        if is_local { (client.no_proxy(), "http") } else { (client.https_only(true), "https") };
    let (name, client) = (name.split(':').next().unwrap_or(name).to_lowercase(), client.build()?);
    let get =
        |what: &str| client.get(format!("{scheme}://{registry}/v2/{name}/{what}")).header(ACCEPT, MANIFEST);

    let mut answer = get(&format!("manifests/{version}")).send().await?;
    let access = Access::after(&answer, &client, Login::for_image(reference).await).await?;
    if answer.status() == StatusCode::UNAUTHORIZED {
        answer = access.add_to(get(&format!("manifests/{version}"))).send().await?;
    }
    let manifest = body(answer, MAX_ANSWER).await?;
    let has_digest =
        |bytes: &[u8], digest: &str| digest.strip_prefix("sha256:") == Some(&keys::sha256_hex(bytes));
    ensure!(
        !version.contains(':') || has_digest(&manifest, version),
        "the registry sent another manifest than {version}"
    );
    let manifest: Value = serde_json::from_slice(&manifest).context("the registry sent no manifest")?;
    let digest = manifest["layers"][0]["digest"]
        .as_str()
        .filter(|digest| !digest.contains('/'))
        .context("its manifest names no archive")?;
    let archive = body(access.add_to(get(&format!("blobs/{digest}"))).send().await?, MAX_ARCHIVE).await?;
    ensure!(has_digest(&archive, digest), "its archive does not have the digest in its manifest");
    unpack(&archive)
}

enum Access {
    Open,
    Password(String, String),
    Token(String),
}

impl Access {
    /// Answers the challenge in a refusal, with the node's login for that registry if it has one.
    async fn after(answer: &Response, client: &Client, login: Login) -> Result<Self> {
        let challenge = answer.headers().get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
        let Some(challenge) = challenge.filter(|_| answer.status() == StatusCode::UNAUTHORIZED) else {
            return Ok(Self::Open);
        };
        let credentials = login.credentials().and_then(|login| login.username.zip(login.password));
        let own = credentials.map_or(Self::Open, |(name, password)| Self::Password(name, password));
        let parameter = |name: &str| Some(challenge.split_once(&format!("{name}=\""))?.1.split_once('"')?.0);
        let Some(realm) = parameter("realm").filter(|_| challenge.to_lowercase().starts_with("bearer"))
        else {
            return Ok(own);
        };
        let asked = ["service", "scope"].into_iter().filter_map(|name| Some((name, parameter(name)?)));
        let granted = own.add_to(client.get(reqwest::Url::parse_with_params(realm, asked)?)).send().await?;
        let granted: Value = serde_json::from_slice(&body(granted, MAX_ANSWER).await?)
            .context("the registry sent no token")?;
        Ok(Self::Token(
            granted["token"]
                .as_str()
                .or(granted["access_token"].as_str())
                .context("the registry sent no token")?
                .to_owned(),
        ))
    }

    fn add_to(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::Open => request,
            Self::Password(name, password) => request.basic_auth(name, Some(password)),
            Self::Token(token) => request.bearer_auth(token),
        }
    }
}

async fn body(mut answer: Response, most: usize) -> Result<Vec<u8>> {
    ensure!(
        answer.status().is_success(),
        "the server answered {}; check its name, and the node's `docker login`",
        answer.status()
    );
    let mut bytes = Vec::new();
    while let Some(piece) = answer.chunk().await? {
        bytes.extend(piece);
        ensure!(bytes.len() <= most, "it is larger than {} MiB", most >> 20);
    }
    Ok(bytes)
}

/// A registry holds a plain tar archive, and a URL a compressed one.
fn unpack(archive: &[u8]) -> Result<Vec<Entry>> {
    let plain: Box<dyn Read> = if archive.starts_with(&[0x1f, 0x8b]) {
        Box::new(flate2::read::GzDecoder::new(archive))
    } else {
        Box::new(archive)
    };
    let mut entries = Vec::new();
    for file in tar::Archive::new(plain.take(MAX_ARCHIVE as u64)).entries()? {
        let mut file = file.context("it is not a tar archive of at most 32 MiB")?;
        let path: PathBuf = file.path()?.components().filter(|part| *part != Component::CurDir).collect();
        if !path.components().all(|part| matches!(part, Component::Normal(_))) {
            bail!("its archive holds the path {}", quoted(&path.to_string_lossy()));
        }
        let (header, mut bytes) =
            (file.header().clone(), file.link_name_bytes().unwrap_or_default().into_owned());
        let mode = match header.entry_type() {
            _ if path.as_os_str().is_empty() => continue,
            tar::EntryType::Directory => FOLDER,
            tar::EntryType::Symlink => LINK,
            tar::EntryType::Regular => file
                .read_to_end(&mut bytes)
                .and(header.mode())
                .map(|mode| if mode & 0o100 == 0 { FILE } else { EXECUTABLE })?,
            _ => continue,
        };
        entries.push(Entry {
            path: path.as_os_str().as_bytes().to_vec(),
            mode,
            content: Content::Bytes(bytes),
        });
    }
    Ok(entries)
}
