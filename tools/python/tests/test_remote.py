"""Choosing a gateway, and what a network or a proxy can do to a request. It needs no monitor."""

import asyncio
import socket
import threading

import pytest
from gateways import reply, scripted

from coppice_vm import (
    AsyncMonitor,
    Forbidden,
    Monitor,
    MonitorUnavailable,
    OverBudget,
    Sandbox,
    Unauthorized,
    Unavailable,
)

KEY = "secret-key"
URL = "http://127.0.0.1:1"
EMPTY = reply(200, b'{"sandboxes": []}')
FOUND = reply(200, b'{"id": "sb-1"}')


def test_an_argument_beats_the_environment_which_must_name_one_monitor(monkeypatch, tmp_path):
    monkeypatch.setenv("COPPICE_URL", URL)
    monkeypatch.setenv("COPPICE_API_KEY", KEY)
    assert Monitor().url == URL
    monkeypatch.setenv("COPPICE_SOCKET", str(tmp_path / "other"))
    with pytest.raises(ValueError, match="COPPICE_URL and COPPICE_SOCKET are both set"):
        Monitor()
    assert Monitor(tmp_path / "mine").socket == str(tmp_path / "mine")
    assert Monitor(url="https://[::1]:443/a/").url == "https://[::1]/a"


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": URL},
        {"api_key": KEY},
        {"socket": "api.sock", "url": URL, "api_key": KEY},
        *({"url": URL, "api_key": key} for key in (" ", f"{KEY}\r\nA: b", f"{KEY}\0", f"{KEY}é")),
        *({"url": url, "api_key": KEY} for url in (KEY, f"{URL}?{KEY}", f"http://{KEY}@[::1]")),
        *({"url": url, "api_key": KEY} for url in ("http://", "ftp://[::1]", URL + KEY)),
    ],
)
def test_a_wrong_url_or_key_is_refused_and_not_repeated(arguments):
    with pytest.raises(ValueError) as caught:
        Monitor(**arguments)
    assert KEY not in repr(caught.value)


def test_a_request_has_the_prefix_and_the_bare_key():
    with scripted(EMPTY) as (url, heard):
        monitor = Monitor(url=f"{url}/a/b/", api_key=f" {KEY}\n")
        assert monitor.sandboxes() == []
    ((_, head),) = heard
    assert head[0] == "GET /a/b/v1/sandboxes HTTP/1.1"
    assert f"Authorization: Bearer {KEY}" in head
    assert KEY not in repr(monitor) + repr(vars(monitor.aio))


def test_a_connection_is_used_again_but_a_request_is_never_sent_again():
    chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunked += b'1;a=b\r\n{\r\nf\r\n"sandboxes":[]}\r\n0\r\nTrailer: c\r\n\r\n'
    closing = reply(200, b'{"sandboxes": []}', "Connection: close")
    with scripted(chunked, EMPTY, None, closing, EMPTY) as (url, heard):
        monitor = Monitor(url=url, api_key=KEY)
        assert monitor.sandboxes() == monitor.sandboxes() == []
        with pytest.raises(MonitorUnavailable, match="closed the connection"):
            monitor.sandboxes()
        assert len(heard) == 3
        assert monitor.sandboxes() == monitor.sandboxes() == []
    ports = [port for port, _ in heard]
    assert [ports.index(port) for port in ports] == [0, 0, 0, 3, 4]


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (301, MonitorUnavailable),
        (401, Unauthorized),
        (403, Forbidden),
        (404, MonitorUnavailable),
        (429, OverBudget),
        (502, MonitorUnavailable),
        (503, Unavailable),
    ],
)
def test_a_proxys_page_is_an_error_by_its_status(status, kind):
    with scripted(reply(status, f"<p>Bearer {KEY}</p>".encode())) as (url, _):
        with pytest.raises(kind, match=f"answered {status}") as caught:
            Monitor(url=url, api_key=KEY).sandboxes()
    assert KEY not in repr(caught.value)


def test_a_proxy_that_drops_the_upgrade_is_named():
    with scripted(FOUND, reply(200, b"{}")) as (url, _):
        with pytest.raises(MonitorUnavailable, match="must pass on `Upgrade`"):
            Sandbox.connect("box", url=url, api_key=KEY).stream("true")


def test_a_rate_limit_raises_but_does_not_stop_a_transactions_rollback():
    limited = reply(429, b'{"code": "over_budget", "fault_message": "slow"}', "Retry-After: 1")
    with scripted(FOUND, FOUND, limited, limited, reply(200, b"{}"), reply(204)) as (url, _):
        box = Sandbox.connect("box", url=url, api_key=KEY)
        with pytest.raises(OverBudget) as caught, box.transaction() as transaction:
            box.run("true")
    assert caught.value.retry_after == 1
    assert transaction.rolled_back


async def test_a_server_that_never_shakes_hands_is_given_up(monkeypatch):
    monkeypatch.setattr("coppice_vm._dial._CONNECT_LIMIT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monitor = Monitor(url=f"https://127.0.0.1:{silent.getsockname()[1]}", api_key=KEY)
        with pytest.raises(MonitorUnavailable, match="timed out"):
            monitor.sandboxes()
        with pytest.raises(MonitorUnavailable, match="timed out"):
            await monitor.aio.sandboxes()


async def test_a_slow_lookup_leaves_the_loop_running_and_each_address_is_tried(monkeypatch):
    loop = asyncio.get_running_loop()
    real = socket.getaddrinfo

    def look_up(host, port, *, type, flags=0):
        if flags & socket.AI_NUMERICHOST:
            return real(host, port, type=type, flags=flags)
        alive = threading.Event()
        loop.call_soon_threadsafe(alive.set)
        assert alive.wait(10)
        return real("127.0.0.2", port, type=type) + real("127.0.0.1", port, type=type)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with scripted(EMPTY) as (url, _):
        monitor = AsyncMonitor(url=url.replace("127.0.0.1", "localhost"), api_key=KEY)
        assert await monitor.sandboxes() == []
