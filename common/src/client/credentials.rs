//! A key and its certificate from a hub: a person's login, or a node's identity.

use crate::base::files::{self, StateFile};
use crate::base::home::Home;
use crate::base::ids::Name;
use crate::base::keys::PrivateKey;
use crate::base::wire;
use crate::client::connect::{self, Hub};
use crate::fleet::role::Role;
use crate::fleet::token::Token;
use anyhow::Result;
use muster_proto::v1::enrolment_client::EnrolmentClient;
use muster_proto::v1::{EnrolRequest, RenewRequest};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    pub name: Name,
    pub role: Role,
    pub hub: Hub,
    /// The certificate that `hub` pins. Receipts are checked against it.
    pub authority_pem: String,
    pub certificate_pem: String,
    pub key_pem: String,
}

impl StateFile for Credentials {
    const FORMAT: u32 = 1;
}

pub enum EnrolAs {
    Person,
    Node { name: Option<Name> },
}

impl Credentials {
    /// Makes a key, which never leaves this machine, and spends the token on a certificate for it.
    pub async fn enrol(token: &Token, applicant: EnrolAs) -> Result<Self> {
        let hub = Hub { addresses: token.addresses.clone(), authority_sha256: token.authority_sha256() };
        let key = PrivateKey::generate()?;
        let (as_node, name, name_hint) = match applicant {
            EnrolAs::Person => (false, None, crate::base::home::os_user()),
            EnrolAs::Node { name } => (true, name.map(String::from), crate::base::home::host_name()),
        };
        let request = EnrolRequest {
            secret: token.secret.to_vec(),
            signing_request: key.signing_request()?,
            as_node,
            name,
            name_hint,
        };
        let mut client = EnrolmentClient::new(connect::anonymous(&hub)?);
        let granted = client.enrol(request).await?.into_inner();
        Ok(Self {
            name: granted.name.try_into()?,
            role: wire::word(&granted.role, "role")?,
            hub,
            authority_pem: granted.authority_pem,
            certificate_pem: granted.certificate_pem,
            key_pem: key.to_pem(),
        })
    }

    /// Gets a node a fresh certificate, and returns how long that lasts. It works with an expired one too.
    pub async fn renew(&mut self) -> Result<Duration> {
        let request =
            RenewRequest { signing_request: PrivateKey::from_pem(&self.key_pem)?.signing_request()? };
        let renewed = EnrolmentClient::new(connect::anonymous(&self.hub)?).renew(request).await?.into_inner();
        self.certificate_pem = renewed.certificate_pem;
        Ok(Duration::from_millis(renewed.lifetime_ms))
    }

    /// Makes this the home's login. A login to another hub is moved aside, and its new path returned.
    pub fn log_in(&self, home: &Home) -> Result<Option<PathBuf>> {
        files::create_private_folder(home.path())?;
        let path = home.login_file();
        let mut kept = None;
        if let Ok(Some(earlier)) = Self::load(&path)
            && earlier.hub.authority_sha256 != self.hub.authority_sha256
        {
            let fingerprint: String = earlier.hub.authority_sha256.chars().take(8).collect();
            earlier.save(kept.insert(path.with_extension(format!("{fingerprint}.json"))))?;
        }
        self.save(&path)?;
        Ok(kept)
    }
}
