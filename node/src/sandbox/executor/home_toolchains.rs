//! What a host sandbox shows of the rustup, nvm and pyenv of the node's user.
//!
//! Tokens lie beside these tools and inside their versions' folders, so only parts that are named here are shown.

use super::nvm::Nvm;
use muster_common::config::settings::Settings;
use std::path::{Path, PathBuf};

/// Of one version of Node or Python. `etc/npmrc` and `pip.conf` lie beside these.
const VERSION_PARTS: [&str; 6] = ["bin", "include", "lib", "lib64", "share", "pyvenv.cfg"];
/// Without `pyenv.d`, whose hook fails each `pip install` because it cannot write new shims.
const PYENV_PARTS: [&str; 4] = ["bin", "libexec", "shims", "version"];
const CARGO_SETTINGS: [&str; 4] = ["credentials", "credentials.toml", "config", "config.toml"];
const NODE_SETTINGS: [&str; 3] = ["etc/npmrc", "lib/node_modules/npm/npmrc", "lib/node_modules/npm/.npmrc"];

#[derive(Default)]
pub(crate) struct HomeToolchains {
    /// Folders and files, as the tools name them.
    pub shown: Vec<PathBuf>,
    /// Files that must be blank, should they be in sight: a toolchain may lie in a system folder.
    pub(super) blanked: Vec<PathBuf>,
    pub(super) path: Vec<PathBuf>,
    pub(super) env: Vec<(&'static str, String)>,
    pub(super) nvm: Option<Nvm>,
}

impl HomeToolchains {
    /// As they are now: versions come and go while a node runs.
    pub(crate) fn of(settings: &Settings) -> Self {
        if settings.home_toolchains { Self::find() } else { Self::default() }
    }

    pub(super) fn find() -> Self {
        let mut found = Self::default();
        let cargo = root("CARGO_HOME", &[".cargo"]);
        found.blanked.extend(cargo.iter().flat_map(|cargo| CARGO_SETTINGS.map(|file| cargo.join(file))));
        if let Some(rustup) = root("RUSTUP_HOME", &[".rustup"]) {
            found.add_rustup(&rustup, cargo.as_deref());
        }
        if let Some(nvm) = root("NVM_DIR", &[".nvm", ".config/nvm"]) {
            found.add_nvm(&nvm);
        }
        if let Some(pyenv) = root("PYENV_ROOT", &[".pyenv"]) {
            found.add_pyenv(&pyenv);
        }
        found.shown.retain(|part| part.exists());
        found.blanked.retain(|file| file.exists());
        found
            .path
            .retain(|folder| folder == Path::new(crate::base::sandbox_dir::NVM_SHIMS) || folder.is_dir());
        found
    }

    /// `CARGO_HOME` stays unset, so cargo keeps its downloads in the job's own `~/.cargo`.
    fn add_rustup(&mut self, rustup: &Path, cargo: Option<&Path>) {
        let programs = cargo.map(|cargo| cargo.join("bin"));
        self.shown.extend([rustup.join("toolchains"), rustup.join("settings.toml")]);
        self.shown.extend(programs.clone());
        self.path.extend(programs);
        self.env.push(("RUSTUP_HOME", rustup.display().to_string()));
        // Or a missing version would be reported as a folder that cannot be written.
        self.env.push(("RUSTUP_AUTO_INSTALL", "0".to_owned()));
    }

    fn add_nvm(&mut self, root: &Path) {
        let versions = self.add_versions(&root.join("versions/node"), &NODE_SETTINGS);
        self.nvm = Nvm::read(root, versions);
        self.path.extend(self.nvm.iter().flat_map(Nvm::path));
    }

    fn add_pyenv(&mut self, root: &Path) {
        if self.add_versions(&root.join("versions"), &["pip.conf"]).is_empty() {
            return;
        }
        if root.join("libexec/pyenv").exists() || Path::new("/usr/bin/pyenv").exists() {
            self.shown.extend(PYENV_PARTS.map(|part| root.join(part)));
            self.path.extend([root.join("shims"), root.join("bin")]);
            self.env.push(("PYENV_ROOT", root.display().to_string()));
        } else {
            // Its shims call a pyenv that is out of sight, such as Homebrew's.
            let chosen = std::fs::read_to_string(root.join("version")).unwrap_or_default();
            self.path
                .extend(chosen.split_whitespace().map(|name| root.join("versions").join(name).join("bin")));
        }
    }

    /// Leaves out whatever links to somewhere else, since anything may lie there.
    fn add_versions(&mut self, folder: &Path, settings: &[&str]) -> Vec<PathBuf> {
        let Ok(real) = folder.canonicalize() else { return Vec::new() };
        let is_inside = |path: &PathBuf| path.canonicalize().is_ok_and(|path| path.starts_with(&real));
        let mut versions = crate::base::folders::entries(folder).unwrap_or_default();
        versions.retain(|version| is_inside(&version.join("bin")));
        for version in &versions {
            self.shown.extend(VERSION_PARTS.iter().map(|part| version.join(part)).filter(is_inside));
            self.blanked.extend(settings.iter().map(|file| version.join(file)));
        }
        versions
    }
}

/// A service manager sets no such variable, so the usual places count too.
fn root(variable: &str, in_home: &[&str]) -> Option<PathBuf> {
    let named = std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    let usual = || {
        let home = std::env::home_dir()?;
        in_home.iter().map(|place| home.join(place)).find(|place| place.is_dir())
    };
    let fits_in_path =
        |root: &Path| root.is_absolute() && root.to_str().is_some_and(|text| !text.contains(':'));
    named.or_else(usual).filter(|root| root.is_dir() && fits_in_path(root))
}
