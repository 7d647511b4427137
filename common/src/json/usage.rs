//! Sums of usage in JSON.

use crate::agent::usage::{Dimension, Money, Usage};
use muster_proto::v1::{GetUsageRequest, UsageReport, UsageSum};
use serde_json::{Value, json};

pub fn usage(asked: &GetUsageRequest, report: &UsageReport) -> Value {
    let row = |sum: &UsageSum| {
        let mut row = figures_json(sum);
        for by in asked.by.iter().filter_map(|word| word.parse::<Dimension>().ok()) {
            row[by.to_string()] = json!(by.of(sum));
        }
        row
    };
    json!({
        "since": asked.since,
        "rows": report.sums.iter().map(row).collect::<Value>(),
        "total": report.total.as_ref().map(figures_json),
        "daily_budget_usd": report.daily_budget.map(|budget| Money(budget).dollars()),
        "spent_today_usd": Money(report.spent_today).dollars(),
    })
}

fn figures_json(sum: &UsageSum) -> Value {
    let mut figures = usage_json(&Usage::from(sum.usage.clone().unwrap_or_default()));
    figures["jobs"] = json!(sum.jobs);
    figures["cost_usd"] = json!(sum.cost.map(|cost| Money(cost).dollars()));
    figures["cost_partial"] = json!(sum.cost_is_partial);
    figures
}

pub(crate) fn usage_json(usage: &Usage) -> Value {
    let tokens = usage.tokens();
    json!({
        "input_tokens": tokens.map(|tokens| tokens.all_input()),
        "cached_input_tokens": tokens.map(|tokens| tokens.cached_input),
        "output_tokens": tokens.map(|tokens| tokens.output),
        "partial": usage.is_partial(),
    })
}
