"""The ASGI application: AWS's JSON protocol, in which every call is a POST that names its operation in a header."""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from compiler.errors import first_line
from compiler.job_server import validation
from compiler.job_server.failures import ServiceError
from compiler.job_server.operations import Operations
from compiler.job_server.signatures import check_signature, signed_region
from compiler.serving.bodies import Allowance, Body
from compiler.serving.failures import Refusal
from compiler.serving.hosts import Hosts
from compiler.serving.messages import reply_and_discard
from compiler.system import log

PATIENCE_SECONDS = 30
_MAX_BODY_BYTES = 128 << 10
_TOTAL_BODY_BYTES = 64 << 20
_REFUSALS = {403: "AccessDeniedException", 408: "RequestTimeoutException", 429: "ThrottlingException"}


def _reply(content: Mapping[str, Any], status: int = 200) -> Response:
    headers = {"x-amzn-requestid": str(uuid.uuid4())}
    return Response(json.dumps(content), status, headers, "application/x-amz-json-1.1")


def _failure(error: Exception) -> Response:
    if isinstance(error, Refusal):
        error = ServiceError(_REFUSALS.get(error.status, "ValidationException"), error.message, error.status)
    if not isinstance(error, ServiceError):
        error = ServiceError("InternalFailure", f"The server failed: {first_line(error)}", 500)
        log.say(str(error), "error", "request_failed")
    return _reply({"__type": error.kind, "Message": str(error)}, error.status)


class App:
    def __init__(self, operations: Operations, hosts: Hosts | None, keys: Mapping[str, str]) -> None:
        self._operations = operations.by_name
        self._hosts = hosts
        self._keys = keys
        self._allowance = Allowance(PATIENCE_SECONDS, _TOTAL_BODY_BYTES)
        for name in self._operations:
            validation.input_shape(name)  # read now, and not while a client waits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = Body(self._allowance)
        try:
            reply = _reply(await self._answer(Request(scope, receive), body))
        except ClientDisconnect:
            return
        except Exception as error:
            reply = _failure(error)
        finally:
            body.release()
        await (reply_and_discard(reply, receive, send) if body.still_coming else reply(scope, receive, send))

    async def _answer(self, request: Request, body: Body) -> Mapping[str, Any]:
        if self._hosts:
            self._hosts.check(request.scope)
        declared = int(request.headers.get("content-length", 0))
        content = await body.read(request.scope, request.receive, declared, _MAX_BODY_BYTES)
        route = request.method, request.scope["path"]
        if route == ("GET", "/ping"):
            return {}
        if self._keys:
            check_signature(request, content, self._keys)
        name = request.headers.get("x-amz-target", "").removeprefix("SageMaker.")
        if route != ("POST", "/") or name not in self._operations:
            known = ", ".join(self._operations)
            raise ServiceError("UnknownOperationException", f"This server answers only {known}, by POST to /.")
        try:
            given = json.loads(content or b"{}")
        except (ValueError, RecursionError):
            raise ServiceError("SerializationException", "The body is not valid JSON.") from None
        validation.check(given, validation.input_shape(name))
        return await self._operations[name](given, signed_region(request))
