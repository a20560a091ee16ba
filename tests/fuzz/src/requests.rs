//! What arrives on the control socket: HTTP, chunked uploads and JSON.

use std::io::{self, Read, Write};

use coppice_api::{
    AuditQuery, CreateRequest, ExecRequest, FileQuery, ImportRequest, ToolQuery, json,
};
use coppice_server::http::{self, Body};
use coppice_vmm::{CpuTemplate, NetworkPolicy};

/// Whether it is the body of a request whose fields have parsers of their own.
fn is_body(text: &[u8]) -> bool {
    let network = json::parse::<CreateRequest>(text).map(|request| request.network);
    network.is_ok_and(|network| network.is_none_or(|rules| NetworkPolicy::try_from(rules).is_ok()))
        || json::parse::<ExecRequest>(text).is_ok()
        || json::parse::<ImportRequest>(text).is_ok()
        || json::parse::<CpuTemplate>(text).is_ok()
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
    let mut reader = http::Reader::default();
    let mut requests = Vec::new();
    while let Ok((mut request, extras)) = reader.next(&mut client) {
        let query = &extras.query;
        let _ =
            (query.parse::<FileQuery>(), query.parse::<ToolQuery>(), query.parse::<AuditQuery>());
        let mut upload = Body::new(&mut reader, &mut client, &extras);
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
    bodies.any(is_body)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "POST /v1/a%20b?c=d HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n{}\
         GET http://x/ HTTP/1.0\r\nUpgrade: coppice-stream\r\nConnection: close\r\n\r\n",
        "PUT /v1/sandboxes/a/files?path=%ff&mode=7 HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n\
         1;x\r\n{\r\n1\r\n}\r\n0\r\nA: b\r\n\r\n",
        "\u{feff}{\"network\": [\"*.a.example:1\", \"[::ffff:10.0.0.0/104]:80\", \"10.0.0.0/8\"], \"x\": null}\r\n",
        r#"{"limits": {"cpus": 0.5}}"#,
        r#"{"id": "sn-0123456789abcdef", "layers": ["0123456789abcdef0123456789abcdef"]}"#,
        r#"{"msr_modifiers": [{"addr": "0x10a", "bitmap": "0b1x_0"}], "kvm_capabilities": ["!7"]}"#,
    ];
    seeds.map(Vec::from).into()
}
