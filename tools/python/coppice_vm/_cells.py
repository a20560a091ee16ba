"""A cell whose output is heard while it runs."""

import codecs
import json
from collections.abc import Callable
from contextlib import closing
from typing import Literal

from ._connection import Connection, Frame, ending
from ._encoding import code_result, display
from ._values import CodeResult, Display, Output

OnOutput = Callable[[Output], object]
OnDisplay = Callable[[Display], object]


async def follow(
    connection: Connection, on_output: OnOutput | None, on_display: OnDisplay | None
) -> CodeResult:
    """If a callback raises, the connection closes, which interrupts the cell."""
    decoder = codecs.getincrementaldecoder("utf-8")
    decoders = {"stdout": decoder("replace"), "stderr": decoder("replace")}
    texts: dict[str, list[str]] = {"stdout": [], "stderr": []}
    with closing(connection):
        while True:
            kind, payload = await connection.frame()
            if kind == Frame.END:
                break
            if kind == Frame.DISPLAY and on_display:
                on_display(display(json.loads(payload)))
            elif kind in (Frame.STDOUT, Frame.STDERR):
                source: Literal["stdout", "stderr"] = "stdout" if kind == Frame.STDOUT else "stderr"
                texts[source].append(decoders[source].decode(payload))
                if on_output:
                    on_output(Output(source, payload, texts[source][-1]))
    whole = {name: "".join(texts[name]) + decoders[name].decode(b"", final=True) for name in texts}
    return code_result(ending(payload) | whole)
