//! The program as anything but PID 1.

use std::io::Write;
use std::process::{Command, Stdio};

fn init() -> std::io::Result<Command> {
    let test = std::env::current_exe()?;
    Ok(Command::new(test.with_file_name("../coppice-init")))
}

#[test]
fn it_refuses_to_be_init_unless_it_is_pid_1() {
    let output = init().unwrap().output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("not PID 1"));
}

#[test]
fn hash_goes_on_past_a_missing_path_and_names_it() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("-a\nb"), "abc").unwrap();
    let mut command = init().unwrap();
    command.args(["files", "hash"]).current_dir(&dir);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"missing\0-a\nb\0").unwrap();
    let output = child.wait_with_output().unwrap();
    let expected = "hba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad -a\nb\0";
    assert_eq!(output.stdout, expected.as_bytes());
    assert!(String::from_utf8_lossy(&output.stderr).contains("missing"));
    assert_eq!(output.status.code(), Some(1));
}
