//! Finds the lines of a log that hold some text, a stretch of the log at a time.

use super::pieces;
use super::terminal::Terminal;
use crate::jobs::AttemptLog;
use crate::storage::db::StoreResult;
use maud::Markup;
use memchr::memmem::Finder;
use muster_common::job::log::LogStream;

const STRETCH: u64 = 16 << 20;
const STEP: u64 = 4 << 20;
const MAX_MATCHES: usize = 200;
/// How much of a long line is shown on each side of a match.
const CONTEXT: usize = 200;

#[derive(Default)]
pub(super) struct Found {
    /// Each with its position.
    pub lines: Vec<(u64, Markup)>,
    /// Where to go on, unless the log has ended.
    pub next: Option<u64>,
}

/// Letters of ASCII match in either case.
pub(super) async fn search(log: &AttemptLog, wanted: &str, from: u64) -> StoreResult<Found> {
    let (length, wanted) = (log.length().await?, wanted.to_ascii_lowercase());
    let (finder, mut found, mut at) = (Finder::new(&wanted), Found::default(), from);
    while at < length && at - from < STRETCH && found.lines.len() < MAX_MATCHES {
        let end = (at + STEP).min(length);
        // A line may run through several frames, so they are joined. `starts` leads back to positions.
        let (mut text, mut starts) = (Vec::<u8>::new(), Vec::<(usize, u64, bool)>::new());
        for piece in pieces::read(log, at..end).await? {
            if piece.is_output() || piece.stream == LogStream::Note {
                starts.push((text.len(), piece.place.start, piece.is_output()));
                text.extend(&piece.data);
                text.extend((!piece.is_output()).then_some(b'\n'));
            }
        }
        let position = |index: usize| {
            let (start, position, is_output) =
                starts[starts.partition_point(|(start, ..)| *start <= index) - 1];
            position + if is_output { (index - start) as u64 } else { 0 }
        };
        // The next step reads the unfinished line again, or of a very long one as much as a match could need.
        let last_line =
            memchr::memrchr(b'\n', &text).map_or(0, |at| at + 1).max(text.len().saturating_sub(4096));
        let whole_lines = if end == length { text.len() } else { last_line };
        let (lower, mut index) = (text.to_ascii_lowercase(), 0);
        while found.lines.len() < MAX_MATCHES
            && let Some(hit) =
                finder.find(&lower[index..]).map(|hit| index + hit).filter(|hit| *hit < whole_lines)
        {
            let start =
                memchr::memrchr(b'\n', &text[..hit]).map_or(0, |at| at + 1).max(hit.saturating_sub(CONTEXT));
            let line_end = memchr::memchr(b'\n', &text[hit..]).map_or(text.len(), |at| hit + at + 1);
            index = line_end.min(hit + wanted.len() + CONTEXT);
            // What a carriage return has overwritten is a match too, and must be seen.
            let shown: Vec<_> =
                text[start..index].iter().map(|byte| if *byte == b'\r' { b' ' } else { *byte }).collect();
            let mut terminal = Terminal::default();
            terminal.feed(position(start), false, &shown);
            found.lines.push((position(start), terminal.take()));
        }
        let resume = if found.lines.len() == MAX_MATCHES { index } else { index.max(whole_lines) };
        at = if resume < text.len() { position(resume).max(at + 1) } else { end };
    }
    Ok(Found { next: (at < length).then_some(at), ..found })
}
