//! `muster completions`

use crate::ui::output;
use anyhow::Result;
use clap::CommandFactory;

/// Print a completion script for a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster completions bash > ~/.local/share/bash-completion/completions/muster
  muster completions zsh > ~/.zfunc/_muster
  muster completions fish > ~/.config/fish/completions/muster.fish")]
pub(crate) struct Args {
    shell: clap_complete::Shell,
}

impl Args {
    pub(super) async fn run(self, _: crate::Context) -> Result<u8> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut super::Cli::command(), "muster", &mut script);
        output::bytes(&script).map(|()| 0)
    }
}
