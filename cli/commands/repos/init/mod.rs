//! `muster init`

mod agent;
mod answers;
mod detect;
mod draft;
mod environment;
mod forge;
mod hosts;
mod python;
mod recipes;
mod report;
mod tree;
mod trial;

use crate::Context;
use crate::checkout::source::ResolvedSource;
use crate::checkout::{Checkout, misplaced};
use crate::client::Client;
use crate::submit::jobs as submit;
use crate::ui::{failure, output, terminal};
use crate::views::{follow, summary};
use answers::Answers;
use anyhow::{Context as _, Result, ensure};
use draft::Image;
use muster_common::base::ids::SecretName;
use muster_common::base::wire;
use muster_common::config::job_file::{DEFAULTS_FILE, Options, RepositoryDefaults};
use muster_common::config::settings::{ExecutorChoice, values};
use muster_common::fleet::node::{NodeState, has};
use muster_common::fleet::posture::Capability;
use muster_common::fleet::role::Role;
use muster_common::job::spec::{JobSpec, StepKind};
use muster_common::job::{EXIT_CANCELLED, JobState};
use muster_common::network::Selector;
use muster_common::{Error, require};
use muster_proto::v1::{Node, Repository};
use report::Report;
use std::path::Path;
use std::time::Duration;
use trial::Trial;

/// Set this repository up for an agent: its checks, the hosts that it needs, a key and its forge
///
/// Finds the toolchains, the devcontainer and the Compose services in HEAD, and writes their setup, checks and caches into
/// .muster.toml, unless there is one. It says what it had to guess. Then
/// it runs that file's setup and checks once. An admin is asked about each host that they want while the connection
/// waits, and the approved ones are added to the repository's defaults. Once that job passes, it looks for
/// agents, and on a terminal it asks an admin for an agent's key and a token for the forge of `origin`. Exits with the
/// job's exit code. With no hub configured, it starts one as `muster up` does.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster init
  muster init --no-run
  muster init --allow '*.example.com' --allow @packages < /dev/null")]
pub(crate) struct Args {
    /// Approve the hosts that this covers without asking. It becomes a default if the job uses it
    #[arg(long, value_name = "RULE|@GROUP", conflicts_with = "no_run")]
    allow: Vec<Selector>,
    /// Approve every public host, and the build of the file's image, without asking. A private address still takes an answer or --allow. No key or token is asked for
    #[arg(short, long, conflicts_with = "no_run")]
    yes: bool,
    /// How long a connection waits for an answer
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = hold)]
    hold: Duration,
    /// Write this image into the new file [default: the devcontainer or the toolchain's own, if a node runs containers]
    #[arg(long, value_parser = values::job_image)]
    image: Option<String>,
    /// Replace a .muster.toml that is there
    #[arg(long)]
    force: bool,
    /// Only write the file
    #[arg(long)]
    no_run: bool,
}

fn hold(text: &str) -> Result<Duration, Error> {
    let hold = values::duration(text)?;
    require!(hold <= Duration::from_secs(3600), "give at most 1h");
    Ok(hold)
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let checkout = Checkout::open(Path::new("."), "run this in a checkout").await?;
        let top = checkout.git.ask(&["rev-parse", "--show-toplevel"]).await?;
        let top = top.context("this repository has no working tree for the file; run this in a checkout")?;
        let commit = checkout.resolve(None).await.ok();
        let commit = commit.context("this repository has no commit for a job to start from; make one")?;
        let mut report = Report { file: Path::new(&top).join(DEFAULTS_FILE), ..Report::default() };
        misplaced::warn(&context, Path::new(&top));
        let tree = tree::Tree::of(&checkout.git, &commit).await?;
        if self.force || report.file.symlink_metadata().is_err() {
            (report.projects, report.notes) = detect::projects(&tree).await;
            self.write(&context, environment::find(&tree, self.image.is_none()).await, &mut report).await?;
            report.is_written = true;
        } else {
            require!(
                self.image.is_none(),
                "{DEFAULTS_FILE} exists; set `image` there, or give --force for a new file"
            );
            output::say(&format!("{DEFAULTS_FILE} exists, and stays as it is; --force writes a new one"));
        }

        ensure!(
            !report.file.is_symlink(),
            "{DEFAULTS_FILE} is a symbolic link, which jobs refuse; make it a file"
        );
        let bytes =
            std::fs::read(&report.file).with_context(|| format!("cannot read {}", report.file.display()))?;
        let defaults = RepositoryDefaults::read(&bytes, &context.settings.agents)?;
        let changes = async |paths| {
            checkout.git.run(&["status", "--porcelain", "--untracked-files=no", "--", paths]).await
        };
        let is_in_head =
            checkout.git.ask(&["cat-file", "-e", &format!("{commit}:{DEFAULTS_FILE}")]).await?.is_some();
        report.is_committed = is_in_head && changes(DEFAULTS_FILE).await?.is_empty();
        report.has_steps = !defaults.trial(&[]).steps.is_empty();
        report.has_checks = defaults.trial(&[]).has(StepKind::Check);
        if report.has_steps && !self.no_run {
            if !changes(":(exclude).muster.toml").await?.is_empty() {
                output::say(
                    "warning: the job runs on HEAD, and will not see the checkout's uncommitted changes",
                );
            }
            let trial = defaults.trial(&[]);
            let (needs_build, node_image) = match trial.devcontainer() {
                Some(path) => {
                    let container = environment::read_devcontainer(&tree, path).await?;
                    (container.needs_build(), environment::base_image(&tree, &container).await)
                }
                None => (trial.dockerfile().is_some(), trial.image.clone()),
            };
            let client = context.hub_for_jobs(node_image).await?;
            let nodes = ready_nodes(&client).await?;
            report.lacks_sandbox =
                !nodes.is_empty() && !nodes.iter().any(|node| has(node, Capability::Sandbox));
            if report.lacks_sandbox {
                output::say(
                    "no node has a sandbox, so the file is not tried: that would run its commands unconfined",
                );
            } else {
                let source =
                    ResolvedSource::Local { checkout: checkout.clone(), commit, base: None, dirty: None };
                let image_to_build = trial.image.filter(|_| needs_build);
                self.try_out(&context, (client, source), &defaults, image_to_build, &mut report).await?;
            }
        }
        if !context.json {
            report.job.iter().for_each(|job| output::say(&summary::closing(job)));
        }
        if !self.no_run && report.job.as_ref().is_none_or(|job| job.state == JobState::Succeeded) {
            let mut interrupts = follow::interrupts()?;
            let prepared = tokio::select! {
                prepared = self.prepare_first_job(&context, &checkout, defaults.trial(&[]).image, &mut report) => prepared,
                _ = interrupts.recv() => return Ok(EXIT_CANCELLED),
            };
            // The file is written and tried by now, and this must not hide that.
            if let Err(why) = prepared.map_err(|error| failure::describe(&error)) {
                output::say(&format!("warning: agents and the forge are not set up: {why}"));
            }
        }
        report.print(context.json)
    }

    async fn prepare_first_job(
        &self,
        context: &Context,
        checkout: &Checkout,
        image: Option<String>,
        report: &mut Report,
    ) -> Result<()> {
        let client = context.hub_for_jobs(image).await?;
        let may_ask =
            client.login.role == Role::Admin && terminal::is_attended() && !context.json && !self.yes;
        report.agents = agent::set_up(&client, may_ask).await?;
        report.forge = forge::set_up(&client, checkout, may_ask).await?;
        Ok(())
    }

    async fn write(
        &self,
        context: &Context,
        found: environment::Environment,
        Report { file, projects, notes, .. }: &mut Report,
    ) -> Result<()> {
        let (file, projects) = (&*file, &*projects);
        notes.extend(found.notes);
        let image = match (&self.image, found.devcontainer) {
            (Some(image), _) => Image::Given(image.clone()),
            (None, devcontainer) if runs_containers(context, found.base_image).await => {
                devcontainer.map_or(Image::Usable, Image::Given)
            }
            (None, devcontainer) => {
                let unused = devcontainer
                    .into_iter()
                    .chain(found.services.iter().map(|service| format!("the service {}", service.name)));
                notes.extend(unused.map(|what| format!("{what} is left out, since no node runs containers")));
                Image::Unusable
            }
        };
        // Renamed into place, so that a link at that name leads the text nowhere else.
        let save = || {
            let mode = std::os::unix::fs::PermissionsExt::from_mode(0o666);
            let mut new =
                tempfile::Builder::new().permissions(mode).tempfile_in(file.parent().unwrap_or(file))?;
            std::io::Write::write_all(
                &mut new,
                draft::write(projects, image, &found.services, notes).as_bytes(),
            )?;
            anyhow::Ok(if self.force { new.persist(file) } else { new.persist_noclobber(file) }?)
        };
        save().with_context(|| format!("cannot write {}", file.display()))?;
        let found: Vec<_> = projects.iter().map(detect::Project::describe).collect();
        let found = output::list_or(
            &found,
            "no Rust, Node, Python, Go, Maven, Gradle, CMake or make project in HEAD",
        );
        output::say(&format!("found {found}; wrote {DEFAULTS_FILE}"));
        notes.iter().for_each(|note| output::say(&muster_common::base::text::one_line(note)));
        for folder in projects.iter().flat_map(|project| &project.recipe.unignored) {
            output::say(&format!(
                "warning: git does not ignore {folder}/, so it would be in every job's result"
            ));
        }
        Ok(())
    }

    /// On HEAD, and not on a snapshot with the new file in it, because caches are never saved from a snapshot.
    async fn try_out(
        &self,
        context: &Context,
        (client, source): (Client, ResolvedSource),
        defaults: &RepositoryDefaults,
        image_to_build: Option<String>,
        report: &mut Report,
    ) -> Result<()> {
        ensure!(
            client.login.role.includes(Role::Submitter),
            "a viewer runs no job; commit {DEFAULTS_FILE}, and ask an admin to run `muster init` in a checkout"
        );
        let is_admin = client.login.role == Role::Admin;
        let mut answers = match is_admin {
            true => Some(Answers::new(&client, &self.allow, self.yes, self.hold).await?),
            false => None,
        };
        if self.yes && !is_admin {
            output::say("only an admin can approve hosts, so --yes does nothing; --allow gives this job one");
        }
        let source = source.send(&client, Vec::new()).await?;
        let id = source.as_ref().context("the job has no source")?.repository.to_string();
        let known =
            if is_admin { hosts::save(&client, &id, &[]).await? } else { repository(&client, &id).await? };
        if let (Some(image), Some(answers)) = (image_to_build.filter(|_| !known.allow_build), &mut answers)
            && answers.may_build(&image).await
        {
            let request = muster_proto::v1::SetRepositoryRequest {
                id: id.clone(),
                allow_build: Some(true),
                ..Default::default()
            };
            client.policy().set_repository(request).await?;
            output::say("allowed nodes to build this repository's images");
        }
        let secrets: Vec<SecretName> = wire::parse_all(&[&known.secrets[..], &known.setup_secrets].concat())?;
        let spec = JobSpec {
            source,
            ask_timeout_ms: is_admin.then(|| (self.hold.as_millis() as u64).max(1)),
            allow: if is_admin { Vec::new() } else { self.allow.clone() },
            ..defaults.trial(&secrets)
        };

        let interrupts = follow::interrupts()?;
        let job =
            submit::all(&client, vec![spec], &Options::default()).await?.pop().context("no job was made")?;
        let canceller =
            tokio::spawn(follow::cancel_on_interrupt(client.clone(), vec![job.id.clone()], interrupts));
        let (ended, decisions) = Trial::new(&client, &job, &id).follow(!context.json, answers).await;
        let known = if is_admin { hosts::save(&client, &id, &decisions).await? } else { known };
        let job = ended?;
        canceller.abort();
        if is_admin {
            let is_used = |given| decisions.iter().any(|decision| decision.allowed.as_ref() == Some(given));
            for given in self.allow.iter().filter(|given| !is_used(given)) {
                output::say(&format!("the job did not need --allow {given}, so it is not added"));
            }
        } else {
            report.for_admin = hosts::for_an_admin(&client, &known, &job, &self.allow).await?;
        }
        let declined = decisions.into_iter().filter(|decision| decision.allowed.is_none());
        report.declined = declined.map(|decision| decision.question.rule).collect();
        (report.repository, report.job) = (Some(known), Some(job));
        Ok(())
    }
}

async fn repository(client: &Client, id: &str) -> Result<Repository> {
    let found = client.all_repositories().await?.into_iter().find(|repository| repository.id == id);
    found.with_context(|| format!("you may no longer use the repository {id}; ask an admin"))
}

async fn ready_nodes(client: &Client) -> Result<Vec<Node>> {
    let mut nodes = client.all_nodes().await?;
    nodes.retain(|node| node.state == NodeState::Ready.to_string());
    Ok(nodes)
}

/// With no hub yet, whether the node that would be started does, if need be with that image.
async fn runs_containers(context: &Context, image: Option<String>) -> bool {
    if !context.home.login_file().exists() {
        let mut settings = context.settings.clone();
        settings.image = settings.image.or(image);
        let choice = muster_node::choose_executor(&settings).await;
        return choice.is_ok_and(|choice| choice.executor == ExecutorChoice::Docker);
    }
    let ask = async {
        let nodes = ready_nodes(&context.hub().await?).await?;
        anyhow::Ok(nodes.iter().any(|node| has(node, Capability::Container)))
    };
    ask.await.unwrap_or_else(|error| {
        output::say(&format!("warning: the file names no image, since {}", failure::describe(&error)));
        false
    })
}
