//! Opens a page in the user's browser, where there is a desktop.

use std::process::Stdio;

/// The caller prints the address too, so nothing is said if this fails.
pub(crate) fn open(url: &str) {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let opener = match cfg!(target_os = "macos") {
        true => (!is_set("SSH_CONNECTION")).then_some("open"),
        false => (is_set("DISPLAY") || is_set("WAYLAND_DISPLAY")).then_some("xdg-open"),
    };
    // A hub may have chosen the URL, and an opener takes files and other schemes too.
    if let Some(opener) = opener.filter(|_| url.starts_with("http://") || url.starts_with("https://")) {
        let mut command = tokio::process::Command::new(opener);
        command.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let _ = command.process_group(0).spawn();
    }
}
