//! Each folder of a crate imports only from those before it, so no two import each other.

use crate::lab::files_under;
use crate::lab::release::PROJECT;
use std::path::Path;

const LAYERS: [(&str, &str); 4] = [
    ("common/src", "base git fleet network agent job config client json"),
    (
        "hub/src",
        "clock telemetry background storage access repos fleet publishing jobs nodes automation inbox api daemon test_servers tests",
    ),
    ("node/src", "base agent supervisor network workspace sandbox machine shell attempt daemon"),
    ("cli", "ui client views checkout local submit commands"),
];

/// The path within the folder of each Rust file, and its code without comments.
fn sources(folder: &str) -> Vec<(String, String)> {
    let root = Path::new(PROJECT).join(folder);
    let files =
        files_under(&root).into_iter().filter(|file| file.extension().is_some_and(|ending| ending == "rs"));
    let read = |file: std::path::PathBuf| {
        let text = std::fs::read_to_string(&file).unwrap();
        let code =
            text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
        (file.strip_prefix(&root).unwrap().display().to_string(), code)
    };
    files.map(read).collect()
}

/// The first word of each path that follows `prefix`, also within braces.
fn imported<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let word = |path: &'a str| {
        path.trim_start().split(|letter: char| !letter.is_alphanumeric() && letter != '_').next().unwrap()
    };
    let paths = code.split(prefix).skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.map(word).collect()
}

#[test]
fn no_folder_imports_from_a_later_one() {
    let mut upward = Vec::new();
    for (folder, layers) in LAYERS {
        let rank = |name: &str| layers.split(' ').position(|layer| layer == name);
        for (file, code) in
            sources(folder).iter().filter(|(file, _)| !["lib.rs", "main.rs"].contains(&file.as_str()))
        {
            let own = rank(file.split(['/', '.']).next().unwrap())
                .unwrap_or_else(|| panic!("{folder}/{file} is in no layer"));
            let depth = file.trim_end_matches("/mod.rs").split('/').count();
            let to_the_top = format!("use {}", "super::".repeat(depth));
            let names = [imported(code, "crate::"), imported(code, &to_the_top)].concat();
            let later = names.into_iter().filter(|name| *name != "test_servers" && rank(name) > Some(own));
            upward.extend(later.map(|name| format!("{folder}/{file} imports {name}")));
        }
    }
    assert!(upward.is_empty(), "{upward:#?}");
}

#[test]
fn no_command_imports_another() {
    let mut importers = sources("cli/commands");
    // A group's own file has what its commands share.
    let is_command = |name: &&str| name.starts_with(char::is_lowercase);
    let imports_one = |code: &str| {
        ["jobs", "repos", "fleet", "admin"]
            .iter()
            .any(|group| imported(code, &format!("commands::{group}::")).iter().any(is_command))
    };
    importers.retain(|(_, code)| imports_one(code));
    assert_eq!(Vec::from_iter(importers.into_iter().map(|(file, _)| file)), [""; 0]);
}

#[test]
fn in_the_hub_only_the_api_knows_grpc() {
    let mut users = sources("hub/src");
    users.retain(|(file, code)| code.contains("tonic::") && !file.starts_with("api/"));
    assert_eq!(Vec::from_iter(users.into_iter().map(|(file, _)| file)), [""; 0]);
}
