//! The commit that a job starts from, and what comes with it.

use crate::base::ids::{CommitId, Name, PackId, RepositoryId};
use crate::base::text::quoted;
use crate::base::wire;
use crate::git::refs::SourceRefs;
use crate::job::companion::{self, Companion};
use crate::{Error, require};
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub repository: RepositoryId,
    pub commit: CommitId,
    pub snapshot: Option<Snapshot>,
    pub author: GitIdentity,
    /// Paths from the top of the tree, or `.`, at and beneath which submodules stay empty and LFS files pointers.
    #[serde(default)]
    pub omit: Vec<String>,
    #[serde(default)]
    pub refs: SourceRefs,
    #[serde(default)]
    pub companions: Vec<Companion>,
}

/// A commit in a pack that other jobs do not share: uncommitted changes, or an earlier job's result.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub pack: PackId,
    pub commit: CommitId,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GitIdentity {
    pub name: String,
    pub email: String,
}

/// Which of a repository's shared objects a job needs. The hub fixes this at submit.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceManifest {
    pub pack: PackId,
    pub shallow: Vec<CommitId>,
}

impl Source {
    /// The commit that the first job starts from. Setup steps run on it, for follow-ups too.
    pub fn base(&self) -> &CommitId {
        self.snapshot.as_ref().map_or(&self.commit, |snapshot| &snapshot.commit)
    }

    /// Each of its companions as a source by itself.
    pub fn of_companions(&self) -> Vec<Self> {
        let whole = |Companion { repository, commit, .. }: Companion| Self {
            repository,
            commit,
            snapshot: None,
            author: self.author.clone(),
            omit: Vec::new(),
            refs: SourceRefs::default(),
            companions: Vec::new(),
        };
        self.companions.iter().cloned().map(whole).collect()
    }

    /// Whether the two give a job the same files.
    pub fn is_same_tree(&self, other: &Self) -> bool {
        *self
            == Self {
                author: self.author.clone(),
                refs: self.refs.clone(),
                companions: self.companions.clone(),
                ..other.clone()
            }
    }
}

impl GitIdentity {
    /// For somebody whose own identity in git is not known.
    pub fn of(person: &Name) -> Self {
        Self { name: person.to_string(), email: format!("{person}@muster.invalid") }
    }

    fn checked(proto::GitIdentity { name, email }: proto::GitIdentity) -> Result<Self, Error> {
        let fits =
            |text: &str| text.len() <= 256 && !text.contains(|c: char| c.is_control() || "<>".contains(c));
        require!(
            fits(&name) && fits(&email) && git2::Signature::now(&name, &email).is_ok(),
            "{} is not a git identity; mend user.name and user.email with `git config`",
            quoted(&format!("{name} <{email}>"))
        );
        Ok(Self { name, email })
    }
}

/// One of the paths of [`Source::omit`], in its plain spelling.
pub fn omitted_path(text: &str) -> Result<String, Error> {
    let path = text.trim_end_matches('/');
    let path = path.strip_prefix("./").unwrap_or(path);
    require!(
        path == "." || (path.len() <= 4096 && crate::git::gitmodules::is_plain_path(path)),
        "{} is not a path from the top of the repository; `.` stands for all of it",
        quoted(text)
    );
    Ok(path.to_owned())
}

pub fn omitted_paths(paths: &[String]) -> Result<Vec<String>, Error> {
    require!(paths.len() <= 256, [omit], "{omit} takes at most 256 paths; name their folders");
    paths.iter().map(|path| omitted_path(path)).collect()
}

impl TryFrom<proto::Source> for Source {
    type Error = Error;
    fn try_from(source: proto::Source) -> Result<Self, Error> {
        let companions = wire::convert_all(source.companions)?;
        companion::check_all(&companions)?;
        Ok(Self {
            companions,
            repository: source.repository.try_into()?,
            commit: source.commit.try_into()?,
            snapshot: source.snapshot.map(Snapshot::try_from).transpose()?,
            author: GitIdentity::checked(wire::required(source.author, "author")?)?,
            omit: omitted_paths(&source.omit)?,
            refs: SourceRefs::from_wire(source.refs)?,
        })
    }
}

impl From<Snapshot> for proto::Snapshot {
    fn from(Snapshot { pack, commit }: Snapshot) -> Self {
        Self { pack: pack.into(), commit: commit.into() }
    }
}

impl TryFrom<proto::Snapshot> for Snapshot {
    type Error = Error;

    fn try_from(proto::Snapshot { pack, commit }: proto::Snapshot) -> Result<Self, Error> {
        Ok(Self { pack: pack.try_into()?, commit: commit.try_into()? })
    }
}

impl From<SourceManifest> for proto::SourceManifest {
    fn from(manifest: SourceManifest) -> Self {
        Self { pack: manifest.pack.into(), shallow: wire::strings(manifest.shallow) }
    }
}

impl TryFrom<proto::SourceManifest> for SourceManifest {
    type Error = Error;
    fn try_from(manifest: proto::SourceManifest) -> Result<Self, Error> {
        Ok(Self { pack: manifest.pack.try_into()?, shallow: wire::parse_all(&manifest.shallow)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_identity_cannot_add_lines_to_a_commit_or_a_config() {
        let identity =
            |name: &str| GitIdentity::checked(proto::GitIdentity { name: name.into(), email: "a@b".into() });
        assert!(identity("Build \"bot\"").is_ok());
        for bad in ["", " ", "a\n[core]", "a <b>"] {
            assert!(identity(bad).is_err(), "{bad}");
        }
    }
}
