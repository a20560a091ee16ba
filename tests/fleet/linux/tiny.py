"""A container image that has only busybox."""

import hashlib
import io
import json
import tarfile
import urllib.request

from fleets import run
from support import CHECKOUT

TYPE = "application/vnd.oci.image"


def push(registry):
    """As tiny:1."""

    def send(method, url, body, kind="application/octet-stream"):
        request = urllib.request.Request(
            url, body, {"Content-Type": kind}, method=method
        )
        return urllib.request.urlopen(request).headers["Location"]

    def add(kind, blob):
        digest = f"sha256:{hashlib.sha256(blob).hexdigest()}"
        place = send("POST", f"http://{registry}/v2/tiny/blobs/uploads/", b"")
        send("PUT", f"{place}&digest={digest}", blob)
        return {"mediaType": f"{TYPE}.{kind}", "digest": digest, "size": len(blob)}

    files = io.BytesIO()
    with tarfile.open(fileobj=files, mode="w") as archive:
        archive.add(
            f"{run(CHECKOUT / 'tools/lib/containers').strip()}/busybox", "bin/busybox"
        )
    layer = add("layer.v1.tar", files.getvalue())
    config = {
        "architecture": "amd64",
        "os": "linux",
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        "config": {"Env": ["KIND=tiny"]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{TYPE}.manifest.v1+json",
        "config": add("config.v1+json", json.dumps(config).encode()),
        "layers": [layer],
    }
    url = f"http://{registry}/v2/tiny/manifests/1"
    send("PUT", url, json.dumps(manifest).encode(), manifest["mediaType"])
