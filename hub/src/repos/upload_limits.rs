//! Holds uploads to their limits, and new work to the room on the hub's disk.

use crate::repos::Repositories;
use crate::storage::db::StoreError;
use bytesize::ByteSize;
use muster_common::Error;
use muster_common::base::disk;
use tempfile::TempPath;
use tokio_stream::{Stream, StreamExt};

/// The most that an upload may hold, and what to say of one of a larger size.
pub(crate) struct Limit<F> {
    pub bytes: u64,
    pub refusal: F,
}

impl Repositories {
    /// Refuses at once if the sender has announced too much, and else as soon as too much has come.
    pub(crate) async fn receive_within(
        &self,
        limit: Limit<impl Fn(ByteSize) -> Error>,
        announced: u64,
        first: Vec<u8>,
        rest: impl Stream<Item = Result<Vec<u8>, Error>> + Unpin,
    ) -> Result<TempPath, Error> {
        let check = |size| if size > limit.bytes { Err((limit.refusal)(ByteSize(size))) } else { Ok(()) };
        let mut size = first.len() as u64;
        check(announced.max(size))?;
        let rest = rest.map(|piece| {
            let piece = piece?;
            size += piece.len() as u64;
            check(size).map(|()| piece)
        });
        self.receive_file(first, rest).await
    }

    /// Writes the rest of an upload to a file. `first` is the data that came along with its header.
    pub(crate) async fn receive_file(
        &self,
        first: Vec<u8>,
        rest: impl Stream<Item = Result<Vec<u8>, Error>> + Unpin,
    ) -> Result<TempPath, Error> {
        let mut incoming = self.incoming()?;
        let mut pieces = tokio_stream::once(Ok(first)).chain(rest);
        while let Some(piece) = pieces.next().await {
            incoming.append(&piece?).await.map_err(StoreError::from)?;
        }
        Ok(incoming.finish().await.map_err(StoreError::from)?)
    }

    pub(crate) fn result_limit(&self) -> Limit<impl Fn(ByteSize) -> Error + use<>> {
        let bytes = self.settings.max_result_size;
        let refusal = move |size| {
            Error::refused(format!("it takes {size}, and the hub's `max_result_size` is {}", ByteSize(bytes)))
        };
        Limit { bytes, refusal }
    }

    /// What room is left is for the logs and results of the jobs that the hub has accepted.
    pub(crate) fn check_room_for_new_work(&self) -> Result<(), Error> {
        match disk::shortage(&self.hub_folder, self.settings.min_free_disk) {
            None => Ok(()),
            Some(shortage) => {
                Err(Error::refused(format!("the hub takes no new work, because it is {shortage}"))
                    .hint("make room there, as with `muster gc`"))
            }
        }
    }
}
