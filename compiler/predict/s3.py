"""Tables, results and artifacts in S3, through pyarrow's file system."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa
from pyarrow import fs

from compiler.errors import InputError, first_line, full_disk, is_full
from compiler.predict.files import File, Folder, Stamp
from compiler.predict.tables import with_retries
from compiler.system.limits import MAX_UNPACKED_BYTES
from compiler.system.locations import S3Uri
from compiler.system.parallel import side_by_side
from compiler.system.scratch import private_folder

Result = TypeVar("Result")

_PIECE_BYTES = 32 << 20  # of a transfer, in memory at once
_DENIALS = re.compile(r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|ExpiredToken|InvalidToken")


@lru_cache(64)
def _connect(bucket: str, settings: tuple[tuple[str, str], ...]) -> Any:
    """AWS's library finds the credentials, so none is ever sent to a worker."""
    given = dict(settings)
    endpoint = given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL")
    if endpoint and not endpoint.startswith(("http://", "https://")):
        raise InputError("AWS_ENDPOINT_URL must start with https:// or http://.")
    region = given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION") or "us-east-1"
    is_apart = endpoint or region.startswith(("cn-", "us-gov-"))  # AWS's main directory does not know those buckets
    return fs.S3FileSystem(
        region=region if is_apart else fs.resolve_s3_region(bucket),
        endpoint_override=endpoint or None,
        connect_timeout=10,
        request_timeout=30,
        allow_delayed_open=True,  # so that a small file takes one request
    )


def _system(uri: S3Uri) -> Any:
    return _connect(uri.bucket, tuple(item for item in os.environ.items() if item[0].startswith("AWS_")))


def _path(uri: S3Uri) -> str:
    return uri.removeprefix("s3://").rstrip("/")


def _refuse_if_lasting(uri: S3Uri, error: OSError) -> None:
    if is_full(error):
        raise full_disk() from error
    if re.search("NO_SUCH_BUCKET|Bucket '.*' not found", str(error)):
        raise InputError(f"S3 bucket does not exist: {uri.bucket!r}, in {uri}.") from error
    if denial := _DENIALS.search(str(error)):
        raise InputError(f"S3 denied access to {uri} ({denial[0]}). Check the credentials and their rights.") from error
    if isinstance(error, FileNotFoundError):
        raise InputError(f"S3 object does not exist: {uri}.") from error


def _request(uri: S3Uri, verb: str, action: Callable[[Any, str], Result]) -> Result:
    """`action` gets the file system and the path."""

    def attempt() -> Result:
        try:
            return action(_system(uri), _path(uri))
        except OSError as error:
            _refuse_if_lasting(uri, error)
            raise OSError(first_line(error)) from error

    return with_retries(uri, attempt, verb)


def _listing(uri: S3Uri, recursive: bool) -> list[Any]:
    selector = fs.FileSelector(_path(uri), allow_not_found=True, recursive=recursive)
    return _request(uri, "list", lambda system, _: system.get_file_info(selector))


def is_object(uri: S3Uri) -> bool:
    kind = _request(uri, "read", lambda system, path: system.get_file_info(path).type)
    return bool(kind == fs.FileType.File) and not uri.endswith("/")


def objects_under(uri: S3Uri) -> list[S3Uri]:
    return [S3Uri(f"s3://{entry.path}") for entry in _listing(uri, recursive=True) if entry.is_file]


@contextmanager
def downloaded(uri: S3Uri, most_bytes: float = MAX_UNPACKED_BYTES) -> Iterator[Path]:
    def download(system: Any, path: str) -> None:
        with system.open_input_file(path) as source, copy.open("wb") as sink:
            if source.size() > most_bytes:
                raise InputError(f"{uri} is larger than the limit of {int(most_bytes) >> 30} GiB.")
            shutil.copyfileobj(source, sink, _PIECE_BYTES)

    with private_folder() as folder:
        copy = folder / "download"
        _request(uri, "read", download)
        yield copy


def _upload(content: BinaryIO, uri: S3Uri, kind: str) -> None:
    """pyarrow cannot abandon an upload: closing it stores whatever was sent, unless a request has failed.

    So the content is complete beforehand, and is sent from another thread, which no signal interrupts.
    """

    def send(system: Any, path: str) -> None:
        content.seek(0)
        with system.open_output_stream(path, compression=None, metadata={"Content-Type": kind}) as sink:
            while piece := content.read(_PIECE_BYTES):
                sink.write(piece)
                sink.flush()  # or the pieces would pile up in memory

    side_by_side(lambda place: _request(place, "write", send), [uri], 1)


class S3File(File):
    is_remote = True

    def __init__(self, uri: S3Uri) -> None:
        self.name = self._uri = uri
        self.path = PurePosixPath(uri.key)

    def open(self) -> pa.NativeFile:
        try:
            return _system(self._uri).open_input_file(_path(self._uri))
        except OSError as error:
            _refuse_if_lasting(self._uri, error)
            raise

    def stamp(self) -> Stamp:
        with self.open() as file:
            return file.size(), file.metadata()["ETag"].hex()

    def version(self, stamp: Stamp) -> object:
        return [self.name, stamp[0]]

    def digest(self, stamp: Stamp) -> str:
        return str(stamp[1])


class S3Folder(Folder):
    is_remote = True

    def __init__(self, uri: S3Uri) -> None:
        self.name = uri
        self._uri = S3Uri(uri.rstrip("/"))

    def claim(self) -> AbstractContextManager[None]:
        """S3 has no locks. A later run takes the lease, which stops this one."""
        if self._uri.key and is_object(S3Uri(self.name)):
            raise InputError(f"The output {self.name} is an object. Give a prefix.")
        return nullcontext()

    def names(self, within: str = "") -> set[str]:
        return {entry.base_name for entry in _listing(self._uri / within, recursive=False)}

    def holds(self, name: str) -> bool:
        return is_object(self._uri / name)

    def file(self, name: str) -> File:
        return S3File(self._uri / name)

    @contextmanager
    def reading(self, name: str) -> Iterator[pa.NativeFile]:
        with downloaded(self._uri / name, float("inf")) as copy, pa.OSFile(os.fsencode(copy)) as file:
            yield file

    @contextmanager
    def writing(self, name: str, kind: str) -> Iterator[BinaryIO]:
        with private_folder() as folder:
            try:
                with (folder / "upload").open("wb") as content:
                    yield content
            except OSError as error:
                raise full_disk() if is_full(error) else error from None
            with (folder / "upload").open("rb") as content:
                _upload(content, self._uri / name, kind)

    def make(self, within: str) -> None:
        """A prefix needs no making."""

    def publish(self, name: str, new_name: str) -> None:
        _request(self._uri / new_name, "write", lambda system, path: system.copy_file(_path(self._uri / name), path))

    def delete(self, name: str) -> None:
        def remove(system: Any, path: str) -> None:
            with suppress(FileNotFoundError):
                system.delete_file(path)

        _request(self._uri / name, "delete", remove)

    def delete_all(self, within: str) -> None:
        if within in self.names():
            _request(self._uri / within, "delete", lambda system, path: system.delete_dir(path))
