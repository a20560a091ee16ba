"""Threads, tasks, cancellation and Control-C."""

import asyncio
import inspect
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import commands, eventually, program

import coppice_vm
from coppice_vm import AsyncSandbox, Cancelled, Sandbox


@pytest.mark.parametrize("name", ["Monitor", "Process", "Sandbox", "Stream"])
def test_each_async_method_has_a_blocking_twin(name):
    def methods(kind):
        found = inspect.getmembers(kind, inspect.isfunction)
        return {n: list(inspect.signature(f).parameters) for n, f in found if n[0] != "_"}

    assert methods(getattr(coppice_vm, name)) == methods(getattr(coppice_vm, f"Async{name}"))


async def test_hundreds_of_calls_at_once_need_no_threads_and_leak_no_descriptors(probe):
    async with AsyncSandbox.create() as box:
        before = threading.active_count(), len(os.listdir("/proc/self/fd"))
        forks = await box.fork(300, suspended=True)
        results = await asyncio.gather(*(fork.run(f"echo {fork.id}") for fork in forks))
        assert [result.stdout for result in results] == [f"{fork.id}\n" for fork in forks]
        assert (threading.active_count(), len(os.listdir("/proc/self/fd"))) == before


def test_threads_share_a_sandbox_and_get_their_own_replies(probe):
    with Sandbox.create() as box, ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda n: box.run(f"echo {n}", atomic=True).stdout, range(200))
        assert list(replies) == [f"{n}\n" for n in range(200)]


async def test_blocking_calls_work_inside_an_event_loop_as_in_a_notebook(probe):
    with Sandbox.create() as box, box.transaction():
        assert box.run("echo a").stdout == (await box.aio.run("echo a")).stdout == "a\n"


async def test_what_opens_something_can_be_a_task(probe):
    box = await asyncio.create_task(AsyncSandbox.create())
    assert probe.ids() == {box.id}


def test_closing_a_stream_wakes_the_thread_that_reads_it(probe):
    with Sandbox.create() as box, ThreadPoolExecutor() as pool:
        stream = box.stream(f"sleep {1 << 50}")
        waiting = pool.submit(stream.wait)
        eventually(waiting.running)
        stream.close()
        with pytest.raises(Cancelled):
            waiting.result()
        assert box.run("echo free", atomic=True).stdout == "free\n"


async def test_cancelling_a_call_kills_it(box):
    call = asyncio.create_task(box.aio.run(["sleep", "9999"]))
    await asyncio.to_thread(eventually, lambda: commands(box) == ["sleep 9999"])
    call.cancel()
    eventually_gone = asyncio.to_thread(eventually, lambda: not commands(box))
    assert await eventually_gone and call.cancelled()


def test_control_c_kills_the_call_and_the_sandbox_goes_on(box):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        box = Sandbox.connect(sys.argv[1])
        try:
            box.run(["sleep", "9999"])
        except KeyboardInterrupt:
            print(box.run("echo on", atomic=True).stdout, end="")
            input()
    """
    with program(code, box.id) as user:
        eventually(lambda: commands(box) == ["sleep 9999"])
        user.send_signal(signal.SIGINT)
        assert user.stdout.readline() == "on\n"
        eventually(lambda: not commands(box))
