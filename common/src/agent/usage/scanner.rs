//! Picks the model and the usage out of a provider's JSON, byte by byte, however large the rest of it is.

use serde_json::Value;

const MAX_STRING: usize = 256;
const MAX_USAGE: usize = 64 * 1024;

pub(super) enum Found {
    Model(String),
    /// `is_opening` if it stood in a `message`, as the figures that open one of Anthropic's streams do.
    Usage {
        figures: Value,
        is_opening: bool,
    },
}

/// Looks only at the outer object and the `message` or `response` in it, so that nothing a model wrote can pass
/// for usage.
#[derive(Debug, Default)]
pub(super) struct Scanner {
    depth: usize,
    /// How many of the levels that are open now are searched.
    searched: usize,
    is_list: bool,
    in_message: bool,
    in_string: bool,
    is_escaped: bool,
    string: Vec<u8>,
    /// The key whose value comes next.
    key: Vec<u8>,
    usage: Option<Vec<u8>>,
}

impl Scanner {
    pub(super) fn push(&mut self, byte: u8) -> Option<Found> {
        if let Some(usage) = self.usage.as_mut().filter(|usage| usage.len() < MAX_USAGE) {
            usage.push(byte);
        }
        if self.in_string {
            return self.push_in_string(byte);
        }
        let is_searching = self.depth == self.searched;
        match byte {
            b'"' => {
                self.in_string = true;
                self.string.clear();
            }
            b':' if is_searching => self.key = std::mem::take(&mut self.string),
            b',' => self.key.clear(),
            b'{' | b'[' => {
                if is_searching {
                    self.enter(byte);
                }
                self.depth += 1;
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                if is_searching {
                    (self.searched, self.in_message) = (self.depth, false);
                } else if self.depth == self.searched {
                    let figures = serde_json::from_slice(&self.usage.take()?).ok()?;
                    return Some(Found::Usage { figures, is_opening: self.in_message });
                }
            }
            _ => {}
        }
        None
    }

    fn enter(&mut self, bracket: u8) {
        if self.depth == 0 {
            self.is_list = bracket == b'[';
        }
        let outer = usize::from(self.is_list);
        match std::mem::take(&mut self.key).as_slice() {
            _ if self.depth <= outer => self.searched += 1,
            key @ (b"message" | b"response") if self.depth == outer + 1 => {
                self.searched += 1;
                self.in_message = key == b"message";
            }
            b"usage" | b"usageMetadata" => self.usage = Some(vec![bracket]),
            _ => {}
        }
    }

    fn push_in_string(&mut self, byte: u8) -> Option<Found> {
        if byte == b'"' && !self.is_escaped {
            self.in_string = false;
            if matches!(self.key.as_slice(), b"model" | b"modelVersion") {
                let model = serde_json::from_slice(&[b"\"", self.string.as_slice(), b"\""].concat());
                return model.ok().map(Found::Model);
            }
        } else if self.string.len() < MAX_STRING {
            self.string.push(byte);
        }
        self.is_escaped = byte == b'\\' && !self.is_escaped;
        None
    }
}
