//! The tags and the target branch that a job gets with its commit, as a clone would.

use super::lfs::Pointer;
use super::program::Git;
use super::url;
use crate::base::ids::{BranchName, CommitId, LfsId};
use crate::base::wire::{self};
use crate::{Error, require};
use anyhow::Result;
use git2::Oid;
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};
use std::path::Path;
use tempfile::{NamedTempFile, TempPath};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceRefs {
    pub target: Option<(BranchName, CommitId)>,
    /// The file of [`list_tags`], which is stored and sent as a Git LFS object is.
    pub tags: Option<LfsId>,
    pub url: Option<String>,
}

pub struct Tag<'a> {
    pub name: &'a str,
    pub id: Oid,
    /// Empty for a lightweight tag.
    pub object: &'a [u8],
}

/// Writes the tags that `commit` reaches to a file in `folder`. `None` if there are none.
pub async fn list_tags(git: &Git, commit: &CommitId, folder: &Path) -> Result<Option<(LfsId, TempPath)>> {
    const FORMAT: &str =
        "--format=%(objectname) %(refname:strip=2)%00%(if:equals=tag)%(objecttype)%(then)%(raw)%(end)%00";
    let (file, path) = NamedTempFile::new_in(folder)?.into_parts();
    git.run_into_file(&["for-each-ref", FORMAT, &format!("--merged={commit}"), "refs/tags"], "", file)
        .await?;
    let pointer = Pointer::copying(std::fs::File::open(&path)?, std::io::sink())?;
    Ok((pointer.size > 0).then_some((pointer.object, path)))
}

/// Passes over whatever is not a valid tag, since a submitter has written the list.
pub fn read_tags(list: &[u8]) -> impl Iterator<Item = Tag<'_>> {
    let mut fields = list.split(|byte| *byte == 0);
    std::iter::from_fn(move || fields.next().zip(fields.next())).filter_map(|(heading, object)| {
        let (id, name) = str::from_utf8(heading).ok()?.trim_start().split_once(' ')?;
        let id = id.parse::<CommitId>().ok()?.oid();
        git2::Reference::is_valid_name(&format!("refs/tags/{name}")).then_some(Tag { name, id, object })
    })
}

impl SourceRefs {
    /// `None` if it is empty, so that the digest of a spec without any stays what it was.
    pub fn into_wire(self) -> Option<proto::SourceRefs> {
        let is_empty = self == Self::default();
        let (branch, commit) = self.target.map(|(branch, commit)| (branch.into(), commit.into())).unzip();
        (!is_empty).then(|| proto::SourceRefs {
            branch,
            commit,
            tags: self.tags.map(String::from),
            url: self.url,
        })
    }

    pub fn from_wire(refs: Option<proto::SourceRefs>) -> Result<Self, Error> {
        let proto::SourceRefs { branch, commit, tags, url } = refs.unwrap_or_default();
        let is_plain = |given: &String| {
            given.len() <= 2048 && !given.contains(char::is_control) && url::without_login(given) == *given
        };
        require!(
            url.iter().all(|url| is_plain(url) && url.starts_with("http")),
            "the URL of `origin` must be an http or https URL with no login"
        );
        Ok(Self {
            target: wire::parse_optional(branch)?.zip(wire::parse_optional(commit)?),
            tags: wire::parse_optional(tags)?,
            url,
        })
    }
}
