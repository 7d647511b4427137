//! Removes all that `muster up` has made in a home, and nothing else there.

use super::launch::{self, Launch};
use super::{fleet, start_report};
use crate::Context;
use crate::client::is_own_hub;
use anyhow::{Context as _, Result, ensure};
use muster_common::base::files::StateFile;
use muster_common::base::home::{Daemon, Home};
use muster_common::client::credentials::Credentials;
use muster_node::Identity;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// Returns whether there is anything to erase. Fails if some of it is not from `muster up`.
pub(crate) fn check(home: &Home) -> Result<bool> {
    let place = home.path().display();
    ensure!(
        Identity::load(home)?.is_none_or(|node| is_own_hub(home, &node.credentials)),
        "{place} holds a node of another hub, so nothing is erased; `muster node leave` takes it out of that fleet"
    );
    let hub = home.folder(Daemon::Hub);
    ensure!(
        !hub.join("elsewhere.json").exists(),
        "the hub in {place} has data in PostgreSQL or a bucket, and may hold the only key to it, so nothing is erased; \
         remove those and the folder yourself"
    );
    let is_from_up = Launch::of(home, Daemon::Hub).is_some();
    ensure!(
        is_from_up || !(hub.exists() || home.folder(Daemon::Node).exists()),
        "what is in {place} was not last started by `muster up`, so nothing is erased; \
         if it should be, stop it and any service that runs it, and run `muster up` first"
    );
    Ok(is_from_up)
}

/// No daemon may be running. After an interruption it can be run again.
pub(crate) async fn run(Context { home, settings, .. }: &Context) -> Result<()> {
    // First, so that no other command starts a hub that is half gone.
    for path in entries(home).iter().filter(|path| is_login(path)) {
        if Credentials::load(path).ok().flatten().is_some_and(|login| is_own_hub(home, &login)) {
            remove(path)?;
        }
    }
    if home.folder(Daemon::Node).exists() {
        muster_node::erase(home, settings)
            .await
            .context("cannot erase the node; mend this, and run the command again")?;
    }
    for daemon in [Daemon::Node, Daemon::Hub] {
        let log = home.log_file(daemon);
        let made = [home.folder(daemon), log.with_extension("log.1"), log, start_report::path(home, daemon)];
        made.iter().chain([&launch::path(home, daemon)]).try_for_each(|path| remove(path))?;
    }
    put_other_login_back(home)?;
    if !entries(home).iter().any(|path| is_login(path)) {
        remove(&home.path().join("hubs.json"))?;
    }
    Ok(())
}

/// Removes the marks of `up` and `down`, and the home if that leaves it empty. Returns what stays in it.
pub(crate) fn clear_marks(home: &Home) -> Result<Vec<PathBuf>> {
    [home.stop_mark(), fleet::unfinished_mark(home), super::daemons::turn_file(home)]
        .iter()
        .try_for_each(|path| remove(path))?;
    let _ = std::fs::remove_dir(home.path());
    Ok(entries(home))
}

/// `muster up` moves a login to another hub aside. Of several, nobody can tell which was in use.
fn put_other_login_back(home: &Home) -> Result<()> {
    match &Vec::from_iter(entries(home).into_iter().filter(|path| is_login(path)))[..] {
        [only] if !home.login_file().exists() => Ok(std::fs::rename(only, home.login_file())?),
        _ => Ok(()),
    }
}

fn is_login(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"login."))
        && path.extension().is_some_and(|ending| ending == "json")
}

fn entries(home: &Home) -> Vec<PathBuf> {
    let listed = std::fs::read_dir(home.path()).into_iter().flatten().flatten();
    let mut paths: Vec<_> = listed.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { std::fs::remove_dir_all(path) } else { std::fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}
