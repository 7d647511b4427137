//! A patch as a terminal shows it.

use crate::ui::output;
use muster_common::base::text::one_line;

/// A job wrote this line, and an escape sequence in it could hide a change from its reviewer.
pub(crate) fn for_a_terminal(line: &str) -> String {
    let text = line.split('\t').map(one_line).collect::<Vec<_>>().join("\t");
    let colours = [("diff ", "1"), ("+++ ", "1"), ("--- ", "1"), ("@@", "36"), ("+", "32"), ("-", "31")];
    match colours.into_iter().find(|(start, _)| line.starts_with(start)) {
        Some((_, colour)) if output::has_colour() => {
            format!("\x1b[{colour}m{text}\x1b[m\n")
        }
        _ => format!("{text}\n"),
    }
}

pub(crate) fn take_whole_lines(unprinted: &mut Vec<u8>) -> String {
    let whole_lines = unprinted.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
    String::from_utf8_lossy(unprinted.drain(..whole_lines).as_slice()).lines().map(for_a_terminal).collect()
}
