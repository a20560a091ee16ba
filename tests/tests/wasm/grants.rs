//! Folders and servers: what is granted is reached, and anything else halts the call.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::TcpListener;
use std::os::unix::fs::symlink;

use Capability::{Http, Read, Socket};
use coppice_wasm_wire::Origin;
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::support::*;

/// Grants `in` for reading and `out` for writing, beside `in-private` and `secret`.
fn with_folders(runner: &Runner, name: &str) -> Request {
    for folder in ["in/sub", "in-private", "out"] {
        fs::create_dir_all(runner.path(folder)).unwrap();
    }
    for file in ["in/file", "in-private/file", "secret"] {
        fs::write(runner.path(file), file).unwrap();
    }
    for folder in ["in", "out"] {
        let path = |name| runner.path(&format!("{folder}/{name}"));
        symlink("../secret", path("relative")).unwrap();
        symlink(runner.path("secret"), path("absolute")).unwrap();
        symlink("..", path("up")).unwrap();
    }
    symlink("sub/../file", runner.path("in/inside")).unwrap();
    mkfifoat(CWD, runner.path("in/fifo"), Mode::RWXU).unwrap();
    let mut tool = tool(name);
    tool.grants.read = vec![runner.path("in")];
    tool.grants.write = vec![runner.path("out")];
    tool
}

const WAYS_OUT: [&str; 7] = [
    "secret",
    "in-private/file",
    "in/../secret",
    "in/sub/../../secret",
    "in/relative",
    "in/absolute",
    "out/up/secret",
];

#[test]
fn dot_dot_and_symlinks_do_not_leave_a_granted_folder() {
    for name in TRIALS {
        let runner = Runner::start();
        let tool = with_folders(&runner, name);
        let at = |input: &str| input.replace('@', &runner.path(""));
        assert_eq!(runner.run(&tool, &at("read @in/inside")), "in/file");
        runner.fails(&tool, &at("read @in/missing"), "No such file");
        for change in ["write @out/a text", "mkdir @out/d", "rename @out/a @out/d/b"] {
            runner.run(&tool, &at(change));
        }
        assert_eq!(fs::read_to_string(runner.path("out/d/b")).unwrap(), "text");

        for path in WAYS_OUT.map(|way| runner.path(way)) {
            for verb in ["read", "stat"] {
                let reply = runner.call(&tool, &format!("{verb} {path}"));
                assert_eq!(reply.end, End::Denied(Read, path.clone()), "{name}: {verb}");
                assert_eq!(reply.stdout, b"");
            }
        }
        let end = runner.call(&tool, &at("readlink @secret")).end;
        assert_eq!(end, End::Denied(Read, runner.path("secret")));
        for change in [
            "write @in/file x",
            "write @new x",
            "write @out/relative x",
            "write @out/../secret x",
            "mkdir @in/new",
            "rmdir @in/sub",
            "unlink @in/file",
            "unlink @out/up/secret",
            "touch @in/file",
            "rename @out/d/b @in/b",
            "rename @secret @out/taken",
            "link @in/file @out/alias",
            "symlink file @in/new",
        ] {
            let end = runner.call(&tool, &at(change)).end;
            assert!(matches!(end, End::Denied(Capability::Write, _)), "{name}: {change}: {end:?}");
        }
        for file in ["in/file", "secret"] {
            assert_eq!(fs::read_to_string(runner.path(file)).unwrap(), file);
        }

        let brief = Request { limits: Limits { timeout_ms: 100, ..tool.limits }, ..tool };
        assert_eq!(runner.call(&brief, &at("read @in/fifo")).end, End::TimedOut);
    }
}

#[test]
fn a_granted_folder_that_is_missing_is_named() {
    let runner = Runner::start();
    let mut tool = tool("tests/command.cwasm");
    tool.grants.read = vec![runner.path("gone")];
    runner.refuses(&tool, &format!("the granted folder {:?}", runner.path("gone")));
}

/// With F6.
#[test]
fn sandbox_filesystem_reads_granted_files_in_bounded_pieces() {
    let runner = Runner::start();
    let tool = with_folders(&runner, PYTHON);
    let open = |name| format!("File.open({:?})", runner.path(name));
    let pieces =
        format!("[f.read_bytes(n) for f in [{}] for n in (3, 2**63, 1)]", open("in/inside"));
    assert_eq!(runner.run(&tool, &pieces), "[b'in/', b'file', b'']");
    fs::File::create(runner.path("in/huge")).unwrap().set_len(1 << 36).unwrap();
    let huge = format!("len({}.read_bytes(2**63))", open("in/huge"));
    assert_eq!(runner.run(&tool, &huge), (8 << 20).to_string());

    runner.fails(&tool, &open("in/missing"), "No such file");
    runner.fails(&tool, &open("in/fifo"), "not a regular file");
    for way in WAYS_OUT {
        assert_eq!(runner.call(&tool, &open(way)).end, End::Denied(Read, runner.path(way)));
    }
    let hoard = format!("[{} for _ in range(5000)]", open("in/file"));
    assert!(matches!(runner.call(&tool, &hoard).end, End::Trap(_)));
}

#[test]
fn a_tool_granted_one_server_reaches_that_and_nothing_else() {
    let [granted, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [port, other_port] = [&granted, &other].map(|server| server.local_addr().unwrap().port());
    let runner = Runner::start();
    let mut tool = tool(PYTHON);
    tool.grants.http = vec![Origin { tls: false, host: "127.0.0.1".into(), port }];

    let call = runner.begin(&tool, &format!("get('127.0.0.1:{port}')"));
    let (mut client, _) = granted.accept().unwrap();
    let lines = BufReader::new(&client).lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    assert_eq!(head[0], "GET /page?secret HTTP/1.1");
    client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello").unwrap();
    assert_eq!(decode::<Reply>(call).unwrap().stdout, b"200 hello");

    for (arguments, origin) in [
        (format!("'127.0.0.1:{other_port}'"), format!("http://127.0.0.1:{other_port}")),
        (format!("'localhost:{port}'"), format!("http://localhost:{port}")),
        (format!("'127.0.0.1:{port}', tls=True"), format!("https://127.0.0.1:{port}")),
    ] {
        assert_eq!(runner.call(&tool, &format!("get({arguments})")).end, End::Denied(Http, origin));
    }
    for input in [
        "socket.socket()",
        "socket.socket(type=socket.SOCK_DGRAM)",
        "socket.getaddrinfo(b'localhost', 1)",
    ] {
        let end = runner.call(&tool, input).end;
        assert!(matches!(end, End::Denied(Socket, _)), "{input}: {end:?}");
    }
    let secret = runner.path("secret");
    assert_eq!(runner.call(&tool, &format!("open({secret:?})")).end, End::Denied(Read, secret));
    for server in [&granted, &other] {
        server.set_nonblocking(true).unwrap();
        assert_eq!(server.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }

    // A server that never answers holds neither the call nor, afterwards, its connection.
    tool.grants.http[0].tls = true;
    tool.limits.timeout_ms = scaled_ms(1000);
    let reply = runner.call(&tool, &format!("get('127.0.0.1:{port}', tls=True)"));
    assert_eq!(reply.end, End::TimedOut);
    let mut client = granted.accept().unwrap().0;
    let mut hello = Vec::new();
    client.set_read_timeout(Some(scaled(30.0))).unwrap();
    std::io::copy(&mut client, &mut hello).unwrap();
    assert_eq!(hello[..2], [0x16, 0x03], "a TLS handshake");
}
