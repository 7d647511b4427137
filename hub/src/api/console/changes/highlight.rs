//! Colours source code by its comments, strings, numbers and keywords. It has no grammar to load, and a wrong guess
//! costs only a colour.

use std::ops::Range;

const KEYWORDS: &str = "abstract and as assert async await begin break case catch class const continue crate def default \
    defer del do done dyn elif else elsif end enum esac except export extends extern false False fi final finally fn for \
    from fun func function go goto if impl implements import in instanceof interface is lambda let local loop match mod \
    module move mut namespace new nil None not null or override package pass private protected pub public raise return \
    select self Self static struct super switch then this throw throws trait true True try type typedef typeof undefined \
    unless unsafe until use using val var void when where while with yield";

pub(super) struct Language {
    line_comment: &'static str,
    block_comment: Option<(&'static str, &'static str)>,
    quotes: &'static str,
    has_keywords: bool,
}

impl Language {
    pub(super) fn of(path: &str) -> Option<Self> {
        let starred = Some(("/*", "*/"));
        let (line_comment, block_comment, quotes, has_keywords) = match path.rsplit(['.', '/']).next()? {
            // A single quote there is more often a lifetime than a string.
            "rs" => ("//", starred, "\"", true),
            "c" | "h" | "cc" | "cpp" | "hpp" | "cs" | "dart" | "java" | "kt" | "m" | "php" | "proto"
            | "scala" | "swift" | "zig" => ("//", starred, "\"'", true),
            "go" | "js" | "jsx" | "mjs" | "cjs" | "ts" | "tsx" => ("//", starred, "\"'`", true),
            "py" | "rb" | "sh" | "bash" | "zsh" | "pl" | "ex" | "exs" | "r" | "nix" | "tf" => {
                ("#", None, "\"'", true)
            }
            "toml" | "yaml" | "yml" | "ini" | "cfg" | "conf" | "Dockerfile" | "Makefile" => {
                ("#", None, "\"'", false)
            }
            "sql" | "lua" | "hs" => ("--", None, "\"'", true),
            "css" | "scss" | "json" => ("", starred, "\"'", false),
            "html" | "xml" | "svg" | "vue" => ("", Some(("<!--", "-->")), "\"", false),
            _ => return None,
        };
        Some(Self { line_comment, block_comment, quotes, has_keywords })
    }

    /// The parts of a line that have a class. `in_comment` carries a block comment from line to line.
    pub(super) fn tokens(&self, line: &str, in_comment: &mut bool) -> Vec<(Range<usize>, &'static str)> {
        let (mut tokens, mut at) = (Vec::new(), 0);
        while let Some(first) = line[at..].chars().next() {
            let (length, class) = self.token(&line[at..], first, in_comment);
            tokens.extend(class.map(|class| (at..at + length, class)));
            at += length;
        }
        tokens
    }

    fn token(&self, rest: &str, first: char, in_comment: &mut bool) -> (usize, Option<&'static str>) {
        let is_in_word = |character: char| character.is_alphanumeric() || character == '_';
        if let Some((open, close)) =
            self.block_comment.filter(|(open, _)| *in_comment || rest.starts_with(open))
        {
            let skipped = if *in_comment { 0 } else { open.len() };
            let end = rest[skipped..].find(close).map(|end| skipped + end + close.len());
            *in_comment = end.is_none();
            (end.unwrap_or(rest.len()), Some("comment"))
        } else if !self.line_comment.is_empty() && rest.starts_with(self.line_comment) {
            (rest.len(), Some("comment"))
        } else if self.quotes.contains(first) {
            let mut is_escaped = false;
            let end = rest[1..].find(|character: char| {
                let closes = character == first && !is_escaped;
                is_escaped = character == '\\' && !is_escaped;
                closes
            });
            end.map_or((1, None), |end| (end + 2, Some("string")))
        } else if is_in_word(first) {
            let (word, after) =
                rest.split_at(rest.find(|character| !is_in_word(character)).unwrap_or(rest.len()));
            let class = match first {
                '0'..='9' => Some("number"),
                _ if !self.has_keywords => None,
                _ if is_keyword(word) => Some("keyword"),
                _ if after.starts_with('(') || after.starts_with("!(") => Some("call"),
                _ => first.is_uppercase().then_some("type"),
            };
            (word.len(), class)
        } else {
            (first.len_utf8(), None)
        }
    }
}

fn is_keyword(word: &str) -> bool {
    use std::collections::HashSet;
    use std::sync::LazyLock;
    static ALL: LazyLock<HashSet<&str>> = LazyLock::new(|| KEYWORDS.split_whitespace().collect());
    ALL.contains(word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_token_is_found() {
        let (language, mut in_comment) = (Language::of("src/main.rs").unwrap(), false);
        let mut classes = |line: &'static str| -> Vec<_> {
            language
                .tokens(line, &mut in_comment)
                .into_iter()
                .map(|(range, class)| (&line[range], class))
                .collect()
        };
        assert_eq!(
            classes(r#"let é = f("a\"//", 1); /* if"#),
            [
                ("let", "keyword"),
                ("f", "call"),
                (r#""a\"//""#, "string"),
                ("1", "number"),
                ("/* if", "comment")
            ]
        );
        assert_eq!(
            classes("else */ Vec // x"),
            [("else */", "comment"), ("Vec", "type"), ("// x", "comment")]
        );
    }
}
