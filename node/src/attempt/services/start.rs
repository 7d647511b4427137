//! Starts a group of services, and waits until each is ready.

use super::record::{Group, GroupRecord, how_it_ended};
use super::{LiveGroup, POLL, Services};
use crate::attempt::sequence::RunPlan;
use crate::base::confine::Policy;
use crate::base::mask::Patterns;
use crate::base::resources::Limits;
use crate::base::sandbox_dir::{STANDARD_PATH, SandboxDir};
use crate::sandbox::executor::{Launch, ResolvedImage, ServiceImage, SharedNetwork};
use crate::supervisor::{Start, Timeout};
use anyhow::{Context, Result};
use muster_common::base::files;
use muster_common::base::ids::SandboxId;
use muster_common::job::log::LogStream;
use muster_common::job::report::Ending;
use muster_common::job::service::{self, Service};
use std::time::Duration;

const DEFAULT_READY_TIMEOUT: Duration = Duration::from_secs(120);
const LAST_WORDS: usize = 2000;
/// Past this a service's spool keeps only the end, as a job's log does.
const MAX_SPOOL: u64 = 64 << 20;

/// The job's own fault, as opposed to its node's.
#[derive(Debug)]
pub(in crate::attempt) struct NotReady(String);

impl std::fmt::Display for NotReady {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for NotReady {}

impl Services<'_> {
    /// The group is in `all` from its first sandbox on, so that it is stopped whatever becomes of this.
    pub(super) async fn start_group(
        &self,
        plan: &RunPlan,
        platform: &ResolvedImage,
        all: &mut Vec<LiveGroup>,
    ) -> Result<Option<SharedNetwork>> {
        let (services, tree) = (&self.folder.record.spec.services, self.folder.tree_of(&plan.mark));
        let (progress, mut images) =
            (|line: &str| self.folder.write_log(LogStream::Progress, line), Vec::new());
        for Service { name, image, .. } in services {
            images.push(match image {
                Some(image) => {
                    let found =
                        self.sandboxes.executors.of(tree.posture).service_image(image, &progress).await;
                    Some(found.with_context(|| format!("cannot start the service {name}"))?)
                }
                None => None,
            });
        }
        let record = GroupRecord {
            is_for_checks: plan.mark.checked_commit.is_some(),
            network: tree.posture.is_confined().then(SandboxId::random),
            sandboxes: services.iter().map(|_| SandboxId::random()).collect(),
            image_digests: images.iter().map(|image| image.as_ref()?.platform.image_digest.clone()).collect(),
            stopped_at: None,
        };
        let group = Group { record, folder: Group::folder_for(&self.folder.path, plan.run) };
        let _ = std::fs::remove_dir_all(&group.folder);
        files::create_private_folder(&group.folder)?;
        group.save()?;
        let live = all.push_mut(LiveGroup::new(group, false));

        let network = live.network(self.folder);
        if let Some(SharedNetwork { owner, .. }) = &network {
            tree.name_hosts(services.iter().map(|service| service.name.as_str()))?;
            let launch = Launch {
                sandbox: owner,
                platform,
                limits: self.folder.kind.limits,
                objects: None,
                network: None,
                service_user: None,
            };
            let command = self.sandboxes.executors.runtime.helper_command(&["wait"]);
            let holder = self.start_member(live, None, launch, |start| {
                (start.command, start.tree) = (command, "/".into())
            });
            holder.await.context("cannot start the network of the job's services")?;
        }
        for wave in service::in_start_order(services) {
            let numbers: Vec<_> =
                (0..services.len()).filter(|number| wave.contains(&&services[*number])).collect();
            for &number in &numbers {
                let (service, sandbox) = (
                    &services[number],
                    live.group.sandbox(self.folder, &live.group.record.sandboxes[number]),
                );
                progress(&format!("starting the service {}", service.name));
                let started = self.start_service(
                    live,
                    number,
                    &sandbox,
                    (platform, images[number].as_ref()),
                    network.as_ref(),
                );
                started.await.with_context(|| format!("cannot start the service {}", service.name))?;
            }
            for number in numbers {
                self.await_ready(&live.group, number).await?;
            }
        }
        Ok(network)
    }

    async fn start_service(
        &self,
        live: &mut LiveGroup,
        number: usize,
        sandbox: &SandboxDir,
        (platform, image): (&ResolvedImage, Option<&ServiceImage>),
        network: Option<&SharedNetwork>,
    ) -> Result<()> {
        let (service, sibling) =
            (&self.folder.record.spec.services[number], self.folder.sibling(sandbox, platform));
        let limits = Limits {
            millicpus: service.millicpus.unwrap_or(sibling.limits.millicpus),
            memory_bytes: service.memory_bytes.unwrap_or(sibling.limits.memory_bytes),
            ..sibling.limits
        };
        let launch = Launch {
            platform: image.map_or(&sibling.platform, |image| &image.platform),
            service_user: image.map(|image| image.user.as_str()),
            limits,
            network,
            ..sibling.launch(sandbox)
        };
        let total = service.ready_timeout_ms.map_or(DEFAULT_READY_TIMEOUT, Duration::from_millis);
        let masks = Patterns::for_log(self.folder.secrets()?);
        self.start_member(live, Some(number), launch, |start| {
            (start.command, start.ready) = (service.command.clone(), Some(service.ready.clone()));
            match image {
                Some(image) => self.as_the_image_says(start, service, image),
                None => {
                    start.env.extend(sibling.env.clone());
                    self.folder.show_companions(sandbox, start);
                }
            }
            start.env.extend(service.env.clone());
            (start.timeout, start.masks, start.max_log_size) =
                (Some(Timeout { left: total, total }), masks, Some(MAX_SPOOL));
        })
        .await
    }

    /// The container holds nothing of the job's, so the service may write wherever its user may.
    fn as_the_image_says(&self, start: &mut Start, service: &Service, image: &ServiceImage) {
        let (entrypoint, command) = match (&service.entrypoint[..], &service.command[..]) {
            ([], []) => (&image.entrypoint[..], &image.command[..]),
            ([], command) => (&image.entrypoint[..], command),
            given => given,
        };
        (start.command, start.tree, start.env) =
            ([entrypoint, command].concat(), image.working_folder.clone().into(), image.platform.env.clone());
        let home = if ["", "0", "root"].contains(&image.user.as_str()) { "/root" } else { "/tmp" };
        for (name, value) in
            [("PATH", STANDARD_PATH), ("HOME", home), ("HOSTNAME", crate::base::sandbox_dir::HOST_NAME)]
        {
            start.env.entry(name.to_owned()).or_insert_with(|| value.to_owned());
        }
        start.policy = start.policy.take().map(|policy| Policy {
            abi: policy.abi,
            write: vec!["/".into()],
            ..Policy::default()
        });
        let ports: Vec<_> =
            ["await-ports"].into_iter().chain(image.tcp_ports.iter().map(String::as_str)).collect();
        let by_ports = (ports.len() > 1).then(|| self.sandboxes.executors.runtime.helper_command(&ports));
        let ready = [service.ready.clone(), image.health_check.clone()]
            .into_iter()
            .chain(by_ports)
            .find(|command| !command.is_empty());
        start.ready = Some(ready.unwrap_or_default());
    }

    async fn start_member(
        &self,
        live: &mut LiveGroup,
        member: Option<usize>,
        launch: Launch<'_>,
        configure: impl FnOnce(&mut Start),
    ) -> Result<()> {
        let (sandbox, spool) = (launch.sandbox, live.group.spool(member));
        files::create_private_folder(&live.group.spool_folder(member))?;
        self.sandboxes.container_jobs.add(sandbox, &self.folder.record.attempt.job);
        let supervisor = self.sandboxes.executors.of(sandbox.posture).launch(launch).await?;
        let mut start = self.sandboxes.plan(sandbox, &supervisor, launch.platform, Vec::new())?;
        start.pauses_unwatched = self.sandboxes.pauses_unwatched();
        configure(&mut start);
        let running = supervisor.start(start, spool.handles(0, member.is_none())?).await?;
        live.follow(spool, Some(running), self.control.presence());
        Ok(())
    }

    async fn await_ready(&self, group: &Group, number: usize) -> Result<()> {
        let (spool, service) = (group.spool(Some(number)), &self.folder.record.spec.services[number]);
        let (name, is_awaited) = (
            &service.name,
            self.folder.record.spec.services.iter().any(|other| other.after.contains(&service.name)),
        );
        self.folder.write_log(LogStream::Progress, &format!("waiting for the service {name}"));
        let exit = loop {
            match spool.journal(0)? {
                Some(journal)
                    if journal.was_ready
                        && journal.end.as_ref().is_none_or(|(exit, _)| is_awaited && exit.is_success()) =>
                {
                    let what = muster_common::base::text::one_line(&service.what());
                    self.folder.note(&format!("the service {name} is ready ({what})"));
                    return Ok(());
                }
                Some(crate::supervisor::Journal { end: Some((exit, _)), .. }) => break exit,
                _ => tokio::time::sleep(POLL).await,
            }
        };
        group
            .output(number, LAST_WORDS)
            .lines()
            .for_each(|line| self.folder.note(&format!("{name}: {line}")));
        let why = match exit.ending {
            Ending::TimedOut => format!(
                "the service {name} never became ready: waiting {}; its `ready_timeout` sets that",
                how_it_ended(&exit)
            ),
            _ => format!("the service {name} did not start: {}", how_it_ended(&exit)),
        };
        Err(NotReady(format!(
            "{why}; `muster logs {} --service {name}` has its output",
            self.folder.record.attempt.job
        ))
        .into())
    }
}
