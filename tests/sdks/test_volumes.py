"""Volumes, through E2B's Python package."""

import os

import pytest
from conftest import PATIENCE, PATIENT
from e2b import (
    AuthenticationException,
    NotFoundException,
    Sandbox,
    SandboxException,
    Volume,
    VolumeException,
)

WAIT = {"request_timeout": PATIENCE}


def test_a_volume_carries_files_to_a_sandbox_and_back():
    volume = Volume.create("data")
    written = volume.write_file("/in/é &.txt", "there", force=True, **WAIT)
    assert (written.path, written.size, written.uid) == ("/in/é &.txt", 5, 1000)

    with Sandbox.create(volume_mounts={"/mnt/data": volume}, **PATIENT) as box:
        script = "echo $(<in/é*) and back >out; ln -s /etc/passwd link"
        box.commands.run(script, cwd="/mnt/data", timeout=PATIENCE)
        assert [it.name for it in volume.list("/", **WAIT)] == ["in", "link", "out"]
        # The volume's token opens nothing else of the sandbox.
        for path in ("/link", "/../../etc/passwd"):
            with pytest.raises(NotFoundException):
                volume.read_file(path, **WAIT)
        with pytest.raises(SandboxException, match="409"):
            Sandbox.create(volume_mounts={"/mnt/data": "data"}, **PATIENT)

    assert Volume.connect("data").read_file("/out", **WAIT) == "there and back\n"
    assert Volume.get_info("data").domain.startswith("localhost:")
    assert [it.name for it in Volume.list()] == ["data"]
    assert Volume.destroy("data", **WAIT) and not Volume.destroy("data")


@pytest.mark.long
def test_a_volumes_files_are_made_changed_and_removed_with_no_sandbox(gateway):
    volume = Volume.create("files")
    made = volume.make_dir("/a/b", mode=0o700, uid=7, force=True, **WAIT)
    assert (made.type, made.mode, made.uid) == ("directory", 0o700, 7)
    contents = os.urandom(8 << 20)
    volume.write_file("/a/b/big", contents, **WAIT)
    with pytest.raises(VolumeException, match="exists already"):
        volume.write_file("/a/b/big", "other", **WAIT)
    assert b"".join(volume.read_file("/a/b/big", "stream", **WAIT)) == contents
    assert volume.update_metadata("/a/b/big", mode=0o600, **WAIT).mode == 0o600
    listed = volume.list("/a", depth=2, **WAIT)
    assert [it.path for it in listed] == ["/a/b", "/a/b/big"]
    volume.remove("/a", **WAIT)
    assert not volume.exists("/a", **WAIT)

    other = Volume.create("other")
    with pytest.raises(AuthenticationException):
        volume.list("/", token=other.token)
    assert Volume.destroy("files", **WAIT) and Volume.destroy("other")
    left = gateway.request("GET", "/v1/sandboxes?label=coppice=volume").json()
    assert left["sandboxes"] == []


@pytest.mark.long
def test_a_fork_has_a_private_copy_and_a_paused_writer_keeps_the_volume():
    volume = Volume.create("forked")
    with Sandbox.create(volume_mounts={"/data": volume}, **PATIENT) as box:
        assert box.get_info().volume_mounts == [{"name": "forked", "path": "/data"}]
        volume.write_file("/notes", "parent", **WAIT)
        with box.fork()[0] as fork:
            assert fork.files.read("/data/notes") == "parent"
            fork.files.write("/data/notes", "fork")
        box.pause()
        with pytest.raises(VolumeException, match="paused"):
            volume.read_file("/notes", **WAIT)
    assert volume.read_file("/notes", **WAIT) == "parent"
    assert Volume.destroy("forked", **WAIT)


@pytest.mark.long
def test_a_volumes_token_reaches_only_that_volume_while_it_is_mounted():
    outer, inner = Volume.create("outer"), Volume.create("inner")
    mounts = {"/data": outer, "/data/private": inner}
    with Sandbox.create(volume_mounts=mounts, **PATIENT) as box:
        inner.write_file("/notes", "inner", **WAIT)
        assert outer.list("/private", **WAIT) == []
        assert box.files.read("/data/private/notes") == "inner"
        box.commands.run("umount /data/private", user="root", timeout=PATIENCE)
        with pytest.raises(VolumeException, match="unmounted"):
            inner.write_file("/lost", "nowhere", **WAIT)
    assert [it.name for it in inner.list("/", **WAIT)] == ["notes"]
    assert Volume.destroy("outer", **WAIT) and Volume.destroy("inner", **WAIT)
