//! Somebody's Markdown as HTML. Their own HTML stays text, no image is loaded, and a link shows where it leads.

use super::visible;
use maud::{Markup, PreEscaped, html};
use pulldown_cmark::{Alignment, CodeBlockKind, Event, HeadingLevel, Options, Parser, Tag, TagEnd};

const MAX_ADDRESS: usize = 2000;

/// A short text can ask for a huge table, or repeat a long address. Such a one is shown as it was written.
fn is_in_proportion(events: &[Event], text: &str) -> bool {
    let size = |event: &Event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => 1 + dest_url.len(),
        _ => 1,
    };
    events.iter().map(size).sum::<usize>() <= 2 * text.len() + 100
}

/// Only a web address can be followed.
fn address(url: &str) -> Markup {
    let is_followed = (url.starts_with("https://") || url.starts_with("http://")) && url.len() <= MAX_ADDRESS;
    html! { @if is_followed { a href=(url) rel="noreferrer nofollow" { (visible(url)) } } @else { (visible(url)) } }
}

pub(in crate::api) fn markdown(text: &str) -> Markup {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    let events: Vec<_> = Parser::new_ext(text, options).take(2 * text.len() + 101).collect();
    if !is_in_proportion(&events, text) {
        return html! { div.markdown { pre { (visible(text)) } } };
    }
    let (mut shown, mut addresses) = (Vec::new(), Vec::new());
    for event in events {
        let event = match event {
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                Event::Text(visible(&text).into())
            }
            Event::Code(text) => Event::Code(visible(&text).into()),
            // People and agents both write as in a chat, where a line break is meant.
            Event::SoftBreak => Event::HardBreak,
            Event::TaskListMarker(is_done) => Event::Text(if is_done { "☑ " } else { "☐ " }.into()),
            // A block's language would become a class.
            Event::Start(Tag::HtmlBlock | Tag::CodeBlock(_)) => {
                Event::Start(Tag::CodeBlock(CodeBlockKind::Indented))
            }
            Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::CodeBlock),
            // An alignment would become a style, which the security policy forbids.
            Event::Start(Tag::Table(columns)) => {
                Event::Start(Tag::Table(vec![Alignment::None; columns.len()]))
            }
            // No heading of theirs outranks the page's own.
            Event::Start(Tag::Heading { .. }) => Event::Html("<h4>".into()),
            Event::End(TagEnd::Heading(_)) => Event::End(TagEnd::Heading(HeadingLevel::H4)),
            Event::Start(Tag::Link { dest_url, .. }) => {
                addresses.push(dest_url);
                continue;
            }
            Event::Start(Tag::Image { dest_url, .. }) => {
                addresses.push(dest_url);
                Event::Text("Image: ".into())
            }
            Event::End(TagEnd::Link | TagEnd::Image) => {
                let Some(url) = addresses.pop().filter(|url| !url.is_empty()) else { continue };
                let is_bare =
                    shown.pop_if(|last| matches!(last, Event::Text(text) if *text == url)).is_some();
                Event::InlineHtml(
                    html! { @if is_bare { (address(&url)) } @else { " (" (address(&url)) ")" } }.0.into(),
                )
            }
            other => other,
        };
        shown.push(event);
    }
    let mut rendered = String::new();
    pulldown_cmark::html::push_html(&mut rendered, shown.into_iter());
    html! { div.markdown { (PreEscaped(rendered)) } }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(text: &str) -> String {
        let whole = markdown(text).0.replace('\n', "").replace(" rel=\"noreferrer nofollow\"", "");
        let inner = &whole["<div class=\"markdown\">".len()..whole.len() - "</div>".len()];
        inner.trim_start_matches("<p>").trim_end_matches("</p>").to_owned()
    }

    #[test]
    fn markdown_is_rendered_and_nothing_in_it_loads_hides_or_misleads() {
        for (text, expected) in [
            ("**a** `<b>`\nc", "<strong>a</strong> <code>&lt;b&gt;</code><br />c"),
            ("# Done\n- [x] one", "<h4>Done</h4><ul><li>☑ one</li></ul>"),
            ("```x\" onclick=\"y\n<i>\n```", "<pre><code>&lt;i&gt;</code></pre>"),
            ("|a|\n|-:|", "<table><thead><tr><th>a</th></tr></thead><tbody></tbody></table>"),
            ("<script>x</script>", "<pre><code>&lt;script&gt;x&lt;/script&gt;</code></pre>"),
            ("a <img src=x> <!-- b -->", "a &lt;img src=x&gt; &lt;!-- b --&gt;"),
            ("a &#x202e;b", "a \\u{202e}b"),
            ("[safe](https://e.test/x)", "safe (<a href=\"https://e.test/x\">https://e.test/x</a>)"),
            ("<https://e.test>", "<a href=\"https://e.test\">https://e.test</a>"),
            ("[a](javascript:x) [b](/sign-out) [c](//e.test)", "a (javascript:x) b (/sign-out) c (//e.test)"),
            (
                "![cat](https://e.test/c.png)",
                "Image: cat (<a href=\"https://e.test/c.png\">https://e.test/c.png</a>)",
            ),
            (
                "[a](<https://e.test/\"x>)",
                "a (<a href=\"https://e.test/&quot;x\">https://e.test/&quot;x</a>)",
            ),
        ] {
            assert_eq!(shown(text), expected);
        }
    }

    #[test]
    fn a_short_text_cannot_make_a_huge_page() {
        let table = format!("{}\n{}\n{}", "|a".repeat(500), "|-".repeat(500), "|b\n".repeat(500));
        let links = format!("[a]: https://e.test/{}\n\n{}", "x".repeat(1900), "[a] ".repeat(500));
        for text in [table, links] {
            assert!(markdown(&text).0.len() < 2 * text.len());
        }
    }
}
