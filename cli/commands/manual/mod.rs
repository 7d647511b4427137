//! `muster manual`, which packaging uses. The tests beside it generate the manual's reference pages.

#[cfg(test)]
mod reference;
#[cfg(test)]
mod settings;

use anyhow::{Context, Result};
use clap::CommandFactory;
use std::path::PathBuf;

/// Write a man page for each command into a folder
#[derive(clap::Args)]
pub(crate) struct Args {
    folder: PathBuf,
}

impl Args {
    pub(super) async fn run(self, _: crate::Context) -> Result<u8> {
        std::fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(super::Cli::command(), &self.folder))
            .with_context(|| format!("cannot write man pages in {}", self.folder.display()))?;
        Ok(0)
    }
}
