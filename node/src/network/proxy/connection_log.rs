//! Records what the job tried to reach, and tells its log of each new refusal.

use super::Config;
use super::gate::Refusal;
use crate::base::mask::Patterns;
use crate::network::ProxyStateFiles;
use anyhow::Result;
use hyper::StatusCode;
use muster_common::base::ids::JobId;
use muster_common::base::text::{one_line, shorten};
use muster_common::network::{Contact, Destination, MAX_CONTACTS, Verdict};
use parking_lot::{Mutex, MutexGuard};
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

/// A job that is refused more often than this would drown its own output.
const MAX_NOTES: usize = 30;

pub(super) struct ConnectionLog {
    job: JobId,
    state_files: ProxyStateFiles,
    supervisor_socket: OwnedFd,
    /// A job can put a secret in a path or a host name, and the latter arrives in lower case.
    masks: Patterns,
    downloads: Option<super::Downloads>,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// Each key has a count of 0.
    counts: BTreeMap<Contact, u64>,
    is_saved: bool,
    notes: usize,
}

impl ConnectionLog {
    /// Goes on from the contacts of earlier steps.
    pub(super) fn open(config: &Config, supervisor_socket: OwnedFd) -> Result<Self> {
        let counts = config
            .state_files
            .contacts()?
            .into_iter()
            .map(|contact| (Contact { count: 0, ..contact.clone() }, contact.count));
        let values: Vec<_> =
            config.values.iter().flat_map(|value| [value.clone(), value.to_lowercase()]).collect();
        Ok(Self {
            job: config.job.clone(),
            downloads: config.downloads.clone(),
            state_files: config.state_files.clone(),
            supervisor_socket,
            masks: Patterns::of(values.iter().map(String::as_str)),
            entries: Mutex::new(Entries { counts: counts.collect(), is_saved: true, notes: 0 }),
        })
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock()
    }

    pub(super) fn safe(&self, text: &str) -> String {
        shorten(&one_line(&self.masks.mask_text(text)), 300)
    }

    fn contact(&self, verdict: Verdict, destination: &Destination) -> Contact {
        let (host, port) = (self.safe(&destination.host.to_string()), destination.port);
        Contact { verdict, host, port, method: None, path: None, reason: None, count: 0 }
    }

    /// Returns whether the contact is new. Past the limit, all new ones count as one.
    fn count(&self, mut contact: Contact) -> bool {
        let mut entries = self.entries();
        let is_alike =
            |other: &&Contact| (other.verdict == Verdict::Allowed) == (contact.verdict == Verdict::Allowed);
        if !entries.counts.contains_key(&contact)
            && entries.counts.keys().filter(is_alike).count() >= MAX_CONTACTS
        {
            let reason = Some("too many to list".to_owned());
            contact = Contact { host: "*".to_owned(), port: 0, method: None, path: None, reason, ..contact };
        }
        entries.is_saved = false;
        let count = entries.counts.entry(contact).or_default();
        *count += 1;
        *count == 1
    }

    /// Before a byte is sent there. A receipt must not leave out a host, so what cannot be recorded is refused.
    pub(super) fn reached(&self, destination: &Destination) -> Result<(), Refusal> {
        let contact = self.contact(Verdict::Allowed, destination);
        if self.count(contact.clone())
            && let Err(error) = self.save()
        {
            self.entries().counts.remove(&contact);
            return Err(Refusal::failed(format!("the node cannot record the connection: {error:#}")));
        }
        Ok(())
    }

    /// Returns what to tell the job. `request` is a method and a path.
    pub(super) fn refused(
        &self,
        destination: &Destination,
        request: Option<(&str, &str)>,
        refusal: &Refusal,
    ) -> String {
        let is_denial = refusal.status == StatusCode::FORBIDDEN;
        if let Some(downloads) =
            self.downloads.as_ref().filter(|downloads| is_denial && downloads.setup_reaches(destination))
        {
            let _ = self.state_files.note_more_than_downloads(downloads.run);
        }
        let (method, path) =
            request.filter(|_| is_denial).map(|(method, path)| (self.safe(method), self.safe(path))).unzip();
        let verdict = if is_denial { Verdict::Denied } else { Verdict::Failed };
        let contact = Contact {
            method,
            path,
            reason: Some(self.safe(&refusal.reason)),
            ..self.contact(verdict, destination)
        };
        let words = self.words(&contact, refusal);
        if self.count(contact) {
            let _ = self.save();
            self.note(&words);
        }
        words
    }

    fn words(
        &self,
        Contact { verdict, host, port, method, path, reason, .. }: &Contact,
        refusal: &Refusal,
    ) -> String {
        let what = format!(
            "{} {host}:{port}{}",
            method.as_deref().unwrap_or_default(),
            path.as_deref().unwrap_or_default()
        );
        let opening = if *verdict == Verdict::Denied { "egress denied:" } else { "cannot reach" };
        let mend = refusal.mend.as_ref().map(|rule| {
            let rule = self.safe(rule);
            let rule = shlex::try_quote(&rule).unwrap_or_default();
            format!("; to allow it, run with --allow {rule}, or now: muster egress allow {} {rule}", self.job)
        });
        format!(
            "{opening} {} ({}){}",
            what.trim(),
            reason.as_deref().unwrap_or_default(),
            mend.unwrap_or_default()
        )
    }

    pub(super) fn note(&self, words: &str) {
        let mut entries = self.entries();
        entries.notes += 1;
        let words = match entries.notes {
            ..=MAX_NOTES => words.to_owned(),
            notes if notes == MAX_NOTES + 1 => {
                format!("more was refused; `muster egress list {}` has it all", self.job)
            }
            _ => return,
        };
        let _ = rustix::io::write(&self.supervisor_socket, words.as_bytes());
    }

    pub(super) fn save(&self) -> Result<()> {
        let mut entries = self.entries();
        if !entries.is_saved {
            let contacts: Vec<_> = entries
                .counts
                .iter()
                .map(|(contact, count)| Contact { count: *count, ..contact.clone() })
                .collect();
            self.state_files.set_contacts(&contacts)?;
            entries.is_saved = true;
        }
        Ok(())
    }

    pub(super) fn close(&self) -> Result<()> {
        self.save()?;
        if self.entries().counts.is_empty() { Ok(()) } else { self.state_files.sync_contacts() }
    }
}
