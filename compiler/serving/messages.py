"""The requests and replies that several routes share."""

from __future__ import annotations

import asyncio
import json
from bisect import bisect_right
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Send

from compiler.serving.bodies import Body
from compiler.serving.failures import Refusal, bad_input
from compiler.serving.formats import json_values

PAGE_SIZE = 100
_LINGER_SECONDS = 5
_REFUSAL_HEADERS = {408: {"connection": "close"}, 429: {"retry-after": "1"}}
Item = TypeVar("Item")


async def read_object(request: Request, limit: int) -> dict[str, Any]:
    body = Body(request.app.state.allowance)
    declared = int(request.headers.get("content-length", 0))
    try:
        text = await body.read(request.scope, request.receive, declared, limit)
    finally:
        body.release()
    content = json_values.parse(text)
    if not isinstance(content, dict):
        raise bad_input("The body must be a JSON object.")
    return content


def json_reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def refusal_reply(refusal: Refusal) -> Response:
    return json_reply({"error": str(refusal)}, refusal.status, _REFUSAL_HEADERS.get(refusal.status))


async def reply_and_discard(reply: Response, receive: Receive, send: Send) -> None:
    """Replies at once, then lets the rest of the body arrive: closing on a client that is still sending resets it."""
    await send({"type": "http.response.start", "status": reply.status_code, "headers": reply.raw_headers})
    await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})


def page(request: Request, title: str, items: Mapping[str, Item], show: Callable[[Item], Any]) -> dict[str, Any]:
    """The token spells the last key, so that no item is skipped or repeated when others come and go."""
    token = request.query_params.get("next_page_token") or request.query_params.get("nextPageToken") or ""
    try:
        after = bytes.fromhex(token).decode(errors="surrogatepass")
    except ValueError:
        raise bad_input(f"The page token {token!r:.40} did not come from this server.") from None
    keys = sorted(items)
    keys = keys[bisect_right(keys, after) :]
    more = {"nextPageToken": keys[PAGE_SIZE - 1].encode(errors="surrogatepass").hex()} if keys[PAGE_SIZE:] else {}
    return {title: [show(items[key]) for key in keys[:PAGE_SIZE]], **more}
