//! What nodes can enforce, and what jobs ask for.

use crate::Error;
use crate::base::ids::Name;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

crate::string_enum! {
    /// A way of running jobs that a node has shown to work.
    pub enum Posture { LinuxDockerLandlock, LinuxLandlock, LinuxHost, MacosHost }
}

impl Posture {
    pub fn is_confined(self) -> bool {
        matches!(self, Self::LinuxDockerLandlock | Self::LinuxLandlock)
    }

    /// With the words for where its jobs run, since `linux_host` is not the host sandbox.
    pub fn explained(self) -> String {
        let place = match self {
            Self::LinuxDockerLandlock => "container",
            Self::LinuxLandlock => "host sandbox",
            Self::LinuxHost | Self::MacosHost => "unconfined",
        };
        format!("{self} ({place})")
    }

    /// The posture of an unconfined job on a node that has this one.
    pub fn unconfined(self) -> Self {
        if self == Self::MacosHost { Self::MacosHost } else { Self::LinuxHost }
    }
}

crate::string_enum! {
    /// One thing that a node has shown it enforces. The hub derives these from attestations.
    pub enum Capability {
        /// Files outside the job's own are out of reach, and the job holds no privilege.
        Sandbox,
        Container,
        NetworkIsolation,
        /// Landlock itself stops truncation (ABI 3). Below that, only the mounts do.
        LandlockTruncate,
        /// Landlock itself stops connections to unix sockets (ABI 9). Below that, only the mounts do.
        LandlockUnixSockets,
        CpuLimit,
        MemoryLimit,
        ProcessLimit,
        /// Somebody is allowed to run jobs unconfined.
        Host,
    }
}

pub type Capabilities = BTreeSet<Capability>;

crate::string_enum! {
    #[derive(Default)]
    pub enum Isolation {
        #[default]
        Sandbox,
        Container,
        Host,
        Any,
    }
}

/// The entry of [`AllowHost`] that stands for every admin.
pub const ADMINS: &str = "@admins";

/// Who may run unconfined on a node: names of people, or [`ADMINS`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct AllowHost(Vec<String>);

impl AllowHost {
    pub fn only(person: Option<&Name>) -> Self {
        Self(vec![person.map_or(ADMINS, Name::as_str).to_owned()])
    }

    pub fn allows(&self, person: &Name, is_admin: bool) -> bool {
        self.0.iter().any(|entry| entry == person.as_str() || (is_admin && entry == ADMINS))
    }

    pub fn entries(&self) -> &[String] {
        &self.0
    }
}

impl TryFrom<Vec<String>> for AllowHost {
    type Error = Error;
    fn try_from(entries: Vec<String>) -> Result<Self, Error> {
        for entry in entries.iter().filter(|entry| *entry != ADMINS) {
            entry.parse::<Name>()?;
        }
        Ok(Self(entries))
    }
}
