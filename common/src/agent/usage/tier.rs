//! What makes a request cost more than its model's usual price.
//!
//! Usage is kept by model, so such tokens are kept under the model's name with a suffix, as in `name|over272k|1h`.

use super::{Tokens, Usage};

/// In thousands of tokens: the lengths of prompt past which some model costs more.
const THRESHOLDS: [u64; 3] = [272, 200, 100];

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Tier {
    /// The largest of [`THRESHOLDS`] that the prompt has passed, or 0.
    pub prompt_over: u64,
    /// These are writes to a cache that lasts an hour.
    pub is_cached_for_an_hour: bool,
}

impl Tier {
    pub(super) fn split(key: &str) -> (&str, Self) {
        let (model, is_cached_for_an_hour) =
            key.strip_suffix("|1h").map_or((key, false), |model| (model, true));
        let long = model
            .rsplit_once("|over")
            .and_then(|(model, length)| Some((model, length.strip_suffix('k')?.parse().ok()?)));
        let (model, prompt_over) = long.unwrap_or((model, 0));
        (model, Self { prompt_over, is_cached_for_an_hour })
    }

    pub(super) fn key(self, model: &str) -> String {
        let long = if self.prompt_over > 0 { format!("|over{}k", self.prompt_over) } else { String::new() };
        format!("{model}{long}{}", if self.is_cached_for_an_hour { "|1h" } else { "" })
    }
}

impl Usage {
    /// One request. `cached_for_an_hour` is a part of its writes to the cache.
    pub fn of_request(model: Option<&str>, tokens: Tokens, cached_for_an_hour: u64) -> Self {
        let model = model.filter(|model| !model.is_empty()).unwrap_or(super::UNKNOWN_MODEL);
        let prompt_over =
            THRESHOLDS.into_iter().find(|length| tokens.all_input() > length * 1000).unwrap_or(0);
        let (tier, lasting) =
            (Tier { prompt_over, is_cached_for_an_hour: false }, cached_for_an_hour.min(tokens.cache_write));
        let mut usage =
            Self::of(Some(&tier.key(model)), Tokens { cache_write: tokens.cache_write - lasting, ..tokens });
        if lasting > 0 {
            usage.count(
                Some(&Tier { is_cached_for_an_hour: true, ..tier }.key(model)),
                Tokens { cache_write: lasting, ..Tokens::default() },
            );
        }
        usage
    }

    /// This total, in which the tokens of `requests` that cost more are set apart again.
    pub fn with_tiers_of(mut self, requests: &Self) -> Self {
        for (key, tokens) in requests.models() {
            let (model, tier) = Tier::split(key);
            if let Some(plain) = self.models.get_mut(model).filter(|_| tier != Tier::default()) {
                let moved = tokens.combine(*plain, u64::min);
                *plain = plain.combine(moved, u64::saturating_sub);
                self.count(Some(key), moved);
            }
        }
        self
    }
}
