//! A real pseudoterminal, with a command running in it as it would for a person.

use crate::lab::until;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

pub(crate) struct Terminal {
    keyboard: File,
    /// Held open, so that its settings can be read after the command has gone.
    line: File,
    settings_at_first: String,
    child: Child,
    screen: Vec<u8>,
    /// How much of the screen has been matched.
    seen: usize,
}

impl Terminal {
    /// 24 rows of 80 columns.
    pub(crate) fn run(mut command: Command) -> Self {
        let keyboard = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&keyboard).unwrap();
        rustix::io::ioctl_fionbio(&keyboard, true).unwrap();
        let (name, flags) =
            (pty::ptsname(&keyboard, Vec::new()).unwrap(), OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC);
        let line = File::from(rustix::fs::open(name, flags, Mode::empty()).unwrap());
        set_size(&line, 24, 80);
        let copy = || line.try_clone().unwrap();
        command.stdin(copy()).stdout(copy()).stderr(copy());
        // SAFETY: the closure only makes system calls.
        unsafe {
            command.pre_exec(|| {
                rustix::process::setsid()?;
                Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
            })
        };
        let (settings_at_first, child) = (settings(&line), command.spawn().unwrap());
        Self { keyboard: keyboard.into(), line, settings_at_first, child, screen: Vec::new(), seen: 0 }
    }

    pub(crate) fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for this to appear after whatever was last waited for.
    #[track_caller]
    pub(crate) fn shows(&mut self, expected: &str) {
        until(&format!("the terminal shows {expected:?}"), || {
            let _ = self.keyboard.read_to_end(&mut self.screen);
            let found =
                self.screen[self.seen..].windows(expected.len()).position(|text| text == expected.as_bytes());
            found.map(|start| self.seen += start + expected.len()).is_some()
        });
    }

    pub(crate) fn resize(&self, rows: u16, columns: u16) {
        set_size(&self.keyboard, rows, columns);
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn is_as_at_first(&self) -> bool {
        settings(&self.line) == self.settings_at_first
    }

    /// The command must also have put the terminal back as it was.
    #[track_caller]
    pub(crate) fn exits(&mut self, code: i32) {
        until("the command in the terminal ends", || {
            let _ = self.keyboard.read_to_end(&mut self.screen);
            self.child.try_wait().unwrap().is_some()
        });
        assert_eq!(self.child.wait().unwrap().code(), Some(code));
        assert!(self.is_as_at_first(), "the terminal was left as {}", settings(&self.line));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            #[allow(clippy::print_stderr, reason = "the test runner shows this beside the failure")]
            let () = eprintln!("--- the terminal\n{}", String::from_utf8_lossy(&self.screen));
        }
    }
}

fn set_size(terminal: &File, ws_row: u16, ws_col: u16) {
    termios::tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}

fn settings(terminal: &File) -> String {
    format!("{:?}", termios::tcgetattr(terminal).unwrap())
}
