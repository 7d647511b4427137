//! The first page of help, with the commands in their groups.

use super::{Cli, GROUPS};
use clap::CommandFactory;

/// Only for showing help, since it renders every group.
pub(super) fn grouped() -> clap::Command {
    let whole = Cli::command();
    let (mut commands, mut lists) = (whole.get_subcommands(), String::new());
    let style = *whole.get_styles().get_header();
    for (heading, members) in GROUPS {
        let mut group = clap::Command::new("group")
            .subcommands(commands.by_ref().take(members.len()).cloned())
            .disable_help_subcommand(true)
            .max_term_width(super::WIDTH)
            .help_template("{subcommands}");
        // The parser takes the first indent off.
        let list = group.render_help().ansi().to_string();
        lists += &format!("{style}{heading}:{style:#}\n  {}\n\n", list.trim());
    }
    drop(commands);
    whole.help_template(format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{lists}{style}Options:{style:#}\n{{options}}{{after-help}}"
    ))
}
