//! Finds the projects in a repository.

use super::recipes::{self, Recipe};
use super::tree::{Folder, Tree};
use std::collections::BTreeSet;
use std::path::Path;

const DEEPEST: usize = 3;
/// A manifest in one of these is not the repository's own product.
const NOT_PROJECTS: &[&str] = &[
    "doc",
    "docs",
    "example",
    "examples",
    "fixtures",
    "fuzz",
    "node_modules",
    "samples",
    "templates",
    "test",
    "testdata",
    "tests",
    "third_party",
    "vendor",
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Toolchain {
    Rust,
    Node,
    Python,
    Go,
    Make,
}

pub(super) struct Project {
    pub toolchain: Toolchain,
    /// Empty for the top.
    pub folder: String,
    pub recipe: Recipe,
}

impl Toolchain {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Rust => "rust",
            Self::Node => "node",
            Self::Python => "python",
            Self::Go => "go",
            Self::Make => "make",
        }
    }

    /// Its makers' image.
    pub(super) fn image(self) -> Option<&'static str> {
        match self {
            Self::Rust => Some("rust:1"),
            Self::Node => Some("node:lts"),
            Self::Python => Some("python:3"),
            Self::Go => Some("golang:1"),
            Self::Make => None,
        }
    }

    fn manifests(self) -> &'static [&'static str] {
        match self {
            Self::Rust => &["Cargo.toml"],
            Self::Node => &["package.json"],
            Self::Python => &["pyproject.toml", "setup.py", "requirements.txt"],
            Self::Go => &["go.mod"],
            Self::Make => &recipes::MAKEFILES,
        }
    }

    /// Beneath another project of its kind, a folder without one of these is a member of that one's workspace.
    fn marks_of_its_own(self) -> &'static [&'static str] {
        match self {
            Self::Rust => &["Cargo.lock"],
            Self::Node => &recipes::NODE_LOCKFILES,
            Self::Python => &["uv.lock", "poetry.lock"],
            Self::Go => &["go.mod"],
            Self::Make => &[],
        }
    }

    async fn recipe(self, folder: Folder<'_>) -> Option<Recipe> {
        match self {
            Self::Rust => Some(recipes::rust(folder).await),
            Self::Node => recipes::node(folder).await,
            Self::Python => recipes::python(folder).await,
            Self::Go => Some(recipes::go()),
            Self::Make => recipes::make(folder).await,
        }
    }
}

impl Project {
    /// As in `node (pnpm) in web`.
    pub(super) fn describe(&self) -> String {
        let (name, tool) = (self.toolchain.name(), self.recipe.tool);
        let tool = if tool == name { String::new() } else { format!(" ({tool})") };
        let place = if self.folder.is_empty() { String::new() } else { format!(" in {}", self.folder) };
        format!("{name}{tool}{place}")
    }
}

pub(super) async fn projects(tree: &Tree<'_>) -> Vec<Project> {
    let may_contain_one = |path: &&str| {
        path.split('/').count() <= DEEPEST
            && path.split('/').all(|name| !name.starts_with('.') && !NOT_PROJECTS.contains(&name))
    };
    // A folder sorts before those in it.
    let below = tree.files.iter().filter_map(|file| Some(file.rsplit_once('/')?.0)).filter(may_contain_one);
    let paths: BTreeSet<&str> = below.chain([""]).collect();
    let mut found: Vec<Project> = Vec::new();
    for folder in paths.into_iter().map(|path| Folder { tree, path }) {
        for toolchain in [Toolchain::Rust, Toolchain::Node, Toolchain::Python, Toolchain::Go, Toolchain::Make]
        {
            let above = || found.iter().filter(|other| Path::new(folder.path).starts_with(&other.folder));
            let is_covered = match toolchain {
                // Beside another toolchain, a Makefile mostly runs the same tests again.
                Toolchain::Make => above().next().is_some(),
                _ => {
                    above().any(|other| other.toolchain == toolchain)
                        && !folder.has_any(toolchain.marks_of_its_own())
                }
            };
            if !is_covered
                && folder.has_any(toolchain.manifests())
                && let Some(recipe) = toolchain.recipe(folder).await
            {
                found.push(Project { toolchain, folder: folder.path.to_owned(), recipe });
            }
        }
    }
    found
}
