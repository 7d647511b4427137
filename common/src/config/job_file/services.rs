//! A file's `[services.NAME]`.

use super::entry::Entry;
use super::keys::Key;
use super::read::{self, some_text};
use super::{milliseconds, steps};
use crate::Result;
use crate::base::wire::unknown_word;
use crate::config::settings::values::{self, any_text};
use crate::job::service::{self, Service};

pub(super) const SERVICE_KEYS: &[&str] =
    &["command", "image", "entrypoint", "env", "ready", "ready_timeout", "after", "cpus", "memory"];

pub(super) fn read(table: &Entry) -> Result<Vec<Service>> {
    let entries = table.entries().ok_or_else(|| table.mistake("start each service with [services.NAME]"))?;
    let services = entries.iter().map(read_one).collect::<Result<Vec<_>>>()?;
    service::check_all(&services).map_err(|fault| table.locate(fault))?;
    Ok(services)
}

fn read_one(table: &Entry) -> Result<Service> {
    let entries = table.entries().ok_or_else(|| table.mistake("start each service with [services.NAME]"))?;
    let mut service = Service { name: table.key.clone(), ..Service::default() };
    for entry in entries {
        match entry.key.as_str() {
            "command" => service.command = steps::work(entry)?,
            "image" => service.image = Some(entry.one(values::image)?),
            "entrypoint" => service.entrypoint = entry.list(some_text)?,
            "env" => service.env = read::pairs(entry, any_text)?,
            "ready" => service.ready = steps::work(entry)?,
            "ready_timeout" => service.ready_timeout_ms = Some(milliseconds(entry.one(values::duration)?)),
            "after" => service.after = entry.list(some_text)?,
            "cpus" => service.millicpus = Some(entry.one(values::millicpus)?),
            "memory" => service.memory_bytes = Some(entry.one(values::size)?),
            "ports" | "port" => {
                return Err(
                    entry.mistake("every port of a service is on the job's localhost; leave this out")
                );
            }
            key if Key::named(key).is_some() => {
                return Err(
                    entry.mistake("this is a key of the whole job; move it above the first [services.NAME]")
                );
            }
            key => return Err(entry.locate(unknown_word(key, SERVICE_KEYS, "key of a service"))),
        }
    }
    service.check().map_err(|fault| table.locate(fault))?;
    Ok(service)
}
