"""Stands in for the scheduler and a kubelet, which would take over this machine's cgroups and firewall."""

from __future__ import annotations

import itertools
from pathlib import Path

from . import layout
from .api import Api, Object
from .layout import Settings
from .pod import Pod

ROUNDS_BETWEEN_VOLUMES = 10


class Kubelet:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder = folder
        self.settings = settings
        self.api = Api(folder, settings.token)
        # By uid.
        self.pods: dict[str, Pod] = {}
        self.rounds = itertools.count()
        self.addresses = itertools.cycle(
            f"{layout.SUBNET}.{number}" for number in range(10, 255)
        )

    def tend(self) -> None:
        """Goes on without the API server."""
        for pod in self.pods.values():
            pod.tend()

    def synchronize(self) -> None:
        """Fails with an OSError while the API server is away."""
        specs = {
            spec["metadata"]["uid"]: spec
            for spec in self.api.request("GET", "pods")["items"]
        }
        refreshes = next(self.rounds) % ROUNDS_BETWEEN_VOLUMES == 0
        for uid, pod in list(self.pods.items()):
            if uid not in specs:
                pod.terminate(0)
                if not pod.machine.is_running():
                    self.pods.pop(uid).remove()
        for uid, spec in specs.items():
            name = spec["metadata"]["name"]
            if "deletionTimestamp" in spec["metadata"]:
                self.end(spec, self.pods.get(uid))
            elif "nodeName" not in spec["spec"]:
                binding = {"metadata": {"name": name}, "target": {"name": "localhost"}}
                self.api.request("POST", f"pods/{name}/binding", binding)
            elif uid in self.pods:
                if refreshes or not self.pods[uid].has_volumes:
                    self.pods[uid].fill_volumes(self.api)
                self.report(spec, self.pods[uid])
            elif all(pod.name != name for pod in self.pods.values()):
                self.pods[uid] = Pod(
                    self.folder, self.settings, spec, self.free_address()
                )

    def gateways(self) -> list[str]:
        """The addresses that their Service leads to."""
        pods = [pod for pod in list(self.pods.values()) if pod.is_gateway]
        return [
            pod.machine.address for pod in pods if pod.is_ready and pod.deadline is None
        ]

    def free_address(self) -> str:
        taken = {pod.machine.address for pod in self.pods.values()}
        return next(address for address in self.addresses if address not in taken)

    def report(self, spec: Object, pod: Pod) -> None:
        ready = str(pod.is_ready)
        known = {
            it["type"]: it["status"] for it in spec["status"].get("conditions", [])
        }
        if known.get("Ready") != ready:
            status = {
                "phase": "Running",
                "podIP": pod.machine.address,
                "podIPs": [{"ip": pod.machine.address}],
                "conditions": [{"type": "Ready", "status": ready}],
            }
            self.api.request("PATCH", f"pods/{pod.name}/status", {"status": status})

    def end(self, spec: Object, pod: Pod | None) -> None:
        metadata = spec["metadata"]
        if pod is not None and pod.machine.is_running():
            pod.terminate(metadata["deletionGracePeriodSeconds"])
        else:
            now = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
            self.api.request("DELETE", f"pods/{metadata['name']}", now)
