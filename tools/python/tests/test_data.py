"""Volumes, mounts and secrets, as the SDK spells them."""

import os
from pathlib import Path

import pytest

from coppice_vm import Conflict, Monitor, Sandbox


def test_a_sandbox_has_its_volume_its_folder_and_its_secrets_placeholder():
    monitor = Monitor()
    folder = Path(os.environ["COPPICE_HOME"], "input")  # The lab sees it.
    folder.mkdir()
    folder.joinpath("input").write_text("from the host")
    assert monitor.create_volume("results", size="1G").size_mib == 1024
    secret = monitor.set_secret("API_KEY", "sk-0123456789", hosts="api.example.com")
    given = {"volumes": {"results": "/out"}, "mounts": {folder: "/in"}, "secrets": "API_KEY"}
    with Sandbox.create(**given) as box:
        box.run('cp /in/input /out/a; echo " $API_KEY" >/out/b')
        assert [volume.writer for volume in monitor.volumes()] == [box.id]
        with pytest.raises(Conflict):
            monitor.delete_volume("results")
    with Sandbox.create(volumes={"results": "/in:ro"}) as box:
        assert box.run("cat /in/*").stdout == f"from the host {secret.placeholder}\n"
    monitor.delete_volume("results")
    monitor.delete_secret("API_KEY")
    assert monitor.volumes() == monitor.secrets() == []
