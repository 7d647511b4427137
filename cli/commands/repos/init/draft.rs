//! The text of a new `.muster.toml`.

use super::detect::{Project, Toolchain};
use muster_common::job::cache::CachePath;
use muster_common::job::service::Service;
use muster_common::job::tools::TOOLS;
use std::collections::BTreeSet;

/// Their steps and caches are within what one job may have.
const MAX_PROJECTS: usize = 8;

/// What the fleet can do with an image.
pub(super) enum Image {
    Given(String),
    Usable,
    Unusable,
}

pub(super) fn write(projects: &[Project], image: Image, services: &[Service], notes: &[String]) -> String {
    let runs_containers = !matches!(image, Image::Unusable);
    let (projects, left_out) = projects.split_at(projects.len().min(MAX_PROJECTS));
    let found = |projects: &[Project]| projects.iter().map(Project::describe).collect::<Vec<_>>().join(", ");
    let mut text =
        "# Defaults for this repository's Muster jobs. After a change, `muster init` tries them again.\n"
            .to_owned();
    if !projects.is_empty() {
        text += &format!("# Found: {}.\n", found(projects));
    }
    if !left_out.is_empty() {
        text += &format!("# Left out, to keep within a job's number of steps: {}.\n", found(left_out));
    }
    text.extend(notes.iter().map(|note| format!("# Note: {}.\n", muster_common::base::text::one_line(note))));
    text += &image_lines(projects, image);

    text += "\n# Prepares each job's tree. Caches are saved after these steps, so they should build too.\n";
    text += &list("setup", steps(projects, |project| &project.recipe.setup), "make deps");
    text += "\n# Judge an agent's work, in a fresh tree. They run in a sandbox, with no Docker and none of your logins.\n";
    text += &list("checks", steps(projects, |project| &project.recipe.checks), "make test");
    text +=
        "\n# Each job starts with its own copy of these: folders that git ignores, or in the job's home.\n";
    for folder in projects.iter().flat_map(|project| &project.recipe.unignored) {
        text += &format!("# Add {folder}/ to .gitignore, and then here.\n");
    }
    let caches = projects.iter().flat_map(|project| &project.recipe.caches);
    let caches: BTreeSet<_> = caches.filter(|cache| cache.parse::<CachePath>().is_ok()).cloned().collect();
    text += &list("caches", Vec::from_iter(caches), "build");
    text += "\n# These files come back from each step, and the JUnit reports among them are counted.\n";
    let reports = projects.iter().flat_map(|project| project.recipe.artifacts.clone());
    text += &list(
        "artifacts",
        reports.filter(|pattern| muster_common::job::artifact::pattern(pattern).is_ok()).collect(),
        "test-results/**",
    );
    text += "\n# How often failed checks go back to the agent, and the most that a job may cost, in dollars.\n# fix = 2\n# max_cost = 5\n";
    if !services.is_empty() {
        text +=
            "\n# These run beside each job, on its localhost. An image needs a node that runs containers.";
        let lines = services.iter().map(service_lines).collect::<String>();
        text += &if runs_containers { lines } else { lines.trim_end().replace('\n', "\n# ") + "\n" };
    }
    text
}

fn service_lines(Service { name, image, command, entrypoint, env, ready, after, .. }: &Service) -> String {
    let is_bare = name.chars().all(|character| character.is_ascii_alphanumeric() || "_-".contains(character));
    let mut text = format!(
        "\n[services.{}]\nimage = {}\n",
        if is_bare { name.clone() } else { string(name) },
        string(image.as_deref().unwrap_or_default())
    );
    for (key, words) in [("entrypoint", entrypoint), ("command", command), ("ready", ready), ("after", after)]
    {
        text += &match &words[..] {
            [] => continue,
            [shell, flag, line] if shell == "sh" && flag == "-c" && key != "entrypoint" => {
                format!("{key} = {}\n", string(line))
            }
            words => {
                format!("{key} = [{}]\n", Vec::from_iter(words.iter().map(|word| string(word))).join(", "))
            }
        };
    }
    let variables: Vec<_> =
        env.iter().map(|(name, value)| format!("{} = {}", string(name), string(value))).collect();
    text + &if env.is_empty() { String::new() } else { format!("env = {{ {} }}\n", variables.join(", ")) }
}

fn image_lines(projects: &[Project], image: Image) -> String {
    let images: BTreeSet<_> = projects
        .iter()
        .map(
            |project| {
                if project.recipe.tool == "bun" { Some("oven/bun:1") } else { project.toolchain.image() }
            },
        )
        .collect();
    // The makers' images have none of these.
    let lacks_tool =
        projects.iter().any(|project| ["uv", "poetry", "pnpm", "yarn"].contains(&project.recipe.tool));
    let fitting = images.first().copied().flatten().filter(|_| images.len() == 1 && !lacks_tool);
    let example = fitting.unwrap_or("example.com/team/tools:1");
    let (why, name, mark) = match (&image, fitting) {
        (Image::Given(name), _) => ("Jobs run in a container of this image.", name.as_str(), ""),
        (Image::Usable, Some(name)) => ("Jobs run in a container of this image.", name, ""),
        (Image::Usable, None) => {
            ("Jobs get their node's own image. If that lacks a tool, name one that has all.", example, "# ")
        }
        (Image::Unusable, _) => {
            ("Jobs use their node's own tools. An image needs a node that runs containers.", example, "# ")
        }
    };
    let mut text = format!("\n# {why}\n{mark}image = {}\n", string(name));
    let moved = [
        (Toolchain::Rust, "CARGO_HOME = \"/job/home/.cargo\""),
        (Toolchain::Go, "GOPATH = \"/job/home/go\""),
        (Toolchain::Maven, "MAVEN_CONFIG = \"\""),
    ];
    let is_used =
        |(toolchain, _): &(Toolchain, &str)| projects.iter().any(|project| project.toolchain == *toolchain);
    let moved: Vec<_> = moved.into_iter().filter(is_used).map(|(_, variable)| variable).collect();
    if !moved.is_empty() {
        text += &format!(
            "# An image keeps downloads where a job cannot write.\n{mark}env = {{ {} }}\n",
            moved.join(", ")
        );
    }
    let tools =
        projects.iter().flat_map(|project| project.recipe.other_tools.iter().chain([&project.recipe.tool]));
    let tools: BTreeSet<_> = tools.filter(|tool| TOOLS.contains(tool)).map(|tool| string(tool)).collect();
    if !tools.is_empty() && !mark.is_empty() {
        text += &format!(
            "# Jobs go only to nodes that have these.\ntools = [{}]\n",
            Vec::from_iter(tools).join(", ")
        );
    }
    text
}

fn steps(projects: &[Project], of: impl Fn(&Project) -> &Vec<String>) -> Vec<String> {
    let mut lines = Vec::new();
    for project in projects {
        let folder = format!("{}{}", if project.folder.starts_with('-') { "./" } else { "" }, project.folder);
        let way_in = match shlex::try_quote(&folder) {
            Ok(quoted) if !folder.is_empty() => format!("cd {quoted} && "),
            _ => String::new(),
        };
        lines.extend(of(project).iter().map(|command| format!("{way_in}{command}")));
    }
    lines
}

fn list(key: &str, items: Vec<String>, example: &str) -> String {
    if items.is_empty() {
        return format!("# {key} = [{}]\n", string(example));
    }
    let lines: String = items.iter().map(|item| format!("  {},\n", string(item))).collect();
    format!("{key} = [\n{lines}]\n")
}

/// Without control characters, JSON's strings are TOML's.
fn string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

#[cfg(test)]
mod tests {
    use super::super::recipes;
    use super::*;
    use muster_common::config::job_file::RepositoryDefaults;
    use muster_common::job::spec::JobSpec;

    fn trial(folders: &[&str], image: Image) -> JobSpec {
        let project = |folder: &&str| Project {
            toolchain: Toolchain::Go,
            folder: (*folder).to_owned(),
            recipe: recipes::go(),
        };
        let text = write(&folders.iter().map(project).collect::<Vec<_>>(), image, &[], &[]);
        RepositoryDefaults::read(text.as_bytes(), &Default::default()).unwrap().trial(&[])
    }

    #[test]
    fn an_image_is_named_only_where_it_can_run() {
        let (with, without) = (trial(&[""], Image::Usable), trial(&[""], Image::Unusable));
        assert_eq!(
            (with.image.as_deref(), with.env["GOPATH"].as_str()),
            (Toolchain::Go.image(), "/job/home/go")
        );
        assert_eq!((without.image, without.env.len()), (None, 0));
        assert_eq!(trial(&[], Image::Usable).image, None);
        let mut recipe = recipes::go();
        recipe.tool = "yarn";
        let with_yarn = [Project { toolchain: Toolchain::Node, folder: String::new(), recipe }];
        assert!(!write(&with_yarn, Image::Usable, &[], &[]).contains("node:lts"));
    }

    #[test]
    fn any_number_of_projects_makes_a_valid_job() {
        assert_eq!(trial(&["a"; 100], Image::Unusable).check(), Ok(()));
    }
}
