//! Reads a `.gitmodules` file, which anybody may have written. libgit2's reader would follow its `[include]`s.

use git2::{Repository, Tree};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const MAX_FILE: usize = 1 << 20;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Declared {
    /// `None` unless it is safe as a folder beneath `.git/modules`.
    pub name: Option<String>,
    pub url: Option<String>,
}

/// The submodules by their paths.
pub type Declarations = BTreeMap<PathBuf, Declared>;

pub fn in_tree(repository: &Repository, tree: &Tree<'_>) -> Declarations {
    let read = || {
        let id = tree.get_name(".gitmodules")?.id();
        (repository.odb().ok()?.read_header(id).ok()?.0 <= MAX_FILE).then_some(())?;
        Some(parse(&String::from_utf8_lossy(repository.find_blob(id).ok()?.content())))
    };
    read().unwrap_or_default()
}

pub fn parse(text: &str) -> Declarations {
    let mut sections: BTreeMap<String, BTreeMap<String, String>> = BTreeMap::new();
    let mut section = None;
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if let Some(heading) = line.strip_prefix('[') {
            let parts = heading.rsplit_once(']').and_then(|(heading, _)| heading.split_once([' ', '\t']));
            section =
                parts.filter(|(kind, _)| kind.eq_ignore_ascii_case("submodule")).map(|(_, name)| value(name));
        } else if let Some((name, (key, rest))) = section.clone().zip(line.split_once('=')) {
            sections.entry(name).or_default().insert(key.trim().to_lowercase(), value(rest));
        }
    }
    let declared = |(name, keys): (&String, &BTreeMap<String, String>)| {
        // Its git directory would lie inside another's.
        let is_nested = name.match_indices('/').any(|(end, _)| sections.contains_key(&name[..end]));
        let name = (is_plain_path(name) && name.len() <= 255 && !is_nested).then(|| name.clone());
        Some((Path::new(keys.get("path")?).to_owned(), Declared { name, url: keys.get("url").cloned() }))
    };
    sections.iter().filter_map(declared).collect()
}

/// Without its quotes, escapes and comment.
fn value(text: &str) -> String {
    let (mut value, mut is_quoted, mut characters) = (String::new(), false, text.chars());
    while let Some(character) = characters.next() {
        match character {
            '"' => is_quoted = !is_quoted,
            '#' | ';' if !is_quoted => break,
            '\\' => value.extend(characters.next()),
            _ => value.push(character),
        }
    }
    value.trim().to_owned()
}

/// Whether a path leads down from a folder, and into no git directory.
pub fn is_plain_path(path: &str) -> bool {
    !path.contains(char::is_control)
        && path.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.eq_ignore_ascii_case(".git"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_comments_go_and_a_name_cannot_lead_out_or_into_another() {
        let text = "[submodule \"a\"]\r\n\tPath = \"my lib\" ; why\r\n\turl=../a.git\r\n[include]\npath = /etc/passwd\n\
                    [submodule \"a/hooks\"]\npath = b\n[submodule \"../../x\"]\npath = c/\n#path = d\n";
        let first = Declared { name: Some("a".into()), url: Some("../a.git".into()) };
        let expected = [("my lib", first), ("b", Declared::default()), ("c", Declared::default())];
        assert_eq!(
            parse(text),
            Declarations::from(expected.map(|(path, declared)| (PathBuf::from(path), declared)))
        );
    }
}
