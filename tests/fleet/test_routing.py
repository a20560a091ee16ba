"""A fleet looks like one monitor."""

import json
import os
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from fleets import NODES, run, sandbox, say
from support import eventually

from coppice_vm import Conflict, Forbidden, Monitor, NotFound, Sandbox


def test_sandboxes_spread_out_and_share_one_golden_snapshot(fleet):
    boxes = [sandbox() for _ in range(9)]
    assert {box.info().node for box in boxes} == set(NODES)
    assert len({box.info().snapshot for box in boxes}) == 1
    assert [info.id for info in fleet.monitor.sandboxes()] == [box.id for box in boxes]
    assert [say(box, "hostname") for box in boxes] == [box.id for box in boxes]


def test_no_call_fork_or_rollback_touches_the_api_server(fleet):
    boxes = [sandbox() for _ in range(3)]
    before = fleet.requests_to_api_server()
    accounts = {request["user"]["username"].split(":")[-1] for request in before}
    assert accounts == {"coppice-node", "coppice-gateway"}
    for box in [*boxes, sandbox()]:
        start = say(box, "state")
        box.checkpoint(name="start")
        say(box, "dirty 10 1 2")
        for fork in box.fork(2):
            fork.delete()
        box.rollback("start")
        assert say(box, "state") == start
    since = fleet.requests_to_api_server()[len(before) :]
    assert [request for request in since if request["verb"] != "watch"] == []


def test_a_name_is_given_once_and_found_from_anywhere(fleet):
    def create(_):
        try:
            return sandbox(name="only").id
        except Conflict:
            return None

    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(create, range(8)))
    assert {Sandbox.connect("only").id for _ in range(6)} == {winner}
    Sandbox.connect("only").delete()
    for gone in ["only", winner]:
        with pytest.raises(NotFound):
            Sandbox.connect(gone)
    assert sandbox(name="only").id != winner


def test_forks_stay_beside_their_parent_until_that_is_full(fleet):
    parent = sandbox()
    say(parent, "dirty 100 1 7")
    state = say(parent, "sum 100 1")
    home = parent.info().node
    assert {fork.info().node for fork in parent.fork(3)} == {home}
    forks = parent.fork(10, ephemeral=True)
    assert [fork.info().node == home for fork in forks] == [True] * 4 + [False] * 6
    assert {say(fork, "sum 100 1") for fork in forks} == {state}

    say(forks[-1], "dirty 100 1 8")
    state = say(forks[-1], "sum 100 1")
    parent.adopt(forks[-1])
    assert say(parent, "sum 100 1") == state


def test_any_node_resumes_any_snapshot_until_it_is_deleted(fleet):
    maker = fleet.on(NODES[0])
    say(maker, "dirty 3000 1 7")
    state = say(maker, "sum")
    checkpoint = maker.checkpoint(name="shared")
    other = fleet.on(NODES[1])
    other.rollback("shared")
    assert say(other, "sum") == state
    assert say(fleet.on(NODES[2], snapshot="shared"), "sum") == state
    assert [it.id for it in fleet.monitor.snapshots() if it.name] == [checkpoint.id]

    fleet.monitor.delete_snapshot("shared")
    with pytest.raises(NotFound):
        sandbox(snapshot=checkpoint.id)
    assert say(other, "sum") == state


def test_a_tenant_sees_only_its_own_and_a_new_key_works_at_every_gateway(fleet):
    home = {"COPPICE_HOME": str(fleet.folder / "operator"), "PATH": os.environ["PATH"]}
    key = run("coppice", "key", "create", "--tenant=other", env=home).strip()
    create = [
        "create",
        "secret",
        "generic",
        "coppice-keys",
        "--dry-run=client",
        "--output=json",
    ]
    secret = run("kubectl", *create, f"--from-file={fleet.folder}/operator/keys")
    run("kubectl", "replace", "--filename=-", input=secret)

    def is_known():
        request = urllib.request.Request(
            f"{fleet.url}/v1/images", headers={"X-API-Key": key}
        )
        try:
            return json.load(urllib.request.urlopen(request))
        except urllib.error.HTTPError:
            return False

    eventually(lambda: all(is_known() for _ in range(10)))
    ours = sandbox(name="same")
    theirs = sandbox(name="same", url=fleet.url, api_key=key)
    assert [it.id for it in Monitor(url=fleet.url, api_key=key).sandboxes()] == [
        theirs.id
    ]
    with pytest.raises(NotFound):
        Sandbox.connect(ours.id, url=fleet.url, api_key=key)
    node = theirs.info().node
    fleet.drain(node)
    assert say(theirs, "hostname") == theirs.id
    assert theirs.info().node != node
    theirs.delete()


def test_a_node_and_a_gateway_answer_only_those_with_the_fleets_certificate(fleet):
    for pod in [NODES[0], fleet.gateways()[0]]:
        path = f"/api/v1/namespaces/coppice/pods/https:{pod}:7781/proxy/fleet/ping"
        with pytest.raises(AssertionError, match="certificate required"):
            run("kubectl", "get", f"--raw={path}")


def test_what_stays_on_one_host_is_refused(fleet):
    with pytest.raises(Forbidden, match="no volumes and no secrets"):
        fleet.monitor.create_volume("data")
    with pytest.raises(NotFound, match="add it to the chart's images"):
        sandbox(image="python:3.13")
