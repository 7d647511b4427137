//! Overwrites secrets in a stream with as many asterisks, wherever the stream happens to be cut.

use muster_common::job::grant::Secret;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::sync::Arc;

/// A line of a longer secret that is shorter than this is too common to mask by itself.
const SHORTEST_LINE: usize = 8;
/// Any message may happen to end in fewer of a value's first bytes than this.
const COINCIDENCE: usize = 4;
const IN_A_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Has no `Debug`, so that it cannot end up in a log.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Patterns {
    /// The end of the stream is held back while it could be the start of one of these.
    known: Vec<String>,
    /// Values that the writer does not have. It could guess one byte by byte by watching what is held back, so
    /// for these the stream's last word is held back whatever it is.
    hidden: Vec<String>,
}

/// The ways in which a value is likely to be printed.
fn spellings(value: &str) -> Vec<String> {
    let value = value.trim();
    let in_json = serde_json::Value::from(value).to_string();
    let mut all = vec![
        value.to_owned(),
        value.replace('\n', "\r\n"),
        in_json[1..in_json.len() - 1].to_owned(),
        in_a_url(value),
    ];
    all.extend(value.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE).map(str::to_owned));
    all.retain(|spelling| !spelling.is_empty());
    all.sort();
    all.dedup();
    all
}

/// The last bytes that could be an unfinished `pattern`.
fn tail<'a>(bytes: &'a [u8], pattern: &str) -> &'a [u8] {
    &bytes[bytes.len().saturating_sub(pattern.len() - 1)..]
}

/// How many of the last bytes are the start of one of the patterns.
fn begun(bytes: &[u8], patterns: &[String]) -> usize {
    let lengths = patterns.iter().filter_map(|pattern| {
        let (tail, pattern) = (tail(bytes, pattern), pattern.as_bytes());
        let start =
            memchr::memchr_iter(pattern[0], tail).find(|start| pattern.starts_with(&tail[*start..]))?;
        Some(tail.len() - start)
    });
    lengths.max().unwrap_or(0)
}

pub(crate) fn in_a_url(value: &str) -> String {
    utf8_percent_encode(value, IN_A_URL).to_string()
}

impl Patterns {
    pub(crate) fn of<'a>(values: impl IntoIterator<Item = &'a str>) -> Self {
        Self { known: values.into_iter().flat_map(spellings).collect(), hidden: Vec::new() }
    }

    /// For a stream that a job reads, and into which it may be able to put its guesses.
    pub(crate) fn hidden<'a>(values: impl IntoIterator<Item = &'a str>) -> Self {
        Self { known: Vec::new(), hidden: values.into_iter().flat_map(spellings).collect() }
    }

    pub(crate) fn for_log(secrets: &[Secret]) -> Self {
        let those = |is_bound: bool| {
            let chosen = secrets.iter().filter(|secret| secret.hosts.is_empty() != is_bound);
            chosen.flat_map(|secret| spellings(&secret.value)).collect()
        };
        Self { known: those(false), hidden: those(true) }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.known.is_empty() && self.hidden.is_empty()
    }

    /// For text that is whole.
    pub(crate) fn mask(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = bytes.to_vec();
        self.overwrite(bytes, &mut masked);
        masked
    }

    pub(crate) fn mask_text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.mask(text.as_bytes())).into_owned()
    }

    fn overwrite(&self, original: &[u8], masked: &mut [u8]) {
        for pattern in self.known.iter().chain(&self.hidden) {
            let (finder, mut from) = (memchr::memmem::Finder::new(pattern), 0);
            while let Some(found) = finder.find(&original[from..]) {
                masked[from + found..][..pattern.len()].fill(b'*');
                from += found + 1;
            }
        }
    }

    /// How many of the last bytes may belong to a secret that is not complete yet.
    fn undecided(&self, bytes: &[u8]) -> usize {
        let last_word = self.hidden.iter().map(|pattern| {
            let ends_word = |byte: u8| {
                (!byte.is_ascii_graphic() || b"\"]}".contains(&byte)) && !pattern.as_bytes().contains(&byte)
            };
            tail(bytes, pattern).iter().rev().take_while(|byte| !ends_word(**byte)).count()
        });
        last_word.fold(begun(bytes, &self.known), usize::max)
    }
}

pub(crate) struct Masker {
    patterns: Arc<Patterns>,
    /// What is held back, as it came and as it will go.
    original: Vec<u8>,
    masked: Vec<u8>,
    /// How many of those have gone already. They stay, so that the rest of a value that they begin is masked.
    gone: usize,
}

impl Masker {
    pub(crate) fn new(patterns: Arc<Patterns>) -> Self {
        Self { patterns, original: Vec::new(), masked: Vec::new(), gone: 0 }
    }

    /// Returns what is safe to pass on now.
    pub(crate) fn feed<'a>(&mut self, data: &'a [u8]) -> Cow<'a, [u8]> {
        if self.patterns.is_empty() {
            return data.into();
        }
        self.original.extend(data);
        self.masked.extend(data);
        self.patterns.overwrite(&self.original, &mut self.masked);
        let decided = self.original.len() - self.patterns.undecided(&self.original);
        let passed = self.pass_on(decided);
        self.original.drain(..decided);
        self.masked.drain(..decided);
        self.gone -= decided;
        passed.into()
    }

    fn pass_on(&mut self, up_to: usize) -> Vec<u8> {
        let from = self.gone;
        self.gone = up_to.max(from);
        self.masked[from..self.gone].to_vec()
    }

    pub(crate) fn buffered(&self) -> usize {
        self.masked.len() - self.gone
    }

    /// For a stream that has paused, and whose reader must not wait for ever for the end of a message. Gives up
    /// what is held back, unless it is too like the start of a value to be chance.
    pub(crate) fn flush_after_silence(&mut self) -> Vec<u8> {
        let Patterns { known, hidden } = &*self.patterns;
        let begun = begun(&self.original, known).max(begun(&self.original, hidden));
        self.pass_on(self.masked.len() - if begun < COINCIDENCE { 0 } else { begun })
    }

    /// Gives up what is held back, at the end of the stream.
    pub(crate) fn flush(&mut self) -> Vec<u8> {
        self.pass_on(self.masked.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn secret(value: &str, is_bound: bool) -> Secret {
        let hosts = Vec::from_iter(is_bound.then(|| "example.com".to_owned()));
        Secret::new("KEY".parse().unwrap(), value.to_owned(), &hosts).unwrap()
    }

    #[test]
    fn each_long_line_and_the_json_spelling_are_masked_and_an_empty_secret_masks_nothing() {
        let patterns = Patterns::of(["first \"line\"\nab\nthe last line\n", "", " \n"]);
        assert_eq!(patterns.mask_text("> the last line, ab"), "> *************, ab");
        assert_eq!(patterns.mask_text(r#"first \"line\"\nab\nthe last line"#), "*".repeat(33));
        assert!(Patterns::of(["", " \n"]).is_empty());
    }

    #[test]
    fn what_is_held_back_says_nothing_about_a_value_that_the_job_does_not_have() {
        let buffered = |is_bound, guess: &str| {
            let mut masker = Masker::new(Patterns::for_log(&[secret("hunter2hunter2", is_bound)]).into());
            masker.feed(guess.as_bytes());
            masker.buffered()
        };
        assert_eq!(
            [buffered(true, "a hunt"), buffered(true, "a hunx"), buffered(true, "a hunt\n")],
            [4, 4, 0]
        );
        assert_eq!([buffered(false, "a hunt"), buffered(false, "a hunx")], [4, 0]);
    }

    #[test]
    fn a_value_in_a_url_is_masked() {
        assert_eq!(Patterns::of(["a+b/c="]).mask_text("?k=a%2Bb%2Fc%3D&"), "?k=************&");
    }

    fn echo_masker() -> Masker {
        Masker::new(Patterns::hidden(["hunter2hunter2"]).into())
    }

    #[test]
    fn where_an_answer_is_cut_does_not_confirm_a_guess_and_a_whole_message_is_not_held() {
        let passed = |text: &str| String::from_utf8(echo_masker().feed(text.as_bytes()).into()).unwrap();
        assert_eq!([passed("no such hunte"), passed("no such huntx")], ["no such "; 2]);
        for whole in ["data: hunte\n\n", r#"{"text":"hunte"}"#] {
            assert_eq!(passed(whole), whole);
        }
    }

    #[test]
    fn a_pause_in_a_value_lets_out_no_more_than_its_first_bytes() {
        for cut in 1..14 {
            let (mut masker, (start, rest)) = (echo_masker(), b"hunter2hunter2 end".split_at(cut));
            let passed = [
                masker.feed(start).into(),
                masker.flush_after_silence(),
                masker.feed(rest).into(),
                masker.flush(),
            ];
            let shown = if cut < COINCIDENCE { &"hunter"[..cut] } else { "" };
            assert_eq!(String::from_utf8(passed.concat()).unwrap(), format!("{shown:*<14} end"));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(5), ..Default::default() })]

        #[test]
        fn however_a_stream_is_cut_it_is_masked_as_if_it_were_whole(
            values in prop::collection::vec(("[ab][ab ]{0,3}[ab]", any::<bool>()), 1..3),
            pieces in prop::collection::vec("[ab \n]{0,4}", 0..12),
        ) {
            let secrets: Vec<_> = values.iter().map(|(value, is_bound)| secret(value, *is_bound)).collect();
            let patterns = Arc::new(Patterns::for_log(&secrets));
            let mut masker = Masker::new(patterns.clone());
            let mut passed: Vec<u8> = pieces.iter().flat_map(|piece| masker.feed(piece.as_bytes()).into_owned()).collect();
            passed.extend(masker.flush());
            let passed = String::from_utf8(passed).unwrap();
            prop_assert!(values.iter().all(|(value, _)| !passed.contains(value)));
            prop_assert_eq!(passed, patterns.mask_text(&pieces.concat()));
        }
    }
}
