//! Secrets, against an HTTPS server that repeats what it hears.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Command;
use std::sync::{Arc, Mutex};

use base64::prelude::*;
use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::{MEMORY_MIB, fetch, monitor};
use crate::support::*;

const VALUE: &str = "sk-live-4c1f9e27b8a6";
const PLACEHOLDER: &str = "coppice-secret-KEY-placeholder";

/// The requests that the server has had, each as its lines and its body with `|` between.
#[derive(Clone, Default)]
struct Heard(Arc<Mutex<Vec<String>>>);

impl Heard {
    fn take(&self) -> String {
        std::mem::take(&mut *self.0.lock().unwrap()).join("\n")
    }
}

/// Serves every name on port 443, and returns its certificate. After an upgrade it echoes a line.
fn serve_https(heard: &Heard) -> String {
    let names = ["index.test", "twin.test"].map(String::from);
    let made = rcgen::generate_simple_self_signed(names).unwrap();
    #[allow(deprecated, reason = "the other provider is a far larger body of C to build")]
    let provider = tokio_rustls::rustls::crypto::ring::default_provider();
    let builder = ServerConfig::builder_with_provider(provider.into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = builder.with_single_cert(vec![made.cert.der().clone()], made.signing_key.into());
    let config = Arc::new(config.unwrap());
    let heard = heard.clone();
    serve(443, move |socket| {
        let connection = ServerConnection::new(config.clone()).unwrap();
        let mut stream = BufReader::new(StreamOwned::new(connection, socket));
        loop {
            let lines = stream.by_ref().lines().map_while(Result::ok);
            let mut parts: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let length = parts.iter().find_map(|line| line.strip_prefix("Content-Length: "));
            let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
            stream.read_exact(&mut body)?;
            if parts.is_empty() {
                return Ok(());
            }
            parts.push(String::from_utf8(body).unwrap());
            let mut all = parts.join("|");
            heard.0.lock().unwrap().push(all.clone());
            if all.contains("Upgrade: echo") {
                let head = "HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n";
                stream.get_mut().write_all(head.as_bytes())?;
                all.clear();
                stream.read_line(&mut all)?;
                return stream.get_mut().write_all(all.as_bytes());
            }
            if all.starts_with("GET /unsized") {
                return write!(stream.get_mut(), "HTTP/1.0 200 OK\r\n\r\nit ends in sk-");
            }
            let head = format!("HTTP/1.1 200 OK\r\nHeard: {all}\r\nContent-Length: {}", all.len());
            write!(stream.get_mut(), "{head}\r\n\r\n{all}")?;
        }
    });
    made.cert.pem()
}

fn set_secret(vmm: &Vmm, value: &str, ca: Option<&str>) {
    vmm.put("/v1/secrets/KEY", json!({"value": value, "hosts": ["index.test"], "ca": ca}));
}

fn sandbox(vmm: &Vmm) -> Sandbox<'_> {
    vmm.create_with(json!({"memory_mib": MEMORY_MIB, "network": "open", "secrets": ["KEY"]}))
}

fn curl(sandbox: &Sandbox, words: &str) -> String {
    sandbox.run(&format!("curl -sSi -H \"X-Key: $KEY\" {words}"))
}

/// Whether the text is in the writable memory of a sandbox's worker, which has all its guest's.
fn is_in_memory(sandbox: &Sandbox, text: &str) -> bool {
    let search = r#"
import sys
memory = open(f"/proc/{sys.argv[1]}/mem", "rb", 0)
for line in open(f"/proc/{sys.argv[1]}/maps"):
    start, end = (int(it, 16) for it in line.split()[0].split("-"))
    if line.split()[1].startswith("rw") and "kvm" not in line:
        memory.seek(start)
        if sys.argv[2].encode() in memory.read(end - start):
            print("found")
"#;
    let mut python = Command::new("python3");
    let output = python.args(["-Sc", search, &sandbox.pid().to_string(), text]).output().unwrap();
    !Ran::from(output).ends(0, "").stdout.is_empty()
}

#[test]
fn a_secret_reaches_only_its_hosts_headers_and_never_the_guest() {
    with_internet(|_| {
        let heard = Heard::default();
        let ca = serve_https(&heard);
        let vmm = monitor().flag("--store", "store").start();
        set_secret(&vmm, VALUE, Some(&ca));
        let parent = sandbox(&vmm);
        let sandbox = &parent.fork(1)[0];

        let reply = curl(sandbox, "-u me:$KEY -d $KEY https://index.test/$KEY https://index.test/");
        let requests = heard.take();
        let basic = BASE64_STANDARD.encode(format!("me:{VALUE}"));
        assert!(requests.starts_with(&format!("POST /{PLACEHOLDER} ")), "{requests}");
        assert!(requests.ends_with(&format!("|{PLACEHOLDER}")), "{requests}");
        assert_eq!(requests.matches(&format!("|X-Key: {VALUE}|")).count(), 2, "{requests}");
        assert!(requests.contains(&basic) && !reply.contains(&basic), "{reply}");
        assert_eq!(reply.matches(&format!("X-Key: {}|", "*".repeat(VALUE.len()))).count(), 4);
        let uses = audit(&vmm, &format!("sandbox={}", sandbox.id));
        let uses: Vec<_> = uses.iter().map(|it| json!([it["secret"], it["target"]])).collect();
        assert_eq!(uses, vec![json!(["KEY", "index.test:443"]); 2]);

        assert!(curl(sandbox, "https://index.test/unsized").ends_with("it ends in sk-"));
        heard.take();

        // Only the server's own certificate is trusted here, so this connection has not been opened.
        sandbox.exec(json!({"command": "cat >/tmp/ca", "stdin": ca})).success();
        assert!(curl(sandbox, "--cacert /tmp/ca https://twin.test/").contains(PLACEHOLDER));
        assert!(curl(sandbox, "-H 'Host: twin.test' https://index.test/").contains("another host"));
        assert_eq!(fetch(sandbox, "index.test"), PUBLIC);
        let echo = "exec 3<>/dev/tcp/index.test/7; echo $KEY >&3; head -n 1 <&3";
        assert_eq!(sandbox.run(echo), PLACEHOLDER);
        assert!(!heard.take().contains(VALUE));

        assert!(is_in_memory(sandbox, PLACEHOLDER) && !is_in_memory(sandbox, VALUE));
        sandbox.suspend();
        let mut grep = Command::new("grep");
        let holders = grep.args(["-rlF", VALUE]).arg(vmm.folder()).output().unwrap();
        let record = vmm.folder().join("store/secrets/KEY.record");
        assert_eq!(Ran::from(holders).stdout.trim(), record.to_str().unwrap());

        set_secret(&vmm, "sk-second-value", Some(&ca));
        curl(&parent, "https://index.test/");
        assert!(heard.take().contains("sk-second-value"));
        set_secret(&vmm, VALUE, Some(&rcgen::generate_simple_self_signed([]).unwrap().cert.pem()));
        assert!(curl(&parent, "https://index.test/").contains("cannot be trusted"));
        assert_eq!(heard.take(), "");
        vmm.delete("/v1/secrets/KEY");
        assert!(curl(&parent, "--insecure https://index.test/").contains(PLACEHOLDER));
    });
}

#[test]
#[ignore = "takes minutes in the lab"]
fn python_node_and_git_use_a_secret_after_a_restart_as_does_an_upgraded_connection() {
    const UPGRADE: &str = r#"
import os, socket, ssl
plain = socket.create_connection(("index.test", 443))
stream = ssl.create_default_context().wrap_socket(plain, server_hostname="index.test").makefile("rw")
head = "Host: index.test\r\nConnection: upgrade\r\nUpgrade: echo"
stream.write(f"GET / HTTP/1.1\r\n{head}\r\nX-Key: {os.environ['KEY']}\r\n\r\n")
stream.flush()
while stream.readline().strip(): pass
stream.write("hello\n")
stream.flush()
print(stream.readline())"#;
    with_internet(|_| {
        let heard = Heard::default();
        fs::create_dir_all("/etc/ssl/certs").unwrap();
        fs::write("/etc/ssl/certs/ca-certificates.crt", serve_https(&heard)).unwrap();
        let vmm = monitor().flag("--store", "store").start();
        set_secret(&vmm, VALUE, None);
        let id = sandbox(&vmm).id;
        vmm.post("/v1/shutdown", json!({}));
        let vmm = vmm.stop().start();
        let sandbox = vmm.sandbox(&id);

        assert_eq!(sandbox.exec(json!({"argv": ["python3", "-c", UPGRADE]})).success(), "hello");
        assert!(heard.take().contains(VALUE));
        let code = "(await fetch('https://index.test', {headers: {key: process.env.KEY}})).status";
        let cell = sandbox.post("code", json!({"language": "javascript", "code": code}));
        assert!(heard.take().contains(VALUE), "{cell}");
        let header = "-c http.extraHeader=\"Authorization: Bearer $KEY\"";
        sandbox.run(&format!("git {header} ls-remote https://index.test/repository || true"));
        assert!(heard.take().contains(VALUE));
    });
}
