//! As many lines of a log as suit one page, from anywhere in it.

use super::pieces::{self, Piece};
use super::runs::{self, Runs};
use super::terminal::{Gutter, Pen, Terminal};
use crate::api::console::view::sentence;
use crate::jobs::AttemptLog;
use crate::storage::db::StoreResult;
use maud::{Markup, html};
use muster_common::agent::events::Format;
use muster_common::base::ids::JobId;
use muster_common::base::text::{one_line, shorten};
use muster_common::job::Job;
use muster_common::job::log::LogStream;
use muster_common::job::progress::Heading;
use std::ops::Range;

pub(in crate::api) const SPAN: u64 = 128 * 1024;
const MAX_LINES: usize = 1500;
/// How many lines stand above one that is linked to.
const CONTEXT: usize = 20;

/// A position in the log completes it.
pub(in crate::api) fn line_address(job: &JobId, attempt: u32) -> String {
    format!("/jobs/{job}/log?attempt={attempt}&at=")
}

#[derive(Clone, Copy)]
pub(in crate::api) enum Anchor {
    From(u64),
    /// Past the log's end means at it.
    To(u64),
}

impl Anchor {
    /// A few lines before this position.
    pub(super) async fn above(log: &AttemptLog, at: u64) -> StoreResult<Self> {
        let at = at.min(log.length().await?);
        let before = at.saturating_sub(SPAN / 4)..at;
        let ends: Vec<_> =
            pieces::read(log, before.clone()).await?.iter().flat_map(Piece::line_ends).collect();
        Ok(Self::From(match ends.len().checked_sub(CONTEXT + 1) {
            None if before.start == 0 => 0,
            index => ends.get(index.unwrap_or(0)).copied().unwrap_or(at).min(at),
        }))
    }
}

pub(in crate::api) struct Window {
    /// Of `lines`. The next window starts at its end.
    pub place: Range<u64>,
    pub lines: Markup,
    /// What follows the log's last line break, and may yet change.
    pub unfinished: Markup,
    /// Of the whole log.
    pub length: u64,
    pub is_last: bool,
    /// As it is after `lines`.
    pub pen: Pen,
}

impl Window {
    /// Whoever has named the place to start wants to see it, so steps are folded only in other windows.
    pub(in crate::api) async fn read(
        job: &Job,
        log: &AttemptLog,
        anchor: Anchor,
        pen: Pen,
    ) -> StoreResult<Self> {
        let length = log.length().await?;
        let range = match anchor {
            Anchor::From(start) => start.min(length)..start.saturating_add(SPAN).min(length),
            Anchor::To(end) => end.min(length).saturating_sub(SPAN)..end.min(length),
        };
        let pieces = pieces::read(log, range.clone()).await?;
        let ends: Vec<_> = pieces.iter().flat_map(Piece::line_ends).collect();
        let (place, is_last) = whole_lines(anchor, range.clone(), &ends, length);
        let gutter =
            Gutter { address: line_address(&job.id, log.attempt.number), times: log.times(range).await? };
        let mut terminal = Terminal::with(pen, gutter);
        let (lead, steps) = draw(&mut terminal, &pieces, &place);
        // The runs can be counted from the log's start, or from its end once that is final.
        let from_end =
            job.progress.runs.len().checked_sub(steps.len()).filter(|_| is_last && job.state.has_ended());
        let mut runs = Runs::new(job, log.attempt.number, if place.start == 0 { Some(0) } else { from_end });
        let lines = html! {
            (lead)
            @for (index, Section { at, heading, lines }) in steps.iter().enumerate() {
                @let run = runs.of(heading);
                @let is_done = run.is_some_and(|run| run.exit_code == Some(0)) && index + 1 < steps.len();
                details.section.events[heading.events.is_some_and(|format| format != Format::Text)] id={ "L" (at) }
                    open[!is_done || matches!(anchor, Anchor::From(_))] {
                    summary.step data-at=(at) { (terminal.link(*at)) (runs::label(job, heading, run)) }
                    (lines)
                }
            }
        };
        let pen = terminal.pen();
        let rest = place.end..if is_last { length } else { place.end };
        let status = pieces.last().filter(|last| is_last && last.stream == LogStream::Progress);
        let unfinished = html! {
            (draw(&mut terminal, &pieces, &rest).0)
            @if let Some(status) = status { div.note { span.words { (one_line(&String::from_utf8_lossy(&status.data))) } } }
        };
        Ok(Self { place, lines, unfinished, length, is_last, pen })
    }
}

/// Narrows what was read to whole lines, and says whether those are the log's last.
fn whole_lines(anchor: Anchor, read: Range<u64>, ends: &[u64], length: u64) -> (Range<u64>, bool) {
    let start = match anchor {
        Anchor::To(_) if ends.len() > MAX_LINES => ends[ends.len() - MAX_LINES - 1],
        Anchor::To(_) if read.start > 0 => {
            ends.first().copied().filter(|end| *end < read.end).unwrap_or(read.start)
        }
        _ => read.start,
    };
    match anchor {
        Anchor::From(_) if ends.len() > MAX_LINES => (start..ends[MAX_LINES - 1], false),
        _ if read.end == length => (start..ends.last().copied().unwrap_or(start), true),
        Anchor::From(_) => (start..ends.last().copied().unwrap_or(read.end), false),
        Anchor::To(_) => (start..read.end, false),
    }
}

/// A step's part of a window.
struct Section {
    at: u64,
    heading: Heading,
    lines: Markup,
}

/// Returns the lines before the first heading, and each step.
fn draw(terminal: &mut Terminal, pieces: &[Piece], range: &Range<u64>) -> (Markup, Vec<Section>) {
    let (mut headings, mut parts) = (Vec::new(), Vec::new());
    for (piece, (at, data)) in pieces.iter().filter_map(|piece| Some((piece, piece.within(range)?))) {
        let text = || shorten(&String::from_utf8_lossy(data), 4000);
        let mut note = |words: Markup| {
            terminal.insert(html! { div.note id={ "L" (at) } data-at=(at) { (terminal.link(at)) span.words { (words) } } });
        };
        match piece.stream {
            LogStream::Note => note(sentence(&text())),
            LogStream::Step => match serde_json::from_slice::<Heading>(data) {
                Ok(heading) => {
                    headings.push((at, heading));
                    parts.push(terminal.take());
                    terminal.reset_pen();
                }
                Err(_) => note(html! { "a step begins that this version cannot read: " (one_line(&text())) }),
            },
            LogStream::Stdout | LogStream::Stderr => {
                terminal.feed(at, piece.stream == LogStream::Stderr, data)
            }
            LogStream::Progress | LogStream::Unspecified => {}
        }
    }
    parts.push(terminal.take());
    let lead = parts.remove(0);
    (
        lead,
        headings
            .into_iter()
            .zip(parts)
            .map(|((at, heading), lines)| Section { at, heading, lines })
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The windows that paging through such a log gives.
    fn pages(ends: &[u64], length: u64, is_forward: bool) -> Vec<Range<u64>> {
        let (mut pages, mut at) = (Vec::new(), if is_forward { 0 } else { length });
        loop {
            let (anchor, read) = match is_forward {
                true => (Anchor::From(at), at..(at + SPAN).min(length)),
                false => (Anchor::To(at), at.saturating_sub(SPAN)..at),
            };
            let seen: Vec<_> =
                ends.iter().copied().filter(|end| read.start < *end && *end <= read.end).collect();
            let (place, is_last) = whole_lines(anchor, read, &seen, length);
            pages.push(place.start..if is_last { length } else { place.end });
            at = if is_forward { place.end } else { place.start };
            if (is_forward && is_last) || at == 0 {
                pages.sort_by_key(|page| page.start);
                return pages;
            }
        }
    }

    #[test]
    fn paging_either_way_shows_every_byte_once() {
        let length = 5 * SPAN + 7;
        for line in [3, 100, SPAN - 1, SPAN, 3 * SPAN, 9 * SPAN] {
            let ends: Vec<_> = (1..=length / line).map(|number| number * line).collect();
            for pages in [pages(&ends, length, true), pages(&ends, length, false)] {
                assert_eq!((pages[0].start, pages[pages.len() - 1].end), (0, length));
                assert!(pages.windows(2).all(|pair| pair[0].end == pair[1].start), "{line}: {pages:?}");
            }
        }
    }
}
