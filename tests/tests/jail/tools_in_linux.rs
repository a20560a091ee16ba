//! The dispatcher, for a monitor that has no home and sees only its jail.

use crate::linux::host_with_linux;
use crate::support::*;

#[test]
fn a_jailed_monitor_has_the_shipped_tools_and_keeps_its_audit_log_in_its_store() {
    let (host, golden) = host_with_linux();
    let _files = host.stop();

    let images = folders::home().unwrap().join("images");
    let mut jail = Jail::of(FIRST).flag("--images", images).flag("--golden", golden);
    jail.monitor_flags.push("--store=/store".into());
    let jail = jail.start();
    let sandbox = jail.create(json!({}));
    let reply = jail.act(&sandbox, "tools/json?fork=true", json!({"query": ".[0]", "json": [7]}));
    assert_eq!((&reply["stdout"], &reply["tier"]), (&json!("7\n"), &json!("wasm")));
    let refusal = jail.try_act(&sandbox, "tools/shell", json!({})).unwrap_err();
    assert_eq!(refusal.code(), Some("not_found"));
    let log = std::fs::read_to_string(jail.root().join("store/audit.jsonl")).unwrap();
    assert_eq!(log.parse::<Value>().unwrap()["target"], "shell");
}
