"""Sends what a cell displays, each thing at once and in every form that it has.

Each is a line on descriptor 3: `D`, then `{"main": IS THE CELL'S VALUE, "data": {MIME: VALUE}}`.
"""

import base64
import contextlib
import datetime
import functools
import io
import json
import math
import os
import signal
import sys
import threading
import tokenize
from types import ModuleType, SimpleNamespace
from typing import Any, Callable, Dict, Optional, Tuple

Bundle = Dict[str, Any]

LONGEST_LINE = 32 << 20
LARGEST_TABLE = 1_000_000
# JSON's readers have a limit, such as 128.
DEEPEST = 100
JSON = "application/json"
TABLE = "application/vnd.coppice.table+json"
CHART = "application/vnd.coppice.chart+json"
BINARY = ("image/png", "image/jpeg", "application/pdf")
METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/pdf": "_repr_pdf_",
    "text/latex": "_repr_latex_",
    JSON: "_repr_json_",
    "application/javascript": "_repr_javascript_",
}


class Channel:
    """Descriptor 3, open to a cell's threads only while the cell runs."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.is_open = False

    def open(self) -> None:
        self.is_open = True

    def close(self) -> None:
        self.is_open = False
        # Waits for a line that is under way. A forked child's lock may be held for ever.
        if os.getpid() == self.pid:
            with self.lock:
                pass

    def send(self, line: bytes) -> None:
        if os.getpid() != self.pid:
            return
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        with self.lock:
            if self.is_open:
                write_whole(line)


def write_whole(line: bytes) -> None:
    """With signals blocked, the line is one system call, which no handler can cut short."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.Signals)
        while line:
            line = line[os.write(3, line) :]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


class Screen:
    # One warm interpreter serves all of an image's sandboxes, so these cost them nothing.
    PRELOADED: Tuple[str, ...] = ("numpy", "numpy.random")

    def __init__(self, shorten: Callable[[str], str]) -> None:
        self.channel = Channel()
        self.shorten = shorten

    def hooks(self) -> Dict[str, Callable[[ModuleType], None]]:
        return {
            # IPython 8 moved the functions from the first to the second.
            "IPython.core.display": self.replace_ipython,
            "IPython.core.display_functions": self.replace_ipython,
            "PIL.Image": self.replace_pillow,
        }

    def display(self, *values: Any, **options: Any) -> Any:
        include = options.get("include")
        exclude = options.get("exclude") or ()
        for value in values:
            data = encode_all(value) if options.get("raw") else self.represent(value)
            wanted = [mime for mime in include or data if mime not in exclude]
            self.send({mime: data[mime] for mime in wanted if mime in data})
        if not options.get("display_id"):
            return None
        # What is sent cannot be changed, so an update is one more display.
        return SimpleNamespace(
            display_id=options["display_id"], display=self.display, update=self.display
        )

    def publish(self, data: Bundle, *args: Any, **options: Any) -> None:
        self.send(encode_all(data))

    def show_value(self, value: Any, source: str) -> Optional[str]:
        """Returns the text for the cell's report."""
        if ends_in_semicolon(source):
            return None
        data = self.represent(value)
        # Or it would be shown again, as one left open.
        if is_figure(value) and "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(value)
        return self.send_value(data)

    def send_value(self, data: Bundle) -> Optional[str]:
        if len(data) > 1:
            self.send(data, main=True)
        return self.shorten(data["text/plain"])

    def send(self, data: Bundle, main: bool = False) -> None:
        if data:
            self.channel.send(fit(data, main))

    def represent(self, value: Any) -> Bundle:
        data = own_forms(value)
        if "text/plain" not in data:
            data["text/plain"] = self.shorten(repr(value))
        if is_figure(value):
            data["image/png"] = encode("image/png", draw(value))
        return data

    def replace_ipython(self, module: ModuleType) -> None:
        """With no shell, IPython's own functions print."""
        if "publish_display_data" in vars(module):
            vars(module).update(
                display=self.display,
                publish_display_data=self.publish,
                clear_output=lambda wait=False: None,
            )

    def replace_pillow(self, module: ModuleType) -> None:
        module.Image.show = lambda image, *args, **kwargs: self.display(image)


class E2BScreen(Screen):
    """Adds what E2B's clients expect: a table's and a chart's numbers, and the images that a cell saves."""

    PRELOADED = ()

    def __init__(self, shorten: Callable[[str], str], charts_source: str) -> None:
        super().__init__(shorten)
        self.charts_source = charts_source
        self.charts: Any = None

    def hooks(self) -> Dict[str, Callable[[ModuleType], None]]:
        return {**super().hooks(), "matplotlib.axes": remember_boxes}

    def send_value(self, data: Bundle) -> Optional[str]:
        self.send(data, main=True)
        return None

    def represent(self, value: Any) -> Bundle:
        data = super().represent(value)
        with contextlib.suppress(Exception):
            data = {**self.derived_forms(value), **data}
        return data

    def derived_forms(self, value: Any) -> Bundle:
        if is_figure(value):
            return {CHART: plain(self.extract_chart(value), refuse)}
        if is_a(value, "pandas", "DataFrame") and value.size <= LARGEST_TABLE:
            columns = {name: column.tolist() for name, column in value.items()}
            return {TABLE: plain(columns, str)}
        if isinstance(value, (list, dict)) and len(value) <= LARGEST_TABLE:
            return {JSON: plain(value, refuse)}
        return {}

    def extract_chart(self, figure: Any) -> Any:
        if self.charts is None:
            charts = ModuleType("charts")
            exec(compile(self.charts_source, "<coppice>", "exec"), vars(charts))
            self.charts = charts
        return self.charts.extract(figure)

    def replace_pillow(self, module: ModuleType) -> None:
        super().replace_pillow(module)
        save = module.Image.save

        @functools.wraps(save)
        def save_and_show(image: Any, fp: Any, *args: Any, **kwargs: Any) -> None:
            save(image, fp, *args, **kwargs)
            # Only what a cell itself saves: libraries do it too, as matplotlib does to draw.
            by_cell = sys._getframe(1).f_code.co_filename.startswith("<cell ")
            if by_cell and isinstance(fp, (str, os.PathLike)):
                with contextlib.suppress(Exception):
                    self.display(image)

        module.Image.save = save_and_show


def remember_boxes(module: ModuleType) -> None:
    """A box plot is drawn as bare lines, so each median is given its box's numbers."""
    draw_boxes = module.Axes.bxp

    @functools.wraps(draw_boxes)
    def bxp(axes: Any, bxpstats: Any, *args: Any, **kwargs: Any) -> Any:
        artists = draw_boxes(axes, bxpstats, *args, **kwargs)
        for median, numbers in zip(artists["medians"], bxpstats):
            median.coppice_box = numbers
        return artists

    module.Axes.bxp = bxp


def ends_in_semicolon(source: str) -> bool:
    if ";" not in source:
        return False
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    except (SyntaxError, tokenize.TokenError):
        # A `!command` need not be made of Python's tokens.
        return source.rstrip().endswith(";")
    words = [token.string.strip() for token in tokens if token.type != tokenize.COMMENT]
    return [word for word in words if word][-1:] == [";"]


def is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_figure(value: Any) -> bool:
    return is_a(value, "matplotlib.figure", "Figure")


def draw(figure: Any) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", bbox_inches="tight")
    return png.getvalue()


def own_forms(value: Any) -> Bundle:
    data: Bundle = {}
    if type(value).__module__ == "builtins":
        return data
    with contextlib.suppress(Exception):
        data = encode_all(ask(value, "_repr_mimebundle_", include=None, exclude=None))
    for mime, method in METHODS.items():
        with contextlib.suppress(Exception):
            form = None if mime in data else ask(value, method)
            if form is not None:
                data[mime] = encode(mime, form)
    return data


def ask(value: Any, method: str, **options: Any) -> Any:
    """Its type must have the method, or a mock would have them all."""
    if not hasattr(type(value), method):
        return None
    answer = getattr(value, method)(**options)
    has_metadata = isinstance(answer, tuple) and len(answer) == 2
    return answer[0] if has_metadata else answer


def encode_all(data: Any) -> Bundle:
    if not isinstance(data, dict):
        raise TypeError("raw data to display must be a dict, by MIME type")
    forms = {clean(str(mime)): form for mime, form in data.items() if form is not None}
    return {mime: encode(mime, form) for mime, form in forms.items()}


def encode(mime: str, form: Any) -> Any:
    is_text = mime.startswith("text/") or mime.endswith(("+xml", "/javascript"))
    if isinstance(form, (bytes, bytearray)):
        if is_text:
            return form.decode("utf-8", "replace")
        return base64.b64encode(form).decode()
    if not is_text and mime not in BINARY:
        return plain(form, str)
    if not isinstance(form, str):
        raise TypeError(f"{mime} must be str or bytes, not {type(form).__name__}")
    return clean(form if is_text else "".join(form.split()))


def clean(string: str) -> str:
    return string.encode("utf-8", "backslashreplace").decode()


def refuse(value: Any) -> str:
    raise TypeError(f"JSON has no {type(value).__name__}")


def plain(value: Any, other: Callable[[Any], str], depth: int = 0) -> Any:
    """As any reader of JSON takes it. `other` is given what JSON has no form for."""
    if depth > DEEPEST:
        raise ValueError(f"data to display is nested over {DEEPEST} deep")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, int):
        return value if -(1 << 63) <= value < 1 << 64 else str(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {clean(str(k)): plain(v, other, depth + 1) for k, v in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item, other, depth + 1) for item in value]
    return plain(simplify(value, other), other, depth + 1)


def simplify(value: Any, other: Callable[[Any], str]) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if is_a(value, "numpy", "datetime64"):
        return str(value)
    if is_a(value, "numpy", "generic") or is_a(value, "numpy", "ndarray"):
        return value.tolist()
    return other(value)


def fit(data: Bundle, main: bool) -> bytes:
    """Data that only repeats a text or a picture gives way, so that a large value still shows."""
    line = make_line(data, main)
    rest = {mime: data[mime] for mime in data if mime not in (JSON, TABLE, CHART)}
    if len(line) >= LONGEST_LINE and 0 < len(rest) < len(data):
        line = make_line(rest, main)
    if len(line) >= LONGEST_LINE:
        raise ValueError(f"cannot display {len(line)} bytes: the limit is 32 MiB")
    return line


def make_line(data: Bundle, main: bool) -> bytes:
    message = {"main": main, "data": data}
    return b"D%s\n" % json.dumps(message, ensure_ascii=False, allow_nan=False).encode()
