//! A server on loopback that stands before a real registry, and answers as a test tells it to.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// By their names in lower case.
    headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

impl Request {
    fn read(stream: &TcpStream) -> Option<Self> {
        let mut stream = BufReader::new(stream);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            stream.read_line(&mut head).ok().filter(|&length| length > 0)?;
        }
        let mut words = head.split(' ').map(String::from);
        let pairs = head.lines().filter_map(|line| line.split_once(": "));
        let headers = pairs.map(|(name, value)| (name.to_lowercase(), value.into())).collect();
        let mut request =
            Self { method: words.next()?, path: words.next()?, headers, body: vec![] };
        let length = request.header("content-length").parse().unwrap_or(0);
        stream.take(length).read_to_end(&mut request.body).ok()?;
        Some(request)
    }

    /// Empty if it has none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn is(&self, method: &str, part_of_path: &str) -> bool {
        self.method == method && self.path.contains(part_of_path)
    }

    /// The whole reply of the server at `host`.
    pub fn forward(&self, host: &str) -> Vec<u8> {
        let mut stream = TcpStream::connect(host).unwrap();
        let mut reply = Vec::new();
        let headers = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n"));
        let headers: String = headers.collect();
        let head =
            format!("{} {} HTTP/1.1\r\nconnection: close\r\n{headers}\r\n", self.method, self.path);
        stream.write_all(&[head.as_bytes(), &self.body].concat()).unwrap();
        stream.read_to_end(&mut reply).unwrap();
        reply
    }
}

/// A reply with one header, or none.
pub fn reply(status: u16, header: &str, body: &str) -> Vec<u8> {
    let fixed =
        format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}", body.len());
    format!("{}\r\n\r\n{body}", format!("{fixed}\r\n{header}").trim_end()).into()
}

/// It serves until the process ends.
pub struct Front {
    pub host: String,
    seen: Arc<Mutex<Vec<Request>>>,
}

impl Front {
    pub fn start(mut answer: impl FnMut(&Request) -> Vec<u8> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let front = Self { host: listener.local_addr().unwrap().to_string(), seen: Arc::default() };
        let seen = front.seen.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Some(request) = Request::read(&stream) else { continue };
                seen.lock().unwrap().push(request.clone());
                // A client that has seen enough hangs up.
                let _ = stream.write_all(&answer(&request));
            }
        });
        front
    }

    /// The requests since this was last called.
    pub fn take(&self) -> Vec<Request> {
        std::mem::take(&mut self.seen.lock().unwrap())
    }
}
