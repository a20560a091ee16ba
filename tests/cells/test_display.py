"""Drives the guest's Python driver on descriptor 3, with no VM.

Run it with pytest, in an environment that has matplotlib, pandas, Pillow and IPython.
"""

import base64
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).resolve().parents[2] / "guest/init/src/interpreter"
START = (
    "exec(compile(__import__('os').environ.pop('COPPICE_DRIVER'), '<coppice>', 'exec'),"
    " {'cwd': __import__('sys').path.pop(0)})"
)
PLAIN = {
    "COPPICE_DRIVER": "python.py",
    "COPPICE_SYNTAX": "notebook.py",
    "COPPICE_DISPLAY": "display.py",
}
RICH = {**PLAIN, "COPPICE_CHARTS": "charts.py"}
CHART = "application/vnd.coppice.chart+json"
TABLE = "application/vnd.coppice.table+json"
PYPLOT = "import matplotlib.pyplot as plt\n"
EMPTY: dict[str, Any] = {"value": None, "error": None}


class Driver:
    def __init__(self, folder: Path, files: dict[str, str] = RICH, **env: str) -> None:
        sources = {name: (SOURCES / file).read_text() for name, file in files.items()}
        self.control, theirs = socket.socketpair()
        self.control.settimeout(120)
        with theirs:
            self.process = subprocess.Popen(
                ["sh", "-c", 'exec "$@" 3<&0 </dev/null', "sh"]
                + [sys.executable, "-uc", START],
                stdin=theirs.fileno(),
                cwd=folder,
                env={**os.environ, "MPLBACKEND": "agg", **sources, **env},
            )
        self.lines = self.control.makefile("rb")
        assert self.lines.readline() == b"0\n"

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.wait()
        self.lines.close()
        self.control.close()

    def submit(self, code: str) -> None:
        source = code.encode()
        self.control.sendall(b"0 0 %d 0\n%s" % (len(source), source))

    def finish(self) -> tuple[list[Any], Any]:
        shown = []
        while (line := self.lines.readline()).startswith(b"D"):
            assert len(line) < 32 << 20
            shown.append(parse(line))
        assert line[:1] in (b"0", b"1")
        return shown, parse(line)

    def run(self, code: str) -> tuple[list[Any], Any]:
        self.submit(code)
        return self.finish()

    def show(self, code: str) -> list[Any]:
        shown, report = self.run(code)
        assert report == EMPTY
        return [line["data"] for line in shown]

    def texts(self, code: str) -> list[str]:
        return [data["text/plain"] for data in self.show(code)]

    def chart(self, code: str) -> Any:
        (data,) = self.show(f"{PYPLOT}{code}\nplt.show()")
        assert is_png(data)
        return data[CHART]


def parse(line: bytes) -> Any:
    message = json.loads(line[1:])
    # This refuses NaN and lone surrogates.
    json.dumps(message, allow_nan=False, ensure_ascii=False).encode()
    return message


def is_png(data: Any) -> bool:
    return base64.b64decode(data["image/png"], validate=True).startswith(b"\x89PNG")


def test_plain_mode_reports_a_value_and_displays_it_only_if_it_is_more_than_text(
    tmp_path: Path,
) -> None:
    with Driver(tmp_path, PLAIN) as driver:
        preloaded = driver.run("import sys; ['numpy' in sys.modules]")
        assert preloaded == ([], {**EMPTY, "value": "[True]"})
        (shown,), report = driver.run(PYPLOT + "plt.plot([1, 2]); plt.gcf()")
        assert shown["main"] and set(shown["data"]) == {"text/plain", "image/png"}
        assert report["value"].startswith("<Figure")


def test_rich_mode_starts_bare(tmp_path: Path) -> None:
    with Driver(tmp_path) as driver:
        driver.show("import os, sys")
        assert driver.texts("{'numpy', 'IPython'} & set(sys.modules)") == ["set()"]
        assert driver.texts(f"set({list(RICH)}) & set(os.environ)") == ["set()"]


def test_the_last_value_is_main_unless_silenced(tmp_path: Path) -> None:
    with Driver(tmp_path) as driver:
        assert driver.run("display(1); 2")[0] == [
            {"main": False, "data": {"text/plain": "1"}},
            {"main": True, "data": {"text/plain": "2"}},
        ]
        for code in ("None", "1;", "1;  # quiet\n\n", "  1;\n", "!true # it's\n1;"):
            assert driver.show(code) == []
        assert driver.texts("1  # loud;") == ["1"]


def test_a_display_comes_at_once_and_after_output(tmp_path: Path) -> None:
    with Driver(tmp_path) as driver:
        driver.show("import sys, time; sys.stdout = open('out', 'w')")
        driver.submit("print('first'); display(1); time.sleep(600)")
        assert parse(driver.lines.readline())["data"] == {"text/plain": "1"}
        assert (tmp_path / "out").read_text() == "first\n"


def test_an_object_gives_the_forms_that_work(tmp_path: Path) -> None:
    code = """
        class Thing:
            def __repr__(self): return 'thing'
            def _repr_mimebundle_(self, **_): return {'text/html': 'bundled'}, {}
            def _repr_html_(self): return 'single'
            def _repr_markdown_(self): return 1 / 0
            def _repr_latex_(self): return 5
            def _repr_svg_(self): return b'<svg/>'
            def _repr_pdf_(self): return b'%PDF', {}
            def _repr_json_(self): return {'a': float('inf')}
        display(Thing(), Thing)
    """
    with Driver(tmp_path) as driver:
        thing, kind = driver.show(code)
    assert list(kind) == ["text/plain"]
    assert thing == {
        "text/plain": "thing",
        "text/html": "bundled",
        "image/svg+xml": "<svg/>",
        "application/pdf": "JVBERg==",
        "application/json": {"a": None},
    }


def test_lists_and_dicts_give_strict_json(tmp_path: Path) -> None:
    with Driver(tmp_path) as driver:
        (data,) = driver.show(r"{1: [float('nan'), '\ud800', 10 ** 400]}")
        assert data["application/json"] == {"1": [None, r"\ud800", str(10**400)]}
        for code in ("[object()]", "a = []; a.append(a); a"):
            assert list(driver.show(code)[0]) == ["text/plain"]


def test_a_line_is_bounded(tmp_path: Path) -> None:
    with Driver(tmp_path) as driver:
        shown, report = driver.run("display({'text/html': 'x' * 2**25}, raw=True)")
        assert shown == []
        assert "the limit is 32 MiB" in report["error"]["message"]
        assert list(driver.show("['x' * 2**25]")[0]) == ["text/plain"]


def test_an_interrupt_tears_no_line(tmp_path: Path) -> None:
    code = "while True: display({'text/html': 'x' * 2**22}, raw=True)"
    thread = "threading.Thread(target=time.sleep, args=[600]).start()"
    with Driver(tmp_path) as driver:
        # With a second thread, the signal goes to that one.
        for before in ("import threading, time", thread):
            driver.submit(f"{before}\n{code}")
            assert driver.lines.peek(1).startswith(b"D")
            driver.process.send_signal(signal.SIGINT)
            shown, report = driver.finish()
            assert {len(line["data"]["text/html"]) for line in shown} == {2**22}
            assert report["error"]["name"] == "KeyboardInterrupt"


def test_threads_tear_no_line(tmp_path: Path) -> None:
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as pool:
            for letter in 'abcd' * 3:
                pool.submit(display, {'text/plain': letter * 2**20}, raw=True)
    """
    with Driver(tmp_path) as driver:
        assert sorted(driver.texts(code)) == [c * 2**20 for c in sorted("abcd" * 3)]


def test_nothing_is_sent_between_cells(tmp_path: Path) -> None:
    os.mkfifo(tmp_path / "go")
    os.mkfifo(tmp_path / "done")
    code = """
        import pathlib, threading
        def late():
            pathlib.Path('go').read_text()
            try:
                display('late')
            finally:
                pathlib.Path('done').write_text('')
        threading.Thread(target=late).start()
    """
    with Driver(tmp_path) as driver:
        driver.show(code)
        (tmp_path / "go").write_text("")
        (tmp_path / "done").read_text()
        assert driver.texts("1") == ["1"]


def test_a_forked_child_sends_nothing(tmp_path: Path) -> None:
    code = "import os\nif os.fork(): os.wait()\ndisplay(1)\n2"
    with Driver(tmp_path) as driver:
        assert driver.texts(code) == ["1", "2"]


def test_ipython_displays(tmp_path: Path) -> None:
    with Driver(tmp_path) as driver:
        driver.show("from IPython.display import *")
        raw = driver.show("display({'text/latex': 'x'}, raw=True)")
        assert raw == [{"text/latex": "x"}]
        assert driver.show("display_html(HTML('<b>'))") == [{"text/html": "<b>"}]
        assert driver.show("Markdown('# a')")[0]["text/markdown"] == "# a"
        assert driver.show("JSON({'a': 1})")[0]["application/json"] == {"a": 1}
        assert is_png(driver.show(r"display(Image(b'\x89PNG\r\n\x1a\n'))")[0])
        assert driver.texts("display(1, display_id=True).update(2)") == ["1", "2"]


def test_pillow_images_show_once(tmp_path: Path) -> None:
    with Driver(tmp_path) as driver:
        driver.show("import io, PIL.Image; image = PIL.Image.new('RGB', (2, 2))")
        for code in ("image", "image.show()", "image.save('a.png')"):
            assert [is_png(data) for data in driver.show(code)] == [True]
        assert (tmp_path / "a.png").exists()
        assert driver.show("image.save(io.BytesIO(), 'png')") == []


def test_a_data_frame_gives_its_columns(tmp_path: Path) -> None:
    code = """
        import pandas as pd
        pd.DataFrame({'a': [1.5, None], 7: pd.to_datetime(['2024-01-02', None])})
    """
    with Driver(tmp_path) as driver:
        (data,) = driver.show(code)
    assert "<table" in data["text/html"]
    assert data[TABLE] == {"a": [1.5, None], "7": ["2024-01-02T00:00:00", None]}


def test_figures_show_once(tmp_path: Path) -> None:
    with Driver(tmp_path) as driver:
        driver.show(PYPLOT)
        for end in ("", "plt.show()", "plt.gcf()", "plt.savefig('a.png')"):
            (data,) = driver.show(f"plt.plot([1, 2]); {end}")
            assert set(data) == {"text/plain", "image/png", CHART}
        shown, report = driver.run("plt.plot([1, 2]); 1 / 0")
        assert is_png(shown[0]["data"])
        assert report["error"]["name"] == "ZeroDivisionError"


def test_a_figure_outlives_a_failed_chart(tmp_path: Path) -> None:
    with Driver(tmp_path, COPPICE_CHARTS="not Python!") as driver:
        (data,) = driver.show(PYPLOT + "plt.plot([1, 2]);")
    assert set(data) == {"text/plain", "image/png"}


def test_lines_and_dots(tmp_path: Path) -> None:
    with Driver(tmp_path) as driver:
        line = driver.chart(
            "plt.plot(['a', 'b', 'c'], [1, float('nan'), 100], label='rain')\n"
            "plt.axhline(5); plt.yscale('log'); plt.ylabel('Depth (mm)')"
        )
        dots = driver.chart(
            "import datetime; plt.scatter([datetime.date(2024, 1, 2)], [3])"
        )
        series = driver.chart(
            "import pandas as pd\n"
            "pd.Series([1, 2], pd.date_range('2024-01-02', periods=2)).plot()"
        )
    assert line["type"] == "line"
    assert line["elements"] == [{"label": "rain", "points": [["a", 1], ["c", 100]]}]
    assert (line["x_scale"], line["y_scale"]) == ("categorical", "log")
    assert (line["x_unit"], line["y_unit"]) == (None, "mm")
    assert (dots["type"], dots["x_scale"]) == ("scatter", "datetime")
    assert dots["elements"][0]["points"] == [["2024-01-02T00:00:00", 3]]
    assert series["elements"][0]["points"][1] == ["2024-01-03T00:00:00", 2]


def test_bars(tmp_path: Path) -> None:
    with Driver(tmp_path) as driver:
        driver.show("import pandas as pd")
        driver.show("frame = pd.DataFrame({'p': [1, 2], 'q': [3, -4]}, ['a', 'b'])")
        for code in ("frame.plot.bar()", "frame.plot.barh(stacked=True)"):
            bars = driver.chart(code)["elements"]
            found = [f"{bar['group']} {bar['label']} {bar['value']}" for bar in bars]
            assert found == ["p a 1.0", "p b 2.0", "q a 3.0", "q b -4.0"]
        histogram = driver.chart("plt.hist([0, 1, 4], bins=2, label='h')")
        assert histogram["elements"][0] == {"label": "1", "group": "h", "value": 2}


def test_a_figure_of_many_charts(tmp_path: Path) -> None:
    with Driver(tmp_path) as driver:
        chart = driver.chart(
            "figure, (a, b, c) = plt.subplots(3); figure.suptitle('All')\n"
            "a.pie([1, 2], labels=['x', 'y'])\n"
            "b.boxplot([1, 2, 3, 4, 50]); b.set_xticklabels(['z'])\n"
            "figure.colorbar(c.imshow([[1]])); c.set_title('Heat')"
        )
    assert (chart["type"], chart["title"]) == ("superchart", "All")
    pie, boxes, image = chart["elements"]
    assert pie["elements"][1] == {"label": "y", "angle": 240, "radius": 1}
    assert boxes["elements"] == [
        {
            "label": "z",
            "min": 1,
            "first_quartile": 2,
            "median": 3,
            "third_quartile": 4,
            "max": 4,
            "outliers": [50],
        }
    ]
    assert image == {"type": "unknown", "title": "Heat", "elements": []}
