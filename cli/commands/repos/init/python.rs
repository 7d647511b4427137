//! How a Python project is set up and checked: with uv, with Poetry or with pip.

use super::recipes::Recipe;
use super::tree::Folder;
use toml_edit::{DocumentMut, Item};

const REQUIREMENTS: [&str; 4] =
    ["requirements.txt", "requirements-dev.txt", "requirements-test.txt", "dev-requirements.txt"];
const FOR_TESTS: [&str; 4] = ["dev", "test", "tests", "testing"];

fn at<'a>(project: &'a DocumentMut, path: &[&str]) -> Option<&'a Item> {
    path.iter().try_fold(project.as_item(), |item, key| item.get(key))
}

/// Those of the table's keys that usually name what the tests need.
fn for_tests(project: &DocumentMut, table: &[&str]) -> Vec<&'static str> {
    FOR_TESTS.into_iter().filter(|name| at(project, &[table, &[name]].concat()).is_some()).collect()
}

pub(super) async fn recipe(folder: Folder<'_>) -> Option<Recipe> {
    let mut mentions = folder.read("pyproject.toml").await;
    let project: DocumentMut = mentions.parse().unwrap_or_default();
    let requirements: Vec<_> = REQUIREMENTS.into_iter().filter(|file| folder.has(file)).collect();
    for file in requirements.iter().chain(&["setup.py", "setup.cfg"]) {
        mentions += &folder.read(file).await;
    }
    let (uses_uv, is_package) = (
        folder.has("uv.lock"),
        project.contains_key("project") || project.contains_key("build-system") || folder.has("setup.py"),
    );
    let uses_poetry = !uses_uv && (folder.has("poetry.lock") || at(&project, &["tool", "poetry"]).is_some());
    if !is_package && !uses_uv && !uses_poetry && requirements.is_empty() {
        return None;
    }
    // A folder with a lockfile of its own is a project of its own, whose tests need its packages.
    let locked =
        folder.files().filter_map(|file| file.strip_suffix("/uv.lock").or(file.strip_suffix("/poetry.lock")));
    let others: Vec<_> = locked.collect();
    let is_test = |file: &str| {
        let name = file.rsplit('/').next().unwrap_or(file);
        let is_own = !others.iter().any(|other| std::path::Path::new(file).starts_with(other));
        is_own && ((name.starts_with("test_") && name.ends_with(".py")) || name.ends_with("_test.py"))
    };
    let ignored: String = others
        .iter()
        .filter_map(|other| Some(format!(" --ignore {}", shlex::try_quote(other).ok()?)))
        .collect();
    // pytest runs the tests of unittest too.
    let checks = [
        ("ruff", " check .".to_owned(), mentions.contains("ruff")),
        ("pytest", ignored, folder.files().any(is_test)),
    ];
    let checks: Vec<_> = checks.into_iter().filter(|(.., is_used)| *is_used).collect();
    let unlisted: Vec<_> =
        checks.iter().map(|(tool, ..)| *tool).filter(|tool| !mentions.contains(tool)).collect();
    let (extras, groups) = (
        for_tests(&project, &["project", "optional-dependencies"]),
        for_tests(&project, &["dependency-groups"]),
    );
    let flags =
        |flag: &str, names: &[&str]| names.iter().map(|name| format!(" {flag} {name}")).collect::<String>();

    let mut recipe;
    let programs = if uses_uv {
        recipe = Recipe::new("uv", &[".cache/uv", ".local/share/uv"]);
        let members =
            if at(&project, &["tool", "uv", "workspace"]).is_some() { " --all-packages" } else { "" };
        let groups: Vec<_> = groups.into_iter().filter(|group| *group != "dev").collect();
        recipe.setup.push(format!(
            "uv sync --locked{members}{}{}",
            flags("--extra", &extras),
            flags("--group", &groups)
        ));
        recipe.setup.extend(unlisted.iter().map(|tool| format!("uv pip install {tool}")));
        // uv has git ignore it in any case.
        recipe.caches.extend(folder.ignores(".venv").await.then(|| folder.join(".venv")));
        "uv run --no-sync ".to_owned()
    } else if uses_poetry {
        recipe = Recipe::new("poetry", &[".cache/pypoetry"]);
        let is_optional = |group: &&str| {
            at(&project, &["tool", "poetry", "group", group, "optional"]).and_then(Item::as_bool)
                == Some(true)
        };
        let optional: Vec<_> = FOR_TESTS.into_iter().filter(is_optional).collect();
        recipe.setup.push(format!(
            "poetry install --no-interaction{}{}",
            flags("--extras", &extras),
            flags("--with", &optional)
        ));
        recipe.setup.extend(unlisted.iter().map(|tool| format!("poetry run pip install {tool}")));
        "poetry run ".to_owned()
    } else {
        recipe = Recipe { other_tools: &["python3"], ..Recipe::new("pip", &[".cache/pip"]) };
        let venv = if folder.ignores(".venv").await {
            recipe.caches.push(folder.join(".venv"));
            ".venv".to_owned()
        } else {
            recipe.caches.push("~/.venvs".to_owned());
            format!(
                "~/.venvs/{}",
                folder.join("venv").replace(|character: char| !character.is_ascii_alphanumeric(), "-")
            )
        };
        let mut wanted: Vec<_> = requirements.iter().map(|file| format!("-r {file}")).collect();
        if is_package {
            wanted.push(if extras.is_empty() {
                "-e .".to_owned()
            } else {
                format!("-e '.[{}]'", extras.join(","))
            });
        }
        // Only a recent pip reads dependency groups, so their packages are written out.
        let listed = groups
            .iter()
            .filter_map(|group| at(&project, &["dependency-groups", group])?.as_array())
            .flatten();
        wanted.extend(
            listed.filter_map(|package| Some(shlex::try_quote(package.as_str()?).ok()?.into_owned())),
        );
        wanted.extend(checks.iter().map(|(tool, ..)| (*tool).to_owned()));
        recipe.setup = vec![
            format!("python3 -m venv {venv}"),
            format!("{venv}/bin/pip install --disable-pip-version-check {}", wanted.join(" ")),
        ];
        format!("{venv}/bin/python -m ")
    };
    recipe.guesses.extend(
        unlisted
            .iter()
            .map(|tool| format!("it does not name {tool}, so that is a guess from the names of its files")),
    );
    recipe.checks =
        checks.iter().map(|(tool, arguments, _)| format!("{programs}{tool}{arguments}")).collect();
    Some(recipe)
}
