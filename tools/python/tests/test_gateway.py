"""The SDK through `coppice gateway`, plain and with TLS."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from gateways import Gateway, certificate
from support import PATIENCE, eventually, output, program

from coppice_vm import (
    AsyncSandbox,
    Cancelled,
    Monitor,
    MonitorUnavailable,
    NotFound,
    Sandbox,
    Unauthorized,
    Unavailable,
)

FOREVER = f"sleep {1 << 50}"


@pytest.fixture(params=["http", "https"])
def gateway(request, probe, tmp_path, monkeypatch):
    """Makes a gateway to the probe the only way to it, for this test and its programs."""
    flags = []
    if request.param == "https":
        public, private = certificate(tmp_path)
        flags = ["--tls-cert", public, "--tls-key", private]
        monkeypatch.setenv("SSL_CERT_FILE", str(public))
    short = tmp_path / "socket"
    short.symlink_to(probe.socket)
    gateway = Gateway(tmp_path / "home", short, flags)
    gateway.start()
    monkeypatch.delenv("COPPICE_SOCKET")
    monkeypatch.setenv("COPPICE_URL", gateway.url)
    monkeypatch.setenv("COPPICE_API_KEY", gateway.key)
    yield gateway
    gateway.kill()


def test_a_url_and_a_key_are_all_that_a_program_needs(gateway, monkeypatch):
    monkeypatch.setenv("PATH", "/absent")
    code = """
        with Sandbox.create() as box:
            box.run("dirty 1 1 7")
            with box.transaction() as transaction:
                box.run("dirty 1 1 8")
                transaction.fail(ValueError())
            print(box.fork()[0].run("state").stdout.split()[0], box.monitor.url, box.monitor.socket)
    """
    assert output(code) == f"7 {gateway.url} None\n"


def test_errors_keep_their_classes(gateway):
    with pytest.raises(NotFound, match="absent"):
        Sandbox.connect("absent")


def test_a_wrong_key_is_refused_and_not_repeated(gateway, probe):
    with pytest.raises(Unauthorized) as caught:
        Sandbox.create(api_key=gateway.key + "x")
    assert gateway.key not in repr(caught.value)
    assert not probe.ids()


@pytest.mark.parametrize("gateway", ["https"], indirect=True)
def test_a_certificate_must_be_trusted_and_name_the_host(gateway, monkeypatch):
    with pytest.raises(MonitorUnavailable, match="not valid for 'localhost'"):
        Monitor(url=f"https://localhost:{gateway.port}").sandboxes()
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(MonitorUnavailable, match="certificate verify failed"):
        Monitor().sandboxes()


def test_a_gateway_with_no_monitor_says_so(gateway, probe):
    probe.stop()
    with pytest.raises(Unavailable):
        Monitor().sandboxes()


def test_a_stream_brings_all_of_a_large_output(gateway):
    with Sandbox.create() as box, box.stream("print 3000000") as call:
        assert sum(len(piece.data) for piece in call) == 3_000_001
        assert call.wait().ok


def test_closing_a_stream_wakes_its_reader_and_kills_its_call(gateway):
    with Sandbox.create() as box, ThreadPoolExecutor() as pool:
        stream = box.stream(FOREVER)
        waiting = pool.submit(stream.wait)
        eventually(waiting.running)
        stream.close()
        with pytest.raises(Cancelled):
            waiting.result()
        assert box.run("echo free", atomic=True).stdout == "free\n"


async def test_tasks_get_their_own_replies_and_a_cancelled_call_is_undone(gateway):
    async with AsyncSandbox.create() as box:
        await box.run("dirty 1 1 7")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(box.run(f"dirty 1 1 8; {FOREVER}", atomic=True), 0.5)
        for _ in range(2):
            results = await asyncio.gather(*(box.run(f"echo {n}") for n in range(20)))
            assert [result.stdout for result in results] == [f"{n}\n" for n in range(20)]
        assert (await box.run("state")).stdout.startswith("7 ")


def test_a_pickled_sandbox_finds_its_gateway_with_no_environment(gateway, monkeypatch):
    with Sandbox.create() as box:
        monkeypatch.delenv("COPPICE_URL")
        monkeypatch.delenv("COPPICE_API_KEY")
        assert pickle.loads(pickle.dumps(box)).run("echo far").stdout == "far\n"


def test_a_forked_child_shares_no_connection_with_its_parent(gateway):
    code = """
        box = Sandbox.create()
        child = os.fork()
        for _ in range(20):
            assert box.run(f"echo {child}").stdout == f"{child}\\n"
        if child:
            print(os.wait()[1], box.info().leased)
    """
    assert output(code) == "0 True\n"


def test_a_lease_is_taken_up_again_after_the_gateway_is_killed(gateway, probe):
    code = """
        from coppice_vm._lease import Lease

        box = Sandbox.create()
        box.run("dirty 1 1 7")
        print(box.id)
        while input() == "held?":
            print(Lease.find(box.monitor.aio._address).is_held())
        print(box.run("state").stdout.split()[0], box.fork()[0].info().leased)
    """
    with program(code) as holder:

        def is_held():
            print("held?", file=holder.stdin, flush=True)
            return holder.stdout.readline() == "True\n"

        id = holder.stdout.readline().strip()
        gateway.kill()
        eventually(lambda: not is_held())
        gateway.start()
        # The program makes no call meanwhile.
        eventually(is_held)
        assert probe.ids() == {id}
        assert holder.communicate("\n")[0] == "7 True\n"
    eventually(lambda: not probe.ids())


def test_a_call_waits_for_a_gateway_that_is_being_restarted(gateway, monkeypatch):
    monkeypatch.setattr("coppice_vm._monitor._RESTART_LIMIT", PATIENCE)
    with Sandbox.create() as box, ThreadPoolExecutor() as pool:
        gateway.kill()
        call = pool.submit(box.run, "echo back")
        gateway.start()
        assert call.result().stdout == "back\n"


def test_labels_and_the_time_to_live_can_be_changed(gateway, probe):
    with Sandbox.create(labels={"a": "1", "b": "2"}, ttl=1000) as box:
        assert box.set_labels({"a": None, "c": "3"}).labels == {"b": "2", "c": "3"}
        assert box.set_ttl(5000).expires_in_ms > 1_000_000
        assert box.set_ttl(None).expires_in_ms is None
        box.set_ttl(0.01, on_expiry="suspend")
        eventually(lambda: box.info().state == "suspended")
        (fork,) = box.fork(ttl=0.01, on_expiry="suspend")
        eventually(lambda: fork.info().state == "suspended")
        box.set_ttl(0.01, on_expiry="delete")
        eventually(lambda: probe.ids() == {fork.id})
