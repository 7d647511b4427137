//! One file's hunks as numbered, coloured lines.

use super::highlight::Language;
use crate::api::console::view::visible;
use maud::{Markup, html};
use std::ops::Range;

/// A longer line, as in a minified file, is not coloured.
const MAX_COLOURED: usize = 500;

/// Where two lines differ, if they are alike enough for that to help.
fn difference(line: &str, other: &str) -> Option<Range<usize>> {
    let alike = |(one, other): &(char, char)| one == other;
    let start: usize = line.chars().zip(other.chars()).take_while(alike).map(|(one, _)| one.len_utf8()).sum();
    let ends = line[start..].chars().rev().zip(other[start..].chars().rev());
    let end: usize = ends.take_while(alike).map(|(one, _)| one.len_utf8()).sum();
    let shared = line[..start].trim_start().len() + end;
    (shared * 3 >= line.trim_start().len().max(other.trim_start().len())).then(|| start..line.len() - end)
}

/// For each line, the one that replaces it or that it replaces, where as many are added as were removed.
fn partners(lines: &[&str]) -> Vec<Option<usize>> {
    let (mut partners, mut at) = (vec![None; lines.len()], 0);
    let run =
        |from: usize, sign: char| lines[from..].iter().take_while(|line| line.starts_with(sign)).count();
    while at < lines.len() {
        let removed = run(at, '-');
        let added = run(at + removed, '+');
        for old in (at..at + removed).filter(|_| removed == added) {
            (partners[old], partners[old + removed]) = (Some(old + removed), Some(old));
        }
        at += (removed + added).max(1);
    }
    partners
}

fn coloured(text: &str, tokens: &[(Range<usize>, &str)], changed: Option<Range<usize>>) -> Markup {
    let ranges = tokens.iter().map(|(range, _)| range).chain(&changed);
    let mut cuts: Vec<_> = ranges.flat_map(|range| [range.start, range.end]).chain([0, text.len()]).collect();
    cuts.sort_unstable();
    cuts.dedup();
    html! {
        @for cut in cuts.windows(2) {
            @let class = tokens.iter().find(|(range, _)| range.contains(&cut[0])).map(|(_, class)| *class);
            @let part = visible(&text[cut[0]..cut[1]]);
            @if changed.as_ref().is_some_and(|changed| changed.contains(&cut[0])) { mark class=[class] { (part) } }
            @else if let Some(class) = class { span class=(class) { (part) } }
            @else { (part) }
        }
    }
}

/// The first numbers in `@@ -1,2 +3,4 @@`.
fn first_numbers(header: &str) -> [u64; 2] {
    let mut ranges = header.split(' ').skip(1);
    [(); 2].map(|()| {
        ranges.next().and_then(|range| range.get(1..)?.split(',').next()?.parse().ok()).unwrap_or(0)
    })
}

/// `lines` start at the file's first hunk, so that those in `shown` can be numbered.
pub(super) fn table(path: &str, lines: &[&str], shown: Range<usize>) -> Markup {
    let (language, partners) = (Language::of(path), partners(lines));
    let ([mut old, mut new], mut in_comment, mut rows) = ([0; 2], [false; 2], Vec::new());
    for (index, line) in lines.iter().enumerate().take(shown.end) {
        let (sign, text) = line.split_at_checked(1).unwrap_or_default();
        let numbers = [("- ", &mut old), ("+ ", &mut new)].map(|(signs, number)| {
            (!sign.is_empty() && signs.contains(sign)).then(|| std::mem::replace(number, *number + 1))
        });
        if sign == "@" {
            ([old, new], in_comment) = (first_numbers(line), [false; 2]);
        }
        if index < shown.start {
            continue;
        }
        rows.push(match sign {
            "@" => html! { div.hunk { (visible(line)) } },
            "\\" => html! { div.hunk { "No line break at the end of the file" } },
            _ => {
                let (text, has_return) = text.strip_suffix('\r').map_or((text, false), |text| (text, true));
                let side = usize::from(sign != "-");
                let language = language.as_ref().filter(|_| text.len() <= MAX_COLOURED);
                let tokens =
                    language.map(|language| language.tokens(text, &mut in_comment[side])).unwrap_or_default();
                if sign == " " {
                    in_comment[0] = in_comment[1];
                }
                let changed = partners[index]
                    .and_then(|other| difference(text, lines[other][1..].trim_end_matches('\r')));
                html! {
                    div.added[sign == "+"].removed[sign == "-"] {
                        @for number in numbers { i { @if let Some(number) = number { (number) } } }
                        code.crlf[has_return] { (coloured(text, &tokens, changed)) }
                    }
                }
            }
        });
    }
    html! { div.diff { @for row in rows { (row) } } }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn lines_are_numbered_on_both_sides_and_their_changes_marked() {
        let lines = ["@@ -7,2 +9,2 @@", " same", "-héllo <old> world", "+héllo <new> world"];
        let shown = table("notes", &lines, 2..4).0;
        assert!(!shown.contains("same"));
        assert!(shown.contains("<i>8</i><i></i>") && shown.contains("<i></i><i>10</i>"), "{shown}");
        assert!(shown.contains("héllo &lt;<mark>new</mark>&gt; world"), "{shown}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..Default::default() })]

        #[test]
        fn any_text_is_survived(old in "[aé\"/*\\\\ \r𝒳]{0,12}", new in "[aè\"/*\\\\ \r𝒳]{0,12}") {
            let shown = table("a.rs", &["@@ é", &format!("-{old}"), &format!("+{new}"), "é"], 0..4).0;
            assert_eq!(shown.matches('𝒳').count(), format!("{old}{new}").matches('𝒳').count());
        }
    }
}
