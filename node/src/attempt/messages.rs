//! The messages that people have sent the attempt's job. The node has each on disk before an agent gets it.

use crate::attempt::control::Control;
use crate::attempt::folder::AttemptFolder;
use crate::supervisor::Said;
use anyhow::Result;
use muster_common::base::files::StateFile;
use muster_common::base::text::shorten;
use muster_common::job::message::Message;
use serde::{Deserialize, Serialize};
use std::convert::Infallible;
use std::time::Duration;

const FILE: &str = "messages.json";
const MAX_IN_THE_LOG: usize = 2000;
const RETRY: Duration = Duration::from_secs(1);

/// This is a stored format.
#[derive(Serialize, Deserialize)]
struct Messages {
    all: Vec<Message>,
}

impl StateFile for Messages {
    const FORMAT: u32 = 1;
}

impl AttemptFolder {
    pub(super) fn messages(&self) -> Vec<Message> {
        Messages::load(&self.path.join(FILE)).ok().flatten().map(|saved| saved.all).unwrap_or_default()
    }
}

impl Control<'_> {
    /// Saves those that the hub has just sent, offers them to the running step, and returns all.
    pub(super) fn take_messages(&self) -> Result<Vec<Message>> {
        let (mut all, sent) = (self.folder.messages(), self.desired.borrow().messages.clone());
        if sent.len() > all.len() {
            Messages { all: sent.clone() }.save(&self.folder.path.join(FILE))?;
            all = sent;
        }
        let said = |(message, number): (&Message, u32)| {
            let verb = if message.answers.is_some() { "answers" } else { "says" };
            let for_log = format!(
                "{} {verb}: {}",
                message.by,
                shorten(&self.folder.masked(&message.text), MAX_IN_THE_LOG)
            );
            Said { number, for_agent: message.for_agent(), for_log, is_urgent: message.is_urgent }
        };
        self.said.send_replace(all.iter().zip(1..).map(said).collect());
        Ok(all)
    }

    pub(super) async fn keep_taking_messages(&self) -> Infallible {
        let mut desired = self.desired.clone();
        // Masking needs the secrets, which the first run fetches. That run takes the messages so far by itself.
        while desired.wait_for(|desired| desired.messages.len() > self.said.borrow().len()).await.is_ok() {
            if !self.folder.spool.has_started(0) || self.take_messages().is_err() {
                tokio::time::sleep(RETRY).await;
            }
        }
        std::future::pending().await
    }
}
