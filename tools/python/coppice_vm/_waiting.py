"""The few ways in which this package waits, each with and without an event loop.

Everything else is written once, as coroutines over these. Under asyncio they suspend. Under
`block` they wait on the spot, so the coroutine runs to its end in one step, on the caller's thread:
there is no hidden loop for a fork to lose, and Control-C is raised where the wait is.
"""

import asyncio
import functools
import select
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager, ExitStack
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
C = TypeVar("C", bound=AbstractAsyncContextManager[Any, None])
Work = Coroutine[Any, Any, T]

_PATIENCE_S = 30


class _Thread(threading.local):
    blocking = False


_thread = _Thread()


def block(work: Work[T]) -> T:
    """Runs one of this package's coroutines with no event loop."""
    before = _thread.blocking
    try:
        _thread.blocking = True
        work.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        _thread.blocking = before
    raise AssertionError(f"{work} waited for an event loop")


def poll(sock: socket.socket, *, read: bool, write: bool, timeout: float | None) -> bool:
    """Whether a socket is ready. `select` would fail on descriptors from 1,024 up."""
    poller = select.poll()
    poller.register(sock, select.POLLIN * read | select.POLLOUT * write)
    return bool(poller.poll(None if timeout is None else timeout * 1000))


async def ready(
    sock: socket.socket, *, read: bool = False, write: bool = False, deadline: float | None = None
) -> None:
    """Waits until a socket can be read or written, or has ended. `deadline` is a monotonic time."""
    timeout = None if deadline is None else max(0, deadline - time.monotonic())
    if not _thread.blocking:
        await _watch(sock, read=read, write=write, timeout=timeout)
        if timeout is None:
            return
        timeout = 0
    if not poll(sock, read=read, write=write, timeout=timeout):
        raise TimeoutError("timed out")


async def _watch(sock: socket.socket, *, read: bool, write: bool, timeout: float | None) -> None:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    with ExitStack() as watches:
        if read:
            loop.add_reader(sock.fileno(), event.set)
            watches.callback(loop.remove_reader, sock.fileno())
        if write:
            # A loop keeps one callback for each descriptor, and two tasks may have data to send.
            twin = watches.enter_context(sock.dup()).fileno()
            loop.add_writer(twin, event.set)
            watches.callback(loop.remove_writer, twin)
        if timeout is not None:
            watches.callback(loop.call_later(timeout, event.set).cancel)
        await event.wait()


async def sleep(seconds: float) -> None:
    if _thread.blocking:
        time.sleep(seconds)
    else:
        await asyncio.sleep(seconds)


async def offload(slow: Callable[[], T]) -> T:
    """Calls what blocks, without holding up an event loop."""
    return slow() if _thread.blocking else await asyncio.to_thread(slow)


async def insist(work: Work[None]) -> None:
    """Cleans up. A cancellation waits for that, unless the monitor has stopped answering."""
    if _thread.blocking:
        return await work
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        deadline = time.monotonic() + _PATIENCE_S
        while not task.done() and (left := deadline - time.monotonic()) > 0:
            try:
                await asyncio.wait([task], timeout=left)
            except asyncio.CancelledError:
                pass  # AnyIO cancels again at every wait.
        task.cancel()
        raise


def caller() -> object:
    """The task, or else the thread, that is running."""
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:
        return threading.current_thread()


class Opening(Coroutine[Any, Any, C]):
    """A coroutine whose result is a context manager: use it with `await` or with `async with`."""

    def __init__(self, work: Work[C]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, None, C]:
        return self._work.__await__()

    def send(self, value: Any) -> Any:
        return self._work.send(value)

    def throw(self, *error: Any) -> Any:
        return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()

    async def __aenter__(self) -> C:
        self._opened = await self._work
        await self._opened.__aenter__()
        return self._opened

    async def __aexit__(self, *error: Any) -> None:
        await self._opened.__aexit__(*error)


def opening(function: Callable[P, Work[C]]) -> Callable[P, Opening[C]]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Opening[C]:
        return Opening(function(*args, **kwargs))

    return wrapper
