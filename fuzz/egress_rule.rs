//! A rule on the first line, and a path for it to judge on the second.
#![no_main]

use muster_common::network::{Destination, Host, Rule};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (rule, path) = input.split_once('\n').unwrap_or((input, "/"));
    if let (Ok(rule), Some(host)) = (rule.parse::<Rule>(), Host::parse("api.example.com")) {
        assert_eq!(rule.to_string().parse(), Ok(rule.clone()));
        assert!(rule.covers(&rule));
        let destination = Destination { host, port: 443 };
        assert!(!rule.permits(&destination, "GET", path) || rule.reaches(&destination));
    }
});
