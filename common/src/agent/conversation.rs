//! Takes one conversation out of an agent's state folder, and puts it into another.
//!
//! The folder also holds logins and settings, and a job may have filled it with links. So only the files that the
//! agent's `conversation` patterns name are read or written, and no link beneath the folder is followed.

use super::definition::template::fill;
use super::{Agent, SessionId};
use crate::base::text::quoted;
use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

const MAX_BYTES: u64 = 256 << 20;
const MAX_ENTRIES: usize = 10_000;
const DEEPEST: usize = 12;

/// Files by their paths in the state folder, with `/` between the parts.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Conversation {
    pub files: BTreeMap<String, Vec<u8>>,
}

/// One part of a pattern.
struct Part {
    /// What it may be called, with `*` for any text.
    anywhere: String,
    /// What it is called for this working path, if that matters.
    here: Option<String>,
}

impl Agent {
    /// It has no files if the agent left none. `working_path` is the tree's path as the agent saw it.
    pub fn read_conversation(
        &self,
        state_folder: &Path,
        session: &SessionId,
        working_path: &Path,
    ) -> Result<Conversation> {
        let mut search = Search { found: Conversation::default(), written: Vec::new(), bytes: 0, entries: 0 };
        let folder = match rustix::fs::open(state_folder, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        {
            Err(rustix::io::Errno::NOENT) => return Ok(search.found),
            opened => {
                File::from(opened.with_context(|| format!("could not open {}", state_folder.display()))?)
            }
        };
        let patterns = self.patterns(session, working_path);
        for pattern in &patterns {
            let names: Vec<_> = pattern.iter().map(|part| part.anywhere.as_str()).collect();
            search
                .walk(&folder, "", &names)
                .with_context(|| format!("could not read the conversation in {}", state_folder.display()))?;
        }
        // An agent may name the folder in its own way, and go on in a copy of what it was given.
        let mut newest = BTreeMap::new();
        search.written.sort();
        for (_, path) in &search.written {
            newest.insert(patterns.iter().find_map(|pattern| relocate(path, pattern)), path);
        }
        let newest: std::collections::BTreeSet<_> = newest.into_values().collect();
        search.found.files.retain(|path, _| newest.contains(path));
        Ok(search.found)
    }

    /// Puts the files where the agent will look for them from `working_path`. They belong to whoever calls this.
    pub fn write_conversation(
        &self,
        conversation: &Conversation,
        state_folder: &Path,
        session: &SessionId,
        working_path: &Path,
    ) -> Result<()> {
        let patterns = self.patterns(session, working_path);
        let places = conversation.files.keys().map(|path| {
            let place = patterns.iter().find_map(|pattern| relocate(path, pattern));
            place.with_context(|| format!("{} is no part of a conversation of {}", quoted(path), self.name))
        });
        let places = places.collect::<Result<Vec<_>>>()?;
        for (place, bytes) in places.iter().zip(conversation.files.values()) {
            write(state_folder, place, bytes).with_context(|| {
                format!("could not write {} in {}", quoted(&place.join("/")), state_folder.display())
            })?;
        }
        Ok(())
    }

    fn patterns(&self, session: &SessionId, working_path: &Path) -> Vec<Vec<Part>> {
        let (id, path) = (session.as_str(), working_path.to_string_lossy());
        let slug = path.replace(|character: char| !character.is_ascii_alphanumeric(), "-");
        let digest = crate::base::keys::sha256_hex(path.as_bytes());
        let name = |part: &str, slug: &str, digest: &str| {
            let start = id.get(..8).unwrap_or(id);
            fill(
                part,
                &[("session", id), ("session_start", start), ("path_slug", slug), ("path_sha256", digest)],
            )
        };
        let part = |part: &str| {
            let (anywhere, here) = (name(part, "*", "*"), name(part, &slug, &digest));
            Part { here: (here != anywhere && here.len() <= 200).then_some(here), anywhere }
        };
        self.conversation.iter().map(|pattern| pattern.split('/').map(part).collect()).collect()
    }
}

struct Search {
    found: Conversation,
    written: Vec<(std::time::SystemTime, String)>,
    bytes: u64,
    entries: usize,
}

impl Search {
    /// Once the pattern is used up, it takes everything.
    fn walk(&mut self, folder: &File, prefix: &str, pattern: &[&str]) -> Result<()> {
        let (wanted, rest) = pattern.split_first().unwrap_or((&"*", &[]));
        for entry in Dir::read_from(folder)? {
            let entry = entry?;
            let Ok(name) = entry.file_name().to_str() else { continue };
            if !is_name(name) || !fits(wanted, name) {
                continue;
            }
            let path = format!("{prefix}{name}");
            let Ok(status) = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
            self.entries += usize::from(rest.is_empty());
            ensure!(self.entries <= MAX_ENTRIES, "it has more than {MAX_ENTRIES} files");
            match FileType::from_raw_mode(status.st_mode) {
                FileType::Directory if path.split('/').count() < DEEPEST => {
                    self.walk(&open(folder, name, OFlags::DIRECTORY)?, &format!("{path}/"), rest)?;
                }
                FileType::RegularFile if rest.is_empty() => {
                    let mut bytes = Vec::new();
                    let file = open(folder, name, OFlags::NONBLOCK)?;
                    self.written.push((file.metadata()?.modified()?, path.clone()));
                    file.take(MAX_BYTES + 1 - self.bytes).read_to_end(&mut bytes)?;
                    self.bytes += bytes.len() as u64;
                    ensure!(self.bytes <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
                    self.found.files.insert(path, bytes);
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn open(folder: &File, name: &str, flags: OFlags) -> std::io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

fn write(state_folder: &Path, place: &[&str], bytes: &[u8]) -> Result<()> {
    let (name, folders) = place.split_last().context("it has no name")?;
    std::fs::create_dir_all(state_folder)?;
    let mut folder = File::open(state_folder)?;
    for name in folders {
        match rustix::fs::mkdirat(&folder, *name, Mode::RWXU) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => folder = open(&folder, name, OFlags::DIRECTORY)?,
            Err(error) => return Err(error.into()),
        }
    }
    let _ = rustix::fs::unlinkat(&folder, *name, AtFlags::empty());
    Ok(open(&folder, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?.write_all(bytes)?)
}

/// Where a file belongs now, if the pattern names it.
fn relocate<'a>(path: &'a str, pattern: &'a [Part]) -> Option<Vec<&'a str>> {
    let mut names: Vec<&str> = path.split('/').collect();
    if !(pattern.len()..=DEEPEST).contains(&names.len()) || !names.iter().all(|name| is_name(name)) {
        return None;
    }
    for (name, part) in names.iter_mut().zip(pattern) {
        *name = fits(&part.anywhere, name).then_some(part.here.as_deref().unwrap_or(name))?;
    }
    Some(names)
}

pub(super) fn is_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(char::is_control)
}

fn fits(pattern: &str, name: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let inside = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
    inside
        .and_then(|inside| middle.split('*').try_fold(inside, |rest, piece| Some(rest.split_once(piece)?.1)))
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::Agents;
    use std::os::unix::fs::symlink;

    fn claude() -> (Agent, SessionId, tempfile::TempDir) {
        (Agents::default().get("claude").unwrap(), "s1".parse().unwrap(), tempfile::tempdir().unwrap())
    }

    fn put(folder: &Path, path: &str) {
        std::fs::create_dir_all(folder.join(path).parent().unwrap()).unwrap();
        std::fs::write(folder.join(path), path).unwrap();
    }

    #[test]
    fn one_conversation_moves_to_another_working_path_and_nothing_else_does() {
        let (agent, session, folder) = claude();
        let (from, to) = (folder.path().join("from"), folder.path().join("to"));
        let ours = ["projects/-a-b/s1.jsonl", "projects/-a-b/s1/subagents/x.jsonl"];
        for path in
            [ours[0], ours[1], ".credentials.json", "projects/-a-b/s2.jsonl", "projects/-older/s1.jsonl"]
        {
            put(&from, path);
        }
        File::open(from.join("projects/-older/s1.jsonl"))
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
        symlink(from.join(".credentials.json"), from.join("projects/-a-b/s1/file")).unwrap();
        symlink(&from, from.join("projects/-a-b/s1/folder")).unwrap();

        let conversation = agent.read_conversation(&from, &session, "/a/b".as_ref()).unwrap();
        assert_eq!(conversation.files.keys().collect::<Vec<_>>(), ours);
        agent.write_conversation(&conversation, &to, &session, "/c.d".as_ref()).unwrap();
        assert_eq!(std::fs::read_to_string(to.join("projects/-c-d/s1/subagents/x.jsonl")).unwrap(), ours[1]);
        assert_eq!(agent.read_conversation(&to, &session, "/elsewhere".as_ref()).unwrap().files.len(), 2);
    }

    #[test]
    fn a_conversation_cannot_write_other_files_or_through_a_link() {
        let (agent, session, folder) = claude();
        let (state, outside) = (folder.path().join("state"), folder.path().join("outside"));
        let write = |path: &str| {
            let conversation = Conversation { files: [(path.to_owned(), Vec::new())].into() };
            agent.write_conversation(&conversation, &state, &session, "/w".as_ref())
        };
        for path in
            ["settings.json", "projects/x/s2.jsonl", "projects/x/s1/../../../settings.json", "/projects/x/s1"]
        {
            assert!(write(path).unwrap_err().to_string().contains("no part of a conversation"), "{path}");
        }
        std::fs::create_dir_all(&state).and_then(|()| std::fs::create_dir(&outside)).unwrap();
        symlink(&outside, state.join("projects")).unwrap();
        assert!(write("projects/x/s1.jsonl").is_err());
        assert_eq!(std::fs::read_dir(outside).unwrap().count(), 0);
    }
}
