"""Fails if a crate uses one that is not below it, or if the modules of a crate form a cycle.

usage: python3 tests/layers/check.py [CHECKOUT]

A module and its children are one unit, so they may use each other. Siblings may not, at any depth.
docs/architecture.md describes the layers.
"""

from __future__ import annotations

import graphlib
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

# Each crate's folder. A crate may use only those of earlier lines.
LAYERS = [
    ["guest/protocol", "guest/wasm/wire", "vmm/confine"],
    ["guest/archive"],
    ["guest/accounts"],
    ["vmm/api", "guest/init", "guest/envd", "guest/probe", "guest/wasm/runner"],
    ["snapshot", "devices/uplink", "rootfs"],
    ["devices"],
    ["vmm/machine"],
    ["vmm/vm", "snapshot/store"],
    ["vmm"],
    ["vmm/server", "tools/client"],
    ["tools/mcp", "tools/net", "tools/jail", "tools/registry"],
    ["tools/cli", "tools/gateway"],
    ["tools/fleet"],
    ["tools/benchmark"],
    ["tests", "tests/clients", "tests/fuzz"],
]
# The monitor's own crates. What users run reaches them only through the socket.
MONITOR = {"vmm", "vmm/machine", "vmm/server", "vmm/vm", "snapshot/store"}

Module = tuple[str, ...]

NOT_CODE = re.compile(
    r"""//[^\n]*|r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
TESTS = re.compile(r"#\[cfg\(test\)\]\s*mod \w+ \{.*", re.DOTALL)
USE = re.compile(r"\buse\s+([^;]+);")
PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")


def crates(checkout: Path) -> dict[str, list[str]]:
    """Each crate's folder, with those of the crates of ours that it needs outside its tests."""
    manifests = {}
    for pattern in ["*", "*/*", "*/*/*"]:
        for path in checkout.glob(f"{pattern}/Cargo.toml"):
            folder = path.parent.relative_to(checkout).as_posix()
            if not folder.startswith("target/"):
                manifests[folder] = tomllib.loads(path.read_text())
    folders = {
        manifest["package"]["name"]: folder for folder, manifest in manifests.items()
    }
    return {
        folder: [
            folders[name]
            for name in manifest.get("dependencies", {})
            if name in folders
        ]
        for folder, manifest in manifests.items()
    }


def layer_faults(needs: dict[str, list[str]]) -> Iterator[str]:
    height = {folder: index for index, layer in enumerate(LAYERS) for folder in layer}
    for folder, needed in sorted(needs.items()):
        if folder not in height:
            yield f"{folder} is in no layer"
            continue
        for other in needed:
            if height.get(other, 0) >= height[folder]:
                yield f"{folder} uses {other}, which is not below it"
            elif folder.startswith("tools/") and other in MONITOR:
                yield f"{folder} uses {other}, which is inside the monitor"


def expand(tree: str) -> list[str]:
    """The paths of a `use`, in which braces may nest."""
    inner = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if not inner:
        return [path.strip() for path in tree.split(",") if path.strip()]
    flat = ",".join(inner[1] + path for path in expand(inner[2]))
    return expand(tree[: inner.start()] + flat + tree[inner.end() :])


class Crate:
    def __init__(self, source: Path) -> None:
        self.paths: dict[Module, list[str]] = {}
        self.imports: dict[Module, dict[str, str]] = {}
        for file in sorted(source.rglob("*.rs")):
            parts = file.relative_to(source).with_suffix("").parts
            is_parent = parts[-1] == "mod" or parts in [("lib",), ("main",)]
            module = parts[:-1] if is_parent else parts
            if "tests" in module:
                continue
            code = TESTS.sub("", NOT_CODE.sub("", file.read_text()))
            used = [path for tree in USE.findall(code) for path in expand(tree)]
            names = {
                re.split(r"::| as ", path)[-1]: path.split(" as ")[0] for path in used
            }
            names.pop("*", None)
            self.imports.setdefault(module, {}).update(names)
            self.paths.setdefault(module, []).extend(
                [path.split(" as ")[0] for path in used + PATH.findall(code)]
            )

    def resolve(self, module: Module, path: str) -> Module | None:
        """The module that defines what `path` names, if that is in this crate."""
        segments = path.split("::")
        if (
            segments[0] not in ("crate", "super", "self")
            and (*module, segments[0]) not in self.paths
        ):
            return None
        for segment in segments:
            if segment in ("crate", "super"):
                module = module[:-1] if segment == "super" else ()
            elif (*module, segment) in self.paths:
                module = (*module, segment)
            elif imported := self.imports.get(module, {}).get(segment):
                return self.resolve(module, imported) if segment != "self" else module
            elif segment != "self":
                break
        return module

    def cycle(self) -> list[str] | None:
        uses: dict[str, set[str]] = {}
        for module, paths in self.paths.items():
            for other in filter(None, (self.resolve(module, path) for path in paths)):
                differ = (
                    at
                    for at, pair in enumerate(zip(module, other))
                    if pair[0] != pair[1]
                )
                if (depth := next(differ, None)) is not None:
                    user = "::".join(module[: depth + 1])
                    uses.setdefault(user, set()).add("::".join(other[: depth + 1]))
        try:
            graphlib.TopologicalSorter(uses).prepare()
        except graphlib.CycleError as error:
            return list(reversed(error.args[1]))
        return None


def faults(checkout: Path) -> Iterator[str]:
    needs = crates(checkout)
    yield from layer_faults(needs)
    for folder in sorted(needs):
        if cycle := Crate(checkout / folder / "src").cycle():
            yield f"{folder} has a cycle of modules: {' -> '.join(cycle)}"


if __name__ == "__main__":
    found = list(
        faults(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[2])
    )
    sys.exit("\n".join(found) or None)
