"""docs/openapi.yaml against the server: every operation, its replies, and its requests' fields."""

import http.client
import json
import re
import socket

import jsonschema
import yaml
from support import CHECKOUT

SPEC = yaml.safe_load(CHECKOUT.joinpath("docs/openapi.yaml").read_text())
OPERATIONS = {
    operation["operationId"]: (method.upper(), path, operation)
    for path, methods in SPEC["paths"].items()
    for method, operation in methods.items()
    if method != "parameters"
}


def resolve(item):
    while "$ref" in item:
        *_, kind, name = item["$ref"].split("/")
        item = SPEC["components"][kind][name]
    return item


def schema_of(described):
    return resolve(described).get("content", {}).get("application/json", {}).get("schema")


def assert_all_described(value, schema):
    schema = resolve(schema)
    if isinstance(value, list):
        for item in value:
            assert_all_described(item, schema.get("items", {}))
    elif isinstance(value, dict) and "properties" in schema:
        parts = [schema, *map(resolve, schema.get("allOf", []))]
        fields = {name: field for part in parts for name, field in part["properties"].items()}
        for name, field in value.items():
            assert_all_described(field, fields[name])


class Api:
    def __init__(self, address):
        self.address, self.used = address, set()

    def call(self, name, /, body=None, query="", status=None, **parameters):
        method, path, operation = OPERATIONS[name]
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(self.address))
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path.format(**parameters) + query, data)
        with connection.getresponse() as response:
            reply, responses = response.read(), operation["responses"]
        connection.close()
        assert response.status == status if status else str(response.status) in responses, reply
        self.used.add(name)
        if schema := schema_of(responses.get(str(response.status), responses["default"])):
            reply = json.loads(reply)
            jsonschema.validate(reply, schema | {"components": SPEC["components"]})
            assert_all_described(reply, schema)
        return reply


def test_every_operation_answers_as_it_is_described(box, tmp_path, request):
    tmp_path.joinpath("linux").symlink_to(box.monitor.socket)
    linux, on = Api(tmp_path / "linux"), {"id": box.id}
    linux.call("exec", {"command": "true"}, **on)
    linux.call("runCode", {"code": "1 / 0"}, **on)
    linux.call("callTool", {"query": ".", "json": 1}, **on, name="json")
    linux.call("writeFile", b"a", "?path=a", **on)
    linux.call("readFile", None, "?path=a", **on)
    for name in "statFile removeFile".split():
        linux.call(name, None, "?path=a", **on)
    linux.call("listFiles", None, "?path=/", **on)
    for name in "diff patch".split():
        linux.call(name, {"to": box.id, "path": "/etc/apt"})
    linux.call("waitForPort", {"timeout_ms": 0}, status=409, **on, port=1)
    process = on | {"process": linux.call("startProcess", {"command": "sleep 999"}, **on)["id"]}
    linux.call("listProcesses", **on)
    linux.call("attach", {"timeout_ms": 0}, **process)
    linux.call("readLogs", **process)
    linux.call("signalProcess", {"signal": 19}, **process)
    linux.call("removeProcess", **process)
    linux.call("connect", status=400, **on, port=1)
    linux.call("listBases")

    probe = request.getfixturevalue("probe")
    tmp_path.joinpath("probe").symlink_to(probe.socket)
    api = Api(tmp_path / "probe")
    on = {"id": api.call("createSandbox", {"name": "box", "ttl_ms": 10**6})["id"]}
    saved = {"id": api.call("checkpoint", {"name": "saved"}, **on)["id"]}
    for name in "getSandbox rollback fork verify console suspend detach".split():
        api.call(name, **on)
    for name in "getSnapshot persist".split():
        api.call(name, **saved)
    api.call("updateSandbox", {"labels": {"a": "1", "b": None}, "keep": True}, **on)
    api.call("adopt", {"fork": api.call("fork", **on)["sandboxes"][0]}, **on)
    api.call("findSnapshot", **on, name="saved")
    api.call("setNetwork", {"network": ["a.example"]}, **on)
    api.call("callTool", status=404, **on, name="absent")
    api.call("exportDrive", {"path": "a"}, status=404, **on, drive="absent")
    layers = [layer["id"] for layer in api.call("listLayers", **saved)["layers"]]
    api.call("getLayer", layer=layers[0])
    api.call(
        "stageLayer", api.call("readLayer", layer=layers[0], offset=0), layer="0" * 32, offset=0
    )
    api.call("importSnapshot", {"layers": layers[:1], "name": "copy"})
    api.call("findBase", status=404, digest="0" * 64)
    for name in "listSandboxes listSnapshots listImages readAudit lease metrics".split():
        api.call(name)
    for name in "storeUsage checkStore inventory".split():
        api.call(name)
    api.call("wake", **on)
    api.call("supply", status=400)

    api.call("createVolume", {"name": "data"})
    api.call("setSecret", {"value": "a", "hosts": ["a.example"]}, name="data")
    for name in "listVolumes getVolume deleteVolume listSecrets deleteSecret".split():
        api.call(name, name="data")

    # The server lists the fields that it takes, when it is given another.
    others = {"process": 1, "drive": "a", "port": 1, "name": "a"}
    for name, (_, _, operation) in OPERATIONS.items():
        if schema := schema_of(operation.get("requestBody", {})):
            fault = api.call(name, {"?": 1}, status=400, **on, **others)
            taken = set(re.findall(r"`(\w+)`", fault["fault_message"]))
            assert taken == set(resolve(schema)["properties"]), name

    api.call("deleteSnapshot", **saved)
    api.call("deleteSandbox", **on)
    api.call("shutdown")
    assert api.used | linux.used == set(OPERATIONS)
