//! Describing files, and what differs between two states.

use std::fs;
use std::process::Command;

use coppice_tests::{Ran, Value, Vmm, json, text};

use crate::support::{monitor, sandbox, sandbox_with};

const BEFORE: &str = r"
    mkdir -p .git was-folder ignored; seq 100 >edited; seq 200000 | gzip >binary; ln -s gone link
    for f in gone mode same was-file was-folder/a ignored/a newly-ignored .git/HEAD; do echo 1 >$f; done
    echo ignored >.gitignore";
const AFTER: &str = r"
    sed -i '50s/$/\r/' edited; seq 900000 | gzip -1 >binary; ln -sf same link; chmod +x mode
    rm -r gone was-file was-folder; mkdir was-file; echo 1 >same; : >$'odd \n\xff'
    for f in was-file/a was-folder ignored/a ignored/b .git/HEAD; do printf 2 >$f; done
    echo newly-ignored >>.gitignore";

fn changes(vmm: &Vmm, request: Value) -> Vec<String> {
    let line = |change: &Value| format!("{} {}", text(&change["change"]), text(&change["path"]));
    vmm.post("/v1/diff", request)["changes"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn git_applies_a_patch_between_two_sandboxes_and_gets_the_newer_tree() {
    let vmm = monitor();
    let old = sandbox_with(&vmm, json!({"cwd": "/work"}));
    old.run(BEFORE);
    let new = old.fork(1).remove(0);
    new.run(AFTER);

    let host = tempfile::tempdir().unwrap();
    let request = json!({"from": old.id, "to": new.id, "path": "."});
    let mut client = vmm.connect();
    let request = serde_json::from_value(request).unwrap();
    let patch = client.call_for_bytes(coppice_api::routes::PATCH.at([]), &request).unwrap();
    fs::write(host.path().join("patch"), patch).unwrap();
    for (name, sandbox) in [("old.tar", &old), ("new.tar", &new)] {
        let route = format!("{}&format=tar&exclude=.git&exclude=/ignored", sandbox.file("/work"));
        fs::write(host.path().join(name), client.get_bytes(&route).unwrap()).unwrap();
    }
    let script = "for t in old new; do tar xf $t.tar; mv work $t; done
        (cd old; git apply ../patch 2>/dev/null); git diff --no-index --stat old new";
    let compared = Command::new("bash").args(["-ec", script]).current_dir(&host).output();
    Ran::from(compared.unwrap()).ends(0, "");

    let since_fork = json!({"to": new.id, "path": "/work/", "exclude": ["*", "!was-f*", "!a"]});
    let expected = [
        "modified /work/was-file",
        "added /work/was-file/a",
        "modified /work/was-folder",
        "deleted /work/was-folder/a",
    ];
    assert_eq!(changes(&vmm, since_fork), expected);
    let missing = vmm.try_request("POST", "/v1/diff", json!({"to": new.id, "path": "/absent"}));
    assert_eq!(missing.unwrap_err().code(), Some("not_found"));
    assert_eq!(vmm.get("/v1/sandboxes")["sandboxes"].as_array().unwrap().len(), 2);
}

#[test]
fn files_are_listed_described_and_removed_with_no_shell() {
    let vmm = monitor();
    let sandbox = sandbox(&vmm);
    sandbox.run(r"mkdir -p d/e; printf abc >d/$'\xff'; chmod 640 d/?; ln -s d link; rm /bin/*sh");
    let route = |action: &str, query: &str| format!("{}/files{action}?{query}", sandbox.path());
    let files = &vmm.get(&route("/list", "path=link"))["files"];
    assert_eq!((&files[0]["name"], &files[0]["kind"]), (&json!("e"), &json!("folder")));
    let fields = ["name_base64", "kind", "size", "mode"].map(|field| files[1][field].clone());
    assert_eq!(fields, [json!("/w=="), json!("file"), json!(3), json!(0o640)]);
    assert_eq!(vmm.get(&route("/stat", "path=link"))["target"], "d");

    let remove = |query| vmm.try_request("DELETE", &route("", query), Value::Null);
    assert!(remove("path=d").unwrap_err().to_string().contains("not empty"));
    assert!(remove("path=/&recursive=true").is_err());
    assert!(remove("path=/etc/passwd&user=nobody").unwrap_err().to_string().contains("denied"));
    remove("path=link/&recursive=true").unwrap();
    assert_eq!(vmm.get(&route("/stat", "path=d/e"))["kind"], "folder");
    remove("path=d&recursive=true").unwrap();
    assert_eq!(remove("path=d").unwrap_err().code(), Some("not_found"));
}
