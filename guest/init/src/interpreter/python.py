"""Runs cells for its keeper, in whatever Python 3 the image has.

Descriptor 3 brings a line `RESTORED LENGTH LENGTH TIMEOUT`, changes to the environment and a cell's
source. For each it takes one line: `1` if something runs on or else `0`, and then JSON. A line `0`
first says that the interpreter is ready, and `R` asks for a new one to run the cell.

What the cell displays goes ahead of that line, as `display.py` describes.
"""

import ast
import builtins
import contextlib
import functools
import importlib.util
import json
import linecache
import os
import signal
import site
import sys
import time
import traceback
from types import CodeType, FrameType, ModuleType
from typing import Any, Callable, Dict, List, Optional, Set

LONGEST_TEXT = 1 << 19
CO_COROUTINE = 0x80

notebook: Any = ModuleType("notebook")
exec(compile(os.environ.pop("COPPICE_SYNTAX"), "<coppice>", "exec"), notebook.__dict__)


class Generator:
    """A module's global random generator, which is ours to reseed until the user seeds it."""

    def __init__(self, module: ModuleType, setter: str) -> None:
        self.seed = module.seed
        self.chosen = False
        for name in ("seed", setter):
            setattr(module, name, self.watched(getattr(module, name)))

    def watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            self.chosen = next(iter(args + tuple(kwargs.values())), None) is not None
            return result

        return wrapper

    def refresh(self) -> None:
        if not self.chosen:
            self.seed()


class AfterImport:
    """An import hook that shows some modules to a function each, once they have loaded."""

    def __init__(self, hooks: Dict[str, Callable[[ModuleType], None]]) -> None:
        self.hooks = hooks
        for name in [name for name in hooks if name in sys.modules]:
            hooks.pop(name)(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        hook = self.hooks.pop(name, None)
        if hook is None:
            return None
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.hooks[name] = hook
        # A zip file's loader serves many modules, so the name is checked again.
        if spec is not None and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name and name in self.hooks:
                    del self.hooks[name]
                    hook(module)

            spec.loader.exec_module = exec_module
        return spec


class Packages:
    """The folders of packages, which Python itself looks for only as it starts."""

    def __init__(self) -> None:
        self.user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        self.folders = self.user + site.getsitepackages()
        self.stamps = self.stamp()
        self.path_files = self.find_path_files()

    def stamp(self) -> List[Optional[int]]:
        return [
            os.stat(f).st_mtime_ns if os.path.isdir(f) else None for f in self.folders
        ]

    def find_path_files(self) -> Set[str]:
        folders = filter(os.path.isdir, self.folders)
        paths = (os.path.join(f, name) for f in folders for name in os.listdir(f))
        return {path for path in paths if path.endswith(".pth")}

    def have_changed(self) -> bool:
        return self.stamp() != self.stamps

    def refresh(self) -> None:
        self.stamps = self.stamp()
        # Each goes ahead of those that a start would have put after it.
        place = len(sys.path)
        for folder in filter(os.path.isdir, reversed(self.folders)):
            if folder not in sys.path:
                sys.path.insert(place, folder)
            place = sys.path.index(folder)
        known, self.path_files = self.path_files, self.find_path_files()
        for path in sorted(self.path_files - known):
            site.addpackage(*os.path.split(path), None)


def load_screen() -> Any:
    source = os.environ.pop("COPPICE_DISPLAY")
    charts = os.environ.pop("COPPICE_CHARTS", None)
    display = ModuleType("display")
    exec(compile(source, "<coppice>", "exec"), vars(display))
    return display.E2BScreen(text, charts) if charts else display.Screen(text)


class Interpreter:
    def __init__(self) -> None:
        self.screen = load_screen()
        self.running = False
        self.count = 0
        self.loop: Any = None
        self.generators: List[Generator] = []
        self.namespace = sys.modules["__main__"].__dict__
        hooks = {
            "random": lambda module: self.generators.append(
                Generator(module, "setstate")
            ),
            "numpy.random": lambda module: self.generators.append(
                Generator(module, "set_state")
            ),
            "matplotlib.pyplot": self.replace_show,
        }
        hooks.update(self.screen.hooks())
        sys.meta_path.insert(0, AfterImport(hooks))
        vars(builtins).update(__coppice__=notebook, display=self.screen.display)

    def reseed(self) -> None:
        for generator in self.generators:
            generator.refresh()
        if "_ssl" in sys.modules:
            sys.modules["_ssl"].RAND_add(os.urandom(32), 32)
        if "tempfile" in sys.modules:
            vars(sys.modules["tempfile"])["_name_sequence"] = None

    def interrupt(self, number: int, frame: Optional[FrameType]) -> None:
        if self.running:
            raise KeyboardInterrupt

    def replace_show(self, pyplot: Any) -> None:
        pyplot.show = lambda *args, **kwargs: self.collect_figures()

    def collect_figures(self) -> None:
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot is None:
            return
        try:
            for number in pyplot.get_fignums():
                self.screen.display(pyplot.figure(number))
        finally:
            pyplot.close("all")

    def execute(self, code: CodeType) -> Any:
        """Only a cell that awaits runs in a loop, so that any other can call `asyncio.run`."""
        result = eval(code, self.namespace)
        if not code.co_flags & CO_COROUTINE:
            return result
        import asyncio

        if self.loop is None or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        task = self.loop.create_task(result)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    def evaluate(self, source: str) -> Optional[str]:
        self.count += 1
        name = f"<cell {self.count}>"
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        tree: Any = notebook.parse(source, name)
        last = (
            tree.body.pop()
            if tree.body and isinstance(tree.body[-1], ast.Expr)
            else None
        )
        self.execute(compile(tree, name, "exec", notebook.AWAIT))
        if last is None:
            return None
        value = self.execute(
            compile(ast.Expression(last.value), name, "eval", notebook.AWAIT)
        )
        if value is None:
            return None
        self.namespace["_"] = value
        shown: Optional[str] = self.screen.show_value(value, source)
        return shown

    def run(self, source: str) -> Dict[str, Any]:
        value = error = None
        signal.signal(signal.SIGINT, self.interrupt)
        self.screen.channel.open()
        try:
            try:
                self.running = True
                try:
                    value = self.evaluate(source)
                finally:
                    self.collect_figures()
            finally:
                self.running = False
        except BaseException as exception:
            # That is how a script says that it has succeeded.
            if not (isinstance(exception, SystemExit) and exception.code in (None, 0)):
                error = describe(exception)
        self.screen.channel.close()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        return {"value": value, "error": error}


def text(string: str) -> str:
    """Of a bounded length, and with no lone surrogate, which JSON's readers refuse."""
    if len(string) > LONGEST_TEXT:
        string = string[:LONGEST_TEXT] + "..."
    return string.encode("utf-8", "backslashreplace").decode()


def describe(exception: BaseException) -> Dict[str, str]:
    report = traceback.TracebackException.from_exception(exception)
    # Our frames come first, with those of the loop that runs a cell that awaits.
    frames = [frame for frame in report.stack if frame.filename != "<coppice>"]
    cells = [n for n, frame in enumerate(frames) if frame.filename.startswith("<cell ")]
    report.stack[:] = frames[cells[0] if cells else 0 :]
    message = "<its str() failed>"
    with contextlib.suppress(BaseException):
        message = str(exception)
    return {
        "name": text(type(exception).__name__),
        "message": text(message),
        "traceback": text("".join(report.format())),
    }


def enter(folder: bytes) -> None:
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)


def change_environment(changes: bytes) -> None:
    """As far as a running interpreter can. One that has run no cell is started anew instead."""
    old_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    for change in changes.split(b"\0")[:-1]:
        variable, is_set, value = change.partition(b"=")
        if variable == b"COPPICE_WORKDIR":
            enter(value)
        elif is_set:
            os.environb[variable] = value
        else:
            os.environb.pop(variable, None)
    new_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if new_path != old_path:
        dropped = {os.path.abspath(folder) for folder in old_path if folder}
        sys.path[:] = [folder for folder in sys.path if folder not in dropped]
        sys.path[1:1] = [os.path.abspath(folder) for folder in new_path if folder]
    time.tzset()


def main() -> None:
    os.set_inheritable(3, False)
    requests, reports = open(3, "rb"), open(3, "wb", closefd=False)
    interpreter, pid, encode = Interpreter(), os.getpid(), json.JSONEncoder().encode
    for name in ("random", *interpreter.screen.PRELOADED):
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    # Only now, so that no file in the working directory has stood in for a module of ours.
    sys.path.insert(0, "")
    packages = Packages()
    report = "0"
    while os.getpid() == pid:
        reports.write(report.encode() + b"\n")
        reports.flush()
        restored, changes, length, _ = map(int, requests.readline().split())
        change_environment(requests.read(changes))
        source = requests.read(length).decode("utf-8-sig")
        if packages.have_changed():
            if interpreter.count == 0:
                report = "R"
                continue
            packages.refresh()
        if restored:
            interpreter.reseed()
        # A cell may have installed a package since the last import.
        importlib.invalidate_caches()
        outcome = encode(interpreter.run(source))
        report = ("1" if len(sys._current_frames()) > 1 else "0") + outcome
    # A cell forked, and this is the child.
    os._exit(0)


main()
