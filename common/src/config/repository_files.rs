//! Reading files of a commit that name each other, as a devcontainer.json names its Compose files.

use crate::base::text::quoted;
use crate::base::user_text;
use crate::{Error, Result, require};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

const MAX_FILES: usize = 64;
pub const MAX_FILE: usize = 256 * 1024;

/// The files that a reader has asked for so far. Paths are from the top of the repository.
#[derive(Default)]
pub struct Files {
    known: BTreeMap<String, Option<Vec<u8>>>,
    wanted: RefCell<BTreeSet<String>>,
}

impl Files {
    /// Runs `read` again and again, until `fetch` has given it every file that it asks for.
    pub async fn read<T, F: Future<Output = Result<Option<Vec<u8>>>>>(
        fetch: impl Fn(String) -> F,
        read: impl Fn(&Self) -> Result<T>,
    ) -> Result<T> {
        let mut known = BTreeMap::new();
        loop {
            let wanted = {
                let files = Self { known, wanted: RefCell::default() };
                let answer = read(&files);
                if files.wanted.borrow().is_empty() {
                    return answer;
                }
                known = files.known;
                files.wanted.into_inner()
            };
            require!(known.len() + wanted.len() <= MAX_FILES, "it names more than {MAX_FILES} files");
            for path in wanted {
                known.insert(path.clone(), fetch(path).await?);
            }
        }
    }

    /// `None` if the commit has no such file.
    pub(super) fn text(&self, path: &str) -> Result<Option<String>> {
        if !self.known.contains_key(path) {
            self.wanted.borrow_mut().insert(path.to_owned());
        }
        self.known.get(path).and_then(Option::as_ref).map(|bytes| user_text::plain(path, bytes)).transpose()
    }

    pub(super) fn required(&self, path: &str) -> Result<String> {
        let missing = || Error::invalid(format!("the commit has no file {}", quoted(path))).hint("commit it");
        self.text(path)?.ok_or_else(missing)
    }

    #[cfg(test)]
    pub(super) fn of(files: &[(&str, &str)]) -> Self {
        let known = files.iter().map(|(path, text)| ((*path).to_owned(), Some(text.as_bytes().to_vec())));
        Self { known: known.collect(), wanted: RefCell::default() }
    }
}

/// The folder that holds the file. That of the top is empty.
pub fn folder_of(file: &str) -> &str {
    file.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// Where a relative path leads from that folder.
pub fn join(folder: &str, relative: &str) -> Result<String> {
    let outside = || Error::invalid(format!("{} is outside the repository", quoted(relative)));
    if relative.starts_with('/') || relative.contains("://") {
        return Err(outside());
    }
    let mut names = Vec::new();
    for name in folder.split('/').chain(relative.split(['/', '\\'])) {
        match name {
            "" | "." => {}
            ".." => drop(names.pop().ok_or_else(outside)?),
            name => names.push(name),
        }
    }
    Ok(names.join("/"))
}
