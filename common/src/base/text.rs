//! Showing text that came from somebody else.

/// Whether it could move a terminal's cursor, start a new line, reorder the line, or spell words that nobody sees.
fn is_unsafe(character: char) -> bool {
    let orders = matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    character.is_control()
        || orders
        || matches!(character, '\u{2028}' | '\u{2029}' | '\u{e0000}'..='\u{e007f}')
}

/// The same JSON, with escapes for the unsafe characters that JSON allows in a string.
pub fn safe_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for character in json.chars() {
        if character > '~' && is_unsafe(character) {
            shown.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Escapes every unsafe character.
pub fn one_line(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Like [`one_line`], but keeps line breaks.
pub fn plain_lines(text: &str) -> String {
    text.lines().map(one_line).collect::<Vec<_>>().join("\n")
}

pub fn shorten(text: &str, most_characters: usize) -> String {
    match text.char_indices().nth(most_characters) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Somebody's input as it appears in an error message.
pub fn quoted(text: &str) -> String {
    format!("`{}`", one_line(&shorten(text, 120)))
}

/// To the precision that a person wants: "0.4s", "3m 5s", "2h 10m", "3d".
pub fn span(from: jiff::Timestamp, to: jiff::Timestamp) -> String {
    let exact = to.duration_since(from).as_secs_f64().max(0.0);
    match exact as u64 {
        0..10 => format!("{exact:.1}s"),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds @ 3600..172_800 => format!("{}h {}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// "1 job", "2 jobs".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_line_breaks_become_visible() {
        assert_eq!(one_line("a\x1b[2J\nb\u{202e}é"), "a\\u{1b}[2J\\nb\\u{202e}é");
        assert_eq!(plain_lines("a\x07\nb"), "a\\u{7}\nb");
    }

    #[test]
    fn shortening_counts_characters() {
        assert_eq!(shorten("ééé", 2), "éé…");
        assert_eq!(shorten("ééé", 3), "ééé");
    }
}
