//! A token that reads must be written as it reads.
#![no_main]

use muster_common::fleet::token::Token;

libfuzzer_sys::fuzz_target!(|input: &str| {
    if let Ok(token) = input.parse::<Token>() {
        assert_eq!(token.to_string().parse::<Token>().map(|again| again.to_string()), Ok(token.to_string()));
    }
});
