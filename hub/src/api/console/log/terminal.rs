//! Shows output as a terminal would, one line at a time: colours, carriage returns and erasing.
//!
//! No sequence reaches an earlier line or outlasts its own, so a job cannot hide what it has printed before.

use anstyle_parse::{Params, Parser, Perform};
use jiff::Timestamp;
use maud::{Markup, PreEscaped, html};
use muster_common::base::text::one_line;

/// A longer line goes on in the next.
const WIDEST: usize = 4000;

/// Colours are those of the 16-colour palette, since the security policy allows classes and no styles.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::api) struct Pen {
    foreground: Option<u8>,
    background: Option<u8>,
    is_bold: bool,
    is_dim: bool,
    is_italic: bool,
    is_underlined: bool,
}

fn nearest_colour([red, green, blue]: [u16; 3]) -> u8 {
    let (most, least) = (red.max(green).max(blue), red.min(green).min(blue));
    if most - least < 40 {
        return [0, 8, 7, 15][usize::from(most.min(255) / 64)];
    }
    let bit = |part: u16| u8::from(part > least + (most - least) / 2);
    bit(red) | bit(green) << 1 | bit(blue) << 2 | if most > 200 { 8 } else { 0 }
}

/// What follows 38 or 48.
fn extended_colour(codes: &mut impl Iterator<Item = u16>) -> Option<u8> {
    Some(match (codes.next()?, codes.next()?) {
        (5, index @ 0..16) => index as u8,
        (5, index @ 16..232) => nearest_colour([36, 6, 1].map(|step| (index - 16) / step % 6 * 51)),
        (5, grey) => nearest_colour([(grey.min(255) - 232) * 10 + 8; 3]),
        (_, red) => nearest_colour([red, codes.next()?, codes.next()?]),
    })
}

impl Pen {
    fn change(&mut self, mut codes: impl Iterator<Item = u16>) {
        while let Some(code) = codes.next() {
            match code {
                0 => *self = Self::default(),
                1 => self.is_bold = true,
                2 => self.is_dim = true,
                3 | 23 => self.is_italic = code == 3,
                4 | 24 => self.is_underlined = code == 4,
                22 => (self.is_bold, self.is_dim) = (false, false),
                30..=37 => self.foreground = Some(code as u8 - 30),
                90..=97 => self.foreground = Some(code as u8 - 82),
                40..=47 => self.background = Some(code as u8 - 40),
                100..=107 => self.background = Some(code as u8 - 92),
                38 => self.foreground = extended_colour(&mut codes),
                48 => self.background = extended_colour(&mut codes),
                39 => self.foreground = None,
                49 => self.background = None,
                _ => {}
            }
        }
    }

    fn classes(self) -> String {
        let colours = [("fg", self.foreground), ("bg", self.background)];
        let colours = colours.into_iter().filter_map(|(side, colour)| Some(format!("{side}{}", colour?)));
        let styles = [
            ("bold", self.is_bold),
            ("dim", self.is_dim),
            ("italic", self.is_italic),
            ("under", self.is_underlined),
        ];
        let styles = styles.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name.to_owned());
        colours.chain(styles).collect::<Vec<_>>().join(" ")
    }
}

/// What stands beside each line of a log: when the hub got it, as a link to the line.
pub(super) struct Gutter {
    /// A line's position completes it.
    pub address: String,
    /// Each holds from its position on.
    pub times: Vec<(u64, Timestamp)>,
}

impl Gutter {
    pub(super) fn link(&self, at: u64) -> Markup {
        let time = self.times[..self.times.partition_point(|(start, _)| *start <= at)].last();
        // The time is no text of the line, so that copying lines leaves it out.
        html! { a.at href={ (self.address) (at) "#L" (at) } tabindex="-1" data-time=[time.map(|(_, time)| time.strftime("%T"))] {} }
    }
}

#[derive(Default)]
struct Screen {
    gutter: Option<Gutter>,
    /// Whether the line starts as an agent's event does. It stays set while a long line goes on in the next.
    is_json: bool,
    pen: Pen,
    cells: Vec<(char, Pen)>,
    column: usize,
    /// The position in the log of the line's first byte, and of the byte that is being read.
    line_start: Option<u64>,
    position: u64,
    html: String,
}

impl Screen {
    fn end_line(&mut self) {
        let runs = self.cells.chunk_by(|(_, one), (_, other)| one == other);
        let at = self.line_start.take().unwrap_or(self.position);
        self.is_json |= matches!(self.cells[..], [('{', _), ('"', _), ..]);
        let gutter = self.gutter.as_ref();
        let line = html! {
            div id=[gutter.map(|_| format!("L{at}"))] class=[self.is_json.then_some("json")] data-at=(at) {
                @if let Some(gutter) = gutter { (gutter.link(at)) }
                @for run in runs {
                    @let text = one_line(&run.iter().map(|(character, _)| character).collect::<String>());
                    @if run[0].1 == Pen::default() { (text) } @else { span class=(run[0].1.classes()) { (text) } }
                }
            }
        };
        self.html += &line.0;
        self.cells.clear();
        self.column = 0;
    }
}

impl Perform for Screen {
    fn print(&mut self, character: char) {
        if self.column >= WIDEST {
            self.end_line();
        }
        if self.cells.len() <= self.column {
            self.cells.resize(self.column + 1, (' ', Pen::default()));
        }
        self.cells[self.column] = (character, self.pen);
        self.column += 1;
    }

    fn execute(&mut self, byte: u8) {
        match byte {
            b'\r' => self.column = 0,
            b'\t' => self.column = (self.column / 8 + 1) * 8,
            8 => self.column = self.column.saturating_sub(1),
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], is_malformed: bool, action: u8) {
        let mut codes = params.iter().flatten().copied().peekable();
        let first = usize::from(codes.peek().copied().unwrap_or(0));
        // A few bytes must not be able to ask for a page full of spaces.
        let furthest = self.cells.len().max(200);
        match action {
            _ if is_malformed || !intermediates.is_empty() => {}
            b'm' => self.pen.change(codes),
            b'K' if first == 0 => self.cells.truncate(self.column),
            b'K' if first == 1 => self.cells.iter_mut().take(self.column + 1).for_each(|cell| cell.0 = ' '),
            b'K' => self.cells.clear(),
            b'G' => self.column = first.saturating_sub(1).min(furthest),
            b'C' => self.column = (self.column + first.max(1)).min(furthest),
            b'D' => self.column = self.column.saturating_sub(first.max(1)),
            _ => {}
        }
    }
}

#[derive(Default)]
pub(in crate::api) struct Terminal {
    /// Standard output and error share the screen, and either may stop in the middle of a sequence.
    parsers: [Parser; 2],
    screen: Screen,
}

impl Terminal {
    pub(super) fn with(pen: Pen, gutter: Gutter) -> Self {
        Self { screen: Screen { pen, gutter: Some(gutter), ..Screen::default() }, ..Self::default() }
    }

    pub(super) fn link(&self, at: u64) -> Markup {
        html! { @if let Some(gutter) = &self.screen.gutter { (gutter.link(at)) } }
    }

    pub(super) fn pen(&self) -> Pen {
        self.screen.pen
    }

    pub(in crate::api) fn feed(&mut self, position: u64, is_stderr: bool, bytes: &[u8]) {
        let (parser, screen) = (&mut self.parsers[usize::from(is_stderr)], &mut self.screen);
        for (position, byte) in (position..).zip(bytes) {
            screen.position = position;
            screen.line_start.get_or_insert(position);
            if *byte == b'\n' {
                *parser = Parser::default();
                screen.end_line();
                screen.is_json = false;
            } else {
                parser.advance(screen, *byte);
            }
        }
    }

    /// A line of Muster's own.
    pub(super) fn insert(&mut self, line: Markup) {
        self.end_unfinished_line();
        self.screen.html += &line.0;
    }

    pub(super) fn reset_pen(&mut self) {
        self.screen.pen = Pen::default();
    }

    fn end_unfinished_line(&mut self) {
        if !self.screen.cells.is_empty() {
            self.screen.end_line();
        }
        self.screen.is_json = false;
    }

    /// The lines so far, with the last even if it has no end.
    pub(in crate::api) fn take(&mut self) -> Markup {
        self.end_unfinished_line();
        PreEscaped(std::mem::take(&mut self.screen.html))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn shown(output: &[u8]) -> String {
        let mut terminal = Terminal::default();
        output.chunks(1).for_each(|byte| terminal.feed(0, false, byte));
        terminal.take().0.replace("<div data-at=\"0\">", "").replace("</div>", "\n")
    }

    #[test]
    fn output_looks_as_it_would_on_a_terminal() {
        for (output, expected) in [
            ("10%\r100%\r\ndone", "100%\ndone\n"),
            ("long line\r\x1b[Kshort\n\n", "short\n\n"),
            ("ab\x08c\td é", "ac      d é\n"),
            ("\x1b[1;31mred\x1b[m.", "<span class=\"fg1 bold\">red</span>.\n"),
            (
                "\x1b[38;5;46ma\x1b[38;2;0;0;160mb",
                "<span class=\"fg10\">a</span><span class=\"fg4\">b</span>\n",
            ),
        ] {
            assert_eq!(shown(output.as_bytes()), expected);
        }
    }

    #[test]
    fn no_output_is_markup_or_hides_another_line() {
        assert_eq!(shown(b"<b>\n\x1b[A\x1b[2J\x1b]0;title\nseen"), "&lt;b&gt;\n\nseen\n");
        assert_eq!(shown("\x1b]8;;javascript:x\x07a\u{202e}".as_bytes()), "a\\u{202e}\n");
    }

    #[test]
    fn a_line_has_its_time_and_link_and_all_of_a_long_event_is_marked() {
        let times = [(0, 1), (5, 61)].map(|(at, second)| (at, Timestamp::from_second(second).unwrap()));
        let mut terminal =
            Terminal::with(Pen::default(), Gutter { address: "?at=".into(), times: times.into() });
        terminal.feed(0, false, format!("text\n{{\"a\": \"{}\"}}\n{{ more\n", "x".repeat(WIDEST)).as_bytes());
        let shown = terminal.take().0;
        let lines: Vec<_> = shown.split_terminator("</div>").collect();
        assert_eq!(
            Vec::from_iter(lines.iter().map(|line| line.contains("\"json\""))),
            [false, true, true, false]
        );
        assert!(lines[0].contains("\"?at=0#L0\"") && lines[0].contains("\"00:00:01\""), "{}", lines[0]);
        assert!(lines[1].contains("id=\"L5\"") && lines[1].contains("\"00:01:01\""), "{}", lines[1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..Default::default() })]

        #[test]
        fn any_sequence_is_survived(codes in proptest::collection::vec(proptest::num::u16::ANY, 0..6), action in "[mKGCD]") {
            let codes: Vec<_> = codes.iter().map(u16::to_string).collect();
            for start in ["", "38;5;", "48;2;"] {
                let output = format!("ab\x1b[{start}{}{action}z", codes.join(";"));
                assert!(shown(output.as_bytes()).contains('z'));
            }
        }
    }
}
