//! Which paths `.dockerignore` leaves out, and which ones `COPY` and `ADD` can read.

use gix_ignore::glob::wildmatch::Mode;

/// Patterns start at the top, unlike git's. The last one that matches a path, or a folder above it, decides.
pub(super) struct Ignored(Vec<Rule>);

struct Rule {
    pattern: String,
    is_exception: bool,
}

impl Ignored {
    pub(super) fn parse(text: &str) -> Self {
        let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
        let rules = lines.map(str::trim).map(|line| {
            let pattern = clean(line.strip_prefix('!').unwrap_or(line).trim());
            // To Docker `**.log` is at any depth, and to git's matcher it is `*.log`.
            let parts = pattern.split('/').map(|part| match part.strip_prefix("**") {
                Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
                _ => part.to_owned(),
            });
            Rule { pattern: parts.collect::<Vec<_>>().join("/"), is_exception: line.starts_with('!') }
        });
        Self(rules.filter(|rule| !rule.pattern.is_empty()).collect())
    }

    pub(super) fn has(&self, path: &[u8]) -> bool {
        self.0.iter().rfind(|rule| covers(&rule.pattern, path)).is_some_and(|rule| !rule.is_exception)
    }
}

/// `None` stands for everything.
pub(super) struct Wanted(Option<Vec<String>>);

impl Wanted {
    pub(super) const EVERYTHING: Self = Self(None);

    /// Errs towards everything where only the engine knows what a source comes to.
    pub(super) fn by(sources: &[String]) -> Self {
        let plain = |source: &String| {
            Some(clean(source))
                .filter(|clean| !clean.is_empty() && !source.contains(['$', '"', '\'', '\\', '`']))
        };
        Self(sources.iter().map(plain).collect())
    }

    pub(super) fn has(&self, path: &[u8]) -> bool {
        self.0.as_ref().is_none_or(|patterns| patterns.iter().any(|pattern| covers(pattern, path)))
    }

    /// Whether a source is this path, or leads through it.
    pub(super) fn passes(&self, path: &[u8]) -> bool {
        let mut patterns = self.0.iter().flatten();
        patterns.any(|pattern| with_folders(pattern.as_bytes()).any(|start| matches(start, path)))
    }
}

fn clean(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            part => parts.push(part),
        }
    }
    parts.join("/")
}

/// The path, and each folder above it.
fn with_folders(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    memchr::memchr_iter(b'/', path).map(|end| &path[..end]).chain([path])
}

fn covers(pattern: &str, path: &[u8]) -> bool {
    with_folders(path).any(|start| matches(pattern.as_bytes(), start))
}

fn matches(pattern: &[u8], path: &[u8]) -> bool {
    gix_ignore::glob::wildmatch(pattern.into(), path.into(), Mode::NO_MATCH_SLASH_LITERAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockerignore_is_read_by_dockers_rules_and_not_gits() {
        let ignored = Ignored::parse(
            "\u{feff}# a\r\n *.md \r\n!README.md\n/docs/\n! docs/keep\n**/tmp\n**.log\n\n./x/../y?",
        );
        for path in ["a.md", "docs", "docs/a/b", "tmp", "a/b/tmp/c", "a/b.log", "y1"] {
            assert!(ignored.has(path.as_bytes()), "{path}");
        }
        for path in ["# a", "src/a.md", "README.md", "docs/keep/a", "src/docs", "y12"] {
            assert!(!ignored.has(path.as_bytes()), "{path}");
        }
    }

    #[test]
    fn a_source_covers_what_lies_beneath_it_and_an_unclear_one_everything() {
        let wanted = Wanted::by(&["./ci/tools/".into(), "*.lock".into()]);
        assert!(
            wanted.has(b"ci/tools/a")
                && wanted.has(b"a.lock")
                && !wanted.has(b"ci/a")
                && !wanted.has(b"b/a.lock")
        );
        assert!(wanted.passes(b"ci") && wanted.passes(b"a.lock") && !wanted.passes(b"ci/tools/a"));
        for source in [".", "./", "$DIR/x", "\"x\""] {
            assert!(Wanted::by(&[source.into()]).has(b"other"), "{source}");
        }
        assert!(!Wanted::by(&[]).has(b"other"));
    }
}
