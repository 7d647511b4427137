//! How fast the console is on a full hub: `cargo bench --bench console -- [--muster PATH]` prints one JSON object.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::print_stdout,
    reason = "a benchmark"
)]

#[path = "../../e2e/lab/chromium.rs"]
mod chromium;
#[path = "../../e2e/lab/fetch.rs"]
mod fetch;
mod hub;

use chromium::Chromium;
use clap::Parser;
use fetch::Visitor;
use hub::Hub;
use serde_json::{Map, Value, json};
use std::path::PathBuf;
use std::time::Instant;

#[derive(Parser)]
struct Args {
    /// The binary to measure
    #[arg(long, default_value = env!("CARGO_BIN_EXE_muster"))]
    muster: PathBuf,
    #[arg(long, default_value_t = 100_000)]
    jobs: u32,
    #[arg(long, default_value_t = 100)]
    log_megabytes: u32,
    #[arg(long, default_value_t = 5000)]
    files: u32,
    /// How often each page is fetched
    #[arg(long, default_value_t = 40)]
    rounds: usize,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// The gaps between frames while the page is scrolled, or until `arguments[0]` finds something.
const FRAMES: &str = "
    const frame = () => new Promise(requestAnimationFrame).then(() => performance.now());
    return (async () => {
        const [gaps, scrolled] = [[], document.querySelector('#log') ?? document.scrollingElement];
        let last = await frame();
        while (arguments[0] ? !document.querySelector(arguments[0]) : gaps.length < 60) {
            if (!arguments[0]) scrolled.scrollTop = scrolled.scrollHeight * gaps.length / 60;
            const now = await frame();
            gaps.push(now - last);
            last = now;
        }
        const [page] = performance.getEntriesByType('navigation');
        return {gaps, load: page.loadEventEnd, elements: document.querySelectorAll('*').length};
    })()";

fn rounded(milliseconds: f64) -> f64 {
    (milliseconds * 10.0).round() / 10.0
}

fn spread(mut milliseconds: Vec<f64>) -> Value {
    milliseconds.sort_by(f64::total_cmp);
    let at = |percent: usize| {
        milliseconds.get((milliseconds.len() * percent).div_ceil(100).max(1) - 1).copied().map(rounded)
    };
    json!({"p50_ms": at(50), "p95_ms": at(95), "max_ms": at(100)})
}

/// Fails unless the page has `expected`, so that no empty page passes for a quick one.
fn time(visitor: &Visitor, path: &str, expected: &str) -> f64 {
    let began = Instant::now();
    let answer = visitor.get(path);
    let took = began.elapsed().as_secs_f64() * 1000.0;
    assert!(
        answer.status == 200 && answer.body.contains(expected),
        "{path} lacks {expected:?}: {:.3000}",
        answer.body
    );
    took
}

fn frames(browser: &Chromium, until: Option<&str>) -> Value {
    let seen = browser.run(FRAMES, json!([until])).unwrap();
    let gaps = seen["gaps"].as_array().unwrap().iter().filter_map(Value::as_f64).collect();
    json!({"load_ms": seen["load"].as_f64().map(rounded), "elements": seen["elements"], "frame": spread(gaps)})
}

fn main() {
    let args = Args::parse();
    let (hub, browser) = (Hub::start(&args.muster, args.files), Chromium::start().unwrap());
    let mut in_browser = Map::new();

    // The pause lets the browser get there first.
    let line = r"\033[32mok\033[0m test number %.0f of a suite that prints a great deal, so that its log is very long indeed";
    let flood = format!(
        "sleep 5; seq -f \"$(printf '{}')\" 99999999 | head -c {}000000; echo; echo THE END",
        line.replace('%', "%%"),
        args.log_megabytes
    );
    let log = hub.run(&["--no-repo", "--", "sh", "-c", &flood]);
    browser.open(&hub.muster(&["console", &log]));
    in_browser.insert("log_while_it_pours_in".into(), frames(&browser, Some("#state :is(.good, .bad)")));
    browser.open("about:blank");
    let change = hub.run(&["--", "sh", "-c", "sed -i 's/left + right/left * right/' src/*/*.rs"]);
    let agent = hub.run(&["--agent", "talker", "Make the parser accept a trailing comma"]);
    for id in [&log, &change, &agent] {
        hub.muster(&["wait", id]);
    }
    hub.fill(&agent, args.jobs, &change);

    let visitor = Visitor::by_link(&hub.muster(&["console"]));
    let (log, changes, middle) = (
        format!("/jobs/{log}/log"),
        format!("/jobs/{change}/changes"),
        u64::from(args.log_megabytes) * 500_000,
    );
    let began = Instant::now();
    let first_answer = time(&visitor, &changes, "Changes");
    time(&visitor, &format!("{changes}?wait=1"), "class=\"diff\"");
    let first_look = json!({"answer_ms": rounded(first_answer), "ready_ms": rounded(began.elapsed().as_secs_f64() * 1000.0)});

    let pages = [
        ("inbox", "/".to_owned(), "trailing comma"),
        ("campaigns", "/campaigns".to_owned(), "merged"),
        ("campaign", "/campaigns/bump".to_owned(), "team/service-200"),
        ("approval", format!("/jobs/{change}/approval"), "too large to show whole"),
        (
            "jobs_filtered_in_vain",
            "/jobs?repository=nowhere&agent=none&cause=label".to_owned(),
            "No job matches",
        ),
        ("overview", "/overview".to_owned(), "Jobs by node"),
        ("overview_of_a_week", "/overview?period=7d".to_owned(), "Jobs by node"),
        ("jobs", "/jobs".to_owned(), "trailing comma"),
        ("jobs_oldest", "/jobs?before=60".to_owned(), "trailing comma"),
        ("jobs_failed", "/jobs?state=failed,timed_out,lost".to_owned(), "trailing comma"),
        ("jobs_to_review", "/jobs?review=1".to_owned(), "trailing comma"),
        ("jobs_searched_in_vain", "/jobs?q=nowhere".to_owned(), "No job matches"),
        ("new_job", "/jobs/new".to_owned(), "like its last job"),
        ("transcript", format!("/jobs/{agent}"), "Step 300"),
        ("details", format!("/jobs/{agent}/details"), "Attempt 1"),
        ("network", format!("/jobs/{agent}/network"), "Network"),
        ("receipt", format!("/jobs/{agent}/receipt"), "Verified"),
        ("log_end", log.clone(), "THE END"),
        ("log_start", format!("{log}?from=0"), "test number 1 "),
        ("log_middle", format!("{log}?from={middle}"), "test number"),
        ("log_at_a_line", format!("{log}?at={middle}"), "test number"),
        ("log_searched_in_vain", format!("{log}?q=nowhere"), "matches"),
        ("changes", changes.clone(), "class=\"diff\""),
        ("changes_last_page", format!("{changes}?page=9999"), "class=\"diff\""),
        ("changes_filtered", format!("{changes}?path=7.rs"), "class=\"diff\""),
        ("compare", format!("/compare?job={change}&job={agent}&wait=1"), "class=\"diff\""),
        ("repositories", "/repositories".to_owned(), "not added"),
        ("repository", format!("/repositories/{}", hub.repository()), "trailing comma"),
        ("usage", "/usage".to_owned(), "agent4"),
        ("nodes", "/nodes".to_owned(), "slots"),
        ("node", format!("/nodes/{}", hub.node()), "trailing comma"),
        ("schedules", "/schedules".to_owned(), "Schedules"),
        ("secrets", "/secrets".to_owned(), "Secrets"),
        ("policy", "/policy".to_owned(), "Ceiling"),
        ("forges", "/forges".to_owned(), "No forges yet"),
        ("webhooks", "/webhooks".to_owned(), "No webhooks yet"),
        ("people", "/people".to_owned(), "admin"),
        ("audit", "/audit".to_owned(), "job.submit"),
    ];
    let timed = pages.iter().map(|(name, path, expected)| {
        (name.to_string(), spread((0..args.rounds).map(|_| time(&visitor, path, expected)).collect()))
    });
    let timed: Map<_, _> = timed.collect();

    browser.open(&hub.muster(&["console"]));
    for (name, path, _) in &pages {
        if ["overview", "jobs", "transcript", "log_end", "changes"].contains(name) {
            browser.open(&format!("{}{path}", visitor.site));
            in_browser.insert(name.to_string(), frames(&browser, None));
        }
    }
    let filled = json!({"jobs": args.jobs, "log_megabytes": args.log_megabytes, "files": args.files, "rounds": args.rounds});
    println!(
        "{:#}",
        json!({"filled": filled, "pages": timed, "first_look_at_the_change": first_look, "browser": in_browser})
    );
}
