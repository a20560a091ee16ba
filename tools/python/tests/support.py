import http.server
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = PACKAGE.parents[1]
BUILT = CHECKOUT / "target/release"
# Enough for an emulated guest on a busy host.
PATIENCE = 120


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


@contextmanager
def program(code, *arguments, flags=(), **options):
    """Another Python, with pipes for its input and output, and with `Sandbox` imported."""
    code = "import os, sys\nfrom coppice_vm import Sandbox\n" + textwrap.dedent(code)
    command = [sys.executable, "-u", *flags, "-c", code, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def output(code, *arguments, **options):
    with program(code, *arguments, **options) as process:
        text = process.stdout.read()
        assert process.wait() == 0, text
        return text


def commands(box):
    return [process.command for process in box.processes() if process.running]


def serve(box, handler, port=8000):
    """Starts a TCP server in the guest's warm Node, which is far quicker than a new program."""
    server = f"require('net').createServer({{allowHalfOpen: true}}, {handler})"
    code = f"await new Promise(up => {server}.listen({port}, '127.0.0.1', up))"
    box.run_code(code, language="node", check=True)


@contextmanager
def serving(folder):
    """Serves a folder of the host on its loopback, and gives the port."""
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def scripted_model(*calls):
    """A LangChain model that makes these tool calls, and then stops."""
    from langchain_core.language_models import FakeMessagesListChatModel
    from langchain_core.messages import AIMessage

    class Model(FakeMessagesListChatModel):
        def bind_tools(self, tools, **options):
            return self

    turns = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": str(index)}])
        for index, (name, arguments) in enumerate(calls)
    ]
    return Model(responses=[*turns, AIMessage("done")])
