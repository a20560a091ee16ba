//! A sandbox goes on as one of its forks.

use coppice_client::Event;
use coppice_tests::json;

use crate::support::{monitor, sandbox_with};

const SERVER: &str = "require('net').createServer((peer) => peer.end(word)).listen(8000)";

#[test]
fn an_adopter_has_the_forks_files_and_processes_under_its_own_name_and_ports() {
    let vmm = monitor();
    let sandbox = sandbox_with(&vmm, json!({"name": "box", "cwd": "/work/new"}));
    sandbox.post("code", json!({"language": "node", "code": format!("word = 'old'; {SERVER}")}));
    sandbox.checkpoint();
    let fork = sandbox.fork(1).remove(0);
    sandbox.run("touch own");
    let change = "word = 'new'; require('fs').writeFileSync('forks', '')";
    fork.post("code", json!({"language": "node", "code": change}));

    sandbox.post("adopt", json!({"fork": fork.id}));
    fork.run("touch later");
    fork.delete();
    assert_eq!(sandbox.run("pwd; ls; uname -n"), format!("/work/new\nforks\n{}", sandbox.id));
    let mut connection = vmm.sandbox("box").stream("ports/8000", json!({}));
    assert_eq!(connection.receive().unwrap(), Event::Stdout(b"new".into()));
    sandbox.verify();

    sandbox.rollback();
    assert_eq!(sandbox.run("ls"), "");
    let refusal = |fork: &str| sandbox.try_post("adopt", json!({"fork": fork})).unwrap_err();
    assert_eq!(refusal("box").code(), Some("bad_request"));
    assert_eq!(refusal(&fork.id).code(), Some("not_found"));
}
