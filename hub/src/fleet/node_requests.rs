//! Asks something of a connected node over its link, and waits for the answer, which comes by another way.

use muster_common::Error;
use muster_common::base::ids::{Name, random_id};
use muster_proto::v1::HubMessage;
use muster_proto::v1::hub_message::Message;
use parking_lot::{Mutex, MutexGuard};
use std::collections::HashMap;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};

pub(crate) struct NodeRequests<Answer>(Mutex<Lines<Answer>>);

struct Lines<Answer> {
    /// Holding a link would keep its stream open after the hub had ended it.
    links: HashMap<Name, mpsc::WeakSender<Result<HubMessage, Error>>>,
    /// By node and ticket, so that no node can answer for another.
    waiting: HashMap<(Name, String), oneshot::Sender<Answer>>,
}

impl<Answer> Default for NodeRequests<Answer> {
    fn default() -> Self {
        Self(Mutex::new(Lines { links: HashMap::new(), waiting: HashMap::new() }))
    }
}

impl<Answer> NodeRequests<Answer> {
    fn lines(&self) -> MutexGuard<'_, Lines<Answer>> {
        self.0.lock()
    }

    pub(crate) fn connect(&self, node: &Name, link: &mpsc::Sender<Result<HubMessage, Error>>) {
        let mut lines = self.lines();
        lines.links.insert(node.clone(), link.downgrade());
        // What was asked on an earlier link will get no answer.
        lines.waiting.retain(|(asked, _), _| asked != node);
    }

    /// Returns whether anybody was waiting for it.
    pub(crate) fn answer(&self, node: Name, ticket: String, answer: Answer) -> bool {
        let asker = self.lines().waiting.remove(&(node, ticket));
        asker.is_some_and(|asker| asker.send(answer).is_ok())
    }

    /// `message` carries the ticket. `None` if the node is offline, goes, or is too slow.
    pub(crate) async fn ask(
        &self,
        node: &Name,
        ticket: String,
        message: Message,
        timeout: Duration,
    ) -> Option<Answer> {
        self.send_and_wait(node, ticket, |_| Some(message), timeout).await
    }

    /// For a question without a ticket. All who ask before the node has answered share that answer.
    pub(crate) async fn ask_together(
        &self,
        node: &Name,
        message: Message,
        timeout: Duration,
    ) -> Option<Answer> {
        let if_first =
            |lines: &Lines<Answer>| lines.waiting.keys().all(|(asked, _)| asked != node).then_some(message);
        self.send_and_wait(node, random_id(), if_first, timeout).await
    }

    pub(crate) fn answer_all(&self, node: &Name, answer: &Answer)
    where
        Answer: Clone,
    {
        for (_, asker) in self.lines().waiting.extract_if(|(asked, _), _| asked == node) {
            let _ = asker.send(answer.clone());
        }
    }

    async fn send_and_wait(
        &self,
        node: &Name,
        ticket: String,
        message: impl FnOnce(&Lines<Answer>) -> Option<Message>,
        timeout: Duration,
    ) -> Option<Answer> {
        let (asker, answer) = oneshot::channel();
        let (link, message) = {
            let mut lines = self.lines();
            lines.waiting.retain(|_, asker| !asker.is_closed());
            let message = message(&lines);
            lines.waiting.insert((node.clone(), ticket), asker);
            (lines.links.get(node)?.clone(), message)
        };
        let sent_and_gone = async {
            if message.is_some() {
                link.upgrade()?.send(Ok(HubMessage { message })).await.ok()?;
            }
            while link.strong_count() > 0 {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            None
        };
        tokio::select! {
            biased;
            answer = tokio::time::timeout(timeout, answer) => answer.ok()?.ok(),
            none = sent_and_gone => none,
        }
    }
}

/// Asks nodes to free their disks, or to erase jobs.
pub(crate) type Sweepers = NodeRequests<muster_proto::v1::Sweep>;

pub(crate) fn silent(node: &Name) -> Error {
    Error::refused(format!("node {node} does not answer")).hint("check that `muster node serve` runs there")
}
