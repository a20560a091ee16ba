"""Drains, upgrades, and memory that comes from the registry."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fleets import NODES, run, sandbox, say
from loads import Load
from support import eventually, program

from coppice_vm import NotFound, Sandbox

MIB = 1 << 20


def test_a_drain_keeps_ids_names_memory_and_checkpoints_and_fails_no_call(fleet):
    node = NODES[0]
    box = fleet.on(node, labels={"kept": "yes"})
    say(box, "dirty 2000 1 1")
    first = say(box, "sum")
    box.checkpoint(name="first")
    say(box, "dirty 2000 2 2")
    second = say(box, "sum")
    box.checkpoint()
    say(box, "dirty 20 3 3")
    (named,) = box.fork(name="named", suspended=True, detached=True)
    third = say(box, "sum")
    gone = fleet.on(node)
    orphan = gone.checkpoint(name="orphan")
    gone.delete()

    with Load([fleet.on(node), fleet.on(node), sandbox()]) as load:
        fleet.drain(node)
    assert load.errors == []
    assert fleet.state_of(node) == "drained"
    assert node not in {info.node for info in fleet.monitor.sandboxes()}
    assert node not in {sandbox().info().node for _ in range(4)}

    assert (box.info().state, box.info().labels) == ("running", {"kept": "yes"})
    assert (Sandbox.connect("named").id, named.info().state) == (named.id, "suspended")
    assert say(named, "sum") == say(box, "sum") == third
    box.rollback()
    assert say(box, "sum") == second
    box.rollback("first")
    assert say(box, "sum") == first
    assert sandbox(snapshot="orphan").info().snapshot == orphan.id


def test_moving_a_sandbox_10_mib_from_a_shared_snapshot_sends_under_15_mib(fleet):
    maker = sandbox()
    say(maker, "fill")
    maker.checkpoint(name="filled")
    maker.delete()
    for node in NODES:
        say(fleet.on(node, snapshot="filled"), "sum")
    box, *others = [Sandbox.connect(info.id) for info in fleet.monitor.sandboxes()]
    for other in others:
        other.delete()
    fleet.await_copies()
    say(box, "dirty 2560 1 1")
    state = say(box, "sum")

    def traffic():
        return [
            fleet.metric(f"coppice_node_registry_{way}") for way in ["sent", "received"]
        ]

    before = traffic()
    fleet.drain(box.info().node)
    assert say(box, "sum") == state
    sent, received = [(now - then) / MIB for now, then in zip(traffic(), before)]
    print(f"a move sent {sent:.2f} MiB and received {received:.2f}")
    assert 10 <= sent < 15
    assert received < 15


def test_a_drain_ends_a_call_only_when_its_patience_has_run_out(fleet):
    box = sandbox()
    node = box.info().node
    with ThreadPoolExecutor() as pool:
        short = pool.submit(say, box, "sleep 6000000000")
        time.sleep(0.3)
        fleet.drain(node)
        assert short.result() == "ok"
        run("coppice", "node", "uncordon", node)
        endless = pool.submit(say, box, "sleep 60000000000000")
        time.sleep(0.3)
        fleet.drain(box.info().node)
        assert endless.exception() is not None
    assert say(box, "echo moved") == "moved"


def test_an_upgrade_replaces_every_pod_and_fails_no_call(fleet):
    with Load([sandbox() for _ in range(3)]) as load:
        stores = {node["store"] for node in fleet.nodes()}
        run("kubectl", "rollout", "restart", "statefulset/coppice-node")
        run("kubectl", "rollout", "status", "statefulset/coppice-node", "--timeout=5m")
    assert load.errors == []
    assert {node["store"] for node in fleet.nodes()} == stores


def test_a_guest_waits_for_a_registry_that_is_away(fleet):
    box = sandbox()
    say(box, "fill")
    state = say(box, "sum")
    box.suspend()
    fleet.drain(box.info().node)
    assert say(box, "echo awake") == "awake"
    fleet.break_("kill", "registry")
    with ThreadPoolExecutor() as pool:
        summed = pool.submit(say, box, "sum")
        # Twice as long as a guest may be silent.
        time.sleep(12)
        assert not summed.done()
        fleet.mend("registry")
        assert summed.result() == state


@pytest.mark.long
def test_a_lease_outlasts_a_move_and_ends_with_its_program(fleet):
    with program("print(Sandbox.create().id); input()") as process:
        box = Sandbox.connect(process.stdout.readline().strip())
        fleet.drain(box.info().node)
        assert box.info().leased
        assert say(box, "echo here") == "here"

    def is_gone():
        try:
            return not box.info()
        except NotFound:
            return True

    eventually(is_gone)
