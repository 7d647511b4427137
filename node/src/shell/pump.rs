//! Moves bytes between a shell's streams and its person, no faster than each takes them.

use super::process::Stream;
use crate::supervisor::terminal;
use muster_common::fleet::shell::{CHUNK, WINDOW};
use muster_proto::v1::shell_output::Message;
use muster_proto::v1::{ShellDataTaken, ShellInput, WindowSize, shell_input};
use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, Semaphore, mpsc, watch};
use tonic::Streaming;

/// Whoever is at the other end of the stream.
pub(super) struct Person {
    outgoing: mpsc::Sender<Message>,
    /// A permit for each message of output that may be sent now.
    room: Semaphore,
    typed: mpsc::Sender<Vec<u8>>,
    unwritten: Mutex<mpsc::Receiver<Vec<u8>>>,
    window: watch::Sender<Option<WindowSize>>,
    is_gone: watch::Sender<bool>,
}

impl Person {
    pub(super) fn new(outgoing: mpsc::Sender<Message>) -> Self {
        let (typed, unwritten) = mpsc::channel(WINDOW);
        Self {
            outgoing,
            room: Semaphore::new(WINDOW),
            typed,
            unwritten: Mutex::new(unwritten),
            window: watch::Sender::default(),
            is_gone: watch::Sender::default(),
        }
    }

    /// Waits for nothing but the stream, and so notices at once when it ends.
    pub(super) async fn listen(&self, mut incoming: Streaming<ShellInput>) {
        while let Ok(Some(ShellInput { message })) = incoming.message().await {
            let keeps_limits = match message {
                Some(shell_input::Message::Data(data)) => {
                    data.len() <= CHUNK && self.typed.try_send(data).is_ok()
                }
                Some(shell_input::Message::Resize(size)) => {
                    self.window.send_replace(Some(size));
                    true
                }
                Some(shell_input::Message::Taken(_)) => {
                    self.room.add_permits(1);
                    self.room.available_permits() <= WINDOW
                }
                // The last is from a newer client.
                Some(shell_input::Message::Open(_)) | None => true,
            };
            if !keeps_limits {
                break;
            }
        }
        self.room.close();
        self.is_gone.send_replace(true);
    }

    pub(super) async fn gone(&self) {
        let _ = self.is_gone.subscribe().wait_for(|is_gone| *is_gone).await;
    }

    pub(super) async fn send(&self, message: Message) {
        tokio::select! {
            _ = self.outgoing.send(message) => {}
            () = self.gone() => {}
        }
    }

    /// Sends what the shell prints, up to its end. Once the shell is over, that is whatever is there already.
    pub(super) async fn show(
        &self,
        source: Stream,
        wrap: fn(Vec<u8>) -> Message,
        mut is_over: watch::Receiver<bool>,
    ) {
        let Some(source) = source else { return };
        let mut buffer = vec![0; CHUNK];
        loop {
            let waited = tokio::select! {
                length = read(&source, &mut buffer) => Some(length),
                _ = is_over.wait_for(|is_over| *is_over) => None,
            };
            let left = || Ok(rustix::io::read(source.get_ref(), &mut buffer[..])?);
            // A terminal ends with an error, and a pipe with nothing.
            let Ok(length @ 1..) = waited.unwrap_or_else(left) else { return };
            // With nobody to show it to, output is dropped: a process that is stuck writing cannot end in order.
            if let Ok(permit) = self.room.acquire().await {
                permit.forget();
                self.send(wrap(buffer[..length].to_vec())).await;
            }
        }
    }

    /// Writes the person's input to the shell, and closes a pipe at its end.
    pub(super) async fn feed(&self, input: Stream) -> Infallible {
        if let Some(input) = input {
            let mut unwritten = self.unwritten.lock().await;
            while let Some(data) = unwritten.recv().await
                && !data.is_empty()
                && write_all(&input, &data).await.is_ok()
            {
                self.send(Message::Taken(ShellDataTaken {})).await;
            }
            // A socket is its own output, so dropping this would not close it.
            let _ = rustix::net::shutdown(input.get_ref(), rustix::net::Shutdown::Write);
        }
        std::future::pending().await
    }

    pub(super) async fn follow_window(&self, output: Stream) -> Infallible {
        let mut window = self.window.subscribe();
        loop {
            if let (Some(size), Some(output)) = (*window.borrow_and_update(), &output) {
                // A pipe has no size.
                let _ = terminal::resize(output.get_ref(), size.into());
            }
            // The sender lives as long as `self`.
            let _ = window.changed().await;
        }
    }
}

async fn read(source: &AsyncFd<OwnedFd>, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        let mut ready = source.readable().await?;
        let was_closed = ready.ready().is_read_closed();
        match ready.try_io(|source| Ok(rustix::io::read(source.get_ref(), &mut *buffer)?)) {
            Ok(length) => return length,
            // A terminal that was closed and opened again counts as ready from then on.
            Err(_) if was_closed => tokio::time::sleep(std::time::Duration::from_millis(20)).await,
            Err(_) => {}
        }
    }
}

async fn write_all(sink: &AsyncFd<OwnedFd>, mut data: &[u8]) -> io::Result<()> {
    while !data.is_empty() {
        let mut ready = sink.writable().await?;
        // A terminal that nobody has open stays ready for ever, and takes nothing.
        if ready.ready().is_write_closed() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if let Ok(written) = ready.try_io(|sink| Ok(rustix::io::write(sink.get_ref(), data)?)) {
            data = &data[written?..];
        }
    }
    Ok(())
}
