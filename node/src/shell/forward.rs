//! `muster forward`: one TCP connection to a port of the job's, carried as a shell's input and output are.

use super::pump::Person;
use super::sessions::SessionGuard;
use anyhow::{Context, Result};
use muster_proto::v1::shell_output::Message;
use muster_proto::v1::{ShellEnded, ShellStarted};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

pub(super) async fn connect(
    port: u16,
    started: ShellStarted,
    session: SessionGuard,
    person: &Person,
) -> Result<ShellEnded> {
    // This tries whether the person may, and reaches nothing.
    if port == 0 {
        person.send(Message::Started(started)).await;
        return Ok(ShellEnded { exit_code: Some(0), reason: None });
    }
    let connected = match session.sandbox().posture.is_confined() {
        true => session.spool().connect_to_localhost(port).await,
        false => tokio::net::TcpStream::connect(("localhost", port)).await.map_err(Into::into),
    };
    let socket = OwnedFd::from(
        connected.with_context(|| format!("nothing answers at port {port} of the job"))?.into_std()?,
    );
    // SAFETY: the descriptor is owned, and nothing replaces it.
    let socket = Arc::new(unsafe { AsyncFd::register(socket) }.map_err(std::io::Error::from)?);
    person.send(Message::Started(started)).await;
    let is_over = watch::Sender::new(false);
    let reason = tokio::select! {
        () = person.show(Some(socket.clone()), Message::Stdout, is_over.subscribe()) => None,
        never = person.feed(Some(socket)) => match never {},
        why = session.closing() => Some(format!("the connection was ended, because {why}")),
        () = person.gone() => None,
    };
    Ok(ShellEnded { exit_code: reason.is_none().then_some(0), reason })
}
