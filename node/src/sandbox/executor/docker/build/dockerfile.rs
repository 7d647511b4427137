//! What a Dockerfile reads, and the version of it that the engine gets.

use anyhow::{Context, Result, bail, ensure};
use muster_common::base::text::quoted;
use parse_dockerfile::{Flag, Instruction, Source, Span, UnescapedString};
use std::collections::HashMap;

pub(super) struct Dockerfile {
    text: String,
    /// Each image that it names, and where.
    pub images: Vec<(Span, String)>,
    /// What `COPY` and `ADD` take from the context, as written.
    pub sources: Vec<String>,
    /// Where each `FROM` ends.
    stage_starts: Vec<usize>,
}

impl Dockerfile {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let parsed = parse_dockerfile::parse(text)?;
        let mut file =
            Self { text: text.to_owned(), images: Vec::new(), sources: Vec::new(), stage_starts: Vec::new() };
        let (mut arguments, mut stages) = (HashMap::new(), vec!["scratch".to_owned()]);
        let mut current_stage = None;
        for instruction in &parsed.instructions {
            match instruction {
                Instruction::Arg(argument) if file.stage_starts.is_empty() => {
                    let words =
                        shlex::split(&argument.arguments.value).context("an ARG has an open quote")?;
                    for (name, value) in words.iter().filter_map(|word| word.split_once('=')) {
                        arguments.insert(name.to_owned(), expand(value, &arguments)?);
                    }
                }
                Instruction::From(from) => {
                    stages.extend(current_stage.take());
                    file.add_image(&from.image, expand(&from.image.value, &arguments)?, &stages)?;
                    let name = from.as_.as_ref().map(|(_, name)| name);
                    file.stage_starts.push(name.unwrap_or(&from.image).span.end);
                    current_stage = name.map(|name| name.value.to_lowercase());
                }
                Instruction::Copy(copy) => file.add_copy(&copy.options, &copy.src, &stages)?,
                Instruction::Add(add) => file.add_copy(&add.options, &add.src, &stages)?,
                Instruction::Run(run) if !run.here_docs.is_empty() => {
                    return Err(needs_buildkit("a here-document"));
                }
                Instruction::Run(run) => check_flags(&run.options, &[])?,
                Instruction::Onbuild(_) => bail!("it has ONBUILD, which Muster does not support"),
                _ => {}
            }
        }
        Ok(file)
    }

    fn add_image(&mut self, written: &UnescapedString<'_>, name: String, stages: &[String]) -> Result<()> {
        if !stages.contains(&name.to_lowercase()) {
            muster_common::job::spec::check_image(&name)?;
            self.images.push((written.span.clone(), name));
        }
        Ok(())
    }

    fn add_copy(&mut self, flags: &[Flag<'_>], sources: &[Source<'_>], stages: &[String]) -> Result<()> {
        check_flags(flags, &["from", "chown"])?;
        let from = flags.iter().find(|flag| flag.name.value == "from").and_then(|flag| flag.value.as_ref());
        if let Some(from) = from.filter(|from| from.value.parse::<u16>().is_err()) {
            self.add_image(from, from.value.to_string(), stages)?;
        }
        for source in sources {
            let Source::Path(path) = source else { return Err(needs_buildkit("a here-document")) };
            self.sources.extend(from.is_none().then(|| path.value.to_string()));
        }
        Ok(())
    }

    /// With `digests` in place of [`Self::images`], so that the engine uses just what was checked. Each stage starts
    /// with `labels`, which puts them on every layer, and so keeps the engine's cache of those apart by repository.
    pub(super) fn pinned(&self, digests: &[String], labels: &str) -> String {
        let pins = self.images.iter().zip(digests).map(|((span, _), digest)| (span.clone(), digest.clone()));
        let marks = self.stage_starts.iter().map(|start| (*start..*start, format!("\nLABEL {labels}")));
        let mut edits: Vec<_> = pins.chain(marks).collect();
        edits.sort_by_key(|(span, _)| span.start);
        let mut text = self.text.clone();
        edits.into_iter().rev().for_each(|(span, new)| text.replace_range(span, &new));
        text
    }
}

fn check_flags(flags: &[Flag<'_>], known: &[&str]) -> Result<()> {
    match flags.iter().find(|flag| !known.contains(&&*flag.name.value)) {
        Some(flag) => Err(needs_buildkit(&quoted(&format!("--{}", flag.name.value)))),
        None => Ok(()),
    }
}

fn needs_buildkit(what: &str) -> anyhow::Error {
    anyhow::anyhow!(
        "it has {what}, which needs BuildKit, and Muster uses the engine's classic builder; do without it, or name a ready image"
    )
}

/// Fills in `$NAME`, `${NAME}` and `${NAME:-DEFAULT}`.
fn expand(mut text: &str, arguments: &HashMap<String, String>) -> Result<String> {
    let is_in_name = |character: char| character.is_ascii_alphanumeric() || character == '_';
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once('$') {
        let variable;
        (variable, text) = match rest.strip_prefix('{') {
            Some(rest) => rest.split_once('}').context("a `${` is not closed")?,
            None => rest.split_at(rest.find(|character| !is_in_name(character)).unwrap_or(rest.len())),
        };
        let (name, default) = variable.split_once(":-").unwrap_or((variable, ""));
        ensure!(name.chars().all(is_in_name), "Muster cannot fill in {}; write it out", quoted(variable));
        expanded += before;
        expanded += arguments.get(name).filter(|value| !value.is_empty()).map_or(default, String::as_str);
        ensure!(expanded.len() <= 64 * 1024, "an ARG is longer than 64 KiB");
    }
    Ok(expanded + text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_are_pinned_and_stages_are_not_taken_for_images() {
        let file = Dockerfile::parse(
            "\u{feff}ARG V=1 BASE=\"example.com/a:$V\"\r\nFROM ${BASE} AS Tools\r\nCOPY --chown=1 x \\\n y* /\n\
             FROM tools\nCOPY --from=0 /p /p\nCOPY --from=b:2 /q /q\nADD [\"z z\", \"/\"]\nFROM ${NONE:-c} AS c\nFROM scratch",
        )
        .unwrap();
        assert_eq!(
            file.images.iter().map(|(_, name)| name).collect::<Vec<_>>(),
            ["example.com/a:1", "b:2", "c"]
        );
        assert_eq!(file.sources, ["x", "y*", "z z"]);
        let pinned = file.pinned(&["A", "B", "C"].map(String::from), "l=1");
        for part in
            ["FROM A AS Tools\nLABEL l=1\r\n", "FROM tools\nLABEL l=1\n", "--from=B /q", "FROM C AS c\n"]
        {
            assert!(pinned.contains(part), "{pinned}");
        }
    }

    #[test]
    fn what_the_engine_would_read_otherwise_is_refused() {
        for (text, expected) in [
            ("FROM a\nRUN <<E\nFROM b\nE\n", "BuildKit"),
            ("FROM a\nCOPY <<E /x\nFROM b\nE\n", "BuildKit"),
            ("FROM a\nRUN --mount=type=cache,target=/x true", "`--mount`"),
            ("FROM a\nONBUILD COPY . /", "ONBUILD"),
            ("FROM a\nCOPY --from=$X / /", "not an image reference"),
            ("FROM ../containers/x", "not an image reference"),
            ("FROM ${A#b}", "cannot fill in"),
            ("", "FROM"),
        ] {
            let fault = Dockerfile::parse(text).err().unwrap().to_string();
            assert!(fault.contains(expected), "{text}: {fault}");
        }
    }
}
