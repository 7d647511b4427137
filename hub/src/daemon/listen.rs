//! The hub's port, and the addresses at which others reach it.

use crate::api::http::Site;
use anyhow::{Context, Result, ensure};
use muster_common::base::files::StateFile;
use muster_common::base::home::{self, Daemon, Home};
use muster_common::client::connect;
use muster_common::config::settings::Settings;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use tokio::net::TcpListener;

const DEFAULT_ADDRESS: &str = "0.0.0.0:7411";

/// Where the hub of a home listens or last listened.
#[derive(Clone, Serialize, Deserialize)]
pub struct Listening {
    /// Of the last hub that got ready.
    pub pid: Option<u32>,
    /// As it was given, so perhaps with port 0.
    pub requested: String,
    pub bound: SocketAddr,
    pub advertised: Vec<String>,
    /// How to reach it from this machine.
    pub local: connect::Hub,
    #[serde(default)]
    pub console: Option<Site>,
}

impl StateFile for Listening {
    const FORMAT: u32 = 1;
}

impl Listening {
    pub(crate) fn path(home: &Home) -> PathBuf {
        home.folder(Daemon::Hub).join("listening.json")
    }

    pub fn of(home: &Home) -> Option<Self> {
        Self::load(&Self::path(home)).ok().flatten()
    }

    /// Whether the hub that runs now has got ready.
    pub fn is_ready(&self, home: &Home) -> bool {
        self.pid.is_some() && self.pid == home.running(Daemon::Hub)
    }
}

/// `local` has no authority yet.
pub(crate) async fn bind(home: &Home, settings: &Settings) -> Result<(TcpListener, Listening)> {
    let earlier = Listening::of(home);
    // Nodes and logins hold the old address, so it stays until somebody asks for another.
    let requested = (settings.listen.clone())
        .or_else(|| earlier.as_ref().map(|earlier| earlier.requested.clone()))
        .unwrap_or_else(|| DEFAULT_ADDRESS.to_owned());
    let mut address = (tokio::net::lookup_host(&requested).await.ok().and_then(|mut found| found.next()))
        .with_context(|| format!("cannot resolve {requested}; give --listen an address of this machine"))?;
    if let (0, Some(earlier)) = (address.port(), &earlier) {
        address.set_port(earlier.bound.port());
    }
    let listener = TcpListener::bind(address).await.map_err(|error| {
        anyhow::anyhow!(
            "cannot listen on {address}: {error}; free that port, or choose another with --listen"
        )
    })?;
    let bound = listener.local_addr()?;
    let local = SocketAddr::new(own_ip(bound.ip()), bound.port()).to_string();
    let advertised = match &settings.advertise[..] {
        [] if bound.ip().is_unspecified() => [guess_addresses(bound.port()), vec![local.clone()]].concat(),
        [] => vec![local.clone()],
        given => given.to_vec(),
    };
    ensure!(
        !advertised.iter().any(|address| address.ends_with(":0")),
        "--advertise needs a real port, not 0"
    );
    let local = connect::Hub { addresses: vec![local], authority_sha256: String::new() };
    let console = earlier.and_then(|earlier| earlier.console);
    Ok((listener, Listening { pid: Some(std::process::id()), requested, bound, advertised, local, console }))
}

fn own_ip(bound: IpAddr) -> IpAddr {
    match bound {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        other => other,
    }
}

/// This machine's name, then its IPv4 addresses but for those of container bridges.
fn guess_addresses(port: u16) -> Vec<String> {
    let networks = sysinfo::Networks::new_with_refreshed_list();
    let mut ips: Vec<_> = (networks.iter())
        .filter(|(name, _)| !["docker", "br-", "veth"].iter().any(|prefix| name.starts_with(prefix)))
        .flat_map(|(_, network)| network.ip_networks())
        .filter(|ip| matches!(ip.addr, IpAddr::V4(ip) if !ip.is_loopback() && !ip.is_link_local()))
        .map(|ip| ip.addr.to_string())
        .collect();
    ips.sort();
    let hosts = std::iter::once(home::host_name()).chain(ips).filter(|host| !host.is_empty());
    hosts.take(5).map(|host| format!("{host}:{port}")).collect()
}
