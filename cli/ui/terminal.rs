//! The user's own terminal.

use anyhow::{Context, Result};
use muster_common::job::grant::MAX_SECRET;
use muster_common::{Error, require};
use muster_proto::v1::WindowSize;
use rustix::stdio::{stdin, stdout};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use std::io::{BufRead, IsTerminal, Read, Write};

/// Passes every key on as it is typed, Ctrl-C too. Dropping it puts the terminal back as it was.
pub(crate) struct RawMode {
    before: Termios,
}

impl RawMode {
    pub(crate) fn enter() -> Result<Self> {
        let before = termios::tcgetattr(stdin()).context("cannot read the terminal's settings")?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).context("cannot set the terminal up")?;
        Ok(Self { before })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.before);
    }
}

pub(crate) fn window_size() -> Option<WindowSize> {
    let size = termios::tcgetwinsize(stdout()).ok()?;
    Some(WindowSize { rows: size.ws_row.into(), columns: size.ws_col.into() })
}

/// From standard input, with no echo on a terminal.
pub(crate) fn read_hidden(prompt: &str) -> Result<String> {
    let mut bytes = Vec::new();
    // Room for a byte order mark, a line break, and one byte that shows the value to be too long.
    let mut input = std::io::stdin().lock().take(2 * MAX_SECRET as u64 + 8);
    if std::io::stdin().is_terminal() {
        without_echo(prompt, || input.read_until(b'\n', &mut bytes))?;
    } else {
        input.read_to_end(&mut bytes).context("cannot read the value from standard input")?;
    }
    require!(bytes.len() < 2 * MAX_SECRET + 8, "a secret holds at most 64 KiB");
    let text = muster_common::base::user_text::decode("the value", &bytes).map_err(|_| {
        Error::invalid("a secret must be UTF-8 text with no NUL byte; encode it, with base64 for one")
    })?;
    Ok(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(&text).to_owned())
}

fn without_echo(prompt: &str, read: impl FnOnce() -> std::io::Result<usize>) -> Result<usize> {
    let terminal = std::io::stdin();
    let before = termios::tcgetattr(&terminal)?;
    let mut quiet = before.clone();
    quiet.local_modes = (quiet.local_modes - LocalModes::ECHO) | LocalModes::ECHONL;
    termios::tcsetattr(&terminal, OptionalActions::Now, &quiet)?;
    let _ = std::io::stderr().write_all(prompt.as_bytes());
    let outcome = read();
    // Flushing keeps the further lines of a pasted value from the shell.
    termios::tcsetattr(&terminal, OptionalActions::Flush, &before)?;
    Ok(outcome?)
}
