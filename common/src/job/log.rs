//! The format of a job's log, on a node's disk, on the wire and in the hub's store alike: a run of frames,
//! each a stream in one byte, a length in four, and that many bytes.

pub use muster_proto::v1::LogStream;

pub const HEADER: usize = 5;
pub const MAX_FRAME: usize = 256 * 1024;
/// The most that one call carries. It holds any frame.
pub const MAX_CHUNK: usize = 1024 * 1024;

/// Frames `data`, in several frames if it is long.
pub fn encode(stream: LogStream, data: &[u8]) -> Vec<u8> {
    let mut frames = Vec::with_capacity(HEADER + data.len());
    append(&mut frames, stream, data);
    frames
}

pub fn append(frames: &mut Vec<u8>, stream: LogStream, data: &[u8]) {
    for part in data.chunks(MAX_FRAME) {
        frames.push(stream as u8);
        frames.extend((part.len() as u32).to_be_bytes());
        frames.extend_from_slice(part);
    }
}

/// The frames at the start of `bytes`, up to the first that is cut short or malformed.
pub fn decode(mut bytes: &[u8]) -> impl Iterator<Item = (LogStream, &[u8])> {
    std::iter::from_fn(move || {
        let ([stream, length @ ..], rest) = bytes.split_first_chunk::<HEADER>()?;
        let stream = LogStream::try_from(i32::from(*stream)).ok()?;
        let length = u32::from_be_bytes(*length) as usize;
        if stream == LogStream::Unspecified || length > MAX_FRAME {
            return None;
        }
        let data;
        (data, bytes) = rest.split_at_checked(length)?;
        Some((stream, data))
    })
}

/// How many of the leading bytes are whole frames.
pub fn whole_length(bytes: &[u8]) -> usize {
    decode(bytes).map(|(_, data)| HEADER + data.len()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_data_is_split_and_comes_back_whole() {
        let data: Vec<u8> = (0..=255).cycle().take(MAX_FRAME * 2 + 1).collect();
        let frames = encode(LogStream::Stderr, &data);
        assert_eq!(decode(&frames).count(), 3);
        assert_eq!(decode(&frames).flat_map(|(_, part)| part.to_vec()).collect::<Vec<_>>(), data);
    }

    #[test]
    fn a_torn_or_zeroed_tail_is_not_whole() {
        let frame = encode(LogStream::Stdout, b"hello");
        for cut in 0..frame.len() {
            assert_eq!(whole_length(&[&frame, &frame[..cut]].concat()), frame.len());
        }
        assert_eq!(whole_length(&[&frame[..], &[0; 64]].concat()), frame.len());
    }
}
