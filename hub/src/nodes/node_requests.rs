//! Asks something of a connected node over its link, and waits for the answer, which comes by another way.

use muster_common::base::ids::Name;
use muster_proto::v1::{HubMessage, hub_message::Message};
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

pub(crate) struct NodeRequests<Answer>(Mutex<Lines<Answer>>);

struct Lines<Answer> {
    /// Holding a link would keep its stream open after the hub had ended it.
    links: HashMap<Name, mpsc::WeakSender<Result<HubMessage, Status>>>,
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
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn connect(&self, node: &Name, link: &mpsc::Sender<Result<HubMessage, Status>>) {
        self.lines().links.insert(node.clone(), link.downgrade());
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
        patience: Duration,
    ) -> Option<Answer> {
        let (asker, answer) = oneshot::channel();
        let link = {
            let mut lines = self.lines();
            lines.waiting.retain(|_, asker| !asker.is_closed());
            lines.waiting.insert((node.clone(), ticket), asker);
            lines.links.get(node)?.clone()
        };
        let sent_and_gone = async {
            link.upgrade()?.send(Ok(HubMessage { message: Some(message) })).await.ok()?;
            while link.strong_count() > 0 {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            None
        };
        tokio::select! {
            biased;
            answer = tokio::time::timeout(patience, answer) => answer.ok()?.ok(),
            none = sent_and_gone => none,
        }
    }
}

pub(crate) fn silent(node: &Name) -> Status {
    Status::failed_precondition(format!(
        "node {node} does not answer; check that `muster node serve` runs there"
    ))
}
