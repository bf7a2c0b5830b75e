"""Receives the bodies of requests, within limits on the size and time of each, and on the memory of all."""

from __future__ import annotations

import asyncio
import sys
import time
from dataclasses import dataclass

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope

from compiler.serving.failures import Refusal

TOTAL_BYTES = 1 << 30
SMALL_BYTES = 64 << 10
SLOWEST_BYTES_PER_SECOND = 64 << 10
ARRIVED = "neo.body_arrived"  # a key of the ASGI scope, which a connection sets once it has the whole body
_KEPT_FOR_SMALL = 8  # one part in this many of the total, so that large bodies cannot keep small ones out
# While a large body is parsed, a small request waits this long each time that it needs Python's lock. At other times,
# so short an interval would only cost timers.
_SHORT_SWITCH_SECONDS = 0.0005
_USUAL_SWITCH_SECONDS = sys.getswitchinterval()


@dataclass
class Allowance:
    """What all the bodies of one server may take, from their first byte to their reply. It lives on the loop."""

    seconds: float
    total_bytes: int
    held_bytes: int = 0

    def take(self, count: int, body_bytes: int) -> None:
        kept = self.total_bytes // _KEPT_FOR_SMALL if body_bytes > SMALL_BYTES else 0
        if self.held_bytes + count > self.total_bytes - kept:
            raise Refusal(429, f"The server holds {self.held_bytes:,} bytes of requests, and has no room. Try again.")
        self.held_bytes += count
        if body_bytes > SMALL_BYTES:
            sys.setswitchinterval(_SHORT_SWITCH_SECONDS)

    def give_back(self, count: int) -> None:
        self.held_bytes -= count
        if self.held_bytes <= SMALL_BYTES:
            sys.setswitchinterval(_USUAL_SWITCH_SECONDS)


class Body:
    """One request's body. It counts against the allowance until `release` is called."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._held_bytes = 0
        self.still_coming = True

    async def read(self, scope: Scope, receive: Receive, declared: int, limit: int, advice: str = "") -> bytes:
        """Only what has arrived is counted, so that merely declaring a length takes nothing from others."""
        start = time.monotonic()
        content = bytearray()  # a list of pieces would let a client that sends single bytes take far more
        try:
            while declared <= limit:
                # Most bodies come with their headers, and a timer would only slow them.
                message = await (receive() if ARRIVED in scope else self._wait(receive, start, len(content)))
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                piece = message.get("body", b"")
                self.still_coming = bool(message.get("more_body"))
                size = len(content) + len(piece)
                if size > limit:
                    break
                self._allowance.take(len(piece), max(size, declared))
                self._held_bytes += len(piece)
                content += piece
                if not self.still_coming:
                    return bytes(content)
            raise Refusal(413, f"The body is over the limit of {limit:,} bytes{advice}.")
        except TimeoutError:
            self.still_coming = False
            progress = f"{len(content):,} bytes came in {time.monotonic() - start:.0f} s"
            raise Refusal(408, f"The body did not arrive in time: {progress} (--body-timeout).") from None
        finally:
            content.clear()  # an exception's traceback would keep it

    async def _wait(self, receive: Receive, start: float, received: int) -> Message:
        behind = time.monotonic() - start - received / SLOWEST_BYTES_PER_SECOND
        async with asyncio.timeout(self._allowance.seconds - max(behind, 0)):
            return await receive()

    def release(self) -> None:
        self._allowance.give_back(self._held_bytes)
        self._held_bytes = 0
