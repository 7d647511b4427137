//! Whoever can read the hub's files owns the hub, so its home is logged in as an admin.

use crate::access::authority::Authority;
use crate::access::people::People;
use anyhow::Result;
use muster_common::base::files::StateFile;
use muster_common::base::home::{self, Home};
use muster_common::base::ids::Name;
use muster_common::base::keys::{PrivateKey, sha256_hex};
use muster_common::client::connect;
use muster_common::client::credentials::Credentials;
use muster_common::fleet::role::Role;

pub(crate) async fn ensure(
    home: &Home,
    people: &People,
    authority: &Authority,
    hub: &connect::Hub,
) -> Result<Name> {
    let login = match working_login(home, people).await? {
        Some(login) => Credentials { hub: hub.clone(), ..login },
        None => new_login(people, authority, hub).await?,
    };
    if let Some(kept) = login.log_in(home)? {
        tracing::warn!("this home was logged in to another hub; that login is now in {}", kept.display());
    }
    Ok(login.name)
}

async fn working_login(home: &Home, people: &People) -> Result<Option<Credentials>> {
    let Ok(Some(login)) = Credentials::load(&home.login_file()) else { return Ok(None) };
    let Ok(key) = PrivateKey::from_pem(&login.key_pem) else { return Ok(None) };
    let holder = people.key_holder(&sha256_hex(key.public_key())).await?;
    Ok(holder.is_some_and(|holder| holder.role == Role::Admin).then_some(login))
}

async fn new_login(people: &People, authority: &Authority, hub: &connect::Hub) -> Result<Credentials> {
    let mut name = Name::from_hint(&home::os_user());
    if people.person(&name).await?.is_some_and(|person| person.role != Role::Admin) {
        name = name.with_random_suffix();
    }
    let key = PrivateKey::generate()?;
    let issued = authority.issue(&key.signing_request()?, &name, Role::Admin)?;
    people.enrol(None, &name, Role::Admin, &issued.key_sha256, crate::clock::now()).await?;
    Ok(Credentials {
        name,
        role: Role::Admin,
        hub: hub.clone(),
        authority_pem: authority.pem(),
        certificate_pem: issued.pem,
        key_pem: key.to_pem(),
    })
}
