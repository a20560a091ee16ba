"""Which of a folder's files take part in a copy, by git's rules, and what a mirror deletes."""

import codecs
import errno
import os
import re
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial

# A path from the top of the folder, as its names.
Steps = tuple[str, ...]

_GIT = ".git"
_LONGEST_GITIGNORE = 4 << 20
_CLASSES = {
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:space:]": " \t",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9A-Fa-f",
}


class _Pattern:
    """One line of a .gitignore."""

    def __init__(self, line: str) -> None:
        self.keeps = line.startswith("!")
        line = line.removeprefix("!")
        self._only_folders = line.endswith("/")
        line = line.removesuffix("/")
        parts = line.removeprefix("/").split("/") if "/" in line else ["**", line]
        # At the end, `**` is all that a folder holds, and not the folder.
        self._parts = [_for_fnmatch(part) for part in parts] + ["*"] * (parts[-1] == "**")

    def matches(self, path: Steps, is_folder: bool) -> bool:
        # How many of the path's names the parts so far can stand for.
        taken = {0}
        for part in self._parts:
            if part == "**" and taken:
                taken = set(range(min(taken), len(path) + 1))
            else:
                taken = {n + 1 for n in taken if n < len(path) and fnmatchcase(path[n], part)}
        return len(path) in taken and (is_folder or not self._only_folders)


def _for_fnmatch(part: str) -> str:
    def translate(found: re.Match[str]) -> str:
        if found[1]:
            return f"[{found[1]}]" if found[1] in "*?[" else found[1]
        return "[!" if found[0] == "[^" else _CLASSES.get(found[0], found[0])

    return re.sub(r"\\(.)|\[\^|\[:\w+:\]", translate, part)


def _parse(lines: Iterable[str]) -> list[_Pattern]:
    def trim(line: str) -> str:
        trimmed = line.rstrip(" ")
        return line[: len(trimmed) + 1] if trimmed.endswith("\\") else trimmed

    trimmed = (trim(line.removesuffix("\r")) for line in lines)
    return [_Pattern(line) for line in trimmed if line and not line.startswith("#")]


class Filter:
    """Judges the paths below `root`, in any order."""

    def __init__(self, root: str, exclude: Sequence[str], gitignore: bool) -> None:
        self._root = root
        self._gitignore = gitignore
        self._excludes = _parse(re.sub(r"^\./", "/", pattern) for pattern in exclude)
        self._patterns: dict[Steps, list[_Pattern]] = {}

    def leaves_out(self, path: Steps, is_folder: bool) -> bool:
        """Whether a line is about this very path. A walk does not enter a folder that is left out."""
        sources = [(0, self._excludes)]
        # A line such as `logs` or `*.pack` is not about the repository's own files.
        if self._gitignore and _GIT not in path:
            sources += [(depth, self._of(path[:depth])) for depth in reversed(range(len(path)))]
        for depth, patterns in sources:
            for pattern in reversed(patterns):
                if pattern.matches(path[depth:], is_folder):
                    return not pattern.keeps
        return False

    def leaves_out_any_part(self, path: Steps, is_folder: bool) -> bool:
        ends = range(1, len(path) + 1)
        return any(self.leaves_out(path[:end], is_folder or end < len(path)) for end in ends)

    def _of(self, folder: Steps) -> list[_Pattern]:
        if folder not in self._patterns:
            path = os.path.join(self._root, *folder, ".gitignore")
            text = b""
            with suppress(OSError):
                if stat.S_ISREG(os.stat(path).st_mode):
                    with open(path, "rb") as file:
                        text = file.read(_LONGEST_GITIGNORE).removeprefix(codecs.BOM_UTF8)
            self._patterns[folder] = _parse(os.fsdecode(text).split("\n"))
        return self._patterns[folder]


class Mirror:
    """Deletes from `root` what an archive lacks, but for what is left out and every .git."""

    def __init__(self, root: str, exclude: Sequence[str], gitignore: bool) -> None:
        self._root = root
        self._filter = partial(Filter, root, exclude, gitignore)
        self._arrived: set[Steps] = set()

    def admit(self, path: Steps, is_folder: bool) -> None:
        """Notes an entry whose folder is a real one, and clears its way of one of another kind."""
        place = os.path.join(self._root, *path)
        if path and os.path.lexists(place) and _is_folder(place) != is_folder:
            self._delete(path, self._filter())
        self._arrived.add(path)

    def delete_the_rest(self) -> None:
        if _is_folder(self._root):
            self._sweep((), self._filter())

    def _sweep(self, folder: Steps, filter: Filter) -> None:
        for name in os.listdir(os.path.join(self._root, *folder)):
            path = (*folder, name)
            if path not in self._arrived:
                self._delete(path, filter)
            elif name != _GIT and _is_folder(os.path.join(self._root, *path)):
                self._sweep(path, filter)

    def _delete(self, path: Steps, filter: Filter) -> None:
        place = os.path.join(self._root, *path)
        is_folder = _is_folder(place)
        if path[-1] == _GIT or filter.leaves_out_any_part(path, is_folder):
            return
        if not is_folder:
            return os.unlink(place)
        self._sweep(path, filter)
        try:
            os.rmdir(place)
        except OSError as error:
            # Something in it is spared.
            if error.errno != errno.ENOTEMPTY:
                raise


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
