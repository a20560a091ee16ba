"""A component for componentize-py to build: it evaluates its input as a Python expression."""

import socket

import wit_world
from componentize_py_types import Err
from wit_world.imports import outgoing_handler, types
from wit_world.imports.sandbox_filesystem import ReadOnlyFile

# Made while the component is built, so it is part of the pre-initialised memory.
notes = ["built"]


def get(authority, tls=False):
    request = types.OutgoingRequest(types.Fields())
    request.set_scheme(types.Scheme_Https() if tls else types.Scheme_Http())
    request.set_authority(authority)
    request.set_path_with_query("/page?secret")
    pending = outgoing_handler.handle(request, None)
    with pending.subscribe() as ready:
        ready.block()
    response = pending.get().value.value
    if not isinstance(response, types.IncomingResponse):
        return type(response).__name__
    body = response.consume()
    with body.stream() as stream:
        return f"{response.status()} {stream.blocking_read(1024).decode()}"


class WitWorld(wit_world.WitWorld):
    def run_execution(self, script):
        names = {"File": ReadOnlyFile, "get": get, "notes": notes, "socket": socket}
        try:
            return str(eval(script, names))
        except Exception as error:
            raise Err(repr(error)) from None
