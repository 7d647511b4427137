//! Cuts a stream into lines, in bounded memory.

const MAX_LINE: usize = 4 << 20;

/// What a line holds beyond 4 MiB is dropped.
#[derive(Debug, Default)]
pub struct Lines {
    unfinished: Vec<u8>,
}

impl Lines {
    pub fn feed(&mut self, bytes: &[u8], mut take: impl FnMut(&str)) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            let text = piece.strip_suffix(b"\n").unwrap_or(piece);
            let room = MAX_LINE - self.unfinished.len();
            self.unfinished.extend_from_slice(&text[..text.len().min(room)]);
            if text.len() < piece.len() {
                self.give(&mut take);
            }
        }
    }

    /// Gives the last line, if it had no end.
    pub fn finish(&mut self, take: impl FnMut(&str)) {
        if !self.unfinished.is_empty() {
            self.give(take);
        }
    }

    fn give(&mut self, mut take: impl FnMut(&str)) {
        take(String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).trim_end_matches('\r'));
    }
}
