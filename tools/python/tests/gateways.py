"""`coppice gateway` in front of a monitor, and a server that stands in for a proxy."""

import os
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

from support import BUILT, PATIENCE


def certificate(folder: Path):
    """A new one that signs itself, for 127.0.0.1 only, and its private key."""
    public = folder / "cert.pem"
    private = folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split()
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-out", public, "-keyout", private], check=True)
    return public, private


class Gateway:
    def __init__(self, folder: Path, socket: Path, flags):
        self.flags = flags
        self.port = 0
        self.env = os.environ | {"COPPICE_HOME": str(folder), "COPPICE_SOCKET": str(socket)}
        command = [BUILT / "coppice", "key", "create"]
        self.key = subprocess.check_output(command, env=self.env, text=True).strip()

    def start(self):
        """On any port at first, and then on the same one."""
        command = [BUILT / "coppice", "gateway", "--listen", f"127.0.0.1:{self.port}", *self.flags]
        self.process = subprocess.Popen(
            command, env=self.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )
        self.url = self.process.stdout.readline().strip()
        assert self.url, "the gateway did not start"
        self.port = urlsplit(self.url).port

    def kill(self):
        self.process.kill()
        self.process.wait(PATIENCE)
        self.process.stdout.close()


def reply(status, body=b"", *headers):
    lines = [f"HTTP/1.1 {status} Status", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


@contextmanager
def scripted(*replies):
    """Gives these replies in turn, and hangs up for None. Yields its URL, and what it has heard.

    That is the client's port and the request's head, for each request.
    """
    heard = []

    class Handler(StreamRequestHandler):
        def handle(self):
            while head := self.read_request():
                heard.append((self.client_address[1], head))
                if (answer := replies[len(heard) - 1]) is None:
                    return
                self.wfile.write(answer)

        def read_request(self):
            head = []
            while line := self.rfile.readline().decode().strip():
                head.append(line)
            fields = dict(line.split(": ", 1) for line in head[1:])
            self.rfile.read(int(fields.get("Content-Length", 0)))
            return head

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", heard
        finally:
            server.shutdown()
