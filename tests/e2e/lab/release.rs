//! A release of the binary under test, as `deploy/release` makes it.

use crate::lab::components::output_of;
use std::path::PathBuf;
use std::sync::OnceLock;

pub(crate) const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

pub(crate) fn name() -> String {
    format!("muster-{}-linux-{}", muster_common::VERSION, std::env::consts::ARCH)
}

/// Copies the release to a folder that every user can read.
pub(crate) fn copy_to(folder: PathBuf) -> Result<PathBuf, String> {
    static MADE: OnceLock<String> = OnceLock::new();
    output_of("dpkg-shlibdeps", &["--version"])?;
    let made = MADE.get_or_init(|| {
        let work = concat!(env!("CARGO_TARGET_TMPDIR"), "/release");
        // Under nextest each test is a process of its own.
        let script = r#"[ ! "$3/made" -nt "$2" ] || [ -n "$(find "$1/deploy" "$1/docs" -newer "$3/made")" ] || exit 0
            rm -rf "$3"; mkdir -p "$3"; strip -o "$3/muster" "$2"
            "$1/deploy/release" --binary "$3/muster" --out "$3/dist" --maintainer 'Test <test@example.com>'
            touch "$3/made""#;
        output_of("flock", &[&format!("{work}.lock"), "sh", "-ec", script, "sh", PROJECT, env!("CARGO_BIN_EXE_muster"), work]).unwrap();
        format!("{work}/dist")
    });
    output_of("cp", &["-a", made, folder.to_str().unwrap()]).unwrap();
    crate::lab::set_mode(&folder, 0o755);
    Ok(folder)
}
