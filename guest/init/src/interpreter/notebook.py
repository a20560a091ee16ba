"""Parses a cell, which may have a notebook's `!command` and `%magic` lines in it."""

import ast
import os
import re
import shlex
import subprocess
import sys
import textwrap
from typing import Any

# A cell's own code has the flag too, which is missing before Python 3.8.
AWAIT: int = getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0)
ESCAPE = re.compile(r"(\s*)([!%].*)")
# These only set up a notebook's display, or its reloading.
IGNORED = ("matplotlib", "config", "load_ext", "reload_ext", "autoreload")


def parse(source: str, name: str) -> Any:
    """Only a line that Python itself refuses is taken for an escape, so no string is changed."""
    head, _, body = source.lstrip().partition("\n")
    if head.startswith("%%"):
        source = f"__coppice__.cell_magic({head[2:].strip()!r}, {body!r})"
    lines = (
        textwrap.dedent(source).split("\n")
        if source[:1].isspace()
        else source.split("\n")
    )
    while True:
        try:
            tree = compile("\n".join(lines), name, "exec", ast.PyCF_ONLY_AST | AWAIT)
            return Placed().visit(tree) if "__file__" in source else tree
        except SyntaxError as error:
            index = (error.lineno or 0) - 1
            escape = ESCAPE.match(lines[index]) if 0 <= index < len(lines) else None
            if escape is None:
                raise
            lines[index] = escape.group(1) + translate(escape.group(2).strip())


def translate(line: str) -> str:
    if line.startswith("!"):
        return f"__coppice__.shell({line[1:]!r})"
    magic, _, rest = line[1:].partition(" ")
    return (
        rest.strip()
        if magic == "time"
        else f"__coppice__.magic({magic!r}, {rest.strip()!r})"
    )


class Placed(ast.NodeTransformer):
    """Gives a script a `__file__`. A real one would have `multiprocessing` look for that file."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id != "__file__" or not isinstance(node.ctx, ast.Load):
            return node
        default = os.path.abspath("cell.py")
        found = ast.parse(f"globals().get('__file__', {default!r})", mode="eval").body
        for part in ast.walk(found):
            ast.copy_location(part, node)
        return found


def shell(command: str) -> None:
    bash = "/bin/bash" if os.path.exists("/bin/bash") else None
    subprocess.call(command, shell=True, executable=bash)


def magic(name: str, argument: str) -> None:
    if name == "pip":
        shell(f"{shlex.quote(sys.executable)} -m pip {argument}")
    elif name == "cd":
        os.chdir(os.path.expanduser("".join(shlex.split(argument)) or "~"))
    elif name == "env" and "=" in argument:
        variable, _, value = argument.partition("=")
        os.environ[variable.strip()] = value.strip()
    elif name not in IGNORED:
        raise SyntaxError(f"cells have no magic %{name}")


def cell_magic(line: str, body: str) -> None:
    name, _, argument = line.partition(" ")
    if name in ("bash", "sh"):
        subprocess.run([name, "-s"], input=body.encode(), check=True)
    elif name == "writefile":
        with open(argument.strip(), "w") as file:
            file.write(body)
    else:
        raise SyntaxError(f"cells have no magic %%{name}")
