//! Finds where a result changes what judges it: the scripts and settings of its checks, and the tests.

use super::diff::path_of;
use super::{JobObjects, blocking};
use crate::repos::paths::Paths;
use anyhow::Result;
use figment::providers::{Format, Toml};
use git2::{Delta, Diff, Oid, Patch, Repository, Tree};
use muster_common::Error;
use muster_common::base::ids::CommitId;
use muster_common::base::text::quoted;
use muster_common::job::spec::{JobSpec, StepKind};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

const MAX_FILE_BYTES: usize = 1 << 20;
const MAX_SCRIPTS: usize = 100;
/// The word after one of these is a script, and not data.
const INTERPRETERS: [&str; 14] = [
    "sh", "bash", "dash", "zsh", "source", ".", "exec", "python", "python3", "node", "ruby", "perl", "php",
    "include",
];

/// Programs that run what their own files say, and those files as lines of a `.gitignore`.
#[rustfmt::skip]
const RUNNERS: &[(&[&str], &[&str])] = &[
    (&["make", "gmake", "(MAKE)"], &["Makefile", "GNUmakefile", "makefile", "*.mk"]),
    (&["just"], &["justfile", "Justfile", ".justfile"]),
    (&["task"], &["Taskfile.yml", "Taskfile.yaml"]),
    (&["rake"], &["Rakefile"]),
    (&["npm", "yarn", "pnpm", "bun"], &["package.json"]),
];

#[rustfmt::skip]
const SETTINGS: &[&str] = &[
    "/.muster.toml", "conftest.py", "pytest.ini", "pytest.toml", "tox.ini", "tox.toml", "noxfile.py", "setup.cfg", "mypy.ini", ".mypy.ini",
    "ruff.toml", ".ruff.toml", ".flake8", ".pylintrc", ".coveragerc", "pyrightconfig.json", "sitecustomize.py", "jest.config.*",
    "vitest.config.*", "playwright.config.*", "karma.conf.*", ".mocharc*", ".eslintrc*", "eslint.config.*", ".eslintignore",
    "biome.json*", "tsconfig*.json", "**/.cargo/config*", "clippy.toml", ".clippy.toml", "**/.config/nextest.toml", ".golangci.*",
    ".rspec", ".rubocop.yml", "phpunit.xml*", "gradlew", "mvnw", ".pre-commit-config.yaml",
];

/// Files that also list dependencies, and the parts of each that steer the checks.
#[rustfmt::skip]
const MANIFESTS: &[(&str, &[&str])] = &[
    ("package.json", &["/scripts", "/jest", "/mocha", "/ava", "/eslintConfig", "/workspaces"]),
    ("composer.json", &["/scripts"]),
    ("pyproject.toml", &[
        "/tool/pytest", "/tool/tox", "/tool/ruff", "/tool/mypy", "/tool/pyright", "/tool/pylint", "/tool/coverage", "/tool/poe",
        "/tool/hatch/envs", "/tool/pdm/scripts",
    ]),
    ("Cargo.toml", &[
        "/lints", "/test", "/lib/test", "/lib/doctest", "/lib/harness", "/package/autotests", "/workspace/lints",
        "/workspace/default-members", "/workspace/exclude",
    ]),
];

/// How a line starts that declares a test, and what a line holds that turns one off.
const DECLARATIONS: [&str; 10] = [
    "#[test]",
    "#[tokio::test",
    "def test",
    "async def test",
    "func Test",
    "it(",
    "it '",
    "it \"",
    "test(",
    "@Test",
];
#[rustfmt::skip]
const SKIPS: [&str; 16] = [
    "#[ignore", "mark.skip", "mark.xfail", "unittest.skip", "it.skip(", "test.skip(", "describe.skip(", "it.only(", "test.only(",
    "describe.only(", "t.Skip(", "@Disabled", "@Ignore", "skipTests", "test.skip>", "ignoreFailures",
];

/// A path, and what was done to it as words that follow "it".
pub(crate) type Edit = (String, String);

impl JobObjects {
    /// The edits since the commit that `to` and `other` have in common.
    pub(crate) async fn edited_checks(
        &self,
        spec: &JobSpec,
        other: &CommitId,
        to: &CommitId,
    ) -> Result<Vec<Edit>, Error> {
        let checks = spec.steps.iter().filter(|step| step.kind == StepKind::Check);
        let commands: Vec<_> =
            checks.map(|step| step.command.join(" ").trim_start_matches("sh -c ").to_owned()).collect();
        let (objects, other, to) = (self.clone(), other.oid(), to.oid());
        blocking(move || {
            let repository = objects.open()?;
            find(&repository, &commands, repository.merge_base(other, to).unwrap_or(other), to)
        })
        .await
    }
}

fn text(repository: &Repository, blob: Oid) -> Option<String> {
    let is_small = repository.odb().ok()?.read_header(blob).ok()?.0 <= MAX_FILE_BYTES;
    Some(
        String::from_utf8_lossy(repository.find_blob(blob).ok().filter(|_| is_small)?.content()).into_owned(),
    )
}

fn find(repository: &Repository, commands: &[String], from: Oid, to: Oid) -> Result<Vec<Edit>> {
    let (before, after) = (repository.find_commit(from)?.tree()?, repository.find_commit(to)?.tree()?);
    let mut options = git2::DiffOptions::new();
    let mut diff = repository.diff_tree_to_tree(
        Some(&before),
        Some(&after),
        Some(options.max_size(MAX_FILE_BYTES as i64).context_lines(0)),
    )?;
    diff.find_similar(Some(git2::DiffFindOptions::new().renames(true)))?;
    let (scripts, runner_files) = scripts_of(repository, &before, commands);
    let (settings, tests) = (Paths::of(SETTINGS.iter().copied().chain(runner_files)), Paths::tests());
    let mut edits = Vec::new();
    for delta in diff.deltas() {
        let (old, new) = (path_of(delta.old_file()), path_of(delta.new_file()));
        let steers_checks =
            |path: &String| match MANIFESTS.iter().find(|(name, _)| path.rsplit('/').next() == Some(name)) {
                Some((name, parts)) => {
                    let [old, new] = [delta.old_file(), delta.new_file()]
                        .map(|file| manifest(name, text(repository, file.id())));
                    parts.iter().any(|part| old.pointer(part) != new.pointer(part))
                }
                None => scripts.contains(path) || settings.contains(path),
            };
        if tests.contains(&old) && (delta.status() == Delta::Deleted || !tests.contains(&new)) {
            edits.push((old.clone(), format!("deletes the test {}", quoted(&old))));
        } else if let Some(path) =
            [old, new].into_iter().find(|path| !commands.is_empty() && steers_checks(path))
        {
            edits.push((path.clone(), format!("changes {}, which the checks run or read", quoted(&path))));
        }
    }
    let named = BTreeSet::from_iter(edits.iter().map(|(path, _)| path.clone()));
    let within_files: Vec<_> =
        edited_tests(&diff)?.into_iter().filter(|(path, _)| !named.contains(path)).collect();
    Ok([edits, within_files].concat())
}

fn manifest(name: &str, text: Option<String>) -> Value {
    let text = text.unwrap_or_default();
    if name.ends_with(".json") {
        serde_json::from_str(&text).unwrap_or_default()
    } else {
        Toml::from_str(&text).unwrap_or_default()
    }
}

/// The scripts that the commands run, and those that these run in turn. With them come the patterns of the runners' files.
fn scripts_of(
    repository: &Repository,
    tree: &Tree<'_>,
    commands: &[String],
) -> (BTreeSet<String>, BTreeSet<&'static str>) {
    let read = |path: &str| text(repository, tree.get_path(path.as_ref()).ok()?.id());
    let (mut scripts, mut runner_files, mut pending) = (BTreeSet::new(), BTreeSet::new(), commands.to_vec());
    while let Some(code) = pending.pop().filter(|_| scripts.len() < MAX_SCRIPTS) {
        for command in code.split(['\n', ';', '&', '|', '"', '\'', '`']) {
            let mut is_program = true;
            for word in command
                .split_whitespace()
                .map(|word| word.trim_start_matches(['@', '$']))
                .filter(|word| !word.starts_with('-') && !word.contains('='))
            {
                for file in RUNNERS
                    .iter()
                    .filter(|(programs, _)| programs.contains(&word))
                    .flat_map(|(_, files)| *files)
                {
                    pending.extend(runner_files.insert(*file).then(|| read(file)).flatten());
                }
                let path = word.trim_start_matches("./");
                if is_program
                    && !scripts.contains(path)
                    && let Some(script) = read(path)
                {
                    scripts.insert(path.to_owned());
                    pending.push(script);
                }
                is_program = INTERPRETERS.contains(&word);
            }
        }
    }
    (scripts, runner_files)
}

/// Tests that were taken out of a file and put in no other, and tests that were turned off.
fn edited_tests(diff: &Diff<'_>) -> Result<BTreeSet<Edit>> {
    let mut lines = BTreeMap::<String, (i64, BTreeSet<(char, String)>)>::new();
    for (index, delta) in diff.deltas().enumerate() {
        let Some(patch) = Patch::from_diff(diff, index)? else { continue };
        for hunk in 0..patch.num_hunks() {
            for line in (0..patch.num_lines_in_hunk(hunk)?).map(|line| patch.line_in_hunk(hunk, line)) {
                let line = line?;
                let text = String::from_utf8_lossy(line.content().trim_ascii());
                if DECLARATIONS.iter().any(|start| text.starts_with(start))
                    || SKIPS.iter().any(|skip| text.contains(skip))
                {
                    // A test whose parameters have changed is the same test.
                    let name = if text.contains("def ") || text.starts_with("func ") {
                        text.split('(').next().unwrap_or_default()
                    } else {
                        &text
                    };
                    let (balance, places) = lines.entry(name.to_owned()).or_default();
                    *balance += if line.origin() == '+' { 1 } else { -1 };
                    places.insert((line.origin(), path_of(delta.new_file())));
                }
            }
        }
    }
    let mut edits = BTreeSet::new();
    for (text, (balance, places)) in lines {
        let (origin, what) = match SKIPS.iter().any(|skip| text.contains(skip)) {
            true if balance > 0 => ('+', "turns a test off in"),
            false if balance < 0 => ('-', "deletes a test from"),
            _ => continue,
        };
        edits.extend(
            places
                .into_iter()
                .filter(|place| place.0 == origin)
                .map(|(_, path)| (path.clone(), format!("{what} {}", quoted(&path)))),
        );
    }
    Ok(edits)
}
