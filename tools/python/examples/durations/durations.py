"""The project that best_of_n.py mends. It has bugs, and its tests show them."""

import re

UNITS = {"h": 3600, "m": 60, "s": 1}


def seconds(text: str) -> int:
    found = re.match(r"(\d+)([hms])", text)
    if not found:
        raise ValueError(text)
    return int(found[1]) * UNITS[found[2]]
