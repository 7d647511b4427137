//! Counts the tokens of one HTTP response from Anthropic, OpenAI or Gemini as it passes.

use super::scanner::{Found, Scanner};
use super::{Tokens, Usage};
use serde_json::Value;

const DATA_FIELD: &[u8] = b"data:";

#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Place {
    #[default]
    Start,
    /// The body is one JSON document.
    Document,
    /// This many bytes into a line of server-sent events that may be data.
    Field(usize),
    Data,
    OtherField,
}

/// Takes the body after any content encoding was undone. Its memory does not grow with the body.
#[derive(Debug, Default)]
pub struct Meter {
    place: Place,
    after_return: bool,
    scanner: Scanner,
    model: Option<String>,
    /// As the provider counts them: see `input_includes_cache`.
    figures: Option<Tokens>,
    input_includes_cache: bool,
    cached_for_an_hour: u64,
    is_closed: bool,
}

impl Meter {
    pub fn feed(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.push(*byte));
    }

    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// So far. OpenAI gives no figure before the end of a stream, and Anthropic none for the output.
    pub fn tokens(&self) -> Option<Tokens> {
        let figures @ Tokens { input, cached_input, cache_write, output } = self.figures?;
        Some(match self.input_includes_cache {
            true => Tokens::from_inclusive(input, cached_input, cache_write, output),
            false => figures,
        })
    }

    /// So far. It is partial if a model began to answer and its closing figures have not come.
    pub fn usage(&self) -> Usage {
        let has_begun = self.model.is_some() || self.figures.is_some();
        let mut usage = if has_begun && !self.is_closed { Usage::unknown() } else { Usage::default() };
        if let Some(tokens) = self.tokens() {
            usage += &Usage::of_request(self.model(), tokens, self.cached_for_an_hour);
        }
        usage
    }

    fn push(&mut self, byte: u8) {
        let after_return = std::mem::replace(&mut self.after_return, byte == b'\r');
        if self.place == Place::Start {
            self.place = match byte {
                b'{' | b'[' => Place::Document,
                _ if byte.is_ascii_graphic() => Place::Field(0),
                _ => return,
            };
        }
        match (self.place, byte) {
            (Place::Document, _) => self.scan(byte),
            (_, b'\n') if after_return => {}
            // An empty line ends an event.
            (Place::Field(0), b'\r' | b'\n') => self.scanner = Scanner::default(),
            (_, b'\r' | b'\n') => self.place = Place::Field(0),
            (Place::Data, _) => self.scan(byte),
            (Place::Field(at), _) if DATA_FIELD.get(at) == Some(&byte) => {
                self.place = if at + 1 == DATA_FIELD.len() { Place::Data } else { Place::Field(at + 1) };
            }
            _ => self.place = Place::OtherField,
        }
    }

    fn scan(&mut self, byte: u8) {
        match self.scanner.push(byte) {
            Some(Found::Model(model)) if !model.is_empty() => self.model = Some(model),
            Some(Found::Usage { figures, is_opening }) => self.note(&figures, is_opening),
            _ => {}
        }
    }

    fn note(&mut self, figures: &Value, is_opening: bool) {
        let first = |places: &[&str]| places.iter().find_map(|place| figures.pointer(place)?.as_u64());
        let input = first(&["/input_tokens", "/prompt_tokens", "/promptTokenCount"]);
        let output = first(&["/output_tokens", "/completion_tokens", "/candidatesTokenCount"]);
        if input.is_none() && output.is_none() {
            return;
        }
        let included_read = first(&[
            "/input_tokens_details/cached_tokens",
            "/prompt_tokens_details/cached_tokens",
            "/cachedContentTokenCount",
        ]);
        let included_write =
            first(&["/input_tokens_details/cache_write_tokens", "/prompt_tokens_details/cache_write_tokens"]);
        self.input_includes_cache |= included_read.or(included_write).is_some();
        let plus =
            |count: Option<u64>, place| count.unwrap_or(0).saturating_add(first(&[place]).unwrap_or(0));
        let found = Tokens {
            input: plus(input, "/toolUsePromptTokenCount"),
            cached_input: included_read.or(first(&["/cache_read_input_tokens"])).unwrap_or(0),
            cache_write: included_write.or(first(&["/cache_creation_input_tokens"])).unwrap_or(0),
            output: plus(output, "/thoughtsTokenCount"),
        };
        // Each figure in a stream is a total so far.
        self.figures = Some(self.figures.unwrap_or_default().combine(found, u64::max));
        self.is_closed = !is_opening;
        self.cached_for_an_hour =
            self.cached_for_an_hour.max(first(&["/cache_creation/ephemeral_1h_input_tokens"]).unwrap_or(0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const ANTHROPIC: &str = concat!(
        "event: message_start\n",
        r#"data: {"message":{"model":"m","usage":{"input_tokens":60,"cache_read_input_tokens":40,"output_tokens":1}}}"#,
        "\n\nevent: message_delta\n",
        r#"data: {"delta":{},"usage":{"input_tokens":null,"output_tokens":20}}"#,
        "\n\n"
    );
    const RESPONSES: &str = concat!(
        r#"data: {"response":{"model":"m","usage":null}}"#,
        "\r\n\r\n: a \"comment\r\n",
        r#"data: {"response":{"output":[{"text":"}\\"}],"usage":"#,
        "\r\n",
        r#"data: {"input_tokens":100,"input_tokens_details":{"cached_tokens":40},"output_tokens":20}}}"#,
        "\r\n\r\n"
    );
    const BODIES: [&str; 5] = [
        ANTHROPIC,
        RESPONSES,
        r#"{"model":"m","usage":{"input_tokens":60,"cache_read_input_tokens":40,"output_tokens":20},
            "content":[{"input":{"model":"x","usage":{"output_tokens":999}},"text":"\"usage\":{"}]}"#,
        concat!(
            r#"data:{"model":"m","choices":[],"usage":{"prompt_tokens":100,"completion_tokens":20,"#,
            r#""prompt_tokens_details":{"cached_tokens":40}}}"#,
            "\n\ndata: [DONE]\n\n"
        ),
        r#" [{"usageMetadata":{"promptTokenCount":100},"modelVersion":"m"},
            {"usageMetadata":{"promptTokenCount":100,"cachedContentTokenCount":40,"candidatesTokenCount":15,
            "thoughtsTokenCount":5}}]"#,
    ];
    const USED: Tokens = Tokens { input: 60, cached_input: 40, cache_write: 0, output: 20 };

    fn metered(body: &str) -> Meter {
        let mut meter = Meter::default();
        body.as_bytes().chunks(7).for_each(|chunk| meter.feed(chunk));
        meter
    }

    #[test]
    fn each_providers_figures_come_out_the_same() {
        for body in BODIES {
            assert_eq!(metered(body).usage(), Usage::of(Some("m"), USED), "{body}");
        }
        assert_eq!(metered(r#"{"error":{"message":"no"}}"#).usage(), Usage::default());
    }

    #[test]
    fn a_stream_that_was_cut_off_gives_what_is_known_and_says_that_it_is_not_all() {
        let usage = metered(&ANTHROPIC[..ANTHROPIC.len() - 10]).usage();
        assert_eq!((usage.tokens(), usage.is_partial()), (Some(Tokens { output: 1, ..USED }), true));
        let meter = metered(&RESPONSES[..RESPONSES.len() - 20]);
        assert_eq!((meter.model(), meter.usage()), (Some("m"), Usage::unknown()));
    }

    #[test]
    fn a_huge_answer_is_not_kept() {
        let mut meter = metered(&format!(r#"{{"text":"{}"#, "a".repeat(1 << 20)));
        assert!(format!("{meter:?}").len() < 4096);
        meter.feed(br#"","usage":{"output_tokens":3}}"#);
        assert_eq!(meter.tokens().unwrap().output, 3);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(4), ..Default::default() })]

        #[test]
        fn a_broken_event_does_not_hide_the_next(noise in r#"([\[\]{}":,\\ é]|"usage":|"message":|"model":){0,30}"#) {
            let meter = metered(&format!("data: {noise}\n\n{ANTHROPIC}"));
            prop_assert_eq!(meter.usage(), Usage::of(Some("m"), USED));
        }
    }
}
