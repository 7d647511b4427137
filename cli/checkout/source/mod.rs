//! Pins a job's source to a commit, and gets the hub whatever it lacks of it.

mod parts;
mod refs;

use crate::checkout::{self, Checkout};
use crate::client::Client;
use crate::ui::output::{self, Spinner};
use anyhow::Result;
use bytesize::ByteSize;
use muster_common::base::ids::{BranchName, CommitId, PackId};
use muster_common::base::wire;
use muster_common::config::job_file::{DEFAULTS_FILE, Options};
use muster_common::git::export::{self, Missing, Receiver};
use muster_common::git::program::Git;
use muster_common::git::refs::SourceRefs;
use muster_common::git::{transfer, url};
use muster_common::job::companion::{Companion, MAX_COMPANIONS, WantedCompanion};
use muster_common::job::spec::{Snapshot, Source};
use muster_common::{describe, require};
use muster_proto::v1::open_request::Identity;
use muster_proto::v1::{
    FetchRemoteRequest, FetchTargetRequest, FindCommitsRequest, OpenRequest, PackHeader, PushPackRequest,
};
use std::io::Seek;
use std::path::Path;
use tokio::task::JoinHandle;
use tokio_stream::StreamExt;

/// As much of a source as can be settled without a hub.
#[derive(Clone)]
pub(crate) enum ResolvedSource {
    Nothing,
    Remote {
        url: String,
        reference: Option<String>,
    },
    Local {
        checkout: Checkout,
        commit: CommitId,
        base: Option<BranchName>,
        /// With `--dirty`, the paths of `--include`.
        dirty: Option<Vec<String>>,
    },
    /// The target branch, as the repository's forge has it. `head` is that of the checkout, if there is one.
    Target {
        identity: Identity,
        branch: Option<BranchName>,
        git: Git,
        head: Option<CommitId>,
    },
}

/// A look for uncommitted changes. In a large checkout it takes longer than starting the job, which does not wait.
#[must_use]
#[derive(Default)]
pub(crate) struct Warning(Option<JoinHandle<()>>);

impl Warning {
    pub(crate) async fn given(self) {
        if let Some(look) = self.0 {
            let _ = look.await;
        }
    }
}

async fn warn_of_changes(checkout: Checkout) {
    let status = ["status", "--porcelain", "--ignored", "--", DEFAULTS_FILE];
    if checkout.top().is_some() && checkout.git.run(&status).await.is_ok_and(|changed| !changed.is_empty()) {
        output::say(&format!(
            "warning: {DEFAULTS_FILE} is not committed as it is here, so its limits and checks do not apply; commit it"
        ));
    }
    match checkout.has_changes().await {
        Ok(false) => {}
        Ok(true) => output::say(
            "warning: the checkout has uncommitted changes, which the job will not see; --dirty includes them",
        ),
        Err(error) => output::say(&format!(
            "warning: the job will see no uncommitted changes, and there may be some: {why}",
            why = describe(&error)
        )),
    }
}

pub(crate) async fn locate(options: &Options) -> Result<(ResolvedSource, Warning)> {
    require!(
        options.dirty || options.include.is_empty(),
        "--include names files for --dirty to take; add --dirty"
    );
    if options.no_repo {
        return Ok((ResolvedSource::Nothing, Warning(None)));
    }
    let is_from_target = options.publish.is_some() && options.r#ref.is_none() && !options.allow_unpushed;
    let given = options.repo.as_deref().unwrap_or(".");
    if url::is_remote(given) && !Path::new(given).exists() {
        require!(!options.dirty, "--dirty takes changes from a checkout, and --repo names a URL");
        let canonical = url::check_fetchable(given)?;
        if options.publish.is_some() && options.r#ref.is_none() {
            let (identity, git) =
                (Identity::RemoteUrl(format!("https://{canonical}")), Git::in_folder(Path::new(".")));
            return Ok((
                ResolvedSource::Target { identity, branch: options.base.clone(), git, head: None },
                Warning(None),
            ));
        }
        return Ok((
            ResolvedSource::Remote { url: given.to_owned(), reference: options.r#ref.clone() },
            Warning(None),
        ));
    }
    let path = Path::new(given.strip_prefix("file://").unwrap_or(given));
    let checkout = Checkout::open(path, "run this in a checkout, or give --repo or --no-repo").await?;
    let commit = checkout.resolve(options.r#ref.as_deref()).await?;
    let warning =
        (options.r#ref.is_none() && !options.dirty).then(|| tokio::spawn(warn_of_changes(checkout.clone())));
    if checkout.is_subfolder && options.workdir.is_none() {
        output::say(
            "the job starts at the top of the repository, not in this subfolder; --workdir names another",
        );
    }
    if is_from_target {
        let identity = checkout.identity(&commit).await?;
        return Ok((
            ResolvedSource::Target {
                identity,
                branch: options.base.clone(),
                git: checkout.git,
                head: Some(commit),
            },
            Warning(warning),
        ));
    }
    Ok((
        ResolvedSource::Local {
            checkout,
            commit,
            base: options.base.clone(),
            dirty: options.dirty.then(|| options.include.clone()),
        },
        Warning(warning),
    ))
}

impl ResolvedSource {
    pub(crate) async fn send(self, client: &Client, omit: Vec<String>) -> Result<Option<Source>> {
        match self {
            Self::Nothing => Ok(None),
            Self::Remote { url, reference } => {
                let _spinner = Spinner::new("the hub is fetching the repository");
                let fetched = client
                    .repositories()
                    .fetch_remote(FetchRemoteRequest { url, r#ref: reference, omit: omit.clone() })
                    .await?
                    .into_inner();
                let author = checkout::author(&Git::in_folder(Path::new(".")), &client.login.name).await;
                Ok(Some(Source {
                    repository: fetched.repository.parse()?,
                    commit: fetched.commit.parse()?,
                    refs: SourceRefs::from_wire(fetched.refs)?,
                    companions: Vec::new(),
                    snapshot: None,
                    author,
                    omit,
                }))
            }
            Self::Target { identity, branch, git, head } => {
                fetch_target(client, identity, branch, &git, head, omit).await.map(Some)
            }
            Self::Local { checkout, commit, base, dirty } => {
                send_checkout(client, &checkout, commit, base, dirty, omit).await.map(Some)
            }
        }
    }
}

/// Gets the hub the other repositories that a job is to read, and adds them to its source.
pub(crate) async fn add_companions(
    client: &Client,
    source: Option<&mut Source>,
    wanted: &[WantedCompanion],
) -> Result<()> {
    require!(wanted.len() <= MAX_COMPANIONS, "--with takes at most {MAX_COMPANIONS} repositories");
    let Some(source) = source else { return Ok(()) };
    for one in wanted {
        let companion = send_companion(client, one).await;
        source.companions.push(companion.map_err(|error| {
            error.context(format!("--with {}", muster_common::base::text::one_line(&one.repo)))
        })?);
    }
    Ok(())
}

async fn send_companion(client: &Client, wanted: &WantedCompanion) -> Result<Companion> {
    let (located, warning) = locate(&Options {
        repo: Some(wanted.repo.clone()),
        r#ref: wanted.reference.clone(),
        ..Options::default()
    })
    .await?;
    warning.0.iter().for_each(JoinHandle::abort);
    let place = match &located {
        ResolvedSource::Local { checkout, .. } => checkout.git.ask(&["rev-parse", "--show-toplevel"]).await?,
        _ => None,
    };
    let source = client.patiently(|| located.clone().send(client, Vec::new())).await?;
    let source = source.ok_or_else(|| anyhow::anyhow!("it is no repository"))?;
    Ok(wanted.at(place.as_deref().unwrap_or(&wanted.repo), source.repository, source.commit))
}

async fn fetch_target(
    client: &Client,
    identity: Identity,
    branch: Option<BranchName>,
    git: &Git,
    head: Option<CommitId>,
    omit: Vec<String>,
) -> Result<Source> {
    let spinner = Spinner::new("the hub is fetching the target branch");
    let repository = client
        .repositories()
        .open(OpenRequest { identity: Some(identity), folder: None })
        .await?
        .into_inner()
        .repository;
    let request = FetchTargetRequest {
        repository: repository.clone(),
        branch: branch.map(String::from),
        omit: omit.clone(),
    };
    let target = client.publishing().fetch_target(request).await?.into_inner();
    let commit: CommitId = target.commit.parse()?;
    drop(spinner);
    if head.is_some_and(|head| head != commit) {
        output::say(&format!(
            "the job starts from {} as the forge has it ({}), not from this checkout's HEAD",
            target.branch,
            commit.short()
        ));
    }
    let author = checkout::author(git, &client.login.name).await;
    Ok(Source {
        repository: repository.parse()?,
        commit,
        snapshot: None,
        author,
        omit,
        refs: SourceRefs::from_wire(target.refs)?,
        companions: Vec::new(),
    })
}

async fn send_checkout(
    client: &Client,
    checkout: &Checkout,
    commit: CommitId,
    base: Option<BranchName>,
    dirty: Option<Vec<String>>,
    omit: Vec<String>,
) -> Result<Source> {
    let (git, spinner) = (&checkout.git, Spinner::new("comparing with the hub"));
    let (identity, author, found) = tokio::join!(
        checkout.identity(&commit),
        checkout::author(git, &client.login.name),
        refs::find(git, &commit, base.as_ref())
    );
    let url = match &identity {
        Ok(Identity::RemoteUrl(url)) => Some(url.clone()),
        _ => None,
    };
    let opened = client
        .repositories()
        .open(OpenRequest { identity: Some(identity?), folder: checkout.name.clone() })
        .await?
        .into_inner();
    let receiver = Receiver { is_empty: opened.empty, shallow: wire::parse_all(&opened.shallow)? };
    let mut sender = Sender { client, repository: opened.repository, receiver, spinner };
    sender.send_commit(git, &commit).await?;
    sender.receiver.is_empty = false;
    let refs = sender.send_refs(git, &commit, found?, url).await?;
    let (mut snapshot, mut layers) = (None, Vec::new());
    if let Some(include) = &dirty {
        let taken =
            crate::checkout::snapshot::Snapshot::take(checkout, &commit, &author, &omit, include).await?;
        if let [submodules @ .., top] = &taken.layers[..]
            && top.parent == commit
        {
            for layer in submodules {
                sender.send_commit(&layer.git, &layer.parent).await?;
            }
            let missing = Missing::added_by(taken.layers.iter().map(|layer| (&layer.commit, &layer.parent)));
            let header = PackHeader { snapshot: true, ..sender.header(&top.commit) };
            let pack = sender.push(&taken.seen_by(git), &missing, header).await?;
            snapshot = Some(Snapshot { pack, commit: top.commit.clone() });
        }
        layers = taken.layers;
    }
    let source = Source {
        repository: sender.repository.parse()?,
        commit,
        snapshot,
        author,
        omit,
        refs,
        companions: Vec::new(),
    };
    sender.send_parts(checkout, &source, &layers).await?;
    Ok(source)
}

/// Adds to one repository on the hub.
struct Sender<'a> {
    client: &'a Client,
    repository: String,
    /// As it was before anything was sent.
    receiver: Receiver,
    spinner: Spinner,
}

impl Sender<'_> {
    fn header(&self, commit: &CommitId) -> PackHeader {
        PackHeader { repository: self.repository.clone(), commit: commit.to_string(), ..Default::default() }
    }

    /// With its history, but for what the hub has.
    async fn send_commit(&self, git: &Git, commit: &CommitId) -> Result<()> {
        let find = |commits| async move {
            let request =
                FindCommitsRequest { repository: self.repository.clone(), commits: wire::strings(commits) };
            Ok(wire::parse_all(
                &self.client.repositories().find_commits(request).await?.into_inner().commits,
            )?)
        };
        if let Some(missing) = Missing::negotiate(git, commit, &self.receiver, find).await? {
            let shallow = wire::strings(export::shallow_boundaries(git).await?);
            self.push(git, &missing, PackHeader { shallow, ..self.header(commit) }).await?;
        }
        Ok(())
    }

    async fn push(&self, git: &Git, missing: &Missing, header: PackHeader) -> Result<PackId> {
        self.spinner.set("packing what the hub lacks");
        let mut file = tempfile::tempfile()?;
        missing.write_pack(git, file.try_clone()?).await?;
        file.rewind()?;
        let (total, mut sent, progress) =
            (ByteSize(file.metadata()?.len()), ByteSize(0), self.spinner.handle());
        let pieces = transfer::outgoing(file.into()).map(move |data| {
            sent += ByteSize(data.len() as u64);
            progress.set_message(if sent < total {
                format!("sending {sent} of {total}")
            } else {
                format!("the hub is checking {total}")
            });
            PushPackRequest { header: None, data }
        });
        let messages = tokio_stream::once(PushPackRequest {
            header: Some(PackHeader { size: total.0, ..header }),
            data: Vec::new(),
        })
        .chain(pieces);
        Ok(self.client.repositories().push_pack(messages).await?.into_inner().pack.parse()?)
    }
}
