//! Other repositories, which a job can read beside its tree.

use crate::base::ids::{CommitId, RepositoryId};
use crate::base::text::quoted;
use crate::{Error, require};
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};

pub const MAX_COMPANIONS: usize = 8;

/// This is a stored format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Companion {
    /// Of its folder.
    pub name: String,
    pub repository: RepositoryId,
    pub commit: CommitId,
}

/// One value of `with`, which is `[NAME=]REPO[#REF]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WantedCompanion {
    pub name: Option<String>,
    pub repo: String,
    pub reference: Option<String>,
}

fn is_name(name: &str) -> bool {
    name.len() <= 100
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "._-".contains(character))
}

impl std::str::FromStr for WantedCompanion {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (name, rest) = text.split_once('=').filter(|(name, _)| is_name(name)).unzip();
        let rest = rest.unwrap_or(text).trim();
        let (repo, reference) = rest.rsplit_once('#').unzip();
        let repo = repo.unwrap_or(rest);
        require!(!repo.is_empty() && reference != Some(""), "{} is not [NAME=]REPO[#REF]", quoted(text));
        Ok(Self {
            name: name.map(str::to_owned),
            repo: repo.to_owned(),
            reference: reference.map(str::to_owned),
        })
    }
}

impl WantedCompanion {
    /// `place` is the repository's URL or its whole path, whose last part is the usual name.
    pub fn at(&self, place: &str, repository: RepositoryId, commit: CommitId) -> Companion {
        let last = place.trim_end_matches('/').rsplit(['/', ':']).next().unwrap_or(place);
        let name = self.name.as_deref().unwrap_or(last.trim_end_matches(".git")).to_owned();
        Companion { name, repository, commit }
    }
}

pub(crate) fn check_all(companions: &[Companion]) -> Result<(), Error> {
    require!(
        companions.len() <= MAX_COMPANIONS,
        [with],
        "{with} takes at most {MAX_COMPANIONS} repositories"
    );
    // A Mac's disk does not tell letter cases apart.
    let mut taken = vec!["tree".to_owned(), "home".to_owned()];
    for Companion { name, .. } in companions {
        require!(
            is_name(name) && !taken.contains(&name.to_lowercase()),
            [with],
            "{} cannot be the folder of a repository beside the tree; give {with} another, as NAME=REPO",
            quoted(name)
        );
        taken.push(name.to_lowercase());
    }
    Ok(())
}

impl From<Companion> for proto::Companion {
    fn from(Companion { name, repository, commit }: Companion) -> Self {
        Self { name, repository: repository.into(), commit: commit.into() }
    }
}

impl TryFrom<proto::Companion> for Companion {
    type Error = Error;

    fn try_from(proto::Companion { name, repository, commit }: proto::Companion) -> Result<Self, Error> {
        Ok(Self { name, repository: repository.try_into()?, commit: commit.try_into()? })
    }
}
