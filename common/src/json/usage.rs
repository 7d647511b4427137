//! Tokens and their sums in JSON.

use super::json_struct;
use crate::agent::usage::{self, Dimension, Money};
use muster_proto::v1::{GetUsageRequest, UsageReport, UsageSum};

json_struct! {
    Tokens(usage: &usage::Usage) {
        input_tokens: Option<u64> = usage.tokens().map(|tokens| tokens.all_input()),
        cached_input_tokens: Option<u64> = usage.tokens().map(|tokens| tokens.cached_input),
        output_tokens: Option<u64> = usage.tokens().map(|tokens| tokens.output),
        partial: bool = usage.is_partial(),
    }
}

json_struct! {
    Sum(sum: &UsageSum) {
        #[serde(flatten)]
        tokens: Tokens = Tokens::of(&sum.usage.clone().unwrap_or_default().into()),
        jobs: u64,
        cost_usd: Option<f64> = sum.cost.map(|cost| Money(cost).dollars()),
        cost_partial: bool = sum.cost_is_partial,
    }
}

/// `None` unless the rows are split by that dimension.
fn part(asked: &GetUsageRequest, by: Dimension, value: &Option<String>) -> Option<Option<String>> {
    asked.by.contains(&by.to_string()).then(|| value.clone())
}

json_struct! {
    UsageRow(sum: &UsageSum, asked: &GetUsageRequest) {
        #[serde(flatten)]
        sum: Sum = Sum::of(sum),
        #[serde(skip_serializing_if = "Option::is_none")]
        day: Option<Option<String>> = part(asked, Dimension::Day, &sum.day),
        #[serde(skip_serializing_if = "Option::is_none")]
        person: Option<Option<String>> = part(asked, Dimension::Person, &sum.person),
        #[serde(skip_serializing_if = "Option::is_none")]
        agent: Option<Option<String>> = part(asked, Dimension::Agent, &sum.agent),
        #[serde(skip_serializing_if = "Option::is_none")]
        repository: Option<Option<String>> = part(asked, Dimension::Repository, &sum.repository),
        #[serde(skip_serializing_if = "Option::is_none")]
        team: Option<Option<String>> = part(asked, Dimension::Team, &sum.team),
    }
}

json_struct! {
    Usage(asked: &GetUsageRequest, report: &UsageReport) {
        since: Option<String>,
        rows: Vec<UsageRow> = report.sums.iter().map(|sum| UsageRow::of(sum, asked)).collect(),
        total: Option<Sum> = report.total.as_ref().map(Sum::of),
        daily_budget_usd: Option<f64> = report.daily_budget.map(|budget| Money(budget).dollars()),
        spent_today_usd: f64 = Money(report.spent_today).dollars(),
    }
}
