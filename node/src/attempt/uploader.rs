//! Gets an attempt's log, contacts and progress to the hub, however long the hub is away. The job writes to disk, and
//! never waits for this.

use crate::attempt::control::DesiredState;
use crate::attempt::folder::AttemptFolder;
use crate::base::hub_client::HubClient;
use muster_common::base::backoff::Backoff;
use muster_common::client::connect;
use muster_common::job::log;
use muster_common::job::progress::Progress;
use muster_proto::v1::{AppendLogRequest, FinishRequest, ReportEgressRequest, ReportProgressRequest};
use std::collections::VecDeque;
use std::time::Duration;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tonic::Status;

/// An attempt that is over by then tells the hub everything in its report.
const HEAD_START: Duration = Duration::from_millis(50);
/// As much of a log as the hub stores in the write that ends its attempt.
const MAX_END: u64 = 64 << 10;
/// A connection that is allowed adds nothing to the log, so nothing says that there is a new one.
const EGRESS_POLL: Duration = Duration::from_millis(500);
/// For a log that grows faster than one call at a time carries it.
const MAX_CALLS: usize = 4;

pub(super) struct Uploader<'a> {
    folder: &'a AttemptFolder,
    desired: watch::Receiver<DesiredState>,
    hub: &'a HubClient,
    /// These three are what the hub is known to have.
    offset: u64,
    progress: Progress,
    egress: ReportEgressRequest,
    is_refused: bool,
}

impl<'a> Uploader<'a> {
    pub(super) fn new(
        folder: &'a AttemptFolder,
        desired: watch::Receiver<DesiredState>,
        hub: &'a HubClient,
    ) -> Self {
        Self {
            folder,
            desired,
            hub,
            offset: 0,
            progress: Progress::default(),
            egress: Default::default(),
            is_refused: false,
        }
    }

    /// Returns when the log is complete and the report can carry the rest, or the hub will take no more.
    pub(super) async fn follow(&mut self, mut is_complete: watch::Receiver<bool>) {
        let (folder, mut desired) = (self.folder, self.desired.clone());
        drop(tokio::time::timeout(HEAD_START, is_complete.wait_for(|is_complete| *is_complete)).await);
        while !self.is_refused {
            let was_complete = *is_complete.borrow_and_update();
            if !was_complete || folder.spool.log_length().saturating_sub(self.offset) > MAX_END {
                self.catch_up().await;
            }
            if was_complete {
                return;
            }
            tokio::select! {
                () = folder.log_has_grown.notified() => {}
                _ = is_complete.changed() => {}
                Ok(()) = desired.changed() => {}
                () = tokio::time::sleep(EGRESS_POLL) => {}
            }
        }
    }

    /// For a hub that has less than it once said, as a restored one may.
    pub(super) async fn start_over(&mut self) {
        *self = Self::new(self.folder, self.desired.clone(), self.hub);
        self.catch_up().await;
    }

    /// Whether some of the log may be only here.
    pub(super) fn is_behind(&self) -> bool {
        self.offset < self.folder.spool.log_length()
    }

    /// What the hub may still lack, for the first message of the report.
    pub(super) fn rest(&self) -> std::io::Result<FinishRequest> {
        let frames = (!self.is_refused).then(|| self.folder.spool.read_frames(self.offset)).transpose()?;
        Ok(FinishRequest {
            log: frames.map(|frames| AppendLogRequest {
                offset: self.offset,
                frames: frames.into(),
                ..Default::default()
            }),
            progress: Some(self.progress_request(self.progress_now())),
            egress: self.egress_now().filter(|egress| *egress != ReportEgressRequest::default()),
            ..Default::default()
        })
    }

    async fn catch_up(&mut self) {
        let mut backoff = Backoff::default();
        loop {
            let before = self.offset;
            match self.send_news().await {
                Ok(()) => return,
                Err(status) if !connect::is_transient(&status) => return self.is_refused = true,
                Err(_) if self.offset != before => backoff = Backoff::default(),
                Err(_) => backoff.pause().await,
            }
        }
    }

    async fn send_news(&mut self) -> Result<(), Status> {
        let (mut next, mut calls) = (self.offset, VecDeque::new());
        loop {
            let frames = self.folder.spool.read_frames(next).map_err(|error| {
                tracing::warn!(%error, "cannot read the log");
                Status::unavailable("")
            })?;
            // In between, so that whoever sees a denial in the log finds it among the contacts.
            self.send_egress().await?;
            self.send_progress().await?;
            let is_large = frames.len() > log::MAX_CHUNK / 2;
            if is_large || (calls.is_empty() && !frames.is_empty()) {
                let offset = next;
                next += frames.len() as u64;
                calls.push_back((next, self.append(offset, frames, !calls.is_empty())));
                if is_large && calls.len() < MAX_CALLS {
                    self.folder.digest_ahead();
                    continue;
                }
            }
            let Some((end, call)) = calls.pop_front() else { return Ok(()) };
            let length = call.await.map_err(|error| Status::unavailable(error.to_string()))??;
            if length < self.offset {
                *self = Self::new(self.folder, self.desired.clone(), self.hub);
            }
            self.offset = length;
            if length < end || length > next {
                (next, calls) = (length, VecDeque::new());
            }
        }
    }

    /// The answer is the length of the log that the hub has.
    fn append(&self, offset: u64, frames: Vec<u8>, is_ahead: bool) -> JoinHandle<Result<u64, Status>> {
        let (mut hub, attempt) = (self.hub.link(), Some((&self.folder.record.attempt).into()));
        let request = AppendLogRequest { attempt, offset, frames: frames.into(), is_ahead };
        tokio::spawn(async move { Ok(hub.append_log(request).await?.into_inner().length) })
    }

    fn progress_now(&self) -> Progress {
        let mut progress = self.folder.progress();
        if let Some(park) = self.folder.latest_park() {
            let is_over = self.desired.borrow().parks_over >= park.number
                || self.folder.spool.has_started(park.next_run);
            progress.parks = park.number;
            progress.parked_until = (!is_over).then_some(park.until);
            progress.question = park.question.filter(|_| !is_over);
        }
        progress
    }

    fn progress_request(&self, progress: Progress) -> ReportProgressRequest {
        ReportProgressRequest {
            attempt: Some((&self.folder.record.attempt).into()),
            progress: Some(progress.into()),
            sent_at: Some(jiff::Timestamp::now().as_millisecond()),
        }
    }

    /// A hub that will not have this still gets the log.
    async fn send_progress(&mut self) -> Result<(), Status> {
        let now = self.progress_now();
        if now != self.progress {
            match self.hub.link().report_progress(self.progress_request(now.clone())).await {
                Err(status) if connect::is_transient(&status) => return Err(status),
                _ => self.progress = now,
            }
        }
        Ok(())
    }

    fn egress_now(&self) -> Option<ReportEgressRequest> {
        let state_files = &self.folder.state_files;
        Some(ReportEgressRequest {
            attempt: None,
            contacts: state_files.contacts().ok()?.into_iter().map(Into::into).collect(),
            questions: state_files.questions().into_iter().map(Into::into).collect(),
            added_rules: state_files.added_rules().len() as u32,
        })
    }

    /// Puts added rules into effect, and tells the hub whatever is new.
    async fn send_egress(&mut self) -> Result<(), Status> {
        let (AttemptFolder { state_files, record, .. }, desired) = (self.folder, &self.desired);
        let declined = state_files.decline_rules(&desired.borrow().declined_rules);
        if let Err(error) = state_files.add_rules(&desired.borrow().added_rules).and(declined) {
            tracing::warn!("{error:#}");
        }
        if let Some(now) = self.egress_now().filter(|now| *now != self.egress) {
            let request = ReportEgressRequest { attempt: Some((&record.attempt).into()), ..now.clone() };
            match self.hub.link().report_egress(request).await {
                Err(status) if connect::is_transient(&status) => return Err(status),
                _ => self.egress = now,
            }
        }
        Ok(())
    }
}
