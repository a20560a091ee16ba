"""A guest's ports, on this host."""

import asyncio
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, serve

from coppice_vm import _peer

ECHO = "peer => peer.on('error', () => {}).pipe(peer)"


def dial(forward):
    return socket.create_connection((forward.host, forward.port), PATIENCE)


def exchange(forward, data):
    with dial(forward) as peer, ThreadPoolExecutor() as pool:
        reply = pool.submit(peer.makefile("rb").read)
        peer.sendall(data)
        peer.shutdown(socket.SHUT_WR)
        return reply.result()


def test_connections_carry_their_own_bytes_both_ways_and_half_close(box):
    serve(box, ECHO)
    sent = [random.Random(size).randbytes(size) for size in (0, 1, 1000, 1 << 20)]
    with box.forward(8000) as forward, ThreadPoolExecutor(4) as pool:
        assert forward.host == "127.0.0.1"
        assert list(pool.map(lambda data: exchange(forward, data), sent)) == sent


def test_a_connection_wakes_its_sandbox_and_each_fork_has_its_own_port(box):
    serve(box, "peer => peer.end(require('os').hostname())")
    with box.fork(suspended=True)[0] as fork:
        box.suspend()
        for sandbox in (box, fork):
            name = exchange(sandbox.forward(8000), b"").decode()
            assert name == sandbox.run("uname -n").stdout.strip()


def test_a_rollback_or_a_closed_port_resets_the_connection(box):
    serve(box, ECHO)
    box.checkpoint()
    with box.forward(8000) as forward, dial(forward) as peer:
        peer.sendall(b"x")
        assert peer.recv(1) == b"x"
        box.rollback()
        with pytest.raises(ConnectionResetError):
            peer.recv(1)
        assert exchange(forward, b"again") == b"again"
    with box.forward(8001) as forward, pytest.raises(ConnectionResetError), dial(forward) as peer:
        peer.recv(1)


async def test_deleting_a_sandbox_closes_its_forwards(box):
    serve(box, ECHO)
    forward = box.aio.forward(8000)
    reader, writer = await asyncio.open_connection(forward.host, forward.port)
    writer.write(b"x")
    assert await reader.read(1) == b"x"
    await box.aio.delete()
    with pytest.raises(ConnectionResetError):
        await reader.read(1)
    # Its port is free again.
    socket.create_server((forward.host, forward.port)).close()


def test_a_server_that_resets_is_not_taken_for_one_that_closed(box):
    serve(box, "peer => peer.once('data', () => peer.resetAndDestroy())")
    with box.forward(8000) as forward, dial(forward) as peer:
        peer.sendall(b"x")
        with pytest.raises(ConnectionResetError):
            peer.recv(1)


def test_only_the_owner_can_connect_unless_it_is_public(box, monkeypatch):
    serve(box, ECHO)
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()), server.accept()[0] as accepted:
            assert _peer.user(accepted) == os.geteuid()
    monkeypatch.setattr(_peer, "user", lambda connection: os.geteuid() + 1)
    with box.forward(8000) as forward, pytest.raises(ConnectionResetError), dial(forward) as peer:
        peer.recv(1)
    with box.forward(8000, public=True) as forward:
        assert exchange(forward, b"anyone") == b"anyone"
