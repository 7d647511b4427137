//! The `.gitignore` files that apply in one folder. libgit2's own reading of them drops negations that git heeds.

use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

#[derive(Default)]
pub(super) enum IgnoreRules {
    #[default]
    Nothing,
    /// Inside an ignored folder, where no negation counts.
    Everything,
    File {
        /// How much of a path names the file's folder, with its slash.
        folder_length: usize,
        patterns: Vec<Pattern>,
        outer: Rc<IgnoreRules>,
    },
}

impl IgnoreRules {
    /// The rules inside `folder`, whose `.gitignore` holds `text`.
    pub(super) fn with_file(self: Rc<Self>, folder: &Path, text: &[u8]) -> Rc<Self> {
        if text.is_empty() || matches!(*self, Self::Everything) {
            return self;
        }
        // Git takes a carriage return at the very end for a line break too.
        let text = [text, b"\n"].concat();
        let patterns = gix_ignore::parse(&text, false).map(|(pattern, ..)| pattern).collect();
        let folder_length = folder.join("").as_os_str().len();
        Rc::new(Self::File { folder_length, patterns, outer: self })
    }

    /// `path` is directly in the folder, and is given from the top of the tree.
    pub(super) fn ignores(&self, path: &Path, is_folder: bool) -> bool {
        let mut rules = self;
        while let Self::File { folder_length, patterns, outer } = rules {
            let path = path.as_os_str().as_bytes().get(*folder_length..).unwrap_or_default();
            let name_start = path.iter().rposition(|byte| *byte == b'/').map(|slash| slash + 1);
            let matches = |pattern: &&Pattern| {
                let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
                pattern.matches_repo_relative_path(
                    path.into(),
                    name_start,
                    Some(is_folder),
                    Case::Sensitive,
                    mode,
                )
            };
            if let Some(pattern) = patterns.iter().rev().find(matches) {
                return !pattern.is_negative();
            }
            rules = outer;
        }
        matches!(rules, Self::Everything)
    }
}
