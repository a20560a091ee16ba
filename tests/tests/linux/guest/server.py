"""A background process for tests: it evaluates one expression a line, from TCP or vsock."""

import contextlib
import fcntl
import glob
import mmap
import os
import random
import socket
import struct
import threading
import time
from collections.abc import Callable

PORT = 7000
SECTOR = 512
MIB = 1 << 20

memory: dict[int, bytes] = {}
laps: dict[str, int] = {}
failures: list[str] = []
kmsg = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)


def change(slot: int, word: int, count: int, on_disk: bool) -> None:
    """Fills a file, or a piece of memory, with a repeated word. A count of 0 deletes it."""
    contents = word.to_bytes(8, "little") * count
    if not on_disk:
        memory[slot] = contents
    elif contents:
        with open(f"/root/slot{slot}", "wb") as file:
            file.write(contents)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"/root/slot{slot}")


def describe(contents: bytes) -> str:
    word, count = contents[:8], len(contents) // 8
    if contents != word * count:
        return "corrupt"
    return f"{int.from_bytes(word, 'little')}x{count}"


def state(slots: int) -> str:
    """What `change` has left in each piece of memory, then in each file."""
    found = [memory.get(slot, b"") for slot in range(slots)]
    for slot in range(slots):
        try:
            with open(f"/root/slot{slot}", "rb") as file:
                found.append(file.read())
        except FileNotFoundError:
            found.append(b"")
    return " ".join(map(describe, found))


def drop_caches() -> None:
    os.sync()
    with open("/proc/sys/vm/drop_caches", "w") as control:
        control.write("3")


def kernel_log() -> str:
    """What the kernel has logged since the last time."""
    records = []
    with contextlib.suppress(BlockingIOError):
        while True:
            records.append(os.read(kmsg, 8192).decode().replace("\n", "\t"))
    return "".join(records)


def await_file(path: str) -> None:
    while not os.path.exists(path):
        time.sleep(0.01)


def remove_all(pattern: str) -> None:
    for path in glob.glob(pattern):
        os.unlink(path)


def repeat(name: str, lap: Callable[[], None]) -> None:
    """Runs `lap` for ever in the background, or until it fails."""

    def run() -> None:
        try:
            while True:
                lap()
                laps[name] += 1
        except (AssertionError, OSError) as error:
            failures.append(f"{name}: {error!r}")

    laps[name] = 0
    threading.Thread(target=run).start()


def progress() -> list[str]:
    """Waits until everything that repeats has done a whole new lap, and returns the failures."""
    goals = {name: count + 2 for name, count in laps.items()}
    while not failures and any(laps[name] < goal for name, goal in goals.items()):
        time.sleep(0.01)
    return failures


def start_disk_traffic() -> None:
    """Writes and reads random runs of sectors past the cache, and compares them with memory."""
    fd = os.open("/root/traffic", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    expected, actual = memoryview(mmap.mmap(-1, MIB)), memoryview(mmap.mmap(-1, MIB))
    os.pwrite(fd, expected, 0)
    dice = random.Random(1)

    def sectors() -> slice:
        first = dice.randrange(MIB // SECTOR - 64)
        return slice(first * SECTOR, (first + dice.randint(1, 64)) * SECTOR)

    def lap() -> None:
        run = sectors()
        expected[run] = os.urandom(SECTOR) * ((run.stop - run.start) // SECTOR)
        os.pwrite(fd, expected[run], run.start)
        run = sectors()
        os.preadv(fd, [actual[run]], run.start)
        assert bytes(actual[run]) == bytes(expected[run]), (
            f"disk and memory differ in {run}"
        )

    repeat("disk", lap)


def start_clock_watch() -> None:
    """Sleeps on each CPU in turn, and checks that time never runs backwards between them."""
    cpus = sorted(os.sched_getaffinity(0))
    last = time.monotonic_ns()

    def lap() -> None:
        nonlocal last
        for cpu in cpus:
            time.sleep(0.002)
            for place in (cpu, cpus[0], cpu):
                os.sched_setaffinity(0, [place])
                before, last = last, time.monotonic_ns()
                assert last >= before, f"CPU {place} is {before - last} ns behind"

    repeat("clock", lap)


def read_direct(path: str, buffer: mmap.mmap) -> int:
    """Has the device, and not the CPU, write to `buffer`."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        return os.preadv(fd, [buffer], 0)
    finally:
        os.close(fd)


def disk_offset(path: str) -> int:
    """Where on the disk a file begins."""
    fibmap = 1
    with open(path, "rb") as file:
        block: int = struct.unpack("i", fcntl.ioctl(file, fibmap, bytes(4)))[0]
        return block * os.fstatvfs(file.fileno()).f_bsize


def answer(connection: socket.socket) -> None:
    with connection, contextlib.suppress(OSError):
        for line in connection.makefile():
            try:
                reply = f"= {eval(line, globals())}\n"
            except Exception as error:  # noqa: BLE001 (the test reports it)
                reply = f"! {error!r}\n"
            connection.sendall(reply.encode())


def serve(listener: socket.socket) -> None:
    while True:
        # A restore can reset a connection that is still waiting to be accepted.
        with contextlib.suppress(ConnectionError):
            threading.Thread(target=answer, args=[listener.accept()[0]]).start()


def main() -> None:
    tcp = socket.create_server(("127.0.0.1", PORT))
    vsock = socket.socket(socket.AF_VSOCK)
    vsock.bind((socket.VMADDR_CID_ANY, PORT))
    vsock.listen()
    # The call that starts this returns only now, when both sockets listen.
    if os.fork() == 0:
        threading.Thread(target=serve, args=[vsock]).start()
        serve(tcp)


main()
