"""The code interpreter, through E2B's Python package."""

import base64

import pytest
from conftest import PATIENCE, PATIENT
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox


@pytest.fixture
def box():
    # Of the default image's size, so that its golden snapshot serves.
    with Sandbox.create(
        memory_mb=512, envs={"GREETING": "hello"}, **PATIENT
    ) as sandbox:
        yield sandbox


def run(box, code, **options):
    return box.run_code(code, timeout=PATIENCE, **options)


def test_cells_keep_their_state_stream_and_report_errors(box):
    lines = []
    # It cannot end until its first line has arrived.
    code = "import os\nprint('waiting')\nwhile not os.path.exists('go'): pass\nx = os.environ['GREETING']; x"
    ran = run(
        box,
        code,
        on_stdout=lambda line: lines.append(line.line) or box.files.write("go", ""),
    )
    assert ("".join(lines), ran.text, ran.execution_count) == ("waiting\n", "hello", 1)
    assert run(box, "x + os.environ['ONCE']", envs={"ONCE": "!"}).text == "hello!"
    assert run(box, "os.environ['ONCE']").error.name == "KeyError"
    with pytest.raises(TimeoutException):
        box.run_code("while True: pass", timeout=1)
    assert run(box, "x").text == "hello"
    assert run(box, "os._exit(3)").error.name == "InterpreterDied"
    assert run(box, "1 + 1").text == "2"


def test_results_are_rich(box):
    code = """
        import pandas, matplotlib.pyplot as plt
        plt.bar(["a", "b"], [1, 2])
        plt.show()
        pandas.DataFrame({"n": [1, 2]})
    """
    figure, table = run(box, code).results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    assert [(bar.label, bar.value) for bar in figure.chart.elements] == [
        ("a", 1),
        ("b", 2),
    ]
    assert (
        table.is_main_result and table.data == {"n": [1, 2]} and "<table" in table.html
    )


def test_sandboxes_of_the_warm_template_draw_their_own_random_numbers(box):
    code = "import random, numpy; random.random(), numpy.random.rand()"
    with Sandbox.create(memory_mb=512, **PATIENT) as other:
        assert run(box, code).text != run(other, code).text
        assert run(other, "import os; 'GREETING' in os.environ").text == "False"


def test_each_context_has_its_own_state(box):
    run(box, "x = 1")
    context = box.create_code_context(language="js", cwd="/tmp")
    assert run(box, "let x = process.cwd(); x", context=context).text == "/tmp"
    assert box.list_code_contexts()[-1].id == context.id
    box.restart_code_context("python")
    assert run(box, "x").error.name == "NameError"
    box.remove_code_context(context)
    assert [found.language for found in box.list_code_contexts()] == [
        "python",
        "javascript",
    ]
