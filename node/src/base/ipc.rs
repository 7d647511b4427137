//! Messages between the daemon and its helper processes: a length, that much JSON, and some open descriptors.

use anyhow::{Result, ensure};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};

const MAX_DESCRIPTORS: usize = 8;
const MAX_MESSAGE: usize = 64 << 20;

/// `None` if the other side hung up instead.
pub(crate) type Received<T> = Option<(T, Vec<OwnedFd>)>;

/// The daemon's end, and a helper's.
pub(crate) fn pair() -> io::Result<(tokio::net::UnixStream, OwnedFd)> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((tokio::net::UnixStream::from_std(ours)?, theirs.into()))
}

/// Starts a helper that has a socket for its standard input, and returns the other end.
pub(crate) fn start(mut command: tokio::process::Command) -> io::Result<tokio::net::UnixStream> {
    let (ours, theirs) = pair()?;
    let mut child = command.stdin(theirs).stdout(std::process::Stdio::null()).spawn()?;
    tokio::spawn(async move { child.wait().await });
    Ok(ours)
}

/// Whether the helper is still there, and has said nothing.
pub(crate) fn is_waiting(socket: impl AsFd) -> bool {
    rustix::net::recv(socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT)
        == Err(rustix::io::Errno::AGAIN)
}

pub(crate) fn send(
    mut socket: &UnixStream,
    message: &impl Serialize,
    descriptors: &[BorrowedFd<'_>],
) -> Result<()> {
    let json = serde_json::to_vec(message)?;
    send_header(socket, json.len(), descriptors)?;
    Ok(socket.write_all(&json)?)
}

pub(crate) fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> Result<Received<T>> {
    let Some((mut json, descriptors)) = room_for(receive_header(socket)?)? else { return Ok(None) };
    socket.read_exact(&mut json)?;
    Ok(Some((serde_json::from_slice(&json)?, descriptors)))
}

pub(crate) async fn send_async(
    socket: &mut tokio::net::UnixStream,
    message: &impl Serialize,
    descriptors: &[BorrowedFd<'_>],
) -> Result<()> {
    let json = serde_json::to_vec(message)?;
    socket.async_io(Interest::WRITABLE, || send_header(&*socket, json.len(), descriptors)).await?;
    Ok(socket.write_all(&json).await?)
}

pub(crate) async fn receive_async<T: DeserializeOwned>(
    socket: &mut tokio::net::UnixStream,
) -> Result<Received<T>> {
    let header = socket.async_io(Interest::READABLE, || receive_header(&*socket)).await?;
    let Some((mut json, descriptors)) = room_for(header)? else { return Ok(None) };
    socket.read_exact(&mut json).await?;
    Ok(Some((serde_json::from_slice(&json)?, descriptors)))
}

fn send_header(socket: impl AsFd, length: usize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let length = u32::try_from(length).map_err(io::Error::other)?.to_be_bytes();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    rustix::net::sendmsg(socket, &[IoSlice::new(&length)], &mut control, SendFlags::empty())?;
    Ok(())
}

fn receive_header(socket: impl AsFd) -> io::Result<Received<usize>> {
    // The daemon has other threads, which may start a process at any moment.
    #[cfg(target_os = "linux")]
    const FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    const FLAGS: RecvFlags = RecvFlags::empty();

    let mut length = [0; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut length)], &mut control, FLAGS)?;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    descriptors
        .iter()
        .try_for_each(|descriptor| rustix::io::fcntl_setfd(descriptor, rustix::io::FdFlags::CLOEXEC))?;
    Ok((received.bytes == length.len()).then_some((u32::from_be_bytes(length) as usize, descriptors)))
}

fn room_for(header: Received<usize>) -> Result<Received<Vec<u8>>> {
    let Some((length, descriptors)) = header else { return Ok(None) };
    ensure!(length <= MAX_MESSAGE, "the message is too long");
    Ok(Some((vec![0; length], descriptors)))
}

/// A message as it is sent: the length of its JSON in four bytes, and then the JSON.
pub(crate) fn frame(message: &impl Serialize) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    Ok([&u32::try_from(json.len())?.to_be_bytes()[..], &json].concat())
}

/// Takes the whole frames from the start of what a socket has delivered so far, and skips those that are not a `T`.
pub(crate) fn take_frames<T: DeserializeOwned>(buffer: &mut Vec<u8>) -> Vec<T> {
    let (mut rest, mut messages) = (&buffer[..], Vec::new());
    while let Some((length, after)) = rest.split_first_chunk()
        && let Some((json, after)) = after.split_at_checked(u32::from_be_bytes(*length) as usize)
    {
        messages.extend(serde_json::from_slice(json).ok());
        rest = after;
    }
    *buffer = rest.to_vec();
    messages
}
