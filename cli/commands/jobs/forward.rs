//! `muster forward`

use super::shell::next;
use crate::Context;
use crate::client::Client;
use crate::commands::JobArg;
use crate::ui::{failure, output};
use crate::views::follow;
use anyhow::{Context as _, Result, bail};
use muster_common::Error;
use muster_common::base::text::{one_line, quoted};
use muster_common::fleet::shell::{CHUNK, QUEUE, WINDOW};
use muster_proto::v1::shell_input::Message as Input;
use muster_proto::v1::shell_output::Message as Output;
use muster_proto::v1::{OpenShell, ShellDataTaken, ShellInput, ShellOutput};
use std::net::Ipv4Addr;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

/// Open a port of a running job on this machine, through the hub
///
/// It listens on 127.0.0.1 until the job ends or you press Ctrl-C. Each connection goes to the job's localhost, where its
/// services are too. This is for those who may have the job's shell, and the receipt records it.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster forward 7f3k 3000
  muster forward 7f3k 5432:15432")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
    /// The job's port, and the one to listen on here if that differs. 0 for that takes any free one
    #[arg(value_name = "PORT[:LOCAL]", value_parser = ports)]
    ports: (u16, u16),
}

fn ports(text: &str) -> Result<(u16, u16), Error> {
    let (port, local) = text.split_once(':').unwrap_or((text, text));
    let both = port.parse().ok().filter(|port| *port > 0).zip(local.parse().ok());
    both.ok_or_else(|| {
        Error::invalid(format!("{} is not a port; write one as 3000, or as 3000:8080", quoted(text)))
    })
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let (client, (port, local)) = (context.hub().await?, self.ports);
        let id = client.job(&self.job.name.id(&client).await?).await?.id;
        open(&client, id.as_str(), 0).await?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await;
        let listener = listener
            .with_context(|| format!("cannot listen on port {local}; give another, as in {port}:0"))?;
        let address = listener.local_addr()?;
        match context.json {
            true => output::json_line(&serde_json::json!({"job": id, "port": port, "address": address}))?,
            false => output::line(&format!("{address} leads to port {port} of job {id}"))?,
        }
        let accept = async {
            loop {
                let ((socket, _), client, id) = (listener.accept().await?, client.clone(), id.clone());
                tokio::spawn(async move {
                    if let Err(error) = carry(&client, id.as_str(), port, socket).await {
                        output::say(&failure::describe(&error));
                    }
                });
            }
        };
        tokio::select! {
            failed = accept => failed,
            ended = follow::end(&client, &id) => ended.map(|job| output::say(&format!("job {id} {}", job.ending()))).map(|()| 0),
            _ = tokio::signal::ctrl_c() => Ok(0),
        }
    }
}

/// Port 0 only asks whether this person may connect.
async fn open(
    client: &Client,
    job: &str,
    port: u16,
) -> Result<(mpsc::Sender<Input>, Streaming<ShellOutput>)> {
    let (outgoing, queue) = mpsc::channel(QUEUE);
    let first =
        Input::Open(OpenShell { job: job.to_owned(), port: Some(port.into()), ..OpenShell::default() });
    let messages = tokio_stream::once(first)
        .chain(ReceiverStream::new(queue))
        .map(|message| ShellInput { message: Some(message) });
    let mut incoming = client.shell().open(messages).await?.into_inner();
    match next(&mut incoming).await? {
        Output::Started(_) => Ok((outgoing, incoming)),
        Output::Ended(ended) => bail!("{}", one_line(ended.reason())),
        _ => bail!("the node did not say whether it has connected"),
    }
}

async fn carry(client: &Client, job: &str, port: u16, mut socket: TcpStream) -> Result<()> {
    let (outgoing, mut incoming) = open(client, job, port).await?;
    socket.set_nodelay(true)?;
    let (room, (mut reader, mut writer)) = (Semaphore::new(WINDOW), socket.split());
    // The program here may hang up at any moment, which is no failure.
    let up = async {
        loop {
            room.acquire().await.ok()?.forget();
            let mut data = Vec::with_capacity(CHUNK);
            let length = reader.read_buf(&mut data).await.ok()?;
            outgoing.send(Input::Data(data)).await.ok()?;
            if length == 0 {
                return std::future::pending::<Option<()>>().await;
            }
        }
    };
    let down = async {
        loop {
            match next(&mut incoming).await? {
                Output::Stdout(data) if writer.write_all(&data).await.is_ok() => {
                    drop(outgoing.send(Input::Taken(ShellDataTaken {})).await)
                }
                Output::Stdout(_) | Output::Ended(_) => return Ok(()),
                Output::Taken(_) => room.add_permits(1),
                _ => {}
            }
        }
    };
    tokio::select! {
        _ = up => Ok(()),
        ended = down => ended,
    }
}
