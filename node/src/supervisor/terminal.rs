//! Pseudoterminals.

use muster_proto::v1::WindowSize;
use rustix::fs::{Mode, OFlags};
use rustix::io::{FdFlags, Result};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, OwnedFd};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Size {
    rows: u16,
    columns: u16,
}

impl From<WindowSize> for Size {
    fn from(WindowSize { rows, columns }: WindowSize) -> Self {
        let fitted = |count| u16::try_from(count).unwrap_or(u16::MAX);
        Self { rows: fitted(rows), columns: fitted(columns) }
    }
}

/// Returns the node's side, then the shell's. The process must have one thread, or another could inherit the first.
pub(crate) fn open(size: Size) -> Result<(OwnedFd, OwnedFd)> {
    let ours = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    rustix::io::fcntl_setfd(&ours, FdFlags::CLOEXEC)?;
    pty::grantpt(&ours)?;
    pty::unlockpt(&ours)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let theirs = rustix::fs::open(pty::ptsname(&ours, Vec::new())?, flags, Mode::empty())?;
    let mut modes = termios::tcgetattr(&theirs)?;
    // So that backspace takes a whole character.
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
    resize(&theirs, size)?;
    Ok((ours, theirs))
}

pub(crate) fn resize(terminal: impl AsFd, Size { rows, columns }: Size) -> Result<()> {
    termios::tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
}
