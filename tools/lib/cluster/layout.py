"""Where a cluster's files and addresses are."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[3]
NAMESPACE = "coppice"

# Only the cluster's own network namespace has these.
SUBNET = "10.88.0"
BRIDGE = f"{SUBNET}.1"
API_SERVER = f"{SUBNET}.2"
API_PORT = 6443
REGISTRY = f"{SUBNET}.3"
REGISTRY_PORT = 5000
GATEWAY_PORT = 7780


@dataclass
class Settings:
    """What `up` tells the supervisor."""

    kubernetes: str
    registry: str
    cache: str
    default_image: str
    probe: bool
    token: str
    # The descriptor of each socket that listens on the host, by what it leads to.
    listeners: dict[str, int]

    def save(self, folder: Path) -> None:
        (folder / "settings.json").write_text(json.dumps(asdict(self)))

    @staticmethod
    def load(folder: Path) -> Settings:
        return Settings(**json.loads((folder / "settings.json").read_text()))


def fault_file(folder: Path, name: str) -> Path:
    """It says `kill` or `cut`, while that is wanted."""
    return folder / "faults" / name


def state_file(folder: Path, name: str) -> Path:
    """It says the same, once that has been done."""
    return folder / "states" / name


def read_word(path: Path) -> str:
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


def kubeconfig(folder: Path, server: str, token: str) -> str:
    authority = str(folder / "certificates/apiserver.crt")
    cluster = {
        "server": f"https://{server}",
        "certificate-authority": authority,
        "tls-server-name": "localhost",
    }
    context = {"cluster": "local", "user": "admin", "namespace": NAMESPACE}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": context}],
            "current-context": "local",
        }
    )
