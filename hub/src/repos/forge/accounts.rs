//! The forges that an admin has added, and their tokens, which leave this module only in a request to their forge.

use super::app::{App, Installed};
use super::gitea::Gitea;
use super::github::Github;
use super::gitlab::Gitlab;
use super::http::{self, Api, Token, unless};
use super::limits::Limits;
use super::rows::ForgeRow;
use super::{Forge, ForgeUrl, ProjectPath};
use crate::access::audit::{AuditTarget, valid_word};
use crate::access::{Action, Actor, Resource, authorize};
use crate::repos::rows::RepositoryRow;
use crate::storage::Db;
use crate::storage::db::StoreError;
use jiff::SignedDuration;
use muster_common::Error;

use muster_common::base::sealing::SealingKey;
use muster_common::base::{files, keys, wire};
use muster_common::git::program::Git;
use muster_common::job::publish::ForgeKind;
use muster_proto::v1 as proto;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::sync::OnceCell;

/// An App's token must outlast the longest push.
const LEAST_TIME_LEFT: SignedDuration = SignedDuration::from_mins(20);

/// A forge, and the installation of an App there.
type Limited = (ForgeUrl, Option<u64>);

pub(crate) struct Forges {
    pub(super) db: Db,
    master_key: Arc<SealingKey>,
    extra_roots: Vec<CertificateDer<'static>>,
    /// Where the roots are written for git, if there are extra ones.
    roots_file: Option<PathBuf>,
    /// Made when it is first needed, since reading the system's roots takes a while.
    client: OnceCell<reqwest::Client>,
    limits: Mutex<HashMap<Limited, Arc<Limits>>>,
    app_tokens: Mutex<HashMap<(ForgeUrl, String), Installed>>,
}

/// One forge, as the token's account.
pub(crate) struct Connection {
    pub forge: Box<dyn Forge>,
    pub account: String,
    pub is_app: bool,
    api: Api,
    roots_file: Option<PathBuf>,
}

/// Authenticated with the token, so that editing the database cannot send it to another host.
fn purpose(url: &ForgeUrl) -> String {
    format!("token for {url}")
}

fn forge_of(kind: ForgeKind, api: Api, is_app: bool) -> Box<dyn Forge> {
    match kind {
        ForgeKind::Github => Box::new(Github::new(api, is_app)),
        ForgeKind::Gitlab => Box::new(Gitlab(api)),
        ForgeKind::Gitea | ForgeKind::Forgejo => Box::new(Gitea(api)),
    }
}

impl Forges {
    pub(crate) fn new(
        hub_folder: &Path,
        db: Db,
        master_key: Arc<SealingKey>,
        extra_ca: &[PathBuf],
    ) -> anyhow::Result<Self> {
        let extra_roots = keys::read_extra_ca(extra_ca)?;
        let roots_file = (!extra_roots.is_empty()).then(|| hub_folder.join("forge-roots.pem"));
        Ok(Self {
            db,
            master_key,
            extra_roots,
            roots_file,
            client: OnceCell::new(),
            limits: Mutex::default(),
            app_tokens: Mutex::default(),
        })
    }

    /// Stores the token if the forge takes it.
    pub(crate) async fn add(
        &self,
        caller: &Actor,
        request: proto::AddForgeRequest,
    ) -> Result<proto::AddForgeResponse, Error> {
        let target = AuditTarget::valid::<ForgeUrl>(&request.url).with("kind", valid_word(&request.kind));
        caller
            .audited(Action::AddForge, target, async {
                let (row, warnings) = self.check_and_save(request, caller).await?;
                tracing::info!(forge = %row.url, by = %caller.name, "added");
                Ok(proto::AddForgeResponse { forge: Some(row.into()), warnings })
            })
            .await
    }

    pub(crate) async fn list(&self, caller: &Actor) -> Result<Vec<proto::Forge>, Error> {
        authorize(caller, Action::ReadAdministration, Resource::Hub)?;
        Ok(self.rows().await?.into_iter().map(Into::into).collect())
    }

    pub(crate) async fn remove(&self, caller: &Actor, url: &str) -> Result<(), Error> {
        caller
            .audited(Action::RemoveForge, AuditTarget::valid::<ForgeUrl>(url), async {
                let url = url.parse()?;
                self.delete(&url).await?;
                tracing::info!(forge = %url, by = %caller.name, "removed");
                Ok(())
            })
            .await
    }

    /// Returns warnings too.
    async fn check_and_save(
        &self,
        request: proto::AddForgeRequest,
        caller: &Actor,
    ) -> Result<(ForgeRow, Vec<String>), Error> {
        let (url, kind) = (request.url.parse()?, wire::word(&request.kind, "kind of forge")?);
        muster_common::require!(
            kind == ForgeKind::Github || (request.app_id.is_none() && request.app_code.is_none()),
            "only GitHub has Apps; give this forge a token"
        );
        // Another token has other limits.
        let api = Api { limits: Arc::default(), ..self.api(&url, Token::pending(), None).await? };
        let app = match &request.app_code {
            Some(code) => Some(App::from_code(&api, code).await?),
            None => request.app_id.map(|id| App { id, pem: request.token.clone() }),
        };
        let (account, secret) = match &app {
            Some(app) => (app.account(&api).await?, &app.pem),
            None => {
                let api = Api { token: Token::new(request.token.clone())?, ..api };
                (forge_of(kind, api, false).account().await?, &request.token)
            }
        };
        let row = ForgeRow {
            sealed_token: self
                .master_key
                .seal(&purpose(&url), secret.as_bytes())
                .map_err(StoreError::failed)?,
            url,
            kind,
            account: account.login,
            app_id: app.as_ref().map(|app| app.id),
            added_by: caller.name.clone(),
            added_at: crate::clock::now().as_millisecond(),
        };
        self.save(&row).await?;
        self.limits.lock().retain(|(url, _), _| *url != row.url);
        self.app_tokens.lock().retain(|(url, _), _| *url != row.url);
        Ok((row, account.warnings))
    }

    /// The forge that a repository is on, and its path there. `None` unless an admin has added both.
    pub(crate) async fn of(
        &self,
        repository: &RepositoryRow,
        is_polling: bool,
    ) -> Result<Option<(Connection, ProjectPath)>, Error> {
        let Some((row, path)) = self.row_of(repository).await? else { return Ok(None) };
        let token = self.master_key.unseal(&purpose(&row.url), &row.sealed_token);
        let token = token.and_then(|bytes| String::from_utf8(bytes).ok()).ok_or_else(|| {
            Error::refused(format!(
                "the token for {0} cannot be decrypted; give it again: muster forge add {0}",
                row.url
            ))
        })?;
        let (path, is_app) = (path.parse()?, row.app_id.is_some());
        let api = match row.app_id {
            Some(id) => self.as_app(&row.url, App { id, pem: token }, &path).await?,
            None => self.api(&row.url, Token::new(token)?, None).await?,
        };
        let api = Api { is_polling, ..api };
        let (forge, account) = (forge_of(row.kind, api.clone(), is_app), row.account.clone());
        Ok(Some((Connection { forge, account, is_app, api, roots_file: self.roots_file.clone() }, path)))
    }

    pub(crate) async fn row_of<'a>(
        &self,
        repository: &'a RepositoryRow,
    ) -> Result<Option<(ForgeRow, &'a str)>, Error> {
        let Some(canonical) = repository.forge_address() else { return Ok(None) };
        let on_it = self
            .rows()
            .await?
            .into_iter()
            .filter_map(|row| row.url.path_of(canonical).map(|path| (row, path)));
        Ok(on_it.min_by_key(|(_, path)| path.len()))
    }

    async fn as_app(&self, url: &ForgeUrl, app: App, project: &ProjectPath) -> Result<Api, Error> {
        let key = (url.clone(), project.to_string());
        let known = self.app_tokens.lock().get(&key).cloned();
        let installed = match known.filter(|known| known.expires_at > crate::clock::now() + LEAST_TIME_LEFT) {
            Some(known) => known,
            None => app.token_for(&self.api(url, Token::pending(), None).await?, project).await?,
        };
        self.app_tokens.lock().insert(key, installed.clone());
        self.api(url, installed.token, Some(installed.installation)).await
    }

    async fn api(&self, url: &ForgeUrl, token: Token, installation: Option<u64>) -> Result<Api, Error> {
        let client = self.http_client().await?.clone();
        let limits = self.limits.lock().entry((url.clone(), installation)).or_default().clone();
        Ok(Api { client, forge: url.clone(), token, limits, is_polling: false })
    }

    /// It trusts `extra_ca`, and follows no redirect. Webhooks use it too.
    pub(crate) async fn http_client(&self) -> Result<&reqwest::Client, StoreError> {
        self.client.get_or_try_init(async || self.make_client()).await.map_err(StoreError::failed)
    }

    /// What the hub trusts when it fetches for git, whose own setting adds to the rest.
    pub(crate) fn git_tls(&self) -> anyhow::Result<rustls::ClientConfig> {
        let of_git =
            keys::read_extra_ca(&Vec::from_iter(std::env::var_os("GIT_SSL_CAINFO").map(PathBuf::from)))
                .unwrap_or_default();
        keys::client_config(
            [self.extra_roots.clone(), of_git, rustls_native_certs::load_native_certs().certs].concat(),
        )
    }

    fn make_client(&self) -> anyhow::Result<reqwest::Client> {
        let trusted = [self.extra_roots.clone(), rustls_native_certs::load_native_certs().certs].concat();
        if let Some(file) = &self.roots_file {
            let pem: String = trusted.iter().map(|root| keys::certificate_pem(root)).collect();
            files::write_durably(file, pem.as_bytes())?;
        }
        Ok(http::client(keys::client_config(trusted)?)?)
    }
}

impl Connection {
    pub(crate) fn url(&self) -> &ForgeUrl {
        &self.api.forge
    }

    pub(crate) fn git_url(&self, project: &ProjectPath) -> String {
        format!("{}/{project}.git", self.api.forge)
    }

    pub(crate) fn basic(&self) -> String {
        self.api.token.basic(if self.is_app { "x-access-token" } else { &self.account })
    }

    /// Gives git the token in its environment, and has it follow no redirect.
    pub(crate) fn authorise(&self, git: Git) -> Git {
        let header = format!("http.{}/.extraHeader", self.api.forge);
        let settings = [
            ("http.followRedirects", "false".to_owned()),
            (&header, format!("Authorization: Basic {}", self.basic())),
        ];
        let git = git.with_env("GIT_ALLOW_PROTOCOL", "https:http").with_settings(&settings);
        self.roots_file.iter().fold(git, |git, file| git.with_env("GIT_SSL_CAINFO", file))
    }

    /// For git's messages, which repeat what the forge says.
    pub(crate) fn without_token(&self, text: &str) -> String {
        text.replace(self.api.token.reveal(), "[token]").replace(&self.basic(), "[token]")
    }

    /// Makes the first request of a push. That tells of the token's own rights, where an API tells of its account's.
    pub(crate) async fn token_may_push(&self, project: &ProjectPath) -> Result<bool, Error> {
        let url = format!("{}/info/refs?service=git-receive-pack", self.git_url(project));
        let answer = self.api.request(reqwest::Method::GET, &url, &format!("Basic {}", self.basic())).await;
        Ok(unless(&[401, 403, 404], answer)?.is_some())
    }
}
