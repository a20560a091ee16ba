//! A gateway of a user's own, and plain HTTP to it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Child;

use coppice_client::ResponseReader;
pub use coppice_tests::*;

pub struct Gateway {
    pub process: Child,
    pub address: String,
    pub metrics: String,
    pub user: User,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: String,
}

impl Gateway {
    pub fn start() -> Self {
        Self::with_config("")
    }

    pub fn with_config(config: &str) -> Self {
        let user = User::with_probe("home");
        fs::write(user.home.join("gateway.toml"), config).unwrap();
        let (process, greeting) = spawn(&user, "127.0.0.1:0");
        let address = text(&greeting["url"]).replace("http://", "");
        Self { process, address, metrics: text(&greeting["metrics"]), user }
    }

    /// Kills it, and starts another at the same address.
    pub fn crash(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        let (process, greeting) = spawn(&self.user, &self.address);
        self.process = process;
        self.metrics = text(&greeting["metrics"]);
    }

    pub fn key(&self, tenant: &str) -> String {
        self.user.run(&format!("key create --tenant {tenant}"))
    }

    pub fn endpoint(&self, key: &str) -> coppice_client::Gateway {
        coppice_client::Gateway::new(&format!("http://{}", self.address), key).unwrap()
    }

    pub fn client(&self, key: &str) -> Client {
        let client = Client::connect(self.endpoint(key)).unwrap();
        client.set_timeout(Some(scaled(60.0))).unwrap();
        client
    }

    /// Sends the start of a request, which `headers` ends with a line end of its own.
    pub fn begin(&self, line: &str, headers: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(scaled(60.0))).unwrap();
        write!(stream, "{line} HTTP/1.1\r\n{headers}").unwrap();
        stream
    }

    pub fn request(&self, line: &str, headers: &str, body: &str) -> Reply {
        let rest = format!("{headers}Content-Length: {}\r\n\r\n{body}", body.len());
        let reply = ResponseReader::default().read(&mut self.begin(line, &rest)).unwrap();
        Reply { status: reply.status, body: String::from_utf8_lossy(&reply.body).into() }
    }

    /// The method and the signed path with which these files are uploaded.
    pub fn upload_route(&self, key: &str, hash: &str) -> String {
        let headers = format!("{}Host: gateway\r\n", bearer(key));
        let reply = self.request(&format!("GET /templates/any/files/{hash}"), &headers, "");
        let link: Value = serde_json::from_str(&reply.body).unwrap();
        text(&link["url"]).replace("http://gateway", "PUT ")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.user.home.join("gateway.log")).unwrap()
    }

    pub fn scrape(&self) -> String {
        let mut stream = TcpStream::connect(&self.metrics).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\nConnection: close\r\n\r\n").unwrap();
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        text
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn spawn(user: &User, address: &str) -> (Child, Value) {
    let log = File::options().create(true).append(true).open(user.home.join("gateway.log"));
    let line = format!("--json gateway --listen {address} --metrics-listen 127.0.0.1:0");
    let mut process = user.command(&line).stderr(log.unwrap()).spawn().unwrap();
    let mut greeting = String::new();
    BufReader::new(process.stdout.take().unwrap()).read_line(&mut greeting).unwrap();
    let log = || fs::read_to_string(user.home.join("gateway.log")).unwrap();
    (process, serde_json::from_str(&greeting).unwrap_or_else(|_| panic!("{}", log())))
}

pub fn bearer(key: &str) -> String {
    format!("Authorization: Bearer {key}\r\n")
}

/// Returns its id.
#[track_caller]
pub fn create(client: &mut Client, body: Value) -> String {
    text(&client.post("/v1/sandboxes", &body).unwrap()["id"])
}

#[track_caller]
pub fn run(client: &mut Client, sandbox: &str, command: &str) -> String {
    let reply = client.post(&format!("/v1/sandboxes/{sandbox}/exec"), &json!({"command": command}));
    text(&reply.unwrap()["stdout"]).trim().into()
}

/// Starts a call that never ends, and returns once it runs.
pub fn occupy(gateway: &Gateway, key: &str, sandbox: &str) -> coppice_client::Stream {
    let body = json!({"command": format!("echo started; sleep {}", 1_u64 << 50)});
    let mut call =
        gateway.client(key).stream(&format!("/v1/sandboxes/{sandbox}/exec"), &body).unwrap();
    assert!(matches!(call.receive().unwrap(), coppice_client::Event::Stdout(_)));
    call
}
