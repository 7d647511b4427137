//! The user's own terminal.

use anyhow::{Context, Result};
use muster_common::base::text::one_line;
use muster_common::job::grant::MAX_SECRET;
use muster_common::{Error, require};
use muster_proto::v1::WindowSize;
use rustix::stdio::{stdin, stdout};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use std::io::{BufRead, IsTerminal, Read, Write};

/// Dropping it puts the terminal back as it was.
pub(crate) struct Saved(Termios);

impl Saved {
    fn now() -> Result<Self> {
        Ok(Self(termios::tcgetattr(stdin()).context("cannot read the terminal's settings")?))
    }
}

impl Drop for Saved {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// Passes every key on as it is typed, Ctrl-C too.
pub(crate) fn enter_raw_mode() -> Result<Saved> {
    let before = Saved::now()?;
    let mut raw = before.0.clone();
    raw.make_raw();
    termios::tcsetattr(stdin(), OptionalActions::Now, &raw).context("cannot set the terminal up")?;
    Ok(before)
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

/// Whether a person is there to see a question and to answer it.
pub(crate) fn is_attended() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}

pub(crate) async fn confirm(question: &str) -> Result<bool> {
    Ok(["y", "yes"].contains(&ask(&format!("{question} [y/N]")).await?.to_lowercase().as_str()))
}

pub(crate) async fn ask(question: &str) -> Result<String> {
    answer(question, |prompt| {
        let _ = std::io::stderr().write_all(prompt.as_bytes());
        Ok(std::io::stdin().lines().next().transpose()?.unwrap_or_default())
    })
    .await
}

pub(crate) async fn ask_hidden(question: &str) -> Result<String> {
    answer(question, read_hidden).await
}

/// One trimmed line, which is empty at the end of the input. It may be dropped while it waits.
async fn answer(question: &str, read: fn(&str) -> Result<String>) -> Result<String> {
    let (_before, prompt) = (Saved::now()?, format!("muster: {} ", one_line(question)));
    // What was typed before the question is not an answer to it.
    termios::tcflush(stdin(), termios::QueueSelector::IFlush)?;
    Ok(tokio::task::spawn_blocking(move || read(&prompt)).await??.trim().to_owned())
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
