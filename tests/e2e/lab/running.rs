//! A command that a test has started, and what it has printed.

use crate::lab::{TIMEOUT, assert_has, until};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use serde_json::Value;
use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Child, Command};
use std::time::Duration;

pub(crate) struct Ran {
    pub code: i32,
    pub bytes: Vec<u8>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "stdout: {:.2000}\nstderr: {:.4000}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn says(self, expected: &str) -> Self {
        assert_has(&self.stderr, expected);
        self
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|_| panic!("no JSON in: {}{}", self.stdout, self.stderr))
    }
}

/// A command that is still running.
pub(crate) struct Running {
    child: Child,
    outputs: [File; 2],
}

impl Running {
    pub(crate) fn start(mut command: Command) -> Self {
        // Opened to append, so that reading them does not move the place where the command writes.
        let outputs = [(); 2].map(|()| tempfile::Builder::new().append(true).tempfile().unwrap().into_file());
        command.stdout(outputs[0].try_clone().unwrap()).stderr(outputs[1].try_clone().unwrap());
        Self { child: command.spawn().unwrap(), outputs }
    }

    fn read(&self, stream: usize) -> Vec<u8> {
        let (mut file, mut bytes) = (&self.outputs[stream], Vec::new());
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
        bytes
    }

    #[track_caller]
    pub(crate) fn await_output(&self, expected: &str) {
        until(expected, || {
            [0, 1].iter().any(|stream| String::from_utf8_lossy(&self.read(*stream)).contains(expected))
        });
    }

    pub(crate) fn stdout_so_far(&self) -> String {
        String::from_utf8_lossy(&self.read(0)).into_owned()
    }

    pub(crate) fn interrupt(&self) {
        kill_process(Pid::from_child(&self.child), Signal::INT).unwrap();
    }

    #[track_caller]
    pub(crate) fn finish(self) -> Ran {
        self.finish_within(TIMEOUT)
    }

    /// The limit only keeps a command that hangs from holding up the suite.
    #[track_caller]
    pub(crate) fn finish_within(mut self, limit: Duration) -> Ran {
        let (process, limit) = (
            pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty()).unwrap(),
            limit.try_into().unwrap(),
        );
        let has_ended = || poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&limit));
        if rustix::io::retry_on_intr(has_ended).unwrap() == 0 {
            self.child.kill().unwrap();
        }
        let (bytes, stderr) = (self.read(0), String::from_utf8_lossy(&self.read(1)).into_owned());
        assert!(!stderr.contains("panicked"), "{stderr}");
        let code = self
            .child
            .wait()
            .unwrap()
            .code()
            .unwrap_or_else(|| panic!("the command hung or was killed: {stderr}"));
        Ran { code, stdout: String::from_utf8_lossy(&bytes).into_owned(), bytes, stderr }
    }
}

/// A command that follows something would otherwise outlive the tests.
impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
