"""Each part of a fleet is killed or cut off while clients use it."""

import contextlib
import random
import time

import pytest
from fleets import NODES, sandbox, say
from loads import Load
from support import eventually

from coppice_vm import NotFound, Sandbox, StateLost, Unavailable

LONG = pytest.mark.long


def await_progress(load):
    before = load.progress()
    eventually(
        lambda: all(now > then + 3 for now, then in zip(load.progress(), before))
    )


@pytest.mark.parametrize("how", ["kill", pytest.param("cut", marks=LONG)])
@pytest.mark.parametrize("part", ["gateway", "registry", "apiserver"])
def test_calls_and_forks_go_on_without(fleet, part, how):
    name = fleet.gateways()[0] if part == "gateway" else part
    boxes = [fleet.on(node) for node in NODES]
    with Load(boxes) as load:
        fleet.break_(how, name)
        await_progress(load)
        if part == "gateway":
            eventually(lambda: name not in fleet.gateways())
        box = Sandbox.connect(sandbox().id)
        checkpoint = box.checkpoint(name="meanwhile")
        assert say(box.fork(detached=True)[0], "echo forked") == "forked"
        fleet.mend(name)
        await_progress(load)
    assert load.gone + load.losses == []
    assert part == "gateway" or load.errors == []
    eventually(fleet.answers)
    fleet.await_whole()
    fleet.await_copies()
    assert sandbox(snapshot="meanwhile").info().snapshot == checkpoint.id


def test_a_node_that_restarts_has_what_it_had_stored(fleet):
    node = NODES[1]
    box = fleet.on(node)
    say(box, "dirty 100 1 1")
    state = say(box, "sum")
    box.suspend()
    busy = fleet.on(node)
    busy.suspend()
    with Load([busy, fleet.on(NODES[0])]) as load:
        fleet.break_("kill", node)
        fleet.mend(node)
        assert say(box, "sum") == state
        await_progress(load)
    assert load.gone == []
    assert len(load.losses) == 1


def leave_an_estate(fleet, node):
    """Gives a node one of each kind of thing, and returns what checks them once it is lost."""
    resting = fleet.on(node, labels={"kind": "resting"})
    say(resting, "dirty 2000 1 1")
    checkpointed = say(resting, "sum")
    resting.checkpoint(name="kept")
    dropped = resting.checkpoint(name="dropped")
    say(resting, "dirty 100 2 2")
    state = say(resting, "sum")
    woken, deleted = resting.fork(2, suspended=True, detached=True)
    resting.suspend()
    fleet.await_copies()
    say(woken, "dirty 100 3 3")
    deleted.delete()
    fleet.monitor.delete_snapshot(dropped)

    def check():
        # A request can take a connection that is only just closing.
        with contextlib.suppress(Unavailable):
            say(resting, "sum")
        assert say(resting, "sum") == state
        assert resting.info().node != node
        assert resting.info().labels == {"kind": "resting"}
        with pytest.raises(StateLost, match="node was lost"):
            say(woken, "sum")
        assert say(woken, "sum") == state
        resting.rollback("kept")
        assert say(resting, "sum") == checkpointed
        with pytest.raises(NotFound):
            deleted.info()
        assert [it.name for it in fleet.monitor.snapshots() if it.name] == ["kept"]
        return resting, woken

    return check


def test_what_a_node_that_is_gone_had_copied_resumes_elsewhere(fleet):
    node = NODES[2]
    check = leave_an_estate(fleet, node)
    with Load([fleet.on(NODES[0]), fleet.on(NODES[1])]) as load:
        fleet.break_("kill", node)
        fleet.erase(node)
        check()
    assert load.errors == []


def test_a_node_that_was_cut_off_never_serves_a_second_copy(fleet):
    node = NODES[1]
    uncopied = fleet.on(node)
    say(uncopied, "dirty 10 1 9")
    its_state = say(uncopied, "state")
    check = leave_an_estate(fleet, node)
    busy = fleet.on(node)
    busy.suspend()
    fleet.await_copies()
    with Load([busy]) as load:
        fleet.break_("cut", node)
        resting, woken = check()
        with pytest.raises(NotFound):
            uncopied.info()
        woken.delete()
        say(resting, "dirty 10 5 5")
        state = say(resting, "sum")
        await_progress(load)
        fleet.mend(node)
        fleet.await_whole()
    assert (load.gone, len(load.losses)) == ([], 1)

    assert say(uncopied, "state") == its_state
    with pytest.raises(NotFound):
        woken.info()
    count = len(fleet.monitor.sandboxes())
    eventually(lambda: sum(node["sandboxes"] for node in fleet.nodes()) == count)
    assert say(resting, "sum") == state


@LONG
@pytest.mark.parametrize("seed", range(12))
def test_a_fault_in_the_middle_of_a_drain_loses_nothing(fleet, seed):
    choose = random.Random(seed)
    leaving, other = choose.sample(NODES, 2)
    victim = [leaving, other, "registry", "apiserver"][seed % 4]
    how = "cut" if seed % 3 == 0 else "kill"
    parent = fleet.on(leaving)
    states = {}
    for number, box in enumerate(parent.fork(150, suspended=True, detached=True)):
        say(box, f"dirty 50 {number} {number + 1}")
        states[box.id] = say(box, "state")
        box.suspend()
    busy = [fleet.on(leaving), fleet.on(other)]
    for box in busy:
        box.suspend()
    fleet.await_copies()

    def left():
        return sum(info.node == leaving for info in fleet.monitor.sandboxes())

    with Load(busy) as load:
        fleet.cordon(leaving)
        eventually(lambda: left() < len(states) - choose.randrange(1, 30))
        assert left() > len(states) // 3
        fleet.break_(how, victim)
        time.sleep(choose.choice([1, 30]))
        fleet.mend(victim)
        eventually(fleet.answers)
        eventually(
            lambda: fleet.state_of(leaving) == "drained"
            and fleet.state_of(other) == "ready"
        )
    assert load.gone == []
    for id, state in states.items():
        box = Sandbox.connect(id)
        try:
            assert say(box, "state") == state
        except StateLost:
            # A node was lost with the sandbox on its way, and could not know that nothing had changed.
            assert victim in NODES
            assert say(box, "state") == state
    count = len(fleet.monitor.sandboxes())
    eventually(lambda: sum(node["sandboxes"] for node in fleet.nodes()) == count)
