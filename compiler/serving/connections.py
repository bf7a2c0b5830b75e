"""Limits on a connection while no request of its is in the application's hands. uvicorn sets none."""

from __future__ import annotations

import asyncio
import resource
import sys
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from compiler.serving.bodies import ARRIVED
from compiler.serving.failures import Refusal, as_refusal, bad_input
from compiler.serving.messages import refusal_reply
from compiler.system import log

MAX_HEAD_BYTES = 64 << 10
_LINGER_SECONDS = 1


class Connection(HttpToolsProtocol):
    def __init__(self, *arguments: Any, patience: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._patience = patience
        self._timer: asyncio.TimerHandle | None = None
        self._head_bytes = 0  # received since the last whole head or piece of a body
        self._refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Descriptors are given out lowest first. Without the last, the next client could not even be told."""
        super().connection_made(transport)
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if transport.get_extra_info("socket").fileno() == limit - 1:
            self._refuse(Refusal(507, f"Too many open files: the server has used all {limit:,} (ulimit -n)."))
        else:
            self._timer = self.loop.call_later(self._patience, self._give_up)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(Refusal(431, f"The headers are over the limit of {MAX_HEAD_BYTES:,} bytes."))
        elif not self._timer and (not self.cycle or self.cycle.response_complete):
            self._timer = self.loop.call_later(self._patience, self._give_up)

    def on_headers_complete(self) -> None:
        self._stop_timer()
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.scope[ARRIVED] = True  # type: ignore[literal-required]
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this for whatever is raised while it parses, a lack of memory included."""
        cause = getattr(sys.exception(), "__context__", None)
        self._refuse(as_refusal(cause) if isinstance(cause, MemoryError) else bad_input(msg))

    def _give_up(self) -> None:
        if self._head_bytes:
            self._refuse(Refusal(408, f"The headers did not arrive in {self._patience:g} s (--body-timeout)."))
        else:
            self.transport.close()

    def _refuse(self, refusal: Refusal) -> None:
        """Replies, and closes a moment later: closing on a client that is still sending resets it."""
        if self._refused or self.transport.is_closing():
            return
        self._refused = True
        self._stop_timer()
        if refusal.status >= 500:
            log.say(str(refusal), "error", "request_failed")
        reply = refusal_reply(refusal)
        lines = [f"HTTP/1.1 {refusal.status} {HTTPStatus(refusal.status).phrase}".encode()]
        lines += [b"%s: %s" % header for header in {**dict(reply.raw_headers), b"connection": b"close"}.items()]
        self.transport.write(b"\r\n".join([*lines, b"", reply.body]))
        if self.cycle and not self.cycle.response_complete:  # the application must not reply as well
            self.transport.close()
        else:
            self.transport.write_eof()
            self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.close)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
