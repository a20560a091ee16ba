"""The API server, as its administrator."""

from __future__ import annotations

import http.client
import json
import ssl
from pathlib import Path
from typing import Any

from . import layout

Object = dict[str, Any]


class Api:
    def __init__(self, folder: Path, token: str) -> None:
        self.authority = folder / "certificates/apiserver.crt"
        self.token = token
        self.connection: http.client.HTTPSConnection | None = None

    def request(self, method: str, path: str, body: Object | None = None) -> Object:
        """The path is under the fleet's namespace. Any failure is an OSError."""
        kind = (
            "application/merge-patch+json" if method == "PATCH" else "application/json"
        )
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        if self.connection is None:
            context = ssl.create_default_context(cafile=self.authority)
            self.connection = http.client.HTTPSConnection(
                layout.API_SERVER, layout.API_PORT, timeout=2, context=context
            )
        try:
            url = f"/api/v1/namespaces/{layout.NAMESPACE}/{path}"
            self.connection.request(
                method, url, json.dumps(body) if body else None, headers
            )
            reply = self.connection.getresponse()
            text = reply.read()
        except (OSError, http.client.HTTPException) as error:
            self.connection = None
            raise OSError(f"{method} {path}: {error}") from error
        if reply.status >= 300:
            raise OSError(f"{method} {path}: {text!r}")
        answer: Object = json.loads(text)
        return answer
