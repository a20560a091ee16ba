//! Starting and stopping the monitor, and what `doctor` says before that.

use std::fs;
use std::os::unix::net::UnixListener;

use coppice_tests::{Client, Ran, User, json, text};

#[test]
fn commands_that_start_at_once_share_one_monitor_until_down() {
    let user = User::with_probe("home");
    let racers: Vec<_> = (0..6).map(|_| user.command("up").spawn().unwrap()).collect();
    // This also waits for the pipes to close, which a monitor that had kept them would prevent.
    for racer in racers {
        Ran::from(racer.wait_with_output().unwrap()).ends(0, "");
    }
    assert_eq!(user.json("ls")["sandboxes"].as_array().unwrap().len(), 6);

    assert_eq!(user.json("down"), json!({"stopped": true}));
    assert!(!user.home.join("api.sock").exists());
    assert_eq!(user.run("run -- echo again"), "again");
}

#[test]
fn serve_leaves_a_monitor_running_and_says_where() {
    let user = User::with_probe("home");
    let socket = user.home.join("api.sock");
    assert_eq!(user.json("serve"), json!({"socket": socket, "emulated": false}));
    Client::connect(&socket).unwrap().post("/v1/sandboxes", &json!({"name": "box"})).unwrap();
    assert_eq!(user.run("serve"), socket.to_str().unwrap());
    assert_eq!(user.run("exec box -- echo same"), "same");

    let other = User::new("other").with("COPPICE_SOCKET", &socket);
    assert_eq!(other.json("serve")["socket"], json!(socket));
}

#[test]
fn after_down_any_command_brings_everything_back() {
    let user = User::with_probe("home");
    user.run("up --name box");
    user.run("exec box -- poke 0x400000 1");
    let kept = user.json("checkpoint box --name kept --persist");
    assert_eq!(kept["durable"], true);
    user.run("checkpoint box --name passing");
    let durable = |name| {
        let tree = user.run("tree");
        tree.lines().find(|line| line.contains(name)).unwrap().ends_with(", durable")
    };
    assert!(durable("kept") && durable("passing"));
    user.run("exec box -- poke 0x400000 2");

    for (line, shown) in [
        ("ls", "box"),
        ("tree", "passing"),
        ("exec box -- peek 0x400000", "2"),
        ("run --from kept -- peek 0x400000", "1"),
    ] {
        user.run("down");
        assert!(user.run(line).contains(shown), "{line}");
    }
}

#[test]
fn throwaway_work_leaves_nothing_in_the_store() {
    let user = User::with_probe("home");
    user.run("run -- echo");
    user.run("up --name box");
    user.run("exec box --atomic -- dirty 10 1 1");
    user.run("rm box");
    user.run("down");
    for folder in ["layers", "snapshots", "sandboxes"] {
        let left: Vec<_> = fs::read_dir(user.home.join("store").join(folder)).unwrap().collect();
        assert!(left.is_empty(), "{left:?}");
    }
    assert_eq!(user.json("ls"), json!({"sandboxes": []}));
    assert!(!user.home.join("api.sock").exists());
}

#[test]
fn a_home_may_be_odd_and_too_long_for_a_sockets_address() {
    let user = User::with_probe(&format!("it's $HOME, \"é\" {}", "x".repeat(150)));
    user.run("up --name box");
    assert_eq!(user.run("exec box -- echo hello"), "hello");
    assert_eq!(user.json("down"), json!({"stopped": true}));
}

#[test]
fn a_dead_monitors_socket_is_replaced_but_a_users_file_is_not() {
    let user = User::with_probe("home");
    let socket = user.home.join("api.sock");
    fs::write(&socket, "mine").unwrap();
    user.try_run("up").ends(1, "not a socket");
    assert_eq!(fs::read_to_string(&socket).unwrap(), "mine");

    fs::remove_file(&socket).unwrap();
    drop(UnixListener::bind(&socket).unwrap());
    assert_eq!(user.run("run -- echo hello"), "hello");
}

#[test]
fn a_monitor_that_cannot_start_has_its_reason_shown() {
    let user = User::with_probe("home").with("COPPICE_TIME_SCALE", "leisurely");
    user.try_run("up").ends(1, "vmm.log").ends(1, "COPPICE_TIME_SCALE");
}

#[test]
fn with_an_empty_store_only_what_would_fill_it_starts_a_monitor() {
    let user = User::with_probe("home");
    user.try_run("exec box -- echo").ends(125, "coppice up");
    user.try_run("checkpoint box").ends(1, "coppice up");
    assert_eq!(user.run("tree"), "");
    user.try_run("down").ends(0, "no monitor");
    assert!(!user.home.join("vmm.log").exists());
}

#[test]
fn doctor_says_what_is_missing_and_how_to_get_it() {
    let image_check = |user: &User| {
        let ran = user.try_run("doctor --json");
        let report: serde_json::Value = serde_json::from_str(&ran.ends(1, "").stdout).unwrap();
        let checks = report["checks"].as_array().unwrap();
        let image = checks.iter().find(|check| check["name"] == "image").unwrap();
        assert_eq!(image["status"], "missing");
        text(&image["detail"])
    };
    let user = User::new("home");
    assert!(image_check(&user).contains("tools/setup"));
    let user = user.with_image("\u{feff}{\"kernel\": \"vanished\", \"initrd\": null}\r\n".into());
    assert!(image_check(&user).contains("vanished"));

    assert!(!User::with_linux().run("doctor").contains("missing"));
}
