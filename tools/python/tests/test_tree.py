"""Checkpoints, forks and transactions. The probe's `state` starts with the last value written."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from coppice_vm import (
    AsyncSandbox,
    BadRequest,
    CallFailed,
    Conflict,
    InterruptedByRollback,
    NotFound,
    Sandbox,
)

FOREVER = f"sleep {1 << 50}"


@pytest.fixture
def box(probe):
    with Sandbox.create() as sandbox:
        put(sandbox, 1)
        yield sandbox


def put(box, value):
    return box.run(f"dirty 4 1 {value}", check=True)


def get(box):
    return int(box.run("state", check=True).stdout.split()[0])


def test_a_rollback_goes_to_a_checkpoint_by_value_id_or_name(box):
    one = box.checkpoint("one", labels={"step": "1"})
    put(box, 2)
    two = box.checkpoint()
    for target, value in [(one, 1), (two.id, 2), ("one", 1), (None, 1)]:
        put(box, 9)
        assert box.rollback(target).pages > 0
        assert get(box) == value
    tree = box.tree()
    (golden,) = tree.children(None)
    (first,) = tree.children(golden)
    assert (first.id, first.name, first.labels) == (one.id, "one", {"step": "1"})
    assert [snapshot.id for snapshot in tree.children(one)] == [two.id]
    assert [(sandbox.id, sandbox.snapshot) for sandbox in tree.sandboxes] == [(box.id, one.id)]


def test_forks_go_their_own_ways(box):
    a, b = box.fork(2)
    put(a, 2)
    assert [get(box), get(a), get(b)] == [1, 2, 1]


def test_a_suspended_sandbox_wakes_at_its_next_call(box):
    box.suspend()
    assert box.info().state == "suspended"
    assert get(box) == 1


def test_a_persisted_snapshot_survives_a_killed_monitor(probe, box):
    saved = box.checkpoint(persist=True)
    probe.stop(signal.SIGKILL)
    probe.start()
    assert get(Sandbox.create(snapshot=saved)) == 1


def test_a_sandbox_has_the_shape_that_was_asked_for(probe):
    info = Sandbox.create("default", cpus=2, memory="0.0625 GiB", name="box", ttl=3600).info()
    assert (info.vcpus, info.memory_mib, info.name, info.image) == (2, 64, "box", "default")
    assert 0 < info.expires_in_ms <= 3_600_000
    assert [(image.name, image.memory_mib) for image in probe.monitor.images()] == [("default", 32)]


@pytest.mark.parametrize("size", ["", "2K", "-1", "0", "0.5", "1e3", "2 G B", True])
def test_a_size_that_is_none_is_refused(size):
    with pytest.raises(ValueError, match="whole number of MiB"):
        Sandbox.create(memory=size)


def test_each_refusal_has_its_class_and_its_cause(box):
    box.checkpoint("taken")
    with pytest.raises(Conflict, match="taken"):
        box.checkpoint("taken")
    with pytest.raises(BadRequest, match="at least 1"):
        box.fork(0)
    with pytest.raises(NotFound, match="absent"):
        Sandbox.create("absent")
    for name in ["a/b?c d%2F", "..", "x\r\nHost: y", "é"]:
        with pytest.raises(NotFound, match="no sandbox"):
            Sandbox.connect(name)
    with pytest.raises(ValueError, match="empty"):
        Sandbox.connect("")
    with pytest.raises(ValueError, match="seconds"):
        box.run("state", timeout=float("nan"))


def test_a_rollback_interrupts_the_call_under_way(box):
    box.checkpoint()
    with box.stream(f"print 999; {FOREVER}") as stream:
        next(stream)
        box.rollback()
        with pytest.raises(InterruptedByRollback):
            stream.wait()


def test_a_transaction_that_succeeds_is_kept_and_leaves_no_snapshot(box):
    before = box.tree().snapshots
    with box.transaction() as transaction:
        put(box, 2)
    assert (get(box), transaction.rolled_back, transaction.failure) == (2, False, None)
    assert [s.id for s in box.tree().snapshots] == [s.id for s in before]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_transaction_that_raises_is_undone(box, error):
    with pytest.raises(error), box.transaction() as transaction:
        put(box, 2)
        box.checkpoint()
        raise error
    assert (get(box), transaction.rolled_back) == (1, True)


def refused(box):
    with pytest.raises(BadRequest):
        box.run([])


@pytest.mark.parametrize(
    "fail",
    [
        lambda box: box.run("nonsense"),
        lambda box: box.run("nonsense", atomic=True),
        lambda box: box.run(FOREVER, timeout=0.05),
        lambda box: list(box.stream("nonsense")),
        refused,
    ],
)
def test_any_failed_call_undoes_its_whole_transaction(box, fail):
    with box.transaction() as transaction:
        put(box, 2)
        fail(box)
        put(box, 3)
    assert (get(box), transaction.rolled_back) == (1, True)
    assert isinstance(transaction.failure, CallFailed | BadRequest)


def test_a_transaction_inside_another_is_undone_alone_or_with_it(box):
    with box.transaction():
        put(box, 2)
        with box.transaction():
            put(box, 3)
            box.run("nonsense")
    assert get(box) == 2
    with box.transaction():
        with box.transaction():
            put(box, 4)
        box.run("nonsense")
    assert get(box) == 2


def test_transactions_do_not_change_where_a_plain_rollback_goes(box):
    box.checkpoint()
    for value in (2, 3):
        with box.transaction():
            put(box, value)
    box.rollback()
    assert get(box) == 1

    put(box, 4)
    box.fork()[0].delete()
    with box.transaction():
        box.run("nonsense")
    put(box, 5)
    Sandbox.connect(box.id).rollback()
    assert get(box) == 1


def test_a_call_that_is_cut_short_undoes_its_transaction(box):
    with box.transaction() as transaction:
        put(box, 2)
        box.stream(FOREVER).close()
    assert (get(box), transaction.rolled_back) == (1, True)


def test_a_second_threads_transaction_is_refused(box):
    with box.transaction() as first, ThreadPoolExecutor() as pool:
        with pytest.raises(Conflict, match="another thread"):
            pool.submit(box.transaction().__enter__).result()
        put(box, 2)
    assert (get(box), first.rolled_back) == (2, False)


async def test_a_cancelled_transaction_is_undone_before_the_task_goes_on(probe):
    with anyio.CancelScope() as scope:
        async with AsyncSandbox.create(detached=True) as box, box.transaction() as transaction:
            await box.run("dirty 4 1 2")
            # From here on, every wait is cancelled.
            asyncio.get_running_loop().call_later(0.1, scope.cancel)
            await box.run(FOREVER)
    assert transaction.rolled_back
    assert (await box.run("state")).stdout.startswith("0 ")


def test_a_checkpoint_that_the_program_holds_outlasts_its_fork(box):
    with box.fork()[0] as fork:
        put(fork, 7)
        best = fork.checkpoint()
    box.rollback(best)
    assert get(box) == 7
