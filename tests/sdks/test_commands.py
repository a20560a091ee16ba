"""Commands, terminals and files, through E2B's Python package."""

import hashlib
import io

import httpx
import pytest
from conftest import PATIENCE
from e2b import (
    CommandExitException,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    PtySize,
    TimeoutException,
)


def test_a_command_runs_as_the_user_with_its_variables_and_can_use_sudo(box):
    ran = box.commands.run(
        "echo $GREETING $OWN $PWD; sudo id -u >&2", envs={"OWN": "a b"}
    )
    assert (ran.stdout, ran.stderr) == ("hello a b /home/user\n", "0\n")
    with pytest.raises(CommandExitException) as caught:
        box.commands.run("echo >/dev/stdout; exit 3", user="root", cwd="/tmp")
    assert caught.value.exit_code == 3
    with pytest.raises(InvalidArgumentException, match="/absent"):
        box.commands.run("true", cwd="/absent")


LATE_BODY = """
import http.client, socket
server = http.client.HTTPConnection("guest")
server.sock = socket.socket(socket.AF_UNIX)
server.sock.connect("/run/coppice-ports/49983")
server.putrequest("POST", "/process.Process/List")
server.putheader("Content-Length", 2)
server.endheaders()
server.getresponse().read()
server.send(b"{}")
server.request("GET", "/health")
print(server.getresponse().status)
"""


def test_a_body_that_ends_after_its_reply_does_not_cost_the_next_request(box):
    ran = box.commands.run('python3 -c "$CODE"', envs={"CODE": LATE_BODY}, user="root")
    assert ran.stdout == "204\n"


def test_a_process_outlives_its_stream_and_is_found_by_its_pid(box):
    started = box.commands.run("cat", background=True, stdin=True, timeout=0)
    started.disconnect()
    assert [process.pid for process in box.commands.list()] == [started.pid]
    box.commands.run(f"kill -0 {started.pid}")
    again = box.commands.connect(started.pid)
    box.commands.send_stdin(started.pid, "é" * 100_000)
    box.commands.close_stdin(started.pid)
    assert again.wait().stdout == "é" * 100_000
    assert not box.commands.kill(started.pid)


def test_a_timeout_or_a_kill_ends_all_that_a_command_started(box):
    with pytest.raises(TimeoutException):
        box.commands.run("sleep 1001 & sleep 1002", timeout=3)
    assert box.commands.run("sleep 1003 | cat", background=True).kill()
    box.commands.run("while pgrep -x sleep; do :; done")
    assert box.commands.run("sleep 1004 & echo left").stdout == "left\n"


def test_a_command_whose_sandbox_is_killed_says_so(box):
    waiting = box.commands.run("cat", background=True, stdin=True)
    box.kill()
    with pytest.raises(TimeoutException, match="sandbox was killed"):
        waiting.wait()


def test_a_command_that_takes_all_memory_kills_only_itself(box):
    bystander = box.commands.run("cat", background=True, stdin=True, timeout=0)
    # Most of the memory is taken away first, since an emulated guest fills it slowly.
    box.commands.run(
        "echo 48M >/sys/fs/cgroup$(cut -c4- /proc/self/cgroup)/memory.max", user="root"
    )
    with pytest.raises(CommandExitException):
        box.commands.run(
            "dd if=/dev/zero of=/dev/null bs=200M count=1", timeout=PATIENCE
        )
    assert [process.pid for process in box.commands.list()] == [bystander.pid]


def test_the_server_in_the_guest_comes_back_if_it_is_killed(box, gateway):
    kill = {
        "argv": [
            "bash",
            "-c",
            "pkill -9 coppice-envd; while pgrep coppice-envd; do :; done",
        ]
    }
    gateway.request(
        "POST", f"/v1/sandboxes/{box.sandbox_id}/exec", json=kill
    ).raise_for_status()
    assert box.commands.run("echo $GREETING").stdout == "hello\n"


def test_a_terminal_takes_input_and_a_new_size(box):
    terminal = box.pty.create(PtySize(rows=24, cols=80))
    box.pty.resize(terminal.pid, PtySize(rows=31, cols=117))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    shown = []
    assert terminal.wait(on_pty=shown.append).exit_code == 0
    assert b"31 117" in b"".join(shown)


def test_files_are_written_described_moved_and_removed(box):
    name = "a 'b' $(c)/é.txt"
    assert (
        box.files.write(name, "one", metadata={"by": "test"}).path
        == f"/home/user/{name}"
    )
    box.files.write_files(
        [{"path": "/srv/x", "data": b"\0"}, {"path": "~/y", "data": "two"}]
    )
    box.files.write("z", io.BytesIO(b"z" * 300_000), gzip=True)
    info = box.files.rename(name, "new/place")
    assert (info.owner, info.size, info.permissions) == ("user", 3, "-rw-r--r--")
    assert info.metadata == {"by": "test"}
    assert box.files.read("z") == "z" * 300_000
    assert box.files.read("/srv/x", format="bytes") == b"\0"
    assert box.files.read("/proc/sys/kernel/ostype") == "Linux\n"
    assert not box.files.make_dir("new")
    assert [(entry.name, entry.type) for entry in box.files.list("new")] == [
        ("place", FileType.FILE)
    ]
    box.files.remove("new")
    assert not box.files.exists("new/place")
    with pytest.raises(FileNotFoundException):
        box.files.read("new/place")
    with pytest.raises(InvalidArgumentException):
        box.files.read("/dev/zero")


def test_an_upload_that_is_cut_short_leaves_the_old_file(box):
    def pieces():
        yield b"new" * 100_000
        raise OSError("the source has failed")

    box.files.write("notes", "old")
    with pytest.raises(Exception, match="source has failed"):
        box.files.write("notes", pieces())
    assert box.files.read("notes") == "old"


def test_a_watcher_sees_files_in_folders_that_are_new(box):
    box.files.make_dir("watched")
    watcher = box.files.watch_dir("watched", recursive=True)
    box.commands.run(
        "mkdir -p watched/a/b && echo >watched/a/b/c && sleep 1 && rm watched/a/b/c"
    )
    seen = {(event.type, event.name) for event in watcher.get_new_events()}
    assert {
        (FilesystemEventType.CREATE, "a/b/c"),
        (FilesystemEventType.REMOVE, "a/b/c"),
    } <= seen
    watcher.stop()


def test_a_signed_url_opens_one_file_in_one_way_for_a_time(box):
    def status(method, url):
        return httpx.request(method, url, timeout=PATIENCE).status_code

    upload = httpx.post(
        box.upload_url("a b"), files={"file": b"signed"}, timeout=PATIENCE
    )
    assert upload.status_code == 200
    url = box.download_url("a b", use_signature_expiration=PATIENCE)
    assert httpx.get(url, timeout=PATIENCE).text == "signed"
    assert status("POST", url) == 401
    assert status("GET", url.replace("a%20b", ".bashrc")) == 401
    assert status("GET", url + "&username=root") == 401
    assert status("GET", box.download_url("a b", use_signature_expiration=-1)) == 401


@pytest.mark.parametrize("api", ["e2b", "v1"])
def test_a_large_file_passes_in_constant_memory(box, gateway, request, api):
    piece = hashlib.shake_128().digest(1 << 20)
    count = 1024 if request.config.getoption("long") else 8
    pieces = (piece for _ in range(count))
    before = gateway.peak_mib()
    headers = {"X-API-KEY": gateway.key}
    if api == "e2b":
        method, path = "POST", "/files?path=large"
        headers["E2b-Sandbox-Id"] = box.sandbox_id
    else:
        method, path = "PUT", f"/v1/sandboxes/{box.sandbox_id}/files?path=large"
    gateway.request(method, path, content=pieces, headers=headers).raise_for_status()
    with httpx.stream(
        "GET", gateway.url + path, headers=headers, timeout=PATIENCE
    ) as reply:
        assert [read == piece for read in reply.iter_bytes(len(piece))] == [
            True
        ] * count
    print(f"the gateway's peak: {before} MiB, then {gateway.peak_mib()} MiB")
    assert gateway.peak_mib() - before < 8
