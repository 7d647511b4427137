//! A model server's answer counts the same however it is cut.
#![no_main]

use muster_common::agent::usage::{Meter, Prices};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let count = |piece: usize| {
        let mut meter = Meter::default();
        input.chunks(piece).for_each(|piece| meter.feed(piece));
        meter.usage()
    };
    assert_eq!(count(usize::MAX), count(3));
    Prices::default().cost(&count(usize::MAX));
});
