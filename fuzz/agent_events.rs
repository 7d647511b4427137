//! An agent's output means the same however it is cut.
#![no_main]

use muster_common::agent::events::{Format, Reader, Summary};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    use Format::{Acp, Claude, Codex, Copilot, Cursor, Gemini, Opencode};
    for format in [Acp, Claude, Codex, Copilot, Cursor, Gemini, Opencode] {
        let read = |piece: usize| {
            let mut reader = Reader::new(format);
            let events: Vec<_> = input.chunks(piece).flat_map(|piece| reader.feed(piece)).collect();
            [events, reader.finish()].concat()
        };
        let (events, mut summary) = (read(usize::MAX), Summary::default());
        assert_eq!(events, read(7));
        events.iter().for_each(|event| summary.add(event));
        summary.usage();
    }
});
