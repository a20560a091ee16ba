//! A small Internet of test servers, in a network namespace that leads nowhere else.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use rustix::mount::{MountFlags, mount};

use crate::network::{ip, is_inside};

/// Public addresses. They are routed to the servers, but no interface has them.
pub const PUBLIC: &str = "203.0.113.1";
/// Another.
pub const UNLISTED: &str = "203.0.113.2";
/// A public address of the host's own.
pub const OWN: &str = "198.51.100.1";
/// A private one.
pub const PRIVATE: &str = "10.9.0.1";
/// A link-local one.
pub const LINK_LOCAL: &str = "169.254.7.7";
/// A private one of IPv6.
pub const PRIVATE_V6: &str = "fd00::1";

/// What the name server knows. Each of them also has four texts of 200 letters.
const NAMES: [(&str, &str); 9] = [
    ("index.test", PUBLIC),
    ("twin.test", PUBLIC),
    ("unlisted.test", UNLISTED),
    ("public.wild.test", PUBLIC),
    ("own.wild.test", OWN),
    ("private.wild.test", PRIVATE),
    ("link.wild.test", LINK_LOCAL),
    ("loopback.wild.test", "127.0.0.1"),
    ("zero.wild.test", "0.0.0.0"),
];
const HOSTS: &str = "127.0.0.1 localhost pinned.test\n";

/// Every address has an echo on port 7, for TCP and UDP, and on port 80 a page that says the address.
#[derive(Default)]
pub struct Internet {
    asked: Mutex<Vec<String>>,
    reached: Mutex<Vec<String>>,
    echoing: AtomicUsize,
}

/// Runs `test`, a closure written directly in a test function, in a copy of this program that has
/// an [`Internet`] for its network, and an `/etc` of only its resolver's files and one user.
pub fn with_internet<T: FnOnce(&Internet)>(test: T) {
    if !is_inside::<T>() {
        return;
    }
    ip("link set lo up");
    ip("route add local 203.0.113.0/24 dev lo");
    for address in [OWN, PRIVATE, LINK_LOCAL] {
        ip(&format!("address add {address} dev lo"));
    }
    ip(&format!("address add {PRIVATE_V6} dev lo nodad"));
    fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0").unwrap();
    mount("etc", "/etc", "tmpfs", MountFlags::empty(), c"mode=755").unwrap();
    fs::write("/etc/hosts", HOSTS).unwrap();
    fs::write("/etc/passwd", "root:x:0:0::/root:/bin/sh\n").unwrap();
    fs::write("/etc/resolv.conf", "nameserver 127.0.0.1\noptions timeout:30\n").unwrap();

    let internet = Arc::new(Internet::default());
    let [names, long_names, echo, pages] = [(); 4].map(|()| internet.clone());
    serve_datagrams("127.0.0.1:53", move |query| {
        let mut answer = names.answer(query);
        if answer.len() > 512 {
            answer.truncate(query.len());
            answer[2] |= 2;
            answer[7] = 0;
        }
        answer
    });
    serve(53, move |mut stream| {
        let mut len = [0; 2];
        stream.read_exact(&mut len)?;
        let mut query = vec![0; u16::from_be_bytes(len).into()];
        stream.read_exact(&mut query)?;
        let answer = long_names.answer(&query);
        stream.write_all(&[&(answer.len() as u16).to_be_bytes(), &answer[..]].concat())
    });
    serve_datagrams(&format!("{PUBLIC}:7"), <[u8]>::to_vec);
    serve(7, move |stream| echo.echo(stream));
    serve_pages(80, move |stream, _| pages.note_reached(stream).into());
    test(&internet);
}

impl Internet {
    /// Every name that the name server has been asked about.
    pub fn asked(&self) -> Vec<String> {
        self.asked.lock().unwrap().clone()
    }

    /// The address at which each page was fetched, and each echo's connection made.
    pub fn reached(&self) -> Vec<String> {
        self.reached.lock().unwrap().clone()
    }

    /// How many connections the echo has open.
    pub fn echoing(&self) -> usize {
        self.echoing.load(Ordering::SeqCst)
    }

    fn note_reached(&self, stream: &TcpStream) -> String {
        let address = stream.local_addr().unwrap().ip().to_canonical().to_string();
        self.reached.lock().unwrap().push(address.clone());
        address
    }

    fn echo(&self, stream: TcpStream) -> io::Result<()> {
        self.note_reached(&stream);
        self.echoing.fetch_add(1, Ordering::SeqCst);
        let copied = io::copy(&mut BufReader::with_capacity(1 << 16, &stream), &mut &stream);
        self.echoing.fetch_sub(1, Ordering::SeqCst);
        copied.and_then(|_| stream.shutdown(Shutdown::Write))
    }

    fn answer(&self, query: &[u8]) -> Vec<u8> {
        let mut labels = Vec::new();
        let mut at = 12;
        while let len @ 1.. = usize::from(query[at]) {
            labels.push(String::from_utf8_lossy(&query[at + 1..=at + len]));
            at += 1 + len;
        }
        let name = labels.join(".");
        let known = NAMES.iter().find(|(known, _)| *known == name);
        self.asked.lock().unwrap().push(name);
        let mut reply = query[..at + 5].to_vec();
        reply[2..12].copy_from_slice(&[
            0x81,
            if known.is_some() { 0x80 } else { 0x83 },
            0,
            1,
            0,
            0,
            0,
            0,
            0,
            0,
        ]);
        if let Some((_, address)) = known.filter(|_| query[at + 2] == 1) {
            reply[7] = 1;
            reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4]);
            reply.extend(address.parse::<Ipv4Addr>().unwrap().octets());
        }
        if known.is_some() && query[at + 2] == 16 {
            reply[7] = 4;
            for letter in b'a'..=b'd' {
                reply.extend([0xc0, 12, 0, 16, 0, 1, 0, 0, 0, 0, 0, 201, 200]);
                reply.extend([letter; 200]);
            }
        }
        reply
    }
}

/// Answers each HTTP request to a port, on every address, with what `page` makes of its path.
pub fn serve_pages(port: u16, page: impl Fn(&TcpStream, &str) -> Vec<u8> + Send + Sync + 'static) {
    serve(port, move |stream| {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let body =
            page(&stream, head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or(""));
        let head = format!(
            "HTTP/1.0 200 OK\r\nContent-Type: text/html\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        (&stream).write_all(&[head.as_bytes(), &body].concat())
    });
}

/// Gives each connection to a port, on every address, a thread.
pub fn serve(port: u16, each: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) {
    let listener = TcpListener::bind(("::", port)).unwrap();
    let each = Arc::new(each);
    rustix::net::listen(&listener, 1024).unwrap();
    thread::spawn(move || {
        for (stream, each) in listener.incoming().flatten().zip(std::iter::repeat(each)) {
            thread::spawn(move || each(stream));
        }
    });
}

fn serve_datagrams(address: &str, reply: impl Fn(&[u8]) -> Vec<u8> + Send + 'static) {
    let socket = UdpSocket::bind(address).unwrap();
    let mut buffer = vec![0; 1 << 16];
    thread::spawn(move || {
        while let Ok((len, from)) = socket.recv_from(&mut buffer) {
            socket.send_to(&reply(&buffer[..len]), from).unwrap();
        }
    });
}
