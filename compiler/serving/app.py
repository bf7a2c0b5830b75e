"""The ASGI application: SageMaker's container protocol."""

from __future__ import annotations

import asyncio
import os
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from compiler.serving import endpoint, metrics
from compiler.serving.bodies import TOTAL_BYTES, Allowance, Body
from compiler.serving.capture.routes import Capture
from compiler.serving.catalogue import Catalogue, Entry
from compiler.serving.failures import Refusal, as_refusal, bad_input
from compiler.serving.folder import Folder
from compiler.serving.formats.media import Exchange, negotiate
from compiler.serving.generated_replies import follow
from compiler.serving.generating import Ticket
from compiler.serving.health import Health
from compiler.serving.hosts import Hosts
from compiler.serving.loading import LazyModel, Memory
from compiler.serving.messages import json_reply, page, read_object, refusal_reply, reply_and_discard
from compiler.serving.queueing import Call, Limits
from compiler.serving.settings import Lengths, Settings
from compiler.system import log

MAX_NAME_LENGTH = 1024
_CONCURRENT_TRANSFORMS = 4  # enough to send one payload while another runs
_TRANSFORM_MIB = 100  # the most that SageMaker allows for all concurrent payloads together
_CLIENT_LEFT = 499  # only ever counted, under nginx's number for it
_EVENTS = {
    "loaded": ("Loaded {name}", "info"),
    "load_failed": ("Cannot load {name}: {why}", "warning"),
    "unloaded": ("Unloaded {name} ({why})", "info"),
}


class App:
    """Make it inside the event loop that will call it. Without `hosts`, it admits any Host and Origin."""

    def __init__(
        self, settings: Settings, model_class: type[LazyModel] = LazyModel, hosts: Hosts | None = None
    ) -> None:
        self.settings, self._hosts = settings, hosts
        self.metrics = metrics.Metrics()
        self.allowance = Allowance(settings.body_timeout, max(TOTAL_BYTES, 2 * settings.max_body))
        self.capture = Capture(settings.capture) if settings.capture else None
        self.memory = Memory(settings.idle_unload, settings.memory_budget, self._on_event)
        self.catalogue = Catalogue(
            Folder(settings.root),
            lambda name, locate: model_class(name, locate, self.memory, settings.threads),
            Limits(settings.max_queue, settings.max_batch_rows),
            self.metrics,
        )
        # A multi-model endpoint outlives any one of its models, even while it has only one.
        several = os.environ.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true"
        self._health = None if several else Health(self.catalogue, self.memory)
        # A batch transform joins each line of a reply to a line of its input.
        self._line_per_row = os.environ.get("SAGEMAKER_BATCH", "").lower() == "true"
        self._lengths = Lengths(settings.max_input_tokens, settings.max_new_tokens)
        routes = [
            Route("/ping", self._ping, methods=["GET", "POST"]),
            Route("/execution-parameters", self._execution_parameters),
            Route("/metrics", self._metrics),
            Route("/models", self._models, methods=["GET", "POST"]),
            Route("/models/{name:path}", self._model, methods=["GET", "DELETE"]),
            *(self.capture.routes() if self.capture else ()),
        ]
        expected = (Refusal, HTTPException, ClientDisconnect, OSError, MemoryError, RuntimeError)
        handlers: Any = dict.fromkeys((*expected, Exception), _failed)
        self._other_routes = Starlette(routes=routes, exception_handlers=handlers)
        self._other_routes.state.allowance = self.allowance

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Invocations bypass the router, whose layers would cost more than a small model does."""
        try:
            if self._hosts:
                self._hosts.check(scope)
        except Refusal as refusal:
            await reply_and_discard(refusal_reply(refusal), receive, send)
            return
        path = scope["path"]
        if path == "/invocations":
            await self._invoke(None, scope, receive, send)
        elif path.startswith("/models/") and path.endswith("/invoke") and scope["method"] == "POST":
            await self._invoke(path[len("/models/") : -len("/invoke")], scope, receive, send)
        elif called := endpoint.PATH.fullmatch(path):
            await self._invoke(None, scope, receive, send, called[1])
        else:
            await self._other_routes(scope, receive, send)

    def close(self) -> None:
        if self.capture and self.settings.capture and self.settings.capture.file:
            self.capture.save(self.settings.capture.file)

    def _find(self, name: str | None, endpoint_name: str | None, headers: Mapping[bytes, bytes]) -> Entry:
        if name is None and (endpoint_name or not self.catalogue.folder.is_one_artifact):
            name = os.fsdecode(headers.get(b"x-amzn-sagemaker-target-model", b"")) or None
        return endpoint.find_model(self.catalogue, endpoint_name, name) if endpoint_name else self.catalogue.find(name)

    async def _invoke(
        self, name: str | None, scope: Scope, receive: Receive, send: Send, endpoint_name: str | None = None
    ) -> None:
        start = time.perf_counter()
        headers = dict(scope["headers"])
        body = Body(self.allowance)
        entry: Entry | None = None
        status = _CLIENT_LEFT
        try:
            if scope["method"] != "POST":
                raise Refusal(405, "/invocations takes POST.")
            entry = self._find(name, endpoint_name, headers)
            declared = int(headers.get(b"content-length", 0))
            content = await body.read(scope, receive, declared, self.settings.max_body, " (--max-body)")
            entry = self.catalogue.find(entry.name)  # it may have been deleted while the body arrived
            exchange = self._exchange(entry, content, headers)
            call = Call(len(content), exchange.read, exchange.write, asyncio.get_running_loop().create_future())
            entry.queue.submit(call)
            reply: bytes | Refusal | Ticket | None = await call.reply
            if isinstance(reply, Ticket):
                with entry.queue.generating(reply):
                    reply = await follow(reply, receive, send, endpoint.HEADERS if endpoint_name else [])
            status = reply.status if isinstance(reply, Refusal) else 200
        except ClientDisconnect:
            return
        except Exception as error:
            reply = as_refusal(error).with_traceback(None)  # whose frames would keep the body
            status = reply.status
        finally:
            body.release()
            self.metrics.count_request(entry.name if entry else "", status, time.perf_counter() - start)

        if isinstance(reply, bytes):
            head = [(b"content-type", exchange.reply_kind.encode()), (b"content-length", b"%d" % len(reply))]
            if exchange.classes:
                head.append((b"x-neo-classes", exchange.classes))
            if endpoint_name:
                head += endpoint.HEADERS
            await send({"type": "http.response.start", "status": status, "headers": head})
            await send({"type": "http.response.body", "body": reply})
        if not isinstance(reply, Refusal):
            return
        failure = (endpoint.error_reply if endpoint_name else refusal_reply)(_logged(reply))
        await (reply_and_discard(failure, receive, send) if body.still_coming else failure(scope, receive, send))

    def _exchange(self, entry: Entry, body: bytes, headers: Mapping[bytes, bytes]) -> Exchange:
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise Refusal(415, "The body has a Content-Encoding. Send it uncompressed.")
        formats = negotiate(*(headers.get(name, b"").decode("latin-1") for name in (b"content-type", b"accept")))
        exchange = Exchange(body, *formats, self.settings.max_body, self._line_per_row, self._lengths)
        exchange.on_answer = self.capture.recorder(headers) if self.capture else None
        return exchange

    async def _ping(self, request: Request) -> Response:
        if self._health:
            await self._health.check()
        return Response()

    async def _execution_parameters(self, request: Request) -> Response:
        """A concurrency that the job has set stands, so then the payload gives way."""
        given = os.environ.get("SAGEMAKER_MAX_CONCURRENT_TRANSFORMS", "")
        stated = int(given) if given.isdecimal() else 0
        payload = max(min(self.settings.max_body >> 20, _TRANSFORM_MIB // (stated or 1)), 1)  # 0 would mean no limit
        concurrent = min(stated or _CONCURRENT_TRANSFORMS, self.settings.max_queue, _TRANSFORM_MIB // payload)
        strategy = os.environ.get("SAGEMAKER_BATCH_STRATEGY") or "MULTI_RECORD"
        return json_reply({"MaxConcurrentTransforms": concurrent, "BatchStrategy": strategy, "MaxPayloadInMB": payload})

    async def _models(self, request: Request) -> Response:
        if request.method != "POST":
            return json_reply(page(request, "models", self.catalogue.entries, _describe))
        wanted = await read_object(request, 64 << 10)
        name, url = wanted.get("model_name"), wanted.get("url")
        if not (isinstance(name, str) and isinstance(url, str) and name and url):
            raise bad_input('The body must be {"model_name": NAME, "url": PATH}, with text for both.')
        if len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise bad_input(f"A model's name must be at most {MAX_NAME_LENGTH} printable characters.")
        return json_reply(_describe(await self.catalogue.add(name, url)))

    async def _model(self, request: Request) -> Response:
        entry = self.catalogue.get(request.path_params["name"])
        if request.method == "DELETE":
            await self.catalogue.delete(entry.name)
        return json_reply(_describe(entry))

    async def _metrics(self, request: Request) -> Response:
        entries, held = self.catalogue.entries, {each.name: each.bytes for each in list(self.memory.loaded)}
        report = self.metrics.report(
            neo_queued_requests={name: entry.queue.waiting for name, entry in entries.items()},
            neo_model_loaded={name: name in held for name in entries},
            neo_model_bytes={name: held.get(name, 0) for name in entries},
            neo_captured_requests=Counter(each.model for each in self.capture.buffer.records()) if self.capture else {},
        )
        return Response(report, headers={"content-type": metrics.CONTENT_TYPE})

    def _on_event(self, name: str, event: str, why: str) -> None:
        self.metrics.count_event(name, event, why)
        if self._health:
            self._health.note(event)
        text, level = _EVENTS[event]
        log.say(text.format(name=name, why=why), level, event, model=name)


def _describe(entry: Entry) -> dict[str, str]:
    return {"modelName": entry.name, "modelUrl": entry.url}


def _logged(refusal: Refusal) -> Refusal:
    """A client's mistakes are not logged, since their messages quote its data."""
    if refusal.status >= 500:
        log.say(str(refusal), "error", "request_failed")
    return refusal


async def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, f"There is no route for {request.method} {request.scope['path']:.200}.")
        return json_reply({"error": str(refusal)}, refusal.status, error.headers)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    return refusal_reply(_logged(as_refusal(error)))
