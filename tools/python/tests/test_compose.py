"""Inspect's Compose files and Dockerfiles."""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
import textwrap
from contextlib import asynccontextmanager

import pytest
from inspect_ai.util import ComposeConfig, ComposeService, SandboxEnvironmentSpec
from support import serving
from test_inspect import evaluate, left

from coppice_vm import BadRequest, NotFound, WrongState, _compose
from coppice_vm._interpolation import interpolate
from coppice_vm.inspect import CoppiceSandboxEnvironment


@pytest.fixture
def compose(tmp_path):
    def write(text):
        file = tmp_path / "compose.yaml"
        file.write_text(textwrap.dedent(text))
        return str(file)

    return write


@asynccontextmanager
async def sample(config, **metadata):
    provider = CoppiceSandboxEnvironment
    try:
        await provider.task_init("test", config)
        yield await provider.sample_init("test", config, metadata)
    finally:
        await provider.task_cleanup("test", config, True)


async def output(environment, script):
    result = await environment.exec(["sh", "-c", script])
    assert result.success, result.stderr
    return result.stdout


async def test_each_service_is_a_sandbox_with_its_settings(compose):
    file = compose("""
        services:
          other:
            image: default:latest
          agent:
            image: default
            x-default: true
            init: true
            network_mode: none
            user: user
            working_dir: /srv/task
            environment: {GIVEN: "${SAMPLE_METADATA_HINT}", COUNT: 3}
            command: sh -c 'sleep 1; echo "$$COUNT" >ready; exec sleep infinity'
            healthcheck: {test: test -s ready}
    """)
    hint = "a: 'b' $HOME"
    async with sample(file, hint=hint) as environments:
        assert list(environments) == ["agent", "other"]
        agent, other = environments.values()
        said = await output(agent, 'echo "$USER $PWD $GIVEN"; cat ready')
        assert said == f"user /srv/task {hint}\n3\n"
        assert await output(other, "echo $USER $COUNT; ls /srv") == "root\n"
        assert (await agent.sandbox.info()).network == "none"
        assert (await other.sandbox.info()).network == "open"
    assert not left()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        (
            "image: default, command: sh -c 'echo sorry; exit 3', healthcheck: {test: 'false'}",
            WrongState,
            "'second' exited with 3\nsorry",
        ),
        (
            "image: default, healthcheck: {test: 'echo ill; false', interval: 1ms}",
            WrongState,
            "health check of 'second' failed: it exited with 1\nill",
        ),
        ("image: absent, x-local: true", NotFound, "no image 'absent'"),
    ],
    ids=["exits", "unhealthy", "no image"],
)
async def test_a_service_that_fails_says_why_and_leaves_none(compose, settings, error, message):
    first = "{image: default, network_mode: none}"
    file = compose(f"services: {{default: {first}, second: {{{settings}, network_mode: none}}}}")
    with pytest.raises(error, match=message):
        await CoppiceSandboxEnvironment.sample_init("test", file, {})
    assert not left()


@pytest.mark.parametrize(
    ("services", "message"),
    [
        ("default: {image: a, volumes: ['.:/a'], ports: [80]}", "'default'.*`ports`, `volumes`"),
        ("default: {image: a, read_only: true}", "`read_only`"),
        ("default: {image: a, cap_drop: [ALL]}", "`cap_drop`"),
        ("default: {image: a, platform: linux/arm64}", "`platform`"),
        ("default: {image: a, container_name: a}", "services.default.*container_name"),
        ("default: {image: a, network_mode: host}", "`network_mode: host`"),
        ("default: {image: a, networks: [absent]}", "'absent' is not declared"),
        ("default: {image: a, mem_limit: much}", "a size.*'much'"),
        ("default: {image: a, env_file: absent}", "`env_file` 'absent'"),
        ("default: {image: a, deploy: {resources: {reservations: {devices: [{}]}}}}", "devices"),
        ("default: {build: absent}", "context 'absent'"),
        ("default: {image: '${UNSET:?name one}'}", "UNSET is required: name one"),
        ("default: {image: '${A:-${B}}'}", "nested"),
        ("default: {user: a}", "neither `image` nor `build`"),
        ("default: {image: a}, db: {image: b}", "'default' and 'db' share the network 'default'"),
        ("web: {image: a}", "no service is named `default`"),
        ("default: [", "expected"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(compose, services, message):
    with pytest.raises(ValueError, match=f"(?s)compose.yaml: .*{message}"):
        await CoppiceSandboxEnvironment.task_init("test", compose(f"services: {{{services}}}"))


def test_settings_are_read_as_compose_reads_them(compose, tmp_path, monkeypatch):
    monkeypatch.setenv("PASSED", "host")
    tmp_path.joinpath(".env").write_text("TAG=7\nPASSED=file\n")
    tmp_path.joinpath("settings").write_text("A=1\nB=1\n")
    file = compose("""
        version: "3"
        services:
          default:
            image: app:$TAG
            env_file: settings
            environment: [B=2=3, PASSED, ABSENT]
            networks: [inside]
            deploy: {resources: {limits: {cpus: 1.5, memory: 0.5gb}}}
        networks:
          inside: {internal: true}
    """)
    env = {"A": "1", "B": "2=3", "PASSED": "host"}
    expected = _compose.Service(image="app:7", env=env, cpus=2, memory_mib=512, network="none")
    assert _compose.read(file, {}) == {"default": expected}


def test_variables_are_filled_in_as_compose_does():
    text = "$A ${A} $$A ${E:-d} ${E-d}. ${U-$A} ${A:+y} ${E:+y}. ${E+y} ${E?}. $1"
    assert interpolate(text, {"A": "$E", "E": ""}) == "$E $E $A d . $E y . y . $1"


def test_an_evaluation_takes_a_compose_config(tmp_path):
    service = ComposeService(image="default", environment=["V=value"], network_mode="none")
    config = ComposeConfig(services={"default": service})
    log = evaluate(tmp_path, SandboxEnvironmentSpec("coppice", config), limit=1)
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert not left()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Of an image of busybox, in a registry of files on loopback."""
    registry = tmp_path_factory.mktemp("registry")
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as archive:
        archive.add(shutil.which("busybox"), "bin/busybox")
        for name in ["cat", "env", "sh", "sleep", "tail"]:
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            archive.addfile(link)
    repository = registry / "v2/small"
    for folder in ["blobs", "manifests"]:
        repository.joinpath(folder).mkdir(parents=True)

    def blob(kind, data):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        repository.joinpath("blobs", digest).write_bytes(data)
        media_type = f"application/vnd.oci.image.{kind}"
        return {"mediaType": media_type, "digest": digest, "size": len(data)}

    config = {
        "os": "linux",
        "architecture": "amd64",
        "config": {"Entrypoint": ["env", "BY=entrypoint"], "Cmd": ["sh"]},
        "rootfs": {
            "type": "layers",
            "diff_ids": [blob("layer.v1.tar", layer.getvalue())["digest"]],
        },
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(layer.getvalue()))],
    }
    repository.joinpath("manifests/v1").write_text(json.dumps(manifest))
    with serving(registry) as port:
        yield f"127.0.0.1:{port}/small:v1"


@pytest.mark.long
async def test_images_are_pulled_and_built(compose, reference, tmp_path):
    tmp_path.joinpath("Dockerfile").write_text(
        f"FROM {reference} AS wanted\nARG WORD\nRUN echo $WORD >/word\nFROM scratch\n"
    )
    pulled = compose(f"""
        services:
          default:
            image: {reference}
            command: [sh, -c, 'echo $$BY >/by; sleep 999']
            healthcheck: {{test: [CMD, sh, -c, test -s /by]}}
            network_mode: none
            cpus: 1.5
            mem_limit: 256m
    """)
    async with sample(pulled) as environments:
        assert await output(environments["default"], "cat /by") == "entrypoint\n"
        info = await environments["default"].sandbox.info()
        assert (info.vcpus, info.memory_mib) == (2, 256)
    built = compose("""
        services:
          default:
            build: {context: ., target: wanted, args: {WORD: --hello}}
            network_mode: none
    """)
    async with sample(built) as environments:
        assert await output(environments["default"], "cat /word") == "--hello\n"


@pytest.mark.long
async def test_a_dockerfile_is_built_again_when_it_has_changed(reference, tmp_path):
    file = tmp_path / "Dockerfile"
    for word in ["first", "second"]:
        file.write_text(f"FROM {reference}\nRUN echo {word} >/word\n")
        async with sample(str(file)) as environments:
            assert await output(environments["default"], "cat /word") == f"{word}\n"
            assert (await environments["default"].sandbox.info()).network == "none"
    file.write_text(f"FROM {reference}\nRUN echo broken; exit 9\n")
    with pytest.raises(BadRequest, match=r"(?s)broken.*9"):
        await CoppiceSandboxEnvironment.task_init("test", str(file))
