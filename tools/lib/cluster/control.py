"""The control plane and the registry."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

from . import layout
from .layout import Settings
from .machine import Machine

# Those that would look for machines are left out, since the cluster has none.
CONTROLLERS = (
    "deployment,replicaset,statefulset,disruption,garbagecollector,serviceaccount"
)


class ControlPlane:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder = folder
        self.settings = settings
        self.programs = Path(settings.kubernetes)
        self.api_server = Machine(folder, "apiserver", layout.API_SERVER)
        self.registry = Machine(folder, "registry", layout.REGISTRY)
        self.controllers: subprocess.Popen[bytes] | None = None
        self.write_files()
        etcd = [str(self.programs / "etcd"), f"--data-dir={folder}/etcd"]
        self.api_server.spawn("etcd", etcd)

    def write_files(self) -> None:
        folder = self.folder
        subprocess.run(
            ["openssl", "genrsa", "-out", folder / "accounts.key", "2048"], check=True
        )
        (folder / "tokens.csv").write_text(
            f"{self.settings.token},admin,admin,system:masters\n"
        )
        inside = layout.kubeconfig(
            folder, f"127.0.0.1:{layout.API_PORT}", self.settings.token
        )
        (folder / "controllers.kubeconfig").write_text(inside)
        storage = {
            "filesystem": {"rootdirectory": str(folder / "registry")},
            "delete": {"enabled": True},
        }
        registry = {
            "version": "0.1",
            "log": {"level": "error"},
            "storage": storage,
            "http": {
                "addr": f"{layout.REGISTRY}:{layout.REGISTRY_PORT}",
                "secret": "local",
            },
        }
        (folder / "registry.yaml").write_text(json.dumps(registry))
        # Each request of the fleet's own accounts is logged, for tests to count.
        accounts = {
            "level": "Metadata",
            "userGroups": [f"system:serviceaccounts:{layout.NAMESPACE}"],
        }
        audit = {
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["ResponseStarted", "ResponseComplete"],
            "rules": [accounts],
        }
        (folder / "audit.yaml").write_text(json.dumps(audit))

    def tend(self) -> None:
        """Starts what should run and does not."""
        self.api_server.follow_faults()
        self.registry.follow_faults()
        if self.api_server.is_due():
            self.api_server.start(self.api_server_command())
        if self.registry.is_due():
            self.registry.start(
                [self.settings.registry, "serve", self.folder / "registry.yaml"]
            )

    def start_controllers(self) -> None:
        """For when the API server answers."""
        if self.controllers is None or self.controllers.poll() is not None:
            command: list[str | Path] = [
                self.programs / "kube-controller-manager",
                f"--kubeconfig={self.folder}/controllers.kubeconfig",
                f"--controllers={CONTROLLERS}",
                "--leader-elect=false",
                "--secure-port=0",
            ]
            self.controllers = self.api_server.spawn("controllers", command)

    def api_server_command(self) -> list[str | Path]:
        folder = self.folder
        return [
            self.programs / "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={layout.API_SERVER}",
            f"--secure-port={layout.API_PORT}",
            f"--cert-dir={folder}/certificates",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            # It needs progress reports that this etcd does not give.
            "--watch-cache=false",
            "--service-account-issuer=https://localhost",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
            "--service-cluster-ip-range=10.89.0.0/24",
            f"--audit-policy-file={folder}/audit.yaml",
            f"--audit-log-path={folder}/logs/audit.jsonl",
        ]
