//! What arrives on the control socket: HTTP, chunked uploads and JSON.

#![allow(dead_code, reason = "the monitor uses the rest")]

#[path = "../../../vmm/src/api/body.rs"]
mod body;
#[path = "../../../vmm/src/api/http.rs"]
mod http;
#[path = "../../../vmm/src/json.rs"]
mod json;

mod files {
    pub fn sandbox_of(request: &super::http::Request) -> Option<&String> {
        request.path.last().filter(|last| *last == "files")
    }
}

mod frames {
    pub const PROTOCOL: &str = "coppice-stream";
}

use std::io::{self, Read, Write};

use coppice_vmm::{CallLimits, CpuTemplate, NetworkPolicy};
use serde::Deserialize;

/// The fields of requests that have parsers of their own.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    network: Option<NetworkPolicy>,
    limits: Option<CallLimits>,
    template: Option<CpuTemplate>,
    lease: Option<coppice_vmm::LeaseId>,
    layers: Option<Vec<coppice_vmm::LayerId>>,
}

/// Gives its bytes so many at a time.
struct Client<'a>(&'a [u8], usize);

impl Read for Client<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(self.1);
        self.0.read(&mut buffer[..len])
    }
}

impl Write for Client<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn read_all(mut client: Client<'_>) -> Vec<http::Request> {
    let (mut reader, mut requests) = (http::Reader::default(), Vec::new());
    while let Ok((mut request, extras)) = reader.next(&mut client) {
        let mut upload = body::Body::new(&mut reader, &mut client, &extras);
        if extras.unread.is_some() && upload.read_to_end(&mut request.body).is_err() {
            break;
        }
        requests.push(request);
    }
    requests
}

pub fn run(input: &[u8]) -> bool {
    let requests = read_all(Client(input, usize::MAX));
    assert_eq!(requests, read_all(Client(input, 7)), "it matters how the bytes are cut");
    let mut bodies = requests.iter().map(|request| &*request.body).chain([input]);
    bodies.any(|body| json::parse::<Fields>(body).is_ok())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "POST /v1/a%20b?c=d HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n{}\
         GET http://x/ HTTP/1.0\r\nUpgrade: coppice-stream\r\nConnection: close\r\n\r\n",
        "PUT /v1/sandboxes/a/files HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n\
         1;x\r\n{\r\n1\r\n}\r\n0\r\nA: b\r\n\r\n",
        "\u{feff}{\"network\": [\"*.a.example:1\", \"[::ffff:10.0.0.0/104]:80\", \"10.0.0.0/8\"], \"x\": null}\r\n",
        r#"{"limits": {"cpus": 0.5}, "lease": "ls-0123456789abcdef", "layers": ["0123456789abcdef0123456789abcdef"]}"#,
        r#"{"template": {"msr_modifiers": [{"addr": "0x10a", "bitmap": "0b1x_0"}], "kvm_capabilities": ["!7"]}}"#,
    ];
    seeds.map(Vec::from).into()
}
