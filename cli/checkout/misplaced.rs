//! Notices a `muster.toml` in a repository, where nothing reads it.

use crate::Context;
use crate::ui::output;
use muster_common::agent::Agents;
use muster_common::base::user_text;
use muster_common::config::job_file::{DEFAULTS_FILE, MAX_FILE, Options, RepositoryDefaults};
use std::path::Path;

const NAME: &str = "muster.toml";

pub(crate) fn warn(Context { home, settings, .. }: &Context, folder: &Path) {
    let (file, real) = (folder.join(NAME), home.settings_file());
    let is_small = file.metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_FILE as u64);
    if !is_small || file.canonicalize().ok() == real.canonicalize().ok() {
        return;
    }
    let bytes = std::fs::read(&file).unwrap_or_default();
    if let Some(step) = next_step(&bytes, &settings.agents, folder.join(DEFAULTS_FILE).exists(), &real) {
        output::say(&format!("warning: nothing reads {}; {step}", file.display()));
    }
}

/// `None` for a job file, which may have any name.
fn next_step(bytes: &[u8], agents: &Agents, has_defaults: bool, settings_file: &Path) -> Option<String> {
    let is_job = |job: Options| !(job.steps.is_empty() && job.command.is_empty() && job.prompt.is_none());
    if Options::read(NAME, bytes).is_ok_and(is_job) {
        return None;
    }
    let is_blank = user_text::plain(NAME, bytes).is_ok_and(|text| text.trim().is_empty());
    Some(match RepositoryDefaults::read(bytes, agents) {
        Ok(_) if has_defaults && !is_blank => format!("move its keys into {DEFAULTS_FILE}, and commit that"),
        Ok(_) if !is_blank => format!("rename it to {DEFAULTS_FILE}, with the dot, and commit that"),
        _ => format!(
            "settings of the hub and the node belong in {}, and a repository's defaults in {DEFAULTS_FILE}",
            settings_file.display()
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_step_depends_on_what_the_file_holds() {
        let step = |text: &str, has_defaults| {
            next_step(text.as_bytes(), &Agents::default(), has_defaults, Path::new("/state/muster.toml"))
        };
        for (text, has_defaults, expected) in [
            ("\u{feff}checks = 'make test'\r\n", false, "rename it to .muster.toml"),
            ("checks = 'make test'", true, "move its keys into .muster.toml"),
            ("slots = 2", false, "belong in /state/muster.toml"),
            ("not toml", false, "belong in /state/muster.toml"),
        ] {
            assert!(step(text, has_defaults).unwrap().contains(expected), "{text}");
        }
        assert_eq!(step("command = 'make'", false), None);
    }
}
