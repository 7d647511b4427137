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
    Maven,
    Gradle,
    CMake,
    Make,
}

/// The manifests of toolchains that have no recipe here, by how their names end.
const UNKNOWN: [&str; 10] = [
    "Gemfile",
    "composer.json",
    "mix.exs",
    "Package.swift",
    "build.sbt",
    "deno.json",
    "meson.build",
    "MODULE.bazel",
    ".sln",
    ".csproj",
];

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
            Self::Maven => "maven",
            Self::Gradle => "gradle",
            Self::CMake => "cmake",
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
            Self::Maven => Some("maven:3"),
            Self::Gradle => Some("gradle:8"),
            Self::CMake | Self::Make => None,
        }
    }

    fn manifests(self) -> &'static [&'static str] {
        match self {
            Self::Rust => &["Cargo.toml"],
            Self::Node => &["package.json"],
            Self::Python => &["pyproject.toml", "setup.py", "requirements.txt"],
            Self::Go => &["go.mod"],
            Self::Maven => &["pom.xml"],
            Self::Gradle => &["settings.gradle", "settings.gradle.kts", "build.gradle", "build.gradle.kts"],
            Self::CMake => &["CMakeLists.txt"],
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
            Self::Gradle => &["settings.gradle", "settings.gradle.kts"],
            Self::Maven | Self::CMake | Self::Make => &[],
        }
    }

    async fn recipe(self, folder: Folder<'_>) -> Option<Recipe> {
        match self {
            Self::Rust => Some(recipes::rust(folder).await),
            Self::Node => recipes::node(folder).await,
            Self::Python => super::python::recipe(folder).await,
            Self::Maven => Some(recipes::maven(folder).await),
            Self::Gradle => Some(recipes::gradle(folder).await),
            Self::CMake => Some(recipes::cmake(folder).await),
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

/// With a sentence for each thing that was guessed, or found and left out.
pub(super) async fn projects(tree: &Tree<'_>) -> (Vec<Project>, Vec<String>) {
    let may_contain_one = |path: &&str| {
        path.split('/').count() <= DEEPEST
            && path.split('/').all(|name| !name.starts_with('.') && !NOT_PROJECTS.contains(&name))
    };
    // A folder sorts before those in it.
    let below = tree.files.iter().filter_map(|file| Some(file.rsplit_once('/')?.0)).filter(may_contain_one);
    let paths: BTreeSet<&str> = below.chain([""]).collect();
    let (mut found, mut notes) = (Vec::<Project>::new(), Vec::new());
    for folder in paths.into_iter().map(|path| Folder { tree, path }) {
        use Toolchain::{CMake, Go, Gradle, Make, Maven, Node, Python, Rust};
        let unknown =
            folder.files().find(|file| !file.contains('/') && UNKNOWN.iter().any(|end| file.ends_with(end)));
        notes.extend(
            unknown.map(|file| {
                format!("Muster has no recipe for {}; add its setup and checks", folder.join(file))
            }),
        );
        for toolchain in [Rust, Node, Python, Go, Maven, Gradle, CMake, Make] {
            let above = || found.iter().filter(|other| Path::new(folder.path).starts_with(&other.folder));
            let is_covered = match toolchain {
                // Beside another toolchain, a Makefile mostly runs the same tests again.
                Make | CMake => above().next().is_some(),
                Gradle if above().any(|other| other.toolchain == Maven && other.folder == folder.path) => {
                    notes.extend(folder.has_any(Gradle.manifests()).then(|| {
                        format!("{} is beside a Gradle build, and Maven is a guess", folder.join("pom.xml"))
                    }));
                    true
                }
                _ => {
                    above().any(|other| other.toolchain == toolchain)
                        && !folder.has_any(toolchain.marks_of_its_own())
                }
            };
            let Some(manifest) = toolchain.manifests().iter().find(|name| !is_covered && folder.has(name))
            else {
                continue;
            };
            match toolchain.recipe(folder).await {
                Some(recipe) => found.push(Project { toolchain, folder: folder.path.to_owned(), recipe }),
                None => notes.push(format!(
                    "{} is left out, since it shows nothing to install or to run",
                    folder.join(manifest)
                )),
            }
        }
    }
    for project in &found {
        let has_no_check =
            project.recipe.checks.is_empty().then(|| "no test was found, so nothing checks it".to_owned());
        notes.extend(
            project
                .recipe
                .guesses
                .iter()
                .chain(&has_no_check)
                .map(|guess| format!("{}: {guess}", project.describe())),
        );
    }
    (found, notes)
}
