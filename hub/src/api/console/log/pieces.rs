//! Reads any part of a log. A position is a byte's offset in the stored frames, and may lie inside one.

use crate::jobs::AttemptLog;
use crate::storage::db::StoreResult;
use muster_common::job::log::{HEADER, LogStream};
use std::ops::Range;

/// Some of a frame of output, or all of one of Muster's own frames.
pub(in crate::api) struct Piece {
    pub place: Range<u64>,
    pub stream: LogStream,
    pub data: Vec<u8>,
}

impl Piece {
    pub(in crate::api) fn is_output(&self) -> bool {
        matches!(self.stream, LogStream::Stdout | LogStream::Stderr)
    }

    /// The positions at which a new line starts after it or inside it.
    pub(super) fn line_ends(&self) -> Vec<u64> {
        match self.stream {
            LogStream::Progress => Vec::new(),
            _ if self.is_output() => {
                memchr::memchr_iter(b'\n', &self.data).map(|at| self.place.start + at as u64 + 1).collect()
            }
            _ => vec![self.place.end],
        }
    }

    /// What it has in a range. Muster's own frames count where they start.
    pub(super) fn within(&self, range: &Range<u64>) -> Option<(u64, &[u8])> {
        let (start, end) = (self.place.start.max(range.start), self.place.end.min(range.end));
        if !self.is_output() {
            return range.contains(&self.place.start).then_some((self.place.start, &self.data[..]));
        }
        (start < end).then(|| {
            (start, &self.data[(start - self.place.start) as usize..(end - self.place.start) as usize])
        })
    }
}

pub(in crate::api) async fn read(log: &AttemptLog, range: Range<u64>) -> StoreResult<Vec<Piece>> {
    let (mut offset, mut pieces) = (log.chunk_start(range.start).await?, Vec::new());
    while offset < range.end
        && let Some(chunk) = log.read(offset).await?
    {
        for frame in chunk.frames {
            let end = offset + (HEADER + frame.data.len()) as u64;
            let mut piece = Piece { place: offset..end, stream: frame.stream(), data: frame.data.to_vec() };
            offset = end;
            if piece.is_output() {
                piece.place.start += HEADER as u64;
            }
            match piece.within(&range) {
                Some((start, data)) if data.len() < piece.data.len() => {
                    let place = start..start + data.len() as u64;
                    pieces.push(Piece { place, stream: piece.stream, data: data.to_vec() });
                }
                Some(_) => pieces.push(piece),
                None => {}
            }
        }
        offset = chunk.next_offset;
    }
    Ok(pieces)
}
