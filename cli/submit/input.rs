//! The prompt and the job file, from where the command line says they are.

use crate::ui::output;
use muster_common::Error;
use muster_common::base::text::{one_line, shorten};
use muster_common::config::job_file::{MAX_FILE, Options};
use muster_common::git::url;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

pub(crate) const STANDARD_INPUT: &str = "-";

pub(crate) fn prompt(words: &[String], may_have_agent: bool) -> Result<Option<String>, Error> {
    match words {
        [] => Ok(None),
        _ if !may_have_agent => Err(Error::invalid(format!(
            "a command goes after `--`, and a prompt needs --agent:\n  muster run -- {}\n  muster run --agent NAME {}",
            one_line(&shorten(&output::command_line(words), 80)),
            one_line(&shorten(&output::command_line(&[words.join(" ")]), 80)),
        ))),
        [dash] if dash == STANDARD_INPUT => {
            muster_common::base::user_text::plain("the prompt", &standard_input("the prompt")?).map(Some)
        }
        [prompt] => Ok(Some(prompt.clone())),
        _ => Err(Error::invalid("the prompt must be one argument; put it in quotes")),
    }
}

pub(crate) fn job_file(path: &Path) -> Result<Options, Error> {
    if path == STANDARD_INPUT {
        return Options::read("<stdin>", &standard_input("the job file")?);
    }
    let name = path.display().to_string();
    let mut options = Options::read(&name, &bytes_of(path, "the job file")?)?;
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
