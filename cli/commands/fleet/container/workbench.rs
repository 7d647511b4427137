//! A workbench's folder in `MUSTER_HOME`: its logins, its workspace, and the files that Compose reads.

use super::variables::{self, Variables};
use anyhow::Result;
use muster_common::base::files::{self, StateFile};
use muster_common::base::home::Home;
use muster_common::base::ids::Name;
use muster_common::base::keys::sha256_hex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::fs::File;
use std::path::PathBuf;

const TEMPLATE: &str = include_str!("compose.yaml");
pub(super) const SERVICE: &str = "workbench";
pub(super) const DEFAULT_NAME: &str = "default";
pub(super) const IMAGE: &str = "coderluii/holyclaude:1.2.2";
pub(super) const UI_PORT: u16 = 3001;
/// Where a browser is sent after a login to Codex.
pub(super) const CODEX_PORT: u16 = 1455;

pub(super) struct Workbench {
    pub name: Name,
    pub folder: PathBuf,
    /// Compose's project, and the container's name. It differs between the users of one engine.
    pub project: String,
}

/// The flags that hold until they are given again. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Choices {
    /// `None` follows [`IMAGE`] through upgrades.
    pub image: Option<String>,
    pub port: Option<u16>,
}

impl StateFile for Choices {
    const FORMAT: u32 = 1;
}

/// What the template is filled in with.
pub(super) struct Plan {
    pub image: String,
    /// On the host and in the container.
    pub ports: Vec<(u16, u16)>,
}

impl Workbench {
    pub(super) fn at(home: &Home, name: Name) -> Self {
        let folder = home.path().join("workbenches").join(name.as_str());
        let digest = sha256_hex(folder.components().collect::<PathBuf>().as_os_str().as_encoded_bytes());
        let letters: String = name.as_str().chars().filter(char::is_ascii_alphanumeric).take(24).collect();
        Self {
            project: format!("muster-workbench-{}-{}", letters.to_lowercase(), &digest[..8]),
            name,
            folder,
        }
    }

    pub(super) fn logins(&self) -> PathBuf {
        self.folder.join("claude")
    }

    pub(super) fn workspace(&self) -> PathBuf {
        self.folder.join("workspace")
    }

    pub(super) fn volume(&self) -> String {
        format!("{}_cloudcli", self.project)
    }

    pub(super) fn compose_file(&self) -> PathBuf {
        self.folder.join("compose.yaml")
    }

    pub(super) fn variables_file(&self) -> PathBuf {
        self.folder.join("variables.yaml")
    }

    fn choices_file(&self) -> PathBuf {
        self.folder.join("choices.json")
    }

    pub(super) fn is_set_up(&self) -> bool {
        self.compose_file().exists()
    }

    /// As in "muster container logs --name client".
    pub(super) fn command(&self, verb: &str) -> String {
        let flag =
            if self.name.as_str() == DEFAULT_NAME { String::new() } else { format!(" --name {}", self.name) };
        format!("`muster container {verb}{flag}`")
    }

    pub(super) fn how_to_start(&self) -> String {
        format!("{} starts it", self.command("up"))
    }

    /// Held while the container is changed, so that two worktrees do not both try.
    pub(super) fn take_turn(&self) -> Result<File> {
        files::create_private_folder(&self.folder)?;
        let lock = File::create(self.folder.join("lock"))?;
        lock.lock()?;
        Ok(lock)
    }

    pub(super) fn choices(&self) -> Result<Choices> {
        Ok(Choices::load(&self.choices_file())?.unwrap_or_default())
    }

    /// `user` is the ids that this user has inside a container.
    pub(super) fn write(
        &self,
        choices: &Choices,
        plan: &Plan,
        user: (u32, u32),
        variables: &Variables,
    ) -> Result<()> {
        // Docker would make them as root.
        [self.logins(), self.workspace()]
            .iter()
            .try_for_each(|folder| files::create_private_folder(folder))?;
        let ports = plan.ports.iter().map(|(host, inside)| format!("127.0.0.1:{host}:{inside}"));
        let values = json!({
            "image": plan.image,
            "project": self.project,
            "ports": ports.collect::<Value>(),
            "uid": user.0.to_string(),
            "gid": user.1.to_string(),
            "zone": jiff::tz::TimeZone::system().iana_name().unwrap_or("UTC"),
            "logins": self.logins(),
            "workspace": self.workspace(),
        });
        variables::save(&self.variables_file(), variables)?;
        choices.save(&self.choices_file())?;
        files::write_durably(&self.compose_file(), fill_in(&values).as_bytes())
    }
}

/// JSON is YAML, and Compose expands a `$` unless it is doubled.
pub(super) fn for_compose(value: &Value) -> String {
    value.to_string().replace('$', "$$")
}

fn fill_in(values: &Value) -> String {
    let fill = |line: &str| match line.strip_suffix("}}").and_then(|line| line.split_once("{{")) {
        Some((start, name)) => format!("{start}{}\n", for_compose(&values[name])),
        None => format!("{line}\n"),
    };
    TEMPLATE.lines().map(fill).collect()
}
