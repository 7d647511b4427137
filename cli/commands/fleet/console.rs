//! `muster console`

use crate::Context;
use crate::checkout::jobs::JobName;
use crate::client::Client;
use crate::ui::output;
use anyhow::{Context as _, Result};
use muster_common::base::wire;
use muster_common::git::transfer;
use muster_proto::v1::{CreateLinkRequest, SignInLink, TunnelBytes};
use serde_json::json;
use std::io::IsTerminal;
use std::net::{Ipv4Addr, SocketAddr};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_stream::StreamExt;

/// Print a single-use link to the web console, and open it on a desktop
///
/// If the console listens only on the hub's own machine and this is another, the command stays running and
/// carries the browser's traffic over its connection to the hub.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster console
  muster console 7f3k            Go straight to a job
  muster console --tunnel 7412   Tunnel from this port, which a bookmark can hold")]
pub(crate) struct Args {
    /// A job's id, any unique start of it, or `last`
    id: Option<JobName>,
    /// Tunnel from this port of 127.0.0.1, even if the console could be reached without. 0 takes a free port
    #[arg(long, value_name = "PORT")]
    tunnel: Option<u16>,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub_or_first().await?;
        let job = match &self.id {
            Some(name) => Some(name.id_to_read(&client).await?),
            None => None,
        };
        let link = client.console().create_link(CreateLinkRequest { job }).await?.into_inner();
        if self.tunnel.is_none() && is_in_reach(&link).await {
            return present(&context, &link, &link.url).map(|()| 0);
        }
        let port = self.tunnel.unwrap_or(0);
        let listener = (TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await)
            .with_context(|| format!("cannot listen on 127.0.0.1:{port}; give --tunnel another port"))?;
        let mut interrupt = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
        present(&context, &link, &format!("http://{}", listener.local_addr()?))?;
        output::say(
            "the console is tunnelled through this command; leave it running, and end it with Ctrl-C",
        );
        loop {
            let (browser, _) = tokio::select! {
                accepted = listener.accept() => accepted?,
                _ = interrupt.recv() => return Ok(0),
            };
            tokio::spawn(carry(client.clone(), browser));
        }
    }
}

async fn is_in_reach(link: &SignInLink) -> bool {
    let Some(address) = &link.loopback else { return true };
    // Through `ssh -L` the hub sees a local caller too, but then nothing answers at its console's port here.
    let address = address.parse::<SocketAddr>().ok().filter(|address| address.ip().is_loopback());
    match address.filter(|_| link.caller_is_local) {
        Some(address) => TcpStream::connect(address).await.is_ok(),
        None => false,
    }
}

fn present(context: &Context, link: &SignInLink, site: &str) -> Result<()> {
    let url = format!("{site}{}", link.path);
    output::either(
        context.json,
        &json!({"url": url, "expires_at": wire::timestamp(link.expires_at)?}),
        &url,
    )?;
    if context.json || !std::io::stdout().is_terminal() {
        return Ok(());
    }
    output::say("the link signs one browser in, within 5 minutes");
    crate::ui::browser::open(&url);
    Ok(())
}

async fn carry(client: Client, browser: TcpStream) {
    let _ = browser.set_nodelay(true);
    let (reader, mut writer) = browser.into_split();
    let requests = transfer::pieces(reader).map_while(Result::ok).map(|data| TunnelBytes { data });
    match client.console().tunnel(requests).await {
        Ok(answers) => {
            let mut answers = answers.into_inner();
            while let Some(Ok(bytes)) = answers.next().await
                && writer.write_all(&bytes.data).await.is_ok()
            {}
        }
        Err(refusal) => output::say(&format!("cannot reach the console: {}", refusal.message())),
    }
}
