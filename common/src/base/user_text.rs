//! Turns what a person saved or piped in into text. Every file that users write is read through here.

use crate::{Error, require};
use std::io::Read;

pub const MAX_BYTES: usize = 1024 * 1024;

/// Decodes UTF-8, or UTF-16 with a byte order mark, and drops the mark. `name` says in a message what was read.
pub fn decode(name: &str, bytes: &[u8]) -> Result<String, Error> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let fault = text.find(|character| character == '\0' || (is_malformed && character == '\u{fffd}'));
    if let Some(offset) = fault {
        let line = text[..offset].split('\n').count();
        return Err(Error::invalid(format!("{name}:{line}: this is not UTF-8 text")).hint("save it as UTF-8"));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Like [`decode`], for at most 1 MiB, and with LF for CRLF.
pub fn plain(name: &str, bytes: &[u8]) -> Result<String, Error> {
    require!(bytes.len() <= MAX_BYTES, "{name} is larger than 1 MiB");
    Ok(decode(name, bytes)?.replace("\r\n", "\n"))
}

/// Like [`plain`]. It stops reading as soon as the input is too large.
pub fn read(name: &str, from: impl Read) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let read = from.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes);
    read.map_err(|error| Error::invalid(format!("cannot read {name}: {error}")))?;
    plain(name, &bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_save_a_file_gives_the_same_text() {
        let marked = "\u{feff}é😀\r\nb\r\n";
        let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in ["é😀\nb\n".as_bytes(), marked.as_bytes(), &little, &big] {
            assert_eq!(read("f", bytes).unwrap(), "é😀\nb\n");
        }
    }

    #[test]
    fn other_bytes_are_refused_with_their_line() {
        for bytes in [&b"a\ncaf\xe9"[..], b"a\nb\0c\0", b"\xff\xfea\0\n\0b"] {
            assert_eq!(
                read("f", bytes).unwrap_err().to_string(),
                "f:2: this is not UTF-8 text; save it as UTF-8"
            );
        }
        assert_eq!(read("f", std::io::repeat(b'a')).unwrap_err().to_string(), "f is larger than 1 MiB");
    }
}
