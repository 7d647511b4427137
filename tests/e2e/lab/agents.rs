//! The real `claude` and `codex`, which `tests/agents` installs.

use crate::lab::components::{self, output_of};
use std::path::Path;
use std::sync::OnceLock;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/agents");

/// A folder that holds both programs and all that they need but libc.
pub(crate) fn programs() -> Result<&'static Path, String> {
    static FOLDER: OnceLock<Result<String, String>> = OnceLock::new();
    let folder = FOLDER.get_or_init(|| output_of("bash", &[SCRIPT]));
    folder.as_deref().map(Path::new).map_err(|why| format!("no agent programs: {why}"))
}

/// The image with tools, and with both programs and bash on its `PATH`.
pub(crate) fn image() -> Result<&'static str, String> {
    static IMAGE: OnceLock<Result<String, String>> = OnceLock::new();
    let base = components::image()?;
    let image = IMAGE.get_or_init(|| output_of("bash", &[SCRIPT, "--image", base]));
    image.as_deref().map_err(|why| format!("no image with the agent programs: {why}"))
}
