//! Keeps a URL that a submitter, a commit or a server has chosen from leading the hub into its own network.

use crate::storage::db::StoreResult;
use anyhow::{Context, Result, ensure};
use muster_common::git::url;
use muster_common::network::{Destination, Host, Rule, Selector, is_public};
use reqwest::Url;
use std::collections::BTreeSet;
use std::net::SocketAddr;

/// The private addresses that an admin has named.
pub(super) struct NamedAddresses {
    /// Each as `HOST`, or `HOST:PORT` where that is not the usual port.
    servers: BTreeSet<String>,
    rules: Vec<Rule>,
}

fn server_of(canonical: &str) -> String {
    canonical.split('/').next().unwrap_or_default().trim_end_matches(":443").to_owned()
}

impl NamedAddresses {
    /// Those of the forges, of the added repositories, and in the host groups and the ceiling.
    pub(super) async fn read(repositories: &super::Repositories) -> StoreResult<Self> {
        let mut servers: BTreeSet<_> = repositories
            .forges
            .rows()
            .await?
            .iter()
            .map(|forge| server_of(forge.url.without_scheme()))
            .collect();
        servers.extend(
            repositories
                .added_origins()
                .await?
                .iter()
                .filter_map(|origin| origin.strip_prefix("url:"))
                .map(server_of),
        );
        let policy = repositories.policy.current().await?;
        let in_ceiling = policy.ceiling.into_iter().flatten().filter_map(|selector| match selector {
            Selector::Rule(rule) => Some(rule),
            Selector::Group(_) => None,
        });
        let rules = policy
            .groups
            .into_values()
            .flatten()
            .chain(in_ceiling)
            .filter(Rule::names_private_address)
            .collect();
        Ok(Self { servers, rules })
    }

    pub(super) fn add(&mut self, canonical: &str) {
        self.servers.insert(server_of(canonical));
    }

    /// The addresses that the hub may connect to for this URL. None means that it need not be held to any.
    pub(super) async fn resolve(&self, url: &Url) -> Result<Vec<SocketAddr>> {
        let (host, port) =
            (url.host_str().context("the URL has no host")?, url.port_or_known_default().unwrap_or(22));
        if url::canonical(url.as_str()).is_some_and(|canonical| self.servers.contains(&server_of(&canonical)))
        {
            return Ok(Vec::new());
        }
        let found: Vec<_> = match tokio::net::lookup_host(format!("{host}:{port}")).await {
            Ok(found) => found.collect(),
            // Only the proxy may be able to resolve it, and that has rules of its own.
            Err(_)
                if url.scheme() == "https"
                    && ["HTTPS_PROXY", "https_proxy"].iter().any(|name| std::env::var_os(name).is_some()) =>
            {
                return Ok(Vec::new());
            }
            Err(error) => return Err(error).with_context(|| format!("cannot resolve {host}")),
        };
        let is_allowed = |address: &SocketAddr| {
            let destination = Destination { host: Host::Address(address.ip().to_canonical()), port };
            is_public(address.ip()) || self.rules.iter().any(|rule| rule.reaches(&destination))
        };
        let allowed: Vec<_> = found.into_iter().filter(is_allowed).collect();
        ensure!(
            !allowed.is_empty(),
            "{host}:{port} is a private address, which the hub reaches only if an admin has named it: with `muster repo add`, \
             with `muster forge add`, or in a host group"
        );
        Ok(allowed)
    }
}

/// Also for git's short form, `user@host:path`.
pub(super) fn parse(remote: &str) -> Result<Url> {
    let whole = if remote.contains("://") {
        remote.to_owned()
    } else {
        format!("ssh://{}", remote.replacen(':', "/", 1))
    };
    // Parsers disagree about these, so git might connect to another host than the one that was checked.
    let authority = whole.split('/').nth(2).unwrap_or_default();
    let host = authority.rsplit('@').next().unwrap_or_default();
    ensure!(
        !authority.contains(['\\', '?', '#'])
            && authority.matches('@').count() <= 1
            && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:[]".contains(&byte)),
        "the URL's host or login has a character that must be percent-encoded"
    );
    Url::parse(&whole).context("the URL cannot be read")
}
