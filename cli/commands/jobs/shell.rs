//! `muster shell`

use crate::Context;
use crate::client::Client;
use crate::commands::JobArg;
use crate::ui::output;
use crate::ui::output::Spinner;
use crate::ui::terminal;
use anyhow::{Context as _, Result, bail};
use muster_common::base::text::one_line;
use muster_common::base::wire;
use muster_common::fleet::shell::{CHUNK, QUEUE, WINDOW};
use muster_common::job::step::Place;
use muster_common::require;
use muster_proto::v1::shell_input::Message as Input;
use muster_proto::v1::shell_output::Message as Output;
use muster_proto::v1::{
    OpenShell, ShellDataTaken, ShellEnded, ShellInput, ShellOutput, ShellStarted, Terminal,
};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use std::io::{self, IsTerminal, Write};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::{JoinSet, spawn_blocking};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

const UNTRUSTED: &str = "warning: the tree is untrusted. The job may have planted git hooks and config, a Makefile, \
    an .envrc or links, and whatever you run from it has your rights here.";

/// Open a shell in a running job's worktree
///
/// The shell is confined as the job is, in a sandbox of its own that has the job's tree, home, /tmp and services,
/// and no way out.
/// The job's receipt records it, and what you change in the tree becomes part of the job's result. Exits with the
/// command's code, or with 125 if Muster refuses or ends the shell.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster shell 7f3k
  muster shell 7f3k -- git status --short
  muster shell 7f3k -- cat build/test.log > test.log")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
    /// Run unconfined, as the node's user. This is for those whom the node's `allow_host` lists
    #[arg(long)]
    host: bool,
    /// Run this, and not an interactive shell
    #[arg(last = true)]
    command: Vec<String>,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        require!(!context.json, "a shell prints what its command prints; leave out --json");
        let client = context.hub().await?;
        // Caught, so that the terminal is put back. The node ends the shell when this program has gone.
        let mut signals = JoinSet::new();
        for kind in
            [SignalKind::hangup(), SignalKind::interrupt(), SignalKind::quit(), SignalKind::terminate()]
        {
            let mut arrivals = signal(kind)?;
            signals.spawn(async move { arrivals.recv().await.map(|()| 128 + kind.as_raw_value()) });
        }
        let ended = tokio::select! {
            ended = self.converse(&client) => ended?,
            Some(Ok(exit_code)) = signals.join_next() => ShellEnded { exit_code, reason: None },
        };
        let Some(code) = ended.exit_code else {
            bail!("{}", one_line(ended.reason.as_deref().unwrap_or("the node ended the shell")));
        };
        ended.reason.iter().for_each(|reason| output::say(&one_line(reason)));
        Ok(u8::try_from(code).unwrap_or(u8::MAX))
    }

    /// A terminal would mix a command's errors into its output, so one whose errors go elsewhere gets none.
    fn wants_terminal(&self) -> bool {
        io::stdin().is_terminal()
            && io::stdout().is_terminal()
            && (self.command.is_empty() || io::stderr().is_terminal())
    }

    async fn converse(self, client: &Client) -> Result<ShellEnded> {
        let has_terminal = self.wants_terminal();
        let mut resizes = signal(SignalKind::window_change())?;
        let terminal = has_terminal.then(|| Terminal {
            kind: std::env::var("TERM").unwrap_or_else(|_| "dumb".to_owned()),
            size: terminal::window_size(),
        });
        let (outgoing, queue) = mpsc::channel(QUEUE);
        let messages = tokio_stream::once(Input::Open(OpenShell {
            job: self.job.name.id(client).await?,
            command: self.command,
            terminal,
            on_host: self.host,
            port: None,
        }))
        .chain(ReceiverStream::new(queue))
        .map(|message| ShellInput { message: Some(message) });

        let spinner = Spinner::new("waiting for the job's worktree");
        let mut incoming = client.shell().open(messages).await?.into_inner();
        let first = next(&mut incoming).await?;
        drop(spinner);
        match first {
            Output::Started(started) => warn(&started)?,
            Output::Ended(ended) => return Ok(ended),
            _ => bail!("the node did not say where the shell runs"),
        }

        let raw_mode = has_terminal.then(terminal::enter_raw_mode).transpose()?;
        let room = Semaphore::new(WINDOW);
        let mut is_mid_line = false;
        let follow_window = async {
            while resizes.recv().await.is_some() {
                if let Some(size) = terminal::window_size() {
                    let _ = outgoing.send(Input::Resize(size)).await;
                }
            }
        };
        let ended = tokio::select! {
            ended = show_output(&mut incoming, &outgoing, &room, &mut is_mid_line) => ended,
            Err(error) = send_input(&outgoing, &room, has_terminal) => Err(error),
            () = follow_window, if has_terminal => bail!("cannot follow the terminal's size"),
        };
        drop(raw_mode);
        if has_terminal && is_mid_line && !matches!(ended, Ok(ShellEnded { reason: None, .. })) {
            let _ = output::bytes(b"\n");
        }
        ended
    }
}

fn warn(ShellStarted { job, node, user, tree, job_place, is_confined }: &ShellStarted) -> Result<()> {
    if *is_confined {
        output::say(&one_line(&format!(
            "this shell is confined as job {job} is, on {node}, with no network. Your edits go into the result, and the receipt records this shell."
        )));
        return Ok(());
    }
    let contrast = match wire::word(job_place, "place")? {
        Place::Container => "not in the job's container, so its tools, paths and network are the host's",
        Place::HostSandbox => "not in the job's sandbox, so it has that user's files, logins and network",
        Place::Unconfined => "as the job itself does: neither has a sandbox",
    };
    output::say(&one_line(&format!("this shell runs on the HOST {node} as {user}, unconfined, {contrast}.")));
    output::say(&one_line(&format!(
        "it shares {tree} with job {job}: each sees the other's edits live, and yours go into the result. The \
         receipt records this shell."
    )));
    output::say(UNTRUSTED);
    Ok(())
}

pub(super) async fn next(incoming: &mut Streaming<ShellOutput>) -> Result<Output> {
    loop {
        // An empty one is from a newer node.
        if let Some(message) = incoming.message().await?.context("the hub closed the shell")?.message {
            return Ok(message);
        }
    }
}

async fn show_output(
    incoming: &mut Streaming<ShellOutput>,
    outgoing: &mpsc::Sender<Input>,
    room: &Semaphore,
    is_mid_line: &mut bool,
) -> Result<ShellEnded> {
    loop {
        // Written on another thread, so that a signal is heard however slow the reader is.
        match next(incoming).await? {
            Output::Stdout(data) => {
                *is_mid_line = !data.ends_with(b"\n");
                spawn_blocking(move || output::bytes(&data)).await??;
            }
            Output::Stderr(data) => drop(spawn_blocking(move || io::stderr().write_all(&data)).await?),
            Output::Ended(ended) => return Ok(ended),
            Output::Taken(_) => {
                room.add_permits(1);
                continue;
            }
            Output::Ticket(_) | Output::Started(_) => continue,
        }
        let _ = outgoing.send(Input::Taken(ShellDataTaken {})).await;
    }
}

async fn send_input(outgoing: &mpsc::Sender<Input>, room: &Semaphore, is_terminal: bool) -> Result<()> {
    loop {
        room.acquire().await?.forget();
        let data = spawn_blocking(read_input).await?.context("cannot read standard input")?;
        let is_end = data.is_empty();
        if is_end && is_terminal {
            bail!("the terminal was closed");
        }
        if outgoing.send(Input::Data(data)).await.is_err() || is_end {
            return Ok(());
        }
    }
}

fn read_input() -> io::Result<Vec<u8>> {
    let (stdin, mut data) = (rustix::stdio::stdin(), vec![0; CHUNK]);
    loop {
        match rustix::io::read(stdin, &mut data[..]) {
            // Another program may have left it non-blocking.
            Err(Errno::AGAIN | Errno::INTR) => drop(poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None)),
            length => {
                data.truncate(length?);
                return Ok(data);
            }
        }
    }
}
