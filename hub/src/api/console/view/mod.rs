//! The pieces that pages are made of. maud escapes every text that is put in one.

pub(super) mod badges;
pub(super) mod fields;
pub(super) mod icons;
pub(super) mod layout;
pub(super) mod markdown;
pub(super) mod repository;
pub(super) mod rows;

use icons::Icon;
use jiff::Timestamp;
use maud::{Markup, html};
use muster_common::base::text::one_line;

/// Somebody's text, with whatever is invisible or reorders a line spelt out. Tabs and line breaks stay.
pub(super) fn visible(text: &str) -> String {
    let pieces = text.split_inclusive(['\n', '\t']).map(|piece| match piece.char_indices().next_back() {
        Some((at, end @ ('\n' | '\t'))) => format!("{}{end}", one_line(&piece[..at])),
        _ => one_line(piece),
    });
    pieces.collect()
}

/// Words that were written for a terminal, in which backticks mark what is typed.
pub(super) fn sentence(text: &str) -> Markup {
    let text = visible(text);
    let is_balanced = text.matches('`').count().is_multiple_of(2);
    html! {
        span.sentence {
            @if is_balanced {
                @for (index, part) in text.split('`').enumerate() {
                    @if index % 2 == 1 { code { (part) } } @else { (part) }
                }
            } @else { (text) }
        }
    }
}

/// "3m ago" or "in 2h". The script keeps it up to date.
pub(super) fn when(at: Timestamp) -> Markup {
    let seconds = crate::clock::now().duration_since(at).as_secs();
    let length = match seconds.abs() {
        span @ 0..60 => format!("{span}s"),
        span @ 60..3600 => format!("{}m", span / 60),
        span @ 3600..172_800 => format!("{}h", span / 3600),
        span => format!("{}d", span / 86_400),
    };
    let exact = format!("{at:.0}");
    html! { time datetime=(exact) title=(exact) { @if seconds < 0 { "in " (length) } @else { (length) " ago" } } }
}

pub(super) fn when_ms(milliseconds: Option<i64>) -> Markup {
    milliseconds.and_then(|at| Timestamp::from_millisecond(at).ok()).map_or_else(dash, when)
}

pub(super) fn dash() -> Markup {
    html! { span.faint { "–" } }
}

/// "12,345".
pub(super) fn number(value: impl ToString) -> String {
    let digits = value.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Something to paste in a terminal.
pub(super) fn command(line: &str) -> Markup {
    html! {
        div.command {
            code { (line) }
            button.plain type="button" data-copy aria-label="Copy" title="Copy" { (Icon::Copy) }
        }
    }
}

/// Stands where there is nothing to show yet, and gives the next command.
pub(super) fn empty(icon: Icon, title: &str, explanation: &str, next: Option<&str>) -> Markup {
    html! {
        div.empty {
            (icon)
            h3 { (title) }
            @if !explanation.is_empty() { p { (sentence(explanation)) } }
            @if let Some(next) = next { (command(next)) }
        }
    }
}

/// `tone` is `good`, `warn`, `bad` or `info`.
pub(super) fn notice(tone: &str, icon: Icon, content: Markup) -> Markup {
    html! { div class={ "notice " (tone) } { (icon) div { (content) } } }
}

pub(super) fn card(title: &str, content: Markup) -> Markup {
    html! { section.card { header { h2 { (title) } } (content) } }
}

/// Names beside their values. One with no value is left out.
pub(super) fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, Option<Markup>)>) -> Markup {
    html! {
        dl.facts {
            @for (name, value) in facts {
                @if let Some(value) = value { div { dt { (name) } dd { (value) } } }
            }
        }
    }
}

pub(super) fn text(value: impl ToString) -> Markup {
    html! { (one_line(&value.to_string())) }
}

pub(super) fn code(value: impl ToString) -> Markup {
    html! { code { (one_line(&value.to_string())) } }
}

/// `None` if there are none.
pub(super) fn chips(items: impl IntoIterator<Item = impl ToString>) -> Option<Markup> {
    let items: Vec<_> = items.into_iter().map(|item| one_line(&item.to_string())).collect();
    (!items.is_empty()).then(|| html! { span.chips { @for item in items { span.chip { (item) } } } })
}

/// Links to the pages on either side of one.
pub(super) fn pager([back, on]: [(&str, Option<String>); 2], between: &str) -> Markup {
    let side = |(label, link): &(&str, Option<String>), relation: &str| {
        html! {
            @if let Some(link) = link { a.button href=(link) rel=(relation) { (label) } }
            @else { span.button aria-disabled="true" { (label) } }
        }
    };
    html! {
        @if back.1.is_some() || on.1.is_some() {
            nav.pager aria-label="Pages" { (side(&back, "prev")) span.muted { (between) } (side(&on, "next")) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn somebodys_text_stays_text() {
        assert_eq!(visible("a\tb\n\u{202e}c\x1b"), "a\tb\n\\u{202e}c\\u{1b}");
        assert_eq!(
            sentence("`<b>` is <i>").into_string(),
            "<span class=\"sentence\"><code>&lt;b&gt;</code> is &lt;i&gt;</span>"
        );
    }

    #[test]
    fn long_numbers_have_commas() {
        assert_eq!([0, 999, 1000, 1_234_567].map(number), ["0", "999", "1,000", "1,234,567"]);
    }
}
