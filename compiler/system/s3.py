"""Reads and writes S3 objects through boto3, which finds the credentials, the region and AWS_ENDPOINT_URL."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from compiler.errors import CompileError, InputError, first_line, missing_extra
from compiler.system.limits import MAX_UNPACKED_BYTES
from compiler.system.locations import S3Uri
from compiler.system.retries import retry
from compiler.system.stopping import Deadline

try:
    import boto3
    from boto3.s3.transfer import TransferConfig
    from botocore import exceptions as failures
    from botocore.config import Config
    from urllib3.exceptions import HTTPError
except ImportError:
    raise missing_extra("An s3:// URI", "s3") from None

ATTEMPTS = 3
_SILENCE_SECONDS = 30
_LARGEST_PUT = 5 * 10**9  # one request is all or nothing, even if we are killed; only past this does S3 need parts
_BROKEN = (
    *(failures.IncompleteReadError, failures.HTTPClientError, failures.FlexibleChecksumError),
    *(HTTPError, ConnectionError),
)
_DAMAGED = ("BadDigest", "IncompleteBody", "RequestTimeout", "XAmzContentSHA256Mismatch")

_session_lock = threading.Lock()  # clients may be shared between threads, but not made by them at once
_session: dict[tuple[object, ...], Any] = {}


class TransferError(CompileError):
    """Neither the job's fault nor ours, and worth another try."""

    category = "TransferFailed"


def _client(deadline: Deadline, doing: str) -> Any:
    patience = max(min(_SILENCE_SECONDS, deadline.seconds - deadline.spent), 0.1)
    retries = {"mode": "standard", "total_max_attempts": ATTEMPTS}
    settings = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
    with _session_lock:
        if settings not in _session:  # a session reads S3's description once, and keeps its credentials fresh
            _session.clear()
            _session[settings] = boto3.Session()
        config = Config(connect_timeout=patience, read_timeout=patience, retries=retries)
        client = _session[settings].client("s3", config=config)
    client.meta.events.register("request-created", lambda **_: deadline.check(doing))
    return client


def _refusal(uri: S3Uri, verb: str, response: dict[str, Any]) -> CompileError:
    code, status = response["Error"].get("Code", ""), response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    said = f"{code}: {str(response['Error'].get('Message', '')).rstrip('.'):.300}"
    if code == "NoSuchBucket" or (status == 404 and verb == "write"):
        return InputError(f"S3 bucket does not exist: {uri.bucket!r}, in {uri}.")
    if status == 404:
        return InputError(f"S3 object does not exist: {uri}.")
    if status in (401, 403) or "Token" in code:
        needed = "s3:GetObject" if verb == "read" else "s3:PutObject"
        return InputError(f"S3 denied access to {uri} ({said}). Check the credentials, and that they allow {needed}.")
    if status >= 500 or code in _DAMAGED:
        return _broken(uri, verb, said)
    return InputError(f"S3 refused to {verb} {uri} ({said}).")


def _broken(uri: S3Uri, verb: str, why: str) -> TransferError:
    kind = "download" if verb == "read" else "upload"
    return TransferError(f"The {kind} of {uri} broke off, in {ATTEMPTS} attempts ({why}). Run the job again.")


@contextmanager
def _connected(uri: S3Uri, verb: str, deadline: Deadline) -> Iterator[Any]:
    doing = f"waiting to {verb} {uri}"
    try:
        with closing(_client(deadline, doing)) as client:
            yield client
    except failures.ClientError as error:
        raise _refusal(uri, verb, error.response) from error
    except (failures.NoCredentialsError, failures.PartialCredentialsError) as error:
        advice = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        raise InputError(f"There are no AWS credentials to {verb} {uri} with. {advice}") from error
    except failures.ConnectionError as error:
        deadline.check(doing)
        raise TransferError(f"Cannot reach S3 to {verb} {uri}: {first_line(error)}") from error
    except _BROKEN as error:
        deadline.check(doing)
        raise _broken(uri, verb, first_line(error, 200)) from error
    except (failures.BotoCoreError, ValueError) as error:
        raise InputError(f"Cannot {verb} {uri}: {' '.join(str(error).split()):.400}") from error


@contextmanager
def reading(uri: S3Uri, deadline: Deadline) -> Iterator[BinaryIO]:
    """The object as a stream, of which only what is read is transferred."""
    with _connected(uri, "read", deadline) as client:
        response = client.get_object(Bucket=uri.bucket, Key=uri.key)
        with closing(response["Body"]) as body:
            yield body


def download(uri: S3Uri, path: Path, deadline: Deadline) -> None:
    def attempt(client: Any) -> None:
        response = client.get_object(Bucket=uri.bucket, Key=uri.key)
        with closing(response["Body"]) as body, path.open("wb") as file:
            if response.get("ContentLength", 0) > MAX_UNPACKED_BYTES:
                raise InputError(f"{uri} is larger than the limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
            for block in body.iter_chunks(1 << 16):
                deadline.check(f"downloading {uri}")
                file.write(block)

    with _connected(uri, "read", deadline) as client:  # boto3 tries a request again, but not a body that breaks off
        retry(lambda: attempt(client), ATTEMPTS, lambda error: isinstance(error, _BROKEN))


def upload(file: BinaryIO, uri: S3Uri, kind: str, kms_key: str | None, deadline: Deadline) -> None:
    settings = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}
    settings |= {"ContentType": kind}
    config = TransferConfig(multipart_threshold=_LARGEST_PUT, use_threads=False)
    with _connected(uri, "write", deadline) as client:
        client.upload_fileobj(file, uri.bucket, uri.key, settings, lambda _: deadline.check(f"uploading {uri}"), config)
