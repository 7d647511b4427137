//! Gets people's messages to a running agent, and its question back.

use anyhow::Result;
use muster_common::agent::dialogue::{Dialogue, Opening};
use muster_common::agent::events::{Event, Format, Lines};
use muster_common::job::message::Question;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How long an agent that is talked to has to save its conversation and exit, once it is asked to.
pub(super) const TIME_TO_WIND_DOWN: Duration = Duration::from_secs(15);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Steering {
    pub opening: Option<Opening>,
    /// `None` for an agent that takes no messages and asks nothing. Otherwise the FIFO to make for its questions.
    pub questions: Option<PathBuf>,
    /// How many of the job's messages its conversation has had before this run.
    pub delivered: u32,
    pub in_prompt: Vec<Said>,
}

/// One of the job's messages.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Said {
    /// From 1.
    pub number: u32,
    pub for_agent: String,
    pub for_log: String,
    pub is_urgent: bool,
}

/// Why a run ended before its agent's work had. Another run goes on with it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Interruption {
    Message,
    Question(Question),
}

pub(super) struct Steerer<'a> {
    steering: &'a Steering,
    has_events: bool,
    dialogue: Option<Dialogue>,
    pub questions: Option<File>,
    question_lines: Lines,
    /// Those that it has and has not delivered.
    queued: VecDeque<Said>,
    /// The number of the last message in the prompt, and of the last that it has been told of.
    in_prompt: u32,
    latest: u32,
    pub delivered: u32,
    pub interruption: Option<Interruption>,
    /// When to stop the agent for that.
    pub stop_at: Option<Instant>,
    pub notes: Vec<String>,
}

fn make_fifo(path: &Path) -> Result<File> {
    let name = std::ffi::CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the name is a C string that outlives the call.
    unsafe { libc::mkfifo(name.as_ptr(), 0o600) };
    // With a writer of its own, it never reads as ended.
    let fifo = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW)
        .open(path)?;
    anyhow::ensure!(fifo.metadata()?.file_type().is_fifo(), "something else is in its place");
    Ok(fifo)
}

impl<'a> Steerer<'a> {
    pub(super) fn new(steering: &'a Steering, format: Format) -> Self {
        let in_prompt = steering.in_prompt.last().map_or(steering.delivered, |said| said.number);
        let questions = steering.questions.as_deref().map(make_fifo).transpose();
        let mut steerer = Self {
            steering,
            has_events: format != Format::Text,
            dialogue: steering.opening.clone().map(|opening| Dialogue::new(opening, in_prompt)),
            notes: Vec::from_iter(
                questions
                    .as_ref()
                    .err()
                    .map(|error| format!("warning: the agent cannot ask questions: {error}")),
            ),
            questions: questions.ok().flatten(),
            question_lines: Lines::default(),
            queued: steering.in_prompt.clone().into(),
            in_prompt,
            latest: in_prompt,
            delivered: steering.delivered,
            interruption: None,
            stop_at: None,
        };
        if !steerer.has_events {
            steerer.deliver(in_prompt);
        }
        steerer
    }

    /// A daemon that has just attached tells of all of them again.
    pub(super) fn say(&mut self, said: Said) {
        if self.steering.questions.is_none() || said.number != self.latest + 1 {
            return;
        }
        self.latest = said.number;
        match &mut self.dialogue {
            Some(dialogue) => dialogue.say(said.number, said.for_agent.clone(), said.is_urgent),
            // Without events, nothing shows when a tool has returned.
            None if said.is_urgent || !self.has_events => self.interrupt(Interruption::Message),
            None => {}
        }
        self.queued.push_back(said);
    }

    pub(super) fn feed(&mut self, output: &[u8], events: &[Event]) {
        if let Some(dialogue) = &mut self.dialogue {
            dialogue.feed(output);
            if events.iter().rfind(|event| matches!(event, Event::Idle | Event::Streaming))
                == Some(&Event::Idle)
            {
                dialogue.note_idle();
            }
            dialogue.delivered.into_iter().for_each(|number| self.deliver(number));
            return;
        }
        for event in events {
            if matches!(
                event,
                Event::Message(_)
                    | Event::Reasoning(_)
                    | Event::ToolCall { .. }
                    | Event::Edit { .. }
                    | Event::Usage(_)
                    | Event::Result { is_error: false, .. }
            ) {
                self.deliver(self.in_prompt);
            }
            if matches!(event, Event::ToolResult { .. }) && self.latest > self.in_prompt {
                self.interrupt(Interruption::Message);
            }
        }
    }

    /// `mask` hides the job's secrets.
    pub(super) fn read_question(&mut self, mask: impl Fn(&str) -> String) {
        let (mut bytes, mut asked) = ([0; 4096], None);
        let Some(Ok(length)) = self.questions.as_mut().map(|fifo| fifo.read(&mut bytes)) else { return };
        self.question_lines.feed(&bytes[..length], |line| {
            asked = asked.take().or(serde_json::from_str::<Question>(line).ok())
        });
        // A rule that had to be masked would be another rule.
        if let Some(Question { text, choices, host, .. }) =
            asked.filter(|asked| asked.host.iter().all(|host| mask(host) == *host))
        {
            let choices = choices.iter().map(|choice| mask(choice)).collect();
            self.deliver(self.in_prompt.max(self.delivered));
            self.interrupt(Interruption::Question(
                Question { text: mask(&text), choices, host, is_answered: false }.bounded(),
            ));
        }
    }

    fn interrupt(&mut self, why: Interruption) {
        if self.interruption.is_none() {
            let is_winding_down = self.dialogue.as_mut().is_some_and(Dialogue::wind_down);
            self.stop_at =
                Some(Instant::now() + if is_winding_down { TIME_TO_WIND_DOWN } else { Duration::ZERO });
            self.interruption = Some(why);
        }
    }

    fn deliver(&mut self, number: u32) {
        self.delivered = self.delivered.max(number);
        while let Some(said) = self.queued.pop_front_if(|said| said.number <= number) {
            self.notes.push(said.for_log);
        }
    }

    /// What to write to the agent, and whether more may follow.
    pub(super) fn take_input(&mut self) -> (Vec<u8>, bool) {
        self.dialogue
            .as_mut()
            .map_or((Vec::new(), false), |dialogue| (dialogue.take_input(), !dialogue.is_over))
    }

    /// `None` for an agent that it does not talk to.
    pub(super) fn is_dialogue_over(&self) -> Option<bool> {
        self.dialogue.as_ref().map(|dialogue| dialogue.is_over)
    }

    /// An agent that is not talked to may have ended before its next tool did.
    pub(super) fn finish(self) -> Option<Interruption> {
        self.interruption
            .or((self.dialogue.is_none() && self.latest > self.in_prompt).then_some(Interruption::Message))
    }
}
