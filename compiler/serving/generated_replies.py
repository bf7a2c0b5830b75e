"""Sends a generator's reply, whole or as server-sent events, and abandons its work if the client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from compiler.serving.failures import Refusal
from compiler.serving.formats.generation import event
from compiler.serving.generating import Ticket

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def _watch(ticket: Ticket, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    ticket.is_abandoned = True


async def _stream(ticket: Ticket, send: Send, headers: Sequence[tuple[bytes, bytes]]) -> Refusal | None:
    has_begun = False
    async for part in ticket.reply():
        if isinstance(part, Refusal) and not has_begun:
            return part
        if not has_begun:
            await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS, *headers]})
            has_begun = True
        body = event({"error": str(part)}) if isinstance(part, Refusal) else part
        await send({"type": "http.response.body", "body": body, "more_body": True})
    if ticket.is_abandoned:
        raise ClientDisconnect
    await send({"type": "http.response.body"})
    return None


async def follow(
    ticket: Ticket, receive: Receive, send: Send, headers: Sequence[tuple[bytes, bytes]]
) -> bytes | Refusal | None:
    """Returns the reply that is left to send, or None after a stream. Raises ClientDisconnect."""
    watcher = asyncio.create_task(_watch(ticket, receive))
    try:
        if ticket.streams:
            return await _stream(ticket, send, headers)
        async for part in ticket.reply():
            return part
        raise ClientDisconnect
    finally:
        watcher.cancel()
        ticket.is_abandoned = True
