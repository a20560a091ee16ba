"""A fleet of Linux guests. With no hardware KVM each node has a lab, and this takes long."""

import os
import re
import subprocess
import sys

import tiny
from fleets import NODES, run, sandbox, say
from support import CHECKOUT, PACKAGE, eventually

GUIDE = CHECKOUT.joinpath("docs/guides/fleet.md").read_text()
# The others start monitors of their own, or need volumes, secrets or the host's folders.
SDK_TESTS = ["calls", "concurrency", "files", "loop", "ports", "tree"]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", GUIDE, re.DOTALL | re.MULTILINE)


def test_the_guide_can_be_followed(fleet, tmp_path):
    """Its release has a namespace of its own, where no pod runs. The rest uses the cluster's."""
    secrets, install, start, drain = blocks("sh")
    tmp_path.joinpath("values.yaml").write_text(blocks("yaml")[0])
    tmp_path.joinpath("config.json").write_text('{"auths": {}}')
    tmp_path.joinpath("tools").symlink_to(CHECKOUT / "tools")
    prelude = """
        openssl req -x509 -newkey ed25519 -nodes -subj /CN=example -keyout key.pem -out chain.pem
        cp "$KUBECONFIG" kubeconfig && export KUBECONFIG=kubeconfig
        kubectl create namespace guide && kubectl config set-context --current --namespace=guide
        """
    run("bash", "-ec", prelude + secrets + install, cwd=tmp_path)
    printed = run("bash", "-ec", start + drain + "coppice rm box", cwd=tmp_path)
    assert re.search(r"counter.*running|running.*counter", printed)


def test_a_running_process_and_an_interpreter_survive_a_drain(fleet):
    box = sandbox()
    box.run_code("x = 41")
    box.write_file("notes", "draft")
    box.checkpoint(name="draft")
    box.spawn("echo $$ >pid; n=0; while sleep 0.2; do echo $((n += 1)) >>count; done")
    eventually(lambda: box.run("test -s count").exit_code == 0)
    pid, node = say(box, "cat pid"), box.info().node

    fleet.drain(node)
    run("coppice", "node", "uncordon", node)
    assert box.info().node != node
    count = int(say(box, f"kill -0 {pid} && tail -n 1 count"))
    eventually(lambda: int(say(box, "tail -n 1 count")) > count)
    counted = say(box, "cat count").split()
    assert counted == [str(number + 1) for number in range(len(counted))]
    assert box.run_code("x + 1").value == "42"
    box.rollback("draft")
    assert say(box, "cat notes; ls") == "draftnotes"
    box.delete()


def test_an_image_is_pulled_and_booted_once_for_all_nodes(fleet):
    tiny.push(os.environ["COPPICE_CLUSTER_REGISTRY"])
    assert "tiny" in [image.name for image in fleet.monitor.images()]
    for node in NODES:
        box = fleet.on(node, image="tiny", memory=128)
        assert "KIND=tiny" in box.run(["/bin/busybox", "env"]).stdout
    boxes = [info for info in fleet.monitor.sandboxes() if info.image == "tiny"]
    assert len({info.snapshot for info in boxes}) == 1
    assert len(list(fleet.folder.glob("claims/*/images/tiny.json"))) == 1
    run("coppice", "rm", *(info.id for info in boxes))


def test_the_sdks_tests_pass(fleet):
    files = [f"tests/test_{name}.py" for name in SDK_TESTS]
    command = [
        sys.executable,
        "-B",
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "--gateway",
        *files,
    ]
    assert subprocess.run(command, cwd=PACKAGE, env=os.environ).returncode == 0


def test_e2bs_client_sees_no_drain(fleet):
    variables = {"E2B_API_KEY": os.environ["COPPICE_API_KEY"]}
    variables |= {"E2B_API_URL": fleet.url, "E2B_SANDBOX_URL": fleet.url}
    program = CHECKOUT / "tests/fleet/linux/with_e2b.py"
    run(
        run(CHECKOUT / "tests/sdks/python").strip(), program, env=os.environ | variables
    )
