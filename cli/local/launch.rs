//! How `muster up` last started a daemon. Only a daemon with such a record is started or restarted unasked, since any
//! other belongs to a person's terminal or to a service manager.

use muster_common::base::files::StateFile;
use muster_common::base::home::{Daemon, Home};
use muster_common::base::keys::sha256_hex;
use muster_common::config::settings::NAMES;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// This is a stored format. It has digests, since a setting may be a key or a password.
#[derive(Serialize, Deserialize)]
pub(super) struct Launch {
    pub flags: Vec<String>,
    settings_sha256: String,
    /// The digest of each variable that gave a setting.
    variables: BTreeMap<String, String>,
    /// The size of the program's file, and when that was written.
    #[serde(default)]
    pub program: Option<(u64, i64)>,
}

impl StateFile for Launch {
    const FORMAT: u32 = 1;
}

pub(super) fn path(home: &Home, daemon: Daemon) -> PathBuf {
    home.path().join(format!("{daemon}-launch.json"))
}

impl Launch {
    /// Of a daemon that this process would start.
    pub(super) fn now(home: &Home, flags: &[String]) -> Self {
        let variable = |setting: &&str| {
            let name = format!("MUSTER_{}", setting.to_uppercase());
            let value = std::env::var_os(&name).filter(|value| !value.is_empty())?;
            Some((name, sha256_hex(value.as_encoded_bytes())))
        };
        Self {
            flags: flags.to_vec(),
            program: std::env::current_exe()
                .and_then(std::fs::metadata)
                .ok()
                .map(|file| (file.len(), std::os::unix::fs::MetadataExt::mtime(&file))),
            settings_sha256: sha256_hex(&std::fs::read(home.settings_file()).unwrap_or_default()),
            variables: NAMES.iter().filter_map(variable).collect(),
        }
    }

    pub(super) fn of(home: &Home, daemon: Daemon) -> Option<Self> {
        Self::load(&path(home, daemon)).ok().flatten()
    }

    /// The file or variable that gives other settings now. A variable that is merely unset is no change, since that is
    /// how any other terminal looks.
    pub(super) fn change<'a>(&self, now: &'a Self) -> Option<&'a str> {
        let mut changed =
            now.variables.iter().filter(|(name, value)| self.variables.get(*name) != Some(value));
        let file = (self.settings_sha256 != now.settings_sha256).then_some("muster.toml");
        file.or(changed.next().map(|(name, _)| name.as_str()))
    }

    /// The variables that a new start would lose.
    pub(super) fn lost(&self, now: &Self) -> Option<String> {
        let lost = self.variables.keys().filter(|name| !now.variables.contains_key(*name));
        Some(Vec::from_iter(lost.map(String::as_str)).join(", ")).filter(|names| !names.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_value_is_a_change_and_an_unset_variable_is_only_lost() {
        let launch = |file: &str, variables: &[(&str, &str)]| Launch {
            flags: Vec::new(),
            program: None,
            settings_sha256: file.to_owned(),
            variables: variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect(),
        };
        let earlier = launch("a", &[("X", "1")]);
        for (now, change, lost) in [
            (launch("a", &[("X", "1")]), None, None),
            (launch("b", &[("X", "1")]), Some("muster.toml"), None),
            (launch("a", &[("X", "2")]), Some("X"), None),
            (launch("a", &[("Y", "1")]), Some("Y"), Some("X")),
            (launch("a", &[]), None, Some("X")),
        ] {
            assert_eq!((earlier.change(&now), earlier.lost(&now).as_deref()), (change, lost));
        }
    }
}
