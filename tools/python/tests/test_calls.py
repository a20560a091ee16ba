"""Calls, cells, streams, background processes and tools, in Linux."""

import asyncio
import hashlib
import pickle
import random
import signal
from pathlib import Path

import pytest
from support import commands, eventually

from coppice_vm import BadRequest, CallFailed, Limits, NotFound, Sandbox, StillRunning

AWKWARD = "a b 'c' \"d\" $HOME\n-é"


def test_a_call_gets_its_arguments_and_surroundings_unchanged(box):
    script = 'printf "%s|" "$1" "$V" "$PWD" "$USER"; cat; echo err >&2; exit 3'
    result = box.run(
        ["sh", "-c", script, "sh", AWKWARD],
        env={"V": AWKWARD},
        cwd=Path("/tmp"),
        user="user",
        stdin=b"\xff\0",
    )
    assert result.stdout_bytes == f"{AWKWARD}|{AWKWARD}|/tmp|user|".encode() + b"\xff\0"
    assert result.stdout.endswith("\ufffd\0")
    assert (result.stderr, result.exit_code, result.ok) == ("err\n", 3, False)


def test_a_sandboxs_variables_reach_calls_cells_and_forks():
    with Sandbox.create(env={"V": AWKWARD}) as box, box.fork()[0] as fork:
        assert fork.run('printf %s "$V"').stdout == AWKWARD
        assert box.run_code("import os; print(os.environ['V'], end='')").stdout == AWKWARD


def test_check_raises_with_the_result_and_atomic_undoes(box):
    with pytest.raises(CallFailed, match="rolled back: it exited with 4\nwhy") as raised:
        box.run("touch /made; echo why >&2; exit 4", atomic=True, check=True)
    assert pickle.loads(pickle.dumps(raised.value)).result.exit_code == 4
    assert not box.run("test -e /made").ok
    with pytest.raises(BadRequest, match="nobody-else"):
        box.run("true", user="nobody-else")


def test_limits_end_a_call_and_are_named(box):
    assert box.run("sleep 9999", timeout=0.2).reason == "it timed out"
    assert box.run("yes", limits=Limits(output_bytes=1000, memory="64M")).exceeded == "output"


def test_large_input_flows_while_the_output_does(box):
    data = random.Random(1).randbytes(2 << 20)
    result = box.run(["cat"], stdin=data, check=True)
    assert hashlib.sha256(result.stdout_bytes).digest() == hashlib.sha256(data).digest()
    assert box.run("exit 5", stdin=data).exit_code == 5


def test_cells_keep_their_state_and_report_their_errors(box):
    assert box.run_code("x = 6").value is None
    result = box.run_code("print(x); x * 7")
    assert (result.stdout, result.value) == ("6\n", "42")
    failed = box.run_code("x = 0; 1 / x", atomic=True)
    assert (failed.error.name, failed.rolled_back) == ("ZeroDivisionError", True)
    assert failed.reason == "ZeroDivisionError: division by zero"
    assert box.run_code("x").value == "6"
    assert box.run_code("[1, 2].length", language="javascript").value == "2"


@pytest.mark.long
def test_a_cells_figures_are_png_files(box):
    result = box.run_code("import matplotlib.pyplot as plt; plt.plot([1, 2])", check=True)
    assert [figure[:4] for figure in result.figures] == [b"\x89PNG"]


def test_a_failed_cell_tool_or_process_undoes_its_transaction(box):
    for fail in [
        lambda: box.run_code("1 / 0"),
        lambda: box.tool("json", "not JSON"),
        lambda: box.spawn("exit 1").wait(),
    ]:
        with box.transaction() as transaction:
            box.write_file("/made", "")
            assert not fail().ok
        assert transaction.rolled_back and not box.run("test -e /made").ok


def test_a_stream_delivers_output_before_the_end_and_joins_cut_characters(box):
    script = r"printf 'a\303'; read; printf '\251'; read; printf '\303' >&2; exit 2"
    with box.stream(script, interactive=True) as stream:
        first = next(stream)
        assert (first.source, first.data, first.text) == ("stdout", b"a\xc3", "a")
        stream.write("")
        stream.write("\n")
        assert next(stream).text == "é"
        stream.close_stdin()
        assert "".join(output.text for output in stream if output.source == "stderr") == "\ufffd"
        assert stream.wait().exit_code == 2
        stream.write("too late")


def test_a_terminal_can_be_resized_and_its_call_signalled(box):
    script = "stty size; read; stty size; exec sleep 9999"
    with box.stream(script, interactive=True, tty=(10, 20)) as stream:

        def await_text(wanted, seen=""):
            while wanted not in seen:
                seen += next(stream).text

        await_text("10 20")
        stream.resize(30, 40)
        stream.write("\n")
        await_text("30 40")
        stream.signal(signal.SIGKILL)
        assert stream.wait().exit_code == 137


def test_leaving_a_stream_kills_its_call(box):
    with box.stream("echo up; sleep 9999") as stream:
        next(stream)
    eventually(lambda: not commands(box))


async def test_tasks_write_to_a_stream_while_another_reads_it(box):
    blocks = [bytes([n]) * 400_000 for n in range(3)]
    async with box.aio.stream(["cat"], interactive=True) as stream:
        reading = asyncio.create_task(stream.wait())
        await asyncio.gather(*map(stream.write, blocks))
        await stream.close_stdin()
        assert (await reading).stdout_bytes == b"".join(blocks)


def test_a_background_process_is_in_every_fork_under_its_id(box):
    process = box.spawn('echo ready; read word; echo "got $word"', interactive=True)
    heard = ""
    while not heard:
        with pytest.raises(StillRunning) as raised:
            process.wait(0.2)
        heard = raised.value.result.stdout
    assert heard == "ready\n"
    with box.fork()[0] as fork, fork.process(process.id).attach() as stream:
        stream.write("fork\n")
        assert stream.wait().stdout == "ready\ngot fork\n"
    process.signal()
    assert process.wait().exit_code == 128 + signal.SIGTERM
    with process.attach(stdout_offset=2) as stream:
        assert stream.wait().stdout == "ady\n"


def test_a_process_that_is_killed_is_gone_and_one_that_ran_out_of_time_says_so(box):
    assert box.spawn("sleep 9999", timeout=0.2).wait(9999).timed_out
    process = box.spawn("sleep 9999")
    process.kill()
    eventually(lambda: [each.exit_code for each in box.processes()] == [124])
    process.kill()


def test_a_tool_takes_json_and_an_unknown_one_is_audited(box):
    result = box.tool("json", {"query": ".a[1]", "json": {"a": [1, 2]}}, fork=True)
    assert (result.stdout, result.tier, result.ok) == ("2\n", "wasm", True)
    with pytest.raises(NotFound):
        box.tool("no/such tool")
    assert [(entry.denied, entry.target) for entry in box.audit()] == [("tool", "no/such tool")]


def test_a_process_id_is_never_given_out_again_after_a_rollback(box):
    box.checkpoint()
    undone = box.spawn(["sleep", "9999"])
    box.rollback()
    kept = box.spawn(["sleep", "9999"])
    undone.kill()
    assert [process.id for process in box.processes() if process.running] == [kept.id]
    with kept.attach():
        assert box.run("true", atomic=True).ok


def test_a_streams_input_is_sent_before_its_output_is_read(box):
    with box.stream("cat >/tmp/f", stdin="x"):
        eventually(lambda: box.run("cat /tmp/f").stdout == "x")
