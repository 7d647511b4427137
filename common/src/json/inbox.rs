//! The inbox in JSON.

use super::{at, json_struct};
use jiff::Timestamp;
use muster_proto::v1 as proto;

json_struct! {
    InboxEntry(entry: &proto::InboxEntry) {
        /// A job's id, or `trigger:NAME`, `campaign:NAME`, `schedule:NAME` or `node:NAME`.
        id: String,
        #[schemars(with = "crate::job::need::Need")]
        kind: String,
        job: Option<String>,
        repository_name: Option<String>,
        title: String,
        message: String,
        /// The command that deals with it.
        next: String,
        /// Of its pull request.
        url: Option<String>,
        /// How many jobs it stands for.
        jobs: u32,
        since: Option<Timestamp> = entry.since.map(at),
    }
}

json_struct! {
    Settled(settled: &proto::InboxResponse) {
        id: String,
        /// The pull requests that were closed.
        closed: Vec<String>,
    }
}
