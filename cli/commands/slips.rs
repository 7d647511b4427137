//! Command lines that people often get wrong, each with the one that they meant.

use crate::ui::output;
use clap::error::{ContextKind, ErrorKind};
use muster_common::Error;
use muster_common::base::text::{one_line, shorten};
use std::path::Path;

const BOTH: &str = "a command goes after `--`, and a prompt needs --agent:";

/// The words after the program's name.
pub(super) fn typed() -> Vec<String> {
    std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect()
}

/// What to say in the place of the parser's own complaint, which would mislead or would repeat a secret.
pub(super) fn explain(words: &[String], complaint: &clap::Error) -> Option<Error> {
    let path: Vec<_> = words.iter().map(String::as_str).filter(|word| *word != "--json").collect();
    let at_fault = complaint.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let is_extra = complaint.kind() == ErrorKind::UnknownArgument
        && (!at_fault.starts_with("--") || ["--value", "--token"].contains(&at_fault.as_str()));
    let from_input = |what: &str, command: String| {
        Error::invalid(format!(
            "{what} comes on standard input, where no other user or shell history sees it; nothing was stored"
        ))
        .hint_below(format!("  {command:<0$}   asks for it", command.len() + 7))
        .hint_below(format!("  {command} < FILE   reads it from a file"))
    };
    match path[..] {
        ["run", ..] if at_fault == "--executor" => Some(Error::invalid(
            "--executor is a node's flag, for `muster up`; a job is confined by default, and --isolation host runs it unconfined",
        )),
        ["up", ..] | ["node", "serve", ..] if at_fault == "--isolation" => Some(Error::invalid(
            "--isolation is a job's flag, for `muster run`; --executor host gives this node the host sandbox",
        )),
        ["run", ..] => work_in_the_wrong_place(words, true),
        ["secret", "set", first, ..]
            if is_extra || (at_fault == "<NAME>" && path.iter().any(|word| word.contains('='))) =>
        {
            let name = first.split('=').next().filter(|name| is_variable(name)).unwrap_or("NAME");
            Some(from_input("a secret's value", format!("muster secret set {name}")))
        }
        ["forge", "add", ..] if is_extra => {
            Some(from_input("a forge's token", "muster forge add URL".to_owned()))
        }
        _ => None,
    }
}

/// Only such a name is repeated, since any other word may be the value.
fn is_variable(word: &str) -> bool {
    !word.is_empty()
        && word.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_')
}

/// For a `run` whose work has no `--`, `--agent` or `--file` before it.
pub(super) fn work_in_the_wrong_place(words: &[String], is_unparsed: bool) -> Option<Error> {
    let words = &words[words.iter().position(|word| word == "run")? + 1..];
    let (flags, work) = words.split_at(first_operand(words)?);
    let has = |words: &[String], names: &[&str]| {
        words
            .iter()
            .take_while(|word| *word != "--")
            .any(|word| names.contains(&word.split('=').next().unwrap_or_default()))
    };
    let (first, is_phrase) = (work[0].as_str(), work[0].contains(char::is_whitespace));
    // After a phrase, the parser's complaint is about a flag of Muster's.
    if has(words, &["--agent"]) || has(flags, &["-f", "--file"]) || (is_unparsed && is_phrase) {
        return None;
    }
    let line = |between: &str, rest: &[String]| {
        let parts = ["muster run", &output::command_line(flags), between, &output::command_line(rest)];
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        format!("  {}", one_line(&shorten(&parts.join(" "), 300)))
    };
    let ending = Path::new(first).extension().unwrap_or_default().to_ascii_lowercase();
    let (fault, lines) = match ending.to_str() {
        Some("toml") if !is_phrase => ("a job file goes after --file:", vec![line("--file", work)]),
        Some("md" | "txt") if !is_phrase && work.len() == 1 => (
            "a prompt needs --agent, and its file goes on standard input:",
            vec![line("--agent NAME - <", work)],
        ),
        _ => {
            let command = line(if is_phrase { "-- sh -c" } else { "--" }, work);
            let has_flags = work.iter().any(|word| word.len() > 1 && word.starts_with('-'));
            match (has_flags, is_phrase) {
                (true, false) => ("a command goes after `--`, so that its flags are its own:", vec![command]),
                (true, true) => (
                    BOTH,
                    vec![
                        line(
                            "",
                            &[&work[1..], &["--".into(), "sh".into(), "-c".into(), first.into()]].concat(),
                        ),
                        line("--agent NAME", work),
                    ],
                ),
                (false, _) => (BOTH, vec![command, line("--agent NAME", &[work.join(" ")])]),
            }
        }
    };
    Some(lines.into_iter().fold(Error::invalid(fault), Error::hint_below))
}

/// The place of the first word that is not a flag of `run` or a flag's value. `None` after `--` or an unknown flag.
fn first_operand(words: &[String]) -> Option<usize> {
    let run = <super::jobs::run::Args as clap::Args>::augment_args(clap::Command::new("run"));
    let mut place = 0;
    loop {
        let word = words.get(place)?;
        if word == "-" || !word.starts_with('-') {
            return Some(place);
        }
        let (name, has_value) = word.split_once('=').map_or((word.as_str(), false), |(name, _)| (name, true));
        let is_it = |flag: &&clap::Arg| match name.strip_prefix("--") {
            Some(long) => flag.get_long() == Some(long),
            None => flag.get_short().is_some_and(|short| name == format!("-{short}")),
        };
        let takes_value = name != "--json" && run.get_arguments().find(is_it)?.get_action().takes_values();
        place += 1 + usize::from(takes_value && !has_value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Parser;

    fn said(line: &str) -> Option<String> {
        let words = shlex::split(line).unwrap();
        match super::super::Cli::try_parse_from([&["muster".to_owned()], &words[..]].concat()) {
            Ok(_) => work_in_the_wrong_place(&words, false),
            Err(complaint) => explain(&words, &complaint),
        }
        .map(|slip| slip.to_string() + "\n")
    }

    #[test]
    fn a_slip_gets_the_line_that_was_meant_and_no_secret_is_repeated() {
        for (line, meant) in [
            ("run ls -la", "muster run -- ls -la\n"),
            ("run ls -d", "muster run -- ls -d\n"),
            ("run df -h", "muster run -- df -h\n"),
            ("--json run -d --timeout 5m --cpus=2 grep -e x", "--timeout 5m '--cpus=2' -- grep -e x\n"),
            ("run cargo test -- --nocapture", "muster run -- cargo test -- --nocapture\n"),
            ("run 'make && ls'", "muster run -- sh -c 'make && ls'\n"),
            ("run 'Fix it' -d", "muster run -d -- sh -c 'Fix it'\n  muster run --agent NAME 'Fix it' -d\n"),
            ("run fix the test", "muster run --agent NAME 'fix the test'\n"),
            ("run -d Job.TOML", "muster run -d --file Job.TOML\n"),
            ("run task.md", "muster run --agent NAME - < task.md\n"),
            ("run --executor host -- true", "--isolation host runs it unconfined"),
            ("up --isolation host", "--executor host gives this node the host sandbox"),
            ("secret set API_KEY hush", "muster secret set API_KEY < FILE"),
            ("secret set API_KEY=hush", "muster secret set API_KEY < FILE"),
            ("secret set API_KEY -xhush", "muster secret set API_KEY < FILE"),
            ("secret set API_KEY --value=hush", "muster secret set API_KEY < FILE"),
            ("secret set --on-node hush= API_KEY", "muster secret set NAME < FILE"),
            ("forge add github.com hush", "muster forge add URL < FILE"),
        ] {
            let said = said(line).unwrap_or_else(|| panic!("{line}"));
            assert!(said.contains(meant) && !said.contains("hush"), "{line}: {said}");
        }
    }

    #[test]
    fn other_mistakes_are_left_to_the_parser() {
        for line in [
            "run --help",
            "run --tiemout 5m ls",
            "run 'Fix it' --agnet claude",
            "run fix --agent claude --bogus",
            "run -f job.toml fix --bogus",
            "run -- ls -la",
            "secret set API_KEY --hots example.com",
            "secret set 1KEY",
        ] {
            assert_eq!(said(line), None, "{line}");
        }
    }
}
