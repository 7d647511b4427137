//! Each format, from bytes to a summary. The end-to-end tests read the real claude and codex.

use super::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const CLAUDE: &str = r#"{"type":"system","subtype":"init","session_id":"s1"}
{"type":"stream_event","event":{"type":"message_start","message":{"id":"a","model":"m","usage":{"input_tokens":60,"cache_read_input_tokens":40,"output_tokens":1}}}}
{"type":"assistant","message":{"id":"a","model":"m","content":[{"type":"tool_use","name":"Edit","input":{"file_path":"f","old_string":"a","new_string":"b"}}],"usage":{"input_tokens":60,"output_tokens":1}}}
{"type":"stream_event","event":{"type":"message_delta","usage":{"output_tokens":20}}}
{"type":"user","message":{"content":[{"type":"tool_result","content":[{"type":"text","text":"ok"}]}]}}
{"type":"result","is_error":false,"result":"Doné.","total_cost_usd":9,"model_usage_since_last_result":{"m":{"inputTokens":60,"cacheReadInputTokens":40,"outputTokens":20,"costUSD":0.5}}}"#;
const CODEX: &str = r#"{"type":"thread.started","thread_id":"s1"}
{"type":"item.completed","item":{"type":"file_change","changes":[{"path":"f","kind":"update"}],"status":"completed"}}
{"type":"item.completed","item":{"type":"command_execution","aggregated_output":"ok","status":"completed"}}
{"type":"error","message":"Reconnecting... 1/5 (last status: 429 Too Many Requests)"}
{"type":"item.completed","item":{"type":"agent_message","text":"Doné."}}
{"type":"turn.completed","usage":{"input_tokens":100,"cached_input_tokens":40,"output_tokens":20}}"#;
const GEMINI: &str = r#"{"type":"init","session_id":"s1"}
{"type":"tool_use","tool_name":"write_file","parameters":{"file_path":"f","content":"b"}}
{"type":"tool_result","status":"success","output":"ok"}
{"type":"message","role":"assistant","content":"Do","delta":true}
{"type":"message","role":"assistant","content":"né.","delta":true}
{"type":"result","status":"success","stats":{"total_tokens":120,"input_tokens":100,"cached":40,"output_tokens":15}}"#;
const OPENCODE: &str = r#"{"type":"tool_use","sessionID":"s1","part":{"tool":"edit","state":{"input":{"filePath":"f","oldString":"a","newString":"b"},"output":"ok"}}}
{"type":"text","sessionID":"s1","part":{"text":"Doné."}}
{"type":"step_finish","part":{"reason":"stop","cost":0.5,"tokens":{"input":60,"output":15,"reasoning":5,"cache":{"read":40}}}}"#;
const COPILOT: &str = r#"{"type":"tool.execution_start","data":{"toolName":"edit","arguments":{"path":"f","old_str":"a","new_str":"b"}}}
{"type":"tool.execution_complete","data":{"success":true,"result":{"content":"ok"}}}
{"type":"assistant.message_delta","ephemeral":true}
{"type":"assistant.message","data":{"content":"Doné."}}
{"type":"assistant.usage","data":{"model":"m","inputTokens":100,"cacheReadTokens":40,"outputTokens":20}}
{"type":"result","sessionId":"s1","exitCode":0}"#;
const CURSOR: &str = r#"{"type":"tool_call","subtype":"started","session_id":"s1","tool_call":{"writeToolCall":{"args":{"path":"f","fileText":"b"}}}}
{"type":"tool_call","subtype":"completed","tool_call":{"readToolCall":{"result":{"success":{"content":"ok"}}}}}
{"type":"assistant","message":{"content":[{"type":"text","text":"Doné."}]}}
{"type":"result","is_error":false,"usage":{"inputTokens":60,"cacheReadTokens":40,"outputTokens":20}}"#;

const RUNS: [(Format, &str); 6] = [
    (Format::Claude, CLAUDE),
    (Format::Codex, CODEX),
    (Format::Gemini, GEMINI),
    (Format::Opencode, OPENCODE),
    (Format::Copilot, COPILOT),
    (Format::Cursor, CURSOR),
];
const USED: Tokens = Tokens { input: 60, cached_input: 40, cache_write: 0, output: 20 };

fn events_in_pieces(format: Format, bytes: &[u8], size: usize) -> Vec<Event> {
    let mut reader = Reader::new(format);
    let mut events: Vec<_> = bytes.chunks(size).flat_map(|chunk| reader.feed(chunk)).collect();
    events.extend(reader.finish());
    events
}

fn events(format: Format, output: &str) -> Vec<Event> {
    events_in_pieces(format, output.as_bytes(), 4096)
}

fn summed(mut summary: Summary, events: &[Event]) -> Summary {
    events.iter().for_each(|event| summary.add(event));
    summary
}

fn summary(format: Format, output: &str) -> Summary {
    summed(Summary::default(), &events(format, output))
}

#[test]
fn the_same_run_reads_the_same_in_every_format() {
    for (format, output) in RUNS {
        let (events, summary) = (events(format, output), summary(format, output));
        assert!(
            events.iter().any(|event| matches!(event, Event::Edit { path, .. } if path == "f")),
            "{format}"
        );
        assert!(events.contains(&Event::ToolResult { output: "ok".to_owned(), is_error: false }), "{format}");
        assert!(!events.iter().any(|event| matches!(event, Event::Unknown(_))), "{format}");
        assert_eq!(summary.session, "s1".parse().ok(), "{format}");
        assert_eq!(
            (summary.last_message.as_deref(), summary.succeeded),
            (Some("Doné."), Some(true)),
            "{format}"
        );
        assert_eq!((summary.usage().tokens(), summary.rate_limit), (Some(USED), None), "{format}");
        let has_cost = matches!(format, Format::Claude | Format::Opencode);
        assert_eq!(summary.cost(), has_cost.then_some(Money(500_000)), "{format}");
    }
    assert_eq!(events(Format::Text, CLAUDE), []);
}

#[test]
fn usage_is_counted_once_while_it_runs_and_after_a_resume() {
    let unfinished = summary(Format::Claude, CLAUDE.rsplit_once('\n').unwrap().0);
    assert_eq!((unfinished.usage(), unfinished.cost()), (Usage::of(Some("m"), USED), None));
    assert_eq!(summary(Format::Codex, CODEX.rsplit_once('\n').unwrap().0).usage().tokens(), None);

    let resumed = summed(Summary::resuming(Tokens { output: 5, ..USED }), &events(Format::Codex, CODEX));
    assert_eq!((resumed.usage().tokens().unwrap().total(), resumed.conversation_tokens), (15, USED));

    let request = |id: u32| {
        Event::Usage(Spent::Request {
            id: Some(id.to_string()),
            model: None,
            tokens: USED,
            cached_for_an_hour: 0,
            cost: None,
        })
    };
    let many: Vec<_> = (0..1000).flat_map(|id| [request(id), request(id)]).collect();
    assert_eq!(summed(Summary::default(), &many).usage().tokens().unwrap().total(), 120_000);
}

#[test]
fn a_rate_limit_keeps_its_time_and_counts_only_if_it_ended_the_run() {
    let refused = r#"{"type":"rate_limit_event","rate_limit_info":{"status":"rejected","resetsAt":1900000000}}
{"type":"assistant","error":"rate_limit","message":{"content":[{"type":"text","text":"Limit."}]}}
{"type":"result","is_error":true,"result":"Limit."}"#;
    let ended = summary(Format::Claude, refused);
    assert_eq!(ended.rate_limit.unwrap().until.unwrap().as_second(), 1_900_000_000);
    assert_eq!((ended.last_error.as_deref(), ended.last_message), (Some("Limit."), None));

    let other = r#"{"type":"system","subtype":"api_retry","error_status":429}
{"type":"result","is_error":true,"errors":["No key."]}"#;
    assert_eq!(summary(Format::Claude, other).rate_limit, None);
    let talk = r#"{"type":"item.completed","item":{"type":"agent_message","text":"I added a rate limit."}}"#;
    assert_eq!(summary(Format::Codex, talk).rate_limit, None);
}

#[test]
fn what_is_not_understood_is_kept_as_text_and_an_unsafe_id_is_dropped() {
    for (format, _) in RUNS {
        for line in
            ["plain words", "[1]", r#"{"type":"novel","session_id":"../x"}"#, r#"{"sessionID":"--yolo"}"#]
        {
            assert_eq!(events(format, &format!("{line}\r\n\n")), [Event::Unknown(line.to_owned())]);
        }
    }
}

#[test]
fn the_total_of_a_codex_with_a_subagent_is_partial_and_one_that_was_left_running_is_named() {
    let (earlier, last) = CODEX.rsplit_once('\n').unwrap();
    for (status, warnings) in [("completed", 0), ("running", 1)] {
        let call = |kind| serde_json::json!({"type": kind, "item": {"type": "collab_tool_call", "tool": "spawn_agent", "agents_states": {"one": {"status": status}}}});
        let summary = summary(
            Format::Codex,
            &format!("{earlier}\n{}\n{}\n{last}", call("item.started"), call("item.completed")),
        );
        assert_eq!((summary.usage().is_partial(), summary.warnings.len()), (true, warnings));
    }
}

#[test]
fn an_endless_line_is_cut_and_the_next_is_read() {
    let (mut lines, mut lengths) = (Lines::default(), Vec::new());
    (0..20).for_each(|_| lines.feed(&vec![b'a'; 1 << 20], |line| lengths.push(line.len())));
    lines.feed(b"\nbc\n", |line| lengths.push(line.len()));
    assert_eq!(lengths, [4 << 20, 2]);
}

/// Lines of every format, some with a value swapped for one of another kind, among any bytes.
fn output() -> impl Strategy<Value = Vec<u8>> {
    let lines: Vec<_> = RUNS.iter().flat_map(|(_, output)| output.lines()).collect();
    let values = vec!["null", "[]", "{}", "-1", "1e308", "18446744073709551615", "\"é\""];
    let line = (prop::sample::select(lines), prop::sample::select(values), 0..12usize).prop_map(
        |(line, value, at)| {
            let spoiled = line
                .match_indices("\":")
                .nth(at)
                .map(|(at, _)| format!("{}\":{value},\"was{}", &line[..at], &line[at..]));
            format!("{}\n", spoiled.as_deref().unwrap_or(line)).into_bytes()
        },
    );
    let piece = prop_oneof![4 => line, 1 => prop::collection::vec(any::<u8>(), 0..40)];
    prop::collection::vec(piece, 0..20).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(4), ..Default::default() })]

    #[test]
    fn any_bytes_in_any_pieces_give_the_same_events(bytes in output(), size in 1..200usize) {
        for (format, _) in RUNS {
            let whole = events_in_pieces(format, &bytes, usize::MAX);
            prop_assert_eq!(&events_in_pieces(format, &bytes, size), &whole);
            let summary = summed(Summary::default(), &whole);
            prop_assert!(summary.cost().is_none() || summary.usage().tokens().is_some());
        }
    }
}
