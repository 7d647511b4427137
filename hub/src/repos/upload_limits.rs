//! Holds uploads to their limits, and new work to the room on the hub's disk.

use crate::api::grpc::{Services, receive_file};
use bytesize::ByteSize;
use muster_common::base::disk;
use tempfile::TempPath;
use tokio_stream::{Stream, StreamExt};
use tonic::Status;

/// The most that an upload may hold, and what to say of one of a larger size.
pub(crate) struct Limit<F> {
    pub bytes: u64,
    pub refusal: F,
}

impl Services {
    /// Refuses at once if the sender has announced too much, and else as soon as too much has come.
    pub(crate) async fn receive_within(
        &self,
        limit: Limit<impl Fn(ByteSize) -> Status>,
        announced: u64,
        first: Vec<u8>,
        rest: impl Stream<Item = Result<Vec<u8>, Status>> + Unpin,
    ) -> Result<TempPath, Status> {
        let check = |size| if size > limit.bytes { Err((limit.refusal)(ByteSize(size))) } else { Ok(()) };
        let mut size = first.len() as u64;
        check(announced.max(size))?;
        let rest = rest.map(|piece| {
            let piece = piece?;
            size += piece.len() as u64;
            check(size).map(|()| piece)
        });
        receive_file(self, first, rest).await
    }

    pub(crate) fn result_limit(&self) -> Limit<impl Fn(ByteSize) -> Status + use<>> {
        let bytes = self.settings.max_result_size;
        let refusal = move |size| {
            Status::failed_precondition(format!(
                "it takes {size}, and the hub's `max_result_size` is {}",
                ByteSize(bytes)
            ))
        };
        Limit { bytes, refusal }
    }

    /// What room is left is for the logs and results of the jobs that the hub has accepted.
    pub(crate) fn check_room_for_new_work(&self) -> Result<(), Status> {
        match disk::shortage(&self.folder, self.settings.min_free_disk) {
            None => Ok(()),
            Some(shortage) => Err(Status::failed_precondition(format!(
                "the hub takes no new work, because it is {shortage}; make room there, as with `muster gc`"
            ))),
        }
    }
}
