//! How each kind of project is set up, checked and kept warm. Setup builds too, since caches are saved after it.

use super::tree::Folder;
use serde_json::Value;

pub(super) const MAKEFILES: [&str; 3] = ["GNUmakefile", "makefile", "Makefile"];
pub(super) const NODE_LOCKFILES: [&str; 6] =
    ["bun.lock", "bun.lockb", "pnpm-lock.yaml", "yarn.lock", "package-lock.json", "npm-shrinkwrap.json"];

/// Its commands run in the project's folder.
#[derive(Default)]
pub(super) struct Recipe {
    pub tool: &'static str,
    pub setup: Vec<String>,
    pub checks: Vec<String>,
    pub caches: Vec<String>,
    /// Build folders that git does not ignore, so that they cannot be cached.
    pub unignored: Vec<String>,
    /// Its test reports, from the top of the tree.
    pub artifacts: Vec<String>,
    /// The programs that it needs beside `tool`.
    pub other_tools: &'static [&'static str],
    /// Each is a clause about a choice that the files left open.
    pub guesses: Vec<String>,
}

impl Recipe {
    pub(super) fn new(tool: &'static str, caches_in_home: &[&str]) -> Self {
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
    let (mut recipe, install) = if uses("bun", "bun.lock") || uses("bun", "bun.lockb") {
        let flag = if folder.has_any(&["bun.lock", "bun.lockb"]) { " --frozen-lockfile" } else { "" };
        (Recipe::new("bun", &[".bun/install/cache"]), format!("bun install{flag}"))
    } else if uses("pnpm", "pnpm-lock.yaml") {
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
    let lockfiles: Vec<_> = NODE_LOCKFILES.into_iter().filter(|name| folder.has(name)).collect();
    match &lockfiles[..] {
        _ if !named.is_empty() => {}
        [] => recipe.guesses.push("it has no lockfile and no `packageManager`, so npm is a guess".to_owned()),
        [_] => {}
        several => {
            recipe.guesses.push(format!("it has {}, so {} is a guess", several.join(" and "), recipe.tool))
        }
    }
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
    let has_tests = || folder.files().any(|file| [".test.", ".spec."].iter().any(|mark| file.contains(mark)));
    if recipe.tool == "bun" && package["scripts"]["test"].is_null() && has_tests() {
        recipe.checks.push("bun test".to_owned());
    }
    Some(recipe)
}

/// The build tool's wrapper, if the project has one, which needs only Java.
fn for_java(folder: Folder<'_>, tool: &'static str, wrapper: &str, cache: &str) -> (Recipe, String) {
    match folder.has(wrapper) {
        // Git may have it without its mode.
        true => (
            Recipe {
                other_tools: &["java"],
                ..Recipe::new(if tool == "mvn" { "mvnw" } else { "gradlew" }, &[cache])
            },
            format!("sh {wrapper}"),
        ),
        false => (Recipe::new(tool, &[cache]), tool.to_owned()),
    }
}

pub(super) async fn maven(folder: Folder<'_>) -> Recipe {
    let (mut recipe, maven) = for_java(folder, "mvn", "mvnw", ".m2");
    recipe.setup.push(format!("{maven} -B -ntp test-compile"));
    recipe.checks.push(format!("{maven} -B -ntp test"));
    recipe.artifacts.push(folder.join("**/target/surefire-reports/TEST-*.xml"));
    recipe.unignored.extend((!folder.ignores("target").await).then(|| folder.join("target")));
    recipe
}

pub(super) async fn gradle(folder: Folder<'_>) -> Recipe {
    let (mut recipe, gradle) = for_java(folder, "gradle", "gradlew", ".gradle");
    recipe.setup.push(format!("{gradle} --no-daemon testClasses"));
    recipe.checks.push(format!("{gradle} --no-daemon test"));
    recipe.artifacts.push(folder.join("**/build/test-results/**/TEST-*.xml"));
    for name in ["build", ".gradle"] {
        recipe.unignored.extend((!folder.ignores(name).await).then(|| folder.join(name)));
    }
    recipe
}

pub(super) async fn cmake(folder: Folder<'_>) -> Recipe {
    let mut recipe = Recipe::new("cmake", &[]);
    // A folder that git does not ignore would be in every result.
    let build = match folder.ignores("build").await {
        true => "build".to_owned(),
        false => format!(
            "~/.builds/{}",
            folder.join("build").replace(|character: char| !character.is_ascii_alphanumeric(), "-")
        ),
    };
    recipe.caches.push(if build == "build" { folder.join("build") } else { "~/.builds".to_owned() });
    recipe.setup = vec![format!("cmake -S . -B {build}"), format!("cmake --build {build}")];
    recipe.checks.push(format!("cmake --build {build}"));
    let lists = folder.read("CMakeLists.txt").await.to_lowercase();
    match ["enable_testing", "ctest"].iter().any(|word| lists.contains(word)) {
        true => recipe.checks.push(format!("ctest --test-dir {build} --output-on-failure --no-tests=error")),
        false => recipe.guesses.push("it enables no tests, so its check only builds".to_owned()),
    }
    recipe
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
