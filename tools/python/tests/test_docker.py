"""Docker inside a sandbox, and what it needs of the guest's kernel."""

import http.client
import re
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest
from support import BUILT, CHECKOUT, PACKAGE, serving

from coppice_vm import Limits, Sandbox


def test_a_bridge_netfilter_fuse_and_io_uring_work(box):
    box.run_code((PACKAGE / "tests/guest/kernel_features.py").read_text(), check=True)
    for feature in ["bridge", "netfilter", "fuse", "io_uring"]:
        cell = box.run_code(f"through_{feature}('by {feature}')", timeout=120)
        assert cell.value == repr(f"by {feature}"), cell.error


def test_a_nested_limit_on_processes_does_not_kill_the_call_but_its_own_does(box):
    script = """
        cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
        mkdir daemon container
        echo $$ >daemon/cgroup.procs
        echo +pids >cgroup.subtree_control
        echo {} >container/pids.max
        sh -c 'echo $$ >container/cgroup.procs; for i in 1 2 3 4 5 6 7 8; do sleep 99 & done'
        grep -v 'max 0' container/pids.events
    """
    limits = Limits(processes=6)
    assert box.run(script.format(1), limits=limits, check=True).stdout == "max 1\n"
    assert box.run(script.format("max"), limits=limits).exceeded == "processes"


@pytest.fixture
def website(tmp_path):
    """The port of a server on the host's loopback."""
    tmp_path.joinpath("page").write_text("from the host")
    with serving(tmp_path) as port:
        yield port


@pytest.fixture
def docker():
    """A sandbox of the guide's image, in which Docker has the image `services`."""
    folder = Path(subprocess.check_output([PACKAGE / "tests/docker"], text=True).removesuffix("\n"))
    # In place of the guide's first step, which needs a network.
    command = [BUILT / "coppice", "image", "import", folder / "engine.tar"]
    subprocess.run([*command, "--name", "docker-packages"], check=True)
    guide = CHECKOUT.joinpath("docs/guides/docker.md").read_text()
    (script,) = re.findall(r"^```sh\n(.*?)^```$", guide, re.DOTALL | re.MULTILINE)
    subprocess.run(["bash", "-e", "-c", script], check=True)
    with Sandbox.create("docker", cwd="/shop") as box:
        box.upload(folder / "services.tar", "/tmp/services.tar")
        box.run("docker import /tmp/services.tar services && rm /tmp/services.tar", check=True)
        yield box


def ask(box, sql):
    """By the published port, the web server, Docker's DNS and the bridge, to the database."""
    with (
        box.forward(8080) as port,
        closing(http.client.HTTPConnection(port.url.removeprefix("http://"), timeout=300)) as web,
    ):
        web.request("POST", "/cgi-bin/sql", sql)
        return web.getresponse().read().decode().strip()


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_running_containers_are_rolled_back_and_forked(docker, website):
    docker.upload(PACKAGE / "tests/shop", "/shop")
    docker.run("docker-compose up -d", env={"COMPOSE_HTTP_TIMEOUT": "600"}, check=True)
    deadline = time.monotonic() + 600
    while (answer := ask(docker, "select 1")) != "1":
        assert time.monotonic() < deadline, answer + docker.run("docker-compose logs").stdout
        time.sleep(1)
    fill = "create table trees (name text); insert into trees values ('ash'), ('oak')"
    assert ask(docker, fill) == ""
    trees = "select string_agg(name, ' ' order by name) from trees"
    start = "select pg_postmaster_start_time()"
    started = ask(docker, start)

    damage = docker.run(
        """curl -s localhost:8080/cgi-bin/sql -d 'drop table trees; table trees'
        docker rm --force $(docker ps -q --filter name=web) && exit 7""",
        atomic=True,
    )
    assert 'relation "trees" does not exist' in damage.stdout
    assert damage.exit_code == 7 and damage.rolled_back
    assert ask(docker, trees) == "ash oak"

    with docker.fork()[0] as fork:
        assert ask(fork, f"insert into trees values ('elm'); {trees}") == "ash elm oak"
        assert ask(docker, trees) == "ash oak"
        # Neither database has been restarted.
        assert ask(fork, start) == ask(docker, start) == started

        # A container that runs into its own limits takes neither the daemon nor the others along.
        run = "docker run --rm --memory 32m --pids-limit 20 services"
        assert fork.run(f"{run} tail /dev/zero").exit_code == 137
        swarm = fork.run(f"{run} sh -c 'while sleep 999 & do :; done'")
        assert "Cannot fork" in swarm.stderr
        assert ask(fork, start) == started

        url = f"http://host.coppice.internal:{website}/page"
        fetch = f"docker exec $(docker ps -q --filter name=web) busybox wget -qO- {url}"
        fork.set_network([f"localhost:{website}"])
        assert fork.run(fetch, check=True).stdout == "from the host"
        assert not docker.run(fetch).ok
