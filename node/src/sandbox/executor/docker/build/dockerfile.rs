//! What a Dockerfile reads, and the version of it that the engine gets.

use anyhow::{Context, Result, bail, ensure};
use muster_common::base::text::quoted;
use parse_dockerfile::{Flag, Instruction, Source, Span, UnescapedString};
use std::collections::{BTreeMap, HashMap};

#[derive(Default)]
pub(super) struct Dockerfile {
    text: String,
    /// Each image that it names, and where.
    pub images: Vec<(Span, String)>,
    /// What `COPY` and `ADD` take from the context, as written.
    pub sources: Vec<String>,
    /// Where each `FROM` ends.
    stage_starts: Vec<usize>,
    stages: Vec<String>,
    /// Where each path into the context begins.
    source_starts: Vec<usize>,
    /// Where each bind mount of the context ends, and what it mounts.
    context_mounts: Vec<(usize, String)>,
    /// Where each cache mount ends, and its id.
    cache_mounts: Vec<(usize, String)>,
    /// Where its `# syntax` names a frontend, and which.
    frontend: Option<(Span, String)>,
    /// Whether it has something that the frontend of engines before 23 lacks.
    needs_newer_frontend: bool,
}

/// What Muster changes in a Dockerfile.
pub(super) struct Pins<'a> {
    /// One for each of [`Dockerfile::images`], so that the engine uses just what was checked.
    pub images: &'a [String],
    /// It keeps the engine's cache of layers and of folders apart from that of other repositories.
    pub repository: &'a str,
    /// The folder of the archive that holds the context, with its slash. It may be empty.
    pub context_folder: &'a str,
    pub is_engine_old: bool,
}

/// Any other frontend is a program of the repository's choice that can read every image of the engine.
const OFFICIAL_FRONTEND: &str = "docker/dockerfile";

impl Dockerfile {
    /// `given` are the build's arguments, which count before the defaults in the file.
    pub(super) fn parse(text: &str, given: &BTreeMap<String, String>) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let parsed = parse_dockerfile::parse(text)?;
        let frontend = parsed
            .parser_directives
            .syntax
            .as_ref()
            .map(|syntax| (syntax.value.span.clone(), syntax.value.value.to_owned()));
        if let Some((_, name)) = &frontend {
            let repository = name.trim().trim_start_matches("docker.io/").split([':', '@']).next();
            ensure!(
                repository == Some(OFFICIAL_FRONTEND),
                "its `# syntax` is {}, and Muster runs only {OFFICIAL_FRONTEND}",
                quoted(name)
            );
        }
        let mut file = Self { text: text.to_owned(), frontend, ..Self::default() };
        let (mut arguments, mut stages) = (HashMap::new(), vec!["scratch".to_owned()]);
        let mut current_stage = None;
        for instruction in &parsed.instructions {
            match instruction {
                Instruction::Arg(argument) if file.stage_starts.is_empty() => {
                    for word in shlex::split(&argument.arguments.value).context("an ARG has an open quote")? {
                        let (name, default) = word.split_once('=').unwrap_or((&word, ""));
                        let value = given
                            .get(name)
                            .map_or_else(|| expand(default, &arguments), |value| Ok(value.clone()))?;
                        arguments.insert(name.to_owned(), value);
                    }
                }
                Instruction::From(from) => {
                    stages.extend(current_stage.take());
                    file.add_image(from.image.span.clone(), expand(&from.image.value, &arguments)?, &stages)?;
                    let name = from.as_.as_ref().map(|(_, name)| name);
                    file.stage_starts.push(name.unwrap_or(&from.image).span.end);
                    current_stage = name.map(|name| name.value.to_lowercase());
                }
                Instruction::Copy(copy) => file.add_copy(&copy.options, &copy.src, &stages, false)?,
                Instruction::Add(add) => file.add_copy(&add.options, &add.src, &stages, true)?,
                Instruction::Run(run) => {
                    file.needs_newer_frontend |= !run.here_docs.is_empty();
                    run.options.iter().try_for_each(|flag| file.add_run_flag(flag, &stages))?;
                }
                Instruction::Onbuild(_) => bail!("it has ONBUILD, which Muster does not support"),
                _ => {}
            }
        }
        file.stages = stages.into_iter().chain(current_stage).collect();
        Ok(file)
    }

    pub(super) fn has_stage(&self, name: &str) -> bool {
        self.stages.contains(&name.to_lowercase())
    }

    fn add_image(&mut self, written_at: Span, name: String, stages: &[String]) -> Result<()> {
        if !stages.contains(&name.to_lowercase()) && name.parse::<u16>().is_err() {
            muster_common::job::spec::check_image(&name)?;
            self.images.push((written_at, name));
        }
        Ok(())
    }

    fn add_copy(
        &mut self,
        flags: &[Flag<'_>],
        sources: &[Source<'_>],
        stages: &[String],
        may_download: bool,
    ) -> Result<()> {
        self.needs_newer_frontend |=
            flags.iter().any(|flag| !["from", "chown", "chmod"].contains(&&*flag.name.value));
        let from = flags.iter().find(|flag| flag.name.value == "from").and_then(|flag| flag.value.as_ref());
        if let Some(from) = from {
            self.add_image(from.span.clone(), from.value.to_string(), stages)?;
        }
        for source in sources {
            let Source::Path(UnescapedString { value: path, span, .. }) = source else {
                self.needs_newer_frontend = true;
                continue;
            };
            let is_url = path.contains("://")
                || path.starts_with("git@")
                || (path.starts_with('$') && self.text.contains("://"));
            if from.is_none() && !(may_download && is_url) {
                self.source_starts.push(span.start + usize::from(self.text[span.start..].starts_with('"')));
            }
            self.sources.extend(from.is_none().then(|| path.to_string()));
        }
        Ok(())
    }

    fn add_run_flag(&mut self, flag: &Flag<'_>, stages: &[String]) -> Result<()> {
        let Some(UnescapedString { value, span, .. }) =
            flag.value.as_ref().filter(|_| flag.name.value == "mount")
        else {
            ensure!(
                flag.value.as_ref().is_none_or(|value| !["host", "insecure"].contains(&&*value.value)),
                "it has `RUN --{}`, which would widen the build",
                flag.name.value
            );
            return Ok(());
        };
        // The engine reads the options as CSV, where a quote could hide one from this.
        ensure!(
            self.text[span.clone()] == **value && !value.contains(['"', '\'', '\\']),
            "write the `--mount` {} on one line, without quotes",
            quoted(value)
        );
        let (mut options, mut start) = (HashMap::new(), span.start);
        for option in value.split(',') {
            let (key, text) = option.split_once('=').unwrap_or((option, ""));
            if key.eq_ignore_ascii_case("from") {
                self.add_image(start + key.len() + 1..start + option.len(), text.to_owned(), stages)?;
            }
            options.insert(
                key.to_lowercase()
                    .replace("src", "source")
                    .replace("dst", "target")
                    .replace("destination", "target"),
                text,
            );
            start += option.len() + 1;
        }
        match options.get("type").map_or("bind".to_owned(), |kind| kind.to_lowercase()).as_str() {
            "bind" if !options.contains_key("from") => {
                let source = options.get("source").unwrap_or(&".").to_string();
                self.sources.push(source.clone());
                self.context_mounts.push((span.end, source));
            }
            "cache" => self
                .cache_mounts
                .push((span.end, options.get("id").or(options.get("target")).unwrap_or(&"").to_string())),
            kind => ensure!(!kind.contains('$'), "write out the type of the `--mount` {}", quoted(value)),
        }
        Ok(())
    }

    /// The version that the engine gets. Of two equal options of a mount, the later counts.
    pub(super) fn pinned(
        &self,
        Pins { images, repository, context_folder, is_engine_old }: Pins<'_>,
    ) -> String {
        let at = |place: usize, text: String| (place..place, text);
        let mut edits: Vec<_> =
            self.images.iter().zip(images).map(|((span, _), image)| (span.clone(), image.clone())).collect();
        edits.extend(
            self.stage_starts.iter().map(|start| at(*start, format!("\nARG MUSTER_REPOSITORY={repository}"))),
        );
        edits.extend(self.cache_mounts.iter().map(|(end, id)| at(*end, format!(",id={repository}-{id}"))));
        if !context_folder.is_empty() {
            edits.extend(self.source_starts.iter().map(|start| at(*start, format!("{context_folder}./"))));
            edits.extend(
                self.context_mounts
                    .iter()
                    .map(|(end, source)| at(*end, format!(",source={context_folder}{source}"))),
            );
        }
        edits.extend(match (&self.frontend, self.needs_newer_frontend) {
            // The engine's own frontend needs no registry.
            (Some((span, _)), false) => {
                let line_end =
                    self.text[span.end..].find('\n').map_or(span.end, |length| span.end + length + 1);
                Some((self.text[..span.start].rfind('\n').map_or(0, |end| end + 1)..line_end, String::new()))
            }
            (None, true) if is_engine_old => Some(at(0, format!("# syntax={OFFICIAL_FRONTEND}:1\n"))),
            _ => None,
        });
        edits.sort_by_key(|(span, _)| span.start);
        let mut text = self.text.clone();
        edits.into_iter().rev().for_each(|(span, new)| text.replace_range(span, &new));
        text
    }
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
             FROM tools\nCOPY --from=0 /p /p\nCOPY --from=b:2 /q /q\nADD [\"z z\", \"/\"]\nFROM ${NONE:-c} AS c\nFROM scratch", &BTreeMap::new())
        .unwrap();
        assert_eq!(
            file.images.iter().map(|(_, name)| name).collect::<Vec<_>>(),
            ["example.com/a:1", "b:2", "c"]
        );
        assert_eq!(file.sources, ["x", "y*", "z z"]);
        let images = &["A", "B", "C"].map(String::from);
        let pinned = file.pinned(Pins { images, repository: "r", context_folder: "c/", is_engine_old: true });
        for part in [
            "FROM A AS Tools\nARG MUSTER_REPOSITORY=r\r\n",
            "--from=B /q",
            "FROM C AS c\n",
            "c/./y* /",
            "[\"c/./z z\"",
        ] {
            assert!(pinned.contains(part), "{pinned}");
        }
    }

    #[test]
    fn what_the_engine_would_read_otherwise_is_refused() {
        for (text, expected) in [
            ("# syntax=example.com/own\nFROM a", "runs only docker/dockerfile"),
            ("FROM a\nRUN --network=host true", "would widen"),
            ("FROM a\nRUN --mount=\"from=b\",target=/x true", "without quotes"),
            ("FROM a\nRUN --mount=from=$X,target=/x true", "not an image reference"),
            ("FROM a\nONBUILD COPY . /", "ONBUILD"),
            ("FROM a\nCOPY --from=$X / /", "not an image reference"),
            ("FROM ../containers/x", "not an image reference"),
            ("FROM ${A#b}", "cannot fill in"),
            ("", "FROM"),
        ] {
            let fault = Dockerfile::parse(text, &BTreeMap::new()).err().unwrap().to_string();
            assert!(fault.contains(expected), "{text}: {fault}");
        }
    }

    #[test]
    fn mounts_are_pinned_and_a_newer_frontend_is_asked_for_only_where_it_is_needed() {
        let pinned = |text| {
            let pins = Pins {
                images: &["A".into(), "B".into()],
                repository: "r",
                context_folder: "c/",
                is_engine_old: true,
            };
            Dockerfile::parse(text, &BTreeMap::new()).unwrap().pinned(pins)
        };
        assert_eq!(
            pinned(
                "# syntax=docker/dockerfile:1\nFROM a\nRUN --mount=type=cache,dst=/k --mount=target=/s --mount=FROM=b,target=/b true"
            ),
            "FROM A\nARG MUSTER_REPOSITORY=r\nRUN --mount=type=cache,dst=/k,id=r-/k --mount=target=/s,source=c/. --mount=FROM=B,target=/b true"
        );
        // An old engine would take the document's lines for instructions.
        assert!(pinned("FROM a\nRUN <<E\nFROM b\nE\n").starts_with("# syntax=docker/dockerfile:1\n"));
    }
}
