//! A sandbox's folder on the host, and what a job sees of it. Both confined executors mount the same things.

use crate::base::confine::{Mount, User};
use crate::base::folders::{self, Folders};
use anyhow::Result;
use muster_common::base::files;
use muster_common::base::ids::SandboxId;
use muster_common::fleet::posture::Posture;
use std::fs;
use std::path::{Path, PathBuf};

pub(crate) const JOB: &str = "/job";
/// Muster's own mounts.
pub(crate) const MUSTER: &str = "/.muster";
pub(crate) const RUNTIME: &str = "/.muster/bin";
pub(crate) const AGENTS: &str = "/.muster/agents";
pub(crate) const NVM_SHIMS: &str = "/.muster/nvm";
pub(crate) const OBJECTS: &str = "/.muster/objects";
/// From the tree's `.git/objects`, this leads to them in the sandbox and, by a link, on the host.
pub(crate) const OBJECTS_FROM_GIT: &str = "../../../../.muster/objects";
pub(crate) const TRUST: &str = "/.muster/trust";
/// A sandbox has its own of these.
pub(crate) const ETC_FILES: [&str; 4] = ["passwd", "group", "hosts", "resolv.conf"];
/// The empty folders that a job can write in: their names on the host, and their places in the sandbox.
pub(crate) const SCRATCH_FOLDERS: [(&str, &str); 3] =
    [("tmp", "/tmp"), ("var-tmp", "/var/tmp"), ("run", "/run")];
/// Where a step's proxy answers lookups.
pub(crate) const NAME_SERVER: &str = "127.0.0.53";
pub(crate) const HOST_NAME: &str = "muster";
pub(crate) const HOME: &str = "/job/home";
pub(crate) const USER_NAME: &str = "job";
pub(crate) const STANDARD_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, PartialEq)]
pub(crate) struct SandboxDir {
    pub id: SandboxId,
    pub folder: PathBuf,
    pub posture: Posture,
    pub user: User,
}

/// Paths as the job sees them.
pub(crate) struct View {
    /// Holds the tree and the home. Landlock grants nothing else in it.
    pub job: PathBuf,
    pub tree: PathBuf,
    /// `None` if it sees the mirror where the host does.
    pub objects: Option<PathBuf>,
}

impl SandboxDir {
    pub(crate) fn at(folders: &Folders, id: SandboxId, posture: Posture, user: User) -> Self {
        Self { folder: folders.sandboxes.join(id.as_str()), id, posture, user }
    }

    /// Another sandbox on the same tree, home and `/tmp`, which may run while this one does.
    pub(crate) fn beside(&self) -> Self {
        Self { id: SandboxId::random(), ..self.clone() }
    }

    pub(crate) fn job_folder(&self) -> PathBuf {
        self.folder.join("job")
    }

    pub(crate) fn tree(&self) -> PathBuf {
        self.folder.join("job/tree")
    }

    /// The node's own git directory for the tree. It is never mounted.
    pub(crate) fn git_folder(&self) -> PathBuf {
        self.folder.join("git")
    }

    /// The certificates that the job trusts, on the host and as the job sees them.
    pub(crate) fn trust_bundle(&self) -> (PathBuf, PathBuf) {
        (self.folder.join("trust/ca.pem"), Path::new(TRUST).join("ca.pem"))
    }

    /// A confined job's home, on the host and as the job sees it.
    pub(crate) fn home(&self) -> (PathBuf, PathBuf) {
        (self.folder.join("job/home"), HOME.into())
    }

    pub(crate) fn create(&self) -> Result<()> {
        files::create_private_folder(&self.folder)?;
        folders::create_open(&self.job_folder())?;
        [self.tree(), self.git_folder()]
            .iter()
            .try_for_each(|folder| folders::create_for(folder, self.user))?;
        self.complete()
    }

    /// Makes what a sandbox mounts and the folder lacks, as one does that an earlier version made.
    pub(crate) fn complete(&self) -> Result<()> {
        if !self.posture.is_confined() {
            return Ok(());
        }
        folders::create_open(&self.folder.join("trust"))?;
        let files = ETC_FILES.map(|name| self.folder.join(name)).into_iter().zip(self.etc_files());
        for (file, content) in files.filter(|(file, _)| !file.exists()) {
            fs::write(&file, content)?;
            folders::set_mode(&file, 0o644)?;
        }
        let owned =
            SCRATCH_FOLDERS.map(|(name, _)| self.folder.join(name)).into_iter().chain([self.home().0]);
        owned.filter(|folder| !folder.exists()).try_for_each(|folder| folders::create_for(&folder, self.user))
    }

    /// Makes these names mean the sandbox's own loopback. A sandbox that is running sees the change.
    pub(crate) fn name_hosts<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<()> {
        let [_, _, hosts, _] = self.etc_files();
        Ok(fs::write(
            self.folder.join("hosts"),
            names.fold(hosts, |hosts, name| format!("{hosts}127.0.0.1 {name}\n")),
        )?)
    }

    fn etc_files(&self) -> [String; ETC_FILES.len()] {
        let User { uid, gid } = self.user;
        let passwd = format!(
            "root:x:0:0:root:/root:/bin/sh\n{USER_NAME}:x:{uid}:{gid}::{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
        );
        let group = format!("root:x:0:\n{USER_NAME}:x:{gid}:\nnogroup:x:65534:\n");
        [
            passwd,
            group,
            format!("127.0.0.1 localhost {HOST_NAME}\n::1 localhost\n"),
            format!("nameserver {NAME_SERVER}\n"),
        ]
    }

    pub(crate) fn mounts(&self, runtime: &Path, agents: &Path, objects: Option<&Path>) -> Vec<Mount> {
        let mount =
            |source: PathBuf, target: &str, writable| Mount { source, target: target.into(), writable };
        let mut mounts = vec![
            mount(self.job_folder(), JOB, true),
            mount(runtime.to_owned(), RUNTIME, false),
            mount(agents.to_owned(), AGENTS, false),
            mount(self.folder.join("trust"), TRUST, false),
        ];
        mounts.extend(SCRATCH_FOLDERS.map(|(name, target)| mount(self.folder.join(name), target, true)));
        mounts.extend(ETC_FILES.map(|name| mount(self.folder.join(name), &format!("/etc/{name}"), false)));
        mounts.extend(objects.map(|objects| mount(objects.to_owned(), OBJECTS, false)));
        mounts
    }

    pub(crate) fn view(&self) -> View {
        let is_confined = self.posture.is_confined();
        let job = if is_confined { JOB.into() } else { self.job_folder() };
        View { tree: job.join("tree"), job, objects: is_confined.then(|| OBJECTS_FROM_GIT.into()) }
    }
}
