//! A scratch repository for one fetch. It borrows the objects that the hub has, and shares nothing with other
//! fetches, so a slow remote holds up nobody else.

use super::Repositories;
use super::addresses::{self, NamedAddresses};
use crate::repos::forge::Connection;
use crate::storage::db::StoreError;
use anyhow::{Context, Result, bail};
use muster_common::Error;
use muster_common::base::ids::{BranchName, CommitId, RepositoryId};
use muster_common::base::text::quoted;
use muster_common::base::wire;
use muster_common::git::export::{self, Missing, Receiver};
use muster_common::git::objects;
use muster_common::git::program::Git;
use std::path::{Path, PathBuf};
use tempfile::{NamedTempFile, TempDir};

/// ssh with none of the hub user's keys, agent or configuration.
const ANONYMOUS_SSH: &str = "ssh -F none -o BatchMode=yes -o PubkeyAuthentication=no -o GSSAPIAuthentication=no \
    -o HostbasedAuthentication=no -o ConnectTimeout=20";
/// What an anonymous fetch keeps of the hub's environment: how to find git, a proxy and trusted roots.
const KEPT_VARIABLES: [&str; 9] = [
    "PATH",
    "HTTPS_PROXY",
    "https_proxy",
    "NO_PROXY",
    "no_proxy",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "GIT_SSL_CAINFO",
    "GIT_SSL_CAPATH",
];
/// The option that gives a command of [`git_for`] its remote.
pub(super) const ORIGIN: &str = "--config-env=remote.origin.url=MUSTER_REMOTE_URL";
pub(super) const STALL: [&str; 4] = ["-c", "http.lowSpeedLimit=1", "-c", "http.lowSpeedTime=60"];
const MAX_TIPS: usize = 32;

/// With whose rights the hub fetches.
#[derive(Clone, Copy)]
pub(super) enum Login<'a> {
    Anonymous,
    /// The hub user's own git configuration and keys.
    Own,
    Forge(&'a Connection),
}

pub(super) struct ScratchClone<'a> {
    _folder: TempDir,
    pub git: Git,
    pub url: String,
    pub login: Login<'a>,
}

pub(super) fn git_for(folder: &Path, url: &str, login: Login<'_>) -> Git {
    let mut git = Git::in_folder(folder);
    if !matches!(login, Login::Own) {
        // The hub user's configuration could also rewrite the URL or trace a token.
        let others = std::env::vars_os().filter(|(name, _)| !KEPT_VARIABLES.iter().any(|kept| name == kept));
        git = (others.fold(git, |git, (name, _)| git.without_env(name)))
            .with_env("HOME", "/dev/null")
            .with_env("GIT_CONFIG_NOSYSTEM", "1")
            .with_env("GIT_ALLOW_PROTOCOL", "https:ssh")
            .with_env("GIT_SSH_COMMAND", ANONYMOUS_SSH);
    }
    // The URL may hold a password, so it goes neither on a command line nor into a file.
    let git = git.with_env("GIT_DIR", folder).with_env("MUSTER_REMOTE_URL", url);
    match login {
        Login::Forge(forge) => forge.authorise(git),
        Login::Anonymous | Login::Own => git,
    }
}

impl Repositories {
    /// The latest commits that were fetched, which tell a remote what it need not send again.
    fn tips_file(&self, id: &RepositoryId) -> PathBuf {
        self.cache.join(id.as_str()).join("tips")
    }

    fn tips(&self, id: &RepositoryId) -> Vec<CommitId> {
        std::fs::read_to_string(self.tips_file(id))
            .unwrap_or_default()
            .lines()
            .filter_map(|line| line.parse().ok())
            .collect()
    }

    pub(super) async fn scratch_clone<'a>(
        &self,
        id: &RepositoryId,
        url: &str,
        login: Login<'a>,
    ) -> Result<ScratchClone<'a>, Error> {
        let (folder, tips) = (self.scratch()?, self.find_commits(id, self.tips(id)).await?);
        let (cache, _) = self.cache(id).await?;
        // A shallow repository would stay so if it lent its commits.
        let (borrowed, tips) = if cache.shallow().is_empty() {
            (vec![cache.objects.as_path()], tips)
        } else {
            Default::default()
        };
        objects::create_borrowing_repository(folder.path(), &borrowed, &[]).map_err(StoreError::failed)?;
        let refs: String = tips.iter().map(|tip| format!("{tip} refs/muster/known/{tip}\n")).collect();
        std::fs::write(folder.path().join("packed-refs"), refs).map_err(StoreError::from)?;
        std::fs::write(
            folder.path().join("config"),
            "[core]\n\tbare = true\n[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n",
        )
        .map_err(StoreError::from)?;
        Ok(ScratchClone {
            git: git_for(folder.path(), url, login),
            _folder: folder,
            url: url.to_owned(),
            login,
        })
    }

    /// Adds a commit of the clone to the repository.
    pub(super) async fn import(&self, id: &RepositoryId, git: &Git, commit: &CommitId) -> Result<(), Error> {
        let (cache, _) = self.cache(id).await?;
        let receiver = Receiver { is_empty: cache.newest.is_none(), shallow: cache.shallow() };
        let find = |commits| async move { Ok(self.find_commits(id, commits).await?) };
        let packed = async {
            let Some(missing) = Missing::negotiate(git, commit, &receiver, find).await? else {
                return Ok(None);
            };
            let (file, path) = NamedTempFile::new_in(self.blobs.incoming())?.into_parts();
            missing.write_pack(git, file).await?;
            anyhow::Ok(Some((path, export::shallow_boundaries(git).await?)))
        };
        if let Some((pack, shallow)) = packed.await.map_err(StoreError::failed)? {
            self.add_shared(id, pack, commit.clone(), shallow).await?;
        }
        let earlier = self.tips(id).into_iter().filter(|tip| tip != commit).take(MAX_TIPS);
        // Losing this only makes the next fetch longer.
        let _ = std::fs::write(
            self.tips_file(id),
            wire::strings([commit.clone()].into_iter().chain(earlier)).join("\n"),
        );
        Ok(())
    }
}

impl ScratchClone<'_> {
    /// Holds an anonymous fetch to the addresses that were checked. git then follows no redirect by itself.
    pub(super) async fn pin(&mut self, named: &NamedAddresses) -> Result<()> {
        let Login::Anonymous = self.login else { return Ok(()) };
        let url = addresses::parse(&self.url)?;
        let (host, allowed) = (url.host_str().unwrap_or_default(), named.resolve(&url).await?);
        let mut git = git_for(self.git.folder(), &self.url, self.login);
        let mut settings = vec![("http.followRedirects", "false".to_owned())];
        if let Some(first) = allowed.first() {
            let listed: Vec<_> = allowed
                .iter()
                .map(|address| {
                    address.to_string().rsplit_once(':').map_or(String::new(), |(ip, _)| ip.to_owned())
                })
                .collect();
            settings.extend(
                (!host.starts_with('[')).then(|| {
                    ("http.curloptResolve", format!("{host}:{}:{}", first.port(), listed.join(",")))
                }),
            );
            let known_as = url.port().map_or(host.to_owned(), |port| format!("[{host}]:{port}"));
            git = git.with_env(
                "GIT_SSH_COMMAND",
                format!("{ANONYMOUS_SSH} -o HostName={} -o 'HostKeyAlias={known_as}'", first.ip()),
            );
        }
        self.git = git.with_settings(&settings);
        Ok(())
    }

    pub(super) async fn run(&self, arguments: &[&str]) -> Result<String> {
        self.git.run(&[&[ORIGIN][..], &STALL, arguments].concat()).await
    }

    async fn fetch_refs(&self, with_tags: bool, refspecs: &[&str]) -> Result<()> {
        let tags = if with_tags { &[][..] } else { &["--no-tags"] };
        self.run(&[&["fetch", "--quiet", "--update-shallow"], tags, &["origin"], refspecs].concat())
            .await
            .map(drop)
    }

    async fn commit(&self, name: &str) -> Result<Option<CommitId>> {
        Ok(wire::parse_optional(
            self.git.ask(&["rev-parse", "--verify", "--quiet", &format!("{name}^{{commit}}")]).await?,
        )?)
    }

    /// `None` if the remote has no such branch.
    pub(super) async fn fetch_branch(
        &self,
        branch: &BranchName,
        with_tags: bool,
    ) -> Result<Option<CommitId>> {
        match self.fetch_refs(with_tags, &[&format!("+refs/heads/{branch}:refs/muster/branch")]).await {
            Err(error) if error.to_string().contains("couldn't find remote ref") => Ok(None),
            fetched => fetched.map(|()| self.commit("refs/muster/branch"))?.await,
        }
    }

    pub(super) async fn default_branch(&self) -> Result<Option<BranchName>> {
        let listed = self.run(&["ls-remote", "--symref", "origin", "HEAD"]).await?;
        Ok(listed
            .lines()
            .find_map(|line| line.strip_prefix("ref: refs/heads/")?.strip_suffix("\tHEAD")?.parse().ok()))
    }

    /// A branch, a tag or a commit, with the tags that it reaches.
    pub(super) async fn fetch(&self, reference: &str) -> Result<CommitId> {
        let is_plain = |character: char| !character.is_control() && !" :*+\\".contains(character);
        if reference.is_empty() || reference.starts_with('-') || !reference.chars().all(is_plain) {
            bail!("{} is not a branch, tag or commit", quoted(reference));
        }
        let name = match self.fetch_refs(true, &[&format!("+{reference}:refs/muster/wanted")]).await {
            Ok(()) => "refs/muster/wanted",
            // Perhaps an abbreviated commit, or something like `main~2`, which only a local look-up understands.
            Err(error)
                if ["remote ref", "refspec", "unadvertised", "not our ref"]
                    .iter()
                    .any(|words| error.to_string().contains(words)) =>
            {
                self.fetch_refs(true, &["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"]).await?;
                reference
            }
            Err(error) => return Err(error),
        };
        self.commit(name)
            .await?
            .with_context(|| format!("it has no branch, tag or commit {}", quoted(reference)))
    }
}
