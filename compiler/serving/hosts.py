"""Keeps web pages out of a local server. A browser names the page's own site in Host or in Origin."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable
from functools import lru_cache

from starlette.types import Scope

from compiler.serving.failures import Refusal
from compiler.serving.settings import host_name


def is_loopback(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


class Hosts:
    """Admits loopback, the address that a request came to, and the given names, each on any port."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {"localhost", *names}
        self._admits = lru_cache(256)(self._is_ours)

    def check(self, scope: Scope) -> None:
        address = (scope.get("server") or ("",))[0]
        for header, value in scope["headers"]:
            if header in (b"host", b"origin") and not self._admits(value, address):
                found = f"The {header.decode().title()} {value.decode('latin-1')!r:.100} is not this server's."
                raise Refusal(403, f"{found} To admit a proxy's name, start the server with --allow-host NAME.")

    def _is_ours(self, value: bytes, address: str) -> bool:
        try:
            name = host_name(value.decode("latin-1"))
        except ValueError:
            return False
        return name in self._names or name == address or is_loopback(name)
