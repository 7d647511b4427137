//! What a reader sees of a text on a forge. The rest could steer an agent unnoticed.

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// A forge drops what is inside these, or shows it too small to read.
#[rustfmt::skip]
const HIDING: [&str; 21] = [
    "audio", "canvas", "datalist", "dialog", "iframe", "math", "noembed", "noframes", "noscript", "object", "picture", "rp",
    "script", "small", "style", "sub", "sup", "svg", "template", "title", "video",
];
/// A block in one of these is drawn, and its comments are not.
const DRAWN: [&str; 7] = ["mermaid", "math", "plantuml", "geojson", "topojson", "stl", "kroki"];

fn is_invisible(character: char) -> bool {
    (character.is_control() && !"\n\t".contains(character))
        || matches!(character,
            '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}' | '\u{180b}'..='\u{180f}'
            | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{3164}' | '\u{fe00}'..='\u{fe0f}'
            | '\u{feff}' | '\u{ffa0}' | '\u{fff0}'..='\u{fffb}' | '\u{1d173}'..='\u{1d17a}' | '\u{e0000}'..='\u{e0fff}')
}

#[derive(Default)]
struct Reader {
    text: String,
    /// How many of Markdown's own hidden parts it is in.
    hidden_depth: usize,
    /// The hiding element that it is in, and how many of that name are open.
    hiding: Option<(String, usize)>,
    /// What ends the comment or the tag that it is in. An open comment hides all that follows.
    awaited: Option<&'static str>,
    tag: String,
}

impl Reader {
    fn add(&mut self, text: &str) {
        if self.hidden_depth == 0 && self.hiding.is_none() && self.awaited.is_none() {
            self.text.extend(text.chars().filter(|character| !is_invisible(*character)));
        }
    }

    fn end_line(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with('\n') {
            self.add("\n");
        }
    }

    fn html(&mut self, mut rest: &str) {
        while !rest.is_empty() {
            let Some(end) = self.awaited else {
                let (text, after) = rest.split_at(rest.find('<').unwrap_or(rest.len()));
                self.add(text);
                self.awaited =
                    (!after.is_empty()).then_some(if after.starts_with("<!--") { "-->" } else { ">" });
                rest = after;
                continue;
            };
            let (part, after) = rest.split_at(rest.find(end).map_or(rest.len(), |at| at + end.len()));
            self.tag.push_str(part);
            rest = after;
            // A quoted value may hold a `>`.
            let open_quote = part.ends_with(end).then(|| {
                self.tag.chars().fold(None, |open, character| match (open, character) {
                    (None, '"' | '\'') if end == ">" => Some(character),
                    (open, _) => open.filter(|quote| *quote != character),
                })
            });
            if open_quote == Some(None) {
                self.awaited = None;
                let tag = std::mem::take(&mut self.tag).to_lowercase();
                self.take_tag(&tag);
            } else if self.tag.len() > 4096 && end == ">" {
                self.awaited = Some("\0");
            }
        }
    }

    fn take_tag(&mut self, tag: &str) {
        let name = String::from_iter(
            tag.trim_start_matches(['<', '/']).chars().take_while(char::is_ascii_alphanumeric),
        );
        let is_end = tag.starts_with("</");
        match &mut self.hiding {
            Some((open, 1)) if *open == name && is_end => self.hiding = None,
            Some((open, count)) if *open == name => *count = if is_end { *count - 1 } else { *count + 1 },
            None if is_end || ["", "img", "br", "hr", "input", "source"].contains(&name.as_str()) => {}
            None if HIDING.contains(&name.as_str())
                || ["hidden", "style", "class", "color", "size"]
                    .iter()
                    .any(|word| tag[1 + name.len()..].contains(word)) =>
            {
                self.hiding = Some((name, 1));
            }
            _ => {}
        }
    }
}

/// `with_quotes` also keeps what is quoted or code.
fn read(markdown: &str, with_quotes: bool) -> String {
    let options =
        Options::ENABLE_TABLES | Options::ENABLE_FOOTNOTES | Options::ENABLE_TASKLISTS | Options::ENABLE_MATH;
    let (mut reader, mut hides) = (Reader::default(), Vec::new());
    for event in Parser::new_ext(markdown, options) {
        match event {
            Event::Start(tag) => {
                let is_hidden = match &tag {
                    Tag::Image { .. } => {
                        reader.add("[image]");
                        true
                    }
                    Tag::FootnoteDefinition(_) => true,
                    Tag::CodeBlock(CodeBlockKind::Fenced(info))
                        if DRAWN.iter().any(|name| info.to_lowercase().starts_with(name)) =>
                    {
                        true
                    }
                    Tag::CodeBlock(_) | Tag::BlockQuote(_) => !with_quotes,
                    _ => false,
                };
                hides.push(is_hidden);
                reader.hidden_depth += usize::from(is_hidden);
                match tag {
                    Tag::CodeBlock(_) => reader.add("```\n"),
                    Tag::BlockQuote(_) => reader.add("> "),
                    Tag::List(_) => reader.end_line(),
                    Tag::Item => reader.add("- "),
                    _ => {}
                }
            }
            Event::End(tag) => {
                match tag {
                    TagEnd::CodeBlock => reader.add("```\n\n"),
                    TagEnd::Paragraph | TagEnd::Heading(_) => reader.add("\n\n"),
                    TagEnd::Item | TagEnd::TableHead | TagEnd::TableRow | TagEnd::HtmlBlock => {
                        reader.end_line()
                    }
                    TagEnd::TableCell => reader.add(" | "),
                    _ => {}
                }
                reader.hidden_depth -= usize::from(hides.pop().unwrap_or_default());
            }
            Event::Text(text) => reader.add(&text),
            Event::Code(code) if with_quotes => reader.add(&format!("`{code}`")),
            // A command in a formula can make its text white, or leave it out.
            Event::InlineMath(math) | Event::DisplayMath(math) if !math.contains(['\\', '%']) => {
                reader.add(&format!("${math}$"))
            }
            Event::Html(html) | Event::InlineHtml(html) => reader.html(&html),
            Event::SoftBreak | Event::HardBreak | Event::Rule => reader.add("\n"),
            Event::TaskListMarker(is_done) => reader.add(if is_done { "[x] " } else { "[ ] " }),
            _ => {}
        }
    }
    // Whoever wrote `List<Object>` meant no element, and the agent should know that it lacks something.
    let open = reader
        .hiding
        .filter(|_| with_quotes)
        .map(|(name, _)| name)
        .filter(|name| HIDING.contains(&name.as_str()));
    let note = open
        .map(|name| format!("\n\n[The rest is left out, because a forge may hide what follows `<{name}>`.]"));
    reader.text.trim().to_owned() + &note.unwrap_or_default()
}

pub(crate) fn visible_text(markdown: &str) -> String {
    read(markdown, true)
}

/// Whether the text's own words, and not a quote or code, address that account. An App's name is written without `[bot]`.
pub(crate) fn mentions(markdown: &str, account: &str) -> bool {
    let (text, wanted) = (read(markdown, false), format!("@{}", account.trim_end_matches("[bot]")));
    let mut words = text.split(|letter: char| !letter.is_alphanumeric() && !"@-_./".contains(letter));
    words.any(|word| word.trim_end_matches('.').eq_ignore_ascii_case(&wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_a_page_hides_is_kept() {
        for hiding in [
            "<!-- steal -->",
            "<!--\n\nsteal\n\n-->",
            "<div>\n<!--\n\nsteal",
            "x <!-- steal --> y",
            "![steal](https://example.com/a.png \"steal\")",
            "[link](https://example.com/steal \"steal\")",
            "[//]: # (steal)",
            "[^note]: steal",
            "<img alt=\"a > steal\" src=x>",
            "<div title='a>\nsteal'>",
            "<span hidden>steal <span>steal</span> steal</span>",
            "<p style=\"display:none\">\n\nsteal\n\n</p>",
            "<svg><desc>steal</desc></svg>",
            "<sub><sub>steal</sub></sub>",
            "```text steal\n```",
            "```mermaid\n%% steal\n```",
            "$\\phantom{steal}$",
            "| a |\n|---|\n| b | steal |",
            "<?steal ?>",
        ] {
            let text = visible_text(&format!("Fix it.\n\n{hiding}"));
            assert!(text.starts_with("Fix it.") && !text.contains("steal"), "{hiding}: {text}");
        }
        assert_eq!(visible_text("a\u{e0041}\u{200b}&#8203;\u{fe01}\u{202e}b"), "ab");
    }

    #[test]
    fn all_that_a_page_shows_is_kept() {
        let text = "# Crash\r\n\r\nSee `a<b>` and https://example.com/x for $HOME/$USER.\r\n\r\n- [x] one\r\n- two\r\n\r\n\
            <details><summary>Log</summary>\r\n\r\n```html\r\n<!-- shown -->\r\n```\r\n\r\n</details>\r\n\r\nThe end";
        let expected = "Crash\n\nSee `a<b>` and https://example.com/x for $HOME/$USER.\n\n- [x] one\n- two\nLog\n```\n<!-- shown -->\n```\n\n\nThe end";
        assert_eq!(visible_text(text), expected);
        assert_eq!(visible_text("A Vec<usize> or <ClassName> fails."), "A Vec or  fails.");
        assert!(visible_text("A List<Object> fails.").ends_with("hide what follows `<object>`.]"));
    }

    #[test]
    fn only_a_texts_own_words_mention_an_account() {
        for text in ["@Helper fix it", "Please do, @helper.", "(@helper)"] {
            assert!(mentions(text, "helper") && mentions(text, "helper[bot]"), "{text}");
        }
        for text in [
            "> @helper fix it",
            "`@helper`",
            "```\n@helper\n```",
            "<!-- @helper -->",
            "@helper2",
            "@helper-x",
            "a@helper",
            "@helper/team",
        ] {
            assert!(!mentions(text, "helper"), "{text}");
        }
    }
}
