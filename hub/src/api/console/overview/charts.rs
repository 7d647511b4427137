//! Bar charts of queue depth, throughput, use and spend.

use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::number;
use crate::fleet::rows::activity::{Counts, TimeBucket};
use jiff::{SignedDuration, Timestamp};
use maud::{Markup, html};
use muster_common::agent::usage::Money;
use muster_proto::v1::Node;

const BARS: i64 = 24;

/// The mean number of jobs between two points of their lives, in each stretch. It counts back from the present.
fn means(
    buckets: &[(i64, TimeBucket)],
    mut at_end: i64,
    points: impl Fn(&TimeBucket) -> [Counts; 2],
) -> Vec<f64> {
    let mut means: Vec<_> = (buckets.iter().rev())
        .map(|(length, bucket)| {
            let [entered, left] = points(bucket);
            at_end -= entered.jobs - left.jobs;
            (at_end as f64 + (entered.early_by - left.early_by) as f64 / *length as f64).max(0.0)
        })
        .collect();
    means.reverse();
    means
}

pub(in crate::api) struct Chart<'a> {
    pub title: &'a str,
    pub figure: String,
    pub caption: String,
    /// For each bar, its parts from the bottom up, with their tones.
    pub bars: Vec<Vec<(&'static str, f64)>>,
    /// The scale reaches at least this far.
    pub least_top: f64,
    pub words: &'a dyn Fn(f64) -> String,
}

impl Chart<'_> {
    pub(in crate::api) fn render(&self, period: &str) -> Markup {
        let total = |bar: &Vec<(&str, f64)>| bar.iter().map(|(_, value)| value).sum::<f64>();
        let peak = self.bars.iter().map(total).fold(0.0, f64::max);
        let (top, width) = (peak.max(self.least_top), 100.0 / self.bars.len() as f64);
        let percent = |value: f64| format!("{value:.2}%");
        let column = |index: usize, bar: &Vec<(&str, f64)>| {
            let (x, mut y) = (percent((index as f64 + 0.12) * width), 100.0);
            // Whatever is more than nothing can be seen.
            let parts: Vec<_> = bar
                .iter()
                .filter(|(_, value)| *value > 0.0)
                .map(|(tone, value)| {
                    let height = (value / top * 94.0).max(2.0);
                    y -= height;
                    (tone, y, height)
                })
                .collect();
            html! {
                g {
                    title { ((self.words)(total(bar))) }
                    rect.slot x=(x) width=(percent(width * 0.76)) height="100%" rx="2" {}
                    @for (tone, y, height) in parts {
                        rect class=(tone) x=(x) y=(percent(y)) width=(percent(width * 0.76)) height=(percent(height)) rx="1.5" {}
                    }
                }
            }
        };
        html! {
            section.card.chart {
                h3 { (self.title) }
                p { strong { (self.figure) } " " span.muted { (self.caption) } }
                svg role="img" aria-label={ (self.title) " over " (period) ", at most " ((self.words)(peak)) } {
                    @for (index, bar) in self.bars.iter().enumerate() { (column(index, bar)) }
                }
                div.axis { span { (period) " ago" } span { "peak " ((self.words)(peak)) } span { "now" } }
            }
        }
    }
}

pub(super) async fn all(
    session: &Session,
    nodes: &[Node],
    (queued, under_way): (i64, i64),
    (period, length): (&str, SignedDuration),
    now: Timestamp,
) -> Result<Markup, Problem> {
    // Bars keep their places from one look to the next, so the last is shorter than the others.
    let (end, step) = (now.as_millisecond() + 1, length.as_millis() as i64 / BARS);
    let mut buckets = Vec::new();
    for from in (0..BARS).rev().map(|back| (now.as_millisecond() / step - back) * step) {
        let to = end.min(from + step);
        buckets.push((to - from, session.jobs()?.bucket(from, to).await?));
    }
    let (today, budget) = session.hub.jobs.today(session).await?;
    let working = nodes.iter().filter(|node| ["ready", "draining", "in_use"].contains(&node.state.as_str()));
    let slots: u64 = working.map(|node| u64::from(node.offered.unwrap_or_default().slots)).sum();
    let sum = |part: fn(&TimeBucket) -> i64| buckets.iter().map(|(_, bucket)| part(bucket)).sum::<i64>();
    let failed = |bucket: &TimeBucket| bucket.finished.jobs - bucket.succeeded - bucket.cancelled;
    let plain = |tone, values: Vec<f64>| values.into_iter().map(|value| vec![(tone, value)]).collect();
    let mean = |value: f64| if value < 10.0 { format!("{value:.1}") } else { number(value.round()) };
    let mean = |value| format!("avg. {}", mean(value));
    let budget = budget.map(|budget| format!(" of {budget}")).unwrap_or_default();
    let outcomes = |(_, bucket): &(i64, TimeBucket)| {
        vec![
            ("good", bucket.succeeded as f64),
            ("bad", failed(bucket) as f64),
            ("idle", bucket.cancelled as f64),
        ]
    };
    let charts = [
        Chart {
            title: "Queue depth",
            figure: number(queued),
            caption: "waiting now".to_owned(),
            bars: plain("warn", means(&buckets, queued, |bucket| [bucket.submitted, bucket.dequeued])),
            least_top: 1.0,
            words: &mean,
        },
        Chart {
            title: "Throughput",
            figure: number(sum(|bucket| bucket.finished.jobs)),
            caption: format!("ended, {} failed", number(sum(failed))),
            bars: buckets.iter().map(outcomes).collect(),
            least_top: 1.0,
            words: &|jobs| number(jobs.round()),
        },
        Chart {
            title: "Use",
            figure: number(under_way),
            caption: format!("of {} slots now", number(slots)),
            bars: plain("info", means(&buckets, under_way, |bucket| [bucket.dequeued, bucket.finished])),
            least_top: 1.0,
            words: &mean,
        },
        Chart {
            title: "Spend",
            figure: Money(sum(|bucket| bucket.cost) as u64).to_string(),
            caption: format!("in {period}; {today}{budget} today"),
            bars: plain("accent", buckets.iter().map(|(_, bucket)| bucket.cost as f64).collect()),
            least_top: 10_000.0,
            words: &|cost| Money(cost as u64).to_string(),
        },
    ];
    Ok(html! { div.charts { @for chart in &charts { (chart.render(period)) } } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mean_counts_each_job_for_the_time_that_it_was_there() {
        let one = |early_by| Counts { jobs: 1, early_by };
        // One job has waited all along. Another waits from the middle of the first stretch to that of the third.
        let buckets = [
            (100, TimeBucket { submitted: one(50), ..TimeBucket::default() }),
            (100, TimeBucket::default()),
            (40, TimeBucket { dequeued: one(20), ..TimeBucket::default() }),
            (100, TimeBucket::default()),
        ];
        assert_eq!(means(&buckets, 1, |bucket| [bucket.submitted, bucket.dequeued]), [1.5, 2.0, 1.5, 1.0]);
    }
}
