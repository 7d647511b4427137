//! A key in a file, under which secrets are encrypted at rest.

use crate::base::{files, keys};
use anyhow::{Context, Result, anyhow};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use std::path::Path;

pub struct SealingKey(LessSafeKey);

impl SealingKey {
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let Some(text) = files::read_if_present(path)? else { return Ok(None) };
        Self::from_hex(&text).map(Some).with_context(|| format!("{} is damaged", path.display()))
    }

    pub fn from_hex(text: &[u8]) -> Result<Self> {
        Self::from_bytes(&hex::decode(text.trim_ascii()).unwrap_or_default())
    }

    fn create(path: &Path) -> Result<Self> {
        let bytes = keys::random_secret::<32>()?;
        files::write_durably(path, format!("{}\n", hex::encode(bytes)).as_bytes())?;
        Self::from_bytes(&bytes)
    }

    /// Safe when two processes do it at once: both end up with the same key.
    pub fn read_or_create(path: &Path) -> Result<Self> {
        let folder = std::fs::File::open(path.parent().unwrap_or(Path::new(".")))?;
        folder.lock()?;
        // An empty file holds no key that could be lost.
        if path.metadata().is_ok_and(|file| file.len() == 0) {
            return Self::create(path);
        }
        Self::read(path)?.map_or_else(|| Self::create(path), Ok)
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let key =
            UnboundKey::new(&CHACHA20_POLY1305, bytes).map_err(|_| anyhow!("it must be 64 hex digits"))?;
        Ok(Self(LessSafeKey::new(key)))
    }

    /// `purpose` is authenticated too, so that one row's value cannot be moved to another.
    pub fn seal(&self, purpose: &str, plain: &[u8]) -> Result<Vec<u8>> {
        let nonce = keys::random_secret::<NONCE_LEN>()?;
        let mut sealed = plain.to_vec();
        (self.0.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(purpose),
            &mut sealed,
        ))
        .map_err(|_| anyhow!("the value is too long to encrypt"))?;
        Ok([&nonce[..], &sealed].concat())
    }

    pub fn unseal(&self, purpose: &str, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk::<NONCE_LEN>()?;
        let mut buffer = rest.to_vec();
        let plain =
            self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(purpose), &mut buffer);
        Some(plain.ok()?.to_vec())
    }
}
