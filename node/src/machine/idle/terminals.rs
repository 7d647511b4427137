//! Input on the terminals of those who are logged in, over ssh too. Other terminals may be a job's own.

use super::detector::LastActivity;
use super::program;
use anyhow::Result;
use std::path::Path;

pub(super) async fn last_input() -> Result<Option<LastActivity>> {
    Ok(last_input_of(&program::output("who", &[]).await?, Path::new("/dev")))
}

/// A terminal's time of access is that of its last input.
fn last_input_of(logins: &str, devices: &Path) -> Option<LastActivity> {
    // A display is listed too, and is not a file. Some versions put a service's name before the terminal's.
    let names = logins.lines().flat_map(|login| login.split_whitespace().skip(1).take(2));
    let times = names.filter_map(|name| devices.join(name).metadata().and_then(|file| file.accessed()).ok());
    Some(LastActivity { at: times.max()?.try_into().ok()?, what: "somebody typed in a terminal".to_owned() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::{File, FileTimes};
    use std::time::{Duration, UNIX_EPOCH};

    #[test]
    fn the_latest_input_on_a_listed_terminal_counts() {
        let devices = tempfile::tempdir().unwrap();
        std::fs::create_dir(devices.path().join("pts")).unwrap();
        for (name, seconds) in [("tty1", 10), ("pts/0", 20), ("pts/1", 90), ("ttys003", 30)] {
            let times = FileTimes::new().set_accessed(UNIX_EPOCH + Duration::from_secs(seconds));
            File::create(devices.path().join(name)).unwrap().set_times(times).unwrap();
        }
        let last = |logins| last_input_of(logins, devices.path()).map(|sign| sign.at.as_second());
        assert_eq!(
            last("root  tty1  2024-01-01 09:00\nroot  pts/0  2024-01-01 09:30 (192.0.2.1)\n"),
            Some(20)
        );
        assert_eq!(last("root  sshd pts/0  2024-01-01 09:30 (192.0.2.1)\n"), Some(20));
        assert_eq!(last("admin  console  Jan  1 09:00\nadmin  ttys003  Jan  1 09:05\n"), Some(30));
        assert_eq!(last("root  :0  2024-01-01 09:00 (:0)\n"), None);
    }
}
