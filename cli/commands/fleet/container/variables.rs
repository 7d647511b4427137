//! A workbench's own variables, which hold keys. No message here repeats a value.
//!
//! They are kept as a second Compose file, because the two Composes read an `env_file` by different rules.

use super::workbench::{SERVICE, for_compose};
use anyhow::{Context, Result};
use muster_common::base::files;
use muster_common::base::ids::SecretName;
use muster_common::{Error, require};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;

pub(super) type Variables = BTreeMap<String, String>;

pub(super) fn save(path: &Path, variables: &Variables) -> Result<()> {
    let file = json!({"services": {SERVICE: {"environment": variables}}});
    files::write_durably(path, for_compose(&file).as_bytes())
}

pub(super) fn load(path: &Path) -> Result<Variables> {
    let Some(bytes) = files::read_if_present(path)? else { return Ok(Variables::new()) };
    let file = serde_json::from_str::<Value>(&String::from_utf8_lossy(&bytes).replace("$$", "$")).ok();
    file.and_then(|file| serde_json::from_value(file["services"][SERVICE]["environment"].clone()).ok())
        .with_context(|| format!("{} is damaged; --env-file writes it anew", path.display()))
}

pub(super) fn read_env_file(path: &Path) -> Result<Variables, Error> {
    let fault = |why: String| Error::invalid(format!("--env-file {}: {why}", path.display()));
    let file = std::fs::File::open(path).map_err(|error| fault(error.to_string()))?;
    let text = muster_common::base::user_text::read(&format!("--env-file {}", path.display()), file)?;
    parse(&text).map_err(|why| fault(why.to_string()))
}

fn parse(text: &str) -> Result<Variables, Error> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let lines = text.split(['\n', '\r']).map(str::trim).zip(1..);
    lines
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        .map(|(line, number)| assignment(line).map_err(|why| Error::invalid(format!("line {number} {why}"))))
        .collect()
}

fn assignment(line: &str) -> Result<(String, String), Error> {
    let (name, raw) = line.strip_prefix("export ").unwrap_or(line).split_once('=').unwrap_or_default();
    let (name, value) = (name.trim(), raw.trim_start());
    require!(name.parse::<SecretName>().is_ok(), "is not of the form NAME=VALUE");
    let value = match value.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let parts = value[1..].split_once(quote);
            let whole = parts.filter(|(_, rest)| rest.is_empty() || rest.trim_start().starts_with('#'));
            whole.ok_or_else(|| Error::invalid("does not end with the quote that its value starts with"))?.0
        }
        _ => raw.split_once(" #").map_or(raw, |(value, _)| value).trim(),
    };
    require!(is_plain(value), "holds a control character");
    Ok((name.to_owned(), value.to_owned()))
}

/// YAML takes these for the end of a line, or refuses them.
pub(super) fn is_plain(value: &str) -> bool {
    !value.contains(|c: char| (c.is_control() && c != '\t') || "\u{2028}\u{2029}\u{fffe}\u{ffff}".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_write_it() {
        let read =
            parse("\u{feff}# keys\r\nexport A = 'x #$y' # why\r\n\r\nB=a#b=c # why\nC=\nD= # none").unwrap();
        assert_eq!(json!(read), json!({"A": "x #$y", "B": "a#b=c", "C": "", "D": ""}));
    }

    #[test]
    fn a_bad_line_is_named_and_not_repeated() {
        for line in ["sk-secret", "sk-secret=1", "A=\"secret", "A='secret' more", "A=secret\u{7f}"] {
            let why = parse(&format!("GOOD=1\n{line}")).unwrap_err().to_string();
            assert!(why.starts_with("line 2 ") && !why.contains("secret"), "{why}");
        }
    }
}
