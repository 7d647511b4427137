//! The host executor: a supervisor in namespaces of its own, or a plain child process.

use super::cgroups::Cgroups;
use super::home_toolchains::HomeToolchains;
use super::nvm::Nvm;
use super::runtime::Runtime;
use super::{Executor, Launch, Progress, ResolvedImage};
use crate::base::confine::{Mount, NamespacePlan};
use crate::base::sandbox_dir::{
    ETC_FILES, JOB, MUSTER, NVM_SHIMS, SCRATCH_FOLDERS, STANDARD_PATH, SandboxDir,
};
use crate::supervisor::IdleSupervisor;
use crate::supervisor::fork_server::ForkServer;
use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use muster_common::base::home::Home;
use muster_common::config::settings::Settings;
use muster_common::fleet::attestation::LimitedBy;
use std::collections::BTreeMap;

use std::os::unix::fs::MetadataExt;

use std::path::{Path, PathBuf};

use std::sync::Arc;

/// Where a system keeps its tools and their settings. A sandbox sees those that exist, read-only.
pub(crate) const SYSTEM_FOLDERS: [&str; 11] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc",
    "/opt",
    "/nix/store",
    "/sys/devices/system/cpu",
];

/// A plain job inherits the node's environment, but for what would steer Muster or git to the wrong place or name.
const NOT_INHERITED: [&str; 6] =
    ["MUSTER_", "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_AUTHOR_", "GIT_COMMITTER_"];

pub(crate) fn drop_steering_variables(command: &mut tokio::process::Command) {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names
        .filter(|name| NOT_INHERITED.iter().any(|start| name.starts_with(start)))
        .for_each(|name| _ = command.env_remove(name));
}

pub(super) struct HostExecutor {
    /// `None` for the plain child process.
    world: Option<World>,
    fork_server: ForkServer,
}

/// What every host sandbox of this node sees of the host.
struct World {
    mounts: Vec<Mount>,
    hidden: Vec<PathBuf>,
    state: PathBuf,
    path: Vec<PathBuf>,
    /// Where in `path` the system's folders begin.
    first_system_folder: usize,
    shows_home_toolchains: bool,
    cgroups: Option<Cgroups>,
    runtime: Arc<Runtime>,
}

/// The same with the toolchains that the user's home has at the moment.
struct HostMounts {
    mounts: Vec<Mount>,
    hidden: Vec<PathBuf>,
    nvm: Option<Nvm>,
}

fn read_only(source: &Path, target: &Path) -> Mount {
    Mount { source: source.into(), target: target.into(), writable: false }
}

impl World {
    fn home_toolchains(&self) -> HomeToolchains {
        if self.shows_home_toolchains { HomeToolchains::find() } else { HomeToolchains::default() }
    }

    fn env(&self) -> BTreeMap<String, String> {
        let (home, (listed, rest)) = (self.home_toolchains(), self.path.split_at(self.first_system_folder));
        let mut path = Vec::new();
        for folder in listed.iter().chain(&home.path).chain(rest).map(|folder| folder.display().to_string()) {
            if !path.contains(&folder) {
                path.push(folder);
            }
        }
        let own = [("PATH", path.join(":")), ("LANG", "C.UTF-8".to_owned())];
        home.env.into_iter().chain(own).map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// Whether a mount shows it, and no hidden folder inside that mount covers it again.
    fn shows(&self, mounts: &[Mount], path: &Path) -> bool {
        let covers =
            |mount: &Mount, hidden: &PathBuf| hidden.starts_with(&mount.target) && path.starts_with(hidden);
        let mut above = mounts.iter().filter(|mount| path.starts_with(&mount.target));
        above.any(|mount| !self.hidden.iter().any(|hidden| covers(mount, hidden)))
    }

    fn mounts(&self) -> HostMounts {
        let (home, mut mounts, mut hidden) =
            (self.home_toolchains(), self.mounts.clone(), self.hidden.clone());
        for part in &home.shown {
            let Some(real) = part.canonicalize().ok() else { continue };
            if check_place(part, &real, &self.state, &self.hidden).is_ok() {
                for place in [&real, part] {
                    if !self.shows(&mounts, place) {
                        mounts.push(read_only(&real, place));
                    }
                }
            }
        }
        for file in home.blanked {
            hidden.extend(
                file.canonicalize().into_iter().chain([file]).filter(|file| self.shows(&mounts, file)),
            );
        }
        HostMounts { mounts, hidden, nvm: home.nvm }
    }

    fn plan(&self, Launch { sandbox, objects, limits, .. }: Launch<'_>) -> Result<NamespacePlan> {
        let HostMounts { mut mounts, hidden, nvm } = self.mounts();
        if let Some(nvm) = nvm {
            let shims = sandbox.folder.join("nvm");
            nvm.write_shims(&shims).context("cannot write the shims for nvm")?;
            mounts.push(read_only(&shims, Path::new(NVM_SHIMS)));
        }
        mounts.extend(sandbox.mounts(&self.runtime.folder, &self.runtime.agents, objects));
        // The host's /etc is read-only here, so only a file that it has can be covered.
        mounts.retain(|mount| {
            mount.target != Path::new("/etc/resolv.conf") || mount.target.symlink_metadata().is_ok()
        });
        let groups = self
            .cgroups
            .as_ref()
            .map(|cgroups| cgroups.create(sandbox.id.as_str(), limits))
            .transpose()?
            .unwrap_or_default();
        mounts.extend(groups.mounts);
        Ok(NamespacePlan {
            root: sandbox.folder.join("root"),
            user: sandbox.user,
            mounts,
            hidden,
            cgroups: groups.member_files,
            limits,
        })
    }
}

impl HostExecutor {
    pub(super) fn plain() -> Self {
        Self { world: None, fork_server: ForkServer::new(drop_steering_variables) }
    }

    pub(super) fn confined(
        home: &Home,
        settings: &Settings,
        runtime: Arc<Runtime>,
        node_label: &str,
    ) -> Result<Self> {
        let state = home.path().canonicalize()?;
        let system: Vec<&Path> =
            SYSTEM_FOLDERS.iter().map(Path::new).filter(|folder| folder.exists()).collect();
        // A service account may have `/` or `/usr/sbin` for a home, and hiding that would hide the tools.
        let has_tools =
            |folder: &Path| std::env::split_paths(STANDARD_PATH).any(|tools| tools.starts_with(folder));
        let user_home =
            std::env::home_dir().and_then(|home| home.canonicalize().ok()).filter(|home| !has_tools(home));
        let hidden: Vec<PathBuf> = user_home.into_iter().chain([state.clone()]).collect();
        let is_system = |path: &Path| {
            system.iter().any(|folder| path.starts_with(folder))
                && !hidden.iter().any(|folder| path.starts_with(folder))
        };

        let mut mounts: Vec<Mount> = system.iter().map(|folder| read_only(folder, folder)).collect();
        for toolchain in &settings.toolchains {
            let real = check_toolchain(toolchain, &state, &hidden)
                .with_context(|| format!("toolchains: {}", toolchain.display()))?;
            let places = [Some(&real), (*toolchain != real).then_some(toolchain)];
            mounts.extend(
                places
                    .into_iter()
                    .flatten()
                    .filter(|place| !is_system(place))
                    .map(|place| read_only(&real, place)),
            );
        }

        let is_visible = |folder: &PathBuf| {
            is_system(folder) || settings.toolchains.iter().any(|listed| folder.starts_with(listed))
        };
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let programs = |toolchain: &PathBuf| {
            Some(toolchain.join("bin")).filter(|bin| bin.is_dir()).unwrap_or(toolchain.clone())
        };
        let path: Vec<PathBuf> = std::env::split_paths(&inherited)
            .filter(is_visible)
            .chain(settings.toolchains.iter().map(programs))
            .chain(std::env::split_paths(STANDARD_PATH))
            .collect();
        let first_system_folder = path.iter().position(|folder| is_system(folder)).unwrap_or(path.len());
        let shows_home_toolchains = settings.home_toolchains;
        let cgroups = (settings.cgroups
            && settings.executor == muster_common::config::settings::ExecutorChoice::Host)
            .then(|| Cgroups::find(node_label))
            .flatten();
        cgroups.iter().for_each(Cgroups::sweep);
        let world = World {
            mounts,
            hidden,
            state,
            path,
            first_system_folder,
            shows_home_toolchains,
            cgroups,
            runtime,
        };
        Ok(Self { world: Some(world), fork_server: ForkServer::new(|command| _ = command.env_clear()) })
    }
}

/// Returns the folder's real path.
fn check_toolchain(toolchain: &Path, state: &Path, hidden: &[PathBuf]) -> Result<PathBuf> {
    let real = toolchain.canonicalize().context("it cannot be found; take it off the list, or make it")?;
    ensure!(real.is_dir(), "it is not a folder");
    check_place(toolchain, &real, state, hidden).map(|()| real)
}

fn check_place(named: &Path, real: &Path, state: &Path, hidden: &[PathBuf]) -> Result<()> {
    ensure!(
        !hidden.iter().any(|folder| folder.starts_with(real)) && !real.starts_with(state),
        "it would show jobs the user's home or Muster's state; list the toolchain's own folder"
    );
    let is_taken = |path: &Path| {
        SCRATCH_FOLDERS.iter().any(|(_, place)| path == Path::new(place))
            || [JOB, MUSTER, "/dev", "/proc"].iter().any(|taken| path.starts_with(taken))
    };
    ensure!(!is_taken(real) && !is_taken(named), "sandboxes have something else at that path");
    Ok(())
}

#[async_trait]
impl Executor for HostExecutor {
    async fn prepare(&self, image: Option<&str>, _: Progress<'_>) -> Result<ResolvedImage> {
        ensure!(image.is_none(), "an image needs a container, and this node runs none");
        Ok(ResolvedImage {
            image_digest: None,
            image_build: None,
            env: self.world.as_ref().map(World::env).unwrap_or_default(),
        })
    }

    fn surroundings(&self) -> Result<String> {
        let Some(HostMounts { mounts, hidden, nvm }) = self.world.as_ref().map(World::mounts) else {
            return Ok(String::new());
        };
        // A mount stays with a folder that has been replaced, and comes off a file that has.
        let covered = ETC_FILES.map(|name| Path::new("/etc").join(name));
        let paths = mounts.iter().map(|mount| &mount.source).chain(&hidden).chain(&covered);
        let files: Vec<_> = paths
            .map(|path| {
                [path.metadata(), path.symlink_metadata()]
                    .map(|file| file.ok().map(|file| (file.dev(), file.ino())))
            })
            .collect();
        Ok(format!("{:?}", (&mounts, &hidden, files, nvm.map(|nvm| nvm.script()).transpose()?)))
    }

    fn limited_by(&self) -> Option<LimitedBy> {
        Some(self.world.as_ref()?.cgroups.as_ref().map_or(LimitedBy::Supervisor, Cgroups::kind))
    }

    async fn launch(&self, launch: Launch<'_>) -> Result<IdleSupervisor> {
        let neighbour = match launch.network {
            Some(network) => Some(
                network
                    .spool
                    .sandbox_socket(false)
                    .await
                    .context("the network of the job's services is gone")?,
            ),
            None => None,
        };
        self.fork_server
            .supervisor(self.world.as_ref().map(|world| world.plan(launch)).transpose()?, neighbour)
            .await
    }

    async fn destroy(&self, sandbox: &SandboxDir) -> bool {
        match self.world.as_ref().and_then(|world| world.cgroups.as_ref()) {
            Some(cgroups) => cgroups.remove(sandbox.id.as_str()).await,
            None => false,
        }
    }
}
