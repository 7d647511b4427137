//! How each kind of project is set up, checked and kept warm. Setup builds too, since caches are saved after it.

use super::tree::Folder;
use serde_json::Value;
use toml_edit::{DocumentMut, Item};

pub(super) const MAKEFILES: [&str; 3] = ["GNUmakefile", "makefile", "Makefile"];
pub(super) const NODE_LOCKFILES: [&str; 4] =
    ["pnpm-lock.yaml", "yarn.lock", "package-lock.json", "npm-shrinkwrap.json"];
const REQUIREMENTS: [&str; 4] =
    ["requirements.txt", "requirements-dev.txt", "requirements-test.txt", "dev-requirements.txt"];

/// Its commands run in the project's folder.
#[derive(Default)]
pub(super) struct Recipe {
    pub tool: &'static str,
    pub setup: Vec<String>,
    pub checks: Vec<String>,
    pub caches: Vec<String>,
    /// Build folders that git does not ignore, so that they cannot be cached.
    pub unignored: Vec<String>,
}

impl Recipe {
    fn new(tool: &'static str, caches_in_home: &[&str]) -> Self {
        Self {
            tool,
            caches: caches_in_home.iter().map(|cache| format!("~/{cache}")).collect(),
            ..Self::default()
        }
    }

    async fn cache(&mut self, folder: Folder<'_>, name: &str) {
        let list = if folder.ignores(name).await { &mut self.caches } else { &mut self.unignored };
        list.push(folder.join(name));
    }
}

pub(super) async fn rust(folder: Folder<'_>) -> Recipe {
    let mut recipe = Recipe::new("cargo", &[".cargo"]);
    let locked = if folder.has("Cargo.lock") { " --locked" } else { "" };
    recipe.setup = vec![format!("cargo fetch{locked}"), format!("cargo test --workspace{locked} --no-run")];
    if folder.has_any(&["rustfmt.toml", ".rustfmt.toml"]) {
        recipe.checks.push("cargo fmt --all --check".to_owned());
    }
    if folder.has_any(&["clippy.toml", ".clippy.toml"]) {
        recipe.checks.push(format!("cargo clippy --workspace{locked} --all-targets -- -D warnings"));
    }
    recipe.checks.push(format!("cargo test --workspace{locked}"));
    recipe.cache(folder, "target").await;
    recipe
}

pub(super) async fn node(folder: Folder<'_>) -> Option<Recipe> {
    let package: Value = serde_json::from_str(&folder.read("package.json").await).ok()?;
    let (named, version) =
        package["packageManager"].as_str().and_then(|text| text.split_once('@')).unwrap_or_default();
    let uses = |tool: &str, lockfile: &str| named == tool || (named.is_empty() && folder.has(lockfile));
    let if_locked = |lockfile: &str, flag: &'static str| if folder.has(lockfile) { flag } else { "" };
    let (mut recipe, install) = if uses("pnpm", "pnpm-lock.yaml") {
        let flag = if_locked("pnpm-lock.yaml", " --frozen-lockfile");
        (Recipe::new("pnpm", &[".local/share/pnpm", ".cache/node"]), format!("pnpm install{flag}"))
    } else if uses("yarn", "yarn.lock") {
        let is_classic = version.starts_with("1.") || (version.is_empty() && !folder.has(".yarnrc.yml"));
        let (flag, store) =
            if is_classic { (" --frozen-lockfile", ".cache/yarn") } else { (" --immutable", ".yarn") };
        (
            Recipe::new("yarn", &[store, ".cache/node"]),
            format!("yarn install{}", if_locked("yarn.lock", flag)),
        )
    } else {
        let is_locked = folder.has_any(&["package-lock.json", "npm-shrinkwrap.json"]);
        let install = if is_locked { "ci" } else { "install --no-package-lock" };
        (
            Recipe::new("npm", &[".npm"]),
            format!("npm {install} --prefer-offline --no-audit --no-update-notifier"),
        )
    };
    recipe.cache(folder, "node_modules").await;
    if install.starts_with("npm ci") {
        // It begins by deleting that folder.
        recipe.caches.retain(|cache| !cache.ends_with("node_modules"));
    }
    recipe.setup.push(install);
    for name in ["lint", "typecheck", "build", "test"] {
        // `npm init` writes a test that only fails.
        if package["scripts"][name].as_str().is_some_and(|script| !script.contains("no test specified")) {
            // Some test runners otherwise wait for changes.
            let once = if name == "test" { "CI=true " } else { "" };
            recipe.checks.push(format!("{once}{} run {name}", recipe.tool));
        }
    }
    Some(recipe)
}

pub(super) async fn python(folder: Folder<'_>) -> Option<Recipe> {
    let mut mentions = folder.read("pyproject.toml").await;
    let project: DocumentMut = mentions.parse().unwrap_or_default();
    let requirements: Vec<_> = REQUIREMENTS.into_iter().filter(|file| folder.has(file)).collect();
    for file in requirements.iter().chain(&["setup.py", "setup.cfg"]) {
        mentions += &folder.read(file).await;
    }
    let is_package =
        project.contains_key("project") || project.contains_key("build-system") || folder.has("setup.py");
    if !is_package && requirements.is_empty() {
        return None;
    }
    let is_test = |file: &str| {
        let name = file.rsplit('/').next().unwrap_or(file);
        (name.starts_with("test_") && name.ends_with(".py")) || name.ends_with("_test.py")
    };
    // pytest runs the tests of unittest too.
    let checks =
        [("ruff", " check .", mentions.contains("ruff")), ("pytest", "", folder.files().any(is_test))];
    let checks: Vec<_> = checks.into_iter().filter(|(.., is_used)| *is_used).collect();
    let extras = project.get("project").and_then(|project| project.get("optional-dependencies"));
    let has_extra =
        |name: &&str| extras.and_then(Item::as_table_like).is_some_and(|table| table.contains_key(name));
    let extras: Vec<_> = ["dev", "test", "tests"].into_iter().filter(has_extra).collect();

    let mut recipe;
    let programs = if folder.has("uv.lock") {
        recipe = Recipe::new("uv", &[".cache/uv", ".local/share/uv"]);
        let extras: String = extras.iter().map(|extra| format!(" --extra {extra}")).collect();
        recipe.setup.push(format!("uv sync --locked{extras}"));
        let unlisted = checks.iter().filter(|(tool, ..)| !mentions.contains(tool));
        recipe.setup.extend(unlisted.map(|(tool, ..)| format!("uv pip install {tool}")));
        // uv has git ignore it in any case.
        recipe.caches.extend(folder.ignores(".venv").await.then(|| folder.join(".venv")));
        "uv run --no-sync ".to_owned()
    } else {
        recipe = Recipe::new("pip", &[".cache/pip"]);
        let venv = if folder.ignores(".venv").await {
            recipe.caches.push(folder.join(".venv"));
            ".venv".to_owned()
        } else {
            recipe.caches.push("~/.venvs".to_owned());
            let name = folder.join("venv").replace(|c: char| !c.is_ascii_alphanumeric(), "-");
            format!("~/.venvs/{name}")
        };
        let mut wanted: Vec<_> = requirements.iter().map(|file| format!("-r {file}")).collect();
        if is_package {
            wanted.push(if extras.is_empty() {
                "-e .".to_owned()
            } else {
                format!("-e '.[{}]'", extras.join(","))
            });
        }
        wanted.extend(checks.iter().map(|(tool, ..)| (*tool).to_owned()));
        recipe.setup = vec![
            format!("python3 -m venv {venv}"),
            format!("{venv}/bin/pip install --disable-pip-version-check {}", wanted.join(" ")),
        ];
        format!("{venv}/bin/python -m ")
    };
    recipe.checks =
        checks.iter().map(|(tool, arguments, _)| format!("{programs}{tool}{arguments}")).collect();
    Some(recipe)
}

pub(super) fn go() -> Recipe {
    Recipe {
        // Go otherwise makes the folders of its modules read-only.
        setup: vec!["go mod download -modcacherw".to_owned(), "go build -o /dev/null ./...".to_owned()],
        checks: vec!["go vet ./...".to_owned(), "go test ./...".to_owned()],
        ..Recipe::new("go", &["go/pkg/mod", ".cache/go-build"])
    }
}

/// Only well-known targets: the first one may do anything.
pub(super) async fn make(folder: Folder<'_>) -> Option<Recipe> {
    let text = folder.read(MAKEFILES.into_iter().find(|name| folder.has(name))?).await;
    let rules =
        text.lines().filter(|line| !line.starts_with(['\t', '#'])).filter_map(|line| line.split_once(':'));
    let targets: Vec<_> = rules
        .filter(|(names, rest)| !names.contains('=') && !rest.trim_start_matches(':').starts_with('='))
        .flat_map(|(names, _)| names.split_whitespace())
        .collect();
    let first_of =
        |names: &[&str]| names.iter().find(|name| targets.contains(name)).map(|name| format!("make {name}"));
    let mut recipe = Recipe::new("make", &[]);
    recipe.setup.extend([first_of(&["deps", "setup"]), first_of(&["build", "all"])].into_iter().flatten());
    recipe.checks.extend([first_of(&["lint"]), first_of(&["test", "check"])].into_iter().flatten());
    recipe.caches.extend(folder.ignores("build").await.then(|| folder.join("build")));
    Some(recipe).filter(|recipe| !recipe.setup.is_empty() || !recipe.checks.is_empty())
}
