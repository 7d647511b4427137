//! What a job's log gets of a build's output: each step, progress, and the end of it all if the build fails.

use crate::sandbox::executor::ImageBuildRequest;
use crate::sandbox::executor::docker::image::PROGRESS_INTERVAL;
use bollard::models::{BuildInfo, BuildInfoAux};
use muster_common::base::text::{one_line, shorten};
use std::collections::{HashSet, VecDeque};
use std::time::Instant;

const KEPT_LINES: usize = 200;
const MAX_LINE: usize = 2000;

pub(super) struct Output<'a, 'b> {
    recipe: &'a ImageBuildRequest<'b>,
    /// The texts that Muster put into the Dockerfile, each with what the reader wrote there.
    pub rewritten: Vec<(String, String)>,
    unfinished: String,
    /// Since the latest step began.
    last_lines: VecDeque<String>,
    begun: HashSet<String>,
    last_shown: Option<Instant>,
}

impl<'a, 'b> Output<'a, 'b> {
    pub(super) fn new(recipe: &'a ImageBuildRequest<'b>) -> Self {
        Self {
            recipe,
            rewritten: Vec::new(),
            unfinished: String::new(),
            last_lines: VecDeque::new(),
            begun: HashSet::new(),
            last_shown: None,
        }
    }

    pub(super) fn add(&mut self, event: BuildInfo) {
        let Some(BuildInfoAux::BuildKit(status)) = event.aux else { return };
        // The engine's own steps mean nothing to the reader.
        let steps = status.vertexes.into_iter().filter(|step| {
            step.started.is_some() && step.name.starts_with('[') && !step.name.starts_with("[internal]")
        });
        for step in steps {
            if self.begun.insert(step.digest) {
                self.last_lines.clear();
                let name =
                    self.rewritten.iter().fold(step.name, |name, (ours, theirs)| name.replace(ours, theirs));
                (self.recipe.note)(&format!("build: {}", shorten(&one_line(&name), 200)));
            }
        }
        for log in status.logs {
            for piece in String::from_utf8_lossy(&log.msg).split_inclusive(['\n', '\r']) {
                if self.unfinished.len() < MAX_LINE {
                    self.unfinished += piece;
                }
                if piece.ends_with(['\n', '\r']) {
                    self.end_line();
                }
            }
        }
    }

    fn end_line(&mut self) {
        let line = one_line(&shorten(std::mem::take(&mut self.unfinished).trim_end(), MAX_LINE));
        if line.is_empty() {
            return;
        }
        if self.last_shown.is_none_or(|shown| shown.elapsed() >= PROGRESS_INTERVAL) {
            self.last_shown = Some(Instant::now());
            (self.recipe.progress)(&format!("build: {}", shorten(&line, 100)));
        }
        if self.last_lines.len() == KEPT_LINES {
            self.last_lines.pop_front();
        }
        self.last_lines.push_back(line);
    }

    pub(super) fn show_end(mut self) {
        self.end_line();
        self.last_lines.iter().for_each(|line| (self.recipe.note)(&format!("build: {line}")));
    }
}
