//! What each model's tokens cost.

use super::tier::Tier;
use super::{Money, Tokens, Usage};
use crate::base::text::quoted;
use crate::{Error, require};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;

const KEYS: [&str; 4] = ["input", "cached_input", "cache_write", "output"];

/// List prices of December 2026 in dollars, in the order of [`KEYS`]: the standard tier, the shortest-lived cache,
/// and a short prompt.
const BUILT_IN: &[(&[&str], [f64; 4])] = &[
    (&["claude-fable-5-2", "claude-mythos-5-2"], [8.0, 0.2, 10.0, 40.0]),
    (&["claude-fable-5-1", "claude-mythos-5-1"], [10.0, 0.25, 12.5, 50.0]),
    (&["claude-fable-5", "claude-mythos-5"], [10.0, 1.0, 12.5, 50.0]),
    (&["claude-opus-5-6", "claude-opus-5-5"], [4.0, 0.2, 5.0, 20.0]),
    (&["claude-opus-5", "claude-opus-4-8", "claude-opus-4-7"], [5.0, 0.5, 6.25, 25.0]),
    (&["claude-opus-4-6", "claude-opus-4-5"], [5.0, 0.5, 6.25, 25.0]),
    (&["claude-opus-4-1", "claude-opus-4"], [15.0, 1.5, 18.75, 75.0]),
    (&["claude-sonnet-5-6", "claude-sonnet-5-5"], [2.0, 0.1, 2.5, 10.0]),
    (&["claude-sonnet-5"], [2.0, 0.2, 2.5, 10.0]),
    (&["claude-sonnet-4-6", "claude-sonnet-4-5", "claude-sonnet-4"], [3.0, 0.3, 3.75, 15.0]),
    (&["claude-haiku-5-5"], [0.1, 0.01, 0.125, 0.5]),
    (&["claude-haiku-4-5"], [1.0, 0.1, 1.25, 5.0]),
    (&["gpt-6.3-astra", "gpt-6.2-astra"], [8.0, 0.4, 10.0, 40.0]),
    (&["gpt-6.2-sol", "gpt-6.1-sol"], [2.0, 0.1, 2.5, 10.0]),
    (&["gpt-6.1-terra"], [1.0, 0.05, 1.25, 5.0]),
    (&["gpt-6-astra"], [10.0, 1.0, 12.5, 50.0]),
    (&["gpt-6-sol"], [2.0, 0.2, 2.5, 10.0]),
    (&["gpt-6-luna"], [0.1, 0.01, 0.125, 0.5]),
    (&["gpt-5.6", "gpt-5.6-sol"], [5.0, 0.5, 6.25, 30.0]),
    (&["gpt-5.6-terra"], [2.0, 0.2, 2.5, 12.0]),
    (&["gpt-5.6-luna"], [0.2, 0.02, 0.25, 1.2]),
    (&["gpt-5.5"], [5.0, 0.5, 5.0, 30.0]),
    (&["gpt-5.4"], [2.5, 0.25, 2.5, 15.0]),
    (&["gpt-5.4-mini"], [0.75, 0.075, 0.75, 4.5]),
    (&["gpt-5.4-nano"], [0.2, 0.02, 0.2, 1.25]),
    (&["gpt-5.3-codex", "gpt-5.2-codex", "gpt-5.2"], [1.75, 0.175, 1.75, 14.0]),
    (&["gpt-5.1", "gpt-5.1-codex", "gpt-5.1-codex-max", "gpt-5", "gpt-5-codex"], [1.25, 0.125, 1.25, 10.0]),
    (&["gpt-5.1-codex-mini", "gpt-5-mini"], [0.25, 0.025, 0.25, 2.0]),
    (&["gpt-5-nano"], [0.05, 0.005, 0.05, 0.4]),
    (&["gemini-4-argon", "gemini-4-carbon"], [4.0, 0.2, 4.0, 20.0]),
    (&["gemini-4-neon"], [3.0, 0.15, 3.0, 15.0]),
    (&["gemini-4-hydrogen"], [1.5, 0.075, 1.5, 7.5]),
    (&["gemini-3.8-flash", "gemini-3.7-flash", "gemini-3.6-flash"], [0.75, 0.075, 0.75, 3.75]),
    (&["gemini-3.5-flash"], [1.5, 0.15, 1.5, 9.0]),
    (&["gemini-3.5-flash-lite", "gemini-2.5-flash"], [0.3, 0.03, 0.3, 2.5]),
    (&["gemini-3.1-pro", "gemini-3.1-pro-preview-customtools"], [2.0, 0.2, 2.0, 12.0]),
    (&["gemini-3.1-flash-lite"], [0.25, 0.025, 0.25, 1.5]),
    (&["gemini-3-flash"], [0.5, 0.05, 0.5, 3.0]),
    (&["gemini-2.5-pro"], [1.25, 0.125, 1.25, 10.0]),
    (&["gemini-2.5-flash-lite"], [0.1, 0.01, 0.1, 0.4]),
];

/// Models whose long prompts cost more, from LiteLLM's table: past how many thousand tokens, and how many percent of
/// the usual price input and output then cost.
const LONG_PROMPTS: &[(&[&str], Surcharge)] = &[
    (&["claude-haiku-5-5"], (100, 500, 500)),
    (&["gemini-2.5-pro", "gemini-3.1-pro"], (200, 200, 150)),
    (&["gpt-5.4", "gpt-5.5", "gpt-5.6", "gpt-6"], (272, 200, 150)),
];
/// A write to the cache that lasts an hour, in percent of one that lasts five minutes.
const ONE_HOUR_CACHE: u64 = 160;

type Surcharge = (u64, u64, u64);

/// For a million tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Price {
    pub input: Money,
    pub cached_input: Money,
    pub cache_write: Money,
    pub output: Money,
    /// As in [`LONG_PROMPTS`].
    #[serde(default)]
    long_prompts: Option<Surcharge>,
}

impl Price {
    fn in_tier(self, tier: Tier) -> Self {
        let (_, input, output) =
            self.long_prompts.filter(|(length, ..)| tier.prompt_over >= *length).unwrap_or((0, 100, 100));
        let scaled = |price: Money, percent: u64| Money(price.0.saturating_mul(percent) / 100);
        Self {
            input: scaled(self.input, input),
            cached_input: scaled(self.cached_input, input),
            cache_write: scaled(
                scaled(self.cache_write, input),
                if tier.is_cached_for_an_hour { ONE_HOUR_CACHE } else { 100 },
            ),
            output: scaled(self.output, output),
            ..self
        }
    }

    fn of(&self, tokens: Tokens) -> Money {
        let parts = [
            (self.input, tokens.input),
            (self.cached_input, tokens.cached_input),
            (self.cache_write, tokens.cache_write),
            (self.output, tokens.output),
        ];
        let costs = parts.into_iter().map(|(price, count)| u128::from(price.0) * u128::from(count));
        Money(costs.fold(0, u128::saturating_add).div_ceil(1_000_000).try_into().unwrap_or(u64::MAX))
    }

    fn read(table: &Value, built_in: Option<Self>) -> Result<Self, Error> {
        let table = table.as_object().ok_or_else(|| Error::invalid("give a table with input and output"))?;
        for (key, value) in table {
            require!(!value.is_object(), r#"put a name with a dot in quotes, as in [prices."gpt-5.5"]"#);
            crate::base::wire::check_word(key, &KEYS, "kind of token")?;
        }
        let amount = |key: &str, fallback: Option<Money>| match table.get(key) {
            Some(value) => value.as_f64().and_then(Money::from_dollars).ok_or_else(|| {
                Error::invalid(format!("{key}: give the dollars for a million tokens as a number, as in 2.5"))
            }),
            None => {
                fallback.ok_or_else(|| Error::invalid(format!("`{key}` is missing")).hint("0 makes it free"))
            }
        };
        let input = amount("input", built_in.map(|price| price.input))?;
        Ok(Self {
            input,
            cached_input: amount("cached_input", Some(built_in.map_or(input, |price| price.cached_input)))?,
            cache_write: amount("cache_write", Some(built_in.map_or(input, |price| price.cache_write)))?,
            output: amount("output", built_in.map(|price| price.output))?,
            long_prompts: built_in.and_then(|price| price.long_prompts),
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prices(BTreeMap<String, Price>);

impl Default for Prices {
    fn default() -> Self {
        let rows = BUILT_IN.iter().flat_map(|(models, dollars)| {
            let [input, cached_input, cache_write, output] =
                dollars.map(|dollars| Money((dollars * 1e6).round() as u64));
            models.iter().map(move |model| {
                let is_small = model.ends_with("-mini") || model.ends_with("-nano");
                let row = LONG_PROMPTS
                    .iter()
                    .find(|(starts, _)| !is_small && starts.iter().any(|start| model.starts_with(start)));
                (
                    model.to_string(),
                    Price {
                        input,
                        cached_input,
                        cache_write,
                        output,
                        long_prompts: row.map(|(_, terms)| *terms),
                    },
                )
            })
        });
        Self(rows.collect())
    }
}

impl Prices {
    /// The built-in prices, with the `[prices.MODEL]` tables on top.
    pub fn read(tables: &impl Serialize) -> Result<Self, Error> {
        let Ok(Value::Object(tables)) = serde_json::to_value(tables) else {
            return Err(Error::invalid("give a table for each model, as in [prices.my-model]"));
        };
        let mut prices = Self::default();
        for (model, table) in &tables {
            let price = Price::read(table, prices.price(model))
                .map_err(|fault| Error::invalid(format!("{}: {fault}", quoted(model))))?;
            prices.0.insert(model.to_lowercase(), price);
        }
        Ok(prices)
    }

    /// Looks past a provider's prefix and a date, but never takes one model for its sibling.
    pub fn price(&self, model: &str) -> Option<Price> {
        let (model, tier) = Tier::split(model);
        let model = model.to_lowercase();
        let bare = model.rsplit('/').next().unwrap_or(&model);
        let bare = bare.split(['@', '[']).next().unwrap_or(bare);
        let undated = without_date(bare);
        let released = undated.trim_end_matches("-latest").trim_end_matches("-preview");
        // Some services write Anthropic's versions with a dot.
        let dashed = released.replace('.', "-");
        [&model, bare, undated, released, &dashed]
            .into_iter()
            .find_map(|name| self.0.get(name))
            .map(|price| price.in_tier(tier))
    }

    /// `None` if nothing was counted, or if a model that was used has no price.
    pub fn cost(&self, usage: &Usage) -> Option<Money> {
        usage.tokens()?;
        let mut used = usage.models().filter(|(_, tokens)| tokens.total() > 0);
        used.try_fold(Money(0), |sum, (model, tokens)| Some(sum + self.price(model)?.of(tokens)))
    }
}

fn without_date(model: &str) -> &str {
    let before = |shape: &str| {
        let (name, end) = model.split_at_checked(model.len().checked_sub(shape.len())?)?;
        let fits =
            |(found, wanted): (u8, u8)| if wanted == b'0' { found.is_ascii_digit() } else { found == wanted };
        end.bytes().zip(shape.bytes()).all(fits).then_some(name)
    };
    ["-00000000", "-0000-00-00", "-00-0000", "-00-00"].into_iter().find_map(before).unwrap_or(model)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    const USED: Tokens = Tokens { input: 1000, cached_input: 2000, cache_write: 400, output: 100 };

    #[test]
    fn a_model_is_found_under_its_other_names_and_not_under_its_siblings() {
        let prices = Prices::default();
        for (name, model) in [
            ("claude-haiku-4-5-20251001", "claude-haiku-4-5"),
            ("anthropic/claude-opus-4.6", "claude-opus-4-6"),
            ("claude-opus-5-5[1m]", "claude-opus-5-5"),
            ("gpt-5.4-mini-2026-03-17", "gpt-5.4-mini"),
            ("models/gemini-2.5-flash-preview-09-2025", "gemini-2.5-flash"),
        ] {
            assert_eq!(prices.price(name), Some(prices.0[model]), "{name}");
        }
        for name in ["gpt-5.4-pro", "claude-opus-4-99", "é", ""] {
            assert_eq!(prices.price(name), None, "{name}");
        }
    }

    #[test]
    fn a_cost_is_unknown_unless_every_model_has_a_price() {
        let mut usage = Usage::of(Some("claude-haiku-4-5"), USED);
        assert_eq!(Prices::default().cost(&usage), Some(Money(1000 + 200 + 500 + 500)));
        usage.count(Some("mine"), USED);
        assert_eq!(Prices::default().cost(&usage), None);
        assert_eq!(Prices::default().cost(&Usage::default()), None);

        let tables = json!({"mine": {"input": 0.5, "output": 0}, "claude-haiku-4-5": {"output": 10}});
        assert_eq!(Prices::read(&tables).unwrap().cost(&usage), Some(Money(2700 + 1700)));
    }

    #[test]
    fn a_long_prompt_and_the_cache_for_an_hour_cost_more() {
        for (model, input, cache_write, for_an_hour, dollars) in [
            ("claude-haiku-5-5", 100_000, 0, 0, 0.01),
            ("claude-haiku-5-5", 200_000, 0, 0, 0.1),
            ("gpt-6.3-astra", 200_000, 0, 0, 1.6),
            ("gpt-6.3-astra", 300_000, 0, 0, 4.8),
            ("claude-haiku-4-5", 0, 100_000, 0, 0.125),
            ("claude-haiku-4-5", 0, 100_000, 100_000, 0.2),
        ] {
            let usage = Usage::of_request(
                Some(model),
                Tokens { input, cache_write, ..Tokens::default() },
                for_an_hour,
            );
            assert_eq!(
                Prices::default().cost(&usage),
                Money::from_dollars(dollars),
                "{model} {input} {for_an_hour}"
            );
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (tables, expected) in [
            (json!({"mine": {"input": 1}}), "`mine`: `output` is missing"),
            (json!({"mine": {"inptu": 1}}), "did you mean `input`?"),
            (json!({"gpt-5": {"input": -1}}), "input: give the dollars"),
            (json!({"gpt-5": {"5": {"input": 1}}}), "in quotes"),
        ] {
            let fault = Prices::read(&tables).unwrap_err().to_string();
            assert!(fault.contains(expected), "{fault}");
        }
    }
}
