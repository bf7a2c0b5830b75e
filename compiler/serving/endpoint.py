"""SageMaker's own InvokeEndpoint, which boto3 calls. In AWS, it stands between a client and the container."""

from __future__ import annotations

import re

from starlette.responses import Response

from compiler.serving.catalogue import Catalogue, Entry
from compiler.serving.failures import Refusal
from compiler.serving.messages import json_reply

PATH = re.compile(r"/endpoints/([^/]+)/invocations")
HEADERS = [(b"x-amzn-invoked-production-variant", b"AllTraffic")]
# AWS itself refuses these, before a model sees the request.
_ERRORS = {
    404: ("ValidationError", 400),
    405: ("ValidationError", 400),
    413: ("ValidationError", 413),
    429: ("ThrottlingException", 429),
}


def find_model(catalogue: Catalogue, endpoint: str, target_model: str | None) -> Entry:
    """Without a target, the endpoint's name chooses among several models."""
    is_named = target_model is None and (endpoint in catalogue.entries or catalogue.folder.find(endpoint))
    return catalogue.find(endpoint if is_named else target_model)


def error_reply(refusal: Refusal) -> Response:
    if refusal.status in _ERRORS:
        kind, status = _ERRORS[refusal.status]
        return json_reply({"Message": refusal.message}, status, {"x-amzn-errortype": kind})
    side = "client" if refusal.status < 500 else "server"
    content = {
        "Message": f'Received {side} error ({refusal.status}) from primary with message "{refusal}".',
        "OriginalStatusCode": refusal.status,
        "OriginalMessage": str(refusal),
    }
    return json_reply(content, 424, {"x-amzn-errortype": "ModelError"})
