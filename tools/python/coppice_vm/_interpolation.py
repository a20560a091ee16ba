"""The variables of a Compose file, such as `${TAG:-latest}`."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import Any

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_USE = re.compile(
    rf"""\$(?:
        (?P<dollar>\$)
        | (?P<bare>{_NAME})
        | \{{ (?P<name>{_NAME}) (?: (?P<colon>:?) (?P<sign>[-+?]) (?P<word>[^{{}}]*) )? \}}
        | (?P<other>\{{)
    )""",
    re.VERBOSE,
)


def interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    """Fills in the strings of parsed YAML, so that no variable can change its structure."""
    if isinstance(value, dict):
        return {key: interpolate(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [interpolate(item, variables) for item in value]
    if isinstance(value, str):
        return _USE.sub(lambda use: _expand(use, variables), value)
    return value


def _expand(use: re.Match[str], variables: Mapping[str, str]) -> str:
    if use["dollar"]:
        return "$"
    if use["other"]:
        raise ValueError(f"a variable in {use.string!r} is nested or malformed")
    name = use["bare"] or use["name"]
    value = variables.get(name, "")
    is_set = bool(value) if use["colon"] else name in variables
    match use["sign"]:
        case "-" if not is_set:
            return str(interpolate(use["word"], variables))
        case "+":
            return str(interpolate(use["word"], variables)) if is_set else ""
        case "?" if not is_set:
            raise ValueError(f"the variable {name} is required: {use['word']}")
        case None if not is_set:
            logging.getLogger("coppice_vm").warning("the variable %s is not set", name)
    return value
