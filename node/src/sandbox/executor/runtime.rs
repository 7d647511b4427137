//! A copy of this program with its loader and libraries, which runs in any image, even an empty one.

use crate::base::folders::{self, Folders};
use crate::base::sandbox_dir::RUNTIME;
use anyhow::{Context, Result};
use muster_common::base::keys;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

const PROGRAM: &str = "muster";
const LOADER: &str = "ld.so";

pub(crate) struct Runtime {
    pub(super) folder: PathBuf,
    /// It is mounted beside this one.
    pub(super) agents: PathBuf,
    has_loader: bool,
}

impl Runtime {
    pub(super) fn install(folders: &Folders) -> Result<Self> {
        let mut files = loaded_libraries();
        if cfg!(target_os = "linux") {
            files.push((PROGRAM.to_owned(), crate::base::helper::own_program()?));
        }
        let mut versions = String::new();
        for (name, path) in &files {
            let file = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
            versions +=
                &format!("{name} {} {} {} {}\n", file.ino(), file.size(), file.mtime(), file.mtime_nsec());
        }
        let folder = folders.runtimes.join(&keys::sha256_hex(versions.as_bytes())[..16]);
        if !folder.exists() {
            let staging = tempfile::tempdir_in(&folders.scratch)?;
            for (name, path) in &files {
                let copy = staging.path().join(name);
                fs::copy(path, &copy)
                    .with_context(|| format!("cannot copy {} for sandboxes to use", path.display()))?;
                folders::set_mode(&copy, 0o555)?;
                fs::File::open(&copy)?.sync_all()?;
            }
            folders::set_mode(staging.path(), 0o755)?;
            fs::rename(staging.keep(), &folder)?;
        }
        Ok(Self {
            folder,
            agents: folders.agents.clone(),
            has_loader: files.iter().any(|(name, _)| name == LOADER),
        })
    }

    /// The copies of other versions, unless there is a job, which such a version may have started.
    pub(crate) fn outdated(&self, folders: &Folders) -> Result<Vec<PathBuf>> {
        let is_idle = folders::entries(&folders.attempts)?.is_empty();
        Ok(folders::entries(&folders.runtimes)?
            .into_iter()
            .filter(|copy| is_idle && *copy != self.folder)
            .collect())
    }

    /// The same on the host. On Linux it is the copy, which an upgrade leaves alone.
    pub(crate) fn host_command(&self, helper: &str) -> Result<Vec<String>> {
        let program = if cfg!(target_os = "linux") {
            self.folder.join(PROGRAM)
        } else {
            crate::base::helper::own_program()?
        };
        Ok(vec![program.display().to_string(), crate::base::helper::INTERNAL.to_owned(), helper.to_owned()])
    }

    /// The command that runs one of this program's helpers inside a sandbox.
    pub(crate) fn helper_command(&self, arguments: &[&str]) -> Vec<String> {
        let loader = [format!("{RUNTIME}/{LOADER}"), "--library-path".to_owned(), RUNTIME.to_owned()];
        let program = [format!("{RUNTIME}/{PROGRAM}"), crate::base::helper::INTERNAL.to_owned()];
        let loader = loader.into_iter().filter(|_| self.has_loader);
        loader.chain(program).chain(arguments.iter().map(|word| (*word).to_owned())).collect()
    }
}

/// The shared objects in this process, each under the name by which the loader looks for it.
#[cfg(target_os = "linux")]
fn loaded_libraries() -> Vec<(String, PathBuf)> {
    use std::ffi::{CStr, c_int, c_void};

    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: libc passes a valid record, and `found` is the vector below, which nothing else is using.
        let (info, found) = unsafe { (&*info, &mut *found.cast::<Vec<(u64, PathBuf)>>()) };
        if !info.dlpi_name.is_null() {
            // SAFETY: the name is a C string that lives as long as the object is loaded.
            let path = unsafe { CStr::from_ptr(info.dlpi_name) }.to_string_lossy();
            found.push((info.dlpi_addr, path.into_owned().into()));
        }
        0
    }

    let mut found: Vec<(u64, PathBuf)> = Vec::new();
    // SAFETY: `note` has the signature that libc expects, and `found` outlives the call. getauxval only reads.
    let loader_address = unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut found).cast());
        libc::getauxval(libc::AT_BASE)
    };
    // The first is the program itself, and the kernel's vDSO has no path.
    let files = found.into_iter().skip(1).filter(|(_, path)| path.is_absolute());
    let named = |(address, path): (u64, PathBuf)| {
        let name = if address == loader_address { LOADER } else { path.file_name()?.to_str()? };
        Some((name.to_owned(), path))
    };
    files.filter_map(named).collect()
}

#[cfg(not(target_os = "linux"))]
fn loaded_libraries() -> Vec<(String, PathBuf)> {
    Vec::new()
}
