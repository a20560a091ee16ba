"""This user's own monitor, which the `coppice` command starts."""

import json
import os
import shutil
import subprocess
import sys
from collections import deque
from pathlib import Path

from ._errors import MonitorUnavailable


def home_socket() -> str:
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    home = os.environ.get("COPPICE_HOME") or os.path.join(data, "coppice")
    return os.path.abspath(os.path.join(home, "api.sock"))


def start(socket: str) -> str:
    """Starts the monitor whose home holds `socket`, and returns where it listens."""
    command = [program(), "serve", "--json"]
    env = os.environ | {"COPPICE_HOME": os.path.dirname(socket), "COPPICE_SOCKET": ""}
    pipe, said = subprocess.PIPE, deque[str](maxlen=20)
    with subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, errors="replace"
    ) as serve:
        assert serve.stdout and serve.stderr
        # A first start can take minutes, so its progress is passed on as it comes.
        for line in serve.stderr:
            said.append(line)
            print(line, end="", file=sys.stderr)
        reply = serve.stdout.read()
    try:
        return str(json.loads(reply)["socket"])
    except (ValueError, LookupError, TypeError):
        why = "".join(said).strip() or f"it exited with {serve.returncode}"
        raise MonitorUnavailable(f"`{' '.join(command)}` started no monitor: {why}") from None


def program() -> str:
    """The build of the checkout that holds this package, or else the installed one."""
    above = Path(__file__).resolve().parent.parent
    built = above.parent.parent / "target/release/coppice"
    in_checkout = above.parts[-2:] == ("tools", "python")
    found = (in_checkout and shutil.which(built)) or shutil.which("coppice")
    if not found:
        raise MonitorUnavailable(
            "no monitor runs, and there is no `coppice` on PATH to start one: install Coppice, "
            "add a checkout's target/release to PATH, set COPPICE_SOCKET to a monitor's socket, "
            "or set COPPICE_URL and COPPICE_API_KEY for a gateway"
        )
    return os.fspath(found)
