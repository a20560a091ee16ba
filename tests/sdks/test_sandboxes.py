"""Sandboxes, snapshots and ports, through E2B's Python package."""

import socket
import time

import pytest
from conftest import PATIENCE, PATIENT
from e2b import (
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
)
from websockets.sync.client import connect

# Answers with its request's headers, and echoes one short message on a WebSocket.
SERVER = """
const server = require('http').createServer((request, reply) => reply.end(JSON.stringify(request.headers)));
server.on('upgrade', (request, socket) => {
  const key = request.headers['sec-websocket-key'] + '258EAFA5-E914-47DA-95CA-C5AB0DC85B11';
  const accept = require('crypto').createHash('sha1').update(key).digest('base64');
  socket.write(`HTTP/1.1 101 \\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\nSec-WebSocket-Accept: ${accept}\\r\\n\\r\\n`);
  socket.on('error', () => {}).once('data', (frame) => {
    const text = frame.subarray(6).map((byte, at) => byte ^ frame[2 + (at % 4)]);
    socket.end(Buffer.concat([Buffer.from([0x81, text.length]), text]));
  });
});
await new Promise((up) => server.listen(8000, up));
"""


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def serve(gateway, box):
    """In the guest's warm Node, which is far quicker than a new program."""
    cell = {"language": "node", "code": SERVER}
    reply = gateway.request(
        "POST", f"/v1/sandboxes/{box.sandbox_id}/code", json=cell
    ).json()
    assert reply["error"] is None


def state(gateway, box):
    return gateway.request("GET", f"/v1/sandboxes/{box.sandbox_id}").json()["state"]


def test_a_pause_a_fork_and_a_rollback_take_running_processes_along(box, gateway):
    counter = box.commands.run(
        "n=0; while read; do echo $((++n)); done",
        background=True,
        stdin=True,
        timeout=0,
    )

    def count(sandbox):
        lines = iter(sandbox.commands.connect(counter.pid))
        sandbox.commands.send_stdin(counter.pid, "\n")
        return int(next(lines)[0])

    assert count(box) == 1
    snapshot = box.create_snapshot(name="one:v1")
    assert box.pause()
    assert not box.is_running() and not box.pause()
    assert box.get_info().state == SandboxState.PAUSED
    assert state(gateway, box) == "suspended"
    assert count(box.connect()) == 2
    with box.fork()[0] as fork:
        assert (count(fork), count(box)) == (3, 3)
    body = {"snapshotID": snapshot.snapshot_id}
    gateway.request(
        "POST", f"/sandboxes/{box.sandbox_id}/rollback", json=body
    ).raise_for_status()
    assert count(box) == 2

    with Sandbox.create("one:v1", envs={"NEW": "too"}, **PATIENT) as copy:
        assert count(copy) == 2
        assert copy.commands.run("echo $GREETING $NEW").stdout == "hello too\n"
    assert [found.names for found in box.list_snapshots().next_items()] == [["one:v1"]]
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_timeouts_hold_while_the_gateway_is_dead_and_nothing_else_is_lost(box, gateway):
    box.files.write("notes", "kept")
    doomed = Sandbox.create(**PATIENT)
    resting = Sandbox.create(
        lifecycle={"on_timeout": "pause", "auto_resume": True}, **PATIENT
    )
    for sandbox in (doomed, resting):
        sandbox.set_timeout(1)
    gateway.kill()
    time.sleep(1.5)
    gateway.start(gateway.address)

    assert box.files.read("notes") == "kept"
    eventually(lambda: state(gateway, resting) == "suspended")
    with pytest.raises(SandboxNotFoundException):
        doomed.get_info()
    assert resting.commands.run("echo back").stdout == "back\n"
    assert resting.get_info().state == SandboxState.RUNNING
    resting.kill()


def test_sandboxes_are_listed_by_metadata_a_page_at_a_time_and_measured():
    metadata = {"job": "a&b=%20 é"}
    with Sandbox.create(metadata=metadata, **PATIENT) as old, old.fork()[0] as new:
        pages = Sandbox.list(SandboxQuery(metadata=metadata), limit=1)
        listed = [*pages.next_items(), *pages.next_items()]
        assert [found.sandbox_id for found in listed] == [
            new.sandbox_id,
            old.sandbox_id,
        ]
        assert listed[0].metadata == metadata and not pages.has_next
        [sample] = old.get_metrics()
        assert 0 < sample.mem_used < sample.mem_total <= 512 << 20
        assert 0 < sample.disk_used < sample.disk_total


def test_what_is_not_supported_is_refused_by_name(box):
    with pytest.raises(SandboxException, match="denyOut"):
        Sandbox.create(network={"deny_out": ["203.0.113.1"]})
    with pytest.raises(SandboxException, match="absent"):
        Sandbox.create("absent")
    with pytest.raises(SandboxException, match="without the memory"):
        box.pause(mode="filesystem")


def test_a_port_needs_its_token_wakes_the_sandbox_and_carries_websockets(box, gateway):
    host = {"Host": box.get_host(8000)}
    token = {"E2B-Traffic-Access-Token": box.traffic_access_token}
    assert (
        "not open"
        in gateway.request("GET", "/", headers=host | token).json()["message"]
    )
    serve(gateway, box)
    assert gateway.request("GET", "/", headers=host).status_code == 403
    gateway.request(
        "POST", f"/v1/sandboxes/{box.sandbox_id}/suspend"
    ).raise_for_status()

    own = {"Authorization": "Bearer the-app's", "X-API-KEY": gateway.key}
    seen = gateway.request("GET", "/", headers=host | token | own)
    assert seen.json()["authorization"] == own["Authorization"]
    assert gateway.key not in seen.text and box.traffic_access_token not in seen.text

    address, _, port = gateway.address.partition(":")
    plain = socket.create_connection((address, int(port)))
    url = f"ws://{box.get_host(8000)}/"
    with connect(
        url, sock=plain, additional_headers=token, open_timeout=PATIENCE
    ) as websocket:
        websocket.send("there and back")
        assert websocket.recv(PATIENCE) == "there and back"


def test_a_public_sandbox_needs_no_token(gateway):
    network = {"allow_public_traffic": True, "mask_request_host": "localhost:${PORT}"}
    with Sandbox.create(network=network, **PATIENT) as box:
        serve(gateway, box)
        seen = gateway.request("GET", "/", headers={"Host": box.get_host(8000)})
        assert seen.json()["host"] == "localhost:8000"
