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
pub(crate) const NVM_SHIMS: &str = "/.muster/nvm";
pub(crate) const OBJECTS: &str = "/.muster/objects";
/// From the tree's `.git/objects`, this leads to them in the sandbox and, by a link, on the host.
pub(crate) const OBJECTS_FROM_GIT: &str = "../../../../.muster/objects";
pub(crate) const TRUST: &str = "/.muster/trust";
/// A sandbox has its own of these.
pub(crate) const ETC_FILES: [&str; 3] = ["passwd", "group", "hosts"];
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
        let mut owned = vec![self.tree(), self.git_folder()];
        if self.posture.is_confined() {
            owned.extend([self.home().0, self.folder.join("tmp")]);
            folders::create_open(&self.folder.join("trust"))?;
            for (name, content) in ETC_FILES.into_iter().zip(self.etc_files()) {
                fs::write(self.folder.join(name), content)?;
                folders::set_mode(&self.folder.join(name), 0o644)?;
            }
        }
        owned.iter().try_for_each(|folder| folders::create_for(folder, self.user))
    }

    fn etc_files(&self) -> [String; ETC_FILES.len()] {
        let User { uid, gid } = self.user;
        let passwd = format!(
            "root:x:0:0:root:/root:/bin/sh\n{USER_NAME}:x:{uid}:{gid}::{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"
        );
        let group = format!("root:x:0:\n{USER_NAME}:x:{gid}:\nnogroup:x:65534:\n");
        [passwd, group, "127.0.0.1 localhost muster\n::1 localhost\n".to_owned()]
    }

    pub(crate) fn mounts(&self, runtime: &Path, objects: Option<&Path>) -> Vec<Mount> {
        let mount =
            |source: PathBuf, target: &str, writable| Mount { source, target: target.into(), writable };
        let mut mounts = vec![
            mount(self.job_folder(), JOB, true),
            mount(self.folder.join("tmp"), "/tmp", true),
            mount(runtime.to_owned(), RUNTIME, false),
            mount(self.folder.join("trust"), TRUST, false),
        ];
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
