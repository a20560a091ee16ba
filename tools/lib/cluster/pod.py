"""One pod, as processes of this checkout's programs in namespaces of their own.

It gets the arguments, variables, volumes, account and readiness probe of its spec. With the probe as the
guest it gets the spec's user and devices too. Otherwise it is root, since it needs the host's cache.
"""

from __future__ import annotations

import base64
import http.client
import os
import shlex
import shutil
import signal
import threading
import time
from pathlib import Path

from . import layout
from .api import Api, Object
from .layout import CHECKOUT, Settings
from .machine import Machine

HOME = "/var/lib/coppice"
# The host's own serve, since the checkout or the cache may be in one of them.
SHARED_PATHS = ["/tmp", "/var/tmp"]
TOKEN_SECONDS = 30 * 24 * 3600


class Pod:
    def __init__(
        self, folder: Path, settings: Settings, spec: Object, address: str
    ) -> None:
        self.folder = folder
        self.settings = settings
        self.spec: Object = spec["spec"]
        self.container: Object = self.spec["containers"][0]
        self.name: str = spec["metadata"]["name"]
        self.own = folder / "pods" / spec["metadata"]["uid"]
        self.is_gateway = self.container["name"] == "gateway"
        self.machine = Machine(folder, self.name, address)
        self.has_volumes = False
        self.is_ready = False
        self.is_gone = False
        # When it is killed, once it has been told to end.
        self.deadline: float | None = None
        threading.Thread(target=self.probe, daemon=True).start()

    def fill_volumes(self, api: Api) -> None:
        """Again and again, so that a changed Secret shows."""
        for volume in self.spec["volumes"]:
            folder = self.volume_folder(volume["name"])
            if "secret" in volume:
                data = api.request(
                    "GET", f"secrets/{volume['secret']['secretName']}"
                ).get("data", {})
                project(
                    folder,
                    {name: base64.b64decode(text) for name, text in data.items()},
                )
            elif "configMap" in volume and not self.has_volumes:
                data = api.request("GET", f"configmaps/{volume['configMap']['name']}")[
                    "data"
                ]
                project(folder, {name: text.encode() for name, text in data.items()})
            elif "projected" in volume and not self.has_volumes:
                account = f"serviceaccounts/{self.spec['serviceAccountName']}/token"
                granted = api.request(
                    "POST", account, {"spec": {"expirationSeconds": TOKEN_SECONDS}}
                )
                files = {
                    "token": granted["status"]["token"].encode(),
                    "ca.crt": api.authority.read_bytes(),
                    "namespace": layout.NAMESPACE.encode(),
                }
                project(folder, files)
        self.has_volumes = True

    def volume_folder(self, name: str) -> Path:
        volume = next(
            volume for volume in self.spec["volumes"] if volume["name"] == name
        )
        claim = volume.get("persistentVolumeClaim")
        return (
            self.folder / "claims" / str(claim["claimName"])
            if claim
            else self.own / name
        )

    def tend(self) -> None:
        self.machine.follow_faults()
        if self.deadline is None and self.has_volumes and self.machine.is_due():
            self.machine.start(["sh", "-ec", self.script()], self.environment())
        elif self.deadline is not None and time.monotonic() > self.deadline:
            self.machine.send(signal.SIGKILL)

    def terminate(self, grace: float) -> None:
        if self.deadline is None:
            self.machine.send(signal.SIGTERM)
        self.deadline = min(self.deadline or float("inf"), time.monotonic() + grace)

    def remove(self) -> None:
        self.is_gone = True
        self.machine.remove()
        shutil.rmtree(self.own, ignore_errors=True)

    def image(self) -> str:
        """Where it has the checkout."""
        return "/run/image" if self.settings.probe else str(CHECKOUT)

    def environment(self) -> dict[str, str]:
        fields = {"metadata.name": self.name, "status.podIP": self.machine.address}
        variables = {
            "PATH": f"{self.image()}/target/release:/usr/bin:/usr/sbin:/bin:/sbin",
            "HOME": HOME,
            "COPPICE_HOME": HOME,
            "COPPICE_CACHE": f"{HOME}/cache"
            if self.settings.probe
            else self.settings.cache,
            "COPPICE_LAB": "never" if self.settings.probe else "auto",
            "KUBERNETES_SERVICE_HOST": layout.API_SERVER,
            "KUBERNETES_SERVICE_PORT": str(layout.API_PORT),
        }
        for variable in self.container["env"]:
            field = variable.get("valueFrom", {}).get("fieldRef")
            variables[variable["name"]] = (
                fields[field["fieldPath"]] if field else variable["value"]
            )
        return variables

    def script(self) -> str:
        """Mounts its volumes, and becomes the image's entry point."""
        user = (
            self.container["securityContext"]["runAsUser"] if self.settings.probe else 0
        )
        commands = [
            ["mount", "-t", "tmpfs", "-o", "mode=755", "run", "/run"],
            ["mount", "--bind", "--mkdir", str(CHECKOUT), "/run/image"],
            ["mount", "--bind", "--mkdir", "/var/lib/dpkg", "/run/dpkg"],
            ["mount", "-t", "tmpfs", "-o", "mode=755", "lib", "/var/lib"],
            ["mount", "--bind", "--mkdir", "/run/dpkg", "/var/lib/dpkg"],
        ]
        for mount in self.container["volumeMounts"]:
            source = self.volume_folder(mount["name"])
            if mount["mountPath"] in SHARED_PATHS:
                continue
            if not source.exists():
                self.make_volume(source, user)
            if "subPath" in mount:
                commands += [["touch", mount["mountPath"]]]
            commands += [
                [
                    "mount",
                    "--bind",
                    "--mkdir",
                    str(source / mount.get("subPath", "")),
                    mount["mountPath"],
                ]
            ]
        for resource in self.container["resources"].get("limits", {}):
            device = Path("/dev", resource.rsplit("/", 1)[-1])
            if user and "/" in resource and device.is_char_device():
                number = device.stat().st_rdev
                copy = f"/run/{device.name}"
                commands += [
                    [
                        "mknod",
                        "-m",
                        "666",
                        copy,
                        "c",
                        str(os.major(number)),
                        str(os.minor(number)),
                    ],
                    ["mount", "--bind", copy, str(device)],
                ]
        drop = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        drop += ["--no-new-privs", "--bounding-set=-all"]
        entry = [
            "sh",
            f"{self.image()}/tools/lib/container/entrypoint",
            *self.container["args"],
        ]
        commands += [["cd", HOME], ["exec", *(drop if user else []), *entry]]
        return "\n".join(map(shlex.join, commands))

    def make_volume(self, folder: Path, user: int) -> None:
        """With the default image, which a real container would unpack there."""
        (folder / "images").mkdir(parents=True)
        (folder / "images/default.json").write_text(self.settings.default_image)
        for path in [folder, folder / "images"]:
            os.chown(path, user, user)

    def probe(self) -> None:
        probe = self.container["readinessProbe"]
        failures = 0
        while not self.is_gone:
            port = probe["httpGet"]["port"]
            connection = http.client.HTTPConnection(
                self.machine.address, port, probe["timeoutSeconds"]
            )
            try:
                connection.request("GET", probe["httpGet"]["path"])
                has_passed = connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                has_passed = False
            connection.close()
            failures = 0 if has_passed else failures + 1
            may_recover = (
                failures < probe["failureThreshold"] and self.machine.is_running()
            )
            self.is_ready = has_passed or (self.is_ready and may_recover)
            time.sleep(probe["periodSeconds"] if self.is_ready else 0.5)


def project(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        if not (folder / name).exists() or (folder / name).read_bytes() != contents:
            (folder / ".new").write_bytes(contents)
            (folder / ".new").rename(folder / name)
    for path in folder.iterdir():
        if path.name not in files:
            path.unlink()
