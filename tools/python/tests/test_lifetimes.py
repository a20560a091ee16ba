"""Who ends a sandbox, and when."""

import asyncio
import multiprocessing
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from support import BUILT, PACKAGE, PATIENCE, eventually, output, program

from coppice_vm import AsyncSandbox, Monitor, MonitorUnavailable, NotFound, Sandbox, StateLost


def test_leaving_the_block_deletes_a_sandbox_but_not_its_forks(probe):
    with pytest.raises(ZeroDivisionError), Sandbox.create() as box:
        (fork,) = box.fork()
        raise ZeroDivisionError
    assert probe.ids() == {fork.id}
    with pytest.raises(NotFound):
        box.run("state")
    box.delete()


def test_a_killed_program_takes_all_but_its_detached_sandboxes_with_it(probe):
    code = """
        box = Sandbox.create()
        box.run("dirty 1 1 7")
        forks = box.fork(2)
        forks[0].detach()
        kept = [forks[0], *box.fork(detached=True), Sandbox.create(name="kept", detached=True)]
        print(*(sandbox.id for sandbox in kept))
        input()
    """
    with program(code) as first:
        kept = first.stdout.readline().split()
        assert len(probe.ids()) == 5
        first.send_signal(signal.SIGKILL)
        eventually(lambda: probe.ids() == set(kept))
    with Sandbox.connect(kept[0]) as box:
        assert box.run("state").stdout.startswith("7 ")
    assert Sandbox.connect("kept").id == kept[2]
    assert probe.ids() == set(kept)


def test_a_detached_sandbox_outlives_its_block(probe):
    with Sandbox.create(detached=True) as born, Sandbox.create() as made:
        assert made.info().leased
        made.detach()
    assert probe.ids() == {born.id, made.id}


def test_a_forked_child_neither_ends_nor_prolongs_its_parents_sandboxes(probe):
    code = """
        with Sandbox.create() as box, box.transaction():
            box.run("dirty 1 1 7")
            if os.fork() == 0:
                sys.exit(3)
            os.wait()
            print(box.run("state").stdout.split()[0])
            if os.fork() == 0:
                print(box.fork()[0].id)
            input()
    """
    with program(code) as parent:
        assert parent.stdout.readline() == "7\n"
        childs = parent.stdout.readline().strip()
        parent.kill()
        eventually(lambda: probe.ids() == {childs})
    eventually(lambda: not probe.ids())


def state(box):
    with box:
        return box.run("state").stdout


def test_a_handle_can_be_sent_to_another_process(probe):
    spawn = multiprocessing.get_context("spawn")
    with Sandbox.create() as box, ProcessPoolExecutor(1, spawn) as pool:
        box.run("dirty 1 1 7")
        assert pool.submit(state, box).result() == box.run("state").stdout


def metrics(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        connection.sendall(b"GET /v1/metrics HTTP/1.1\r\nConnection: close\r\n\r\n")
        return connection.makefile("rb").read()


async def test_a_cancelled_fork_leaves_no_sandboxes(probe, tmp_path):
    short = tmp_path / "socket"
    short.symlink_to(probe.socket)
    async with AsyncSandbox.create() as box:
        async with box.stream(f"print 999; sleep {1 << 50}", atomic=True) as busy:
            await anext(busy)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(box.fork(3), 0.5)
        # The fork goes ahead all the same.
        eventually(lambda: b'_count{operation="fork"} 1' in metrics(short))
        eventually(lambda: probe.ids() == {box.id})


def test_a_silent_program_keeps_its_sandbox_and_checkpoint_through_a_restart(probe):
    code = """
        box = Sandbox.create()
        box.run("dirty 1 1 7")
        saved = box.checkpoint()
        box.run("dirty 1 1 8")
        print(box.id)
        input()
        print(box.run("state").stdout.split()[0])
        box.rollback(saved)
        print(box.run("state").stdout.split()[0])
    """
    with program(code) as holder:
        id = holder.stdout.readline().strip()
        probe.stop()
        probe.start("--lease-grace-ms", "4000")
        time.sleep(4.5)
        assert probe.ids() == {id}
        assert holder.communicate("\n")[0] == "8\n7\n"
    eventually(lambda: not probe.ids())


def test_a_call_waits_for_a_monitor_that_is_being_restarted_but_not_for_ever(probe, monkeypatch):
    with Sandbox.create() as box, ThreadPoolExecutor() as pool:
        box.run("dirty 1 1 7")
        probe.stop()
        monkeypatch.setattr("coppice_vm._monitor._RESTART_LIMIT", 0.2)
        with pytest.raises(MonitorUnavailable, match="cannot be reached"):
            box.run("state")
        monkeypatch.setattr("coppice_vm._monitor._RESTART_LIMIT", PATIENCE)
        call = pool.submit(box.run, "state")
        probe.start()
        assert call.result().stdout.startswith("7 ")


def test_a_program_hears_once_what_a_crash_has_cost_it(probe):
    with Sandbox.create() as box:
        box.run("dirty 1 1 7")
        box.suspend()
        box.run("dirty 1 1 8")
        probe.stop(signal.SIGKILL)
        probe.start()
        with pytest.raises(StateLost, match="is as it was at"):
            box.run("state")
        assert box.run("state").stdout.startswith("7 ")


def test_no_monitor_is_started_for_a_socket_that_was_named(tmp_path, monkeypatch):
    monkeypatch.setenv("COPPICE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("COPPICE_SOCKET", str(tmp_path / "absent.sock"))
    with pytest.raises(MonitorUnavailable, match=r"absent\.sock cannot be reached"):
        Sandbox.create()
    assert not list(tmp_path.iterdir())


def test_a_monitor_that_cannot_start_says_why(tmp_path, monkeypatch):
    tmp_path.joinpath("home").write_text("a file, where a folder should be")
    monkeypatch.setenv("COPPICE_HOME", str(tmp_path / "home"))
    with pytest.raises(MonitorUnavailable, match=f"started no monitor: .*{tmp_path}/home"):
        Monitor().sandboxes()


def test_a_monitor_is_started_when_none_runs_and_a_program_goes_on_with_its_variables():
    with Sandbox.create() as box:
        box.run_code("x = 42")
        saved = box.persist()
        assert saved.durable
        box.run_code("y = [x, 'not persisted']")
        subprocess.run([BUILT / "coppice", "down"], check=True)
        assert box.run_code("y").value == "[42, 'not persisted']"
    # From the checkout, the package finds that checkout's programs.
    env = os.environ | {"PYTHONPATH": str(PACKAGE), "PATH": os.defpath}
    code = "print(Sandbox.create(snapshot=sys.argv[1]).run_code('x').value)"
    assert output(code, saved.id, env=env) == "42\n"
    Monitor().delete_snapshot(saved)
