//! How many tokens a job used, and what they cost.

mod meter;
mod money;
mod prices;
mod rate_limit;
mod scanner;
mod tier;

pub use meter::Meter;
pub use money::Money;
pub use prices::{Price, Prices};
pub use rate_limit::{rate_limit, reset_time};

use crate::base::text::shorten;
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::AddAssign;

/// Stands for the model where nothing named it. It has no price unless the operator gives it one.
const UNKNOWN_MODEL: &str = "unknown";
/// A job chooses the names, so further models count as unknown.
const MAX_MODELS: usize = 64;

crate::string_enum! {
    /// What usage can be summed by.
    pub enum Dimension { Day, Person, Agent, Repository, Team }
}

impl Dimension {
    pub fn of(self, sum: &muster_proto::v1::UsageSum) -> Option<&String> {
        match self {
            Self::Day => sum.day.as_ref(),
            Self::Person => sum.person.as_ref(),
            Self::Agent => sum.agent.as_ref(),
            Self::Repository => sum.repository.as_ref(),
            Self::Team => sum.team.as_ref(),
        }
    }
}

/// No token is in two of these.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tokens {
    /// Neither read from the provider's cache nor written to it.
    pub input: u64,
    pub cached_input: u64,
    pub cache_write: u64,
    /// Reasoning included.
    pub output: u64,
}

impl Tokens {
    /// For providers whose count of input includes what the cache served and took.
    pub fn from_inclusive(all_input: u64, cached_input: u64, cache_write: u64, output: u64) -> Self {
        let input = all_input.saturating_sub(cached_input).saturating_sub(cache_write);
        Self { input, cached_input, cache_write, output }
    }

    pub fn all_input(&self) -> u64 {
        self.input.saturating_add(self.cached_input).saturating_add(self.cache_write)
    }

    pub fn total(&self) -> u64 {
        self.all_input().saturating_add(self.output)
    }

    pub(crate) fn combine(self, other: Self, how: fn(u64, u64) -> u64) -> Self {
        Self {
            input: how(self.input, other.input),
            cached_input: how(self.cached_input, other.cached_input),
            cache_write: how(self.cache_write, other.cache_write),
            output: how(self.output, other.output),
        }
    }
}

impl AddAssign for Tokens {
    fn add_assign(&mut self, other: Self) {
        *self = self.combine(other, u64::saturating_add);
    }
}

/// Tokens by model. The default has counted nothing, which is not the same as having counted 0.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    models: BTreeMap<String, Tokens>,
    is_partial: bool,
}

impl Usage {
    pub fn of(model: Option<&str>, tokens: Tokens) -> Self {
        let mut usage = Self::default();
        usage.count(model, tokens);
        usage
    }

    /// Something was used and not counted. Any sum that includes this is partial.
    pub fn unknown() -> Self {
        Self { is_partial: true, ..Self::default() }
    }

    pub fn count(&mut self, model: Option<&str>, tokens: Tokens) {
        let model = model.filter(|model| !model.is_empty()).map(|model| shorten(model, 200));
        let model = model.filter(|model| self.models.len() < MAX_MODELS || self.models.contains_key(model));
        *self.models.entry(model.unwrap_or_else(|| UNKNOWN_MODEL.to_owned())).or_default() += tokens;
    }

    pub fn models(&self) -> impl Iterator<Item = (&str, Tokens)> {
        self.models.iter().map(|(model, tokens)| (model.as_str(), *tokens))
    }

    /// The sum over all models, or `None` if nothing was counted.
    pub fn tokens(&self) -> Option<Tokens> {
        self.models.values().copied().reduce(|sum, tokens| sum.combine(tokens, u64::saturating_add))
    }

    /// Whether more was used than was counted.
    pub fn is_partial(&self) -> bool {
        self.is_partial
    }

    /// What this holds that an earlier count of the same thing did not.
    pub fn beyond(&self, earlier: &Self) -> Self {
        let mut rest = Self { is_partial: self.is_partial && !earlier.is_partial, ..Self::default() };
        for (model, tokens) in self.models() {
            match earlier.models.get(model).map(|before| tokens.combine(*before, u64::saturating_sub)) {
                Some(more) if more.total() == 0 => {}
                more => rest.count(Some(model), more.unwrap_or(tokens)),
            }
        }
        rest
    }

    /// Gives the tokens of no known model to this one, for agents whose events name none.
    pub fn assuming_model(mut self, model: &str) -> Self {
        let unknown: Vec<_> =
            self.models.extract_if(.., |key, _| tier::Tier::split(key).0 == UNKNOWN_MODEL).collect();
        for (key, tokens) in unknown {
            self.count(Some(&tier::Tier::split(&key).1.key(model)), tokens);
        }
        self
    }
}

impl AddAssign<&Usage> for Usage {
    fn add_assign(&mut self, other: &Usage) {
        other.models().for_each(|(model, tokens)| self.count(Some(model), tokens));
        self.is_partial = self.is_partial || other.is_partial;
    }
}

impl From<&Usage> for proto::Usage {
    fn from(usage: &Usage) -> Self {
        let tokens = |Tokens { input, cached_input, cache_write, output }| proto::Tokens {
            input,
            cached_input,
            cache_write,
            output,
        };
        let models = usage.models().map(|(model, counted)| (model.to_owned(), tokens(counted)));
        Self { models: models.collect(), partial: usage.is_partial }
    }
}

impl From<proto::Usage> for Usage {
    fn from(proto::Usage { models, partial }: proto::Usage) -> Self {
        let mut usage = Self { is_partial: partial, ..Self::default() };
        for (model, proto::Tokens { input, cached_input, cache_write, output }) in models {
            usage.count(Some(&model), Tokens { input, cached_input, cache_write, output });
        }
        usage
    }
}

impl<'a> std::iter::Sum<&'a Usage> for Usage {
    fn sum<I: Iterator<Item = &'a Usage>>(parts: I) -> Self {
        let mut sum = Self::default();
        parts.for_each(|part| sum += part);
        sum
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOME: Tokens = Tokens { input: 1, cached_input: 2, cache_write: 3, output: 4 };

    #[test]
    fn what_was_not_counted_never_becomes_zero() {
        let nothing: Usage = [Usage::default(), Usage::unknown()].iter().sum();
        assert_eq!(nothing.tokens(), None);
        let some: Usage = [nothing, Usage::of(Some("a"), SOME), Usage::of(None, SOME)].iter().sum();
        assert_eq!((some.tokens().unwrap().total(), some.is_partial()), (20, true));
        assert_eq!(serde_json::from_value::<Usage>(serde_json::json!(some)).unwrap(), some);
        assert_eq!(some.assuming_model("a").models().map(|(model, _)| model).collect::<Vec<_>>(), ["a"]);
    }

    #[test]
    fn endless_models_are_counted_in_bounded_room() {
        let mut usage = Usage::default();
        (0..1000).for_each(|number| usage.count(Some(&number.to_string()), SOME));
        assert_eq!((usage.models().count(), usage.tokens().unwrap().total()), (MAX_MODELS + 1, 10_000));
    }
}
