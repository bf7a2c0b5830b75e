"""Checks a request's AWS signature, of version 4, against the operator's keys."""

from __future__ import annotations

import hashlib
import hmac
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path

from botocore.auth import SIGV4_TIMESTAMP, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from starlette.requests import Request

from compiler.errors import InputError
from compiler.job_server.failures import ServiceError
from compiler.system.text import decode

_SHORTEST_SECRET = 16
_MOST_SKEW = timedelta(minutes=5)
_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<id>[^/]+)/\d{8}/(?P<region>[a-z0-9-]{1,32})/sagemaker/aws4_request,\s*"
    r"SignedHeaders=(?P<headers>[a-z0-9;_-]+),\s*Signature=(?P<signature>[0-9a-f]{64})"
)
_BODY_HASH = "x-amz-content-sha256"
_MUST_BE_SIGNED = {"host", "x-amz-date", "x-amz-target"}


def read_keys(path: Path) -> dict[str, str]:
    """Each line is ID:SECRET. No message quotes one."""
    try:
        lines = [line.strip() for line in decode(path.read_bytes()).splitlines()]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the keys in {path}: {getattr(error, 'strerror', error)}.") from None
    keys = {}
    for number, line in enumerate(lines, start=1):
        if line and not line.startswith("#"):
            name, _, secret = (part.strip() for part in line.partition(":"))
            if not re.fullmatch(r"[\w.-]+", name) or len(secret) < _SHORTEST_SECRET:
                form = f"ID:SECRET, with a secret of at least {_SHORTEST_SECRET} characters"
                raise InputError(f"Line {number} of {path} is not {form}.")
            keys[name] = secret
    if not keys:
        raise InputError(f"{path} holds no key. Write ID:SECRET on a line.")
    return keys


def signed_region(request: Request) -> str | None:
    found = _AUTHORIZATION.fullmatch(request.headers.get("authorization", ""))
    return found["region"] if found else None


def _check_time(stamp: str) -> None:
    try:
        signed_at = datetime.strptime(stamp, SIGV4_TIMESTAMP).replace(tzinfo=UTC)
    except ValueError:
        raise ServiceError("IncompleteSignatureException", "X-Amz-Date is not a time.") from None
    if abs(datetime.now(UTC) - signed_at) > _MOST_SKEW:
        raise ServiceError("InvalidSignatureException", f"Signature expired: {stamp} is over 5 minutes from now.")


def check_signature(request: Request, body: bytes, keys: Mapping[str, str]) -> None:
    if "authorization" not in request.headers:
        raise ServiceError("MissingAuthenticationTokenException", "The request is not signed.", 403)
    found = _AUTHORIZATION.fullmatch(request.headers["authorization"])
    names = found["headers"].split(";") if found else []
    if not found or not _MUST_BE_SIGNED.issubset(names):
        raise ServiceError("IncompleteSignatureException", "The request needs a version 4 signature for sagemaker.")
    if found["id"] not in keys:
        raise ServiceError("UnrecognizedClientException", "The access key's ID is not one of this server's.", 403)
    headers = {name: request.headers.get(name, "") for name in names}
    if _BODY_HASH in headers:  # botocore would take the client's word for it
        headers[_BODY_HASH] = hashlib.sha256(body).hexdigest()
    _check_time(headers["x-amz-date"])
    signed = AWSRequest("POST", "http://server/", headers, body)
    signed.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials(found["id"], keys[found["id"]]), "sagemaker", found["region"])
    expected = signer.signature(signer.string_to_sign(signed, signer.canonical_request(signed)), signed)
    if not hmac.compare_digest(expected, found["signature"]):
        raise ServiceError("InvalidSignatureException", "The signature does not match. Check the secret key.", 403)
