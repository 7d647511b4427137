//! Tries a service's `ready` command, in the service's own sandbox, until it exits 0.

use super::processes::ProcessTree;
use super::protocol::Start;
use anyhow::Result;
use muster_common::job::report::Exit;
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// A try that hangs is given up, so that the next can find the service ready.
const TIME_FOR_A_TRY: Duration = Duration::from_secs(20);
const TIME_FOR_PORTS: Duration = Duration::from_secs(15);

pub(super) struct Readiness<'a> {
    command: &'a [String],
    pause: Duration,
    /// When the next try begins, or the one that is under way is given up.
    pub due: Instant,
}

impl<'a> Readiness<'a> {
    pub(super) fn new(command: &'a [String]) -> Self {
        Self { command, pause: FIRST_PAUSE, due: Instant::now() }
    }

    /// Whether the service is ready. The error says why it can never be.
    pub(super) fn advance(&mut self, start: &Start, processes: &mut ProcessTree) -> Result<bool, Exit> {
        let cannot_run = |exit: Exit| Exit {
            reason: exit.reason.map(|why| format!("has a `ready` command that cannot be run: {why}")),
            ..exit
        };
        match processes.side_status.take() {
            Some(status) if status.exit_status() == Some(0) => return Ok(true),
            Some(status) if status.exit_status() == Some(127) => {
                let why = "a program of it was not found. It runs where the service does";
                return Err(cannot_run(Exit {
                    code: 127,
                    ..Exit::because(muster_common::job::report::Ending::Exited, why)
                }));
            }
            Some(_) => {
                (self.due, self.pause) = (Instant::now() + self.pause, LONGEST_PAUSE.min(self.pause * 2))
            }
            None if self.command.is_empty() => return Ok(true),
            None if Instant::now() >= self.due => {
                if !processes.kill_side() {
                    processes.spawn_side(start, self.command).map_err(cannot_run)?;
                }
                self.due = Instant::now() + TIME_FOR_A_TRY;
            }
            None => {}
        }
        Ok(false)
    }
}

/// The `ready` of an image that has only its exposed ports to go by. It may never use them, so this ends in any case.
pub(crate) fn await_ports(ports: &[&str]) -> Result<()> {
    let ports =
        ports.iter().map(|port| Ok(format!(":{:04X}", port.parse::<u16>()?))).collect::<Result<Vec<_>>>()?;
    // The tables are read, since a server may take a connection that says nothing for a fault.
    let is_listening = |table| {
        let text = std::fs::read_to_string(table).unwrap_or_default();
        let mut rows = text.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        rows.any(|row| row.get(3) == Some(&"0A") && ports.iter().any(|port| row[1].ends_with(port)))
    };
    let began = Instant::now();
    while !["/proc/net/tcp", "/proc/net/tcp6"].into_iter().any(is_listening)
        && began.elapsed() < TIME_FOR_PORTS
    {
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
