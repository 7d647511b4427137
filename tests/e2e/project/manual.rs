//! The manual, held against the program and the tests.

use crate::lab::release::PROJECT;
use crate::lab::{Lab, Machine, entries, files_under};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

fn pages() -> Vec<(PathBuf, String)> {
    let files = [entries(PROJECT.as_ref()), files_under(&Path::new(PROJECT).join("docs"))].concat();
    let pages = files.into_iter().filter(|file| file.extension().is_some_and(|ending| ending == "md"));
    pages.map(|page| (page.clone(), fs::read_to_string(page).unwrap())).collect()
}

/// Each line of a fenced block, and each span between backticks.
fn code_in(page: &str) -> Vec<String> {
    let pieces = page.split("```").enumerate().flat_map(|(place, part)| match place % 2 {
        0 => part.split('`').skip(1).step_by(2).map(|span| span.replace('\n', " ")).collect::<Vec<_>>(),
        _ => part.replace("\\\n", " ").lines().map(str::to_owned).collect(),
    });
    pieces.collect()
}

/// What `--help` says of one command.
struct Help {
    commands: BTreeSet<String>,
    flags: BTreeSet<String>,
}

fn read_help(machine: &Machine, path: &str, all: &mut BTreeMap<String, Help>) {
    let text = machine.ok(&[path.split(' ').skip(1).collect(), vec!["--help"]].concat());
    let parts = text.split("\n\n").filter_map(|part| part.split_once(":\n"));
    let lists = parts.filter(|(head, _)| head.starts_with("Commands") || *head == "Everyday commands");
    let listed = lists.flat_map(|(_, list)| list.lines());
    let names =
        listed.filter(|line| !line.starts_with("   ")).filter_map(|line| line.split_whitespace().next());
    let commands: BTreeSet<_> = names.filter(|name| *name != "help").map(str::to_owned).collect();
    let heads = text.lines().map(str::trim_start).filter(|line| line.starts_with('-'));
    let flags = heads.filter_map(|line| line.split([' ', '[']).find(|word| word.starts_with("--")));
    commands.iter().for_each(|command| read_help(machine, &format!("{path} {command}"), all));
    let flags = flags.map(|flag| flag.trim_end_matches('.').to_owned()).collect();
    all.insert(path.to_owned(), Help { commands, flags });
}

/// Each `muster ...` in a piece of code, as its words up to where the shell's or the job's own begin.
fn uses_in(code: &str) -> Vec<Vec<String>> {
    let words = shlex::split(code).unwrap_or_else(|| code.split(' ').map(str::to_owned).collect());
    let starts = (0..words.len()).filter(|&place| {
        words[place] == "muster" && (place == 0 || ["$", "&&", "|"].contains(&words[place - 1].as_str()))
    });
    let is_own = |word: &&String| !["--", "&&", "|", "<", ">"].contains(&word.as_str());
    starts.map(|start| words[start + 1..].iter().take_while(is_own).cloned().collect()).collect()
}

#[test]
fn it_names_every_command_and_only_commands_and_flags_that_exist() {
    let (lab, mut helps) = (Lab::new(), BTreeMap::new());
    read_help(&lab.machine("reader"), "muster", &mut helps);
    let (mut faults, mut named) = (Vec::new(), BTreeSet::new());
    // The generated page names every command, and explains none.
    for (page, text) in pages().into_iter().filter(|(page, _)| !page.ends_with("commands.md")) {
        for words in code_in(&text).iter().flat_map(|code| uses_in(code)) {
            let mut path = "muster".to_owned();
            for word in &words {
                let (help, flag) = (&helps[&path], word.split('=').next().unwrap());
                let is_word = word.chars().all(|letter| letter.is_ascii_lowercase() || letter == '-');
                if help.commands.contains(word) {
                    path = format!("{path} {word}");
                    named.insert(path.clone());
                } else if word.starts_with("--") && !help.flags.contains(flag)
                    || !word.starts_with('-') && is_word && !help.commands.is_empty()
                {
                    faults.push(format!("{}: `{path}` has no {word}", page.display()));
                }
            }
        }
    }
    let unnamed = helps["muster"].commands.iter().filter(|name| !named.contains(&format!("muster {name}")));
    faults.extend(unnamed.map(|name| format!("no page names `muster {name}`")));
    assert!(faults.is_empty() && named.contains("muster node join"), "{faults:#?}");
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let text = fs::read_to_string(page).unwrap().to_lowercase();
    text.lines().filter(|line| line.starts_with('#')).any(|heading| {
        let words = heading.trim_start_matches(['#', ' ']).replace(' ', "-");
        words.chars().filter(|letter| letter.is_alphanumeric() || "-_".contains(*letter)).eq(anchor.chars())
    })
}

fn links_in(page: &str) -> impl Iterator<Item = &str> {
    let links = page.split("](").skip(1).filter_map(|rest| rest.split(')').next());
    links.filter(|link| !link.contains("://"))
}

#[test]
fn its_index_lists_every_page() {
    let docs = Path::new(PROJECT).join("docs");
    let index = fs::read_to_string(docs.join("README.md")).unwrap();
    let listed: BTreeSet<_> = links_in(&index).chain(["README.md"]).map(|link| docs.join(link)).collect();
    let missing: Vec<_> = pages()
        .into_iter()
        .map(|(page, _)| page)
        .filter(|page| page.starts_with(&docs) && !listed.contains(page))
        .collect();
    assert!(missing.is_empty(), "{missing:#?}");
}

#[test]
fn its_links_lead_somewhere() {
    let mut broken = Vec::new();
    for (page, text) in pages() {
        for link in links_in(&text) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !anchor.is_empty() && !has_heading(&target, anchor) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_tests_that_it_gives_for_its_promises_exist() {
    let folders = ["tests/e2e", "cli", "common/src", "hub/src", "node/src"];
    let sources = folders.iter().flat_map(|folder| files_under(&Path::new(PROJECT).join(folder)));
    let code: String = sources.filter_map(|file| fs::read_to_string(file).ok()).collect();
    let (mut cited, mut missing) = (0, Vec::new());
    for (page, text) in pages() {
        for span in code_in(&text) {
            let Some((_, name)) = span.rsplit_once("::") else { continue };
            let name = name.trim_end_matches(['*', '…']);
            if name.contains('_')
                && name.chars().all(|letter| letter == '_' || letter.is_ascii_alphanumeric())
            {
                cited += 1;
                if !code.contains(&format!("fn {name}")) {
                    missing.push(format!("{}: {span}", page.display()));
                }
            }
        }
    }
    assert!(missing.is_empty() && cited > 0, "{missing:#?}");
}
