//! What a job's log gets of a build's output: each step, progress, and the end of it all if the build fails.

use super::super::image::PROGRESS_INTERVAL;
use crate::sandbox::executor::ImageBuildRequest;
use muster_common::base::text::{one_line, shorten};
use std::collections::VecDeque;
use std::time::Instant;

const KEPT_LINES: usize = 200;
const MAX_LINE: usize = 2000;
const ENGINE_NOISE: [&str; 2] = [" --->", "Removing intermediate container"];

pub(super) struct Output<'a> {
    recipe: &'a ImageBuildRequest<'a>,
    unfinished: String,
    /// Of the current step.
    last_lines: VecDeque<String>,
    next_step: usize,
    last_shown: Option<Instant>,
}

impl<'a> Output<'a> {
    pub(super) fn new(recipe: &'a ImageBuildRequest<'a>) -> Self {
        Self {
            recipe,
            unfinished: String::new(),
            last_lines: VecDeque::new(),
            next_step: 1,
            last_shown: None,
        }
    }

    pub(super) fn add(&mut self, text: &str) {
        // The engine paints whatever a command writes to standard error.
        for piece in text.replace("\x1b[91m", "").replace("\x1b[0m", "").split_inclusive(['\n', '\r']) {
            if self.unfinished.len() < MAX_LINE {
                self.unfinished += piece;
            }
            if piece.ends_with(['\n', '\r']) {
                self.end_line();
            }
        }
    }

    fn end_line(&mut self) {
        let line = one_line(&shorten(std::mem::take(&mut self.unfinished).trim_end(), MAX_LINE));
        if line.starts_with(&format!("Step {}/", self.next_step)) {
            self.next_step += 1;
            self.last_lines.clear();
            // Muster's own steps mean nothing to the reader.
            if !line.contains(" : LABEL muster.") {
                (self.recipe.note)(&format!("build: {}", shorten(&line, 200)));
            }
        } else if !line.is_empty() && !ENGINE_NOISE.iter().any(|noise| line.starts_with(noise)) {
            if self.last_shown.is_none_or(|shown| shown.elapsed() >= PROGRESS_INTERVAL) {
                self.last_shown = Some(Instant::now());
                (self.recipe.progress)(&format!("build: {}", shorten(&line, 100)));
            }
            if self.last_lines.len() == KEPT_LINES {
                self.last_lines.pop_front();
            }
            self.last_lines.push_back(line);
        }
    }

    pub(super) fn show_end(mut self) {
        self.end_line();
        self.last_lines.iter().for_each(|line| (self.recipe.note)(&format!("build: {line}")));
    }
}
