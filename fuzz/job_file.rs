//! A job file, or a repository's defaults, which the hub reads.
#![no_main]

use muster_common::agent::Agents;
use muster_common::config::job_file::{Options, RepositoryDefaults};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = RepositoryDefaults::read(input, &Agents::default());
    match Options::read("job.toml", input) {
        Ok(options) => drop(options.specs()),
        Err(fault) => {
            assert!(fault.to_string().starts_with("job.toml") && !fault.to_string().contains('\x1b'))
        }
    }
});
