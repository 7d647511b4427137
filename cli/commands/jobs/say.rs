//! `muster say`, `muster answer` and `muster attach`

use crate::Context;
use crate::client::Client;
use crate::commands::JobArg;
use crate::submit::input;
use crate::ui::{failure, output};
use crate::views::follow;
use crate::views::screen::Screen;
use anyhow::Result;
use muster_common::base::{ids, wire};
use muster_common::job::{Job, JobState};
use muster_proto::v1::SayRequest;

/// Give a job's agent a message, which it reads when its next tool has returned
///
/// A message that comes too late for the agent becomes a follow-up, as with `muster continue`.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster say 7f3k 'Leave the public API as it is'
  muster say 7f3k --now 'Stop: that is the wrong folder'")]
pub(crate) struct Say {
    #[command(flatten)]
    job: JobArg,
    /// The message, or `-` to read it from standard input
    text: String,
    /// Interrupt what the agent is doing
    #[arg(long)]
    now: bool,
}

/// Answer the question that a job is paused for
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster answer 7f3k 'Keep the old name'
  muster answer 7f3k 2
  muster answer 7f3k allow")]
pub(crate) struct Answer {
    #[command(flatten)]
    job: JobArg,
    /// Your own words, a choice or its number, or `-` to read standard input. `allow` grants a host that was asked for
    text: String,
}

/// Follow a job's transcript, and send each line that you type to its agent
///
/// A line answers an open question. One that starts with `!` interrupts the agent. Ctrl-C leaves the job running.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster attach 7f3k")]
pub(crate) struct Attach {
    #[command(flatten)]
    job: JobArg,
}

/// Returns the job that has the message, and what becomes of it.
async fn send(client: &Client, id: &str, text: String, now: bool, is_answer: bool) -> Result<(Job, String)> {
    let request = SayRequest { id: id.to_owned(), text, now, request_key: ids::random_id() };
    let call = || async {
        let (mut jobs, request) = (client.jobs(), request.clone());
        Ok(if is_answer { jobs.answer(request).await? } else { jobs.say(request).await? })
    };
    let said = client.patiently(call).await?.into_inner();
    let job: Job = wire::required(said.job, "job")?.try_into()?;
    let id = &job.id;
    let outcome = match job.messages.last() {
        _ if said.is_follow_up => format!("the agent had finished, so the message became the follow-up {id}"),
        Some(last) if last.answers.is_some() => format!("job {id} goes on with the answer: {}", last.text),
        _ if job.is_past_its_agents() => format!(
            "the agent of job {id} has finished its step, so the message becomes a follow-up unless a fix brings the agent back"
        ),
        _ if job.state == JobState::Running => {
            format!("queued for job {id}; `muster show {id}` says when it is delivered")
        }
        _ => format!("queued for job {id}, which is {}", job.state),
    };
    Ok((job, outcome))
}

async fn send_typed(context: Context, job: JobArg, text: String, now: bool, is_answer: bool) -> Result<u8> {
    // A file's name is a fair answer to a question.
    if !is_answer {
        input::refuse_file_name(&text, "muster say ID")?;
    }
    let text = input::prompt(&[text])?.unwrap_or_default();
    let client = context.hub().await?;
    let id = job.name.id(&client).await?;
    let (job, outcome) = send(&client, &id, text, now, is_answer).await?;
    output::either(context.json, &job.to_json(), &muster_common::base::text::one_line(&outcome))
}

impl Say {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        send_typed(context, self.job, self.text, self.now, false).await
    }
}

impl Answer {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        send_typed(context, self.job, self.text, false, true).await
    }
}

impl Attach {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let mut job = client.job(&self.job.name.id(&client).await?).await?;
        muster_common::refuse_unless!(
            job.spec.tasks().next().is_some(),
            "job {0} has no agent; `muster logs {0} --follow` follows it",
            job.id
        );
        let (sender, mut lines) = tokio::sync::mpsc::unbounded_channel();
        if !job.state.has_ended() {
            output::say(
                "type a message and press Enter; start it with `!` to interrupt. Ctrl-C leaves the job running",
            );
            std::thread::spawn(move || {
                std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
            });
        }
        loop {
            let (mut screen, id) = (Screen::new(&job, false), job.id.clone());
            let following =
                follow::log(
                    &client,
                    &id,
                    true,
                    |chunk| if context.json { Ok(()) } else { screen.show(chunk) },
                );
            let taking = async {
                while let Some(line) = lines.recv().await {
                    if let Err(error) =
                        send_line(&client, id.as_str(), line.trim_start_matches('\u{feff}').trim()).await
                    {
                        output::say(&format!("the message was not sent: {}", failure::describe(&error)));
                    }
                }
                std::future::pending().await
            };
            tokio::select! {
                followed = following => followed?,
                () = taking => {}
            }
            screen.end_step()?;
            job = follow::end(&client, &id).await?;
            // The hub settles late messages just after the end.
            while job.state != JobState::Lost && job.queued_messages().next().is_some() {
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
                job = client.job(id.as_str()).await?;
            }
            let code = follow::conclude(&context, &job, screen)?;
            let Some(next) = job.messages.iter().find_map(|message| message.follow_up.clone()) else {
                return Ok(code);
            };
            job = client.job(next.as_str()).await?;
        }
    }
}

async fn send_line(client: &Client, id: &str, line: &str) -> Result<()> {
    if !line.is_empty() {
        let (text, is_answer) =
            (line.strip_prefix('!').unwrap_or(line), client.job(id).await?.question().is_some());
        output::say(&send(client, id, text.trim().to_owned(), line.starts_with('!'), is_answer).await?.1);
    }
    Ok(())
}
