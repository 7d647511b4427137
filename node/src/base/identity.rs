//! Who this node is to its hub.

use anyhow::Result;
use muster_common::base::files::{self, StateFile};
use muster_common::base::home::{Daemon, Home};
use muster_common::base::ids::Name;
use muster_common::client::credentials::{Credentials, EnrolAs};
use muster_common::fleet::token::Token;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Serialize, Deserialize)]
pub struct Identity {
    pub credentials: Credentials,
    /// Who may run jobs here if the machine has no sandbox.
    pub owner: Option<Name>,
}

impl StateFile for Identity {
    const FORMAT: u32 = 1;
}

impl Identity {
    pub fn path(home: &Home) -> PathBuf {
        home.folder(Daemon::Node).join("identity.json")
    }

    pub fn load(home: &Home) -> Result<Option<Self>> {
        <Self as StateFile>::load(&Self::path(home))
    }

    pub fn store(&self, home: &Home) -> Result<()> {
        self.save(&Self::path(home))
    }

    pub async fn join(home: &Home, token: &Token, name: Option<Name>, owner: Option<Name>) -> Result<Self> {
        // Before the token is spent, since this is what fails in a home that cannot be written.
        files::create_private_folder(&home.folder(Daemon::Node))?;
        let identity = Self { credentials: Credentials::enrol(token, EnrolAs::Node { name }).await?, owner };
        identity.store(home)?;
        Ok(identity)
    }
}
