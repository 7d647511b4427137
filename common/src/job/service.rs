//! A program that runs beside a job's steps, such as a database.

use crate::base::text::quoted;
use crate::job::spec::{self, MAX_TIMEOUT_MS, MIN_MEMORY, MIN_MILLICPUS, Step, StepKind};
use crate::{Error, require};
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const MAX_SERVICES: usize = 16;

/// This is a stored format: add fields, with defaults.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    /// It is a host name for the job too.
    pub name: String,
    /// With an image, this and `entrypoint` take the place of the image's own.
    pub command: Vec<String>,
    pub image: Option<String>,
    pub entrypoint: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub ready: Vec<String>,
    pub ready_timeout_ms: Option<u64>,
    /// The services that must be ready before it starts.
    pub after: Vec<String>,
    /// These two are the job's own if unset.
    pub millicpus: Option<u64>,
    pub memory_bytes: Option<u64>,
}

impl Service {
    /// Its image, or its command as a person would type it.
    pub fn what(&self) -> String {
        self.image.clone().unwrap_or_else(|| Step::command(StepKind::Command, self.command.clone()).name())
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { name, command, image, entrypoint, ready, .. } = self;
        require!(
            name.len() <= 63
                && name.starts_with(|first: char| first.is_ascii_alphanumeric())
                && name
                    .chars()
                    .all(|character| character.is_ascii_alphanumeric() || "._-".contains(character)),
            "{} is not a name for a service; use letters, digits, `-` and `_`",
            quoted(name)
        );
        require!(
            image.is_some() || !command.is_empty(),
            "the service {name} needs a `command` or an `image`"
        );
        require!(
            image.is_some() || entrypoint.is_empty(),
            "the service {name} has an `entrypoint`, and no `image`"
        );
        image.as_deref().map_or(Ok(()), spec::check_image)?;
        for words in [command, entrypoint, ready].into_iter().filter(|words| !words.is_empty()) {
            Step::command(StepKind::Command, words.clone()).check()?;
        }
        spec::check_variables(&self.env)?;
        require!(
            self.millicpus.is_none_or(|cpus| cpus >= MIN_MILLICPUS)
                && self.memory_bytes.is_none_or(|bytes| bytes >= MIN_MEMORY),
            "the service {name} needs at least 0.01 `cpus` and 16MB of `memory`; give a unit, as in 512MiB"
        );
        require!(
            self.ready_timeout_ms.is_none_or(|timeout| (1..=MAX_TIMEOUT_MS).contains(&timeout)),
            "the `ready_timeout` of the service {name} must be between 1ms and 366days"
        );
        Ok(())
    }
}

impl spec::JobSpec {
    /// Adds those whose names it has not used. Returns whether there was any.
    pub(crate) fn add_services(&mut self, defaults: &[Service]) -> bool {
        let is_missing =
            |new: &&Service| !self.services.iter().any(|own| own.name.eq_ignore_ascii_case(&new.name));
        let missing: Vec<_> = defaults.iter().filter(is_missing).cloned().collect();
        let has_any = !missing.is_empty();
        self.services.extend(missing);
        has_any
    }
}

/// The services in groups, each of which can start once those before it are ready. One that names a service which the
/// job lacks, or that is part of a circle, is in none.
pub fn in_start_order(services: &[Service]) -> Vec<Vec<&Service>> {
    let mut groups: Vec<Vec<&Service>> = Vec::new();
    loop {
        let has_started = |name: &String| groups.iter().flatten().any(|service| service.name == *name);
        let can_start =
            |service: &&Service| !has_started(&service.name) && service.after.iter().all(has_started);
        match Vec::from_iter(services.iter().filter(can_start)) {
            next if next.is_empty() => return groups,
            next => groups.push(next),
        }
    }
}

pub(crate) fn check_all(services: &[Service]) -> Result<(), Error> {
    require!(services.len() <= MAX_SERVICES, "a job has at most {MAX_SERVICES} services");
    let startable = in_start_order(services).concat();
    for (index, service @ Service { name, .. }) in services.iter().enumerate() {
        service.check()?;
        require!(
            !services[..index].iter().any(|other| other.name.eq_ignore_ascii_case(name)),
            "two services are named {name}"
        );
        require!(
            startable.contains(&service),
            "the service {name} could never start: its `after` names a service that is missing, or that waits in a circle"
        );
    }
    Ok(())
}

impl From<Service> for proto::Service {
    fn from(service: Service) -> Self {
        let Service {
            name,
            command,
            image,
            entrypoint,
            env,
            ready,
            ready_timeout_ms,
            after,
            millicpus,
            memory_bytes,
        } = service;
        Self {
            name,
            command,
            image,
            entrypoint,
            env,
            ready,
            ready_timeout_ms,
            after,
            millicpus,
            memory_bytes,
        }
    }
}

impl From<proto::Service> for Service {
    fn from(service: proto::Service) -> Self {
        let proto::Service {
            name,
            command,
            image,
            entrypoint,
            env,
            ready,
            ready_timeout_ms,
            after,
            millicpus,
            memory_bytes,
        } = service;
        Self {
            name,
            command,
            image,
            entrypoint,
            env,
            ready,
            ready_timeout_ms,
            after,
            millicpus,
            memory_bytes,
        }
    }
}
