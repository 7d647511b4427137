//! Linux's input devices, which tell of a person under any desktop and whoever is logged in. Of each event only the
//! type is looked at, and never the key.

use super::detector::LastActivity;
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// A `struct input_event` is two `long`s of time, and then a type, a code and a value.
const TYPE_OFFSET: usize = 2 * size_of::<libc::c_long>();
const EVENT_SIZE: usize = TYPE_OFFSET + 8;
/// `EV_KEY`, which a touch is too, and `EV_REL`. Accelerometers and sticks that drift send `EV_ABS` by themselves.
const BY_A_PERSON: [u16; 2] = [1, 2];

#[derive(Default)]
pub(super) struct Devices {
    open: BTreeMap<PathBuf, File>,
    /// Since when it has watched them all.
    since: Option<Timestamp>,
    last_input: Option<Timestamp>,
}

impl Devices {
    /// Fails unless there is a device and all can be read: the one that cannot may be the keyboard.
    pub(super) fn last_input(&mut self, folder: &Path) -> Result<LastActivity> {
        self.open_new(folder).inspect_err(|_| *self = Self::default())?;
        let (now, mut has_input) = (Timestamp::now(), false);
        self.open.retain(|_, device| drain(device, &mut has_input));
        self.last_input = has_input.then_some(now).or(self.last_input);
        Ok(match self.last_input {
            Some(at) => LastActivity { at, what: "its keyboard or pointer was used".to_owned() },
            None => LastActivity {
                at: *self.since.get_or_insert(now),
                what: "it began to watch for input".to_owned(),
            },
        })
    }

    fn open_new(&mut self, folder: &Path) -> Result<()> {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            let path = entry.path();
            if entry.file_name().to_string_lossy().starts_with("event") && !self.open.contains_key(&path) {
                let device = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
                let device = device.with_context(|| format!("{} takes the group `input`", path.display()))?;
                self.open.insert(path, device);
            }
        }
        ensure!(!self.open.is_empty(), "{} has none", folder.display());
        Ok(())
    }
}

/// Returns whether the device is still there.
fn drain(device: &mut File, has_input: &mut bool) -> bool {
    let mut events = [0; EVENT_SIZE * 64];
    loop {
        match device.read(&mut events) {
            Ok(0) => return true,
            Ok(length) => {
                let kind = |event: &[u8]| u16::from_ne_bytes([event[TYPE_OFFSET], event[TYPE_OFFSET + 1]]);
                let mut kinds = events[..length].chunks_exact(EVENT_SIZE).map(kind);
                *has_input |= kinds.any(|kind| BY_A_PERSON.contains(&kind));
            }
            Err(error) => return matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    fn send(device: &Path, kind: u16) {
        let event = [&[7; TYPE_OFFSET][..], &kind.to_ne_bytes(), &[1; 6]].concat();
        File::options().create(true).append(true).open(device).unwrap().write_all(&event).unwrap();
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn an_event_has_the_kernels_layout() {
        assert_eq!(EVENT_SIZE, size_of::<libc::input_event>());
        assert_eq!(TYPE_OFFSET, std::mem::offset_of!(libc::input_event, type_));
    }

    #[test]
    fn a_key_on_a_new_device_is_input_and_an_accelerometer_is_not() {
        let (folder, mut devices) = (tempfile::tempdir().unwrap(), Devices::default());
        let mut look = || devices.last_input(folder.path()).map(|sign| (sign.what, sign.at));
        assert!(look().unwrap_err().to_string().contains("has none"));

        send(&folder.path().join("event0"), 3);
        let first = look().unwrap();
        assert_eq!(first.0, "it began to watch for input");
        send(&folder.path().join("event0"), 3);
        assert_eq!(look().unwrap(), first);

        [4, 1, 0].into_iter().for_each(|kind| send(&folder.path().join("event1"), kind));
        let typed = look().unwrap();
        assert_eq!(typed.0, "its keyboard or pointer was used");
        assert_eq!(look().unwrap(), typed);

        std::os::unix::fs::symlink("nowhere", folder.path().join("event2")).unwrap();
        assert!(look().unwrap_err().to_string().contains("event2"));
    }
}
