//! The prompt and the job file, from where the command line says they are.

use crate::ui::output;
use muster_common::Error;
use muster_common::base::text::{one_line, shorten};
use muster_common::config::job_file::{MAX_FILE, Options};
use muster_common::git::url;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

pub(crate) const STANDARD_INPUT: &str = "-";

pub(crate) fn prompt(words: &[String]) -> Result<Option<String>, Error> {
    match words {
        [] => Ok(None),
        [dash] if dash == STANDARD_INPUT => {
            muster_common::base::user_text::plain("the prompt", &standard_input("the prompt")?).map(Some)
        }
        [prompt] => Ok(Some(prompt.clone())),
        _ => Err(Error::invalid("the prompt must be one argument; put it in quotes")),
    }
}

/// An agent would get the name, and not the text. `command` is the line up to the prompt.
pub(crate) fn refuse_file_name(prompt: &str, command: &str) -> Result<(), Error> {
    let path = Path::new(prompt);
    let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
    let is_one_name = !prompt.contains(char::is_whitespace) && !prompt.contains(['@', ':']);
    let exists = prompt.contains(['.', '/']) && path.is_file();
    if !(exists || (is_one_name && (ending == "md" || ending == "txt"))) {
        return Ok(());
    }
    let name = one_line(&shorten(&output::command_line(&[prompt.to_owned()]), 200));
    let fault =
        Error::invalid(format!("the agent would get only the name {name}, and not the text of that file"));
    let fault = fault.hint_below(format!("To send its text: {command} - < {name}"));
    Err(match ending == "toml" {
        true => fault.hint_below(format!("To run it as a job file: muster run --file {name}")),
        false => {
            fault.hint_below("To point the agent at the file, say in a sentence what it should do with it.")
        }
    })
}

pub(crate) fn job_file(path: &Path) -> Result<Options, Error> {
    if path == STANDARD_INPUT {
        return Options::read("<stdin>", &standard_input("the job file")?);
    }
    let name = path.display().to_string();
    let mut options = Options::read(&name, &bytes_of(path, "the job file")?).map_err(|fault| {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("md" | "txt") => {
                fault.hint_below(format!("If it is a prompt: muster run --agent NAME - < {name}"))
            }
            _ => fault,
        }
    })?;
    // So that the file means the same wherever it is run from.
    for repo in options
        .repo
        .iter_mut()
        .chain(options.with.iter_mut().map(|other| &mut other.repo))
        .filter(|repo| is_path(repo))
    {
        *repo = path.parent().unwrap_or(Path::new("")).join(&repo).display().to_string();
    }
    for file in &mut options.attach {
        *file = path.parent().unwrap_or(Path::new("")).join(&file).display().to_string();
    }
    Ok(options)
}

/// Of a file, or for `-` of standard input.
pub(crate) fn bytes_of(path: &Path, what: &str) -> Result<Vec<u8>, Error> {
    if path == STANDARD_INPUT {
        return standard_input(what);
    }
    let bytes = std::fs::File::open(path).and_then(read);
    bytes.map_err(|error| Error::invalid(format!("cannot read {what} {}: {error}", path.display())))
}

fn is_path(repo: &str) -> bool {
    !url::is_remote(repo) && !repo.starts_with("file://")
}

fn standard_input(what: &str) -> Result<Vec<u8>, Error> {
    if io::stdin().is_terminal() {
        output::say(&format!("type {what}, and end it with Ctrl-D"));
    }
    read(io::stdin())
        .map_err(|error| Error::invalid(format!("cannot read {what} from standard input: {error}")))
}

/// One byte more than is allowed, which is enough to refuse it.
fn read(from: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_that_is_only_a_files_name_is_refused() {
        for (prompt, step) in [
            ("absent/Task.MD", "go - < absent/Task.MD"),
            ("build.rs", "go - < build.rs"),
            ("Cargo.toml", "--file Cargo.toml"),
        ] {
            assert!(refuse_file_name(prompt, "go").unwrap_err().to_string().contains(step), "{prompt}");
        }
        for prompt in
            ["Update README.md", "@README.md", "https://example.com/task.md", "LICENSE", "docs/", "-", "v1.2"]
        {
            assert_eq!(refuse_file_name(prompt, "go"), Ok(()), "{prompt}");
        }
    }
}
