//! The files through which the daemon and an attempt's proxies talk: added and declined rules one way;
//! contacts, questions and tokens the other.

use super::proxy::MeteredUsage;
use anyhow::{Context, Result};
use muster_common::base::files;
use muster_common::network::{Contact, Question, Rule};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const ADDED_RULES: &str = "added-rules.json";
const DECLINED_RULES: &str = "declined-rules.json";
const QUESTIONS: &str = "questions.json";
const CONTACTS: &str = "contacts.json";
const LOCK: &str = "proxy.lock";
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ProxyStateFiles {
    folder: PathBuf,
}

fn tally_file(run: usize) -> String {
    format!("tally-{run}.json")
}

impl ProxyStateFiles {
    pub(crate) fn in_folder(folder: &Path) -> Self {
        Self { folder: folder.to_owned() }
    }

    fn read<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        let bytes = files::read_if_present(&self.folder.join(name))?;
        Ok(bytes
            .map(|bytes| serde_json::from_slice(&bytes))
            .transpose()
            .with_context(|| format!("{name} is damaged"))?
            .unwrap_or_default())
    }

    /// Rules that cannot be read allow nothing.
    pub(crate) fn added_rules(&self) -> Vec<Rule> {
        self.read(ADDED_RULES).unwrap_or_default()
    }

    /// The list only ever grows, so a shorter one is out of date.
    pub(crate) fn add_rules(&self, all: &[Rule]) -> Result<()> {
        if all.is_empty() || all.len() <= self.added_rules().len() {
            return Ok(());
        }
        files::write_durably(&self.folder.join(ADDED_RULES), &serde_json::to_vec(all)?)
    }

    pub(super) fn declined_rules(&self) -> Vec<Rule> {
        self.read(DECLINED_RULES).unwrap_or_default()
    }

    /// This list only grows too.
    pub(crate) fn decline_rules(&self, all: &[Rule]) -> Result<()> {
        if all.is_empty() || all.len() <= self.declined_rules().len() {
            return Ok(());
        }
        self.replace(DECLINED_RULES, &all)
    }

    pub(crate) fn questions(&self) -> Vec<Question> {
        self.read(QUESTIONS).unwrap_or_default()
    }

    pub(super) fn set_questions(&self, questions: &[Question]) -> Result<()> {
        self.replace(QUESTIONS, &questions)
    }

    pub(crate) fn contacts(&self) -> Result<Vec<Contact>> {
        self.read(CONTACTS)
    }

    pub(super) fn set_contacts(&self, contacts: &[Contact]) -> Result<()> {
        self.replace(CONTACTS, &contacts)
    }

    /// Whether that run was denied something at a host from which it could only download.
    pub(crate) fn wanted_more_than_downloads(&self, run: usize) -> bool {
        self.folder.join(format!("beyond-downloads-{run}")).exists()
    }

    pub(super) fn note_more_than_downloads(&self, run: usize) -> Result<()> {
        self.replace(&format!("beyond-downloads-{run}"), &())
    }

    /// The step's supervisor has its socket in the same folder.
    pub(super) fn spool(&self) -> crate::supervisor::Spool {
        crate::supervisor::Spool::in_folder(&self.folder)
    }

    /// The default if nothing was counted in that run.
    pub(crate) fn metered_usage(&self, run: usize) -> MeteredUsage {
        self.read(&tally_file(run)).unwrap_or_default()
    }

    pub(super) fn set_tally(&self, run: usize, metered_usage: &MeteredUsage) -> Result<()> {
        self.replace(&tally_file(run), metered_usage)
    }

    /// Does not wait for the disk, since a connection is waiting for this.
    fn replace(&self, name: &str, content: &impl Serialize) -> Result<()> {
        let draft = self.folder.join(name).with_extension("draft");
        fs::write(&draft, serde_json::to_vec(content)?)?;
        Ok(fs::rename(draft, self.folder.join(name))?)
    }

    pub(super) fn sync_contacts(&self) -> Result<()> {
        File::open(self.folder.join(CONTACTS))?.sync_all()?;
        Ok(files::sync_folder(&self.folder)?)
    }

    /// A proxy holds this for as long as it runs.
    pub(super) fn lock(&self) -> Result<File> {
        let lock = File::create(self.folder.join(LOCK))?;
        lock.try_lock().context("an earlier step's egress proxy is still running")?;
        Ok(lock)
    }

    /// Waits for the last proxy to write its last counts.
    pub(crate) async fn await_proxy_exit(&self) {
        let Ok(lock) = File::open(self.folder.join(LOCK)) else { return };
        let began = Instant::now();
        while lock.try_lock().is_err() && began.elapsed() < EXIT_TIMEOUT {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        // A process that is being started at this moment has a copy of the descriptor, and would keep it locked.
        let _ = lock.unlock();
    }
}
