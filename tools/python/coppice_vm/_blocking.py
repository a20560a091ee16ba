"""The same classes for code with no event loop. Each method is its async twin, run by `block`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from ._encoding import AnyPath
from ._errors import CoppiceError
from ._monitor import AsyncMonitor
from ._sandbox import AsyncSandbox
from ._search import Best, Outcome, Score, best_of
from ._streams import AsyncProcess, AsyncStream
from ._values import Output
from ._waiting import Work, block

A = TypeVar("A", covariant=True)
C = TypeVar("C")
P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


class _Twin(Generic[A]):
    def __init__(self, aio: A) -> None:
        self.aio = aio
        """The same thing, for asyncio."""

    def __repr__(self) -> str:
        return repr(self.aio)


def _function(twin: Callable[P, Work[T]], wrap: Callable[[T], U]) -> Callable[P, U]:
    @functools.wraps(twin)
    def function(*args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(block(twin(*args, **kwargs)))

    return function


def _plain(twin: Callable[Concatenate[A, P], T]) -> Callable[Concatenate[_Twin[A], P], T]:
    @functools.wraps(twin)
    def method(self: _Twin[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return twin(self.aio, *args, **kwargs)

    return method


def _wrapping(
    twin: Callable[Concatenate[A, P], Work[T]], wrap: Callable[[T], U]
) -> Callable[Concatenate[_Twin[A], P], U]:
    return _plain(_function(twin, wrap))


def _method(twin: Callable[Concatenate[A, P], Work[T]]) -> Callable[Concatenate[_Twin[A], P], T]:
    return _wrapping(twin, lambda value: value)


class Monitor(_Twin[AsyncMonitor]):
    """A monitor, as a whole.

    It is the one at `socket`, or behind the gateway at `url`, or else the one that `COPPICE_SOCKET`
    or `COPPICE_URL` names. With none it is this user's own, which is started when it is needed.
    """

    def __init__(
        self, socket: AnyPath | None = None, *, url: str | None = None, api_key: str | None = None
    ) -> None:
        super().__init__(AsyncMonitor(socket, url=url, api_key=api_key))

    @property
    def socket(self) -> str | None:
        """The path of its socket, unless it is behind a gateway."""
        return self.aio.socket

    @property
    def url(self) -> str | None:
        """The URL of its gateway, if it is behind one."""
        return self.aio.url

    images = _method(AsyncMonitor.images)
    sandboxes = _method(AsyncMonitor.sandboxes)
    snapshots = _method(AsyncMonitor.snapshots)
    tree = _method(AsyncMonitor.tree)
    persist = _method(AsyncMonitor.persist)
    delete_snapshot = _method(AsyncMonitor.delete_snapshot)
    audit = _method(AsyncMonitor.audit)
    volumes = _method(AsyncMonitor.volumes)
    create_volume = _method(AsyncMonitor.create_volume)
    delete_volume = _method(AsyncMonitor.delete_volume)
    secrets = _method(AsyncMonitor.secrets)
    set_secret = _method(AsyncMonitor.set_secret)
    delete_secret = _method(AsyncMonitor.delete_secret)


class Stream(_Twin[AsyncStream]):
    """A call under way. Iterate over it for its output. Closing it early kills the call.

    One thread may read while others write.
    """

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Output:
        try:
            return block(self.aio.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    wait = _method(AsyncStream.wait)
    write = _method(AsyncStream.write)
    close_stdin = _method(AsyncStream.close_stdin)
    signal = _method(AsyncStream.signal)
    resize = _method(AsyncStream.resize)
    close = _plain(AsyncStream.close)


class Process(_Twin[AsyncProcess]):
    """A call in the background. It has the same `id` after a rollback, and in every fork."""

    @property
    def id(self) -> int | str:
        return self.aio.id

    attach = _wrapping(AsyncProcess.attach, Stream)
    wait = _method(AsyncProcess.wait)
    logs = _method(AsyncProcess.logs)
    wait_for_port = _method(AsyncProcess.wait_for_port)
    signal = _method(AsyncProcess.signal)
    kill = _method(AsyncProcess.kill)


def _sandbox(aio: AsyncSandbox) -> Sandbox:
    return Sandbox(aio)


def _sandboxes(twins: list[AsyncSandbox]) -> list[Sandbox]:
    return [Sandbox(aio) for aio in twins]


class Sandbox(_Twin[AsyncSandbox]):
    """A Linux microVM. Get one from `create`, `connect` or `fork`.

    Times are in seconds. Sizes are in MiB, or written like "2G". Control-C kills a call.
    """

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *error: Any) -> None:
        block(self.aio.__aexit__(*error))

    @property
    def id(self) -> str:
        return self.aio.id

    @property
    def monitor(self) -> Monitor:
        # Not `Monitor()`, which would choose one from the environment.
        monitor = Monitor.__new__(Monitor)
        monitor.aio = self.aio.monitor
        return monitor

    def process(self, id: int | str) -> Process:
        """The process with this id or name. It may have been started before a fork, or by another."""
        return Process(self.aio.process(id))

    def best_of(self, candidates: Iterable[C], attempt: Callable[[Sandbox, C], Score]) -> Best[C]:
        """Tries each candidate in a fork and a thread of its own, all at once, and adopts the best.

        `attempt(fork, candidate)` returns a `Result`, a bool or a number. The highest wins, and of
        equals the first. If none can, this raises `NoWinner`. No fork is left, whatever fails.
        """
        all = list(candidates)

        def outcome(fork: AsyncSandbox, candidate: C) -> Outcome:
            try:
                return attempt(Sandbox(fork), candidate)
            except CoppiceError as error:
                return error

        async def attempt_all(forks: list[AsyncSandbox]) -> list[Outcome]:
            futures = [threads.submit(outcome, *pair) for pair in zip(forks, all, strict=True)]
            for future in as_completed(futures):
                future.result()
            return [future.result() for future in futures]

        # The forks go first, which ends the calls that any thread is still waiting for.
        with ThreadPoolExecutor(max(len(all), 1)) as threads:
            return block(best_of(self.aio, all, attempt_all))

    create = staticmethod(_function(AsyncSandbox.create, _sandbox))
    connect = staticmethod(_function(AsyncSandbox.connect, _sandbox))
    info = _method(AsyncSandbox.info)
    set_ttl = _method(AsyncSandbox.set_ttl)
    set_labels = _method(AsyncSandbox.set_labels)
    detach = _method(AsyncSandbox.detach)
    delete = _method(AsyncSandbox.delete)

    run = _method(AsyncSandbox.run)
    run_code = _method(AsyncSandbox.run_code)
    tool = _method(AsyncSandbox.tool)
    stream = _wrapping(AsyncSandbox.stream, Stream)
    spawn = _wrapping(AsyncSandbox.spawn, Process)
    processes = _method(AsyncSandbox.processes)
    wait_for_port = _method(AsyncSandbox.wait_for_port)

    read_file = _method(AsyncSandbox.read_file)
    read_text = _method(AsyncSandbox.read_text)
    write_file = _method(AsyncSandbox.write_file)
    list_files = _method(AsyncSandbox.list_files)
    stat = _method(AsyncSandbox.stat)
    remove = _method(AsyncSandbox.remove)
    upload = _method(AsyncSandbox.upload)
    download = _method(AsyncSandbox.download)

    forward = _plain(AsyncSandbox.forward)
    set_network = _method(AsyncSandbox.set_network)
    audit = _method(AsyncSandbox.audit)

    checkpoint = _method(AsyncSandbox.checkpoint)
    rollback = _method(AsyncSandbox.rollback)
    fork = _wrapping(AsyncSandbox.fork, _sandboxes)
    adopt = _method(AsyncSandbox.adopt)
    diff = _method(AsyncSandbox.diff)
    patch = _method(AsyncSandbox.patch)
    transaction = _plain(AsyncSandbox.transaction)
    suspend = _method(AsyncSandbox.suspend)
    persist = _method(AsyncSandbox.persist)
    tree = _method(AsyncSandbox.tree)
