//! The failing part of a CI log.

use super::Destination;
use super::forge::FailedStatus;
use muster_common::Error;
use muster_common::base::text::{one_line, plain_lines, shorten};

const MAX_BYTES: usize = 8000;
const MAX_LINE: usize = 400;
/// How many lines are kept before and after one that tells of a failure, and at the end.
const BEFORE: usize = 4;
const AFTER: usize = 10;
const LAST: usize = 25;
const SIGNS: [&str; 7] = ["error", "fail", "panic", "fatal", "traceback", "exception", "assert"];

/// Without colours, the runner's times, and what a carriage return has overwritten.
fn bare(line: &str) -> String {
    #[derive(Default)]
    struct Printed(String);
    impl anstyle_parse::Perform for Printed {
        fn print(&mut self, character: char) {
            self.0.push(character);
        }

        fn execute(&mut self, byte: u8) {
            self.0.extend((byte == b'\t').then_some(' '));
        }
    }
    let line = line.trim_start_matches('\u{feff}');
    let line = line
        .split_once(' ')
        .filter(|(time, _)| time.parse::<jiff::Timestamp>().is_ok())
        .map_or(line, |(_, rest)| rest);
    let (mut parser, mut printed) =
        (anstyle_parse::Parser::<anstyle_parse::DefaultCharAccumulator>::new(), Printed::default());
    line.rsplit('\r').next().unwrap_or_default().bytes().for_each(|byte| parser.advance(&mut printed, byte));
    shorten(&printed.0, MAX_LINE)
}

fn failing_part(log: &str) -> String {
    let mut lines = Vec::from_iter(log.lines().map(bare));
    // What follows the step that failed only cleans up.
    if let Some(end) = lines.iter().rposition(|line| line.starts_with("##[error]")) {
        lines.truncate(end + 1);
    }
    let is_sign = |line: &String| {
        let line = line.to_lowercase();
        !line.ends_with(" ok") && SIGNS.iter().any(|sign| line.contains(sign))
    };
    let around = |index: usize| index.saturating_sub(BEFORE)..lines.len().min(index + AFTER + 1);
    let signs =
        lines.iter().enumerate().rev().filter(|(_, line)| is_sign(line)).flat_map(|(index, _)| around(index));
    let (mut kept, mut room) = (std::collections::BTreeSet::new(), MAX_BYTES);
    for index in (0..lines.len()).rev().take(LAST).chain(signs) {
        if lines[index].len() < room && kept.insert(index) {
            room -= lines[index].len() + 1;
        }
    }
    let gap = |index: usize| if index > 0 && !kept.contains(&(index - 1)) { "[…]\n" } else { "" };
    kept.iter().map(|index| format!("{}{}\n", gap(*index), lines[*index])).collect()
}

/// As a quotation in a prompt.
pub(crate) fn indented(text: &str) -> String {
    plain_lines(&text.trim().replace('\t', "    ")).lines().map(|line| format!("    {line}\n")).collect()
}

impl Destination {
    /// All that an agent is told of a failed status.
    pub(crate) async fn describe_failure(&self, failed: &FailedStatus) -> Result<String, Error> {
        let details = [&failed.description, &failed.url].into_iter().flatten();
        let details = String::from_iter(details.map(|detail| indented(&shorten(detail, 2000))));
        let log = match self.connection.forge.log(&self.route, failed).await {
            Err(fault) if fault.is_transient() => return Err(fault),
            Err(fault) => format!("  Its log cannot be read: {fault}\n"),
            Ok(log) => log
                .map(|log| format!("  From its log:\n{}", indented(&failing_part(&log))))
                .unwrap_or_default(),
        };
        Ok(format!("The status {} failed:\n{details}{log}", one_line(&shorten(&failed.name, 200))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_failure_and_the_end_of_its_step_are_kept_from_a_long_log() {
        let noise = |what: &str| {
            String::from_iter(
                (0..5000).map(|number| format!("2030-01-01T00:00:00.1234567Z {what} {number} ... ok\r\n")),
            )
        };
        let log = format!(
            "{}10%\r\x1b[31mFAILED\x1b[0m\tsum\nleft: 1\n{}##[error]Process completed with exit code 1.\n{}",
            noise("test error_is_told"),
            noise("test later"),
            noise("cleanup")
        );
        let part = failing_part(&log);
        assert!(part.contains("4999 ... ok\nFAILED sum\nleft: 1\ntest later 0 ... ok\n"), "{part}");
        assert!(part.ends_with("exit code 1.\n") && !part.contains("2030") && part.len() < 2000, "{part}");
        assert!(failing_part(&"error: again\n".repeat(100_000)).len() < MAX_BYTES + 100);
    }
}
