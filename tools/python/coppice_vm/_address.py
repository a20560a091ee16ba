"""Where a monitor is: at a socket of this host, or behind a gateway."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, urlsplit

from ._encoding import AnyPath


@dataclass(frozen=True, kw_only=True)
class Gateway:
    secure: bool
    host: str
    port: int
    prefix: str
    key: str = field(repr=False)

    def __str__(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.authority}{self.prefix}"

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _default_port(self.secure) else f"{host}:{self.port}"


Address = str | Gateway


def named(socket: AnyPath | None, url: str | None, api_key: str | None) -> Address | None:
    """The monitor that the arguments name, or else the one that the environment does."""
    if socket and (url or api_key is not None):
        raise ValueError("give either `socket`, or `url` and `api_key`")
    if not socket and not url:
        url = os.environ.get("COPPICE_URL")
        socket = os.environ.get("COPPICE_SOCKET")
        if url and socket:
            raise ValueError("COPPICE_URL and COPPICE_SOCKET are both set: unset one of them")
    if url:
        return _gateway(url, os.environ.get("COPPICE_API_KEY", "") if api_key is None else api_key)
    if api_key is not None:
        raise ValueError("`api_key` needs a gateway: give `url`, or set COPPICE_URL")
    return os.path.abspath(socket) if socket else None


def _gateway(url: str, key: str) -> Gateway:
    # No message quotes the URL, since a wrong one may have the key in it.
    wrong = ValueError(
        "a gateway's URL is like https://host[:port][/prefix], with no user, query or fragment"
    )
    try:
        parts = urlsplit(url.strip())
        port = parts.port
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        raise wrong from None
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:-]+", host):
        raise wrong
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise wrong
    secure = parts.scheme == "https"
    return Gateway(
        secure=secure,
        host=host,
        port=_default_port(secure) if port is None else port,
        prefix=quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;="),
        key=_checked(key.strip()),
    )


def _checked(key: str) -> str:
    if not key:
        raise ValueError("a gateway needs a key: give `api_key`, or set COPPICE_API_KEY")
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("the API key has a space, a control character or non-ASCII text in it")
    return key


def _default_port(secure: bool) -> int:
    return 443 if secure else 80
