"""Which web pages may call the server. A browser names the page in `Origin`, and the page cannot change that."""

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address

import psutil

from specloom.errors import RequestError

ANY = "*"
OPAQUE = "null"  # the origin of a local file, and of a sandboxed frame on any site
LOOPBACK = ("localhost", "127.0.0.1", "::1")

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def origin_of(scheme: str, host: str, port: int | None) -> str:
    """As a browser spells it."""
    with suppress(ValueError):
        host = str(ip_address(host))
    name = f"[{host}]" if ":" in host else host.lower()
    if port in (None, _DEFAULT_PORTS.get(scheme)):
        return f"{scheme}://{name}"
    return f"{scheme}://{name}:{port}"


def named_origins(texts: Iterable[str]) -> frozenset[str]:
    """The values of --allow-origin, as a browser would send them."""
    return frozenset(text if text in (ANY, OPAQUE) else _named_origin(text) for text in texts)


def _named_origin(text: str) -> str:
    found = _ORIGIN.fullmatch(text.strip().lower())
    if not found or int(found[3] or 0) > 65535:
        raise RequestError(
            f"--allow-origin takes a scheme, a host and perhaps a port, as in http://localhost:3000, not {text!r:.80}. "
            "Give no path, and repeat it for several origins."
        )
    scheme, host, port = found.groups()
    return origin_of(scheme, host.strip("[]"), int(port) if port else None)


def own_hosts(host: str) -> frozenset[str]:
    """The names of a server that listens on `host`. None is looked up, since a site can point its own name here."""
    if host not in ("0.0.0.0", "::"):
        return frozenset([host])
    entries = [entry for interface in psutil.net_if_addrs().values() for entry in interface]
    addresses = [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
    return frozenset([host, socket.gethostname(), *addresses])
