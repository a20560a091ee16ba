"""A jailed monitor with seccomp on, which shares nothing with the SDK but a socket."""

import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest
from support import BUILT, CHECKOUT, PACKAGE, PATIENCE, eventually

from coppice_vm import Monitor, NotFound, Sandbox

BUSYBOX = Path("/bin/busybox")


def tar(members):
    """Each member is a file's bytes, a link's target, or None for a folder."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, member in members.items():
            header = tarfile.TarInfo(name)
            header.mode = 0o755
            if isinstance(member, bytes):
                header.size = len(member)
            elif member:
                header.type, header.linkname = tarfile.SYMTYPE, member
            else:
                header.type, header.uid = tarfile.DIRTYPE, 1234
            archive.addfile(header, io.BytesIO(member) if header.size else None)
    return out.getvalue()


def import_image(name, folder):
    """BusyBox, as `docker save` would write it."""
    links = {f"bin/{applet}": "busybox" for applet in ("sh", "id", "httpd")}
    layer = tar({"bin": None, "app": None, "bin/busybox": BUSYBOX.read_bytes(), **links})
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": ["PATH=/bin", "WHOSE=ours"], "WorkingDir": "/app", "User": "1234"},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [f"{name}:latest"], "Layers": ["layer.tar"]}]
    files = {"config.json": config, "manifest.json": manifest}
    saved = folder / "saved.tar"
    saved.write_bytes(
        tar({n: json.dumps(f).encode() for n, f in files.items()} | {"layer.tar": layer})
    )
    subprocess.run([BUILT / "coppice", "image", "import", saved, "--name", name], check=True)


@pytest.fixture(scope="module")
def jail(tmp_path_factory):
    """Its socket."""
    folder = tmp_path_factory.mktemp("jail")
    home, lab = Path(os.environ["COPPICE_HOME"]), CHECKOUT / "tools/lab"
    # The jail maps the default image's golden snapshot. It builds the other's itself.
    Sandbox.create().delete()
    import_image("tiny", folder)
    busybox = shutil.copy(BUSYBOX, home)
    golden = Path(os.environ["COPPICE_CACHE"], "golden")
    emulated = subprocess.run([lab, "needed"]).returncode == 0
    if emulated:
        as_root = [lab, "run", "--", "env", "COPPICE_TIME_SCALE=10"]
    else:
        as_root = ["sudo", "--"] if os.geteuid() else []
    command = [*as_root, PACKAGE / "tests/jail", str(os.getuid()), home / "images", golden, busybox]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as script:
        path = script.stdout.readline().strip()
        assert path, "the jail did not start"
        if emulated:
            subprocess.run([lab, "forward", folder / "api.sock", path], check=True)
            path = folder / "api.sock"
        assert Monitor(path).sandboxes() == []
        script.stdin.write("\n")
        assert script.stdout.readline().split() == ["Seccomp:", "2", "Uid:", *["61001"] * 4]
        yield path


def test_an_imported_image_runs_with_its_own_settings_and_serves_a_port(jail, tmp_path):
    images = {image.name: image.error for image in Monitor(jail).images()}
    assert images["default"] is None and images["tiny"] is None
    with Sandbox.create("tiny", memory=128, socket=jail) as box:
        assert box.run("echo $WHOSE $PWD $(id -u)").stdout == "ours /app 1234\n"
        tmp_path.joinpath("index.html").write_text("from the host")
        box.upload(tmp_path, "site")
        box.run(["httpd", "-p", "8080", "-h", "site"], check=True)
        box.suspend()
        with box.forward(8080) as port:
            with socket.create_connection((port.host, port.port), PATIENCE) as peer:
                peer.sendall(b"GET / HTTP/1.0\r\n\r\n")
                assert peer.makefile("rb").read().endswith(b"\r\n\r\nfrom the host")


def fetch(box, host):
    """The name of the server that answered, if any did."""
    script = 'exec 3<>"/dev/tcp/$0/80" && printf "GET / HTTP/1.0\r\n\r\n" >&3 && cat <&3'
    reply = box.run(["bash", "-c", script, host], timeout=PATIENCE)
    assert not reply.timed_out
    return reply.stdout.split()[-1] if reply.stdout else None


def test_only_listed_hosts_are_reached_and_the_rest_are_audited(jail):
    with Sandbox.create(socket=jail) as closed:
        assert (closed.info().network, fetch(closed, "10.99.0.1")) == ("none", None)
    with Sandbox.create(network=["listed.test"], socket=jail) as box:
        assert fetch(box, "listed.test") == "listed.test"
        assert (fetch(box, "other.test"), fetch(box, "10.99.0.2")) == (None, None)
        with box.fork()[0] as fork:
            assert fetch(fork, "listed.test") == "listed.test"

        before = box.checkpoint()
        box.set_network(["10.99.0.2:80"])
        box.rollback(before)
        assert box.info().network == ["10.99.0.2:80"]
        assert (fetch(box, "10.99.0.2"), fetch(box, "10.99.0.1")) == ("other.test", None)
    denied = {("dns", "other.test"), ("network", "10.99.0.2:80"), ("network", "10.99.0.1:80")}
    eventually(lambda: denied <= {(entry.denied, entry.target) for entry in box.audit()})


def test_tools_run_and_one_that_the_policy_lacks_is_audited(jail):
    with Sandbox.create(name="tooled", socket=jail) as box:
        result = box.tool("regex", {"pattern": "o+", "text": "foo", "replace": "ee"}, check=True)
        assert (result.stdout.strip(), result.tier) == ("fee", "wasm")
        with pytest.raises(NotFound):
            box.tool("shell")
    (entry,) = Monitor(jail).audit(limit=1)
    assert (entry.sandbox, entry.sandbox_name, entry.target) == (box.id, "tooled", "shell")
