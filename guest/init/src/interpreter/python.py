"""Runs cells for its keeper, in whatever Python 3 the image has.

Descriptor 3 brings a line `RESTORED LENGTH LENGTH`, changes to the environment and a cell's source,
and takes one line of JSON for each. An empty line first says that the interpreter is ready.
"""

import ast
import base64
import contextlib
import functools
import importlib.util
import io
import json
import linecache
import os
import signal
import sys
import traceback
from types import FrameType, ModuleType
from typing import Any, Callable, Dict, List, Optional

LONGEST_TEXT = 1 << 19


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


class Interpreter:
    def __init__(self) -> None:
        self.running = False
        self.count = 0
        self.figures: List[str] = []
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
        sys.meta_path.insert(0, AfterImport(hooks))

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
                png = io.BytesIO()
                pyplot.figure(number).savefig(png, format="png")
                self.figures.append(base64.b64encode(png.getvalue()).decode())
        finally:
            pyplot.close("all")

    def evaluate(self, source: str) -> Optional[str]:
        self.count += 1
        name = f"<cell {self.count}>"
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        tree: Any = compile(source, name, "exec", ast.PyCF_ONLY_AST)
        last = (
            tree.body.pop()
            if tree.body and isinstance(tree.body[-1], ast.Expr)
            else None
        )
        exec(compile(tree, name, "exec"), self.namespace)
        if last is None:
            return None
        value = eval(compile(ast.Expression(last.value), name, "eval"), self.namespace)
        if value is None:
            return None
        self.namespace["_"] = value
        return text(repr(value))

    def run(self, source: str) -> Dict[str, Any]:
        value = error = None
        self.figures = []
        signal.signal(signal.SIGINT, self.interrupt)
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
            error = describe(exception)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        return {"value": value, "error": error, "figures": self.figures}


def text(string: str) -> str:
    """Of a bounded length, and with no lone surrogate, which JSON's readers refuse."""
    if len(string) > LONGEST_TEXT:
        string = string[:LONGEST_TEXT] + "..."
    return string.encode("utf-8", "backslashreplace").decode()


def describe(exception: BaseException) -> Dict[str, str]:
    report = traceback.TracebackException.from_exception(exception)
    report.stack[:] = [frame for frame in report.stack if frame.filename != "<coppice>"]
    message = "<its str() failed>"
    with contextlib.suppress(BaseException):
        message = str(exception)
    return {
        "name": text(type(exception).__name__),
        "message": text(message),
        "traceback": text("".join(report.format())),
    }


def main() -> None:
    os.set_inheritable(3, False)
    requests, reports = open(3, "rb"), open(3, "wb", closefd=False)
    interpreter, pid, encode = Interpreter(), os.getpid(), json.JSONEncoder().encode
    for name in ("random", "numpy", "numpy.random"):
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    # Only now, so that no file in the working directory has stood in for a module of ours.
    sys.path.insert(0, "")
    report = ""
    while os.getpid() == pid:
        reports.write(report.encode() + b"\n")
        reports.flush()
        restored, changes, length = map(int, requests.readline().split())
        for change in requests.read(changes).split(b"\0")[:-1]:
            variable, is_set, value = change.partition(b"=")
            if is_set:
                os.environb[variable] = value
            else:
                os.environb.pop(variable, None)
        if restored:
            for generator in interpreter.generators:
                generator.refresh()
        # A cell may have installed a package since the last import.
        importlib.invalidate_caches()
        report = encode(interpreter.run(requests.read(length).decode("utf-8-sig")))
    # A cell forked, and this is the child.
    os._exit(0)


main()
