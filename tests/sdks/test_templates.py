"""Building templates, through E2B's Python package."""

import hashlib
import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import httpx
import pytest
from conftest import PATIENCE, PATIENT
from e2b import (
    BuildException,
    Sandbox,
    SandboxException,
    Template,
    wait_for_file,
    wait_for_port,
)
from e2b_code_interpreter import Sandbox as Interpreter
from test_sandboxes import eventually

# The kernel's, so that a step that is carried out again leaves another.
STAMP = "read -r stamp </proc/sys/kernel/random/uuid; echo $stamp >{}"
SERVER = """exec perl -MSocket -e '
socket S, PF_INET, SOCK_STREAM, 0; bind S, sockaddr_in 8000, INADDR_LOOPBACK; listen S, 1;
while (accept C, S) { print C "$ENV{MODE} ", scalar getpwuid $<; close C }'"""


def build(template, name, **options):
    """Returns its log."""
    log = []
    Template.build(
        template,
        name,
        on_build_logs=lambda entry: log.append(entry.message),
        request_timeout=PATIENCE,
        **options,
    )
    return "\n".join(log)


def output(template, command):
    with Sandbox.create(template, **PATIENT) as box:
        return box.commands.run(command, timeout=PATIENCE).stdout


def builders(gateway):
    listed = gateway.request("GET", "/v1/sandboxes?label=coppice=build").json()
    return listed["sandboxes"]


def test_a_template_outlives_the_gateway_and_starts_as_it_was_built(gateway, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/notes").write_text("copied\n")
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_workdir("/srv/app")
        .copy("src", "lib")
        .set_envs({"MODE": "a 'b'\n# $HOME"})
        .run_cmd("echo built by $USER | tee made")
        .set_user("root")
        .set_start_cmd(SERVER, wait_for_port(8000))
    )
    assert "built by user" in build(template, "app")
    gateway.kill()
    gateway.start(gateway.address)

    script = 'echo "$USER $PWD $MODE"; cat made lib/notes - </dev/tcp/127.0.0.1/8000'
    mode = "a 'b'\n# /root"
    assert (
        output("app", script)
        == f"root /srv/app {mode}\nbuilt by user\ncopied\n{mode} root"
    )

    assert Template.exists("app")
    assert Template.delete("app") and not Template.exists("app")


@pytest.mark.long
def test_another_tenant_neither_sees_nor_replaces_a_template():
    def owned(owner):
        return Template().from_base_image().run_cmd(f"echo {owner} >owner")

    create = ["coppice", "key", "create", "--tenant", "rival"]
    rival = {"api_key": subprocess.check_output(create, text=True).strip()}
    build(owned("us"), "prize")
    assert not Template.exists("prize", request_timeout=PATIENCE, **rival)
    with pytest.raises(SandboxException, match="no template"):
        Sandbox.create("prize", **rival)
    assert "(cached)" not in build(owned("them"), "prize", **rival)
    assert Template.delete("prize", **rival)

    # The template and the cache are in the store.
    subprocess.run(["coppice", "down"], check=True)
    assert output("prize", "cat owner") == "us\n"
    assert "owner (cached)" in build(owned("us"), "prize")
    assert Template.delete("prize")


@pytest.mark.long
def test_cells_have_the_folder_and_the_variables_of_their_template():
    template = Template().from_template("code-interpreter-v1")
    build(template.set_workdir("/srv/cells").set_envs({"A": "b"}), "cells")
    with Interpreter.create("cells", **PATIENT) as box:
        code = "import os; os.getcwd() + os.environ['A']"
        assert box.run_code(code, timeout=PATIENCE).text == "/srv/cellsb"
    assert Template.delete("cells")


@pytest.mark.long
def test_revoking_a_key_ends_its_build(gateway):
    key = json.loads(subprocess.check_output(["coppice", "--json", "key", "create"]))
    template = Template().from_base_image().run_cmd("sleep infinity")
    started = Template.build_in_background(template, "endless", api_key=key["key"])
    eventually(lambda: builders(gateway))
    subprocess.run(["coppice", "key", "rm", key["id"]], check=True)
    eventually(lambda: not builders(gateway))
    assert "revoked" in Template.get_build_status(started).reason.message


@pytest.mark.long
def test_only_changed_or_forced_steps_run_again_and_tags_move(gateway):
    def stamps(last, name="cached", force=False):
        template = Template().from_image("default").run_cmd(STAMP.format("first"))
        if force:
            template.skip_cache()
        build(template.run_cmd(STAMP.format("second") + last), name)
        return output(name, "cat first second").split()

    first, second = stamps("")
    assert stamps("", "cached:v1") == [first, second]
    for again in (stamps("", force=True), stamps("; true")):
        assert again[0] == first and again[1] != second
    assert output("cached:v1", "cat second").split() == [second]
    snapshots = gateway.request("GET", "/v1/snapshots").json()["snapshots"]
    tags = [it["labels"].get("coppice.tags") for it in snapshots]
    assert sorted(filter(None, tags)) == ["default", "v1"]
    assert Template.delete("cached")


@pytest.mark.long
def test_a_dockerfile_and_a_template_on_top_of_it(tmp_path):
    for name in ("a.txt", "b.txt", "c.md"):
        (tmp_path / name).write_text(name)
    dockerfile = """FROM default
ENV WHERE=/opt/app
USER app
WORKDIR $WHERE
COPY --chmod=600 *.txt ./
"""
    parent = Template(file_context_path=tmp_path).from_dockerfile(dockerfile)
    start = "echo started >>log; touch /tmp/up; exec sleep infinity"
    build(parent.set_start_cmd(start, wait_for_file("/tmp/up")), "parent")
    child = Template().from_template("parent").run_cmd("rm /tmp/up; echo $WHERE >seen")
    build(child, "child")
    script = "stat -c '%n %U %a' *.*; cat seen log; pgrep -c sleep"
    assert (
        output("child", script)
        == "a.txt app 600\nb.txt app 600\n/opt/app\nstarted\nstarted\n1\n"
    )
    with pytest.raises(BuildException, match="size is not supported"):
        build(child, "child", memory_mb=1024)
    assert Template.delete("parent") and Template.delete("child")


@pytest.mark.long
def test_a_failed_build_says_why_and_leaves_the_last_one(gateway):
    def base():
        return Template().from_template("base")

    build(base().run_cmd("sudo touch /good"), "kept")
    for template, cause in [
        (base().run_cmd("exit 3"), "step 1: RUN exit 3: it exited with status 3"),
        (base().set_start_cmd("echo no >&2; exit 4", "false"), "status 4: no"),
        (Template().from_image("default", "me", "secret"), "credentials"),
    ]:
        with pytest.raises(BuildException, match=cause):
            build(template, "kept")
    assert output("kept", "ls /good") == "/good\n"
    assert Template.delete("kept")

    endless = Template.build_in_background(base().run_cmd("sleep infinity"), "endless")
    eventually(lambda: builders(gateway))
    gateway.kill()
    gateway.start(gateway.address)
    eventually(lambda: not builders(gateway))
    with pytest.raises(BuildException, match="restart of the gateway"):
        Template.get_build_status(endless)


@pytest.mark.long
def test_no_name_or_link_in_an_upload_reaches_the_host(gateway, tmp_path):
    (tmp_path / "private").write_text("the host's")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        link = tarfile.TarInfo("out")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        tar.addfile(link)
        for name in ("../../planted", f"{tmp_path}/planted"):
            tar.addfile(tarfile.TarInfo(name))
    digest = hashlib.sha256(archive.getvalue()).hexdigest()
    url = gateway.request("GET", f"/templates/odd/files/{digest}").json()["url"]
    assert url.startswith(gateway.url)
    httpx.put(url, content=archive.getvalue()).raise_for_status()

    started = gateway.request("POST", "/v3/templates", json={"name": "odd"}).json()
    path = f"/templates/odd/builds/{started['buildID']}"
    step = {"type": "COPY", "args": ["out/private", "/loot"], "filesHash": digest}
    recipe = {"fromImage": "default", "steps": [step]}
    gateway.request("POST", f"/v2{path}", json=recipe).raise_for_status()

    def status():
        return gateway.request("GET", f"{path}/status").json()

    eventually(lambda: status()["status"] in ("ready", "error"))
    assert "is not there" in status()["reason"]["message"]
    assert os.listdir(tmp_path) == ["private"]
    assert not list(Path(os.environ["COPPICE_HOME"]).rglob("planted"))
