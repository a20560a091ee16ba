//! The tools that every guest has.

use coppice_tests::{Rng, Value};

use crate::support::*;

const DOCUMENT: &str = r#"{
    "users": [
        {"name": "Zo\u00eb \ud83c\udf33", "id": 9007199254740993, "tags": ["a", "b"]},
        {"name": "Al", "id": 9007199254740992, "tags": [], "admin": true}
    ],
    "a key": {"z": 1.50, "b": null, "z": -2e3}
}"#;

fn query(query: &str) -> String {
    format!("\u{feff}{{\"query\": {},\r\n\"json\": {DOCUMENT}}}\r\n", json!(query))
}

#[test]
fn json_answers_queries_as_jq_would() {
    let runner = Runner::start();
    let tool = tool("shipped/json.cwasm");
    for (text, answer) in [
        (".users[0].tags", "[\"a\",\"b\"]"),
        (".users[-1].name", "\"Al\""),
        (".users[].id", "9007199254740993 9007199254740992"),
        (".users[7].name.first", "null"),
        (".[\"a key\"].z", "-2e3"),
        (".\"a key\" | .b", "null"),
        ("keys[1]", "\"users\""),
        (".users[] | .name | length", "5 2"),
        (".users[] | select(.admin) | .name", "\"Al\""),
        (".users[] | select(.id > 9007199254740992) | .tags[]", "\"a\" \"b\""),
        (".users[] | select(.tags | length == 0).admin", "true"),
        (".users[0].name == \"Zoë 🌳\"", "true"),
        (".users[0][] | .[]?", "\"a\" \"b\""),
    ] {
        assert_eq!(runner.run(&tool, &query(text)).trim().replace('\n', " "), answer, "{text}");
    }
}

#[test]
fn json_names_what_is_wrong() {
    let runner = Runner::start();
    let tool = tool("shipped/json.cwasm");
    for (input, cause) in [
        (query(".users.name"), "an array has no fields"),
        (query(".users[0"), "needs `]` at byte 9"),
        (query("map(.)"), "needs a path"),
        (query(&".a".repeat(200)), "over 100 steps"),
        (String::new(), "must be a JSON object"),
        (r#"{"query": ".", "json": [1,]}"#.into(), "bad JSON at byte 27"),
        (r#"{"query": ".", "jsno": 1}"#.into(), "unknown key, \"jsno\""),
        (r#"{"query": null, "json": 1}"#.into(), "a string as \"query\""),
        (format!("{{\"json\": {}", "[".repeat(100_000)), "nested over 256 deep"),
    ] {
        runner.fails(&tool, &input, cause);
    }
}

#[test]
fn json_accepts_what_another_parser_does_and_gives_the_same_value_back() {
    let runner = Runner::start();
    let tool = tool("shipped/json.cwasm");
    let mut rng = Rng(1);
    let whole = r#"[{"a": [0, -1.5e2, true], "b\n": {"c": "\u00e9\\"}}, null, false, "", [], {}]"#;
    let alphabet = br#"[]{}:,"\ 01-.eEtu"#;
    for _ in 0..2000 {
        let mut text = whole.as_bytes().to_vec();
        text[rng.below(whole.len() as u64) as usize] = alphabet[rng.below(17) as usize];
        let text = String::from_utf8(text).unwrap();
        let reply = runner.call(&tool, &format!(r#"{{"query": ".", "json": {text}}}"#));
        match serde_json::from_str::<Value>(&text) {
            Ok(value) => {
                assert_eq!(serde_json::from_slice(&reply.stdout).ok(), Some(value), "{text}")
            }
            Err(why) if why.to_string().contains("out of range") => {}
            Err(_) => assert_eq!(reply.end, End::Exit(1), "{text}"),
        }
    }
}

#[test]
fn regex_extracts_and_replaces() {
    let runner = Runner::start();
    let tool = tool("shipped/regex.cwasm");
    let run = |input: Value| runner.run(&tool, &input.to_string());
    let extract = |pattern, text| -> Vec<Value> {
        let lines = run(json!({"pattern": pattern, "text": text, "replace": null}));
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    assert_eq!(
        extract(r"(?<key>\w+)=(\S+)?", "zoë=\"\0\\ b="),
        [
            json!({"match": "zoë=\"\0\\", "groups": ["zoë", "\"\0\\"], "named": {"key": "zoë"}}),
            json!({"match": "b=", "groups": ["b", null], "named": {"key": "b"}}),
        ]
    );
    assert_eq!((extract("x*", "éx").len(), extract("x", "y").len()), (3, 0));

    let replace =
        |pattern, text, with| run(json!({"pattern": pattern, "text": text, "replace": with}));
    assert_eq!(replace(r"(?i)(?<n>\d+) (É)", "1 é, 22 É", "$2${n}$$"), "é1$, É22$");
    assert_eq!(replace("a", &"a".repeat(5000), "bc"), "bc".repeat(5000));

    let fails = |input: Value, cause| runner.fails(&tool, &input.to_string(), cause);
    fails(json!({"pattern": "a(", "text": ""}), "missing closing parenthesis");
    fails(json!({"pattern": "a", "text": "a", "replace": "$3"}), "unknown substring");
    fails(json!({"pattern": "(a+)+$", "text": "a".repeat(40) + "!"}), "match limit");
}
