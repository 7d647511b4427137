//! `MUSTER_HOME`: where things lie in it, and which daemons run from it.

use crate::base::files;
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::process::{FlockType, fcntl_getlk};
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Debug, Clone)]
pub struct Home(PathBuf);

crate::string_enum! {
    pub enum Daemon { Hub, Node }
}

/// Held for as long as a daemon runs.
pub struct DaemonLock {
    _file: File,
}

impl Home {
    pub fn from_environment() -> Result<Self> {
        let path = match std::env::var_os("MUSTER_HOME").filter(|path| !path.is_empty()) {
            Some(path) => PathBuf::from(path),
            None => dirs::data_dir().context("this user has no home folder; set MUSTER_HOME")?.join("muster"),
        };
        Self::at(&path)
    }

    pub fn at(path: &Path) -> Result<Self> {
        ensure!(path.to_str().is_some(), "MUSTER_HOME must be valid UTF-8, and {path:?} is not");
        Ok(Self(std::path::absolute(path)?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn settings_file(&self) -> PathBuf {
        self.0.join("muster.toml")
    }

    pub fn login_file(&self) -> PathBuf {
        self.0.join("login.json")
    }

    pub fn folder(&self, daemon: Daemon) -> PathBuf {
        self.0.join(daemon.to_string())
    }

    /// Where `muster up` sends a daemon's own log.
    pub fn log_file(&self, daemon: Daemon) -> PathBuf {
        self.0.join(format!("{daemon}.log"))
    }

    /// It exists from `muster down` until the hub is started again, so that no command waits for that hub.
    pub fn stop_mark(&self) -> PathBuf {
        self.0.join("stopped")
    }

    fn lock_file(&self, daemon: Daemon) -> PathBuf {
        self.folder(daemon).join("lock")
    }

    /// Makes this process the only such daemon in this home.
    pub fn lock(&self, daemon: Daemon) -> Result<DaemonLock> {
        files::create_private_folder(&self.folder(daemon))?;
        let path = self.lock_file(daemon);
        let file = File::options()
            .create(true)
            .append(true)
            .open(&path)
            .with_context(|| format!("cannot open {}", path.display()))?;
        // `running` holds the lock for an instant when nobody else does.
        for _ in 0..20 {
            match file.try_lock() {
                Ok(()) => {
                    file.set_len(0)?;
                    // The kernel names the holder of this kind of lock. On NFS it clashes with the first.
                    let _ = fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive);
                    return Ok(DaemonLock { _file: file });
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
                Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
            }
        }
        bail!(
            "a {daemon} is already running from {}; stop it with `muster down`, or set another MUSTER_HOME",
            self.0.display()
        )
    }

    /// The daemon's process id as this process sees it, or 0 if it is out of sight, as from a container. The
    /// kernel says who holds the lock, so the id is never a recycled one, nor that of another PID namespace.
    pub fn running(&self, daemon: Daemon) -> Option<u32> {
        let file = File::open(self.lock_file(daemon)).ok()?;
        let holder = fcntl_getlk(&file, &FlockType::WriteLock.into()).ok()??;
        Some(holder.pid.map_or(0, |pid| pid.as_raw_nonzero().get().unsigned_abs()))
    }
}

/// The login name of the user who runs this process.
pub fn os_user() -> String {
    let uid = rustix::process::getuid().as_raw();
    let users = sysinfo::Users::new_with_refreshed_list();
    let listed = users.iter().find(|user| **user.id() == uid).map(|user| user.name().to_owned());
    listed.or_else(|| std::env::var("USER").ok()).unwrap_or_else(|| format!("user{uid}"))
}

pub fn host_name() -> String {
    sysinfo::System::host_name().unwrap_or_default()
}
