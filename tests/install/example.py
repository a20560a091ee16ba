"""The SDK's first example, with a look at each step. It starts the monitor by itself."""

from coppice_vm import Sandbox

with Sandbox.create() as box:
    box.run_code("x = 1")
    before = box.checkpoint()
    assert box.run("rm -rf /usr/bin; false", atomic=True).rolled_back
    box.run_code("x = 2")
    a, b = box.fork(2)
    box.rollback(before)
    assert [each.run_code("x").value for each in (box, a, b)] == ["1", "2", "2"]
