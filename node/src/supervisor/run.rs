//! The supervisor's loop: one step, from its start to the journal's last line.

use super::memory::{MemoryWatch, OUT_OF_MEMORY};
use super::output::{Appender, DISK_RETRY, Input, Reading, Source};
use super::overflow::Overflow;
use super::pause::{Change, Pause};
use super::processes::{self, ProcessTree};
use super::protocol::{Control, Greeting, Handles, JournalEntry, Start, Stop};
use super::readiness::Readiness;
use super::watch::Watcher;
use crate::base::clock::uptime;
use crate::base::ipc;
use crate::base::mask::Masker;
use anyhow::Result;
use humantime::format_duration;
use jiff::Timestamp;
use muster_common::fleet::lease::Lease;
use muster_common::job::log::{self, LogStream};
use muster_common::job::report::{Ending, Exit};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Signal, WaitStatus};
use signal_hook::consts::{SIGCHLD, SIGTERM};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// More reads than a pipe can hold data for. It bounds the draining if something that was not killed writes on.
const LAST_READS: usize = 64;
/// A wait does not count the time that the machine sleeps, so the lease is looked at this often.
const LEASE_POLL: Duration = Duration::from_millis(100);

struct Supervisor<'a> {
    start: &'a Start,
    record: Record<'a>,
    input: Option<Input>,
    last_output: Instant,
    listener: UnixListener,
    daemon: Option<UnixStream>,
    /// The start of a word from the daemon.
    heard: Vec<u8>,
    lease: Option<Lease>,
    greeting: &'a Greeting,
    /// Readable when a signal has come.
    signals: UnixStream,
    terminated: Arc<AtomicBool>,
    deadline: Option<Instant>,
    pause: Pause,
    /// Why the job is being stopped, once it is.
    stopping: Option<Exit>,
    has_grace: bool,
    memory: Option<MemoryWatch>,
    sources: Vec<Source>,
    /// Of a service, until it is ready.
    readiness: Option<Readiness<'a>>,
    buffer: Vec<u8>,
}

/// Where the step's output goes.
struct Record<'a> {
    log: Appender,
    overflow: Overflow,
    journal: Appender,
    watcher: Option<Watcher<'a>>,
}

impl Record<'_> {
    fn keep(&mut self, stream: LogStream, data: &[u8]) {
        self.overflow.add(&mut self.log, stream, data);
        let watcher = self.watcher.as_mut().filter(|_| stream == LogStream::Stdout);
        if let Some(state) = watcher.and_then(|watcher| watcher.feed(data)) {
            let _ = self.journal.add_entry(&JournalEntry::Agent(state.into()));
            self.journal.write_some();
        }
    }

    fn close(self, exit: Exit) -> Result<()> {
        let Self { mut log, overflow, mut journal, watcher } = self;
        overflow.finish(&mut log);
        log.commit()?;
        if let Some(watcher) = watcher {
            journal.add_entry(&JournalEntry::Agent(watcher.finish().into()))?;
        }
        journal.add_entry(&JournalEntry::Ended { exit, at: Timestamp::now() })?;
        Ok(journal.commit()?)
    }
}

/// Returns the daemon that is listening at the end, if one is.
pub(super) fn step(
    start: &Start,
    handles: Handles,
    daemon: UnixStream,
    greeting: &Greeting,
    memory: Option<MemoryWatch>,
) -> Result<Option<UnixStream>> {
    let (signals, on_signal) = UnixStream::pair()?;
    let terminated = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGTERM, terminated.clone())?;
    signal_hook::low_level::pipe::register(SIGTERM, on_signal.try_clone()?)?;
    signal_hook::low_level::pipe::register(SIGCHLD, on_signal)?;
    signals.set_nonblocking(true)?;
    daemon.set_nonblocking(true)?;
    handles.listener.set_nonblocking(true)?;

    let mut journal = Appender::new(handles.journal);
    journal.add_entry(&JournalEntry::Started { mark: start.mark.clone(), at: Timestamp::now() })?;
    journal.commit()?;
    let (notes, calls) = handles.proxy.map(|proxy| (proxy.notes, proxy.calls)).unzip();
    let network = serve_network(handles.sockets, calls);
    let mut supervisor = Supervisor {
        start,
        readiness: start.ready.as_deref().map(Readiness::new),
        record: Record {
            log: Appender::new(handles.log),
            overflow: Overflow::new(start.max_log_size, start.mark.log_offset),
            journal,
            watcher: start.agent.as_ref().map(Watcher::new),
        },
        input: None,
        last_output: Instant::now(),
        listener: handles.listener,
        daemon: Some(daemon),
        heard: Vec::new(),
        lease: start.lease,
        greeting,
        signals,
        terminated,
        deadline: start.timeout.map(|timeout| Instant::now() + timeout.left),
        pause: Pause::default(),
        stopping: None,
        has_grace: true,
        memory,
        sources: Vec::from_iter(
            notes.map(|notes| Source::new(notes, LogStream::Note, Masker::new(Arc::default()))),
        ),
        buffer: vec![0; log::MAX_FRAME],
    };
    if let Err(error) = network {
        let note = format!(
            "warning: only programs that follow HTTP_PROXY can reach a host from this step: {error:#}"
        );
        supervisor.record.keep(LogStream::Note, note.as_bytes());
    }
    let exit = supervisor.run();
    supervisor.record.close(exit).map(|()| supervisor.daemon)
}

#[cfg(target_os = "linux")]
fn serve_network(sockets: Option<UnixListener>, calls: Option<OwnedFd>) -> Result<()> {
    sockets.map_or(Ok(()), |sockets| super::connects::serve(sockets, calls))
}

#[cfg(not(target_os = "linux"))]
fn serve_network(_: Option<UnixListener>, _: Option<OwnedFd>) -> Result<()> {
    Ok(())
}

impl Supervisor<'_> {
    fn run(&mut self) -> Exit {
        if let Some(exit) = self.end_of_lease() {
            return exit;
        }
        let (mut processes, pipes) = match ProcessTree::spawn(self.start) {
            Ok(spawned) => spawned,
            Err(exit) => return exit,
        };
        self.input = processes
            .stdin
            .take()
            .zip(self.start.stdin.as_deref())
            .map(|(pipe, text)| Input::new(pipe, text));
        let masks = Arc::new(self.start.masks.clone());
        for (pipe, stream) in pipes.into_iter().zip([LogStream::Stdout, LogStream::Stderr]) {
            self.sources.push(Source::new(pipe, stream, Masker::new(masks.clone())));
        }

        // This journals the messages that were in the prompt.
        self.record.keep(LogStream::Stdout, &[]);
        self.steer();
        while self.is_running(&processes) && self.stopping.is_none() {
            self.try_readiness(&mut processes);
            if !self.is_running(&processes) {
                break;
            }
            let next_try = self.readiness.as_ref().map(|readiness| readiness.due);
            let limit =
                [self.deadline, self.stall_deadline(), self.exit_due(), self.interruption_due(), next_try]
                    .into_iter()
                    .flatten()
                    .min();
            self.poll_once(&mut processes, self.pause.next_repeat().or(limit));
        }
        // A step that has ended by itself keeps its own exit code, even if a stop came at the same moment.
        let stopped = self
            .stopping
            .clone()
            .filter(|_| self.is_running(&processes))
            .map(|exit| self.stop(&mut processes, exit));
        processes.kill_all();
        for _ in (0..LAST_READS).take_while(|_| self.read_output()) {}
        self.sources
            .iter_mut()
            .for_each(|source| source.flush(|stream, data| self.record.keep(stream, data)));
        self.steer();
        // An agent that is winding down for its question may exit before it is stopped, with any code.
        let is_interrupted = self.interruption_due().is_some();
        let exit =
            stopped.or(is_interrupted.then_some(Exit { ending: Ending::Exited, code: 0, reason: None }));
        let exit = exit.unwrap_or_else(|| exit_of(&processes));
        // An agent that the proxy has refused may quit before it is stopped.
        self.stopping
            .take()
            .filter(|stop| {
                stop.ending == Ending::OverBudget && exit.ending == Ending::Exited && exit.code != 0
            })
            .unwrap_or(exit)
    }

    /// A service may put itself in the background.
    fn is_running(&self, processes: &ProcessTree) -> bool {
        let has_detached = |status: WaitStatus| self.start.ready.is_some() && status.exit_status() == Some(0);
        processes
            .status
            .is_none_or(|status| has_detached(status) && (processes.has_more() || self.readiness.is_some()))
    }

    fn try_readiness(&mut self, processes: &mut ProcessTree) {
        let Some(readiness) = self.readiness.as_mut().filter(|_| !self.pause.is_under_way()) else { return };
        match readiness.advance(self.start, processes) {
            Ok(false) => {}
            Ok(true) => {
                (self.readiness, self.deadline) = (None, None);
                let _ = self.record.journal.add_entry(&JournalEntry::Ready);
                self.record.journal.write_some();
            }
            Err(exit) => (self.stopping, self.deadline) = (Some(exit), Some(Instant::now())),
        }
    }

    fn stall_deadline(&self) -> Option<Instant> {
        self.start.stall.map(|stall| self.last_output + stall)
    }

    fn exit_due(&self) -> Option<Instant> {
        self.record.watcher.as_ref()?.exit_due
    }

    fn interruption_due(&self) -> Option<Instant> {
        self.record.watcher.as_ref()?.steerer.stop_at
    }

    /// Passes on what there is for the agent, and takes its question.
    fn steer(&mut self) {
        if let Some(Watcher { steerer, .. }) = &mut self.record.watcher {
            steerer.read_question(|text| self.start.masks.mask_text(text));
            let ((more, stays_open), notes) = (steerer.take_input(), std::mem::take(&mut steerer.notes));
            if let Some(input) = &mut self.input {
                input.rest.extend(more);
                input.stays_open = stays_open;
            }
            notes.iter().for_each(|note| self.record.keep(LogStream::Note, note.as_bytes()));
        }
        self.input.take_if(Input::write_some);
    }

    fn end_of_lease(&self) -> Option<Exit> {
        let why = "it was stopped at the end of its lease: its node had no word from the hub";
        self.lease.filter(|lease| !lease.is_valid(uptime())).map(|_| Exit::because(Ending::Lost, why))
    }

    /// TERM, and then the grace period, as far as the lease has room for it.
    fn stop(&mut self, processes: &mut ProcessTree, mut exit: Exit) -> Exit {
        let end_of_grace = Instant::now() + self.start.grace;
        // An agent that saw its tool die first would take that for the tool's result, and ask the model what to do next.
        if self.record.watcher.as_ref().is_some_and(|watcher| watcher.steerer.is_dialogue_over().is_some()) {
            processes.terminate_main();
            self.wait_until(processes, end_of_grace - self.start.grace / 2, |processes| {
                processes.status.is_some()
            });
        }
        processes.signal(Signal::TERM);
        processes.signal(Signal::CONT);
        self.wait_until(processes, end_of_grace, |processes| processes.is_extinct);
        if !processes.is_extinct && Instant::now() >= end_of_grace {
            exit.add_reason(&format!("killed after {} of grace", format_duration(self.start.grace)));
        }
        exit
    }

    fn wait_until(
        &mut self,
        processes: &mut ProcessTree,
        deadline: Instant,
        is_done: fn(&ProcessTree) -> bool,
    ) {
        let is_cut_short =
            |lease: Option<Lease>| lease.is_some_and(|lease| lease.grace_left(uptime()).is_zero());
        while self.has_grace && !is_done(processes) && Instant::now() < deadline && !is_cut_short(self.lease)
        {
            self.poll_once(processes, Some(deadline));
        }
    }

    /// Waits until something happens, and deals with it.
    fn poll_once(&mut self, processes: &mut ProcessTree, until: Option<Instant>) {
        self.wait(until);
        while matches!(self.signals.read(&mut [0; 64]), Ok(1..)) {}
        processes.reap();
        // While the disk is full the pipes fill up, which holds the job back and loses nothing.
        if self.record.log.is_behind() {
            self.last_output = Instant::now();
        } else {
            self.read_output();
        }
        let stop = self.reason_to_stop();
        self.steer();
        self.stopping = self.stopping.take().or(stop);
        if self.stopping.is_none() {
            self.pause_or_go_on(processes);
        }
        if self.record.log.write_some()
            && let Some(daemon) = &mut self.daemon
        {
            // A full socket means that the daemon has been told already.
            let _ = daemon.write(b".");
        }
    }

    fn pause_or_go_on(&mut self, processes: &ProcessTree) {
        let note = match self.pause.apply(processes) {
            None => return,
            Some(Change::Began) if self.daemon.is_none() => {
                "paused, because its node's daemon is not there to watch for the machine's owner"
            }
            Some(Change::Began) => "paused, because its node is in use",
            Some(Change::Ended(length)) => {
                self.deadline = self.deadline.map(|deadline| deadline + length);
                self.last_output = Instant::now().min(self.last_output + length);
                "its node is idle, so it goes on"
            }
        };
        // A service is paused between the job's steps too, which is no news.
        if self.start.ready.is_none() {
            self.record.keep(LogStream::Note, note.as_bytes());
        }
        let _ = self.record.journal.add_entry(&JournalEntry::Pauses(self.pause.so_far));
        self.record.journal.write_some();
    }

    fn wait(&self, until: Option<Instant>) {
        let mut watched = vec![self.signals.as_fd(), self.listener.as_fd()];
        watched.extend(self.daemon.as_ref().map(AsFd::as_fd));
        watched.extend(
            self.record.watcher.iter().flat_map(|watcher| &watcher.steerer.questions).map(AsFd::as_fd),
        );
        let until = until.into_iter().chain(self.memory.as_ref().map(|memory| memory.next_look)).min();
        let mut timeout = until.map(|until| until.saturating_duration_since(Instant::now()));
        if self.lease.is_some() {
            timeout = Some(timeout.map_or(LEASE_POLL, |timeout| timeout.min(LEASE_POLL)));
        }
        if self.record.log.is_behind() {
            timeout = Some(timeout.map_or(DISK_RETRY, |timeout| timeout.min(DISK_RETRY)));
        } else {
            watched.extend(self.sources.iter().map(|source| source.descriptor.as_fd()));
        }
        let mut watched: Vec<_> =
            watched.iter().map(|descriptor| PollFd::new(descriptor, PollFlags::IN)).collect();
        watched.extend(
            self.input
                .iter()
                .filter(|input| !input.rest.is_empty())
                .map(|input| PollFd::new(&input.pipe, PollFlags::OUT)),
        );
        // Some systems refuse a very long wait, and waking early does no harm.
        let timeout = timeout.map(|timeout| Timespec {
            tv_sec: timeout.as_secs().min(3600) as i64,
            tv_nsec: timeout.subsec_nanos().into(),
        });
        let _ = rustix::event::poll(&mut watched, timeout.as_ref());
    }

    /// Reads once from each source. Returns whether anything came.
    fn read_output(&mut self) -> bool {
        let mut has_read = false;
        self.sources.retain_mut(|source| {
            match source.read(&mut self.buffer, |stream, data| self.record.keep(stream, data)) {
                Reading::Output => {
                    let has_events = self
                        .start
                        .agent
                        .as_ref()
                        .is_some_and(|watch| watch.format != muster_common::agent::events::Format::Text);
                    if self
                        .record
                        .watcher
                        .as_mut()
                        .filter(|_| has_events)
                        .is_none_or(|watcher| std::mem::take(&mut watcher.has_progressed))
                    {
                        self.last_output = Instant::now();
                    }
                }
                Reading::Note => {}
                Reading::OverBudget(why) => {
                    _ = self.stopping.get_or_insert(Exit::because(Ending::OverBudget, why))
                }
                Reading::Nothing => return true,
                Reading::End => return false,
            }
            has_read = true;
            true
        });
        has_read
    }

    fn reason_to_stop(&mut self) -> Option<Exit> {
        let is_paused = self.pause.is_under_way();
        let has_passed =
            |moment: Option<Instant>| !is_paused && moment.is_some_and(|moment| Instant::now() >= moment);
        if self.memory.as_mut().is_some_and(MemoryWatch::is_over_limit) {
            self.has_grace = false;
            Some(Exit { code: 137, ..Exit::because(Ending::Exited, OUT_OF_MEMORY) })
        } else if let Some(ending) = self.read_control_message() {
            Some(Exit { ending, code: 0, reason: None })
        } else if let Some(exit) = self.end_of_lease() {
            Some(exit)
        } else if self.terminated.load(Ordering::Relaxed) {
            Some(Exit::because(
                Ending::Lost,
                "its supervisor was sent TERM, as happens when a machine shuts down",
            ))
        } else if let Some(timeout) = self.start.timeout.filter(|_| has_passed(self.deadline)) {
            Some(Exit::because(
                Ending::TimedOut,
                format!("timed out after {}", format_duration(timeout.total)),
            ))
        } else if let Some(stall) = self.start.stall.filter(|_| has_passed(self.stall_deadline())) {
            let why = format!(
                "stalled: it printed nothing for {}; --stall sets that limit",
                format_duration(stall)
            );
            Some(Exit::because(Ending::TimedOut, why))
        } else if has_passed(self.interruption_due()) {
            Some(Exit { ending: Ending::Exited, code: 0, reason: None })
        } else if has_passed(self.exit_due()) {
            self.record.keep(LogStream::Note, b"the agent is done, so what it left running is stopped");
            self.has_grace = false;
            // Its events say whether it has failed.
            Some(Exit { ending: Ending::Exited, code: 0, reason: None })
        } else {
            self.record.watcher.as_ref()?.reason_to_stop.clone()
        }
    }

    fn read_control_message(&mut self) -> Option<Ending> {
        let mut message = [0; 4096];
        match self.daemon.as_ref().map(|daemon| rustix::io::read(daemon, &mut message)) {
            Some(Ok(length @ 1..)) => {
                self.heard.extend(&message[..length]);
                return self.obey();
            }
            Some(Err(Errno::AGAIN | Errno::INTR)) | None => {}
            Some(_) => {
                self.daemon = None;
                self.pause.is_wanted |= self.start.pauses_unwatched;
            }
        }
        if let Ok((successor, _)) = self.listener.accept()
            && ipc::send(&successor, self.greeting, &[]).is_ok()
            && successor.set_nonblocking(true).is_ok()
        {
            self.daemon = Some(successor);
            self.heard.clear();
        }
        None
    }

    fn obey(&mut self) -> Option<Ending> {
        let mut ending = None;
        for message in ipc::take_frames(&mut self.heard) {
            match message {
                Control::Renew(asked_at) => self.lease.iter_mut().for_each(|lease| lease.renew(asked_at)),
                Control::Say(said) => {
                    self.record.watcher.iter_mut().for_each(|watcher| watcher.steerer.say(said.clone()))
                }
                Control::Pause => self.pause.is_wanted = true,
                Control::Resume => self.pause.is_wanted = false,
                Control::Stop(stop) => {
                    self.has_grace &= stop != Stop::AtOnce;
                    ending.get_or_insert(match stop {
                        Stop::Cancelled | Stop::AtOnce => Ending::Cancelled,
                        Stop::OverBudget => Ending::OverBudget,
                        Stop::Moved => Ending::Moved,
                    });
                }
            }
        }
        ending
    }
}

fn exit_of(processes: &ProcessTree) -> Exit {
    let signal = processes.status.and_then(|status| status.terminating_signal());
    let Some(code) =
        processes.status.and_then(|status| status.exit_status()).or(signal.map(|signal| 128 + signal))
    else {
        return Exit::because(Ending::Lost, "its exit status could not be read");
    };
    let reason = match signal {
        _ if code == 0 => None,
        _ if processes::out_of_memory_kills() > 0 => Some(OUT_OF_MEMORY.to_owned()),
        Some(signal) => Some(format!("was killed by signal {signal}")),
        None => Some(format!("exited with code {code}")),
    };
    Exit { ending: Ending::Exited, code, reason }
}
