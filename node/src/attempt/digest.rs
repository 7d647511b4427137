//! The digests of an attempt's log. They are taken while it is sent, so that a receipt need not wait for them.

use crate::attempt::folder::AttemptFolder;
use crate::supervisor::Spool;
use anyhow::Result;
use muster_common::job::log::{self, LogStream};
use muster_common::job::receipt::LogDigest;
use parking_lot::Mutex;
use ring::digest::{Context, SHA256};
use std::sync::Arc;

#[derive(Clone)]
pub(super) struct Digests(Arc<Mutex<DigestState>>);

struct DigestState {
    bytes: u64,
    /// Of the whole, of standard output and of standard error.
    contexts: [Context; 3],
}

impl Default for Digests {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(DigestState {
            bytes: 0,
            contexts: [(); 3].map(|()| Context::new(&SHA256)),
        })))
    }
}

impl DigestState {
    fn add(&mut self, frames: &[u8]) {
        let [whole, stdout, stderr] = &mut self.contexts;
        self.bytes += frames.len() as u64;
        whole.update(frames);
        for (stream, data) in log::decode(frames) {
            match stream {
                LogStream::Stdout => stdout.update(data),
                LogStream::Stderr => stderr.update(data),
                _ => {}
            }
        }
    }
}

impl AttemptFolder {
    /// Goes on with them in the background, unless that is under way.
    pub(super) fn digest_ahead(&self) {
        if Arc::strong_count(&self.digests.0) == 1 {
            let (digests, spool) = (self.digests.clone(), self.spool.clone());
            tokio::task::spawn_blocking(move || digests.of(&spool));
        }
    }

    /// Of all that the log holds now.
    pub(super) async fn digest(&self) -> Result<LogDigest> {
        let (digests, spool) = (self.digests.clone(), self.spool.clone());
        crate::base::blocking(move || digests.of(&spool)).await
    }
}

impl Digests {
    fn of(&self, spool: &Spool) -> Result<LogDigest> {
        let mut so_far = self.0.lock();
        spool.scan(so_far.bytes, |frames| so_far.add(frames))?;
        let [sha256, stdout_sha256, stderr_sha256] =
            so_far.contexts.clone().map(|context| hex::encode(context.finish()));
        Ok(LogDigest { bytes: so_far.bytes, sha256, stdout_sha256, stderr_sha256 })
    }
}
