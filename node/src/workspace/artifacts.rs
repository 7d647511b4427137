//! Finds a step's artifacts in its tree, and copies them out with the job's secrets masked. A file worker does it.

use crate::base::file_worker::{self, Reach};
use crate::base::mask::{Masker, Patterns};
use crate::base::sandbox_dir::SandboxDir;
use anyhow::{Result, ensure};
use gix_ignore::glob::wildmatch::Mode;
use muster_common::base::text::quoted;
use muster_common::job::artifact::{Artifact, ArtifactKind, MAX_ARTIFACT_BYTES, MAX_ARTIFACTS, TestCounts};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

const MAX_REPORT: u64 = 64 << 20;
/// How many files that match are looked at, for their test reports, after the limit has been reached.
const MAX_MATCHES: usize = 100_000;

#[derive(Serialize, Deserialize)]
pub(crate) struct Search {
    pub patterns: Vec<String>,
    /// When the step began. An older file is not its work.
    pub since: jiff::Timestamp,
    /// The size of each artifact that the job has already.
    pub kept: BTreeMap<String, u64>,
    pub masks: Patterns,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Found {
    /// Each lies in [`staging_folder`] under its digest.
    pub artifacts: Vec<Artifact>,
    pub tests: Option<TestCounts>,
    /// How many were left out, and why the first one was.
    pub left_out: Option<(usize, String)>,
}

/// A file worker reaches it, and the job does not.
pub(crate) fn staging_folder(sandbox: &SandboxDir) -> PathBuf {
    sandbox.git_folder().join("artifacts")
}

/// `top` is the folder to search. It lies in `within`, which the job cannot replace.
pub(crate) async fn collect(
    sandbox: &SandboxDir,
    top: &Path,
    within: &Path,
    search: Search,
) -> Result<Found> {
    let (read, write) = (vec![within.to_owned()], vec![sandbox.git_folder()]);
    let reach = Reach { user: sandbox.user, is_confined: sandbox.posture.is_confined(), read, write };
    file_worker::run("artifacts", reach, &(top, staging_folder(sandbox), search)).await
}

pub(crate) fn serve() -> Result<()> {
    file_worker::serve(|(tree, staging, search): (PathBuf, PathBuf, Search)| {
        Ok(serde_json::to_value(search.run(&tree, &staging)?)?)
    })
}

fn matches(pattern: &str, path: &str) -> bool {
    gix_ignore::glob::wildmatch(pattern.into(), path.into(), Mode::NO_MATCH_SLASH_LITERAL)
}

/// A pattern that matches a folder takes all that is in it.
pub(super) fn takes(patterns: &[String], path: &str) -> bool {
    let starts = || path.match_indices('/').map(|(end, _)| &path[..end]).chain([path]);
    patterns.iter().any(|pattern| starts().any(|start| matches(pattern, start)))
}

impl Search {
    fn may_take_from(&self, folder: &str) -> bool {
        self.patterns.iter().any(|pattern| {
            let mut pairs = pattern.split('/').zip(folder.split('/')).take_while(|(part, _)| *part != "**");
            pairs.all(|(part, name)| matches(part, name))
        })
    }

    /// No link is followed.
    fn matching_files(&self, tree: &Path) -> Vec<String> {
        let (mut files, mut pending) = (Vec::new(), vec![String::new()]);
        while let Some(folder) = pending.pop().filter(|_| files.len() < MAX_MATCHES) {
            for entry in fs::read_dir(tree.join(&folder))
                .into_iter()
                .flatten()
                .flatten()
                .filter(|entry| entry.file_name() != ".git")
            {
                let path = format!("{folder}{}", entry.file_name().display());
                match entry.file_type() {
                    Ok(kind) if kind.is_dir() && self.may_take_from(&path) => pending.push(path + "/"),
                    Ok(kind) if kind.is_file() && takes(&self.patterns, &path) => files.push(path),
                    _ => {}
                }
            }
        }
        files.sort();
        files
    }

    fn run(mut self, tree: &Path, staging: &Path) -> Result<Found> {
        ensure!(tree.symlink_metadata()?.is_dir(), "the tree has been replaced");
        fs::create_dir_all(staging)?;
        let (mut found, masks) = (Found::default(), Arc::new(self.masks.clone()));
        for path in self.matching_files(tree) {
            let name = masks.mask_text(&path);
            if let Err(why) = self.take(&tree.join(&path), name.clone(), staging, &masks, &mut found) {
                found.left_out.get_or_insert((0, format!("{}: {why}", quoted(&name)))).0 += 1;
            }
        }
        Ok(found)
    }

    fn take(
        &mut self,
        file: &Path,
        path: String,
        staging: &Path,
        masks: &Arc<Patterns>,
        found: &mut Found,
    ) -> Result<()> {
        let open = || File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(file);
        let source = open()?;
        let status = source.metadata()?;
        let is_new = jiff::Timestamp::new(status.ctime(), status.ctime_nsec() as i32)? >= self.since;
        if !status.is_file() || (!is_new && self.kept.contains_key(&path)) {
            return Ok(());
        }
        // A report that was committed, or that an earlier step left, says nothing about this one.
        if is_new && path.to_lowercase().ends_with(".xml") && status.len() <= MAX_REPORT {
            let mut report = Vec::new();
            open()?.take(MAX_REPORT).read_to_end(&mut report)?;
            found.tests =
                found.tests.into_iter().chain(TestCounts::of_junit(&report)).reduce(TestCounts::plus);
        }
        ensure!(
            muster_common::base::files::is_safe_path(&path),
            "its name is too long, or has a character that not every disk takes"
        );
        let others = || self.kept.iter().filter(|(other, _)| **other != path);
        ensure!(others().count() < MAX_ARTIFACTS, "a job has at most {MAX_ARTIFACTS} artifacts");
        let room = MAX_ARTIFACT_BYTES.saturating_sub(others().map(|(_, size)| size).sum());
        let too_large = || format!("a job's artifacts hold at most {} MiB", MAX_ARTIFACT_BYTES >> 20);
        ensure!(status.len() <= room, too_large());

        let (mut copy, mut digest, mut size) =
            (tempfile::NamedTempFile::new_in(staging)?, ring::digest::Context::new(&ring::digest::SHA256), 0);
        let mut keep = |bytes: &[u8]| {
            digest.update(bytes);
            size += bytes.len() as u64;
            copy.write_all(bytes)
        };
        // A service may still be writing to it.
        let (mut source, mut masker, mut buffer) =
            (source.take(status.len()), Masker::new(masks.clone()), vec![0; 256 << 10]);
        while let length @ 1.. = source.read(&mut buffer)? {
            keep(&masker.feed(&buffer[..length]))?;
        }
        keep(&masker.flush())?;
        ensure!(size <= room, too_large());
        let sha256 = hex::encode(digest.finish());
        copy.as_file().sync_data()?;
        copy.persist(staging.join(&sha256))?;
        self.kept.insert(path.clone(), size);
        found.artifacts.push(Artifact { path, size, sha256, kind: ArtifactKind::File });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn search(patterns: &[&str], since: jiff::Timestamp) -> Search {
        let patterns = patterns.iter().map(|pattern| (*pattern).to_owned()).collect();
        Search { patterns, since, kept: BTreeMap::new(), masks: Patterns::of(["a-secret-value"]) }
    }

    #[test]
    fn patterns_choose_files_and_no_link_is_followed() {
        let (tree, staging) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        for file in ["top.png", "out/a.xml", "out/deep/b.png", "src/c.png", ".git/d.png"] {
            fs::create_dir_all(tree.path().join(file).parent().unwrap()).unwrap();
            fs::write(tree.path().join(file), "<testsuite><testcase name='a-secret-value'/></testsuite>")
                .unwrap();
        }
        std::os::unix::fs::symlink("../src", tree.path().join("out/link")).unwrap();
        for (pattern, expected) in [
            ("*.png", "top.png"),
            ("out", "out/a.xml out/deep/b.png"),
            ("out/**", "out/a.xml out/deep/b.png"),
            ("**/*.png", "out/deep/b.png src/c.png top.png"),
            ("*/*.xml", "out/a.xml"),
        ] {
            assert_eq!(
                search(&[pattern], jiff::Timestamp::MIN).matching_files(tree.path()).join(" "),
                expected
            );
        }
        let found = search(&["out/a.xml"], jiff::Timestamp::MIN).run(tree.path(), staging.path()).unwrap();
        assert_eq!(found.tests.unwrap().passed, 1);
        assert!(
            !fs::read_to_string(staging.path().join(&found.artifacts[0].sha256)).unwrap().contains("secret")
        );
        assert_eq!(
            search(&["out/a.xml"], jiff::Timestamp::MAX).run(tree.path(), staging.path()).unwrap().tests,
            None
        );

        let mut full = search(&["out"], jiff::Timestamp::MIN);
        full.kept.insert("video.webm".to_owned(), MAX_ARTIFACT_BYTES);
        let found = full.run(tree.path(), staging.path()).unwrap();
        assert_eq!(
            (found.artifacts.len(), found.left_out.unwrap().0, found.tests.unwrap().passed),
            (0, 2, 1)
        );
    }
}
