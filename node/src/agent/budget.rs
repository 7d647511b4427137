//! Holds an attempt's agents to their limits on cost and tokens.

use muster_common::agent::usage::{Money, Prices, Usage};
use muster_common::base::text::quoted;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub cost: Option<(Money, Prices)>,
    pub tokens: Option<u64>,
    /// Of the models that have no price. Without this, a limit on cost allows none of them.
    #[serde(default)]
    pub unpriced_tokens: Option<u64>,
    /// Nobody asked for these limits, so an agent whose tokens cannot be counted runs all the same.
    #[serde(default)]
    pub are_defaults: bool,
}

/// The limits as one run of an agent meets them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Budget {
    pub limits: Limits,
    /// By the runs before.
    pub spent: Usage,
    /// Stands in where an answer names no model.
    pub model: Option<String>,
}

impl Budget {
    pub(crate) fn is_limited(&self) -> bool {
        self.limits.cost.is_some() || self.limits.tokens.is_some()
    }

    /// Why the agent may ask for no more, once this run has used that much.
    pub(crate) fn breach(&self, used: &Usage) -> Option<String> {
        let mut all = named(used.clone(), self.model.as_deref());
        all += &self.spent;
        let tokens = all.tokens()?.total();
        if let Some(limit) = self.limits.tokens.filter(|limit| tokens >= *limit) {
            return Some(format!("it used {tokens} tokens, and its limit is {limit}"));
        }
        let (limit, prices) = self.limits.cost.as_ref()?;
        let (mut cost, mut unpriced) = (Money(0), 0);
        for (model, used) in all.models().filter(|(_, used)| used.total() > 0) {
            match (prices.cost(&Usage::of(Some(model), used)), self.limits.unpriced_tokens) {
                (Some(more), _) => cost = cost + more,
                (None, Some(_)) => unpriced += used.total(),
                (None, None) => {
                    return Some(format!(
                        "the model {} has no price, so its limit of {limit} cannot be held; add one under [prices] in \
                 the hub's muster.toml, or use --max-tokens",
                        quoted(model)
                    ));
                }
            }
        }
        if let Some(limit) = self.limits.unpriced_tokens.filter(|limit| unpriced >= *limit) {
            return Some(format!(
                "it used {unpriced} tokens of a model with no price, and its limit is {limit}"
            ));
        }
        (cost >= *limit).then(|| format!("it spent {cost}, and its limit is {limit}"))
    }
}

pub(crate) fn named(usage: Usage, model: Option<&str>) -> Usage {
    match model {
        Some(model) => usage.assuming_model(model),
        None => usage,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use muster_common::agent::usage::Tokens;

    fn output(model: Option<&str>, output: u64) -> Usage {
        Usage::of(model, Tokens { output, ..Tokens::default() })
    }

    #[test]
    fn earlier_runs_count_and_an_unpriced_model_ends_a_cost_limit() {
        let prices = Prices::read(&serde_json::json!({"dear": {"input": 0, "output": 1000}})).unwrap();
        let budget = Budget {
            limits: Limits {
                cost: Some((Money(1_000_000), prices)),
                tokens: Some(5000),
                ..Limits::default()
            },
            spent: output(Some("dear"), 600),
            model: Some("dear".to_owned()),
        };
        assert_eq!(budget.breach(&output(None, 399)), None);
        assert_eq!(budget.breach(&output(None, 400)).unwrap(), "it spent $1.00, and its limit is $1.00");
        assert!(budget.breach(&output(Some("other"), 1)).unwrap().contains("`other` has no price"));
        assert!(budget.breach(&output(Some("other"), 4400)).unwrap().contains("used 5000 tokens"));
        assert_eq!(Budget::default().breach(&output(None, u64::MAX)), None);
    }
}
