//! The addresses of a fleet's other hubs, as its leader last told them. A home's login and its node share the book.

use crate::base::files::StateFile;
use crate::base::home::Home;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;
use x509_parser::extensions::GeneralName;

/// A hub's certificate names each as a URI with this in front.
pub const SCHEME: &str = "muster://";
const MAX_ADDRESSES: usize = 32;

static FILE: OnceLock<PathBuf> = OnceLock::new();

/// By the SHA-256 of each fleet's authority. This is a stored format.
#[derive(Default, Serialize, Deserialize)]
struct Book {
    fleets: BTreeMap<String, Vec<String>>,
}

impl StateFile for Book {
    const FORMAT: u32 = 1;
}

/// Without this, the process keeps no book.
pub fn keep_in(home: &Home) {
    let _ = FILE.set(home.path().join("hubs.json"));
}

fn load() -> Book {
    FILE.get().and_then(|file| Book::load(file).ok()?).unwrap_or_default()
}

pub(crate) fn of(authority_sha256: &str) -> Vec<String> {
    load().fleets.remove(authority_sha256).unwrap_or_default()
}

/// If it cannot be saved, the addresses from the token are still there.
pub fn note(authority_sha256: &str, addresses: &[String]) {
    let valid = addresses.iter().filter_map(|address| crate::config::settings::values::address(address).ok());
    let addresses: Vec<_> = valid.take(MAX_ADDRESSES).collect();
    let Some(file) = FILE.get().filter(|_| !addresses.is_empty()) else { return };
    let mut book = load();
    if book.fleets.insert(authority_sha256.to_owned(), addresses.clone()) != Some(addresses) {
        let _ = book.save(file);
    }
}

/// The certificate must have been verified.
pub(crate) fn learn_from(certificate: &[u8], authority_sha256: &str) {
    let Ok((_, certificate)) = x509_parser::parse_x509_certificate(certificate) else { return };
    let Ok(Some(names)) = certificate.subject_alternative_name() else { return };
    let addresses = names.value.general_names.iter().filter_map(|name| match name {
        GeneralName::URI(uri) => uri.strip_prefix(SCHEME).map(str::to_owned),
        _ => None,
    });
    note(authority_sha256, &addresses.collect::<Vec<_>>());
}

/// With none twice.
pub fn joined(first: &[String], others: &[String]) -> Vec<String> {
    first.iter().chain(others.iter().filter(|other| !first.contains(other))).cloned().collect()
}
